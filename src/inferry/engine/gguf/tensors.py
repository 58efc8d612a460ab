"""A file's tensors as `Stored`, and the ways to rearrange one that leave it quantized."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferry.engine.gguf.container import GgufTensor
from inferry.engine.quantized import Quantized
from inferry.engine.stored import Stored

Order = NDArray[np.intp]


def stored(tensor: GgufTensor) -> Stored:
    kind, shape = tensor.type, tensor.shape
    row = (*shape[1:-1], shape[-1] // kind.weights) if shape[1:] else ()
    read: Callable[[int, int], NDArray[Any]] = partial(
        tensor.file.read_rows, tensor.offset, row, kind.layout
    )
    if not kind.coding:
        return Stored.by_rows(shape, kind.name, read)
    quantized = Quantized(kind.coding, lambda begin, end: kind.coded(read(begin, end)))
    return Stored.by_rows(shape, kind.name, quantized.dequantize, quantized)


def unstacked(stack: GgufTensor) -> list[GgufTensor]:
    """Along the first axis."""
    count, shape = stack.shape[0], stack.shape[1:]
    offsets = range(stack.offset, stack.end, (stack.end - stack.offset) // count)
    return [replace(stack, shape=shape, offset=offset) for offset in offsets]


def swapped(outer: int, inner: int, run: int = 1, *, repeats: int = 1) -> Order:
    """Takes rows that lie as [repeats, outer, inner, run] to [repeats, inner, outer, run]."""
    rows = np.arange(repeats * outer * inner * run)
    return rows.reshape(repeats, outer, inner, run).swapaxes(1, 2).ravel()


def take_columns(matrix: Stored, columns: Order) -> Stored:
    """All of them, in another order."""
    read_rows, quantized = matrix.row_reader(), matrix.quantized
    if quantized:
        quantized = replace(quantized, order=tuple(np.argsort(columns).tolist()))
    return Stored.by_rows(
        matrix.shape, matrix.dtype, lambda *rows: read_rows(*rows).take(columns, axis=1), quantized
    )


def with_axis(tensor: Stored, axis: int) -> Stored:
    """With one more axis, of length 1."""
    shape = *tensor.shape[:axis], 1, *tensor.shape[axis:]
    return tensor.derived(lambda x: x.reshape(shape), *shape)


def as_matrix(tensor: Stored) -> Stored:
    """llama.cpp writes a matrix that has one row as a vector."""
    return with_axis(tensor, 0) if len(tensor.shape) == 1 else tensor


def less_one(gain: Stored) -> Stored:
    """Where a norm multiplies by one plus its weight, a file holds the sum."""
    return gain.derived(lambda x: x - 1)
