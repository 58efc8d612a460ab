"""The calls of KServe's gRPC service: who may make each, and what answers it."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from inferry.core import limits
from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    TooLargeError,
)
from inferry.core.inference import Answer
from inferry.core.tensors import Buffer
from inferry.protocols.kserve.grpc import messages, methods
from inferry.protocols.kserve.grpc.streams import InferenceStream
from inferry.protocols.kserve.service import Service
from inferry.protocols.tfserving_grpc.methods import PREDICT
from inferry.transport.access import Access, Fields, Need
from inferry.transport.grpc import GrpcCall, NonGrpcRequest, RefusedCall, Watch, new_record
from inferry.transport.header_blocks import OVERSIZED
from inferry.transport.http2 import Code, Http2Stream

_INFER, _STREAM = (
    f"{methods.SERVICE}{name}".encode() for name in ("ModelInfer", "ModelStreamInfer")
)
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
    **dict.fromkeys((_INFER, _STREAM, PREDICT.encode()), limits.GRPC_MESSAGE_BYTES),
    # Anyone may send these.
    **{path: limits.HEAD_BYTES for path, need in _NEEDS.items() if need is Need.NOTHING},
}
# The methods that carry tensors. These are counted and traced, and a stream's requests one by one.
_WATCHED = {path for path, most in _MOST_BYTES.items() if most == limits.GRPC_MESSAGE_BYTES}
# A stream keeps no more of its metadata than these, of this length.
_KEPT_HEADERS, _KEPT_BYTES = (b"traceparent", b"tracestate", b"x-request-id"), 512


def accept(
    service: Service,
    access: Access,
    stream: Http2Stream,
    headers: Fields,
    watch: Watch = lambda *_: None,
) -> GrpcCall:
    path = headers.get(b":path", b"")
    call = _call_for(service, access, stream, headers, path)
    if isinstance(call, StreamingCall):
        call.watch = watch
    elif path in _WATCHED:
        watch(call.record, "grpc", "gRPC", path.decode(), headers)
    return call


def _call_for(
    service: Service, access: Access, stream: Http2Stream, headers: Fields, path: bytes
) -> GrpcCall:
    if headers is OVERSIZED:
        cause = f"The metadata is over the limit of {limits.HEAD_BYTES} bytes."
        return RefusedCall(stream, headers, TooLargeError(cause))
    if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
        return NonGrpcRequest(stream, headers)
    try:
        access.check_key(_NEEDS.get(path, Need.KEY), headers)
    except InferryError as error:
        return RefusedCall(stream, headers, error)
    kind = StreamingCall if path == _STREAM else UnaryCall
    return kind(service, stream, headers, _MOST_BYTES.get(path, limits.BODY_BYTES))


class UnaryCall(GrpcCall):
    _outcome: "asyncio.Future[Any] | None" = None
    _parsed: messages.ParsedMessage | None = None

    def __init__(self, service: Service, stream: Http2Stream, headers: Fields, most: int) -> None:
        super().__init__(stream, headers, most, service.options.max_body_bytes)
        self._service = service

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
        self._parsed = parsed = messages.parse(message, raw, self._service)
        return parsed.model.submit(parsed.request)

    def _finish(self, outcome: "asyncio.Future[Any]") -> None:
        if not outcome.cancelled():
            try:
                result = outcome.result()
                self._write(messages.encode(self._parsed, result) if self._parsed else [result])
            except Exception as error:
                self._end(error)
            self._end(None)


class StreamingCall(GrpcCall):
    watch: Watch

    def __init__(self, service: Service, stream: Http2Stream, headers: Fields, most: int) -> None:
        super().__init__(stream, headers, most, service.options.max_body_bytes)
        self._headers = {k: headers[k][:_KEPT_BYTES] for k in _KEPT_HEADERS if k in headers}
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
        record = new_record(_STREAM, self._headers)
        self.watch(record, "grpc", "gRPC", _STREAM.decode(), self._headers)
        record.run(self._requests.receive, content, record)

    def _write(self, parts: Sequence[Buffer]) -> None:
        stream = self._stream
        if stream.unsent + 256 * len(stream.backlog) > limits.UNREAD_BYTES:
            stream.connection.reset(stream, Code.ENHANCE_YOUR_CALM)
        super()._write(parts)
