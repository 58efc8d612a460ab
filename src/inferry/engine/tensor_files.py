"""Readers of safetensors and PyTorch files."""

import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, missing_extra, quote
from inferry.core.files import private_copy
from inferry.engine.config import read_json
from inferry.engine.stored import FLOAT_TYPES, Stored, TensorFile

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Besides floats, what the parts of quantized weights are kept in. FP8 is read as its bits.
_DTYPES = FLOAT_TYPES | {"I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1", "F8_E4M3": "u1"}
_TORCH_DTYPES = {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}
_TORCH_DTYPES |= {"torch.int64": "I64", "torch.int32": "I32", "torch.int8": "I8"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def weight_files(folder: Path) -> list[Path]:
    file = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise LoadError(f"{folder} has no weights: none of {', '.join(WEIGHT_FILES)}.")
    if file.suffix != ".json":
        return [file]
    shards = read_json(file).get("weight_map")
    if not isinstance(shards, dict):
        raise LoadError(f"{file} has no weight_map.")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise LoadError(f"{file} names the shard {quote(shard)}, which isn't beside it.")
    return [folder / shard for shard in sorted(set(shards.values()))]


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise LoadError(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull`.")


def read_tensors(file: Path) -> dict[str, Stored]:
    try:
        refuse_lfs_pointer(file)
        return _read_safetensors(file) if file.suffix == ".safetensors" else _read_torch(file)
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _read_safetensors(file: Path) -> dict[str, Stored]:
    # The safetensors library can't give NumPy bfloat16, and it keeps the whole file mapped, which
    # doubles the peak memory of a load. Here a tensor is in memory for as long as its array lives.
    source = TensorFile(file)
    size = source.size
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
        if min(entry.data_offsets[0], *entry.shape, 0) < 0 or (
            dtype is not None and end - begin != math.prod(entry.shape) * np.dtype(dtype).itemsize
        ):
            raise LoadError(f"{file} has a damaged header: the size of {name} isn't its shape's.")
        tensors[name] = _stored(source, begin, entry)
    return tensors


def _stored(file: TensorFile, offset: int, entry: _Entry) -> Stored:
    shape = entry.shape or (1,)  # a scalar is read as one row
    rows = partial(file.read_rows, offset, shape[1:], _DTYPES.get(entry.dtype, "u1"))
    return Stored.by_rows(shape, entry.dtype, rows)


def _read_torch(file: Path) -> dict[str, Stored]:
    try:
        import torch
    except ImportError as error:
        raise missing_extra(f"{file} is in PyTorch's format, and reading it", "torch") from error

    def as_array(tensor: torch.Tensor) -> NDArray[Any]:
        tensor = tensor.detach()
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    try:
        with private_copy(file) as copy:
            state = torch.load(copy, "cpu", weights_only=True, mmap=zipfile.is_zipfile(copy))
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
