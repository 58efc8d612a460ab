"""Tensors as JSON arrays. Nothing is cast, and NaN and the infinities pass both ways.

A large one is read and written in pieces. A Python object for each value would take many times
the tensor's memory, and making them all in one call would keep the GIL from the event loop.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.tensors import DTYPES, MISSING, Array, ColumnSpec, TensorSpec, tensor_error
from inferry.protocols.json_documents import encode_document, holds_specials

PIECE_BYTES, PIECE_VALUES = 1 << 17, 1 << 15

_Special = Literal["NaN", "-NaN", "Inf", "-Inf"]
# Just below the values that would round to infinity.
_LARGEST = {"FP16": 65519.0, "BF16": 3.396e38, "FP32": 3.4028235677e38}
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[,]"))
_HAS_A_VALUE = re.compile(rb"[^,\s]")
_RAGGED = "has rows of different lengths"


def decode_input(
    spec: TensorSpec, data: msgspec.Raw, datatype: str = "", count: int | None = None
) -> Array:
    """The data of a model's input. A `datatype` is the one that its client has stated."""
    are_cells = isinstance(spec, ColumnSpec)
    return decode_data(spec.name, datatype or spec.datatype, data, count, are_cells=are_cells)


def decode_data(
    name: str,
    datatype: str,
    data: msgspec.Raw,
    count: int | None = None,
    *,
    are_cells: bool = False,
) -> Array:
    """In the shape of its nesting. With a `count`, the data isn't read unless it has that many.

    A table's cells may be null or boolean, and those of BYTES may be numbers.
    """
    text = bytes(data)
    if datatype == "BYTES" and are_cells:
        text = _checked_cells(name, text)
    elif datatype == "BYTES":
        _check_strings(name, text)
    elif count and text.count(b",") + 1 != count:
        raise _miscount(name, text.count(b",") + bool(text.strip(b"[] \t\r\n")), count)
    depth = text.count(b"[", 0, len(text) - len(text.lstrip(b"[ \t\r\n")))
    if depth > limits.TENSOR_DEPTH:
        raise tensor_error(name, f"is nested {depth} deep, and the limit is {limits.TENSOR_DEPTH}")
    if len(text) > PIECE_BYTES and depth and datatype != "BYTES":
        array = _decode_in_pieces(name, datatype, text, depth, are_cells)
    else:
        array = _decode(name, datatype, text, depth, are_cells)
    if count is not None and array.size != count:
        raise _miscount(name, array.size, count)
    return array


def plain(name: str, array: Array) -> Any:
    """What `encode_document` writes as lists that are nested like the array."""
    if array.size <= PIECE_VALUES:
        return _listed(name, array)
    runs = (encode_document(run)[1:-1] for run in runs_of_rows(name, array))
    return msgspec.Raw(b"[%b]" % b",".join(runs))


def runs_of_rows(name: str, array: Array) -> Iterator[list[Any]]:
    """What `plain` makes of each row, some rows at a time."""
    if (row_size := math.prod(array.shape[1:])) > PIECE_VALUES:
        return ([plain(name, row)] for row in array)
    step = PIECE_VALUES // max(1, row_size)
    return (_listed(name, array[at : at + step]) for at in range(0, len(array), step))


def _listed(name: str, array: Array) -> Any:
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


def _check_strings(name: str, text: bytes) -> None:
    if holds_specials(text):
        raise tensor_error(name, "doesn't hold BYTES values: NaN and Infinity are numbers")
    if text.count(b'"') - text.count(rb"\"") > 2 * limits.TENSOR_STRINGS:
        raise tensor_error(name, f"has more strings than the limit of {limits.TENSOR_STRINGS}")


def _checked_cells(name: str, text: bytes) -> bytes:
    if text.count(b",") >= limits.TENSOR_STRINGS:
        raise tensor_error(name, f"has more cells than the limit of {limits.TENSOR_STRINGS}")
    return text.replace(rb'"\u004EaN"', b"null")  # as `decode_document` spells a bare NaN


def _decode(
    name: str, datatype: str, text: bytes, depth: int, are_cells: bool, start: int | None = None
) -> Array:
    """`start` is how many values went before, if this is a piece."""
    try:
        values = _decoder(datatype, depth, are_cells).decode(text)
    except ValueError as error:
        cause = str(error).replace("`$", "`data")
        cause = cause if datatype == "BYTES" else cause.replace("float | str", "float")
        if start is not None:
            cause = re.sub(r"`data\[(\d+)\]`$", lambda at: f"value {start + int(at[1])}", cause)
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
        raise tensor_error(name, _RAGGED) from None
    if are_cells and datatype == "BYTES" and b"null" in text:
        array[np.equal(array, None)] = MISSING  # type: ignore[call-overload]
    return array


def _decode_in_pieces(name: str, datatype: str, text: bytes, depth: int, are_cells: bool) -> Array:
    """The punctuation alone gives the shape, and what lies between the brackets the values."""
    shape = _shape_of(name, text.translate(None, _ALL_BUT_PUNCTUATION), depth)
    flat = text[1:-1] if depth == 1 else text.translate(None, b"[]")
    if not _HAS_A_VALUE.search(flat):
        return np.empty([*shape[:-1], 0], DTYPES[datatype])
    array = np.empty(math.prod(shape), DTYPES[datatype])
    start = filled = 0
    while start < len(flat):
        if (end := flat.find(b",", start + PIECE_BYTES)) < 0:
            end = len(flat)
        piece = _decode(name, datatype, b"[%b]" % flat[start:end], 1, are_cells, filled)
        array[filled : filled + piece.size] = piece
        start, filled = end + 1, filled + piece.size
    if filled != array.size:
        raise tensor_error(name, _RAGGED)
    return array.reshape(shape)


def _shape_of(name: str, punctuation: bytes, depth: int) -> list[int]:
    """From the inside out, the first list at each level is the pattern for the others."""
    shape, row = list[int](), b""
    for level in range(1, depth + 1):
        length = punctuation.find(b"]" * level) + level - (depth - level)
        shape.insert(0, max(1, (length - 1) // (len(row) + 1)))
        row = b"[%b%b]" % ((row + b",") * (shape[0] - 1), row)
    if row != punctuation:
        raise tensor_error(name, _RAGGED)
    return shape


def _miscount(name: str, found: int, count: int) -> InvalidRequestError:
    return tensor_error(name, f"has {found} values, and its shape needs {count}")


@cache
def _decoder(datatype: str, depth: int, are_cells: bool) -> msgspec.json.Decoder[Any]:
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
    if are_cells and datatype == "BYTES":
        kind = str | int | float | bool | None
    elif are_cells and dtype.kind not in "biu":
        kind = kind | bool | None
    for _ in range(depth):
        kind = list[kind]
    return msgspec.json.Decoder(kind)
