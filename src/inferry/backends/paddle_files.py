"""Reading Paddle's files without Paddle.

Its predictors don't tell a tensor's type or shape, and they allocate whatever a file's bytes seem
to ask for.
"""

import json
import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from inferry.backends.formats import Format, ModelFile, damaged
from inferry.core.errors import LoadError
from inferry.core.tensors import DTYPES, TensorSpec

_BY_NUMBER = dict(enumerate(["BOOL", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"]))
_BY_NUMBER |= {20: "UINT8", 21: "INT8", 22: "BF16"}
_BY_NAME = {"bool": "BOOL", "bf16": "BF16", "ui8": "UINT8"}
_BY_NAME |= {f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)}
_BY_NAME |= {f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)}
_DENSE_TENSOR = 7
_LITE_HEADER = struct.Struct("<H16sQ")  # the format's version, the optimiser's, the graph's size
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    DecodeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


class Program(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    num_weights: int  # that must be in a file of their own


def read_program(file: ModelFile) -> Program:
    read = {Format.PADDLE: _read_proto, Format.PADDLE_JSON: _read_json, Format.LITE: _read_lite}
    try:
        program = read[file.format](file.path.read_bytes())
    except _MALFORMED:
        raise damaged(file.path, f"a {file.format.value} model") from None
    if not program.outputs:
        raise LoadError(f"{file.path} has no outputs. Export it with paddle.jit.save.")
    return program


def check_paddle(file: ModelFile) -> None:
    needed = read_program(file).num_weights
    if needed and not file.weights:
        missing = file.path.with_suffix(".pdiparams")
        raise LoadError(f"{file.path} needs its weights, and there is no {missing}.")
    if file.weights and (found := _count_weights(file.weights)) < needed:
        raise LoadError(
            f"{file.weights} holds {found} tensors, and {file.path} needs {needed}. It is cut off, "
            "or is another model's."
        )


def _read_proto(content: bytes) -> Program:
    """The numbers are those of the fields in Paddle's framework.proto."""
    block = _fields(_fields(content)[1][0])
    tensors, num_weights = {}, 0
    for variable in map(_fields, block[3]):
        kind = _fields(variable[2][0])
        if kind[1] == [_DENSE_TENSOR]:
            tensors[variable[1][0]] = _fields(kind[3][0])[1][0]
            num_weights += variable[3] == [1]
    ends: dict[bytes, dict[int, TensorSpec]] = {b"feed": {}, b"fetch": {}}
    for operator in map(_fields, block[4]):
        if (role := operator[3][0]) in ends:
            name = _fields(operator[2 if role == b"feed" else 1][0])[2][0]
            (column,) = [each[3][0] for each in map(_fields, operator[4]) if each[1] == [b"col"]]
            ends[role][column] = TensorSpec(name.decode(), *_description(tensors[name]))
    return _in_columns(ends[b"feed"], ends[b"fetch"], num_weights)


def _fields(message: bytes) -> dict[int, list[Any]]:
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):  # type: ignore[attr-defined]
        fields[field.field_number].append(field.data)
    return fields


def _description(message: bytes) -> tuple[str, tuple[int, ...]]:
    fields = _fields(message)
    return _BY_NUMBER[fields[1][0]], tuple(-1 if size >> 63 else size for size in fields[2])


def _read_json(content: bytes) -> Program:
    operators = json.loads(content)["program"]["regions"][0]["blocks"][0]["ops"]

    def ends(*kinds: str) -> Iterator[TensorSpec]:
        for operator in operators:
            if operator["#"] in kinds:
                (name,) = [each["AT"]["D"] for each in operator["A"] if each["N"] == "name"]
                element, shape, *_ = operator["O"][0]["TT"]["D"]
                datatype = _BY_NAME[element["#"].removeprefix("0.t_")]
                yield TensorSpec(str(name), datatype, tuple(map(int, shape)))

    weights = {operator["A"][3] for operator in operators if operator["#"] == "p"}
    return Program([*ends("1.data", "1.feed")], [*ends("1.fetch")], len(weights))


def _read_lite(content: bytes) -> Program:
    """The same fields in the same order, as FlatBuffers. The weights follow them."""
    version, _, size = _LITE_HEADER.unpack_from(content)
    if version != 2:
        raise ValueError("another version of the format")
    start = _LITE_HEADER.size + size
    _check_lite_weights(content, start)
    block = _Table(content[_LITE_HEADER.size : start], 0).tables(0)[0]
    variables = {variable.text(0): variable for variable in block.tables(2)}
    ends: dict[str, dict[int, TensorSpec]] = {"feed": {}, "fetch": {}}
    for operator in block.tables(3):
        if (role := operator.text(0)) in ends:
            (name,) = operator.tables(2 if role == "feed" else 1)[0].texts(1)
            tensor = variables[name].table(1).table(2).table(0)
            (column,) = [each.number(2) for each in operator.tables(3) if each.text(0) == "col"]
            ends[role][column] = TensorSpec(name, _BY_NUMBER[tensor.number(0)], tensor.longs(1))
    return _in_columns(ends["feed"], ends["fetch"], 0)


def _in_columns(
    inputs: dict[int, TensorSpec], outputs: dict[int, TensorSpec], num_weights: int
) -> Program:
    """The operators that feed and fetch come in any order."""
    return Program(
        [*map(inputs.__getitem__, sorted(inputs))],
        [*map(outputs.__getitem__, sorted(outputs))],
        num_weights,
    )


def _check_lite_weights(content: bytes, start: int) -> None:
    _, count, _ = struct.unpack_from("<HHI", content, start + 4)
    end = start + 12
    for _ in range(count):
        end += 4 + struct.unpack_from("<I", content, end)[0]
    if end > len(content):
        raise ValueError("cut off")


class _Table:
    """One of FlatBuffers', given the place of the offset that leads to it."""

    def __init__(self, content: bytes, pointer: int) -> None:
        self._content = content
        self._start = self._follow(pointer)

    def number(self, field: int) -> int:
        return self._read("<i", place) if (place := self._place(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._content, self._place(field))

    def text(self, field: int) -> str:
        return self._text(self._place(field))

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._content, place) for place in self._items(self._place(field), 4)]

    def texts(self, field: int) -> list[str]:
        return [self._text(place) for place in self._items(self._place(field), 4)]

    def longs(self, field: int) -> tuple[int, ...]:
        return tuple(self._read("<q", place) for place in self._items(self._place(field), 8))

    def _place(self, field: int) -> int:
        """0 for a field that is left out."""
        index, entry = self._start - self._read("<i", self._start), 4 + 2 * field
        offset = self._read("<H", index + entry) if entry < self._read("<H", index) else 0
        return offset and self._start + offset

    def _items(self, pointer: int, size: int) -> range:
        first = self._follow(pointer) + 4
        return (
            range(first, first + size * self._read("<I", first - 4), size) if pointer else range(0)
        )

    def _text(self, pointer: int) -> str:
        span = self._items(pointer, 1)
        return self._content[span.start : span.stop].decode()

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("<I", pointer)

    def _read(self, layout: str, place: int) -> int:
        return int(struct.unpack_from(layout, self._content, place)[0])


def _count_weights(path: Path) -> int:
    count, size = 0, path.stat().st_size
    try:
        with path.open("rb") as file:
            while file.tell() < size:
                _skip_tensor(file, size)
                count += 1
    except _MALFORMED:
        raise damaged(path, "the .pdiparams that paddle.jit.save writes") from None
    return count


def _skip_tensor(file: BinaryIO, end: int) -> None:
    def held(size: int) -> int:
        if not 0 <= size <= end - file.tell():
            raise ValueError("cut off")
        return size

    _, levels = struct.unpack("<IQ", file.read(12))
    for _ in range(held(levels)):
        file.seek(held(*struct.unpack("<Q", file.read(8))), 1)
    _, length = struct.unpack("<Ii", file.read(8))
    datatype, shape = _description(file.read(held(length)))
    file.seek(held(math.prod(shape) * DTYPES[datatype].itemsize), 1)
