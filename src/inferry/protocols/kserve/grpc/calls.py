"""A gRPC call on an HTTP/2 stream: messages in, and messages and a status out."""

import asyncio
import re
import struct
import urllib.parse
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferry.core import limits
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    ModelError,
    TooLargeError,
    UnavailableError,
    kind_of,
)
from inferry.core.inference import Answer
from inferry.core.tensors import Buffer
from inferry.protocols.access import Access, Fields, Need
from inferry.protocols.compression import inflate
from inferry.protocols.guests import CROWDED
from inferry.protocols.header_blocks import OVERSIZED, header_block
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
_NOT_GRPC = header_block([(":status", "415")])
_SUCCESS = header_block([("grpc-status", "0")])
_STATUSES = {
    "CANCELLED": 1,
    "UNKNOWN": 2,
    "INVALID_ARG": 3,
    "DEADLINE_EXCEEDED": 4,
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
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NAME_BYTES = 256  # of a method or an encoding. A call keeps no more of its metadata
_DETAILS_BYTES = 2000  # they are percent-encoded, and a client takes 8 KiB of headers


def accept(service: Service, access: Access, stream: Stream, headers: Fields) -> "Call":
    path = headers.get(b":path", b"")
    if headers is OVERSIZED:
        cause = f"The metadata is over the limit of {limits.HEAD_BYTES} bytes."
        return RefusedCall(service, stream, headers, TooLargeError(cause))
    if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
        return OtherRequest(service, stream, headers)
    try:
        access.check_key(_NEEDS.get(path, Need.KEY), headers)
    except InferryError as error:
        return RefusedCall(service, stream, headers, error)
    return (StreamingCall if path == _STREAM else UnaryCall)(service, stream, headers)


class Call:
    _has_begun = _has_ended = False
    _status = _STATUSES["CANCELLED"]
    _entry: RequestLog | None = None
    _timer: asyncio.TimerHandle | None = None
    _counted = 0  # bytes of its input, as its connection last heard

    def __init__(self, service: Service, stream: Stream, headers: Fields) -> None:
        self._service, self._stream = service, stream
        self._input = bytearray()
        self._path = headers.get(b":path", b"")[:_NAME_BYTES]
        self._encoding = headers.get(b"grpc-encoding", b"identity")[:_NAME_BYTES]
        if is_logging_requests():
            self._entry = RequestLog("gRPC", self._path.decode(errors="replace"), headers)
        if b"grpc-timeout" in headers and (timeout := _TIMEOUT.fullmatch(headers[b"grpc-timeout"])):
            seconds = int(timeout[1]) * _UNIT_SECONDS[timeout[2]]
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)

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
                content: Buffer = memoryview(buffer)[_PREFIX.size : end]
                if length > messages.COPIED_BYTES:  # it keeps the buffer
                    buffer = self._input = buffer[end:]
                else:
                    content = bytes(content)
                    del buffer[:end]
                if is_compressed:
                    most_inflated = min(most, self._service.rules.max_body_bytes)
                    content = inflate(bytes(content), self._encoding, most_inflated)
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
        if self._timer:
            self._timer.cancel()
        if self._entry:
            self._entry.close(self._status)

    def _on_message(self, content: Buffer) -> None:
        raise NotImplementedError

    def _expire(self, seconds: float) -> None:
        """Closing its stream withdraws its work."""
        self._end(ModelError(f"The call's deadline of {seconds:g} s passed.", "DEADLINE_EXCEEDED"))
        self._stream.connection.reset(self._stream, Code.CANCEL)  # if it can't take the status

    def _count_input(self) -> None:
        self._stream.connection.guest.note_arriving(len(self._input) - self._counted)
        self._counted = len(self._input)

    def _drop_input(self) -> None:
        if self._input or self._counted:
            self._input.clear()
            self._count_input()

    def _write(self, parts: Sequence[Buffer]) -> None:
        """The parts of one message."""
        if (size := sum(map(len, parts))) > limits.GRPC_MESSAGE_BYTES:
            self._end(TooLargeError(f"The response is {size} bytes, too many for gRPC."))
        elif not self._has_ended:
            self._begin()
            self._stream.write(_PREFIX.pack(False, size) + parts[0])
            for part in parts[1:]:
                self._stream.write(part)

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


class OtherRequest(Call):
    """It isn't gRPC, so its sender would take a status of 200 for a success."""

    def on_data(self, data: Buffer) -> None:
        self.on_end()

    def on_end(self) -> None:
        self._status = _STATUSES["INVALID_ARG"]
        self._stream.end(_NOT_GRPC)


class UnaryCall(Call):
    _outcome: "asyncio.Future[Any] | None" = None
    _asked: messages.Asked | None = None

    def on_end(self) -> None:
        super().on_end()
        if self._outcome is None:
            self._end(InvalidRequestError("The call has no message."))

    def on_close(self) -> None:
        super().on_close()
        if self._outcome:
            self._outcome.cancel()

    def _on_message(self, content: Buffer) -> None:
        if self._outcome:
            raise InvalidRequestError("This method takes one message.")
        if self._path == _INFER:
            message, raw = messages.decode_request(content, self._service)
            self._outcome = self._service.when_loaded(
                message.model_name, len(content), partial(self._submit, message, raw)
            )
        else:
            path = self._path.decode(errors="replace")
            self._outcome = asyncio.create_task(methods.answer(self._service, path, bytes(content)))
        self._outcome.add_done_callback(self._finish)

    def _submit(self, message: Any, raw: Sequence[Buffer]) -> Answer:
        self._asked = asked = messages.parse(message, raw, self._service)
        return asked.model.submit(asked.request)

    def _finish(self, outcome: "asyncio.Future[Any]") -> None:
        if not outcome.cancelled():
            try:
                result = outcome.result()
                self._write(messages.encode(self._asked, result) if self._asked else [result])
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

    def _on_message(self, content: Buffer) -> None:
        self._requests.receive(content)

    def _write(self, parts: Sequence[Buffer]) -> None:
        stream = self._stream
        if stream.unsent + 256 * len(stream.backlog) > limits.UNREAD_BYTES:
            stream.connection.reset(stream, Code.ENHANCE_YOUR_CALM)
        super()._write(parts)


def _failure(status: int, refusal: InferryError) -> bytes:
    details = str(refusal).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
    message = urllib.parse.quote(details.strip(), safe=" '\"[](),:;/=")
    return header_block([("grpc-status", str(status)), ("grpc-message", message)])
