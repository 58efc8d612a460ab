"""Making inputs of different lengths equal, and cutting the outputs back."""

from functools import partial

import numpy as np

from inferry.core.errors import ResultError, quote
from inferry.core.tensors import Array, Shape, Tensors
from inferry.repository.config import schema
from inferry.repository.config.extensions import Extensions
from inferry.repository.config.schema import Message
from inferry.repository.scheduling.call import TensorCall


class Padding:
    """The free dimensions of a trimmed output pair up, in order, with those of its input."""

    def __init__(self, config: Message, extensions: Extensions) -> None:
        self._fillers, self._trims = extensions.pad, extensions.trim
        self._input_axes = {each.name: _free_axes(each) for each in config.input}
        self._output_axes = {each.name: _free_axes(each) for each in config.output}

    def __call__(self, calls: list[TensorCall]) -> list[TensorCall]:
        # From the requests, since a call that is tried again was padded for other company.
        own = [call.signature.for_model(call.request.inputs) for call in calls]
        shapes = {
            name: tuple(map(max, zip(*(inputs[name].shape for inputs in own), strict=True)))
            for name in self._fillers.keys() & own[0]
        }
        for call, inputs in zip(calls, own, strict=True):
            padded = {name: self._pad(name, inputs[name], shape) for name, shape in shapes.items()}
            call.inputs = inputs | padded
            call.adjust = partial(self._trim, inputs, shapes)
        return calls

    def _pad(self, name: str, array: Array, shape: Shape) -> Array:
        if array.shape[1:] == shape[1:]:
            return array
        padded = np.full((len(array), *shape[1:]), self._fillers[name])
        padded[tuple(map(slice, array.shape))] = array
        return padded

    def _trim(self, inputs: Tensors, padded: dict[str, Shape], outputs: Tensors) -> Tensors:
        trimmed = dict(outputs)
        for name, source in self._trims.items():
            if name not in outputs or source not in inputs:
                continue
            pairs = zip(self._output_axes[name], self._input_axes[source], strict=False)
            for axis, source_axis in pairs:
                length, shape = padded[source][source_axis], outputs[name].shape
                if shape[axis : axis + 1] != (length,):
                    raise ResultError(
                        f"The output {quote(name)} has the shape {list(shape)}, so it can't be "
                        f"trimmed to follow {quote(source)}, which was {list(padded[source])}."
                    )
                kept = slice(inputs[source].shape[source_axis])
                trimmed[name] = trimmed[name][(slice(None),) * axis + (kept,)]
        return trimmed


def _free_axes(tensor: Message) -> list[int]:
    return [axis for axis, size in enumerate(schema.model_dims(tensor), 1) if size == -1]
