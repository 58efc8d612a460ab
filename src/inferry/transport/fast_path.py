"""An HTTP connection, with a fast path for inferences.

For a small model, ASGI's task, scope and events cost more than all else together. So a POST
whose head arrives in one read, and has nothing unusual in it, goes straight to its handler.
"""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, Protocol

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inferry.transport.asgi import Cancel, FastHandler, HttpReply
from inferry.transport.http1 import Http1Connection

_HEAD_BYTES = 4096
_PLAIN_HEAD = re.compile(rb"POST (/[\w./-]+) HTTP/1\.1((?:\r\n[\w-]+:[\t -~]*)+)")
_UNUSUAL = (b"transfer-encoding", b"expect", b"upgrade", b"proxy-connection")
_H2_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class FastPathApp(Protocol):
    metrics_port: int | None

    def fast_handler(self, path: str, headers: Mapping[bytes, bytes]) -> FastHandler | None:
        """What answers such a POST without ASGI, if anything can."""


def connection_class(app: FastPathApp) -> type[HttpToolsProtocol]:
    class AppConnection(FastPathConnection):
        _find = staticmethod(lru_cache(1024)(partial(_find_handler, app)))  # clients repeat heads
        metrics_port = app.metrics_port

    return AppConnection


def _find_handler(app: FastPathApp, head: bytes) -> tuple[FastHandler, int] | None:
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
    handler = app.fast_handler(found[1].decode(), headers)
    return (handler, int(length)) if handler else None


class FastPathConnection(Http1Connection):
    _find: Any
    _parts: list[bytes]
    _is_answering = False  # by the fast path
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
        elif self.is_parsing or not (self.cycle is None or self.cycle.response_complete):
            super().data_received(data)
        elif not self._take_fast_path(data):
            # An offer of HTTP/2, as from Java's client, would make the parser drop the body.
            head, gap, rest = data.partition(b"\r\n\r\n")
            super().data_received(_H2_OFFER.sub(b"", head) + gap + rest)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._cancel:
            self._cancel()
        self._parts, self._held = [], b""
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._is_last = True
        if not self._is_answering:
            super().shutdown()

    def cut_short(self) -> None:
        """At the end of a drain. A request that has arrived gets its error from its model."""
        if self._missing or (self._is_past_head and not self.pipeline):
            self._refuse(503, "The server stopped before the whole request had arrived.")

    def check(self) -> None:
        if self._missing:
            self.check_arrival()
        elif self._is_answering:
            self.usage.waited = 0
        else:
            super().check()

    def _take_fast_path(self, data: bytes) -> bool:
        end = data.find(b"\r\n\r\n", 0, _HEAD_BYTES)
        found = self._find(data[:end]) if end > 0 else None
        if not found or self.flow.write_paused or self.is_for_metrics:
            return False
        self._is_answering = True
        self.usage.waited = 0
        self._handler, self._missing = found
        self._parts = []
        self._take_body(data[end + 4 :])
        return True

    def _take_body(self, data: bytes) -> None:
        self._parts.append(data[: self._missing])
        self._held, self._missing = data[self._missing :], self._missing - len(self._parts[-1])
        if self._missing:
            self.hold(len(data))
            return
        if self.usage.arriving:
            self.release()
        body, self._parts = b"".join(self._parts), []
        self._cancel = self._handler(body, self._reply)

    def _reply(self, reply: HttpReply) -> None:
        """A batch's replies are written back to back, which wakes their clients fewer times."""
        self.loop.call_soon(self._write, reply)

    def _write(self, reply: HttpReply) -> None:
        self._is_answering, self._cancel = False, None
        self.write_reply(reply, self._is_last)
        if self._held and not self.transport.is_closing():
            held, self._held = self._held, b""
            self.data_received(held)
            if not (self._held or self.transport.is_closing()):
                self.flow.resume_reading()
