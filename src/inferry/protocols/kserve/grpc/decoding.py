"""Decoding a message, once it is known not to take far more memory than its size.

Two bytes on the wire can be an empty tensor, which takes ninety once decoded, and one byte can be
an integer of eight. So a large message's outline is read first, which skips over all its data.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, TooLargeError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class _Field(NamedTuple):
    number: int
    whole: memoryview
    value: memoryview | None  # if it has a length


def decode(kind: Any, content: bytes, most_typed_bytes: int = limits.BODY_BYTES) -> Any:
    try:
        # A field takes two bytes or more.
        if len(content) > min(2 * limits.GRPC_FIELDS, most_typed_bytes):
            _check_outline(kind.DESCRIPTOR, memoryview(content), most_typed_bytes)
        return kind.FromString(content)
    except DecodeError:
        raise InvalidRequestError(f"The message is no {kind.DESCRIPTOR.name}.") from None


def decode_around(
    kind: Any, number: int, content: memoryview, most_typed_bytes: int
) -> tuple[Any, list[memoryview]]:
    """The message without one repeated field of bytes, and views of that field's values."""
    try:
        _check_outline(kind.DESCRIPTOR, content, most_typed_bytes)
        fields = list(_fields(content))
        values = [x.value for x in fields if x.number == number and x.value is not None]
        return kind.FromString(b"".join(x.whole for x in fields if x.number != number)), values
    except DecodeError:
        raise InvalidRequestError(f"The message is no {kind.DESCRIPTOR.name}.") from None


@lru_cache(1024)
def field_head(number: int, length: int) -> bytes:
    """What precedes that many bytes of a field."""
    head = [number << 3 | _DELIMITED]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def _check_outline(descriptor: Any, content: memoryview, most_typed_bytes: int) -> None:
    sizes = list(islice(_typed_sizes(descriptor, content), limits.GRPC_FIELDS + 1))
    if len(sizes) > limits.GRPC_FIELDS:
        raise TooLargeError(f"The message has more fields than the limit of {limits.GRPC_FIELDS}.")
    if sum(sizes) > most_typed_bytes:
        raise TooLargeError(
            f"The tensors' contents take {sum(sizes)} bytes, and the limit is {most_typed_bytes}. "
            "Send them in raw_input_contents, or raise --http-max-input-size."
        )


def _typed_sizes(descriptor: Any, content: memoryview) -> Iterator[int]:
    """For each field, nested ones too, how many of its bytes are values that are decoded singly."""
    for number, _, value in _fields(content):
        field, typed = descriptor.fields_by_number.get(number), 0
        if field and value is not None:
            if field.message_type and field.name != "contents":
                yield from _typed_sizes(field.message_type, value)
            elif field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                typed = len(value)
        yield typed


def _fields(content: memoryview) -> Iterator[_Field]:
    at = 0
    while (begin := at) < len(content):
        tag, at = _varint(content, at)
        wire_type, value = tag & 7, None
        if wire_type == _VARINT:
            _, at = _varint(content, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        elif wire_type == _DELIMITED:
            length, at = _varint(content, at)
            value, at = content[at : at + length], at + length
        else:
            raise DecodeError
        if at > len(content):
            raise DecodeError
        yield _Field(tag >> 3, content[begin:at], value)


def _varint(content: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for i, byte in enumerate(content[start : start + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, start + i + 1
    raise DecodeError
