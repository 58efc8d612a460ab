"""The interface of service-streamer. `docs/service-streamer.md` lists the differences."""

import concurrent.futures
import inspect
import math
import os
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

from inferry.batching.batcher import Batcher, close_with
from inferry.batching.options import BatchOptions
from inferry.batching.target import WorkerRecipe
from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, quote

__all__ = [
    "ManagedModel",
    "RedisStreamer",
    "RedisWorker",
    "Streamer",
    "ThreadedStreamer",
    "run_redis_workers_forever",
]

_Predict = Callable[[list[Any]], Any]

_MAX_QUEUE = 65536


class ManagedModel:
    """A model that each worker process builds for itself."""

    def __init__(self, gpu_id: int | None = None) -> None:
        self.gpu_id = gpu_id
        self.set_gpu_id(gpu_id)

    @staticmethod
    def set_gpu_id(gpu_id: int | None = None) -> None:
        os.environ.update(_showing_only(gpu_id))

    def init_model(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define init_model.")

    def predict(self, batch: list[Any]) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define predict.")


class Future:
    """The results of one `submit`."""

    def __init__(self, inner: concurrent.futures.Future[list[Any]]) -> None:
        self._inner = inner

    def result(self, timeout: float | None = None) -> list[Any]:
        # Before Python 3.11, the inner future would raise a TimeoutError of its own kind.
        if not concurrent.futures.wait([self._inner], timeout).done:
            raise TimeoutError(f"There was no result within {timeout} s.")
        return self._inner.result()

    def done(self) -> bool:
        return self._inner.done()


class _Streamer:
    def __init__(
        self,
        recipes: list[WorkerRecipe],
        batch_size: int,
        max_latency: float,
        timeout: float | None,
        **more: Any,
    ) -> None:
        # An upper bound, which is always met: a batch leaves as soon as a worker is free.
        check_number("max_latency", max_latency, Real, 0, math.inf)
        check_number("batch_size", batch_size, Integral, 1, math.inf)
        limit = math.inf if timeout is None else timeout
        self._timeout = check_number("worker_timeout", limit, Real, 0.001, math.inf)
        # `submit` has no timeout, so a batch that someone still waits for is given far longer.
        recipes = [replace(each, may_run_main=True, orphan_seconds=limit) for each in recipes]
        options = BatchOptions(
            batch_size, max_queue=_MAX_QUEUE, worker_timeout=max(limit, 600), **more
        )
        self._batcher = Batcher(type(self).__name__, recipes, options)
        close_with(self, self._batcher)

    def predict(self, batch: Iterable[Any]) -> list[Any]:
        results: list[Any] = self._batcher.map(batch, self._timeout, 0, "streamer.apredict")
        return results

    async def apredict(self, batch: Iterable[Any]) -> list[Any]:
        results: list[Any] = await self._batcher.amap(batch, self._timeout, 0)
        return results

    def submit(self, batch: Iterable[Any]) -> Future:
        return Future(self._batcher.submit_many(batch, self))

    def destroy_workers(self) -> None:
        self._batcher.close()


class ThreadedStreamer(_Streamer):
    """Batches calls of a function, which runs on one thread."""

    def __init__(
        self,
        predict_function: _Predict,
        batch_size: int,
        max_latency: float = 0.1,
        worker_timeout: float | None = 20,
    ) -> None:
        recipe = _recipe(predict_function, None, (), {})
        super().__init__([recipe], batch_size, max_latency, worker_timeout)


class Streamer(_Streamer):
    """Batches calls of a function or a `ManagedModel` class, which runs in worker processes."""

    def __init__(
        self,
        predict_function_or_model: _Predict | type[ManagedModel],
        batch_size: int,
        max_latency: float = 0.1,
        worker_num: int = 1,
        cuda_devices: Sequence[int] | None = None,
        model_init_args: Sequence[Any] | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
        wait_for_worker_ready: bool = False,
        mp_start_method: str = "spawn",
        worker_timeout: float | None = 20,
    ) -> None:
        model = (predict_function_or_model, model_init_args, model_init_kwargs)
        recipes = _recipes(*model, worker_num, cuda_devices, mp_start_method)
        super().__init__(recipes, batch_size, max_latency, worker_timeout, workers=worker_num)
        self._batcher.start(wait=wait_for_worker_ready)


class RedisStreamer(_Streamer):
    """Sends its items to the workers that have the same `redis_broker` and `prefix`."""

    def __init__(self, redis_broker: str = "localhost:6379", prefix: str = "") -> None:
        super().__init__([], 1, 0, 20, broker=_broker(redis_broker, prefix))


class RedisWorker:
    """Runs a function or a `ManagedModel` class, in this process, on items from Redis."""

    def __init__(
        self,
        model_class: _Predict | type[ManagedModel],
        batch_size: int,
        max_latency: float = 0.1,
        redis_broker: str = "localhost:6379",
        prefix: str = "",
        model_init_args: Sequence[Any] | None = None,
        model_init_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._model, self._batching = model_class, (batch_size, max_latency)
        self._arguments = (model_init_args or (), model_init_kwargs or {})
        self._broker = _broker(redis_broker, prefix)

    def run_forever(self, gpu_id: int | None = None) -> None:
        recipe = _recipe(self._model, gpu_id, *self._arguments)
        _work(_Streamer([recipe], *self._batching, None, broker=self._broker))


def run_redis_workers_forever(
    model_class: _Predict | type[ManagedModel],
    batch_size: int,
    max_latency: float = 0.1,
    worker_num: int = 1,
    cuda_devices: Sequence[int] | None = None,
    redis_broker: str = "localhost:6379",
    prefix: str = "",
    mp_start_method: str = "spawn",
    model_init_args: Sequence[Any] | None = None,
    model_init_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Runs the model in supervised processes, on items from Redis."""
    model = (model_class, model_init_args, model_init_kwargs)
    recipes = _recipes(*model, worker_num, cuda_devices, mp_start_method)
    broker = _broker(redis_broker, prefix)
    _work(_Streamer(recipes, batch_size, max_latency, 600, workers=worker_num, broker=broker))


def _work(streamer: _Streamer) -> None:
    from inferry.batching.redis.worker import BrokerWorker

    worker = BrokerWorker(streamer._batcher)
    worker.start()
    worker.run()


def _broker(address: str, prefix: str) -> str:
    url = address if "://" in address else f"redis://{address}"
    return f"{url}#{urllib.parse.quote(f'streamer:{prefix}')}"


def _recipes(
    model: Any, args: Any, kwargs: Any, count: int, gpus: Sequence[int] | None, start_method: str
) -> list[WorkerRecipe]:
    check_number("worker_num", count, Integral, 1, 1024)
    if start_method not in ("spawn", "fork", "forkserver"):
        raise InvalidRequestError(f"There is no mp_start_method {quote(start_method)}.")
    ids = [gpus[i % len(gpus)] if gpus else None for i in range(count)]
    return [_recipe(model, gpu_id, args or (), kwargs or {}) for gpu_id in ids]


def _showing_only(gpu_id: int | None) -> dict[str, str]:
    return {} if gpu_id is None else {"CUDA_VISIBLE_DEVICES": str(gpu_id)}


def _recipe(model: Any, gpu_id: int | None, args: Any, kwargs: Any) -> WorkerRecipe:
    if not callable(model):
        raise InvalidRequestError(f"Expected a function or a ManagedModel, not {quote(model)}.")
    return WorkerRecipe(partial(_build, model, gpu_id, args, kwargs), _showing_only(gpu_id))


def _build(model: Any, gpu_id: int | None, args: Any, kwargs: Any) -> Any:
    if not (inspect.isclass(model) and issubclass(model, ManagedModel)):
        return model
    instance = model(gpu_id)
    instance.init_model(*args, **kwargs)
    return instance.predict
