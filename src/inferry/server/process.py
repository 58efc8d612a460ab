"""A server's life: listen, load, serve, drain, stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
import uvloop

from inferry.core.allocator import limit_arenas
from inferry.core.scratch import remove_scratch_folders
from inferry.protocols.kserve.grpc.calls import accept
from inferry.protocols.spool.options import SpoolOptions
from inferry.server.app import App
from inferry.server.middleware import AccessMiddleware
from inferry.server.ports import Ports
from inferry.server.startup import Startup
from inferry.transport.access import Access
from inferry.transport.fast_path import FastPathConnection, connection_class
from inferry.transport.http2_server import Http2Server

# After the models have been closed, the time left for clients to read their errors.
_PARTING_SECONDS = 2
# A batch in flight holds more than the usual 700, and collecting at each costs a tenth of the rate.
_YOUNG_OBJECTS = 5000


class Process(uvicorn.Server):
    """Answers from the start, with 503 until the models have loaded.

    SIGTERM or SIGINT stops the listening and lets the requests in flight finish. A second signal,
    or the end of `drain_seconds`, fails those that haven't.
    """

    def __init__(
        self,
        startup: Startup,
        ports: Ports,
        access: Access,
        drain_seconds: int,
        on_ready: Callable[[], None],
        spool: SpoolOptions | None = None,
    ) -> None:
        self._startup, self._ports = startup, ports
        self._drain_seconds, self._on_ready = drain_seconds, on_ready
        self._failure: Exception | None = None
        metrics_port = ports.metrics.getsockname()[1] if ports.metrics else None
        app = App(
            startup.models,
            startup.repository,
            startup.config.service,
            metrics_port=metrics_port,
            monitoring=startup.config.monitoring,
        )
        self._monitoring = app.monitoring
        guarded_app = AccessMiddleware(app, access)
        self._grpc = Http2Server(partial(accept, app.service, access, watch=app.monitoring.watch))
        self._parted = asyncio.Event()
        self.has_loaded = False
        self._spool = None
        if spool:
            from inferry.protocols.spool.protocol import SpoolProtocol

            self._spool = SpoolProtocol(spool, startup.models, app, self)
        config = uvicorn.Config(
            guarded_app,
            interface="asgi3",
            http=connection_class(guarded_app),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=drain_seconds + _PARTING_SECONDS,
        )
        config.load()
        config.ssl = ports.tls.context("http/1.1") if ports.tls else None
        super().__init__(config)

    def run_until_stopped(self) -> None:
        limit_arenas()
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        uvloop.run(self._run())
        self._monitoring.close()
        if self._failure:
            raise self._failure
        # A load can't be interrupted, and Python can't wind down beside one.
        if any(thread.name == "inferry-loader" for thread in threading.enumerate()):
            sys.stdout.flush()
            logging.shutdown()
            remove_scratch_folders()
            os._exit(0)

    def quit(self) -> None:
        self._loop.call_soon_threadsafe(lambda: None if self.should_exit else self._drain())

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this doesn't raise the signal again: a drain is a clean exit."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._drain)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), self._grpc.drain(self._parted))

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self._spool:
            self._spool.start()
        if self._ports.grpc:
            tls = self._ports.tls
            await self._grpc.listen(self._ports.grpc, tls.context("h2") if tls else None)
        loading = asyncio.create_task(self._load())
        await self.serve([each for each in (self._ports.http, self._ports.metrics) if each])
        loading.cancel()
        await asyncio.wait([loading])
        if self._spool:
            await self._spool.join()
        await self._startup.models.stop()

    def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        seconds = 0 if self.should_exit else self._drain_seconds
        loop.call_later(seconds, self._cut_short)
        loop.call_later(seconds + _PARTING_SECONDS, self._parted.set)
        self.should_exit = True
        if self._spool:
            self._spool.drain()

    def _cut_short(self) -> None:
        self._startup.models.close()
        for connection in list(self.server_state.connections):
            if isinstance(connection, FastPathConnection):
                connection.cut_short()

    async def _load(self) -> None:
        try:
            await self._startup.load()
        except Exception as error:
            self._failure = error
            self._drain()
        else:
            self.has_loaded = True
            if self._spool:
                self._spool.wake()
            self._on_ready()
            await self._startup.watch()
