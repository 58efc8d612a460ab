"""Weights that someone else has quantized, in the one form that every such file is mapped onto.

    weight = row_scale * (scale * (level(code) - zero) - minimum)

A weight has its own code, and shares the scale, the zero and the minimum with the rest of its group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUPER_GROUP = 256  # weights that share a second, outer scale, in llama.cpp's K types


@dataclass(frozen=True)
class Coding:
    """What a matrix's codes mean.

    The kernels take groups of 32 with 4, 5 or 8 bits, and groups of 16 with 4 or 6.
    """

    bits: int
    group: int
    zero: int = 0  # of every group, unless the rows have `zeros`
    levels: tuple[int, ...] = ()  # an int8 for each of 16 codes. If empty, a code is its own level


class Groups(NamedTuple):
    """Some rows of a matrix. Their length is a multiple of 32."""

    codes: NDArray[np.uint8]  # [rows, columns]
    scales: NDArray[Any]  # [rows, groups]: float16, or int8 with `super_scales`
    zeros: NDArray[np.uint8] | None = None  # [rows, groups]
    minimums: NDArray[Any] | None = None  # [rows, groups]: float16, or int8 with `super_minimums`
    super_scales: NDArray[np.float16] | None = None  # [rows, columns / SUPER_GROUP]
    super_minimums: NDArray[np.float16] | None = None
    row_scales: NDArray[np.float32] | None = None  # [rows]: for scales beyond float16's range


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix that stays in its file until some of its rows are read."""

    coding: Coding
    read: Callable[[int, int], Groups]  # from one row, up to another
    # GPTQ's act-order groups inputs that aren't neighbours. Column i of the codes is then for the
    # input order[i].
    order: NDArray[np.int32] | None = None

    def dequantize(self, begin: int, end: int) -> NDArray[np.float32]:
        rows, coding = self.read(begin, end), self.coding
        codes = rows.codes.reshape(end - begin, -1, coding.group)
        levels = np.float32(coding.levels)[codes] if coding.levels else codes.astype(np.float32)
        levels -= coding.zero if rows.zeros is None else rows.zeros[..., None]
        levels *= _by_group(rows.scales, rows.super_scales)
        if rows.minimums is not None:
            levels -= _by_group(rows.minimums, rows.super_minimums)
        weights: NDArray[np.float32] = levels.reshape(end - begin, -1)
        if rows.row_scales is not None:
            weights *= rows.row_scales[:, None]
        return weights if self.order is None else weights[:, np.argsort(self.order)]


def _by_group(inner: NDArray[Any], outer: NDArray[np.float16] | None) -> NDArray[np.float32]:
    factors = inner.astype(np.float32)
    if outer is not None:
        factors *= outer.repeat(inner.shape[1] // outer.shape[1], axis=1)
    return factors[..., None]
