"""Tensors as JSON arrays. Nothing is cast, and NaN and the infinities pass both ways."""

import json
import re
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from inferry.core.errors import InvalidRequestError, quote
from inferry.core.tensors import DTYPES, Array, tensor_error

_MAX_DEPTH = 32
_STRING_OR_SPECIAL = re.compile(rb'"(?:[^"\\]+|\\.?)*"?|(-?)(NaN|Inf)(?:inity)?')
_Special = Literal["NaN", "-NaN", "Inf", "-Inf"]
# Just below the values that would round to infinity.
_LARGEST = {"FP16": 65519.0, "BF16": 3.396e38, "FP32": 3.4028235677e38}


def decode_document(body: bytes, decoder: msgspec.json.Decoder[Any]) -> Any:
    """Raises `msgspec.ValidationError` for JSON of the wrong form."""
    try:
        try:
            return decoder.decode(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_quote_specials(body.removeprefix(b"\xef\xbb\xbf")))
    except msgspec.ValidationError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body is not JSON in UTF-8: {error}.") from None


def decode_data(name: str, datatype: str, data: msgspec.Raw, count: int | None = None) -> Array:
    """In the shape of its nesting. With a `count`, the data isn't read unless it has that many."""
    text = bytes(data)
    if count is not None and datatype != "BYTES" and text.count(b",") + 1 != max(count, 1):
        raise _miscount(name, text.count(b",") + bool(text.strip(b"[] \t\r\n")), count)
    depth = text.count(b"[", 0, len(text) - len(text.lstrip(b"[ \t\r\n")))
    if depth > _MAX_DEPTH:
        raise tensor_error(name, f"is nested {depth} deep, and the limit is {_MAX_DEPTH}")
    try:
        values = _decoder(datatype, depth).decode(text)
    except ValueError as error:
        cause = str(error).replace("`$", "`data").replace("float | str", "float")
        raise tensor_error(name, f"doesn't hold {datatype} values: {cause}") from None
    try:
        if datatype == "BF16":
            values = np.array(values, np.float32)
        array = np.array(values, DTYPES[datatype])
        if array.ndim < depth:
            raise ValueError
    except OverflowError:
        raise tensor_error(name, f"holds a number too large for {datatype}") from None
    except ValueError:
        raise tensor_error(name, "has rows of different lengths") from None
    if count is not None and array.size != count:
        raise _miscount(name, array.size, count)
    return array


def plain(name: str, array: Array) -> Any:
    """Python's own values, nested like the array."""
    if array.dtype.kind in "biuf":
        return array.tolist()
    if array.dtype == DTYPES["BF16"]:
        return array.astype(np.float32).tolist()
    try:
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeDecodeError:
        raise InvalidRequestError(
            f"The output {quote(name)} isn't UTF-8, so JSON can't hold it. Ask for binary data."
        ) from None
    return np.array(texts, dtype=object).reshape(array.shape).tolist()


def encode_document(document: object) -> bytes:
    encoded = msgspec.json.encode(document)
    if b"null" in encoded:  # which msgspec writes for NaN
        return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
    return encoded


def _miscount(name: str, found: int, count: int) -> InvalidRequestError:
    return tensor_error(name, f"has {found} values, and its shape needs {count}")


def _quote_specials(body: bytes) -> bytes:
    if b"NaN" not in body and b"Inf" not in body:
        return body
    return _STRING_OR_SPECIAL.sub(lambda m: b'"%b%b"' % (m[1], m[2]) if m[2] else m[0], body)


@cache
def _decoder(datatype: str, depth: int) -> msgspec.json.Decoder[Any]:
    dtype = DTYPES[datatype]
    kind: Any
    if datatype in ("BOOL", "BYTES"):
        kind = bool if datatype == "BOOL" else str
    elif dtype.kind in "iu":
        span = np.iinfo(dtype)
        kind = Annotated[int, msgspec.Meta(ge=span.min, le=span.max if span.max < 2**63 else None)]
    else:
        largest = _LARGEST.get(datatype)
        kind = Annotated[float, msgspec.Meta(ge=largest and -largest, le=largest)] | _Special
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)
