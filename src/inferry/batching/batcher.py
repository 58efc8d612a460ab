"""A batched function's calls, whatever face it shows: from arguments to the queue, and the wait."""

import asyncio
import atexit
import math
import os
import sys
import warnings
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from time import monotonic
from typing import TYPE_CHECKING, Any

from inferry.batching import target
from inferry.batching.calls import (
    FutureCall,
    GreenletCall,
    ItemCall,
    TaskCall,
    ThreadCall,
    blocking_call,
    is_plain_thread,
)
from inferry.batching.dispatcher import BatchDispatcher
from inferry.batching.many import Many
from inferry.batching.options import BatchOptions
from inferry.batching.pool import WorkerPool
from inferry.batching.stats import Stats, Tally
from inferry.batching.target import WorkerRecipe
from inferry.core import limits
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.threads import new_reentrant_lock, thread_id

if TYPE_CHECKING:
    from inferry.batching.redis.client import RedisClient

_CLOSING_SECONDS = 5.0
_REMOTE_WINDOW = 512  # the items of one call that lie in Redis, whose workers are uncounted


class Batcher:
    """Its workers start with its first call, in whichever process makes that call."""

    def __init__(self, name: str, recipes: list[WorkerRecipe], options: BatchOptions) -> None:
        self.name, self._recipes, self.options = name, recipes, options
        terms = (options.key, options.cost, options.timeout, options.broker)
        self._has_terms = any(each is not None for each in terms)
        self._workers: WorkerPool | RedisClient | None = None
        self._starting = new_reentrant_lock()
        self._is_closed = self._has_warned = False
        _batchers.add(self)

    def workers(self) -> "WorkerPool | RedisClient":
        if self._workers is None:
            if target.is_importing and self.options.workers:
                raise LoadError(
                    f"{self.name} is called as its module is imported, and each worker imports "
                    'that module. Move the call under `if __name__ == "__main__":`.'
                )
            with self._starting:
                if self._workers is None:
                    workers = self._start_workers()
                    if self._is_closed:
                        workers.close(0)
                    self._workers = workers
        return self._workers

    def local(self) -> "Batcher":
        """The same without its broker, for a worker, which gathers the batches itself."""
        size = self.options.max_batch_size * len(self._recipes)
        options = replace(self.options, broker=None, max_delay=0, max_queue=size)
        return Batcher(self.name, self._recipes, options)

    def start(self, *, wait: bool) -> None:
        if not target.is_importing:
            workers = self.workers()
            if wait:
                workers.wait_until_loaded()

    def close(self, patience: float = _CLOSING_SECONDS) -> None:
        with self._starting:
            self._is_closed = True
        if self._workers:
            self._workers.close(patience)

    def stats(self) -> Stats:
        return self._workers.dispatcher.stats() if self._workers else Tally().read(0, 0)

    def call(self, item: Any, timeout: float | None, priority: int) -> Any:
        call = self._blocking_call("{}.aio")
        dispatcher = self._send(call, item, timeout, priority)
        try:
            call.wait()
        except BaseException:  # Ctrl-C, or a greenlet was killed
            dispatcher.cancel([call])
            raise
        return call.outcome()

    async def acall(self, item: Any, timeout: float | None, priority: int) -> Any:
        call = TaskCall()
        dispatcher = self._send(call, item, timeout, priority)
        try:
            await call.done
        except BaseException:
            dispatcher.cancel([call])
            raise
        return call.outcome()

    def submit(self, item: Any, timeout: float | None, priority: int, owner: object) -> Future[Any]:
        call = FutureCall()
        dispatcher = self._send(call, item, timeout, priority)
        call.follow(partial(dispatcher.cancel, [call], even_taken=False), owner)
        return call

    def map(self, items: Iterable[Any], timeout: float | None, priority: int, instead: str) -> Any:
        call = self._blocking_call(instead)
        many = self._send_many(call, items, timeout, priority)
        try:
            call.wait()
        finally:
            many.cancel()
        return call.outcome()

    def map_here(self, items: list[Any]) -> list[Any] | None:
        """Runs items that make one batch on this thread, if the model is idle. Else gives None.

        It saves two wake-ups, but suits only a quick model that reads no state of its thread.
        """
        workers, options = self._workers, self.options
        if (
            isinstance(workers, WorkerPool)
            and 0 < len(items) <= options.max_batch_size
            and options.cost
            and sum(map(options.cost, items)) <= (options.max_batch_cost or math.inf)
            and is_plain_thread()
        ):
            return workers.run_here(items)
        return None

    async def amap(self, items: Iterable[Any], timeout: float | None, priority: int) -> Any:
        call = TaskCall()
        many = self._send_many(call, items, timeout, priority)
        try:
            await call.done
        finally:
            many.cancel()
        return call.outcome()

    def submit_many(self, items: Iterable[Any], owner: object) -> Future[Any]:
        call = FutureCall()
        call.follow(self._send_many(call, items, None, 0).cancel, owner)
        return call

    def _start_workers(self) -> "WorkerPool | RedisClient":
        if self.options.broker and not self._is_closed:
            from inferry.batching.redis.client import RedisClient

            return RedisClient(self.name, self.options)
        return WorkerPool(self.name, [] if self._is_closed else self._recipes, self.options)

    def _blocking_call(self, instead: str) -> ThreadCall | GreenletCall:
        """`instead` names the awaitable way to make the same call."""
        if self._workers and thread_id() in self._workers.dispatcher.thread_ids:
            raise InvalidRequestError(
                f"{self.name} calls itself, from its model or a future's callback, and would wait "
                "for ever. Use `submit`."
            )
        if asyncio._get_running_loop() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This call of {self.name} blocks the running event loop, so no batch can gather. "
                f"Write `await {instead.format(self.name)}(...)`.",
                RuntimeWarning,
                stacklevel=4,
            )
        return blocking_call()

    def _send(
        self, call: ItemCall, item: Any, timeout: float | None, priority: int
    ) -> BatchDispatcher:
        call.item = item
        if self._has_terms or timeout is not None or priority:
            self._set_terms(call, self._timeout(timeout), monotonic(), priority)
        dispatcher = (self._workers or self.workers()).dispatcher
        dispatcher.put(call)
        return dispatcher

    def _send_many(
        self, whole: ItemCall, items: Iterable[Any], timeout: float | None, priority: int
    ) -> Many:
        if isinstance(items, str | bytes):
            raise InvalidRequestError(f"Expected a list of items, not the text {quote(items)}.")
        options, timeout, began = self.options, self._timeout(timeout), monotonic()
        # Enough to keep every worker's batches full, even if the items have several keys.
        window = options.max_batch_size * len(self._recipes) * (16 if options.key else 4)
        window = max(window, _REMOTE_WINDOW) if options.broker else window
        # Where costs limit a batch, a caller that comes next waits for one batch of these alone.
        window_cost = math.inf
        if options.max_batch_cost and not (options.broker or options.key):
            window_cost = options.max_batch_cost * len(self._recipes)
        many = Many(self.workers().dispatcher, whole, window, window_cost)
        for item in items:
            part = many.new_part()
            part.item = item
            self._set_terms(part, timeout, began, priority)
        many.start()
        return many

    def _timeout(self, timeout: float | None) -> float:
        if timeout is None:
            timeout = self.options.timeout
        elif type(timeout) not in (int, float) or not timeout >= 0:
            timeout = check_number("timeout", timeout, Real, 0, math.inf)
        if self.options.broker:  # where no item may lie for ever
            timeout = limits.REDIS_CALL_SECONDS if timeout is None else timeout
            timeout = min(timeout, limits.REDIS_LONGEST_CALL_SECONDS)
        return math.inf if timeout is None else timeout

    def _set_terms(self, call: ItemCall, timeout: float, began: float, priority: int) -> None:
        """The user's functions run here, on the caller's thread, so their errors stay there."""
        options = self.options
        if options.key:
            call.key = options.key(call.item)
            hash(call.key)
        if options.cost:
            call.cost = check_number("cost", options.cost(call.item), Real, 0, sys.float_info.max)
        if type(priority) is not int:
            priority = check_number("priority", priority, Integral, -(2**63), 2**63 - 1)
        call.timeout, call.deadline, call.priority = timeout, began + timeout, priority


_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()


def _after_fork() -> None:
    """The child has none of the threads, and the processes are its parent's."""
    for batcher in _batchers:
        batcher._workers, batcher._starting = None, new_reentrant_lock()


@atexit.register
def _close_all() -> None:
    """A thread that is inside a model when Python winds down can abort the process."""
    for patience in (0, _CLOSING_SECONDS):
        for batcher in list(_batchers):
            batcher.close(patience)


os.register_at_fork(after_in_child=_after_fork)


def close_with(owner: object, batcher: Batcher) -> None:
    """Ends the workers when their last user has gone."""
    weakref.finalize(owner, batcher.close, 0).atexit = False
