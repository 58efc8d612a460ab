"""A port that speaks HTTP/2: listening, and draining its connections."""

import asyncio
import socket
import ssl
from functools import partial

from inferry.transport.http2 import Accept, Http2Connection


class Http2Server:
    def __init__(self, accept: Accept) -> None:
        self._accept = accept
        self._connections: set[Http2Connection] = set()
        self._server: asyncio.Server | None = None

    async def listen(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        # A client may keep a connection idle for days, so the system watches for dead ones.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connect = partial(Http2Connection, self._accept, self._connections)
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(connect, sock=listener, backlog=2048, ssl=tls)

    async def drain(self, deadline: asyncio.Event) -> None:
        """Takes no new calls, and returns when those in flight have ended, or at the deadline."""
        if self._server:
            self._server.close()
        await asyncio.sleep(0)  # for a connection that has just been accepted
        for connection in list(self._connections):
            connection.go_away()
        while self._connections and not deadline.is_set():
            await asyncio.sleep(0.02)
        for connection in list(self._connections):
            connection.abort()
