"""What the server and a model's worker say to each other.

The server gives orders over one socket, and each is answered with `Done` or `Failed`. Its other
news goes over a second, so that it gets through while the model is busy.

The two may have different Pythons and numpys, so a message holds only built-in types.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from inferry.core.frames import MessageForm
from inferry.core.tensors import Array, Shape, Tensors, datatype_of, from_bytes, to_bytes

# A name, a datatype, a shape and content, which is a bytearray so that arrays are writable.
Packed: TypeAlias = tuple[str, str, Shape, bytearray]

SEQUENCE_START, SEQUENCE_END = 1, 2
_COPIED_VALUES = 1024  # up to which a second copy costs less than a view


def pack(name: str, array: Array) -> Packed:
    is_viewed = array.size > _COPIED_VALUES and array.dtype.kind in "biuf"
    content = array.data if is_viewed and array.flags.c_contiguous else to_bytes(array)
    return name, datatype_of(array), array.shape, bytearray(content)


def unpack(tensors: list[Packed]) -> Tensors:
    return {tensor[0]: from_bytes(*tensor) for tensor in tensors}


class PackedRequest(NamedTuple):
    number: int  # by which it is answered
    inputs: list[Packed]
    outputs: list[str]
    id: str
    parameters: dict[str, Any]
    sequence_id: int | str
    flags: int
    timeout_us: int


class PackedReply(NamedTuple):
    """To a request, in either direction. With no outputs and no error, it only ends a stream."""

    number: int
    outputs: list[Packed] | None = None
    parameters: dict[str, Any] = {}  # noqa: RUF012
    error: tuple[str, str] | None = None  # a message and a kind
    is_last: bool = True


class Cancel(NamedTuple):
    number: int


class Import(NamedTuple):
    file: str
    version_folder: str
    config: str | None  # to be completed


class Initialize(NamedTuple):
    arguments: dict[str, str]
    is_decoupled: bool


class Execute(NamedTuple):
    requests: list[PackedRequest]


class Finalize(NamedTuple):
    pass


class Done(NamedTuple):
    began: float = 0.0
    ended: float = 0.0
    config: str | None = None
    replies: Sequence[PackedReply] = ()


class Failed(NamedTuple):
    summary: str
    traceback: str
    place: str  # the innermost line of the model's own files


class Infer(NamedTuple):
    """A model's call of another."""

    model: str
    version: str
    streams: bool
    request: PackedRequest


class Ask(NamedTuple):
    """For one of `Services`. Unless its number is 0, a reply has the parameter `value`."""

    number: int
    service: str
    arguments: list[Any]


class Health(NamedTuple):
    is_well: bool


Order: TypeAlias = Import | Initialize | Execute | Finalize
News: TypeAlias = PackedReply | Cancel
FromWorker: TypeAlias = Done | Failed | PackedReply | Cancel | Infer | Ask | Health

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in get_args(Order | FromWorker)}


def _flatten(message: Order | FromWorker) -> tuple[Any, ...]:
    name = type(message).__name__
    match message:
        case Execute() | Done():
            return name, *message[:-1], list(map(tuple, message[-1]))
        case Infer():
            return name, *message[:-1], tuple(message.request)
    return name, *message


def _restore(flat: tuple[Any, ...]) -> Any:
    name, *fields = flat
    match name:
        case "Execute":
            fields[-1] = list(map(PackedRequest._make, fields[-1]))
        case "Done":
            fields[-1] = list(map(PackedReply._make, fields[-1]))
        case "Infer":
            fields[-1] = PackedRequest._make(fields[-1])
    return _KINDS[name]._make(fields)


FORM = MessageForm(_flatten, _restore)
