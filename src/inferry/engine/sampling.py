"""From logits to tokens: penalties, randomness and log-probabilities."""

import secrets
from hashlib import blake2b

import numpy as np

from inferry.core.generation import Sampling, TokenLogprob
from inferry.engine.executors.base import Draw, Floats


class Sampler:
    """Picks the tokens of one choice."""

    def __init__(self, options: Sampling, choice: int) -> None:
        self._options = options
        seed = secrets.randbits(64) if options.seed is None else options.seed
        self._stream = f"{seed}/{choice}/".encode()
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)
        self._counts = bool(options.presence_penalty or options.frequency_penalty)
        self.adjusts = bool(options.logit_bias) or self._counts or options.repetition_penalty != 1

    def adjust(self, logits: Floats, tokens: list[int], num_prompt_tokens: int) -> None:
        """Applies the penalties and biases, in place."""
        options = self._options
        if (penalty := options.repetition_penalty) != 1:  # as in transformers: the prompt counts
            seen = np.array(tokens)
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / penalty, old * penalty)
        if self._counts:  # as at OpenAI: only the answer counts
            answer = np.array(tokens[num_prompt_tokens:], np.intp)
            seen, counts = np.unique(answer, return_counts=True)
            logits[seen] -= options.presence_penalty + options.frequency_penalty * counts
        logits[self._biased] += self._biases

    def plan_draw(self, row: int, position: int) -> Draw:
        """The random number depends on the seed, the choice and the position, and on no state."""
        options = self._options
        digest = blake2b(b"%b%d" % (self._stream, position), digest_size=8).digest()
        uniform = (int.from_bytes(digest, "little") >> 11) / 2**53
        return Draw(row, options.temperature, options.top_k, options.top_p, options.min_p, uniform)


def logprob_of(token: int, logits: Floats, alternatives: int) -> TokenLogprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = {}
    if count := min(alternatives, len(logits)):
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
        top = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), top)
