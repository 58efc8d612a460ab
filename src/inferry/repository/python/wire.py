"""What the server and a model's worker say to each other.

The server gives orders over one socket, and each is answered with `Done` or `Failed`. Its other
news goes over a second, so that it gets through while the model is busy.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias, cast

import msgspec

from inferry.core.tensors import Array, Shape, Tensors, datatype_of, from_bytes, to_bytes

# A name, a datatype, a shape and content, which is read as a bytearray so that arrays are writable.
Packed: TypeAlias = tuple[str, str, Shape, bytearray]

SEQUENCE_START, SEQUENCE_END = 1, 2


def pack(tensors: Iterable[tuple[str, Array]]) -> list[Packed]:
    packed = [(name, datatype_of(array), array.shape, to_bytes(array)) for name, array in tensors]
    return cast("list[Packed]", packed)


def unpack(tensors: list[Packed]) -> Tensors:
    return {tensor[0]: from_bytes(*tensor) for tensor in tensors}


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class PackedRequest(msgspec.Struct, array_like=True, gc=False):
    number: int  # by which it is answered
    inputs: list[Packed]
    outputs: list[str]
    id: str
    parameters: dict[str, Any]
    sequence_id: int | str
    flags: int
    timeout_us: int


class PackedReply(_Message):
    """To a request, in either direction. With no outputs and no error, it only ends a stream."""

    number: int
    outputs: list[Packed] | None = None
    parameters: dict[str, Any] = {}
    error: tuple[str, str] | None = None  # a message and a kind
    is_last: bool = True


class Cancel(_Message):
    number: int


class Import(_Message):
    file: str
    version_folder: str
    config: str | None  # to be completed


class Initialize(_Message):
    arguments: dict[str, str]
    is_decoupled: bool


class Execute(_Message):
    requests: list[PackedRequest]


class Finalize(_Message):
    pass


class Done(_Message):
    began: float = 0.0
    ended: float = 0.0
    replies: list[PackedReply] = []
    config: str | None = None


class Failed(_Message):
    summary: str
    traceback: str
    place: str  # the innermost line of the model's own files


class Infer(_Message):
    """A model's call of another."""

    model: str
    version: str
    request: PackedRequest
    streams: bool


class Ask(_Message):
    """For one of `Services`. Unless its number is 0, a reply has the parameter `value`."""

    number: int
    service: str
    arguments: list[Any]


class Health(_Message):
    is_well: bool


Order: TypeAlias = Import | Initialize | Execute | Finalize
News: TypeAlias = PackedReply | Cancel
FromWorker: TypeAlias = Done | Failed | PackedReply | Cancel | Infer | Ask | Health
