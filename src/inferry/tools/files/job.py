"""Rows in, answers out, in the same order, with a bounded number in between."""

import asyncio
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from inferry.core import limits
from inferry.core.errors import InferryError
from inferry.tools.files.row import Row
from inferry.tools.files.tasks import Fields, Task


def answered(rows: Iterator[Row], task: Task) -> Iterator[tuple[Row, Fields]]:
    """A thread reads ahead, so an answer is given even while the input has no more to say."""
    loop = asyncio.new_event_loop()
    pending: queue.Queue[tuple[Row, Future[Fields]] | Exception | None]
    pending = queue.Queue(limits.ROWS_IN_FLIGHT)

    def read() -> None:
        try:
            for row in rows:
                pending.put((row, asyncio.run_coroutine_threadsafe(_answer(row, task), loop)))
        except Exception as error:
            pending.put(error)
        else:
            pending.put(None)

    for work in (loop.run_forever, read):
        threading.Thread(target=work, name="inferry-rows", daemon=True).start()
    while item := pending.get():
        if isinstance(item, Exception):
            raise item
        yield item[0], item[1].result()
    loop.call_soon_threadsafe(loop.stop)


async def _answer(row: Row, task: Task) -> Fields:
    if row.fault or not row.text:
        return {"error": f"Line {row.line} {row.fault or 'has no text'}."}
    try:
        return await task.answer(row.text)
    except InferryError as error:
        if error.status == 503:  # the model has gone, which is no fault of the row's
            raise
        advice = str(error).replace("set truncate to true", "add --truncate")
        return {"error": f"Line {row.line}: {advice}"}
