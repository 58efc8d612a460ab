"""What a checkpoint suggests for generating: its `generation_config.json`, over its config."""

import logging
from dataclasses import dataclass
from typing import Any

from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.generation import Sampling
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config

log = logging.getLogger("inferry")

# These have the same names and meanings as our options.
_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "early_stopping",
)
# These would change an answer, unless they have the value given here.
_UNIMPLEMENTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


@dataclass(frozen=True)
class Suggestions:
    options: dict[str, Any]
    end_tokens: tuple[int, ...]
    # The rest are for an encoder-decoder.
    start_token: int | None = None
    first_token: int | None = None
    last_tokens: tuple[int, ...] = ()
    max_tokens: int | None = None


def read_suggestions(checkpoint: Checkpoint, vocabulary: int, start: int | None) -> Suggestions:
    """`start` is the token that the model's decoder starts from, if it has an encoder."""
    folder, own = checkpoint.path, checkpoint.settings("generation_config.json")
    merged = [*checkpoint.config.fields.items(), *own.items()]
    fields = Config(
        {k: v for k, v in merged if v is not None}, f"The generation config of {folder}"
    )
    options = {name: fields.fields[name] for name in _OPTIONS if name in fields.fields}
    ignored = [name for name, off in _UNIMPLEMENTED.items() if fields.fields.get(name, off) != off]
    samples = fields.get("do_sample", bool, False)
    if samples and options.pop("num_beams", 1) != 1:
        ignored.append("num_beams with do_sample")
    if ignored:
        log.warning("%s sets %s, which Inferry doesn't apply.", fields.name, ", ".join(ignored))

    end_tokens = _tokens(fields, "eos_token_id")
    suggestions = Suggestions(options, end_tokens)
    if start is not None:
        if not samples:
            options["temperature"] = 0
        options["min_tokens"] = _length(fields, "min") or 0
        first, last = (_tokens(fields, f"forced_{each}_token_id") for each in ("bos", "eos"))
        if not all(0 <= token < vocabulary for token in first + last):
            raise LoadError(f"{fields.name} forces a token that is outside the vocabulary.")
        start = fields.token("decoder_start_token_id", vocabulary, start)
        longest = _length(fields, "max")
        suggestions = Suggestions(
            options, end_tokens, start, next(iter(first), None), last, longest
        )
    try:
        Sampling.parse(options)
    except InvalidRequestError as error:
        raise LoadError(f"In the generation config of {folder}, {error}") from error
    return suggestions


def _length(fields: Config, bound: str) -> int | None:
    """In new tokens. The older fields count the start token too."""
    length = fields.get(f"{bound}_new_tokens", int, fields.get(f"{bound}_length", int, 0) - 1)
    return length if length > 0 else None


def _tokens(fields: Config, name: str) -> tuple[int, ...]:
    named = fields.fields.get(name, [])
    tokens = tuple(named) if isinstance(named, list) else (named,)
    if not all(type(token) is int for token in tokens):
        raise LoadError(f"{fields.name} has {name} = {quote(named)}, which is no token id.")
    return tokens
