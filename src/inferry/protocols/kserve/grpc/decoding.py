"""Decoding a message, once it is known not to take far more memory than its size.

Two bytes on the wire can be an empty tensor, which takes ninety once decoded, and one byte can be
an integer of eight. So a large message's outline is read first, which skips over all its data.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, TooLargeError

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def decode(kind: Any, content: bytes, most_typed_bytes: int = limits.BODY_BYTES) -> Any:
    try:
        # A field takes two bytes or more.
        if len(content) > min(2 * limits.GRPC_FIELDS, most_typed_bytes):
            _check_outline(kind.DESCRIPTOR, memoryview(content), most_typed_bytes)
        return kind.FromString(content)
    except DecodeError:
        raise InvalidRequestError(f"The message is no {kind.DESCRIPTOR.name}.") from None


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
    at = 0
    while at < len(content):
        tag, at = _varint(content, at)
        field, wire_type, typed = descriptor.fields_by_number.get(tag >> 3), tag & 7, 0
        if wire_type == _VARINT:
            _, at = _varint(content, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        elif wire_type == _DELIMITED:
            length, at = _varint(content, at)
            if field and field.message_type and field.name != "contents":
                yield from _typed_sizes(field.message_type, content[at : at + length])
            elif field and field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                typed = length
            at += length
        else:
            raise DecodeError
        if at > len(content):
            raise DecodeError
        yield typed


def _varint(content: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for i, byte in enumerate(content[start : start + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, start + i + 1
    raise DecodeError
