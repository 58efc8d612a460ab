"""A gRPC call on an HTTP/2 stream: messages in, and messages and a status out."""

import asyncio
import struct
import urllib.parse
from collections.abc import Callable
from functools import partial
from typing import Any

from inferry.core import limits
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    TooLargeError,
    UnavailableError,
    kind_of,
)
from inferry.core.inference import Response
from inferry.core.tensors import Buffer
from inferry.protocols.access import Access, Fields, Need
from inferry.protocols.compression import inflate
from inferry.protocols.guests import CROWDED
from inferry.protocols.header_blocks import header_block
from inferry.protocols.http import as_refusal
from inferry.protocols.http2 import Code, Stream
from inferry.protocols.kserve.grpc import messages, methods
from inferry.protocols.kserve.grpc.streams import InferenceStream
from inferry.protocols.kserve.service import Service
from inferry.protocols.request_log import RequestLog, is_logging_requests

_INFER, _STREAM = (
    f"{methods.SERVICE}{name}".encode() for name in ("ModelInfer", "ModelStreamInfer")
)
_PREFIX = struct.Struct(">?I")  # of a message: whether it is compressed, and its length
_OPENING = header_block(
    [
        (":status", "200"),
        ("content-type", "application/grpc"),
        ("grpc-accept-encoding", "identity,deflate,gzip"),
    ]
)
_SUCCESS = header_block([("grpc-status", "0")])
_STATUSES = {
    "CANCELLED": 1,
    "UNKNOWN": 2,
    "INVALID_ARG": 3,
    "NOT_FOUND": 5,
    "ALREADY_EXISTS": 6,
    "UNSUPPORTED": 12,
    "INTERNAL": 13,
    "UNAVAILABLE": 14,
}
_BY_HTTP_STATUS = {401: 16, 403: 7, 413: 8}  # which Triton's kinds don't tell apart
_NEEDS = {
    b"/grpc.health.v1.Health/Check": Need.NOTHING,
    **{
        f"{methods.SERVICE}{name}".encode(): need
        for need, names in (
            (Need.NOTHING, ("ServerLive", "ServerReady", "ModelReady")),
            (Need.ADMIN_KEY, ("RepositoryModelLoad", "RepositoryModelUnload")),
        )
        for name in names
    },
}
_MOST_BYTES = {
    **dict.fromkeys((_INFER, _STREAM), limits.GRPC_MESSAGE_BYTES),
    # Anyone may send these.
    **{path: limits.HEAD_BYTES for path, need in _NEEDS.items() if need is Need.NOTHING},
}
_NAME_BYTES = 256  # of a method or an encoding. A call keeps no more of its metadata
_DETAILS_BYTES = 2000  # they are percent-encoded, and a client takes 8 KiB of headers


def accept(service: Service, access: Access, stream: Stream, headers: Fields) -> "Call":
    path = headers.get(b":path", b"")
    try:
        access.check_key(_NEEDS.get(path, Need.KEY), headers)
    except InferryError as error:
        return RefusedCall(service, stream, headers, error)
    return (StreamingCall if path == _STREAM else UnaryCall)(service, stream, headers)


class Call:
    _has_begun = _has_ended = False
    _status = _STATUSES["CANCELLED"]
    _entry: RequestLog | None = None
    _counted = 0  # bytes of its input, as its connection last heard

    def __init__(self, service: Service, stream: Stream, headers: Fields) -> None:
        self._service, self._stream = service, stream
        self._input = bytearray()
        self._path = headers.get(b":path", b"")[:_NAME_BYTES]
        self._encoding = headers.get(b"grpc-encoding", b"identity")[:_NAME_BYTES]
        if is_logging_requests():
            self._entry = RequestLog("gRPC", self._path.decode(errors="replace"), headers)

    def on_data(self, data: Buffer) -> None:
        if self._has_ended:
            return
        buffer, most = self._input, _MOST_BYTES.get(self._path, limits.BODY_BYTES)
        buffer += data
        try:
            while len(buffer) >= _PREFIX.size and not self._has_ended:
                is_compressed, length = _PREFIX.unpack_from(buffer)
                if length > most:
                    raise TooLargeError(f"The limit for messages is {most} bytes.")
                if len(buffer) < (end := _PREFIX.size + length):
                    break
                content = bytes(memoryview(buffer)[_PREFIX.size : end])
                del buffer[:end]
                if is_compressed:
                    most_inflated = min(most, self._service.rules.max_body_bytes)
                    content = inflate(content, self._encoding, most_inflated)
                self._on_message(content)
        except Exception as error:
            self._end(error)
        if buffer or self._counted:
            self._count_input()
            if buffer and self._stream.connection.guest.is_crowding:
                self._end(UnavailableError(CROWDED))

    def on_end(self) -> None:
        if self._input:
            self._end(InvalidRequestError("The call ended inside a message."))

    def on_close(self) -> None:
        self._has_ended = True
        self._drop_input()
        if self._entry:
            self._entry.close(self._status)

    def _on_message(self, content: bytes) -> None:
        raise NotImplementedError

    def _count_input(self) -> None:
        self._stream.connection.guest.note_arriving(len(self._input) - self._counted)
        self._counted = len(self._input)

    def _drop_input(self) -> None:
        if self._input or self._counted:
            self._input.clear()
            self._count_input()

    def _write(self, content: bytes) -> None:
        if len(content) > limits.GRPC_MESSAGE_BYTES:
            self._end(TooLargeError(f"The response is {len(content)} bytes, too many for gRPC."))
        elif not self._has_ended:
            self._begin()
            self._stream.write(_PREFIX.pack(False, len(content)) + content)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._stream.begin(_OPENING)

    def _end(self, error: Exception | None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._status, trailers = 0, _SUCCESS
            if error:
                self._drop_input()
                refusal = as_refusal(error)
                self._status = _BY_HTTP_STATUS.get(refusal.status) or _STATUSES[kind_of(refusal)]
                trailers = _failure(self._status, refusal)
            self._stream.end(trailers if self._has_begun else _OPENING + trailers)


class RefusedCall(Call):
    """It is answered at its first message, which is not read."""

    def __init__(self, service: Service, stream: Stream, headers: Fields, error: Exception) -> None:
        super().__init__(service, stream, headers)
        self._error = error

    def on_data(self, data: Buffer) -> None:
        self._end(self._error)

    def on_end(self) -> None:
        self._end(self._error)


class UnaryCall(Call):
    _outcome: "asyncio.Future[Any] | None" = None

    def on_end(self) -> None:
        super().on_end()
        if self._outcome is None:
            self._end(InvalidRequestError("The call has no message."))

    def on_close(self) -> None:
        super().on_close()
        if self._outcome:
            self._outcome.cancel()

    def _on_message(self, content: bytes) -> None:
        if self._outcome:
            raise InvalidRequestError("This method takes one message.")
        encode: Callable[[Any], bytes] = bytes
        if self._path == _INFER:
            message = messages.decode_request(content, self._service)
            asked = messages.parse(message, self._service)
            self._outcome, encode = asked.model.submit(asked.request), partial(_encode, asked)
        else:
            work = methods.answer(self._service, self._path.decode(errors="replace"), content)
            self._outcome = asyncio.create_task(work)
        self._outcome.add_done_callback(partial(self._finish, encode))

    def _finish(self, encode: Callable[[Any], bytes], outcome: "asyncio.Future[Any]") -> None:
        if not outcome.cancelled():
            try:
                self._write(encode(outcome.result()))
            except Exception as error:
                self._end(error)
            self._end(None)


class StreamingCall(Call):
    def __init__(self, service: Service, stream: Stream, headers: Fields) -> None:
        super().__init__(service, stream, headers)
        stops = headers.get(b"triton_grpc_error") == b"true"
        self._requests = InferenceStream(service, self._write, self._end, stops_on_error=stops)
        self._begin()  # some clients wait for the headers before they send

    def on_end(self) -> None:
        super().on_end()
        self._requests.half_close()

    def on_close(self) -> None:
        super().on_close()
        self._requests.cancel()

    def _on_message(self, content: bytes) -> None:
        self._requests.receive(content)

    def _write(self, content: bytes) -> None:
        stream = self._stream
        if stream.unsent + 256 * len(stream.backlog) > limits.UNREAD_BYTES:
            stream.connection.reset(stream, Code.ENHANCE_YOUR_CALM)
        super()._write(content)


def _encode(asked: messages.Asked, response: Response) -> bytes:
    return bytes(messages.render(asked, response).SerializeToString())


def _failure(status: int, refusal: InferryError) -> bytes:
    details = str(refusal).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
    message = urllib.parse.quote(details.strip(), safe=" '\"[](),:;/=")
    return header_block([("grpc-status", str(status)), ("grpc-message", message)])
