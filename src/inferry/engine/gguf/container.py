"""The header of a GGUF file: its settings, and where each tensor lies."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from inferry.core.errors import LoadError, quote
from inferry.core.paths import is_gguf
from inferry.engine.gguf.blocks import BLOCK_TYPES, UNREAD_TYPES, BlockType
from inferry.engine.stored import TensorFile
from inferry.engine.tensor_files import refuse_lfs_pointer

MAX_HEADER_BYTES = 1 << 27
MAX_ENTRIES = 1 << 16  # of settings, and of tensors
MAX_ARRAY_LENGTH = 1 << 21
_MAX_DIMENSION = 1 << 24

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class GgufTensor:
    file: TensorFile
    shape: tuple[int, ...]  # outermost first
    type: BlockType
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] // self.type.weights * self.type.size

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    settings: dict[str, Any]
    tensors: dict[str, GgufTensor]


def model_name(path: Path) -> str | None:
    """What to call the model in a GGUF file."""
    match = _PART.fullmatch(path.name)
    return match[1] if match else path.stem if is_gguf(path) else None


def part_names(name: str) -> list[str]:
    """The files of a model that was split, given any one of them. Or else the one file."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}.gguf" for i in range(int(match[2]) or 1)]


def read_model(file: Path) -> Header:
    """The settings of its first part, and the tensors of all."""
    parts = [read_header(file.with_name(name)) for name in part_names(file.name)]
    settings = parts[0].settings
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    if settings.get("split.count", 1) not in (0, len(parts)):
        raise LoadError(
            f"{file} is one of {quote(settings['split.count'])} parts. They must lie together, "
            "under their own names, which end as -00001-of-00002.gguf does."
        )
    listed = sum(len(part.tensors) for part in parts)
    if len(tensors) != listed or settings.get("split.tensors.count", listed) != listed:
        raise LoadError(f"The parts of {file} don't belong together: their tensors don't add up.")
    return Header(settings, tensors)


def read_header(file: Path) -> Header:
    try:
        refuse_lfs_pointer(file)
        source = TensorFile(file)
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise LoadError(f"{file} is not a GGUF file: it doesn't begin with GGUF.")
            return _Reader(source, stream).header()
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error


class _Reader:
    def __init__(self, source: TensorFile, stream: BinaryIO) -> None:
        self._source, self._file, self._stream, self._at = source, source.path, stream, 4

    def header(self) -> Header:
        if (version := self._number(_U32)) not in (2, 3):
            cause = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise LoadError(f"{self._file} {cause}. Inferry reads little-endian GGUF 2 and 3.")
        num_tensors = self._count("tensors", MAX_ENTRIES)
        num_settings = self._count("settings", MAX_ENTRIES)
        settings = {self._string(): self._value(self._number(_U32)) for _ in range(num_settings)}
        records = [self._record() for _ in range(num_tensors)]
        alignment = settings.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._damaged(f"its alignment is {quote(alignment)}, not a power of two")
        start = self._at + -self._at % alignment
        tensors = {
            name: GgufTensor(self._source, shape, kind, start + offset)
            for name, shape, kind, offset in records
        }
        if (len(settings), len(tensors)) != (num_settings, num_tensors):
            self._damaged("a name comes twice")
        self._check_places(tensors)
        return Header(settings, tensors)

    def _check_places(self, tensors: dict[str, GgufTensor]) -> None:
        """Each tensor has bytes of its own, so a model is never much larger than its file."""
        free, size = 0, self._source.size
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < free:
                self._damaged(f"{quote(name)} overlaps another tensor")
            if (free := tensor.end) > size:
                raise LoadError(
                    f"{self._file} is cut off: it has {size} bytes, and {quote(name)} ends at "
                    f"{free}. Download it again."
                )

    def _record(self) -> tuple[str, tuple[int, ...], BlockType, int]:
        name, rank = self._string(), self._number(_U32)
        if not 1 <= rank <= 4:
            self._damaged(f"{quote(name)} has {rank} dimensions")
        shape = tuple(self._number(_U64) for _ in range(rank))[::-1]
        number, offset = self._number(_U32), self._number(_U64)
        if not (kind := BLOCK_TYPES.get(number)):
            unread = UNREAD_TYPES.get(number, f"type {number}")
            raise LoadError(
                f"{self._file} keeps {quote(name)} as {unread}. "
                f"Inferry reads {', '.join(each.name for each in BLOCK_TYPES.values())}. "
                "Choose another of the model's files, such as its Q4_K_M."
            )
        if not all(1 <= size <= _MAX_DIMENSION for size in shape) or shape[-1] % kind.weights:
            self._damaged(f"{quote(name)} can't have the shape {list(shape)} as {kind.name}")
        return name, shape, kind, offset

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number(_U32), self._count("items in a list", MAX_ARRAY_LENGTH))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            self._damaged(f"a setting has the type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        values: list[Any] = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values

    def _string(self) -> str:
        return self._take(self._number(_U64)).decode(errors="replace")

    def _count(self, things: str, most: int) -> int:
        if (count := self._number(_U64)) > most:
            self._damaged(f"it claims {count} {things}, and the limit is {most}")
        return count

    def _number(self, layout: struct.Struct) -> int:
        number: int = layout.unpack(self._take(layout.size))[0]
        return number

    def _take(self, size: int) -> bytes:
        self._at += size
        # Checked first, since `read` allocates all that it is asked for.
        is_in_file = self._at <= self._source.size
        if is_in_file and self._at > MAX_HEADER_BYTES:
            self._damaged(f"its header is over the limit of {MAX_HEADER_BYTES} bytes")
        if is_in_file and len(content := self._stream.read(size)) == size:
            return content
        raise LoadError(f"{self._file} is cut off or damaged: it ends within its header.")

    def _damaged(self, how: str) -> NoReturn:
        raise LoadError(f"{self._file} is damaged: {how}.")
