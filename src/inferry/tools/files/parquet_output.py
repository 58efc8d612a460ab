"""Writing Parquet.

Its index comes last, so a file that was cut short can't be read or resumed. A run therefore writes
JSON Lines, and they are turned into Parquet when it is complete.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, quote
from inferry.tasks.chat.schemas import enforced
from inferry.tools.files.arrow_types import JSON_TEXT, ColumnType, column_types, type_of_values
from inferry.tools.files.columns import distinct
from inferry.tools.files.parquet_input import ParquetRows
from inferry.tools.files.row import Row, Rows
from inferry.tools.files.writing import JsonLines

_BATCH_ROWS = 256
_GROUP_BYTES = 32 << 20  # of a row group, which is held in memory until it is written
_EXACT_IN_FLOAT, _INT64 = 1 << 53, 1 << 63


class ParquetWriter(JsonLines):
    """The input's columns, and then the answer's."""

    def __init__(self, rows: Rows, answer: Json) -> None:
        self._source = rows.file if isinstance(rows, ParquetRows) else None
        self._added = column_types(enforced(answer)) | {"error": type_of_values({str})}

    def line(self, number: int, row: Row, answer: Json) -> bytes:
        """A value that its column can't hold fails its row now, and not the whole run later."""
        for name, value in answer.items():
            kind = self._added[name]
            try:
                pa.array([kind.convert(value)], kind.arrow)
            except (pa.ArrowException, ValueError, OverflowError):
                raise InvalidRequestError(
                    f"The answer has {quote(value)} as its {name}, which Parquet can't hold as "
                    f"{kind.arrow}. Bound it in the schema."
                ) from None
        return super().line(number, row, answer)

    def convert(self, lines: Path, target: IO[bytes]) -> None:
        schema, batches = self._copied(lines) if self._source else self._inferred(lines)
        for name, kind in zip(
            distinct([*self._added], schema.names), self._added.values(), strict=True
        ):
            schema = schema.append(pa.field(name, kind.arrow))
        group, size = [], 0
        with pq.ParquetWriter(target, schema) as writer:
            for given, answers in batches:
                batch = pa.record_batch([*given, *_arrays(answers, self._added)], schema=schema)
                group.append(batch)
                size += batch.nbytes
                if size > _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group, size = [], 0
            writer.write_table(pa.Table.from_batches(group, schema))

    def _copied(self, lines: Path) -> tuple[pa.Schema, "_Batches"]:
        """Parquet is read again, so that its columns keep their exact types and values."""
        assert self._source
        answers = _read(lines)
        batches = ((x.columns, [*islice(answers, len(x))]) for x in self._source.batches())
        return self._source.schema, batches

    def _inferred(self, lines: Path) -> tuple[pa.Schema, "_Batches"]:
        """Rows whose keys are too many for columns are each kept whole, under `input`."""
        types = _input_types(lines)

        def batches() -> _Batches:
            answers = _read(lines)
            while some := [*islice(answers, _BATCH_ROWS)]:
                yield _arrays([x["input"] for x in some] if types else some, columns), some

        columns = types or {"input": JSON_TEXT}
        return pa.schema({name: each.arrow for name, each in columns.items()}), batches()


_Batches = Iterator[tuple[list[pa.Array], list[Json]]]  # the input's columns, and the answers


def _read(lines: Path) -> Iterator[Json]:
    with lines.open("rb") as stream:
        yield from map(msgspec.json.decode, stream)


def _arrays(rows: list[Json], types: dict[str, ColumnType]) -> list[pa.Array]:
    return [
        pa.array([kind.convert(row.get(name)) for row in rows], kind.arrow)
        for name, kind in types.items()
    ]


def _input_types(lines: Path) -> dict[str, ColumnType]:
    kinds = defaultdict[str, set[type]](set)
    largest = defaultdict[str, int](int)
    for line in _read(lines):
        for name, value in line["input"].items():
            kinds[name].add(type(value))
            if isinstance(value, int):
                largest[name] = max(largest[name], abs(value))
        if len(kinds) > limits.COLUMNS:
            return {}
    return {
        name: type_of_values(own)
        if largest[name] < (_EXACT_IN_FLOAT if float in own else _INT64)
        else JSON_TEXT
        for name, own in kinds.items()
    }
