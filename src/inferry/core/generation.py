"""What is asked of a language model, and what it answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypedDict

from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, quote

FinishReason = Literal["stop", "length"]


class Options(TypedDict, total=False):
    """The keyword arguments of a generating call. `None` takes the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    ignore_eos: bool | None
    min_tokens: int | None
    no_repeat_ngram_size: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None


# The kind, least and greatest value of each number.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**31),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, limits.TOP_LOGPROBS),
    "n": (Integral, 1, limits.CHOICES),
    "min_tokens": (Integral, 0, math.inf),
    "no_repeat_ngram_size": (Integral, 0, 2**16),
    "num_beams": (Integral, 1, limits.BEAMS),
    "length_penalty": (Real, -10, 10),
}


@dataclass(frozen=True)
class Sampling:
    """Options that have been checked, with their defaults filled in."""

    max_tokens: int | None = None  # None runs to the end of the context
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # how many alternatives to report beside each token
    ignore_eos: bool = False
    n: int = 1
    min_tokens: int = 0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    @property
    def width(self) -> int:
        """How many sequences each prompt becomes."""
        return self.num_beams if self.num_beams > 1 else self.n

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> "Sampling":
        """Checks options from any caller. Those that are `None` are left at their defaults."""
        checked: dict[str, Any] = {}
        for name, value in options.items():
            if name not in OPTION_NAMES:
                raise unknown_option(name)
            if value is not None:
                checked[name] = _check(name, value)
        return cls(**checked)


OPTION_NAMES = tuple(option.name for option in fields(Sampling))


def unknown_option(name: str) -> InvalidRequestError:
    nearest = get_close_matches(name[:80], OPTION_NAMES, 1)
    hint = "".join(f" Did you mean {near}?" for near in nearest)
    return InvalidRequestError(f"{quote(name)} is not a supported parameter.{hint}", param=name)


def _check(name: str, value: object) -> object:
    if name in _RANGES:
        return check_number(name, value, *_RANGES[name])
    if name == "stop":
        return _check_stop([value] if isinstance(value, str) else value)
    if name == "logit_bias":
        return _check_logit_bias(value)
    if name == "early_stopping" and isinstance(value, str) and value == "never":
        return value
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false, not {quote(value)}.", param=name)
    return value


def _check_stop(stop: object) -> tuple[str, ...]:
    if (
        isinstance(stop, Sequence)
        and len(stop) <= limits.STOP_STRINGS
        and all(isinstance(text, str) and 0 < len(text) <= limits.STOP_CHARACTERS for text in stop)
    ):
        return tuple(stop)
    raise InvalidRequestError(
        f"stop must be at most {limits.STOP_STRINGS} strings of 1 to {limits.STOP_CHARACTERS} "
        f"characters, not {quote(stop)}.",
        param="stop",
    )


def _check_logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > limits.LOGIT_BIASES:
        raise InvalidRequestError(
            f"logit_bias must map at most {limits.LOGIT_BIASES} token ids to numbers.",
            param="logit_bias",
        )
    checked = {}
    for token, bias in biases.items():
        digits = str(token)  # JSON's keys are strings
        if not digits.isdecimal() or len(digits) > 10:
            raise InvalidRequestError(
                f"logit_bias has the key {quote(token)}, which is no token id.", param="logit_bias"
            )
        checked[int(digits)] = check_number("logit_bias", bias, Real, -100, 100)
    return checked


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model, before any temperature, penalty or bias."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this place, best first


@dataclass
class Completion:
    """One answer to one prompt."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the new tokens, an ending one included
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`, if asked for
    prompt_tokens: int = 0
    cached_tokens: int = 0  # how many of the prompt's tokens were found in the cache
