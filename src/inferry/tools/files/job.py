"""Rows in, answers out, in the same order, with a bounded number in between."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InferryError
from inferry.tools.files.row import Row
from inferry.tools.files.tasks import RowTask

T = TypeVar("T")


class _End(NamedTuple):
    error: Exception | None = None


def answered(rows: Iterator[Row], task: RowTask) -> Iterator[tuple[Row, Json]]:
    """Threads read ahead, so an answer is given even while the input has no more to say.

    The rows that are at hand go in one call: for a short text, a call costs more than the model.
    """
    loop, room = asyncio.new_event_loop(), threading.Semaphore(limits.ROWS_IN_FLIGHT)

    def admitted() -> Iterator[Row]:
        for row in rows:
            room.acquire()
            yield row

    def run_loop() -> None:
        with closing(loop):
            loop.run_forever()

    _spawn(run_loop)
    calls = (
        (group, asyncio.run_coroutine_threadsafe(_answers(group, task), loop))
        for group in _arrivals(admitted(), task.rows_per_call)
    )
    for [(group, answers)] in _arrivals(calls, 1):
        yield from zip(group, answers.result(), strict=True)
        room.release(len(group))
    loop.call_soon_threadsafe(loop.stop)


def _arrivals(items: Iterator[T], most: int) -> Iterator[list[T]]:
    """Drains the iterator on a thread, and yields what has come, up to `most` at a time."""
    arrived = SimpleQueue[T | _End]()

    def drain() -> None:
        try:
            for item in items:
                arrived.put(item)
        except Exception as error:
            arrived.put(_End(error))
        else:
            arrived.put(_End())

    _spawn(drain)
    group: list[T] = []
    while not isinstance(item := arrived.get(), _End):
        group.append(item)
        if len(group) == most or arrived.empty():
            yield group
            group = []
    if group:
        yield group
    if item.error:
        raise item.error


def _spawn(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="inferry-rows", daemon=True).start()


async def _answers(rows: list[Row], task: RowTask) -> list[Json]:
    """A call that fails is halved, until the rows at fault are alone."""
    first, half = rows[0], len(rows) // 2
    if all((row.text or row.request is not None) and not row.fault for row in rows):
        try:
            return await task.answer(rows)
        except InferryError as error:
            if error.status == 503:  # the model has gone, which is no fault of the rows'
                raise
            complaint = f": {str(error).replace('set truncate to true', 'add --truncate')}"
    else:
        complaint = f" {first.fault or 'has no text'}."
    if not half:
        return [{"error": first.place + complaint}]
    before, after = await asyncio.gather(_answers(rows[:half], task), _answers(rows[half:], task))
    return before + after
