"""A model's tensors as its clients see them, and as it sees them itself."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from inferry.core.errors import InvalidRequestError, ResultError, quote
from inferry.core.tensors import Array, Shape, Tensors, datatype_of, tensor_error
from inferry.repository.description import Description


class InputLayout(NamedTuple):
    rows: int
    key: Hashable  # equal for requests that can share a batch
    size: int  # in bytes, the content of strings aside


class Signature:
    def __init__(self, model: Description) -> None:
        self.name, self.batch_rank = model.name, int(model.max_batch_size > 0)
        self.inputs = {spec.name: spec for spec in model.inputs}
        self.outputs = {spec.name: spec for spec in model.outputs}
        self.output_names = list(self.outputs)
        self._uneven = {*model.padded, *model.ragged}
        self._input_reshapes, self._output_reshapes = model.input_reshapes, model.output_reshapes
        self._layout_of = lru_cache(maxsize=1024)(self._check)

    def layout(self, inputs: Tensors) -> InputLayout:
        """Raises if the model can't take these inputs."""
        return self._layout_of(*[(name, each.dtype, each.shape) for name, each in inputs.items()])

    def for_model(self, inputs: Tensors) -> Tensors:
        if not self._input_reshapes:
            return inputs
        inputs = dict(inputs)
        for name in inputs.keys() & self._input_reshapes:
            inputs[name] = _reshape(
                inputs[name], self.inputs[name].shape, self._input_reshapes[name]
            )
        return inputs

    def for_client(self, outputs: Tensors, names: Sequence[str]) -> Tensors:
        if not self._output_reshapes and [*outputs] == names:
            return outputs
        shown = {name: outputs[name] for name in names if name in outputs}
        for name, own_shape in self._output_reshapes.items():
            if name in shown and not self.outputs[name].fits(shown[name].shape):
                try:
                    shown[name] = _reshape(shown[name], own_shape, self.outputs[name].shape)
                except ValueError:
                    raise ResultError(
                        f"The model's output {quote(name)} has the shape "
                        f"{list(shown[name].shape)}, and its config says {list(own_shape)}."
                    ) from None
        return shown

    def _check(self, *given: tuple[str, np.dtype[np.generic], Shape]) -> InputLayout:
        shapes = {name: shape for name, _, shape in given}
        for name, dtype, shape in given:
            if name not in self.inputs:
                raise tensor_error(
                    name, f"is none of {quote(self.name)}'s: {', '.join(self.inputs)}"
                )
            self.inputs[name].check(datatype_of(np.empty(0, dtype)), shape)
        for name, spec in self.inputs.items():
            if name not in shapes and not spec.optional:
                raise tensor_error(name, f"is missing. The model {quote(self.name)} needs it")
        rows = {name: shape[0] for name, shape in shapes.items() if self.batch_rank}
        if len(set(rows.values())) > 1 or 0 in rows.values():
            raise InvalidRequestError(
                f"The inputs must have the same number of rows, at least 1. They have {rows}."
            )
        key = frozenset(
            (name, None if name in self._uneven else shape[1:]) for name, shape in shapes.items()
        )
        size = sum(dtype.itemsize * math.prod(shape) for _, dtype, shape in given)
        return InputLayout(max(rows.values(), default=1), key, size)


def _reshape(array: Array, source: Shape, target: Shape) -> Array:
    """The free sizes of the two shapes pair up in order."""
    free = iter([size for size, fixed in zip(array.shape, source, strict=True) if fixed == -1])
    return array.reshape([next(free) if size == -1 else size for size in target])
