"""From a request's JSON to a call that a model can start. What can't be honoured is refused."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.generation import Sampling
from inferry.tasks.generation import TextGeneration

# These label a request for OpenAI's own books, or hint at a speed-up. No answer depends on them.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
# Features that we lack, and the values by which clients say that they don't want them.
_UNWANTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "store": (False,),
}
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass(frozen=True)
class Call:
    prompts: list[list[int]]
    sampling: Sampling
    streams: bool
    streams_usage: bool
    echoes: list[str] | None = None  # each prompt's text, if it is to be sent back


def parse_completion(body: dict[str, Any], model: TextGeneration) -> Call:
    fields, streams, streams_usage = _common(body)
    given = _required(fields, "prompt")
    echo = _flag(fields, "echo")
    # An encoder-decoder's answer is a whole summary or translation, with an end of its own.
    usual = None if model.has_encoder else _COMPLETION_TOKENS
    sampling = model.sampling({"max_tokens": usual, **fields})
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        model.check_size(len(given) * sampling.width)
        prompts = [model.encode(each, sampling, f"prompt[{i}]") for i, each in enumerate(given)]
    else:
        given, prompts = [given], [model.encode(given, sampling)]
    decode = model.tokenizer.decode
    texts = (each if isinstance(each, str) else decode(each) for each in given)
    return Call(prompts, sampling, streams, streams_usage, list(texts) if echo else None)


def parse_chat(body: dict[str, Any], model: TextGeneration) -> Call:
    fields, streams, streams_usage = _common(body)
    messages = _required(fields, "messages")
    limit = fields.pop("max_completion_tokens", None)
    if limit is not None and fields.setdefault("max_tokens", limit) != limit:
        raise InvalidRequestError(
            "max_tokens and max_completion_tokens differ. Send one.", param="max_tokens"
        )
    alternatives = check_number(
        "top_logprobs", fields.pop("top_logprobs", 0), Integral, 0, limits.TOP_LOGPROBS
    )
    if _flag(fields, "logprobs"):
        fields["logprobs"] = alternatives
    elif alternatives:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    sampling = model.sampling(fields)
    return Call([model.encode_chat(messages, sampling)], sampling, streams, streams_usage)


def _common(body: dict[str, Any]) -> tuple[dict[str, Any], bool, bool]:
    """The fields still to be read, whether to stream, and whether a stream ends with its usage."""
    fields = {
        name: value
        for name, value in body.items()
        if value is not None and name != "model" and name not in _LABELS
    }
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    for name, harmless in _UNWANTED.items():
        if (value := fields.pop(name, harmless[0])) not in harmless:
            raise InvalidRequestError(f"{name} = {quote(value)} is not supported.", param=name)

    options = fields.pop("stream_options", {})
    if not isinstance(options, dict) or any(options[key] for key in {*options} - {"include_usage"}):
        raise InvalidRequestError(
            f"stream_options supports only include_usage, not {quote(options)}.",
            param="stream_options",
        )
    return fields, _flag(fields, "stream"), _flag(options, "include_usage")


def _required(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise InvalidRequestError(f"{name} is required.", param=name)
    return fields.pop(name)


def _flag(fields: dict[str, Any], name: str) -> bool:
    value = fields.pop(name, None)
    if not isinstance(value, bool | None):
        raise InvalidRequestError(f"{name} must be true or false, not {quote(value)}.", param=name)
    return bool(value)
