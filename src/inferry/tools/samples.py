"""Inputs to try a model on, and how far two sets of its outputs lie apart."""

import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from inferry.core.errors import LoadError, quote
from inferry.core.tensors import DTYPES, MISSING, Array, ColumnSpec, Tensors, TensorSpec

FREE_SIZE = 32  # of a free axis other than the first

_SPEC = re.compile(r"(.+):(\w+):((?:-1|[0-9]{1,9})(?:,(?:-1|[0-9]{1,9})){0,31})?")


def parse_spec(text: str) -> TensorSpec:
    """As in `x:FP32:-1,3,224,224`."""
    found = _SPEC.fullmatch(text)
    if not found or found[2].upper() not in DTYPES:
        raise LoadError(
            f"Write an input as NAME:TYPE:SHAPE, as in x:FP32:-1,3,224,224, not as {quote(text)}. "
            f"A size of -1 is free. The types are {', '.join(DTYPES)}."
        )
    shape = tuple(map(int, found[3].split(","))) if found[3] else ()
    return TensorSpec(found[1], found[2].upper(), shape)


class Samples:
    """Made of the arrays in a file, or else of random numbers."""

    def __init__(
        self, own: Sequence[TensorSpec], given: Sequence[TensorSpec], file: Path | None
    ) -> None:
        self.specs = _merged(own, given)
        self.arrays = _read(file, self.specs) if file else {}
        self.can_batch = all(spec.shape[:1] == (-1,) for spec in self.specs)

    def make(self, rows: int, free_size: int = FREE_SIZE) -> Tensors:
        random = np.random.default_rng(rows)
        made = {}
        for spec in self.specs:
            if (array := self.arrays.get(spec.name)) is not None:
                made[spec.name] = array[np.arange(rows) % len(array)] if self.can_batch else array
                continue
            free = [rows, *[free_size] * len(spec.shape)]
            shape = [free[axis] if size == -1 else size for axis, size in enumerate(spec.shape)]
            spec.check(spec.datatype, tuple(shape))
            made[spec.name] = _random(random, shape, spec)
        return made


def distance(outputs: Tensors, reference: Tensors) -> float:
    """The greatest difference, as a share of its output's greatest value. Order pairs the names."""
    if len(outputs) != len(reference):
        return math.inf
    names = reference if outputs.keys() == reference.keys() else outputs
    pairs = zip(map(outputs.__getitem__, names), reference.values(), strict=True)
    return max((_distance(*pair) for pair in pairs), default=0.0)


def _distance(array: Array, reference: Array) -> float:
    if array.shape != reference.shape:
        return math.inf
    if reference.dtype.hasobject or array.dtype.hasobject:
        return 0.0 if np.array_equal(array, reference) else math.inf
    ours, theirs = array.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    gap = float(np.abs(ours[finite] - theirs[finite]).max(initial=0))
    return math.inf if math.isnan(gap) else gap / (np.abs(theirs[finite]).max(initial=0) or 1.0)


def _random(random: np.random.Generator, shape: list[int], spec: TensorSpec) -> Array:
    """Integers are 0 or 1, which suits an id, an index and a mask alike."""
    if spec.datatype == "BYTES":
        return np.full(shape, MISSING if isinstance(spec, ColumnSpec) else b"", object)
    dtype = DTYPES[spec.datatype]
    values = random.integers(0, 2, shape) if dtype.kind in "biu" else random.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def _merged(own: Sequence[TensorSpec], given: Sequence[TensorSpec]) -> list[TensorSpec]:
    # A table's inputs are all optional, and the first takes whole rows.
    specs = {spec.name: spec for spec in [each for each in own if not each.optional] or own[:1]}
    for spec in given:
        if spec.name not in specs:
            raise LoadError(f"The model has no input {quote(spec.name)}. It has {list(specs)}.")
        model = specs[spec.name]
        if model.datatype != spec.datatype or (model.shape and not model.fits(spec.shape)):
            raise LoadError(
                f"In the model, {quote(spec.name)} is {model.datatype} {list(model.shape)}. To "
                "change that, export it again from its framework."
            )
        specs[spec.name] = spec
    if unknown := [name for name, spec in specs.items() if not spec.datatype]:
        raise LoadError(
            "TorchScript doesn't record its inputs' types and shapes. Give each of them, as in "
            f"--input {unknown[0]}:FP32:-1,3,224,224"
        )
    return list(specs.values())


def _read(file: Path, specs: list[TensorSpec]) -> Tensors:
    try:
        with file.open("rb") as stream, NpzFile(stream) as archive:
            arrays = {spec.name: archive[spec.name] for spec in specs}
        for spec in specs:
            if not arrays[spec.name].size or (spec.shape and not arrays[spec.name].ndim):
                raise ValueError(f"{spec.name} has no rows")
    except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        names = ", ".join(spec.name for spec in specs)
        raise LoadError(
            f"{file} must be from numpy.savez, with an array for each of {names}: {error}"
        ) from None
    return arrays
