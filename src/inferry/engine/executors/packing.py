"""Packs a model's matrices for the C++ kernels."""

from collections.abc import Mapping

import numpy as np

from inferry.engine import _native
from inferry.engine import operations as ops
from inferry.engine._native import Format, PackedMatrix
from inferry.engine.executors.base import Floats
from inferry.engine.executors.formats import Formats, Kept, Layer, Part
from inferry.engine.floats import widen
from inferry.engine.quantized import Coding
from inferry.engine.stored import Stored

_SAMPLED_LAYERS = 8  # of a matrix that has many experts
# By the bits of a code, and the size of a block.
_BLOCK_FORMATS = {
    (4, 32): Format.codes4,
    (4, 16): Format.codes4_by16,
    (5, 32): Format.codes5,
    (6, 16): Format.codes6_by16,
    (8, 32): Format.codes8,
}


class Packer:
    """Packs the matrices of one model, each once."""

    def __init__(
        self, isa: str, threads: int, formats: Formats, inputs: Mapping[Layer, Floats]
    ) -> None:
        """`inputs` has the mean square of each input of the layers that are to be balanced."""
        self.isa, self.threads = isa, threads
        self.memory = _native.Arena()
        self._formats, self._inputs = formats, inputs
        self._packed: dict[Part, PackedMatrix] = {}

    def matrices(self, op: Layer) -> list[tuple[int, PackedMatrix]]:
        """One for each of the layer's parts, with its width."""
        parts, is_linear = self._formats.parts[op], isinstance(op, ops.Linear)
        is_head = isinstance(op, ops.Linear) and op.is_head
        for part in parts:
            if part not in self._packed:
                takes_x = is_linear or part is parts[0]
                inputs = self._inputs.get(op) if takes_x and part.form is not Format.bf16 else None
                self._packed[part] = self._pack(part, is_head, inputs)
        return [(part.width, self._packed[part]) for part in parts]

    def embedding(self, table: Stored) -> PackedMatrix | None:
        """The matrix to look tokens up in, unless a plain table of floats is best."""
        if head := self._formats.tied_head(table):
            return self.matrices(head)[0][1]
        part = self._formats.table(table)
        return self._pack(part, is_head=False, inputs=None) if part else None

    def _pack(self, part: Part, is_head: bool, inputs: Floats | None) -> PackedMatrix:
        shape = part.width, part.layers[0].weight.shape[1], part.is_gated, part.experts
        if isinstance(part.form, Kept):
            coding, order = part.form
            format_ = Format.table4 if coding.levels else _BLOCK_FORMATS[coding.bits, coding.block]
            matrix = PackedMatrix(
                self.isa, self.memory, format_, *shape, order=order, coding=_native_coding(coding)
            )
        else:
            adjustments = _adjustments(part, is_head, inputs)
            matrix = PackedMatrix(self.isa, self.memory, part.form, *shape, *adjustments)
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
        return matrix


def _native_coding(coding: Coding) -> _native.Coding:
    kinds = _native.Dtype[coding.scale_type], _native.Offsets[coding.offsets]
    return _native.Coding(*kinds, coding.zero, coding.levels or (0,) * 16)


def _adjustments(
    part: Part, is_head: bool, inputs: Floats | None
) -> tuple[Floats | None, Floats | None]:
    """The center and the spread that `Matrix` in kernels.h describes.

    Any values give the same product but for rounding, so a sample of the weights will do.
    """
    if part.form is Format.fp32 or (not is_head and inputs is None):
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
