"""Building a model and calling it, in whichever process it lives."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from inferry.core.errors import ResultError, quote

log = logging.getLogger("inferry")

_COLUMNS = " If the tuple holds columns, such as (labels, scores), return list(zip(*columns))."

Factory = Callable[[], Callable[[list[Any]], Any]]


class LocalRunner:
    """One copy of a model, on the thread that uses it. It can't be lost, or give up."""

    check_seconds, ending = math.inf, ""
    _has_warned = False

    def __init__(self, name: str, factory: Factory) -> None:
        self._name, self._factory = name, factory
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        self._model = self._factory()

    def is_alive(self) -> bool:
        return True

    def run(self, items: list[Any], is_wanted: Callable[[], bool] = lambda: True) -> list[Any]:
        """A result for each item. Raises what the model raised, or `ResultError`."""
        count = len(items)  # the model may change the list
        result = self._model(items)
        rows = result if type(result) is list else self._rows(result)
        if len(rows) != count:
            advice = _COLUMNS if _are_columns(result, count) else ""
            raise ResultError(
                f"{self._name} returned {len(rows)} results for {count} items.{advice}"
            )
        if (
            rows is not result
            and not self._has_warned
            and count > 1
            and _are_columns(result, count)
        ):
            self._has_warned = True
            log.warning("%s gave each item one element of a tuple.%s", self._name, _COLUMNS)
        return rows

    def stop(self) -> None:
        if self._loop:
            self._loop.close()
            self._loop = None

    def _rows(self, result: Any) -> list[Any]:
        if inspect.isawaitable(result):
            # A loop of its own, since its callers' loops come and go.
            self._loop = self._loop or asyncio.new_event_loop()
            result = self._loop.run_until_complete(_awaited(result))
        # A named tuple holds several outputs, each of them for all the items.
        is_record = hasattr(result, "_fields") or hasattr(result, "n_fields")
        if isinstance(result, Sequence) and not isinstance(result, str | bytes) and not is_record:
            return list(result)
        if len(getattr(result, "shape", ())) and not hasattr(result, "columns"):
            # A row is a view, of a buffer that the model may fill with the next callers' results.
            return list(map(_copied, result))
        raise ResultError(
            f"{self._name} must return a list, array or tensor with a result for each item, "
            f"not {quote(result)}."
        )


def _are_columns(result: Any, count: int) -> bool:
    """Whether it may be a tuple of outputs, each of them for all the items."""

    def is_column(value: Any) -> bool:
        is_list = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
        return is_list and len(value) == count

    return isinstance(result, tuple) and all(map(is_column, result))


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _copied(row: Any) -> Any:
    copy = getattr(row, "clone", None) or getattr(row, "copy", None)
    return copy() if copy else row
