"""Reading Parquet, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.columns import Selection, check_width, distinct
from inferry.tools.files.row import FileLayout, Rows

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
        """The rows, with JSON's types: dates and decimals are strings, and bytes are base64."""
        readable = pa.schema(map(_in_microseconds, self.schema))
        for batch in self.batches():
            with self._reading():
                rows = batch.cast(readable, safe=False).to_pylist()
            yield from msgspec.to_builtins(rows, enc_hook=str)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = str(error).strip().rstrip(".")
            raise InvalidRequestError(f"{self._name} can't be read as Parquet: {cause}.") from None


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
    rows = (
        selection.row(number, fields, keys)._replace(unit="Row")
        for number, fields in enumerate(file.objects(), 1)
    )
    are_chats = not selection.template and keys[0] in lists
    return ParquetRows(
        rows,
        file.schema.names,
        lambda: file.num_rows,
        "chats" if are_chats else "texts",
        file=file,
    )


def _in_microseconds(field: pa.Field) -> pa.Field:
    """Python's times have no nanoseconds, which pandas stores by default."""
    kind = field.type
    if pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz)
    elif pa.types.is_time64(kind):
        kind = pa.time64("us")
    elif pa.types.is_duration(kind):
        kind = pa.duration("us")
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_in_microseconds, kind))
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_in_microseconds(kind.value_field))
    return field.with_type(kind)
