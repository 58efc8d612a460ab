"""`@inferry.batched`."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, overload

from inferry.batching.batcher import Batcher, close_with
from inferry.batching.options import BatchOptions, Keywords
from inferry.batching.stats import Stats
from inferry.batching.target import recipes
from inferry.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from typing_extensions import Unpack

Item = TypeVar("Item")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Batched(Generic[Item, Result]):
    """A function of one item, whose calls are gathered into batches.

    `timeout` is in seconds, for the whole call, and replaces the function's own. Calls with a
    higher `priority` go first.
    """

    def __init__(self, batcher: Batcher, owner: object = None) -> None:
        self._batcher = batcher
        self._owner = owner  # the object whose method this is

    def __call__(self, item: Item, *, timeout: float | None = None, priority: int = 0) -> Result:
        """Waits for the item's result, in a thread or a greenlet."""
        result: Result = self._batcher.call(item, timeout, priority)
        return result

    async def aio(self, item: Item, *, timeout: float | None = None, priority: int = 0) -> Result:
        """Awaits the item's result, on any asyncio loop. Cancelling the task withdraws the item."""
        result: Result = await self._batcher.acall(item, timeout, priority)
        return result

    def submit(
        self, item: Item, *, timeout: float | None = None, priority: int = 0
    ) -> Future[Result]:
        """Queues the item. The future can be cancelled until the item has reached the model."""
        return self._batcher.submit(item, timeout, priority, self)

    def map(
        self, items: Iterable[Item], *, timeout: float | None = None, priority: int = 0
    ) -> list[Result]:
        """The results of any number of items, in order. The first error ends the call."""
        results: list[Result] = self._batcher.map(items, timeout, priority, "{}.amap")
        return results

    async def amap(
        self, items: Iterable[Item], *, timeout: float | None = None, priority: int = 0
    ) -> list[Result]:
        """`map`, for asyncio."""
        results: list[Result] = await self._batcher.amap(items, timeout, priority)
        return results

    def start(self) -> None:
        """Loads the model now, rather than at the first call. Raises `LoadError` if it fails."""
        self._batcher.start(wait=True)

    def stats(self) -> Stats:
        return self._batcher.stats()

    def close(self) -> None:
        """Fails the calls in flight, takes no more, and ends the workers."""
        self._batcher.close()

    def __repr__(self) -> str:
        return f"<batched {self._batcher.name}>"


class _Decorated(Batched[Item, Result]):
    """What the decorator returns. In a class, it gives each instance a queue of its own."""

    def __init__(self, target: Any, options: BatchOptions) -> None:
        name = getattr(target, "__name__", type(target).__name__)
        super().__init__(Batcher(name, recipes(target, options), options))
        update_wrapper(self, target, updated=())
        self._target, self._options = target, options
        self._is_method = False
        self._by_instance: dict[int, Batcher] = {}
        close_with(self, self._batcher)

    def __set_name__(self, owner: type, name: str) -> None:
        # Defined in that class, rather than defined elsewhere and only kept there.
        self._is_method = getattr(self, "__qualname__", "").rpartition(".")[0] == owner.__qualname__

    def __get__(self, instance: object, owner: type | None = None) -> Batched[Item, Result]:
        if instance is None or not self._is_method or isinstance(self._target, type | staticmethod):
            return self
        return Batched(self._by_instance.get(id(instance)) or self._bind(instance), instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Decorated, (self._target, self._options)

    def _bind(self, instance: object) -> Batcher:
        if self._options.workers:
            raise InvalidRequestError("For workers, decorate the model's class and not its method.")
        # Held weakly, since the workers' threads would keep the instance for ever.
        method = partial(_call_method, self._target, weakref.ref(instance))
        made = Batcher(self._batcher.name, recipes(method, self._options), self._options)
        batcher = self._by_instance.setdefault(id(instance), made)
        if batcher is made:
            weakref.finalize(instance, self._by_instance.pop, id(instance)).atexit = False
            close_with(instance, batcher)
        return batcher


def _call_method(function: Any, instance: weakref.ref[Any], items: list[Any]) -> Any:
    return function(instance(), items)


def batcher_of(function: Batched[Any, Any]) -> Batcher:
    """What a server needs of a batched function."""
    return function._batcher


class _Rows(Protocol[Result_co]):
    """A list, an array or a tensor."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Result_co]: ...


class _Predictor(Protocol[Item, Result_co]):
    def predict(self, items: list[Item], /) -> _Rows[Result_co]: ...


class _Callable(Protocol[Item, Result_co]):
    def __call__(self, items: list[Item], /) -> _Rows[Result_co]: ...


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[_Predictor[Item, Result]], /) -> Batched[Item, Result]: ...
    @overload
    def __call__(self, target: type[_Callable[Item, Result]], /) -> Batched[Item, Result]: ...
    @overload
    def __call__(
        self, target: Callable[[list[Item]], _Rows[Result] | Awaitable[_Rows[Result]]], /
    ) -> Batched[Item, Result]: ...
    @overload
    def __call__(
        self, target: Callable[[Any, list[Item]], _Rows[Result] | Awaitable[_Rows[Result]]], /
    ) -> Batched[Item, Result]: ...


@overload
def batched(**options: Unpack[Keywords]) -> _Decorator: ...
@overload
def batched(
    target: type[_Predictor[Item, Result]], /, **options: Unpack[Keywords]
) -> Batched[Item, Result]: ...
@overload
def batched(
    target: type[_Callable[Item, Result]], /, **options: Unpack[Keywords]
) -> Batched[Item, Result]: ...
@overload
def batched(
    target: Callable[[list[Item]], _Rows[Result] | Awaitable[_Rows[Result]]],
    /,
    **options: Unpack[Keywords],
) -> Batched[Item, Result]: ...
@overload
def batched(
    target: Callable[[Any, list[Item]], _Rows[Result] | Awaitable[_Rows[Result]]],
    /,
    **options: Unpack[Keywords],
) -> Batched[Item, Result]: ...
def batched(target: Any = None, /, **options: Any) -> Any:
    """Turns a function from a list to as many results into a function of one item.

    The target may be a function, a method, a coroutine function, or a model class with a `predict`
    or a `__call__` method.

    Args:
        max_batch_size: The most items in a batch.
        max_delay: Seconds for which a batch that isn't full waits for more. By default, none.
        cost: Gives an item's cost, such as its tokens.
        max_batch_cost: The most that a batch may cost. An item that costs more runs alone.
        key: Items share a batch only if this gives them equal keys.
        max_queue: How many items may wait. Beyond that, a call raises `QueueFullError`.
        timeout: Seconds after which a call raises `DeadlineError`, a `TimeoutError`.
        retry: Whether to try the items of a failed batch again, to find the one at fault. Turn it
            off if the function has side effects.
        workers: How many processes run the model. With 0, a thread of this process does.
        devices: Dealt out to the workers in turn, as the `device` argument of the model's class.
        init_args: The positional arguments of the model's class.
        init_kwargs: Its keyword arguments.
        worker_timeout: Seconds after which a process that hasn't answered a batch is replaced.
        load_timeout: The same, for loading the model.
        broker: The URL of a Redis. Calls then go there, and `inferry worker` runs the model.
    """
    checked = BatchOptions(**options)
    return partial(_Decorated, options=checked) if target is None else _Decorated(target, checked)
