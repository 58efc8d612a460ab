"""The answers to one call, on their way from the engine's thread to a thread or an event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from inferry.core.generation import Completion, FinishReason, TokenLogprob


class Delta(NamedTuple):
    """What one choice has gained. Its last delta has a finish reason."""

    choice: int
    text: str
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None


class Job:
    """The engine's thread posts to it, and one caller reads it, in a `with` block.

    Leaving the block cancels what is unfinished. A job that doesn't stream wakes its caller only
    at the end.
    """

    def __init__(self, size: int, *, streams: bool, on_cancel: Callable[[], None]) -> None:
        self.completions = [Completion() for _ in range(size)]
        self.streams = streams
        self.pace = 0.0  # seconds after a choice's delta in which its next tokens gather
        self._on_cancel = on_cancel
        self._lock = threading.RLock()  # a finalizer may cancel while it is held
        self._unfinished = size
        self._error: BaseException | None = None
        self._deltas: list[Delta] = []
        self._wake: Callable[[], object] | None = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self._on_cancel()

    def post(self, delta: Delta) -> None:
        with self._lock:
            if self.streams:
                self._deltas.append(delta)
            if delta.finish_reason:
                self._unfinished -= 1
            self._notify()

    def fail(self, error: BaseException) -> None:
        """Ends all the choices, and makes the reader raise."""
        self._on_cancel()
        with self._lock:
            self._error = self._error or error
            self._notify()

    def __iter__(self) -> Iterator[list[Delta]]:
        """Yields all that has arrived since the last time, until the end."""
        while True:
            news = threading.Event()
            self._call_on_news(news.set)
            news.wait()
            if not (deltas := self._take()):
                return
            yield deltas

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        loop = asyncio.get_running_loop()
        while True:
            news = loop.create_future()
            self._call_on_news(partial(_resolve_from_any_thread, loop, news))
            await news
            if not (deltas := self._take()):
                return
            yield deltas

    def result(self) -> list[Completion]:
        for _ in self:
            pass
        return self.completions

    async def aresult(self) -> list[Completion]:
        async for _ in self:
            pass
        return self.completions

    def _call_on_news(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._wake = wake
            self._notify()

    def _notify(self) -> None:
        if self._wake and (self._deltas or self._error or not self._unfinished):
            wake, self._wake = self._wake, None
            wake()

    def _take(self) -> list[Delta]:
        with self._lock:
            deltas, self._deltas = self._deltas, []
            if self._error and not deltas:
                raise self._error
            return deltas


def _resolve_from_any_thread(loop: asyncio.AbstractEventLoop, news: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so no one is waiting
        loop.call_soon_threadsafe(lambda: None if news.done() else news.set_result(None))
