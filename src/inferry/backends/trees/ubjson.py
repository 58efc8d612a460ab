"""Checking XGBoost's UBJSON, whose own reader crashes or hangs on a file that is cut off."""

import struct

_WIDTHS = dict(zip(b"ZTFiUCIldLD", (0, 0, 0, 1, 1, 1, 2, 4, 4, 8, 8), strict=True))
_LENGTH = struct.Struct(">cQ")  # XGBoost writes each as an L


def is_whole(content: bytes) -> bool:
    """Whether it starts with one value, all of which is there."""
    try:
        return _skip(content, 0) <= len(content)
    except (LookupError, RecursionError, ValueError, struct.error):
        return False


def _skip(content: bytes, at: int) -> int:
    """Returns where the value that starts here ends."""
    marker, at = content[at], at + 1
    if marker == ord("S"):
        return sum(_length(content, at))
    if marker == ord("["):
        return _skip_array(content, at)
    if marker != ord("{"):
        return at + _WIDTHS[marker]
    while content[at] != ord("}"):
        at = _skip(content, sum(_length(content, at)))
    return at + 1


def _skip_array(content: bytes, at: int) -> int:
    if content[at] == ord("$"):  # a type, then # and a count
        count, start = _length(content, at + 3)
        return start + count * _WIDTHS[content[at + 1]]
    if content[at] == ord("#"):
        count, at = _length(content, at + 1)
        for _ in range(count):
            at = _skip(content, at)
        return at
    while content[at] != ord("]"):
        at = _skip(content, at)
    return at + 1


def _length(content: bytes, at: int) -> tuple[int, int]:
    """The length that is written here, and where what it measures starts."""
    marker, length = _LENGTH.unpack_from(content, at)
    if marker != b"L" or length > len(content):
        raise ValueError(marker)
    return length, at + _LENGTH.size
