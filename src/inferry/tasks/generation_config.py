"""What a checkpoint suggests for generating: its `generation_config.json`, over its config."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.generation import Sampling
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.sampling import Bans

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
_UNIMPLEMENTED: dict[str, object] = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "watermarking_config": None,
}
_UNIMPLEMENTED_DRAWS = {"epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1, "typical_p": 1}


@dataclass(frozen=True)
class Suggestions:
    options: dict[str, Any]
    end_tokens: tuple[int, ...]
    bans: Bans
    # The rest are for an encoder-decoder.
    start_token: int | None = None
    first_token: int | None = None
    last_tokens: tuple[int, ...] = ()
    max_tokens: int | None = None


def read_suggestions(checkpoint: Checkpoint, vocabulary: int, start: int | None) -> Suggestions:
    """`start` is the token that the model's decoder starts from, if it has an encoder."""
    folder, own = checkpoint.path, checkpoint.settings("generation_config.json")
    merged = [*checkpoint.config.fields.items(), *own.items()]
    fields = Config({k: v for k, v in merged if v is not None}, f"{folder}'s generation config")
    options = {name: fields.fields[name] for name in _OPTIONS if name in fields.fields}
    samples = fields.get("do_sample", bool, False)
    for name, off in (_UNIMPLEMENTED | (_UNIMPLEMENTED_DRAWS if samples else {})).items():
        if fields.fields.get(name, off) != off:
            fields.refuse(name, "To run the model without it, remove it from a copy of its folder.")
    if "stop_strings" in fields.fields:
        options["stop"] = fields.fields["stop_strings"]
    if least := fields.get("min_new_tokens", int, 0):
        options["min_tokens"] = least

    end_tokens = _tokens(fields, "eos_token_id")
    suggestions = Suggestions(options, end_tokens, _bans(fields, vocabulary, end_tokens))
    if start is not None:
        if not samples:
            options["temperature"] = 0
        options["min_tokens"] = _length(fields, "min") or 0
        first, last = (_tokens(fields, f"forced_{each}_token_id") for each in ("bos", "eos"))
        if not all(0 <= token < vocabulary for token in first + last):
            raise LoadError(f"{fields.name} forces a token that is outside the vocabulary.")
        suggestions = replace(
            suggestions,
            start_token=fields.token("decoder_start_token_id", vocabulary, start),
            first_token=next(iter(first), None),
            last_tokens=last,
            max_tokens=_length(fields, "max"),
        )
    try:
        Sampling.read(options)
    except InvalidRequestError as error:
        raise LoadError(f"In the generation config of {folder}, {error}") from error
    return suggestions


def _bans(fields: Config, vocabulary: int, end_tokens: tuple[int, ...]) -> Bans:
    """As in transformers, an end token by itself is no bad word."""

    def known(tokens: Iterable[int]) -> tuple[int, ...]:
        return tuple(token for token in tokens if 0 <= token < vocabulary)

    listed = fields.get("bad_words_ids", list, [])
    words = [_tokens(Config({"bad_words_ids": x}, fields.name), "bad_words_ids") for x in listed]
    lone = (word[0] for word in words if len(word) == 1 and word[0] not in end_tokens)
    return Bans(
        known([*_tokens(fields, "suppress_tokens"), *lone]),
        known(_tokens(fields, "begin_suppress_tokens")),
        tuple(word for word in words if len(word) > 1 and known(word) == word),
    )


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
