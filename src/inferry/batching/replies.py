"""Getting an answer to whoever waits for it: a thread, a task, a greenlet or a future."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from types import TracebackType
from typing import Any

from inferry.batching.threads import is_patched, new_lock


class Reply:
    """The outcome of one call. Whoever settles it then passes it to `deliver`, once."""

    value: Any = None
    error: BaseException | None = None
    traceback: TracebackType | None = None
    # Runs a function on the waiter's own thread, where `wake` must run there.
    post: Callable[..., object] | None = None

    def fail(self, error: BaseException, traceback: TracebackType | None = None) -> None:
        self.error, self.traceback = error, traceback

    def is_abandoned(self) -> bool:
        return False

    def wake(self) -> None:
        raise NotImplementedError

    def outcome(self) -> Any:
        if self.error is None:
            return self.value
        try:
            # Callers may share one error, and each raise would add to its traceback.
            raise self.error.with_traceback(self.traceback)
        finally:
            self.error = None  # it now leads back here, through the traceback


def deliver(replies: Iterable[Reply]) -> None:
    """Wakes the waiters. An event loop is woken once, however many of them it has."""
    by_post: dict[Callable[..., object], list[Reply]] = {}
    for reply in replies:
        if reply.post is None:
            reply.wake()
        else:
            by_post.setdefault(reply.post, []).append(reply)
    for post, group in by_post.items():
        with suppress(RuntimeError):  # the loop has closed, so no one is waiting
            post(_wake_all, group)


def _wake_all(replies: list[Reply]) -> None:
    for reply in replies:
        reply.wake()


class ThreadReply(Reply):
    def __init__(self) -> None:
        self._gate = new_lock()
        self._gate.acquire()

    def wake(self) -> None:
        self._gate.release()

    def wait(self) -> None:
        self._gate.acquire()


class _Hub:
    """The caller's gevent hub, which may be touched only from its own thread."""

    def __init__(self) -> None:
        from gevent import get_hub

        loop = get_hub().loop
        self.post = loop.run_callback_threadsafe
        self._watcher = loop.async_()

    def hold(self) -> None:
        """A hub with nothing to watch would take a wait for a deadlock."""
        self._watcher.start(bool)

    def release(self) -> None:
        self._watcher.close()


class GreenletReply(Reply):
    def __init__(self) -> None:
        from gevent.event import Event

        self._hub, self._event = _Hub(), Event()
        self.post = self._hub.post

    def wake(self) -> None:
        self._event.set()

    def wait(self) -> None:
        self._hub.hold()
        try:
            self._event.wait()
        finally:
            self._hub.release()


def blocking_reply() -> ThreadReply | GreenletReply:
    gevent = sys.modules.get("gevent")
    if gevent and (is_patched() or isinstance(gevent.getcurrent(), gevent.Greenlet)):
        return GreenletReply()
    return ThreadReply()


class TaskReply(Reply):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.done: asyncio.Future[None] = loop.create_future()
        self.post = loop.call_soon_threadsafe

    def is_abandoned(self) -> bool:
        return self.done.cancelled()  # true at once, while the task hears of it a moment later

    def wake(self) -> None:
        if not self.done.done():
            self.done.set_result(None)


class FutureReply(Reply, Future[Any]):
    def __init__(self) -> None:
        Future.__init__(self)
        self._hub = _Hub() if is_patched() else None  # then the future's own locks are gevent's
        self.post = self._hub.post if self._hub else None

    def follow(self, withdraw: Callable[[bool], bool], owner: object) -> None:
        """The call has been queued. `owner` is kept alive until it is over."""
        self._pending = [(withdraw, owner)]
        if self._hub:
            self._hub.hold()
        self.add_done_callback(FutureReply._let_go)  # type: ignore[arg-type]

    def wake(self) -> None:
        if self.error is None:
            self.set_result(self.value)
        else:
            self.set_exception(self.error)

    def cancel(self) -> bool:
        if any(withdraw(False) for withdraw, _ in self._pending):
            super().cancel()
            self.set_running_or_notify_cancel()  # which `wait` and `as_completed` listen for
        return self.cancelled()

    def _let_go(self) -> None:
        self._pending = []
        if self._hub:
            self._hub.release()
