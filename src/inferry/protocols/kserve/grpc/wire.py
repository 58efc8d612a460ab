"""What the server and its gRPC relay say to each other. Each call or stream has a number."""

from typing import TypeAlias

import msgspec

SERVICE = "/inference.GRPCInferenceService/"
STREAM = SERVICE + "ModelStreamInfer"


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Listen(_Message):
    host: str
    port: int


class Drain(_Message):
    seconds: float


class Listening(_Message):
    succeeded: bool


class Call(_Message):
    """Opens a call, with its request. A stream is opened with none, and they follow as `Data`."""

    number: int
    method: str
    content: bytes
    stops_on_error: bool = False


class Data(_Message):
    number: int
    content: bytes


class HalfClose(_Message):
    """The client has no more requests for the stream."""

    number: int


class Cancel(_Message):
    number: int


class End(_Message):
    number: int
    content: bytes = b""  # the response to a call that is no stream
    code: str = "OK"
    details: str = ""


ToRelay: TypeAlias = Listen | Drain | Data | End
FromRelay: TypeAlias = Listening | Call | Data | HalfClose | Cancel
