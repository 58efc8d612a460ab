"""An instance on a `Runtime`: requests are joined into one batch, and its outputs dealt out."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from time import monotonic

import numpy as np

from inferry.backends.runtime import Runtime, thread_count
from inferry.core.errors import ChangedFileError, ResultError, quote
from inferry.core.inference import Response
from inferry.core.model import State
from inferry.core.tensors import DTYPES, Array, Tensors
from inferry.repository.description import Description
from inferry.repository.scheduling.call import Instance, TensorCall

log = logging.getLogger("inferry")


class RuntimeInstance(Instance):
    """Instances may share their runtime, and so its weights and its threads."""

    def __init__(self, runtime: Runtime, model: Description) -> None:
        super().__init__()
        self._runtime, self.threads = runtime, thread_count(runtime)
        self._batches = model.max_batch_size > 0
        self._ranks = {spec.name: len(spec.shape) for spec in runtime.inputs if spec.datatype}
        self._ragged, self._batch_inputs = model.ragged, model.batch_inputs
        self._scattered = model.scattered
        # Ascend compiles and keeps a model for each shape, so it is shown only a few batch sizes.
        pads = runtime.device.startswith("ascend") and not (self._ragged or self._batch_inputs)
        self._most_padded_rows = model.max_batch_size if pads else 0
        self._thread = ThreadPoolExecutor(1, "inferry-instance")

    async def run(self, calls: list[TensorCall]) -> tuple[float, float]:
        loop = asyncio.get_running_loop()
        try:
            results, began, ended = await loop.run_in_executor(self._thread, self._compute, calls)
        except ChangedFileError as error:
            log.error("%s", error)
            self.state = State.FAILED
            raise
        for call, outputs in zip(calls, results, strict=True):
            call.settle(Response(outputs))
        return began, ended

    async def stop(self) -> None:
        if self.state is State.STOPPED:
            return
        self.state = State.STOPPED
        self._thread.submit(self._runtime.close)
        self._thread.shutdown(wait=False)

    def _compute(self, calls: list[TensorCall]) -> tuple[list[Tensors], float, float]:
        inputs = {name: self._join(name, calls) for name in calls[0].inputs}
        for name, kind, source, datatype in self._batch_inputs:
            inputs[name] = _describe(kind, [call.inputs[source] for call in calls], datatype)
        names = list(dict.fromkeys(name for call in calls for name in call.outputs))
        began = monotonic()
        if self._most_padded_rows:
            outputs = self._infer_padded(inputs, names, sum(call.rows for call in calls))
        else:
            outputs = self._runtime.infer(inputs, names)
        ended = monotonic()
        parts = {name: self._deal(name, array, calls) for name, array in outputs.items()}
        return [{name: parts[name][i] for name in parts} for i in range(len(calls))], began, ended

    def _infer_padded(self, inputs: Tensors, names: list[str], rows: int) -> Tensors:
        """Repeats the last row until the batch is a power of two, or as large as it may be."""
        size = min(1 << (rows - 1).bit_length(), self._most_padded_rows)
        if not 0 < rows < size:
            return self._runtime.infer(inputs, names)
        order = np.arange(size).clip(max=rows - 1)
        outputs = self._runtime.infer({name: inputs[name][order] for name in inputs}, names)
        return {name: x[:rows] if x.shape[:1] == (size,) else x for name, x in outputs.items()}

    def _join(self, name: str, calls: list[TensorCall]) -> Array:
        arrays = [call.inputs[name] for call in calls]
        if name in self._ragged:
            return np.concatenate(arrays, axis=None)
        array = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        # A config can't spell a scalar, or the shape of a control.
        is_wrapped = array.ndim == self._ranks.get(name, array.ndim) + 1 and array.shape[-1] == 1
        return array[..., 0] if is_wrapped else array

    def _deal(self, name: str, array: Array, calls: list[TensorCall]) -> list[Array]:
        if not self._batches:
            return [np.atleast_1d(array)]
        source = self._scattered.get(name)
        array = array.ravel() if source else array
        sizes = [call.inputs[source].size if source else call.rows for call in calls]
        if array.shape[:1] != (sum(sizes),):
            raise ResultError(
                f"For a batch of {sum(sizes)}, the output {quote(name)} has the shape "
                f"{list(array.shape)}. If its first dimension isn't the batch, list the inputs and "
                "outputs in a config.pbtxt with max_batch_size: 0."
            )
        parts = [
            array[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]
        if source:
            return [p.reshape(c.inputs[source].shape) for p, c in zip(parts, calls, strict=True)]
        return parts


def _describe(kind: str, arrays: list[Array], datatype: str) -> Array:
    """A `batch_input`, which tells a model where the requests lie in a ragged input."""
    dtype, counts = DTYPES[datatype], [array.size for array in arrays]
    if kind == "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE":
        return np.zeros(max(counts), dtype)
    if kind.startswith("BATCH_ITEM_SHAPE"):
        shapes = np.array([array.shape[1:] for array in arrays for _ in array], dtype)
        return shapes.ravel() if kind.endswith("FLATTEN") else shapes
    if kind == "BATCH_ELEMENT_COUNT":
        return np.array(counts, dtype)
    return np.cumsum([0, *counts] if kind.endswith("WITH_ZERO") else counts).astype(dtype)
