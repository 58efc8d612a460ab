"""A batching queue in front of a model that reads whole sequences."""

import asyncio
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import batched, batcher_of
from inferry.core.errors import InferryError, UnavailableError
from inferry.core.model import Reading, State
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.tasks.quota import Quota, Task

T = TypeVar("T")
U = TypeVar("U")

_INLINE_ROWS = 64  # finishing more would hold up the event loop


class _HasIds(Protocol):
    @property
    def ids(self) -> list[int]: ...


@dataclass(frozen=True)
class Work(Generic[T]):
    """A call that has been checked and prepared."""

    sequences: list[Any]
    truncated: list[bool]  # for each of the call's inputs
    finish: Callable[[list[Floats]], T]  # makes the answer from a row for each sequence
    held_bytes: int = 0  # if that is far more than the request's own size

    @property
    def num_tokens(self) -> int:
        return sum(map(_cost, self.sequences))

    def then(self, convert: Callable[[T], U]) -> "Work[U]":
        def finish(rows: list[Floats]) -> U:
            return convert(self.finish(rows))

        return Work(self.sequences, self.truncated, finish, self.held_bytes)


class BatchedTask(Task):
    """Sequences from all callers leave together, up to a budget of tokens."""

    _runs_anywhere = False  # on a caller's thread too

    def _start_queue(
        self,
        model: Callable[[list[Any]], Any],
        settings: Settings,
        step_tokens: int,
        key: Callable[[Any], Hashable] | None = None,
    ) -> None:
        """`model` is a method of the task."""
        # A finalizer holds the batcher until the task is collected, so that can't hold the task.
        method = weakref.WeakMethod(model)

        def run(sequences: list[Any]) -> Any:
            if not (run_batch := method()):  # so all of its callers have left
                raise UnavailableError("The model is closed.")
            return run_batch(sequences)

        self.settings, self.step_tokens = settings, step_tokens
        run.__name__ = "the model"  # as the queue's errors speak of it
        self._queue = batched(
            run,
            max_batch_size=settings.max_batch_size,
            cost=_cost,
            max_batch_cost=step_tokens,
            key=key,
            max_queue=sys.maxsize,
        )
        # The limit is on calls, each of which queues a batch at a time. One on sequences
        # would let a handful of long lists shut everyone out, or fail one of them part-way.
        self.quota = Quota(settings.max_batch_size + settings.max_queue, "calls")
        self._queue.start()
        self._status = ItemBatching(self._queue)

    @property
    def state(self) -> State:
        return self._status.state

    def readings(self) -> list[Reading]:
        return self._status.readings()

    def close(self) -> None:
        self._queue.close()

    def run(self, work: Work[T]) -> T:
        batcher = batcher_of(self._queue)
        with self.quota:
            rows = batcher.map_here(work.sequences) if self._runs_anywhere else None
            rows = rows or batcher.map(work.sequences, None, 0, "asyncio.to_thread")
        return work.finish(_checked(rows))

    async def arun(self, work: Work[T]) -> T:
        with self.quota:
            return await self.arun_admitted(work)

    async def arun_admitted(self, work: Work[T], priority: int = 0) -> T:
        """For a caller that has held a place in `quota` since before it prepared the work.

        The lowest `priority` is served first.
        """
        rows = await self._queue.amap(work.sequences, priority=-priority)
        if len(rows) > _INLINE_ROWS:
            return await asyncio.to_thread(lambda: work.finish(_checked(rows)))
        return work.finish(_checked(rows))


def _cost(sequence: _HasIds) -> int:
    return len(sequence.ids)


def _checked(rows: list[Floats]) -> list[Floats]:
    if rows and not np.isfinite(np.concatenate(rows)).all():
        raise InferryError("The model's output is NaN or infinite: check its weights.")
    return rows
