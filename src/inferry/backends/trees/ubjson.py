"""Reading UBJSON as XGBoost writes it. Its own reader crashes or hangs on a damaged file."""

import struct
from typing import Any

import numpy as np

_NUMBERS = dict(zip(b"iUCIlLdD", (f">{code}" for code in "bBBhiqfd"), strict=True))
_CONSTANTS = dict(zip(b"ZTF", (None, True, False), strict=True))
_LENGTH = struct.Struct(">cQ")  # XGBoost writes each as an L


def decode(content: bytes) -> Any:
    """The value that it starts with, or a `ValueError`. An array of one type is a view of it."""
    try:
        return _value(content, 0)[0]
    except (LookupError, RecursionError, struct.error) as error:
        raise ValueError("It isn't whole UBJSON.") from error


def _value(content: bytes, at: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    marker, at = content[at], at + 1
    if marker == ord("S"):
        return _string(content, at)
    if marker == ord("["):
        return _array(content, at)
    if marker in _CONSTANTS:
        return _CONSTANTS[marker], at
    if marker != ord("{"):
        number = np.frombuffer(content, _NUMBERS[marker], 1, at)
        return number.item(), at + number.nbytes
    fields: dict[str, Any] = {}
    while content[at] != ord("}"):
        key, at = _string(content, at)
        if key in fields:  # readers differ in which of the two they keep
            raise ValueError(f"It has {key} twice.")
        fields[key], at = _value(content, at)
    return fields, at + 1


def _array(content: bytes, at: int) -> tuple[Any, int]:
    if content[at] == ord("$"):  # a type, then # and a count
        count, start = _length(content, at + 3)
        numbers = np.frombuffer(content, _NUMBERS[content[at + 1]], count, start)
        return numbers, start + numbers.nbytes
    items = []
    if content[at] == ord("#"):
        count, at = _length(content, at + 1)
        for _ in range(count):
            item, at = _value(content, at)
            items.append(item)
        return items, at
    while content[at] != ord("]"):
        item, at = _value(content, at)
        items.append(item)
    return items, at + 1


def _string(content: bytes, at: int) -> tuple[str, int]:
    length, start = _length(content, at)
    return content[start : start + length].decode(errors="surrogateescape"), start + length


def _length(content: bytes, at: int) -> tuple[int, int]:
    """The length that is written here, and where what it measures starts."""
    marker, length = _LENGTH.unpack_from(content, at)
    if marker != b"L" or length > len(content) - at - _LENGTH.size:
        raise ValueError("A length is wrong.")
    return length, at + _LENGTH.size
