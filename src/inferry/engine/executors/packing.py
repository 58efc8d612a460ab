"""Packs a model's matrices for the C++ kernels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.engine import _native
from inferry.engine import operations as ops
from inferry.engine._native import Format, PackedMatrix
from inferry.engine.executors.base import Floats
from inferry.engine.executors.formats import Formats, FusedMatrix, Kept, Layer
from inferry.engine.floats import widen
from inferry.engine.quantized import Coding
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine

_SAMPLED_LAYERS = 8  # of a matrix that has many experts
# By the bits of a code, and the size of a block.
_BLOCK_FORMATS = {
    (4, 32): Format.codes4,
    (4, 16): Format.codes4_by16,
    (5, 32): Format.codes5,
    (6, 16): Format.codes6_by16,
    (8, 32): Format.codes8,
}


class _Role(NamedTuple):
    is_head: bool
    balanced_for: Layer | None  # whose inputs are measured


class Packer:
    """The packed matrices of one model. `pack` or `allocate` makes them."""

    def __init__(self, isa: str, threads: int, formats: Formats) -> None:
        self.isa, self.threads, self._formats = isa, threads, formats
        self.memory = _native.Arena()
        self._packed: dict[FusedMatrix, PackedMatrix] = {}
        self._roles: dict[FusedMatrix, _Role] = {}
        is_calibrated = formats.needs_calibration
        for op, parts in formats.parts.items():
            is_linear = isinstance(op, ops.Linear)
            for part in parts:
                is_balanced = (
                    is_calibrated
                    and (is_linear or part is parts[0])
                    and part.form is not Format.bf16
                )
                role = _Role(isinstance(op, ops.Linear) and op.is_head, op if is_balanced else None)
                self._roles.setdefault(part, role)
        self._roles |= {
            part: _Role(False, None) for part in formats.tables if part not in self._roles
        }

    def matrices(self, op: Layer) -> list[tuple[int, PackedMatrix]]:
        """One for each of the layer's parts, with its width."""
        return [(part.width, self._packed[part]) for part in self._formats.parts[op]]

    def layers(self, op: Layer) -> list[tuple[Affine, ...]]:
        """What each of those matrices holds."""
        return [part.layers for part in self._formats.parts[op]]

    def embedding(self, table: Stored) -> PackedMatrix | None:
        """The matrix to look tokens up in, unless a plain table of floats is best."""
        if head := self._formats.tied_head(table):
            return self.matrices(head)[0][1]
        part = self._formats.table(table)
        return self._packed[part] if part else None

    def contents(self) -> list[NDArray[np.uint8]]:
        return [array for matrix in self._packed.values() for array in matrix.contents()]

    def allocate(self) -> None:
        """Makes blank matrices, whose `contents` are to be filled in."""
        for part, (is_head, layer) in self._roles.items():
            is_adjusted = isinstance(part.form, Format) and part.form is not Format.fp32
            ones = np.ones(part.layers[0].weight.shape[1], np.float32)
            center = ones if is_adjusted and is_head else None
            self._packed[part] = self._new(
                part, center, ones if is_adjusted and (is_head or layer) else None
            )

    def pack(self, inputs: Mapping[Layer, Floats]) -> None:
        """`inputs` has the mean square of each input of the layers that are to be balanced."""
        self.memory = _native.Arena()
        self._packed.clear()
        for part, (is_head, layer) in self._roles.items():
            adjustments = _adjustments(part, is_head, inputs.get(layer) if layer else None)
            self._packed[part] = matrix = self._new(part, *adjustments)
            self._fill(matrix, part)

    def _new(self, part: FusedMatrix, center: Floats | None, spread: Floats | None) -> PackedMatrix:
        shape = part.width, part.layers[0].weight.shape[1], part.is_gated, part.experts
        if not isinstance(part.form, Kept):
            return PackedMatrix(self.isa, self.memory, part.form, *shape, center, spread)
        coding, order = part.form
        format_ = Format.table4 if coding.levels else _BLOCK_FORMATS[coding.bits, coding.block]
        return PackedMatrix(
            self.isa, self.memory, format_, *shape, order=order, coding=_native_coding(coding)
        )

    def _fill(self, matrix: PackedMatrix, part: FusedMatrix) -> None:
        first = 0
        for layer in part.layers:
            weight = layer.weight
            read_rows = weight.row_reader()
            for begin, end in weight.pieces():
                if weight.quantized and isinstance(part.form, Kept):
                    rows = weight.quantized.read(begin, end)
                    matrix.pack_codes(first + begin, self.threads, *rows)
                else:
                    matrix.pack(first + begin, self.threads, read_rows(begin, end))
            if layer.bias:
                matrix.set_bias(first, widen(layer.bias.read()))
            first += weight.shape[0]


def _native_coding(coding: Coding) -> _native.Coding:
    kinds = _native.Dtype[coding.scale_type], _native.Offsets[coding.offsets]
    return _native.Coding(*kinds, coding.zero, coding.levels or (0,) * 16)


def _adjustments(
    part: FusedMatrix, is_head: bool, inputs: Floats | None
) -> tuple[Floats | None, Floats | None]:
    """The center and the spread that `Matrix` in kernels.h describes.

    Any values give the same product but for rounding, so a sample of the weights will do.
    """
    if isinstance(part.form, Kept) or part.form is Format.fp32 or (not is_head and inputs is None):
        return None, None
    sample = np.concatenate([_sample(layer.weight) for layer in part.layers[:_SAMPLED_LAYERS]])
    sample = np.nan_to_num(sample, copy=False, posinf=0, neginf=0)
    # The rows of an output layer have much in common, which adds the same to every logit but uses
    # up the precision.
    center = sample.mean(axis=0) if is_head else None
    squares = sample.var(axis=0) if is_head else mean_squares(sample)
    if inputs is None:
        spread = np.sqrt(squares)
        return center, np.maximum(spread, 0.1 * spread.mean() or 1)
    # The Hadamard transform shares a group's error evenly among its columns. The error of the
    # product is least when each column's weights are as large as its inputs.
    return center, (_raised(squares) / _raised(inputs)) ** np.float32(0.25)


def mean_squares(rows: Floats) -> Floats:
    """Of each column. One that holds what isn't a number counts as small."""
    sums: Floats = np.einsum("ij,ij->j", rows, rows)
    return np.nan_to_num(sums / np.float32(len(rows)), posinf=0)


def _raised(squares: Floats) -> Floats:
    """A column that was small in a sample may not always be."""
    return squares + np.float32(0.1 * np.median(squares) or squares.mean() or 1)


def _sample(weight: Stored, runs: int = 32, run: int = 16) -> Floats:
    rows, read_rows = weight.shape[0], weight.row_reader()
    starts = range(0, rows, max(run, rows // runs))
    return widen(np.concatenate([read_rows(start, min(start + run, rows)) for start in starts]))
