"""An HTTP connection: uvicorn's, with a short cut for inferences.

For a small model, ASGI's task, scope and events cost more than all else together. So a POST
whose head arrives in one read, and has nothing unusual in it, goes straight to its handler.
"""

import re
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inferry.core import limits
from inferry.core.errors import TooSlowError
from inferry.protocols.http import Cancel, Quick, Reply
from inferry.protocols.kserve.inference import refusal
from inferry.server.gate import Gate

_HEAD_BYTES = 4096
_PLAIN_HEAD = re.compile(rb"POST (/[\w./-]+) HTTP/1\.1((?:\r\n[\w-]+:[\t -~]*)+)")
_UNUSUAL = (b"transfer-encoding", b"expect", b"upgrade")
_H2_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}".encode() for each in HTTPStatus}


def connection_class(gate: Gate) -> type[HttpToolsProtocol]:
    class GatedConnection(Connection):
        _find = staticmethod(lru_cache(1024)(partial(_find_quick, gate)))  # clients repeat heads
        _metrics_port = gate.metrics_port

    return GatedConnection


def _find_quick(gate: Gate, head: bytes) -> tuple[Quick, int] | None:
    """The handler of a request with this head, and the length of its body."""
    if not (found := _PLAIN_HEAD.fullmatch(head)):
        return None
    lines = [line.partition(b":") for line in found[2].split(b"\r\n")[1:]]
    headers = {name.lower(): value.strip() for name, _, value in lines}
    length = headers.get(b"content-length", b"")
    if (
        len(headers) < len(lines)
        or not (length.isdigit() and len(length) < 10)
        or any(name in headers for name in _UNUSUAL)
        or headers.get(b"connection", b"keep-alive").lower() != b"keep-alive"
    ):
        return None
    quick = gate.quick(found[1].decode(), headers)
    return (quick, int(length)) if quick else None


class Connection(HttpToolsProtocol):
    _find: Any
    _metrics_port: int | None
    _is_parsing = False  # uvicorn's parser is inside a request
    _is_answering = False  # by the short cut
    _was_used = False  # since the idle timer was set
    _is_last = False
    _cancel: Cancel | None = None
    _missing = 0  # bytes of the body
    _held = b""  # what came while it was answering

    def data_received(self, data: bytes) -> None:
        if self._missing:
            self._take_body(data)
        elif self._is_answering:
            self._held += data
            self.flow.pause_reading()
        elif self._is_parsing or not (self.cycle is None or self.cycle.response_complete):
            super().data_received(data)
        elif not self._take_short_cut(data):
            # An offer of HTTP/2, as from Java's client, would make the parser drop the body.
            head, gap, rest = data.partition(b"\r\n\r\n")
            super().data_received(_H2_OFFER.sub(b"", head) + gap + rest)

    def on_message_begin(self) -> None:
        self._is_parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._is_parsing = False
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._cancel:
            self._cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_last = True
        if not self._is_answering:
            super().shutdown()

    def timeout_keep_alive_handler(self) -> None:
        """The short cut doesn't set the timer anew each time. It only leaves word."""
        if self._is_answering or self._was_used:
            self._was_used = False
            self.on_response_complete()
        else:
            super().timeout_keep_alive_handler()

    def _take_short_cut(self, data: bytes) -> bool:
        end = data.find(b"\r\n\r\n", 0, _HEAD_BYTES)
        found = self._find(data[:end]) if end > 0 else None
        if not found or self.flow.write_paused:
            return False
        if self.server and self.server[1] == self._metrics_port:
            return False
        self._is_answering = self._was_used = True
        self._quick, self._missing = found
        self._parts: list[bytes] = []
        self._take_body(data[end + 4 :])
        if self._missing:
            self._cancel = self.loop.call_later(limits.BODY_SECONDS, self._give_up).cancel
        return True

    def _take_body(self, data: bytes) -> None:
        self._parts.append(data[: self._missing])
        self._held, self._missing = data[self._missing :], self._missing - len(self._parts[-1])
        if not self._missing:
            if self._cancel:
                self._cancel()
            body, self._parts = b"".join(self._parts), []
            self._cancel = self._quick(body, self._reply)

    def _give_up(self) -> None:
        self._is_last = True
        self._write(refusal(TooSlowError(f"The body took over {limits.BODY_SECONDS} s to arrive.")))

    def _reply(self, reply: Reply) -> None:
        """A batch's replies are written back to back, which wakes their clients fewer times."""
        self.loop.call_soon(self._write, reply)

    def _write(self, reply: Reply) -> None:
        self._is_answering, self._cancel = False, None
        if self.transport.is_closing():
            return
        status, body, content_type, headers = reply
        if self._is_last:
            headers = [*headers, (b"connection", b"close")]
        self.transport.write(
            b"%b\r\ncontent-type: %b\r\ncontent-length: %d\r\n%b\r\n%b"
            % (
                _STATUS_LINES[status],
                content_type.encode(),
                len(body),
                b"".join([b"%b: %b\r\n" % header for header in headers]),
                body,
            )
        )
        if self._is_last:
            self.transport.close()
        elif self._held or self.timeout_keep_alive_task is None:
            held, self._held = self._held, b""
            self.on_response_complete()
            if held:
                self.data_received(held)
