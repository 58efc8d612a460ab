"""Asking any model about single instances, for protocols that don't say what kind it must be."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
import numpy as np

from inferry.batching.capability import ItemBatching
from inferry.core import limits
from inferry.core.background import in_pool
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.inference import Request, TensorModel
from inferry.core.model import Model
from inferry.core.statistics import Duration
from inferry.core.tensors import Array, ColumnSpec, Tensors
from inferry.protocols.endpoints import Endpoint
from inferry.protocols.openai.encoders import ENDPOINTS
from inferry.tasks.queueing import BatchedTask, Work

T = TypeVar("T")
U = TypeVar("U")

_IN_FLIGHT = 256  # of one request's instances

log = logging.getLogger("inferry")


async def infer(model: TensorModel, inputs: Tensors) -> Tensors:
    """The outputs of its one response."""
    return (await model.sole_response(Request(inputs))).outputs


async def infer_each(model: TensorModel, inputs: Tensors) -> Tensors:
    """For a generator, which takes one text a request, and does its own batching."""
    if (count := max(map(len, inputs.values()), default=1)) > limits.TEXTS:
        raise too_many()
    rows = [{name: x[row : row + 1] for name, x in inputs.items()} for row in range(count)]
    answers = await _each(partial(infer, model), rows)
    return {name: np.concatenate([each[name] for each in answers]) for name in answers[0]}


async def answer_items(model: Model, items: Sequence[Any], tally: Duration) -> list[Any]:
    """For a model that takes no tensors: a batched function, or an encoder."""
    began = time.perf_counter()
    answers = await _answer_items(model, items)
    tally.add(time.perf_counter() - began)
    return answers


async def _answer_items(model: Model, items: Sequence[Any]) -> list[Any]:
    if batching := model.offer(ItemBatching):
        return await _each(partial(call_function, model.name, batching), items)
    for endpoint in ENDPOINTS:
        if task := model.offer(endpoint.task):
            # An instance is a text or an image, or the fields that the task's own route takes.
            bodies = [each if isinstance(each, dict) else {"input": [each]} for each in items]
            works = await in_pool(partial(_read_all, endpoint, task, bodies))
            return list(map(_essence, await _each(task.arun, works)))
    return [model.require(TensorModel)]  # which raises, and says why


def _read_all(
    endpoint: Endpoint[Any, Any], task: BatchedTask, bodies: list[Any]
) -> list[Work[Any]]:
    return [endpoint.read(each, task, "") for each in bodies]


def sole_input(model: TensorModel) -> str:
    """The one that a value with no name is meant for. A table's first input is its rows."""
    specs = model.inputs.values()
    if specs and all(isinstance(spec, ColumnSpec) and spec.optional for spec in specs):
        return next(iter(model.inputs))
    names = [name for name, spec in model.inputs.items() if not spec.optional] or [*model.inputs]
    if len(names) != 1:
        raise InvalidRequestError(f"Give an object with the inputs {', '.join(names)}.")
    return names[0]


def fitted(model: TensorModel, name: str, array: Array) -> Array:
    """A config can't spell a scalar, so the last size of 1 that stands for one may be left out."""
    spec = model.input_named(name)
    is_wrapped = spec.shape[-1:] == (1,) and array.ndim == len(spec.shape) - 1
    return array[..., None] if is_wrapped else array


def unwrapped(model: TensorModel, outputs: Tensors) -> Tensors:
    """Without the size of 1 that a config had to give to a value that has no axis."""
    scalars = model.scalar_outputs
    return {name: x[..., 0] if name in scalars else x for name, x in outputs.items()}


def too_many() -> InvalidRequestError:
    return InvalidRequestError(f"There are too many instances: the limit is {limits.TEXTS}.")


async def _each(answer: Callable[[T], Awaitable[U]], items: Sequence[T]) -> list[U]:
    """Some at a time, so that one request can't fill a queue. A failure withdraws the rest."""
    answers: dict[int, U] = {}
    waiting = enumerate(items)

    async def work() -> None:
        for index, item in waiting:
            answers[index] = await answer(item)

    workers = [asyncio.create_task(work()) for _ in items[:_IN_FLIGHT]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [answers[index] for index in range(len(items))]


async def call_function(name: str, batching: ItemBatching, item: Any) -> Any:
    try:
        return await batching.function.aio(item)
    except InferryError:
        raise
    except Exception as error:
        log.exception("The model %r failed", name)
        raise InferryError(f"{type(error).__name__}: {error}") from error


def _essence(answer: Mapping[str, Any]) -> Any:
    """An encoder's answer, out of the envelope that its own route gives it."""
    if "results" in answer:
        return answer["results"]
    values = [each.get("embedding") or each["labels"] for each in answer["data"]]
    values = [msgspec.json.decode(x) if isinstance(x, msgspec.Raw) else x for x in values]
    return values[0] if len(values) == 1 else values
