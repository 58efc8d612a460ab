"""JSON as clients write it, which for tensors includes NaN and the infinities."""

import gc
import json
import math
import re
from typing import Any

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, ResultError
from inferry.protocols.json_outline import check_outline
from inferry.transport.asgi import Exchange, by_size

_BOM = b"\xef\xbb\xbf"
_LARGE_BYTES = 1 << 18
_GROWTH = 4  # a body, its JSON and its tokens take about so many times its size
_ANY = msgspec.json.Decoder()
_STRING_OR_REST = re.compile(rb'"[^"]*"?|[^"]+')
# msgspec reads these only in quotes. No client escapes a letter, so they can still be told apart.
_QUOTED = {b"NaN": rb'"\u004EaN"', b"Inf": rb'"\u0049nf"'}
_SPELLED = {str(float(x)): msgspec.Raw(x) for x in ("NaN", "Infinity", "-Infinity")}
_QUOTED_SPECIAL = re.compile(rb'"(-?)\\u00(?:4E(a)N|49nf)"')


def decode_document(body: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    """A bare NaN reads as "NaN". Raises `msgspec.ValidationError` for JSON of the wrong form."""
    try:
        try:
            return decoder.decode(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_quote_specials(body.removeprefix(_BOM)))
    except msgspec.ValidationError:
        raise
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None


def holds_specials(part: bytes) -> bool:
    """Whether a raw part of a document was sent with a bare NaN or infinity."""
    return b"\\" in part and _QUOTED_SPECIAL.search(part) is not None


def decode_strictly(text: bytes) -> Any:
    """Any value that the standard allows."""
    check_outline(text)
    # The collector would walk a large document again and again while it is being built.
    pauses = len(text) > _LARGE_BYTES and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        return _ANY.decode(text.removeprefix(_BOM))
    except (ValueError, RecursionError) as error:
        raise _not_json(error) from None
    finally:
        if pauses:
            gc.enable()


async def read_json(exchange: Exchange) -> Any:
    body = await exchange.read_body(growth=_GROWTH)
    return await by_size(len(body), decode_strictly, body)


def decode_value(text: bytes) -> Any:
    """Any value, with floats for NaN and the infinities. It may be a raw part of a document."""
    text = _quote_specials(text)
    value = decode_strictly(text)
    if not holds_specials(text):
        return value
    try:
        return json.loads(
            _QUOTED_SPECIAL.sub(lambda m: b"NaN" if m[2] else m[1] + b"Infinity", text)
        )
    except ValueError as error:
        raise _not_json(error) from None


def encode_document(document: object) -> bytes:
    encoded = msgspec.json.encode(document)
    if b"null" in encoded:  # which msgspec writes for NaN
        return msgspec.json.encode(_with_specials(document))
    return encoded


def encode_result(result: object, *, keeps_specials: bool) -> bytes:
    """What a user's function returned. Unless they are kept, NaN and the infinities are null."""
    try:
        if keeps_specials:
            return encode_document(msgspec.to_builtins(result, enc_hook=_plain))
        return msgspec.json.encode(result, enc_hook=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ResultError(f"The model's result can't be written as JSON: {error}.") from error


def _not_json(error: Exception) -> InvalidRequestError:
    if isinstance(error, RecursionError):
        return InvalidRequestError(f"The JSON is nested over {limits.JSON_DEPTH} deep.")
    return InvalidRequestError(f"The body is not JSON in UTF-8: {error}.")


def _quote_specials(body: bytes) -> bytes:
    def quoted(found: re.Match[bytes]) -> bytes:
        if (text := found[0]).startswith(b'"'):
            return text
        text = text.replace(b"Infinity", b"Inf")
        for word, replacement in _QUOTED.items():
            text = text.replace(word, replacement)
        return text.replace(b'-"', b'"-')

    if b"NaN" not in body and b"Inf" not in body:
        return body
    # Spelled so, no escape hides a string's end.
    body = body.replace(rb"\\", rb"\u005c").replace(rb"\"", rb"\u0022")
    return _STRING_OR_REST.sub(quoted, body)


def _with_specials(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else _SPELLED[str(value)]
    if isinstance(value, list | tuple):
        return list(map(_with_specials, value))
    if isinstance(value, dict):
        return {name: _with_specials(each) for name, each in value.items()}
    return value


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars, and pydantic's models."""
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
