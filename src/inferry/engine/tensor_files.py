"""Readers of safetensors and PyTorch files."""

import math
import mmap
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError

# NumPy has no bfloat16, so such values are held as uint16 throughout the engine.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_TORCH_DTYPES = {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Stored:
    """A tensor that stays in its file until it is read."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], NDArray[Any]]

    @property
    def is_float(self) -> bool:
        return self.dtype in _DTYPES

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], self.dtype, lambda: self.read().T)

    def derived(
        self, convert: Callable[[NDArray[np.float32]], NDArray[Any]], *shape: int
    ) -> "Stored":
        """A tensor that is computed from this one when it is read. The shape may be another."""
        return Stored(shape or self.shape, "F32", lambda: convert(widen(self.read())))


def widen(array: NDArray[Any]) -> NDArray[np.float32]:
    """A copy in float32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32, order="C") << 16).view(np.float32)
    return array.astype(np.float32, order="C")


def read_tensors(file: Path) -> dict[str, Stored]:
    try:
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise LoadError(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        return _read_safetensors(file) if file.suffix == ".safetensors" else _read_torch(file)
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _read_safetensors(file: Path) -> dict[str, Stored]:
    # The safetensors library can't give NumPy bfloat16, and it keeps the whole file mapped, which
    # doubles the peak memory of a load. Here a tensor is mapped for as long as its array lives.
    size = file.stat().st_size
    with file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > min(size - 8, _MAX_HEADER_BYTES):
            raise LoadError(f"{file} is cut off, or is not a safetensors file.")
        try:
            header = msgspec.json.decode(stream.read(header_bytes), type=dict[str, Any])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{file} has a damaged header: {error}.") from error

    tensors = {}
    for name, entry in entries.items():
        begin, end = (8 + header_bytes + offset for offset in entry.data_offsets)
        if end > size:
            raise LoadError(f"{file} is cut off: it has {size} bytes, and {name} ends at {end}.")
        dtype = _DTYPES.get(entry.dtype)
        if entry.data_offsets[0] < 0 or (
            dtype is not None and end - begin != math.prod(entry.shape) * np.dtype(dtype).itemsize
        ):
            raise LoadError(f"{file} has a damaged header: the size of {name} isn't its shape's.")
        tensors[name] = Stored(entry.shape, entry.dtype, partial(_map, file, begin, end, entry))
    return tensors


def _map(file: Path, begin: int, end: int, entry: _Entry) -> NDArray[Any]:
    start = begin - begin % mmap.ALLOCATIONGRANULARITY
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    with file.open("rb") as stream:
        mapping = mmap.mmap(stream.fileno(), end - start, flags, mmap.PROT_READ, offset=start)
    return np.frombuffer(mapping, _DTYPES[entry.dtype], offset=begin - start).reshape(entry.shape)


def _read_torch(file: Path) -> dict[str, Stored]:
    try:
        import torch
    except ImportError as error:
        raise LoadError(
            f"{file} is in PyTorch's format. To read it, install Inferry's `torch` extra: "
            "pip install 'inferry[torch]'"
        ) from error

    def as_array(tensor: torch.Tensor) -> NDArray[Any]:
        tensor = tensor.detach()
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    try:
        state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # unpickling raises all sorts
        raise LoadError(
            f"{file} is damaged, or holds more than weights. Inferry runs no code from a "
            f"checkpoint. ({type(error).__name__})"
        ) from error
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise LoadError(f"{file} should hold a state dict: tensors by name.")
    return {
        name: Stored(
            tuple(tensor.shape),
            _TORCH_DTYPES.get(str(tensor.dtype), str(tensor.dtype)),
            partial(as_array, tensor),
        )
        for name, tensor in state.items()
    }
