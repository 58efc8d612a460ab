"""A gRPC call on an HTTP/2 stream: messages in, and messages and a status out."""

import asyncio
import re
import struct
import urllib.parse
from collections.abc import Callable, Sequence

from inferry.core import limits
from inferry.core.errors import (
    DeadlineError,
    InferryError,
    InvalidRequestError,
    ModelError,
    TooLargeError,
    UnavailableError,
    kind_of,
)
from inferry.core.records import RequestRecord
from inferry.core.tensors import Buffer
from inferry.transport.access import Fields
from inferry.transport.asgi import as_refusal
from inferry.transport.compression import inflate
from inferry.transport.connections import MEMORY_FULL
from inferry.transport.header_blocks import header_block
from inferry.transport.http2 import Code, Http2Stream
from inferry.transport.request_log import RequestLog, is_logging_requests

COPIED_BYTES = 1 << 20  # up to which a copy of a message or a tensor costs little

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
CANCELLED = _STATUSES["CANCELLED"]
_BY_HTTP_STATUS = {401: 16, 403: 7, 413: 8}  # which Triton's kinds don't tell apart
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NAME_BYTES = 256  # of a method or an encoding. A call keeps no more of its metadata
_DETAILS_BYTES = 2000  # they are percent-encoded, and a client takes 8 KiB of headers


# Given a record, its protocol, method, path and headers, sees that it is counted and traced.
Watch = Callable[[RequestRecord, str, str, str, Fields], None]


def new_record(path: bytes, headers: Fields) -> RequestRecord:
    if is_logging_requests():
        return RequestLog("gRPC", path.decode(errors="replace"), headers)
    return RequestRecord()


def end_record(record: RequestRecord, status: int) -> None:
    """`status` is gRPC's."""
    if status == CANCELLED:
        record.note_left()
    record.end()
    if isinstance(record, RequestLog):
        record.close(status)


def status_of(error: InferryError) -> int:
    return _BY_HTTP_STATUS.get(error.status) or _STATUSES[kind_of(error)]


class GrpcCall:
    """A subclass takes messages in `_on_message`, and answers with `_write` and `_end`."""

    _has_begun = _has_ended = False
    _status = CANCELLED
    _timer: asyncio.TimerHandle | None = None
    _counted = 0  # bytes of its input, as its connection last heard

    def __init__(
        self, stream: Http2Stream, headers: Fields, max_bytes: int = 0, max_inflated_bytes: int = 0
    ) -> None:
        self._stream = stream
        self._max_bytes, self._max_inflated_bytes = max_bytes, max_inflated_bytes
        self._input = bytearray()
        self._path = headers.get(b":path", b"")[:_NAME_BYTES]
        self._encoding = headers.get(b"grpc-encoding", b"identity")[:_NAME_BYTES]
        self.record = new_record(self._path, headers)
        if b"grpc-timeout" in headers and (timeout := _TIMEOUT.fullmatch(headers[b"grpc-timeout"])):
            seconds = int(timeout[1]) * _UNIT_SECONDS[timeout[2]]
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)

    def on_data(self, data: Buffer) -> None:
        if self._has_ended:
            return
        buffer, most = self._input, self._max_bytes
        buffer += data
        try:
            while len(buffer) >= _PREFIX.size and not self._has_ended:
                is_compressed, length = _PREFIX.unpack_from(buffer)
                if length > most:
                    raise TooLargeError(f"The limit for messages is {most} bytes.")
                if len(buffer) < (end := _PREFIX.size + length):
                    break
                content: Buffer = memoryview(buffer)[_PREFIX.size : end]
                if length > COPIED_BYTES:  # it keeps the buffer
                    buffer = self._input = buffer[end:]
                else:
                    content = bytes(content)
                    del buffer[:end]
                if is_compressed:
                    most_inflated = min(most, self._max_inflated_bytes)
                    content = inflate(bytes(content), self._encoding, most_inflated)
                self.record.run(self._on_message, content)
        except Exception as error:
            self._end(error)
        if buffer or self._counted:
            self._count_input()
            if buffer and self._stream.connection.usage.is_over_budget:
                self._end(UnavailableError(MEMORY_FULL))

    def on_end(self) -> None:
        if self._input:
            self._end(InvalidRequestError("The call ended inside a message."))

    def on_close(self) -> None:
        self._has_ended = True
        self._drop_input()
        if self._timer:
            self._timer.cancel()
        end_record(self.record, self._status)

    def _on_message(self, content: Buffer) -> None:
        raise NotImplementedError

    def _expire(self, seconds: float) -> None:
        """Closing its stream withdraws its work."""
        cause = f"The call's deadline of {seconds:g} s passed."
        self.record.note_error(DeadlineError(cause))
        self._end(ModelError(cause, "DEADLINE_EXCEEDED"))
        self._stream.connection.reset(self._stream, Code.CANCEL)  # if it can't take the status

    def _count_input(self) -> None:
        self._stream.connection.usage.note_arriving(len(self._input) - self._counted)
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
                self.record.note_error(refusal)
                self._status = status_of(refusal)
                trailers = _failure(self._status, refusal)
            self._stream.end(trailers if self._has_begun else _OPENING + trailers)


class RefusedCall(GrpcCall):
    """It is answered at its first message, which is not read."""

    def __init__(self, stream: Http2Stream, headers: Fields, error: Exception) -> None:
        super().__init__(stream, headers)
        self._error = error

    def on_data(self, data: Buffer) -> None:
        self._end(self._error)

    def on_end(self) -> None:
        self._end(self._error)


class NonGrpcRequest(GrpcCall):
    """It gets HTTP's 415, since its sender would take gRPC's 200 for a success."""

    def on_data(self, data: Buffer) -> None:
        self.on_end()

    def on_end(self) -> None:
        self._status = _STATUSES["INVALID_ARG"]
        self._stream.end(_NOT_GRPC)


def _failure(status: int, refusal: InferryError) -> bytes:
    details = str(refusal).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
    message = urllib.parse.quote(details.strip(), safe=" '\"[](),:;/=")
    return header_block([("grpc-status", str(status)), ("grpc-message", message)])
