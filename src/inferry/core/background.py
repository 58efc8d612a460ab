"""Threads and tasks that work for an event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

_cancellation = contextvars.ContextVar[threading.Event | None]("cancellation", default=None)


def in_thread(work: Callable[[], T], name: str = "inferry-loader") -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, for work that may be long, and that no exit should wait for."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name=name, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def in_pool(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`. Once this is cancelled, `stop_if_cancelled` ends the work."""
    token = _cancellation.set(cancelled := threading.Event())
    try:
        return await asyncio.to_thread(work)
    finally:
        cancelled.set()
        _cancellation.reset(token)


def stop_if_cancelled() -> None:
    if (cancelled := _cancellation.get()) and cancelled.is_set():
        raise CancelledError


def detached(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """A task that outlives the request which starts it, and so logs nothing under its id."""
    return contextvars.Context().run(asyncio.create_task, work)
