"""A batched function's calls, whatever face it shows: from arguments to tickets, and the wait."""

import asyncio
import atexit
import math
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from numbers import Integral, Real
from time import monotonic
from typing import Any

from inferry.batching import target
from inferry.batching.crew import Crew
from inferry.batching.many import Many
from inferry.batching.options import Options
from inferry.batching.queue import Ticket
from inferry.batching.replies import FutureReply, Reply, TaskReply, blocking_reply
from inferry.batching.stats import Stats, Tally
from inferry.batching.target import Recipe
from inferry.batching.threads import new_reentrant_lock, thread_id
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, LoadError, QueueFullError, quote

# Queues one item or many for a reply. Returns a function that takes them back: if passed True,
# even from the model.
Send = Callable[[Any, Reply, float | None, int], Callable[[bool], bool]]

_CLOSING_SECONDS = 5.0


class Batcher:
    """Its workers start with its first call, in whichever process makes that call."""

    def __init__(self, name: str, recipes: list[Recipe], options: Options) -> None:
        self.name, self._recipes, self.options = name, recipes, options
        self._crew: Crew | None = None
        self._starting = new_reentrant_lock()
        self._is_closed = self._has_warned = False
        _batchers.add(self)

    def crew(self) -> Crew:
        if self._crew is None:
            if target.is_importing and self.options.workers:
                raise LoadError(
                    f"{self.name} is called as its module is imported, and each worker imports "
                    'that module. Move the call under `if __name__ == "__main__":`.'
                )
            with self._starting:
                if self._crew is None:
                    recipes = [] if self._is_closed else self._recipes
                    crew = Crew(self.name, recipes, self.options)
                    if self._is_closed:
                        crew.close(0)
                    self._crew = crew
        return self._crew

    def start(self, *, wait: bool) -> None:
        if not target.is_importing:
            crew = self.crew()
            if wait:
                crew.wait_until_loaded()

    def close(self, patience: float = _CLOSING_SECONDS) -> None:
        with self._starting:
            self._is_closed = True
        if self._crew:
            self._crew.close(patience)

    def stats(self) -> Stats:
        return self._crew.dispatcher.stats() if self._crew else Tally().read(0, 0)

    def send_one(
        self, item: Any, reply: Reply, timeout: float | None, priority: int
    ) -> Callable[[bool], bool]:
        dispatcher = (self._crew or self.crew()).dispatcher
        tickets = (self._ticket(item, reply, self._deadline(timeout), priority),)
        try:
            dispatcher.put(tickets)
        except QueueFullError:
            dispatcher.count("rejected")
            raise
        return lambda even_taken: dispatcher.cancel(tickets, even_taken=even_taken)

    def send_many(
        self, items: Iterable[Any], reply: Reply, timeout: float | None, priority: int
    ) -> Callable[[bool], bool]:
        if isinstance(items, str | bytes):
            raise InvalidRequestError(f"Expected a list of items, not the text {quote(items)}.")
        dispatcher, options = self.crew().dispatcher, self.options
        deadline = self._deadline(timeout)
        tickets = [self._ticket(item, reply, deadline, priority) for item in items]
        # Enough to keep every worker's batches full, even if the items have several keys.
        window = options.max_batch_size * len(self._recipes) * (16 if options.key else 4)
        many = Many(dispatcher, tickets, min(window, options.max_queue), reply)
        try:
            many.start()
        except QueueFullError:
            dispatcher.count("rejected")
            raise
        return lambda _: many.cancel()

    def block(
        self, send: Send, what: Any, timeout: float | None, priority: int, instead: str
    ) -> Any:
        """`instead` names the awaitable way to make the same call."""
        if self._crew and thread_id() in self._crew.thread_ids:
            raise InvalidRequestError(f"{self.name} calls itself, and would wait for ever.")
        if asyncio._get_running_loop() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"This call of {self.name} blocks the running event loop, so no batch can gather. "
                f"Write `await {instead}(...)`.",
                RuntimeWarning,
                stacklevel=3,
            )
        reply = blocking_reply()
        withdraw = send(what, reply, timeout, priority)
        try:
            reply.wait()
        except BaseException:  # Ctrl-C, or a greenlet was killed
            withdraw(True)
            raise
        return reply.outcome()

    async def wait(self, send: Send, what: Any, timeout: float | None, priority: int) -> Any:
        reply = TaskReply()
        withdraw = send(what, reply, timeout, priority)
        try:
            await reply.done
        except BaseException:
            withdraw(True)
            raise
        return reply.outcome()

    def promise(
        self, send: Send, what: Any, timeout: float | None, priority: int, owner: object
    ) -> Future[Any]:
        reply = FutureReply()
        reply.follow(send(what, reply, timeout, priority), owner)
        return reply

    def _deadline(self, timeout: float | None) -> float:
        if timeout is None:
            timeout = self.options.timeout
        elif type(timeout) is not float or not timeout >= 0:
            timeout = check_number("timeout", timeout, Real, 0, math.inf)
        return math.inf if timeout is None else monotonic() + timeout

    def _ticket(self, item: Any, reply: Reply, deadline: float, priority: int) -> Ticket[Reply]:
        """The user's functions run here, on the caller's thread, so their errors stay there."""
        options, key, cost = self.options, None, 0.0
        if options.key:
            hash(key := options.key(item))
        if options.cost:
            cost = check_number("cost", options.cost(item), Real, 0, sys.float_info.max)
        if type(priority) is not int:
            priority = check_number("priority", priority, Integral, -(2**63), 2**63)
        return Ticket(item, reply, key, cost, priority, deadline)

    def _after_fork(self) -> None:
        crew, self._crew, self._starting = self._crew, None, new_reentrant_lock()
        if crew:
            crew.disown()


_batchers: weakref.WeakSet[Batcher] = weakref.WeakSet()


def _after_fork() -> None:
    for batcher in _batchers:
        batcher._after_fork()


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
