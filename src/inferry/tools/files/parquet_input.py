"""Reading Parquet, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, quote
from inferry.tools.files.columns import Selection, check_width, distinct
from inferry.tools.files.parquet_values import values_reader
from inferry.tools.files.row import FileLayout, Row, Rows

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 16  # for each column. Without one, a whole row group is read at once.


class ParquetInput:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name = name
        with self._reading():
            self._file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            given, metadata = self._file.schema_arrow, self._file.metadata
        check_width(len(given))
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            if group.total_byte_size > max(1, group.num_rows) * limits.PARQUET_ROW_BYTES:
                raise InvalidRequestError(
                    f"{name} has rows over the limit of {limits.PARQUET_ROW_BYTES} bytes. Save it "
                    "without its largest columns."
                )
        self.names: list[str] = given.names
        self.schema = pa.schema(map(pa.Field.with_name, given, distinct(given.names)))
        self.num_rows: int = metadata.num_rows

    def batches(self) -> Iterator[pa.RecordBatch]:
        """From the start, with the file's own types."""
        with self._reading():
            for batch in self._file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield batch.rename_columns(self.schema.names)

    def objects(self) -> Iterator[Json]:
        """The rows, with Python's types."""
        names, readers = self.schema.names, [*map(values_reader, self.schema)]
        for batch in self.batches():
            columns = []
            for name, column, read in zip(names, batch.columns, readers, strict=True):
                with self._reading(f"The column {quote(name)} of "):
                    columns.append(read(column))
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))

    @contextmanager
    def _reading(self, part: str = "") -> Iterator[None]:
        try:
            yield
        except InvalidRequestError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = str(error).strip().rstrip(".")
            what = part + self._name
            raise InvalidRequestError(f"{what} can't be read as Parquet: {cause}.") from None


@dataclass(kw_only=True)
class ParquetRows(Rows):
    file: ParquetInput


def read_parquet(stream: IO[bytes], name: str, layout: FileLayout) -> Rows:
    """Even an empty row is kept, so that answers can be set beside the file's own columns."""
    file, selection = ParquetInput(stream, name), Selection(layout)
    lists = [each.name for each in file.schema if pa.types.is_nested(each.type)]
    try:
        found = selection.keys(file.names, lists=lists)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{name} {str(error).rstrip('.')}.") from None
    keys = [file.schema.names[file.names.index(each)] for each in found]
    rows = (_row(number, given, selection, keys) for number, given in enumerate(file.objects(), 1))
    are_chats = not selection.template and keys[0] in lists
    return ParquetRows(
        rows,
        file.schema.names,
        lambda: file.num_rows,
        "chats" if are_chats else "texts",
        file=file,
    )


def _row(number: int, given: Json, selection: Selection, keys: Sequence[str]) -> Row:
    """With JSON's types: dates and decimals are strings, and bytes are base64.

    Bytes in the prompt's columns are text, since Hive and Impala don't mark their strings as such.
    """
    fault = ""
    for name, value in given.items():
        if isinstance(value, Decimal):  # whose own text for nought may be 0E-18
            given[name] = f"{value:f}"
        elif isinstance(value, bytes) and name in keys:
            try:
                given[name] = value.decode()
            except UnicodeDecodeError:
                fault = f"has bytes under {quote(name)} that aren't UTF-8"
    row = selection.row(number, msgspec.to_builtins(given, enc_hook=str), keys, fault)
    request = row.request and {key: _without_nulls(x) for key, x in row.request.items()}
    return row._replace(unit="Row", request=request)


def _without_nulls(value: Any) -> Any:
    """A struct has the keys of all its column's rows, so each tool has the others' parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
