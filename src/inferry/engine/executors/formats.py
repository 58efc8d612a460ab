"""Chooses a format for each of a graph's matrices."""

import math
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from inferry.engine import operations as ops
from inferry.engine._native import Format
from inferry.engine.graph import Graph
from inferry.engine.quantized import Coding
from inferry.engine.stored import SCALED_FP8, Stored
from inferry.engine.weights import Affine

Layer = ops.Linear | ops.Experts

_OWN_BITS = {Format.fp32: 32, Format.bf16: 16, Format.int8: 8, Format.int6: 6, Format.int4: 4}
_LARGE_TABLE = 2**28  # values
_SMALL_MODEL = 200 * 10**6  # weights


class Kept(NamedTuple):
    """The form of weights that stay as someone else quantized them."""

    coding: Coding
    order: tuple[int, ...]


class FusedMatrix(NamedTuple):
    """Layers that are packed as one matrix. In a gated one, each expert's gate comes first."""

    form: Format | Kept
    layers: tuple[Affine, ...]
    is_gated: bool = False
    experts: int = 1

    @property
    def width(self) -> int:
        return sum(_widths(self.layers)) // self.experts // (1 + self.is_gated)

    @property
    def num_bytes(self) -> float:
        form = self.form
        bits = form.coding.bits_per_weight if isinstance(form, Kept) else _OWN_BITS[form]
        adapted = (
            x for layer in self.layers for each in layer.updates for x in (each.down, each.up)
        )
        return _count(layer.weight for layer in self.layers) * bits / 8 + _count(adapted) * (
            4 if bits == 32 else 2
        )


class Formats:
    """How a model is to be packed, with its encoder."""

    def __init__(self, model: Graph, precision: str) -> None:
        self._precision = precision
        self._operations = [*(model.encoder.operations if model.encoder else ()), *model.operations]
        self._delicate = _delicate_weights(model) | _delicate_weights(model.encoder)
        if sum(op.num_weights for op in self._operations if isinstance(op, Layer)) < _SMALL_MODEL:
            self._delicate |= _feed_forward_weights(model) | _feed_forward_weights(model.encoder)
        self._hearing = _hearing_weights(model.encoder)
        # From left to right. Experts have two: their first layers, and their second.
        self.parts = {op: self._plan(op) for op in self._operations if isinstance(op, Layer)}
        tables = dict.fromkeys(op.table for op in self._operations if isinstance(op, ops.Embed))
        self._untied = [table for table in tables if not self.tied_head(table)]
        self.tables = [part for table in self._untied if (part := self.table(table))]

    @property
    def needs_calibration(self) -> bool:
        forms = (part.form for own in self.parts.values() for part in own)
        return any(form in (Format.int4, Format.int6) for form in forms)

    def tied_head(self, table: Stored) -> ops.Linear | None:
        heads = (op for op in self.parts if isinstance(op, ops.Linear) and op.is_head)
        return next((op for op in heads if op.parts[0].weight is table), None)

    def table(self, table: Stored) -> FusedMatrix | None:
        """How to pack an embedding that isn't tied, unless a plain table of floats is best."""
        if table.quantized:
            return FusedMatrix(
                Kept(table.quantized.coding, table.quantized.order), (Affine(table),)
            )
        if math.prod(table.shape) < _LARGE_TABLE:
            return None
        return FusedMatrix(Format[self._precision.replace("int4", "int8")], (Affine(table),))

    def count_bytes(self) -> int:
        """About how much memory the weights will take."""
        parts = {part for own in self.parts.values() for part in own}
        plain = Format.fp32 if self._precision == "fp32" else Format.bf16
        parts |= {
            self.table(table) or FusedMatrix(plain, (Affine(table),)) for table in self._untied
        }
        return int(sum(part.num_bytes for part in parts))

    def _plan(self, op: Layer) -> list[FusedMatrix]:
        if isinstance(op, ops.Experts):
            first = tuple(layer for each in op.experts for layer in (each.gate, each.up))
            second, count = tuple(each.down for each in op.experts), len(op.experts)
            return [
                FusedMatrix(self._common_form(first), first, is_gated=True, experts=count),
                FusedMatrix(self._common_form(second), second, experts=count),
            ]
        if op.gate:
            layers = op.gate, *op.parts
            return [FusedMatrix(self._common_form(layers), layers, is_gated=True)]
        forms = {layer: self._form(layer.weight, op.is_sensitive) for layer in op.parts}
        if op.by_head:
            return [FusedMatrix(forms[layer], (layer,)) for layer in op.parts]
        return [FusedMatrix(form, tuple(run)) for form, run in groupby(op.parts, forms.__getitem__)]

    def _common_form(self, layers: Iterable[Affine]) -> Format | Kept:
        """Layers that share their panels or their inputs need one format that holds them all."""
        form, *others = {self._form(layer.weight) for layer in layers}
        return Format.int8 if others else form

    def _form(self, weight: Stored, is_sensitive: bool = False) -> Format | Kept:
        if self._precision == "fp32":
            return Format.fp32
        if weight.quantized:
            return Kept(weight.quantized.coding, weight.quantized.order)
        if is_sensitive:
            return Format.bf16
        if weight.dtype == SCALED_FP8 or (self._precision == "int4" and weight in self._hearing):
            return Format.int8
        is_raised = self._precision == "int4" and weight in self._delicate
        return Format.int6 if is_raised else Format[self._precision]


def _delicate_weights(model: Graph | None) -> set[Stored]:
    """Those that gain most from two more bits: the last layer's, and attention's values'."""
    if not model:
        return set()
    takes_values = (ops.Attention, ops.WriteKV)
    values = {op.values for op in model.operations if isinstance(op, takes_values)}
    return {
        layer.weight
        for op in model.operations
        if isinstance(op, ops.Linear)
        for layer, out in zip(op.parts, op.out.split(*_widths(op.parts)), strict=True)
        if out in values or op is model.operations[-1]
    }


def _feed_forward_weights(model: Graph | None) -> set[Stored]:
    """In four bits they would treble a small model's error, and save it little memory."""
    linears = [op for op in model.operations if isinstance(op, ops.Linear)] if model else []
    inner = {op.out for op in linears if op.activation != "none"}
    return {
        layer.weight
        for op in linears
        if op.out in inner or op.x in inner
        for layer in (op.gate, *op.parts)
        if layer
    }


def _hearing_weights(encoder: Graph | None) -> set[Stored]:
    """Those of an encoder of sound. It is never bound by memory, and four bits would cost words."""
    operations = encoder.operations if encoder else ()
    if not any(isinstance(op, ops.Input) for op in operations):
        return set()
    return {layer.weight for op in operations if isinstance(op, ops.Linear) for layer in op.parts}


def _widths(layers: Iterable[Affine]) -> list[int]:
    return [layer.weight.shape[0] for layer in layers]


def _count(tensors: Iterable[Stored]) -> int:
    return sum(math.prod(each.shape) for each in tensors)
