"""Weights that someone else has quantized, in the one form that every such file is mapped onto.

    weight = scale * (level - zero) - minimum

A weight has its own code, which gives its level. A block of neighbours shares the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.engine.floats import widen

GROUP = 256  # how many weights share an outer scale

ScaleType = Literal["float32", "float16", "bfloat16", "int8"]
_SCALE_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8}


@dataclass(frozen=True)
class Coding:
    """What a matrix's codes mean.

    The kernels take blocks of 32 with 4, 5 or 8 bits, and blocks of 16 with 4 or 6.
    """

    bits: int
    block: int
    scale_type: ScaleType  # of minimums too. Each int8 is multiplied by an outer float16
    offsets: Literal["none", "minimums", "zeros"] = "none"  # what a block has beside its scale
    zero: int = 0  # is added to a block's own
    levels: tuple[int, ...] = ()  # an int8 for each of 16 codes. If empty, a code is its own level

    @property
    def bits_per_weight(self) -> float:
        scale = _SCALE_BITS[self.scale_type]
        offset = {"none": 0, "minimums": scale, "zeros": 8}[self.offsets]
        return self.bits + (scale + offset) / self.block


class CodedRows(NamedTuple):
    codes: NDArray[np.uint8]  # [rows, columns]
    scales: NDArray[Any]  # [rows, blocks]
    offsets: NDArray[Any] | None = None  # [rows, blocks]: minimums, or zeros as uint8
    outer_scales: NDArray[np.float16] | None = None  # [rows, groups]
    outer_minimums: NDArray[np.float16] | None = None

    def take(self, rows: slice | NDArray[np.intp]) -> "CodedRows":
        parts: list[Any] = [x if x is None else np.ascontiguousarray(x[rows]) for x in self]
        return CodedRows(*parts)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix that stays in its file until some of its rows are read."""

    coding: Coding
    read: Callable[[int, int], CodedRows]  # from one row, up to another
    # GPTQ's act-order makes blocks of inputs that aren't neighbours. Column i of the codes is then
    # for the input order[i].
    order: tuple[int, ...] = ()

    def dequantize(self, begin: int, end: int) -> NDArray[np.float32]:
        rows, coding = self.read(begin, end), self.coding
        codes = rows.codes.reshape(end - begin, -1, coding.block)
        table = np.array(coding.levels, np.float32)
        weights = (table[codes] if coding.levels else codes.astype(np.float32)) - coding.zero
        if rows.offsets is not None and coding.offsets == "zeros":
            weights -= rows.offsets[..., None]
        weights *= _by_block(rows.scales, rows.outer_scales)
        if rows.offsets is not None and coding.offsets == "minimums":
            weights -= _by_block(rows.offsets, rows.outer_minimums)
        flat: NDArray[np.float32] = weights.reshape(end - begin, -1)
        return flat[:, np.argsort(self.order)] if self.order else flat


def _by_block(inner: NDArray[Any], outer: NDArray[np.float16] | None) -> NDArray[np.float32]:
    factors = widen(inner)
    if outer is not None:
        factors *= outer.repeat(inner.shape[1] // outer.shape[1], axis=1)
    return factors[..., None]


def split_bytes(packed: NDArray[np.uint8], bits: int, run: int = 1) -> NDArray[np.uint8]:
    """The fields of the last axis: the lowest of a `run` of bytes, then their next, and so on."""
    runs = packed.reshape(*packed.shape[:-1], -1, run)
    fields = np.empty((*runs.shape[:-1], 8 // bits, run), np.uint8)
    for i in range(8 // bits):
        fields[..., i, :] = (packed >> i * bits & 2**bits - 1).reshape(runs.shape)
    return fields.reshape(*packed.shape[:-1], -1)


# A code is a float of four bits, E2M1. Its level is twice that, and so its scale is halved.
MXFP4 = Coding(4, 32, "bfloat16", levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


def mxfp4_scales(exponents: NDArray[np.uint8]) -> NDArray[np.uint16]:
    halved = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return (halved.view(np.uint32) >> 16).astype(np.uint16)
