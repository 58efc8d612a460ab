"""Tensors as they cross a wire: their types, their shapes and their bytes."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote

try:
    from ml_dtypes import bfloat16
except ImportError:  # in a Python model's own environment, where BF16 is then two opaque bytes
    bfloat16 = "V2"

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]
Buffer: TypeAlias = bytes | bytearray | memoryview

# By their names in the KServe protocol. The elements of BYTES are Python's bytes or strings.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(bfloat16),
    "BYTES": np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
MISSING = b"\xff"  # a missing string in a table. No text has this byte in UTF-8
_LENGTH = struct.Struct("<I")  # precedes each element of BYTES


class TensorSpec(NamedTuple):
    """An input or output of a model. A size of -1 is free."""

    name: str
    datatype: str
    shape: Shape
    optional: bool = False

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (-1, size) for wanted, size in zip(self.shape, shape, strict=True)
        )

    @lru_cache(1024)  # noqa: B019
    def check(self, datatype: str, shape: Shape) -> int:
        """Returns the number of elements of an input that is said to be of this type and shape."""
        if datatype != self.datatype:
            raise tensor_error(self.name, f"is {quote(datatype)}, and must be {self.datatype}")
        if not self.fits(shape):
            lacks_batch = self.shape[:1] == (-1,) and self.fits((1, *shape))
            raise tensor_error(
                self.name,
                f"has the shape {quote(list(shape))}, and must have {list(self.shape)}"
                + f". For a batch of one, send {[1, *shape]}" * lacks_batch,
            )
        # An empty tensor, too, is held to the limit in its other dimensions.
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > limits.TENSOR_ELEMENTS:
            raise tensor_error(
                self.name,
                f"has the shape {quote(list(shape))}. No size can be negative, and a tensor holds "
                f"at most {limits.TENSOR_ELEMENTS} elements",
            )
        count = math.prod(shape)
        if datatype == "BYTES" and count > limits.TENSOR_STRINGS:
            raise tensor_error(
                self.name, f"has {count} strings, and the limit is {limits.TENSOR_STRINGS}"
            )
        return count


class ColumnSpec(TensorSpec):
    """An input that holds a table's cells, which are converted from whatever type they come in.

    A cell may be missing, and a lone column may leave out its last size of 1.
    """

    __slots__ = ()

    @lru_cache(1024)  # noqa: B019
    def check(self, datatype: str, shape: Shape) -> int:
        is_flat = self.shape[1:] == (1,) and len(shape) == 1
        spec = TensorSpec(self.name, datatype if datatype in DTYPES else self.datatype, self.shape)
        return spec.check(datatype, (*shape, 1) if is_flat else shape)


def tensor_error(name: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"The input {quote(name)} {fault}.", param=name)


def datatype_of(array: Array) -> str:
    """The KServe name of its type, or numpy's name for a type that KServe lacks."""
    dtype = array.dtype
    return _DATATYPES.get(dtype) or ("BYTES" if dtype.kind in "SUT" else str(dtype))


def filled(shape: Sequence[int], datatype: str) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"" if datatype == "BYTES" else 0, DTYPES[datatype])


def strings(values: Sequence[bytes | str], shape: Sequence[int]) -> Array:
    return np.array(values, dtype=object).reshape(shape)


def as_bytes(element: object) -> bytes:
    return element if isinstance(element, bytes) else str(element).encode()


def to_bytes(array: Array) -> bytes:
    if array.dtype.kind not in "OSUT":
        return array.tobytes()
    elements = map(as_bytes, array.ravel().tolist())
    return b"".join([_LENGTH.pack(len(element)) + element for element in elements])


def from_bytes(name: str, datatype: str, shape: Sequence[int], content: Buffer) -> Array:
    """Numbers are a view of `content`, where they lie aligned."""
    count = math.prod(shape)
    if datatype == "BYTES":
        elements = split_strings(name, content, count)
        if len(elements) != count:
            raise tensor_error(name, f"has {len(elements)} strings, and its shape needs {count}")
        return strings(elements, shape)
    dtype = DTYPES[datatype]
    if len(content) != count * dtype.itemsize:
        raise tensor_error(
            name,
            f"has {len(content)} bytes, and {list(shape)} of {datatype} needs "
            f"{count * dtype.itemsize}",
        )
    if datatype == "BOOL":  # numpy's results are undefined for any byte but 0 and 1
        return np.ndarray(shape, np.uint8, content).astype(bool)
    array: Array = np.ndarray(shape, dtype, content)
    return array if array.flags.aligned else array.copy()


def split_strings(name: str, content: Buffer, most: float = math.inf) -> list[bytes]:
    content, elements, end = bytes(content), list[bytes](), 0
    while end < len(content):
        if len(elements) == most:
            raise tensor_error(name, f"has bytes left over after its {most} strings")
        start = end + _LENGTH.size
        end = start + int.from_bytes(content[end:start], "little")
        if end > len(content):
            raise tensor_error(
                name, f"ends inside string {len(elements)}. Each starts with its length, in 4 bytes"
            )
        elements.append(content[start:end])
    return elements


def size_in_bytes(tensors: Tensors) -> int:
    total = 0
    for array in tensors.values():
        total += array.nbytes
        if array.dtype.hasobject:
            total += sum(len(as_bytes(element)) for element in array.flat)
    return total
