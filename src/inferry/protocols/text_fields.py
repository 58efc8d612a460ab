"""Fields that several APIs for text share."""

from typing import Any

import msgspec

from inferry.core import limits
from inferry.core.bodies import Body, Json
from inferry.core.errors import InvalidRequestError
from inferry.core.generation import TokenLogprob
from inferry.engine.executors.base import Floats
from inferry.tasks.inputs import Inputs
from inferry.tasks.tokenizer import Tokenizer

EMPTY: tuple[object, ...] = ([], {}, "")

Text = str | list[int]
# A text, or a list of texts and of pairs. Token ids may stand for any text.
Texts = str | list[int | str | list[int | Text]]


class ModelRequest(Body, kw_only=True):
    model: str | None = None  # may be left out if only one can answer


def inputs_of(given: object, name: str, *, allows_blank_half: bool = False) -> Inputs:
    if given == []:
        raise InvalidRequestError(f"{name} is empty.", param=name)
    if isinstance(given, list) and not isinstance(given[0], int):
        check_count(len(given), "texts", name)
    return Inputs.of(given, name, allows_blank_half=allows_blank_half)


def check_count(count: int, what: str, name: str) -> None:
    if count > limits.TEXTS:
        raise InvalidRequestError(
            f"The request has {count} {what}, and the limit is {limits.TEXTS}.", param=name
        )


def vector_json(vector: Floats) -> msgspec.Raw:
    """As Python's floats, many vectors would take four times the memory of their JSON."""
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def spell(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. Part of a character is spelled in bytes, so that it stays distinct."""
    piece = tokenizer.piece(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def logprobs_json(tokenizer: Tokenizer, logprobs: list[TokenLogprob] | None) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = tokenizer.piece(token)
        return {"token": spell(tokenizer, token), "logprob": logprob, "bytes": list(piece)}

    return [
        {**entry(token, logprob), "top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in logprobs or ()
    ]


def alternatives(is_wanted: bool, top_logprobs: int) -> int | None:
    """The option `logprobs`, from the two fields that chat APIs have for it."""
    if top_logprobs and not is_wanted:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    return top_logprobs if is_wanted else None


def with_llama_cpp_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """For llama.cpp and Ollama a seed of -1 is none, and their penalty looks 64 tokens back."""
    if fields.get("seed") == -1:
        del fields["seed"]
    return {"repeat_last_n": 64, **fields} if "repeat_penalty" in fields else fields


# Samplers of theirs that Inferry lacks, with the values that turn them off.
LLAMA_CPP_SAMPLERS: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "min_keep": (0, 1),
}
