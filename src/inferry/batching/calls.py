"""A call, and getting its answer to whoever waits: a thread, a task, a greenlet or a future."""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from types import TracebackType
from typing import Any

from inferry.batching.queue import Ticket
from inferry.core.records import current_record
from inferry.core.threads import is_main_thread, is_patched, new_lock


class ItemCall(Ticket):
    """An item and its outcome. Whoever settles it then passes it to `deliver`, once."""

    item: Any = None
    timeout = math.inf  # in seconds, from which its deadline came
    value: Any = None
    error: BaseException | None = None
    traceback: TracebackType | None = None
    # Where `wake` must run, if not on just any thread. It has `call_soon_threadsafe`.
    home: Any = None
    departure: tuple[float, int] | None = None  # when its batch left the queue, and its size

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


def deliver(calls: list[ItemCall]) -> None:
    """Wakes the waiters. An event loop is woken once, however many of them it has."""
    by_home: dict[Any, list[ItemCall]] = {}
    relay: deque[ThreadCall] = deque()
    others = []
    for call in calls:
        if call.home is not None:
            by_home.setdefault(call.home, []).append(call)
        elif type(call) is ThreadCall and call.can_relay:
            relay.append(call)
        else:
            others.append(call)
    if relay:
        for waiter in list(relay):
            waiter.relay = relay
        _wake_next(relay)
    for home, group in by_home.items():
        with suppress(RuntimeError):  # the loop has closed, so no one is waiting
            home.call_soon_threadsafe(_wake_all, group)
    _wake_all(others)  # last, since futures run their callbacks here


def _wake_all(calls: list[ItemCall]) -> None:
    for call in calls:
        call.wake()


class ThreadCall(ItemCall):
    """The threads of a batch wake each other in turn. All at once, they would fight for the GIL."""

    relay: "deque[ThreadCall] | None" = None
    has_left = False

    def __init__(self) -> None:
        self.can_relay = not is_main_thread()  # where a signal's handler could hold the relay up
        self._gate = new_lock()
        self._gate.acquire()

    def wake(self) -> None:
        self._gate.release()

    def wait(self) -> None:
        try:
            self._gate.acquire()
        finally:
            self.has_left = True
            if self.relay:
                _wake_next(self.relay)


def _wake_next(relay: deque[ThreadCall]) -> None:
    """Wakes threads until one is sure to carry on. Doing so twice does no harm."""
    try:
        while True:
            call = relay.popleft()
            has_left = call.has_left
            call.wake()
            if not has_left:
                return
    except IndexError:
        return


class _Hub:
    """The caller's gevent hub, which may be touched only from its own thread."""

    def __init__(self) -> None:
        from gevent import get_hub

        loop = get_hub().loop
        self.call_soon_threadsafe = loop.run_callback_threadsafe
        self._watcher = loop.async_()

    def hold(self) -> None:
        """A hub with nothing to watch would take a wait for a deadlock."""
        self._watcher.start(bool)

    def release(self) -> None:
        self._watcher.close()


class GreenletCall(ItemCall):
    def __init__(self) -> None:
        from gevent.event import Event

        self._hub, self._event = _Hub(), Event()
        self.home = self._hub

    def wake(self) -> None:
        self._event.set()

    def wait(self) -> None:
        self._hub.hold()
        try:
            self._event.wait()
        finally:
            self._hub.release()


def _is_greenlet() -> bool:
    gevent = sys.modules.get("gevent")
    return bool(gevent and (is_patched() or isinstance(gevent.getcurrent(), gevent.Greenlet)))


def blocking_call() -> ThreadCall | GreenletCall:
    return GreenletCall() if _is_greenlet() else ThreadCall()


def is_plain_thread() -> bool:
    """Whether work on the caller's thread would hold up no one else."""
    return not (asyncio._get_running_loop() or _is_greenlet())


class TaskCall(ItemCall):
    def __init__(self) -> None:
        self.home = loop = asyncio.get_running_loop()
        self.done: asyncio.Future[None] = loop.create_future()

    def is_abandoned(self) -> bool:
        return self.done.cancelled()  # true at once, while the task hears of it a moment later

    def wake(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def outcome(self) -> Any:
        if self.departure and (record := current_record.get()) and record.queue_seconds is None:
            left, size = self.departure
            record.note_wait(self.arrived, left)
            if record.span:
                record.span.add_child("batch", left, monotonic(), {"batch.rows": size})
        return super().outcome()


class FutureCall(ItemCall, Future[Any]):
    def __init__(self) -> None:
        Future.__init__(self)
        self._hub = _Hub() if is_patched() else None  # then the future's own locks are gevent's
        self.home = self._hub

    def follow(self, withdraw: Callable[[], bool], owner: object) -> None:
        """The call has been queued. `withdraw` may undo that. `owner` must outlive it."""
        self._pending = [(withdraw, owner)]
        if self._hub:
            self._hub.hold()
        self.add_done_callback(FutureCall._let_go)  # type: ignore[arg-type]

    def wake(self) -> None:
        if self.error is None:
            self.set_result(self.value)
        else:
            self.set_exception(self.error)

    def cancel(self) -> bool:
        if any(withdraw() for withdraw, _ in self._pending):
            super().cancel()
            self.set_running_or_notify_cancel()  # which `wait` and `as_completed` listen for
        return self.cancelled()

    def _let_go(self) -> None:
        self._pending = []
        if self._hub:
            self._hub.release()
