"""A tensor that stays in its file until it is read."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from inferry.core.errors import LoadError
from inferry.core.files import Stamp
from inferry.engine.floats import widen
from inferry.engine.quantized import CodedRows, Quantized

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
SCALED_FP8 = "FP8"  # the type of a tensor that is read as floats, but was kept in 8 bits
_PIECE_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Stored:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], NDArray[Any]]
    # From one row, up to another, if that costs less than reading them all.
    read_rows: Callable[[int, int], NDArray[Any]] | None = None
    quantized: Quantized | None = None  # the same matrix, of which the above make floats
    transpose: "Stored | None" = None  # the tensor that this one is the transpose of

    @classmethod
    def by_rows(
        cls,
        shape: tuple[int, ...],
        dtype: str,
        read_rows: Callable[[int, int], NDArray[Any]],
        quantized: Quantized | None = None,
    ) -> "Stored":
        return cls(shape, dtype, partial(read_rows, 0, shape[0]), read_rows, quantized)

    @classmethod
    def of(cls, array: NDArray[np.float32]) -> "Stored":
        return cls(array.shape, "F32", lambda: array)

    @property
    def is_float(self) -> bool:
        """Whether `read` gives floats."""
        own = self.transpose or self
        return own.dtype in (*FLOAT_TYPES, SCALED_FP8) or own.quantized is not None

    def transposed(self) -> "Stored":
        return self.transpose or Stored(
            self.shape[::-1], self.dtype, lambda: self.read().T, transpose=self
        )

    def rows(self, first: int, count: int) -> "Stored":
        """Some of a matrix's rows, as a matrix of their own."""
        return self.take(range(first, first + count))

    def take(self, rows: Sequence[int] | NDArray[np.intp]) -> "Stored":
        """The same for any rows, which are cheap to read where they lie close together."""
        shape = len(rows), *self.shape[1:]
        if not (read_rows := self.read_rows):
            return Stored(shape, self.dtype, lambda: self.read()[rows])

        def locate(begin: int, end: int) -> tuple[int, int, slice | NDArray[np.intp]]:
            own = rows[begin:end]
            if isinstance(own, range):
                return own[0], own[-1] + 1, slice(None, None, own.step)
            return min(own), max(own) + 1, np.subtract(own, min(own))

        def read_floats(begin: int, end: int) -> NDArray[Any]:
            first, last, wanted = locate(begin, end)
            return read_rows(first, last)[wanted]

        if not (whole := self.quantized):
            return Stored.by_rows(shape, self.dtype, read_floats)

        def read_codes(begin: int, end: int) -> CodedRows:
            first, last, wanted = locate(begin, end)
            return whole.read(first, last).take(wanted)

        return Stored.by_rows(shape, self.dtype, read_floats, replace(whole, read=read_codes))

    def unstacked(self) -> list["Stored"]:
        """Along the first axis."""

        def read(index: int) -> NDArray[Any]:
            layer: NDArray[Any] = self.row_reader()(index, index + 1)[0]
            return layer

        return [Stored(self.shape[1:], self.dtype, partial(read, i)) for i in range(self.shape[0])]

    def derived(
        self, convert: Callable[[NDArray[np.float32]], NDArray[Any]], *shape: int
    ) -> "Stored":
        """A tensor that is computed from this one when it is read. The shape may be another."""
        return Stored(shape or self.shape, "F32", lambda: convert(widen(self.read())))

    def row_reader(self) -> Callable[[int, int], NDArray[Any]]:
        if self.read_rows:
            return self.read_rows
        whole = self.read()
        return lambda begin, end: whole[begin:end]

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Cuts a matrix's rows into ranges that take little memory."""
        rows, columns = self.shape
        step = 64 * math.ceil(_PIECE_VALUES / columns / 64)
        return ((begin, min(begin + step, rows)) for begin in range(0, rows, step))


class TensorFile:
    """A file as it was when its header was read.

    It is read and never mapped: a mapped file that someone cuts short ends the process.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, Stamp.of(path.stat())
        self.size = self._stamp.size

    def read_rows(
        self, offset: int, row_shape: tuple[int, ...], dtype: DTypeLike, begin: int, end: int
    ) -> NDArray[Any]:
        """Some rows of the array that begins at `offset`."""
        rows = np.empty((end - begin, *row_shape), dtype)
        with suppress(FileNotFoundError), self.path.open("rb") as stream:
            stream.seek(offset + begin * math.prod(row_shape) * rows.itemsize)
            stream.readinto(rows.reshape(-1).view(np.uint8).data)
            if Stamp.of(os.fstat(stream.fileno())) == self._stamp:
                return rows
        raise LoadError(f"{self.path} was changed while it was being loaded.")
