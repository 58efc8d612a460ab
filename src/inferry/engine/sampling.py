"""From logits to tokens: penalties, randomness and log-probabilities."""

import secrets
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from inferry.core.generation import Sampling, TokenLogprob
from inferry.engine.executors.base import Draw, Floats
from inferry.engine.history import History


class Bans(NamedTuple):
    """Tokens that a checkpoint keeps out of its answers."""

    always: tuple[int, ...] = ()
    at_first: tuple[int, ...] = ()
    phrases: tuple[tuple[int, ...], ...] = ()  # each one's last token is banned after its others


class Bounds(NamedTuple):
    """How an answer begins and ends."""

    max_tokens: int
    end_tokens: frozenset[int] = frozenset()
    first_token: int | None = None  # forced
    last_tokens: tuple[int, ...] = ()  # one is forced, if the answer reaches `max_tokens`
    bans: Bans = Bans()


class Sampler:
    """Picks the tokens of one choice."""

    def __init__(self, options: Sampling, choice: int, bounds: Bounds) -> None:
        self._options, self._bounds = options, bounds
        seed = secrets.randbits(64) if options.seed is None else options.seed
        self._stream = f"{seed}/{choice}/".encode()
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)
        self._counts = bool(options.presence_penalty or options.frequency_penalty)
        self.adjusts = bool(
            options.logit_bias
            or self._counts
            or options.repetition_penalty != 1
            or options.no_repeat_ngram_size
            or options.min_tokens
            or bounds.first_token is not None
            or bounds.last_tokens
            or any(bounds.bans)
        )
        self._history = History()

    def adjust(self, logits: Floats, tokens: list[int], num_prompt_tokens: int) -> None:
        """Applies the penalties, biases and bans, in place."""
        options, bounds = self._options, self._bounds
        penalty, size = options.repetition_penalty, options.no_repeat_ngram_size
        if penalty != 1 or self._counts or size:
            history = self._history if options.num_beams == 1 else History()  # beams swap pasts
            history.follow(tokens, num_prompt_tokens)
            seen, counts = history.distinct()
            if penalty != 1:  # as in transformers: the prompt counts
                last = options.repeat_last_n
                recent = seen if last < 0 else tokens[max(0, len(tokens) - last) :]
                old = logits[recent]
                logits[recent] = np.where(old > 0, old / penalty, old * penalty)
            if self._counts:  # as at OpenAI: only the answer counts
                seen, counts = seen[counts > 0], counts[counts > 0]
                logits[seen] -= options.presence_penalty + options.frequency_penalty * counts
            if size:
                logits[history.repeating(size)] = -np.inf
        logits[self._biased] += self._biases
        length = len(tokens) - num_prompt_tokens
        if any(bans := bounds.bans):
            ends = (each[-1] for each in bans.phrases if (*tokens[1 - len(each) :],) == each[:-1])
            is_first = length == (bounds.first_token is not None)
            logits[[*bans.always, *(bans.at_first if is_first else ()), *ends]] = -np.inf
        if length < options.min_tokens:
            logits[list(bounds.end_tokens)] = -np.inf
        if length + 1 == bounds.max_tokens and bounds.last_tokens:
            _force(logits, list(bounds.last_tokens))
        elif length == 0 and bounds.first_token is not None:
            _force(logits, [bounds.first_token])

    def plan_draw(self, row: int, position: int, *, is_second: bool = False) -> Draw:
        """The random number depends on the seed, the choice and the position, and on no state."""
        options = self._options
        key = b"%b%d%b" % (self._stream, position, b"/2" if is_second else b"")
        digest = blake2b(key, digest_size=8).digest()
        uniform = (int.from_bytes(digest, "little") >> 11) / 2**53
        return Draw(row, options.temperature, options.top_k, options.top_p, options.min_p, uniform)


def _force(logits: Floats, tokens: list[int]) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def logprob_of(token: int, logits: Floats, alternatives: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    top = {}
    if count := min(alternatives, len(logits)):
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = contenders[np.argsort(-logits[contenders], kind="stable")[:count]]
        top = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), top)
