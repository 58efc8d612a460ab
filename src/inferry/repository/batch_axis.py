"""Whether a model's first axis is a batch, where no config or flag says so.

Requests are joined and split along that axis. If it is time or anything else whose rows affect
each other, the answers would be wrong. So a few rows are run together, and then apart.
"""

import math
from typing import NamedTuple

import numpy as np

from inferry.backends.runtime import (
    Runtime,
    batching_doubt,
    best_shape,
    is_lowered,
    largest_batch,
    takes_table,
)
from inferry.core.errors import InferryError, quote
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec, strings
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_ROWS = 4
_FREE_SIZES = (16, 224)  # to try for the other axes. Some models of images need the second
_MOST_ELEMENTS = 1 << 25
# What rounding may explain, as a share of an output's largest value.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2
_WORDS = ["the", "good", "bad", "not", "time", "people", "new", "great", "price", "work", "no"]


class _Doubt(NamedTuple):
    cause: str
    is_certain: bool = False


def choose_batch_size(config: Message, runtime: Runtime, size: int, report: Report) -> None:
    """Sets `max_batch_size` to `size`, unless the config has settled it or the model can't."""
    ranks = {spec.name: len(spec.shape) for spec in (*runtime.inputs, *runtime.outputs)}
    listed = (*config.input, *config.output)
    is_settled = (
        config.max_batch_size
        or report.has("max_batch_size")
        or (config.input and config.output)
        or any(len(schema.model_dims(tensor)) == ranks.get(tensor.name) for tensor in listed)
    )
    is_asked = bool(config.WhichOneof("scheduling_choice"))
    if size and not is_settled and can_batch(runtime, report, is_asked=is_asked):
        config.max_batch_size = size


def can_batch(runtime: Runtime, report: Report, *, is_asked: bool) -> bool:
    """Whoever has asked for batching is believed that the rows are independent."""
    specs = _needed(runtime)
    if not (runtime.outputs and all(spec.datatype for spec in specs)):
        return False
    if fixed := next((spec for spec in specs if spec.shape[:1] != (-1,)), None):
        report.note(
            "",
            f"Requests aren't batched, since {quote(fixed.name)} is {list(fixed.shape)}. For "
            "batching, export the model with a dynamic first axis in every input and output.",
        )
    elif not is_asked and (doubt := _probe(runtime)):
        report.note(
            "",
            f"Requests aren't batched, since {doubt}. If the first axis is a batch all the same, "
            "say so with max_batch_size in a config.pbtxt, or for a lone file --max-batch-size.",
        )
    else:
        return True
    return False


def _needed(runtime: Runtime) -> list[TensorSpec]:
    return [spec for spec in (*runtime.inputs, *runtime.outputs) if not spec.optional]


def _probe(runtime: Runtime) -> str | None:
    """Why the rows may not be independent, unless they have been seen to be."""
    if takes_table(runtime):
        return batching_doubt(runtime)
    rows = min(_ROWS, largest_batch(runtime) or _ROWS)
    specs = [spec for spec in runtime.inputs if not spec.optional]
    trials = (tuple(_shape(runtime, spec, rows, size) for spec in specs) for size in _FREE_SIZES)
    doubt: _Doubt | None = _Doubt("its inputs are too large to try whether rows affect each other")
    for shapes in dict.fromkeys(trials):
        if doubt and not doubt.is_certain and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            random = np.random.default_rng(0)
            pairs = zip(specs, shapes, strict=True)
            inputs = {spec.name: _sample(spec.datatype, shape, random) for spec, shape in pairs}
            doubt = _compare(runtime, inputs, rows)
    return doubt.cause if doubt else None


def _shape(runtime: Runtime, spec: TensorSpec, rows: int, free: int) -> tuple[int, ...]:
    sizes = (best_shape(runtime, spec.name) or spec.shape)[1:]
    return (rows, *(free if size == -1 else size for size in sizes))


def _sample(datatype: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Rows that differ well. Integers are 0 or 1, which suits any table of embeddings or mask."""
    if datatype == "BYTES":
        return strings([" ".join(random.choice(_WORDS, 4)) for _ in range(math.prod(shape))], shape)
    rows = random.random((shape[0], math.prod(shape[1:])), np.float32)
    if DTYPES[datatype].kind in "biu":
        rows = rows.round()
        rows[:, :1] = np.arange(shape[0])[:, None] != 1
    else:
        rows *= np.resize([1, 0.25, 2, 0.5], shape[0])[:, None]
    return rows.astype(DTYPES[datatype]).reshape(shape)


def _compare(runtime: Runtime, inputs: Tensors, rows: int) -> _Doubt | None:
    try:
        together = runtime.infer(inputs)
        apart = [runtime.infer({x: inputs[x][i : i + 1] for x in inputs}) for i in range(rows)]
    except InferryError as error:
        return _Doubt(f"a trial on random inputs failed ({str(error).rstrip('.')})")
    for name, joint in together.items():
        singles = [each[name] for each in apart]
        if len(joint) != rows or any(each.shape != (1, *joint.shape[1:]) for each in singles):
            return _Doubt(f"{quote(name)} doesn't have one row for each row of input", True)
        if not _agree(joint, np.concatenate(singles), is_lowered(runtime)):
            return _Doubt(f"a row's {quote(name)} depends on the rows beside it", True)
    if all(_agree(x, x[:1].repeat(rows, 0), lowered=False) for x in together.values()):
        return _Doubt("random inputs all got one answer, which can't show that rows stay apart")
    return None


def _agree(first: Array, second: Array, lowered: bool) -> bool:
    if first.dtype.kind in "biuOSUT":
        return np.array_equal(first, second)
    tolerance = _HALF_TOLERANCE if lowered or first.itemsize < 4 else _TOLERANCE
    first, second = first.astype(np.float64), second.astype(np.float64)
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, 0, tolerance * largest, equal_nan=True)
