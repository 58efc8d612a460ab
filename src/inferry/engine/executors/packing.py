"""Chooses a format for each matrix, and packs it for the C++ kernels."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from inferry.engine import _native, graph
from inferry.engine._native import Format, PackedMatrix
from inferry.engine.executors.base import Floats
from inferry.engine.floats import widen
from inferry.engine.quantized import Coding
from inferry.engine.stored import SCALED_FP8, Stored
from inferry.engine.weights import Affine

_OWN_BITS = {Format.fp32: 32, Format.bf16: 16, Format.int8: 8, Format.int6: 6, Format.int4: 4}
# By the bits of a code, and the size of a block.
_BLOCK_FORMATS = {
    (4, 32): Format.codes4,
    (4, 16): Format.codes4_by16,
    (5, 32): Format.codes5,
    (6, 16): Format.codes6_by16,
    (8, 32): Format.codes8,
}


class Kept(NamedTuple):
    """The form of weights that stay as someone else quantized them."""

    coding: Coding
    order: tuple[int, ...]


class Part(NamedTuple):
    """Neighbouring outputs of a linear layer that are packed as one matrix."""

    form: Format | Kept
    layers: tuple[Affine, ...]
    gate: Affine | None = None

    @property
    def width(self) -> int:
        return sum(_widths(self.layers))

    @property
    def rows(self) -> tuple[Affine, ...]:
        return (self.gate, *self.layers) if self.gate else self.layers


def _form_of(weight: Stored, precision: str, is_delicate: bool) -> Format | Kept:
    if precision == "fp32":
        return Format.fp32
    if weight.quantized:
        return Kept(weight.quantized.coding, weight.quantized.order)
    if weight.dtype == SCALED_FP8:
        return Format.int8
    return Format.int6 if precision == "int4" and is_delicate else Format[precision]


def plan_parts(model: graph.Graph, precision: str) -> dict[graph.Linear, list[Part]]:
    """How each linear layer is to be packed, the encoder's too."""
    plans = plan_parts(model.encoder, precision) if model.encoder else {}
    delicate = _delicate_weights(model)
    for op in model.operations:
        if not isinstance(op, graph.Linear):
            continue
        layers = (op.gate, *op.parts) if op.gate else op.parts
        forms = {x: _form_of(x.weight, precision, x.weight in delicate) for x in layers}
        if op.gate:
            # A gate shares its panels with the rest, so all need one format that holds them well.
            form, *others = set(forms.values())
            plans[op] = [Part(Format.int8 if others else form, op.parts, op.gate)]
        else:
            runs = groupby(op.parts, forms.__getitem__)
            plans[op] = [Part(form, tuple(run)) for form, run in runs]
    return plans


def _delicate_weights(model: graph.Graph) -> set[Stored]:
    """Those that gain most from two more bits: the last layer's, and attention's values'."""
    takes_values = (graph.Attention, graph.Remember)
    values = {op.values for op in model.operations if isinstance(op, takes_values)}
    return {
        layer.weight
        for op in model.operations
        if isinstance(op, graph.Linear)
        for layer, out in zip(op.parts, op.out.split(*_widths(op.parts)), strict=True)
        if out in values or op is model.operations[-1]
    }


def _widths(layers: Iterable[Affine]) -> list[int]:
    return [layer.weight.shape[0] for layer in layers]


def packed_bytes(model: graph.Graph, precision: str) -> int:
    """About how much memory the linear layers will take."""
    bits = 0.0
    for op, parts in plan_parts(model, precision).items():
        for part in parts:
            form = part.form
            each = form.coding.bits_per_weight if isinstance(form, Kept) else _OWN_BITS[form]
            bits += each * op.num_weights * part.width / op.out.width
    return int(bits / 8)


class Packer:
    """Packs the matrices of one model, each once."""

    def __init__(
        self,
        isa: str,
        threads: int,
        plans: Mapping[graph.Linear, list[Part]],
        inputs: Mapping[graph.Linear, Floats],
    ) -> None:
        """`inputs` has the mean square of each input of the layers that are to be balanced."""
        self.isa, self.threads = isa, threads
        self.memory = _native.Arena()
        self._plans, self._inputs = plans, inputs
        self._packed: dict[graph.Linear, list[tuple[int, PackedMatrix]]] = {}

    def linear(self, op: graph.Linear) -> list[tuple[int, PackedMatrix]]:
        """The layer's matrices from left to right, each with its width."""
        if op not in self._packed:
            self._packed[op] = [(part.width, self._pack(part, op)) for part in self._plans[op]]
        return self._packed[op]

    def embedding(self, table: Stored) -> PackedMatrix | None:
        """The matrix to look tokens up in, unless a plain table of floats is best."""
        for op in self._plans:
            if op.is_head and op.parts[0].weight is table:
                return self.linear(op)[0][1]
        if table.quantized:
            kept = Kept(table.quantized.coding, table.quantized.order)
            return self._pack(Part(kept, (Affine(table),)), None)
        return None

    def _pack(self, part: Part, op: graph.Linear | None) -> PackedMatrix:
        shape = part.width, part.layers[0].weight.shape[1], part.gate is not None
        if isinstance(part.form, Kept):
            coding, order = part.form
            format_ = Format.table4 if coding.levels else _BLOCK_FORMATS[coding.bits, coding.block]
            matrix = PackedMatrix(
                self.isa, self.memory, format_, *shape, order=order, coding=_native_coding(coding)
            )
        else:
            assert op
            adjustments = _adjustments(part, op.is_head, self._inputs.get(op))
            matrix = PackedMatrix(self.isa, self.memory, part.form, *shape, *adjustments)
        first = 0
        for layer in part.rows:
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
    sample = np.concatenate([_sample(layer.weight) for layer in part.rows])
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
