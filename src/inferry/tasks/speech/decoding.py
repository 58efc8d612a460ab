"""Decoding one window of speech: Whisper's special tokens, and its rules for timestamps."""

from concurrent.futures import Future
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from inferry.core.errors import LoadError
from inferry.core.generation import Sampling
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.decoding import SAMPLING, Counts, SampledSequence
from inferry.engine.executors.base import Floats
from inferry.engine.sampling import Bounds, Sampler

_LATEST_START = 50  # of the first timestamp, in steps of 20 ms


@dataclass(frozen=True)
class SpecialTokens:
    """Text comes before `end` in the vocabulary, and timestamps come last."""

    end: int
    start: int
    previous: int  # goes before the text so far
    no_speech: int
    first_timestamp: int
    languages: dict[str, int]  # by their codes. A model for English alone has none
    tasks: dict[str, int]
    banned: list[int]

    @classmethod
    def of(cls, checkpoint: Checkpoint, vocabulary: int) -> "SpecialTokens":
        config = Config(checkpoint.settings("generation_config.json"), "generation_config.json")
        if "no_timestamps_token_id" not in config.fields:
            raise LoadError(
                f"{checkpoint.path} lacks a generation_config.json with no_timestamps_token_id. "
                "Copy that of the Whisper that it was trained from."
            )

        def tokens(name: str) -> dict[str, int]:
            given = config.fields.get(name) or {}
            pairs = given.items() if isinstance(given, dict) else enumerate(config.get(name, list))
            own = Config({f"{name}[{key}]": token for key, token in pairs}, config.name)
            return {x[len(name) :].strip("[<|>]"): own.token(x, vocabulary) for x in own.fields}

        no_timestamps = config.token("no_timestamps_token_id", vocabulary - 1)
        is_multilingual = config.get("is_multilingual", bool, "lang_to_id" in config.fields)
        return cls(
            checkpoint.config.token("eos_token_id", vocabulary),
            config.token("decoder_start_token_id", vocabulary),
            config.token("prev_sot_token_id", vocabulary, no_timestamps - 2),
            no_timestamps - 1,
            no_timestamps + 1,
            tokens("lang_to_id") if is_multilingual else {},
            tokens("task_to_id") if is_multilingual else {},
            [*tokens("suppress_tokens").values()],
        )


def source_of(rows: Floats) -> list[int]:
    """The encoder looks no token up, so its ids can spell a digest, for the cache to go by."""
    digest = blake2b(rows.data, digest_size=32).digest()
    return [*digest, *[0] * (len(rows) - len(digest))]


class TimestampSampler(Sampler):
    """Keeps an answer to the form (start, text, end), again and again, with time going forward."""

    def __init__(self, specials: SpecialTokens, temperature: float) -> None:
        super().__init__(Sampling(temperature=temperature, seed=0), 0, Bounds(0))
        self.specials, self.adjusts = specials, True
        self.log_total = 0.0  # of the exponentials of the last logits that it left

    def adjust(self, logits: Floats, tokens: list[int], num_prompt_tokens: int) -> None:
        specials, answer = self.specials, tokens[num_prompt_tokens:]
        first = specials.first_timestamp
        others, times = logits[:first], logits[first:]
        logits[specials.banned] = others[specials.end + 1 :] = -np.inf
        if not answer:
            others[:] = times[_LATEST_START + 1 :] = -np.inf
        else:
            latest = next(token for token in reversed(answer) if token >= first) - first
            if answer[-1] < first:
                times[: latest + 1] = -np.inf
            elif len(answer) == 1 or answer[-2] >= first:  # a segment has just started
                times[:] = -np.inf
            else:  # one has just ended
                others[: specials.end] = times[:latest] = -np.inf
        # Near times share their chance, so they must be weighed together against the best word.
        if _log_sum(times) > others.max():
            others[:] = -np.inf
        self.log_total = _log_sum(logits)


class WindowSequence(SampledSequence):
    """One try at a window's words. Its outcome is its tokens, less the last if that is the end."""

    strategy = SAMPLING
    sampler: TimestampSampler

    def __init__(
        self, prompt: list[int], source: list[int], sampler: TimestampSampler, max_length: int
    ) -> None:
        super().__init__(prompt, source=source)
        self.sampler, self.constraint, self.counts = sampler, None, Counts()
        self.max_length, self._logprob = max_length, 0.0
        self.outcome: Future[list[int]] = Future()
        self.outcome.set_running_or_notify_cancel()  # only the engine may end it

    @property
    def mean_logprob(self) -> float:
        return self._logprob / (len(self.tokens) - self.num_prompt_tokens)

    def on_token(self, token: int, logits: Floats) -> bool:
        self._logprob += float(logits[token]) - self.sampler.log_total
        return token != self.sampler.specials.end and len(self.tokens) < self.max_length

    def on_end(self, error: Exception | None) -> None:
        if error:
            self.outcome.set_exception(error)
        else:
            answer = self.tokens[self.num_prompt_tokens :]
            self.outcome.set_result([x for x in answer if x != self.sampler.specials.end])


def _log_sum(logits: Floats) -> float:
    if not np.isfinite(top := float(logits.max())):
        return top
    return top + float(np.log(np.exp(logits - top).sum()))
