"""Messages between a worker and its parent, over a socket: each is its length, then a pickle.

It needs only the standard library, since a worker may run in a Python that has nothing else.
"""

import asyncio
import os
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from inferry.core.threads import new_lock

_LENGTH = struct.Struct("<Q")
_PROTOCOL = 5  # the newest that every supported Python reads


class MessageForm(NamedTuple):
    """Turns messages into built-in types and back, which pickle several times as fast."""

    flatten: Callable[[Any], Any]
    restore: Callable[[Any], Any]

    def frame(self, message: object) -> bytes:
        body = pickle.dumps(self.flatten(message), _PROTOCOL)
        return _LENGTH.pack(len(body)) + body

    def read(self, body: bytes | memoryview) -> Any:
        return self.restore(pickle.loads(body))


LISTS = MessageForm(list, list)


class Link(asyncio.Protocol):
    """An end of the socket on an event loop. Once it is lost, what is sent is dropped."""

    _transport: asyncio.Transport | None = None

    def __init__(self, form: MessageForm, end: int, on_message: Callable[[Any], object]) -> None:
        self._form, self._socket, self._on_message = form, socket.socket(fileno=end), on_message
        self._buffer = bytearray()
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def open(self) -> None:
        connect = asyncio.get_running_loop().create_unix_connection
        self._transport, _ = await connect(lambda: self, sock=self._socket)

    def send(self, message: object) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(self._form.frame(message))

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_lost(self, _: Exception | None) -> None:
        if not self.lost.done():
            self.lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = self._form.read(memoryview(buffer)[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(message)


class BlockingLink:
    """An end of the socket for threads: one may receive, and any may send."""

    def __init__(self, form: MessageForm, end: int) -> None:
        self._form = form
        self.end, self._read = end, os.fdopen(end, "rb", 1 << 16, closefd=False).read
        self._sending = new_lock()

    def send(self, message: object) -> None:
        frame = memoryview(self._form.frame(message))
        with self._sending:
            while frame:
                frame = frame[os.write(self.end, frame) :]

    def close(self) -> None:
        """A forked child must, or it could speak for its parent and keep the socket open."""
        end, self.end = self.end, -1
        if end >= 0:
            os.close(end)

    def receive(self) -> Any:
        """`None` once the other side has gone."""
        try:
            return self._form.read(self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0]))
        except (OSError, EOFError, struct.error, pickle.UnpicklingError):
            return None
