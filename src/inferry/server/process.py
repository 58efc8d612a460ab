"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from inferry.core.errors import LoadError
from inferry.core.model import Model, Registry
from inferry.server.app import App
from inferry.server.sources import Plan

# After the models have been closed, the time left for clients to read their errors.
_PARTING_SECONDS = 2


class _Http(HttpToolsProtocol):
    """Declines offers of HTTP/2, as from Java's client. The parser would drop their bodies."""

    _OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:  # so this is no body that matters
            head, gap, rest = data.partition(b"\r\n\r\n")
            data = self._OFFER.sub(b"", head) + gap + rest
        super().data_received(data)


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise LoadError(
            f"Can't listen on {host}:{port}: {error}. Choose another --host or --http-port."
        ) from error


class Process(uvicorn.Server):
    """Answers on `listener` from the start, with 503 until the models have loaded.

    SIGTERM or SIGINT stops the listening and lets the requests in flight finish. A second signal,
    or the end of `drain_seconds`, fails those that haven't.
    """

    def __init__(
        self,
        plans: list[Plan],
        listener: socket.socket,
        drain_seconds: int,
        on_ready: Callable[[Registry], None],
    ) -> None:
        self._plans, self._listener = plans, listener
        self._drain_seconds, self._on_ready = drain_seconds, on_ready
        self._models = Registry(Model(plan.name) for plan in plans)
        self._failure: Exception | None = None
        config = uvicorn.Config(
            App(self._models),
            http=_Http,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            # Longer than the 60 s for which load balancers commonly keep an idle connection.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=drain_seconds + _PARTING_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self) -> None:
        loader = threading.Thread(target=self._load, name="inferry-loader", daemon=True)
        loader.start()
        uvloop.run(self.serve([self._listener]))
        self._close_models()
        if self._failure:
            raise self._failure
        if loader.is_alive():  # a load can't be interrupted, and Python can't wind down beside it
            sys.stdout.flush()
            os._exit(0)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this doesn't raise the signal again: a drain is a clean exit."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._drain)
        yield

    def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(0 if self.should_exit else self._drain_seconds, self._close_models)
        self.should_exit = True

    def _load(self) -> None:
        try:
            for plan, model in zip(self._plans, self._models, strict=True):
                model.capabilities = (plan.load(),)
            self._on_ready(self._models)
        except Exception as error:
            self._failure = error
            self.should_exit = True

    def _close_models(self) -> None:
        for model in self._models:
            for capability in model.capabilities:
                capability.close()
