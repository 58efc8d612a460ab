"""ONNX outputs that are sequences, as tensors, which is all that the protocols carry.

- Maps, one for each row as ZipMap gives them, become `[rows, keys]`, with the keys sorted.
- Tensors, one for each target of a table's model, become the outputs `NAME.0`, `NAME.1` and so on.
- Any other tensors are stacked along a new first axis.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from inferry.core.errors import InferryError, ResultError, quote
from inferry.core.tensors import DTYPES, Array, Shape, Tensors, TensorSpec, filled

Results = dict[str, Any]

_SEQUENCE = re.compile(r"seq\((?:map\(\w+, ?(tensor\(\w+\))\)|(tensor\(\w+\)))\)")
_TRIAL_SIZES = (2, 3)  # of every free axis


def element_type(kind: str) -> str:
    """Of the values in a sequence. Any other type stays as it is."""
    return found[1] or found[2] if (found := _SEQUENCE.fullmatch(kind)) else kind


def try_out(run: Callable[[Tensors], Results], inputs: Sequence[TensorSpec]) -> list[Results]:
    """A model doesn't tell a sequence's shape, so it is run on zeros, if it takes them."""

    def zeros(spec: TensorSpec, free: int) -> Array:
        return filled([free if size == -1 else size for size in spec.shape], spec.datatype)

    try:
        return [
            run({spec.name: zeros(spec, free) for spec in inputs if not spec.optional})
            for free in _TRIAL_SIZES
        ]
    except InferryError:
        return []


class SequenceOutputs:
    def __init__(
        self,
        outputs: Sequence[TensorSpec],
        sequences: Collection[str],
        maps: Collection[str],
        trials: Sequence[Results],
        *,
        splits: bool,
    ) -> None:
        """The `maps` are among the `sequences`. It `splits` the others if their length is fixed."""
        self._types = {spec.name: spec.datatype for spec in outputs if spec.name in sequences}
        self._maps = maps
        self._parts: dict[str, tuple[str, int]] = {}
        self.specs: list[TensorSpec] = []
        for spec in outputs:
            seen = [trial[spec.name] for trial in trials if spec.name in sequences]
            if spec.name not in sequences:
                self.specs.append(spec)
            elif spec.name in maps:
                width = len(seen[0][0]) if seen and seen[0] else -1
                self.specs.append(spec._replace(shape=(-1, width)))
            elif splits and len(set(map(len, seen))) == 1:
                for index, arrays in enumerate(zip(*seen, strict=True)):
                    self._parts[name := f"{spec.name}.{index}"] = spec.name, index
                    self.specs.append(TensorSpec(name, spec.datatype, _common_shape(arrays)))
            else:
                arrays = tuple(array for sequence in seen for array in sequence)
                self.specs.append(spec._replace(shape=(-1, *_common_shape(arrays))))

    def as_tensors(self, run: Callable[[list[str]], Results], names: Sequence[str]) -> Tensors:
        sources = [self._parts[name][0] if name in self._parts else name for name in names]
        results = run(list(dict.fromkeys(sources)))
        return {name: self._tensor(name, results) for name in names}

    def _tensor(self, name: str, results: Results) -> Array:
        if name in self._parts:
            source, index = self._parts[name]
            return np.asarray(results[source][index])
        if name not in self._types:
            return np.asarray(results[name])
        items = results[name]
        if name in self._maps:
            keys = sorted(items[0]) if items else []
            items = [[row[key] for key in keys] for row in items]
        elif len(shapes := {each.shape for each in items}) > 1:
            raise ResultError(
                f"The model's {quote(name)} is a sequence of tensors that differ in shape, "
                f"{quote(sorted(shapes))}, so it can't be one tensor. Export each as an output."
            )
        return np.array(items, DTYPES[self._types[name]])


def _common_shape(arrays: Sequence[Array]) -> Shape:
    axes = zip(*(array.shape for array in arrays), strict=False)
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes)
