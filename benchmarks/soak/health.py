"""Health checks, made while something else goes on."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from inferry.tools.bench.client import RefusedError
from soak.server import Server

SECONDS = 1.0  # for which Kubernetes waits, by default


@contextmanager
def checking(server: Server, path: str) -> Iterator[list[float]]:
    """Yields the time that each takes, on a new connection. One that fails takes for ever."""
    times: list[float] = []

    async def check() -> None:
        while True:
            began = monotonic()
            try:
                await server.ask(path)
            except RefusedError:
                began = -float("inf")
            finally:
                times.append(monotonic() - began)
            await asyncio.sleep(0.1)

    task = asyncio.create_task(check())
    try:
        yield times
    finally:
        task.cancel()
