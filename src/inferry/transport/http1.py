"""uvicorn's HTTP connection, with the limits that it lacks: on heads, time, memory and number."""

import asyncio
from collections import deque
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from inferry.core import limits
from inferry.transport.asgi import HttpReply
from inferry.transport.connections import MEMORY_FULL, ConnectionUsage

_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}


class _Flow(FlowControl):
    """Reads no more while requests wait their turn. uvicorn would, after each response."""

    def __init__(self, transport: asyncio.Transport, pipeline: deque[Any]) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class Http1Connection(HttpToolsProtocol):
    metrics_port: int | None = None
    is_parsing = False  # the parser is inside a request
    _is_past_head = False
    _framing = 0  # bytes in a row that are no part of a body: a head, or trailers
    _running: RequestResponseCycle | None = None  # `cycle` is the newest, which may be waiting

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self.usage = ConnectionUsage(transport, self.check)
        self.is_for_metrics = bool(self.server and self.server[1] == self.metrics_port)
        if not self.usage.admit(limits.METRICS_CONNECTIONS * self.is_for_metrics):
            self._refuse(503, "The server has as many connections as it can take.")

    def connection_lost(self, exc: Exception | None) -> None:
        self._withdraw()
        self.usage.close()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would hold all of it

    def pause_writing(self) -> None:
        self.usage.note_unread(self.transport.get_write_buffer_size())
        super().pause_writing()

    def resume_writing(self) -> None:
        self.usage.note_unread(0)
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        start = 0
        while start < len(data) and not self.transport.is_closing():
            part = data[start : start + limits.HEAD_BYTES - self._framing]
            start += len(part)
            self._framing += len(part)
            super().data_received(part)
            if not self.is_parsing:
                self._framing = 0
            elif self._framing == limits.HEAD_BYTES:
                self._refuse(431, f"The headers are over the limit of {limits.HEAD_BYTES} bytes.")
        if self._is_past_head and not self.cycle.response_complete:
            self.hold(len(data))

    def on_message_begin(self) -> None:
        self.is_parsing = True
        self.usage.waited = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._is_past_head, self._framing = True, 0
        self.headers = []  # or trailers would join them
        if self.parser.should_upgrade():  # the parser will take its body for another request
            self.cycle.keep_alive = False
        if not self.pipeline:
            self._running = self.cycle

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.is_parsing = self._is_past_head = False
        self._framing = 0
        self.release()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.usage.waited = 0
        self._running = self.pipeline[-1][0] if self.pipeline else None
        if self._running is None:
            self.release()  # what remains of its body is dropped
        super().on_response_complete()

    def timeout_keep_alive_handler(self) -> None:
        """`check` does this. uvicorn's own timer stops at any byte, and starts at no other."""

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not well-formed HTTP/1.1.")

    def check(self) -> None:
        if self._running:  # which keeps the time for its own body
            self.usage.waited = 0
        elif self.is_parsing:
            self.check_arrival()
        elif self.usage.waited > limits.IDLE_SECONDS:
            self.transport.close()

    def check_arrival(self) -> None:
        if self.usage.waited > limits.CLIENT_SECONDS:
            self._refuse(408, f"The request took over {limits.CLIENT_SECONDS} s to arrive.")

    def hold(self, size: int) -> None:
        """Counts that much more of a body that isn't whole."""
        self.usage.note_arriving(size)
        if self.usage.is_over_budget:
            self._refuse(503, MEMORY_FULL)

    def release(self) -> None:
        self.usage.note_arriving(-self.usage.arriving)

    def write_reply(self, reply: HttpReply, is_last: bool) -> None:
        if self.transport.is_closing():
            return
        self.usage.waited = 0
        status, body, content_type, headers = reply
        if is_last:
            headers = [*headers, (b"connection", b"close")]
        self.transport.write(
            b"%b\r\ncontent-type: %b\r\ncontent-length: %d\r\n%b\r\n%b"
            % (
                _STATUS_LINES[status],
                content_type.encode(),
                len(body),
                b"".join([b"%b: %b\r\n" % header for header in headers]) if headers else b"",
                body,
            )
        )
        if is_last:
            self.transport.close()

    def _refuse(self, status: int, cause: str) -> None:
        """Ends the connection. The cause is given unless it would pass for another's response."""
        own = self.cycle if self._is_past_head else None
        if self._running in (None, own) and not (own and own.response_started):
            self.write_reply(HttpReply.json({"error": cause}, status), True)
        self._withdraw()
        self.release()
        self.transport.close()

    def _withdraw(self) -> None:
        if self._running:
            self._running.disconnected = True
            self._running.message_event.set()
