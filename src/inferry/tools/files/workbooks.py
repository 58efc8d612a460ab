"""A sheet of a workbook, as rows of text.

calamine holds a sheet as one array from its first cell to its last, and ends the process if that
doesn't fit: two cells far apart can take gigabytes. So `sheet_reader` runs in a process of its own,
with limited memory. It copies the rows to a temporary file, and is gone before the model loads.
"""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.tools.files.columns import Selection
from inferry.tools.files.headers import Header, Record
from inferry.tools.files.row import FileLayout, Row, Rows

REFUSED = 3  # the reader's exit status, when its standard error is a message for the user
AS_CSV = "Saved as CSV, its sheet has no such limit."


class SheetRow(msgspec.Struct, array_like=True):
    number: int
    cells: list[str]  # without the empty ones at its end
    faults: dict[int, str]  # of the cells that hold no value, by their place


class SheetHead(msgspec.Struct):
    """The first line of the copy. Each of the others is a `SheetRow`."""

    name: str
    has_others: bool
    header: Record
    places: list[int]
    height: int
    width: int


class SheetQuery(msgspec.Struct):
    sheet: str | None
    column: str | None
    template: str | None
    memory_bytes: int


def read_workbook(stream: IO[bytes], name: str, layout: FileLayout) -> Rows:
    _check_unpacked_size(stream, name)
    template = layout.template.source if layout.template else None
    query = SheetQuery(layout.sheet, layout.column, template, limits.WORKBOOK_MEMORY_BYTES)
    lines = _copied(stream, name, query)
    head = msgspec.json.decode(next(lines), type=SheetHead)
    # Notes beside a table are kept too, under no name.
    header = Header(head.header, head.places, Selection(layout), width=head.width)
    notes = [f"Reading the sheet {quote(head.name)}."] if head.has_others else []
    rows = _rows(lines, header)
    notes += header.notes("Row")
    return Rows(rows, header.columns, lambda: head.height, notes=notes, sheet=head.name)


def _check_unpacked_size(stream: IO[bytes], name: str) -> None:
    """An archive that lies about its size meets the reader's limits instead."""
    try:
        size = sum(each.file_size for each in zipfile.ZipFile(stream).infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return  # an .xls is no archive, and the reader says what is wrong with any other file
    if size > limits.WORKBOOK_BYTES:
        raise InvalidRequestError(
            f"{name} unpacks to {size} bytes, and the limit is {limits.WORKBOOK_BYTES}. {AS_CSV}"
        )


def _copied(stream: IO[bytes], name: str, query: SheetQuery) -> Iterator[bytes]:
    descriptor = stream.fileno()
    # Without -P, a user's own random.py in the working folder would stand in for Python's.
    command = [sys.executable, "-P", "-m", "inferry.tools.files.sheet_reader", str(descriptor)]
    with tempfile.TemporaryFile() as copy:
        try:
            reader = subprocess.run(
                command,
                input=msgspec.json.encode(query),
                stdout=copy,
                stderr=subprocess.PIPE,
                pass_fds=[descriptor],
                timeout=limits.WORKBOOK_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise InvalidRequestError(
                f"{name} can't be read in {limits.WORKBOOK_SECONDS} s. {AS_CSV}"
            ) from None
        said = reader.stderr.decode(errors="replace").strip()
        if reader.returncode == REFUSED:
            raise InvalidRequestError(f"{name}: {said}")
        if reader.returncode < 0 or "MemoryError" in said or "Cell limit exceeded" in said:
            raise InvalidRequestError(
                f"{name} doesn't fit in {limits.WORKBOOK_MEMORY_BYTES} bytes of memory. Delete any "
                f"cell that lies far from the rest, or name one --sheet. {AS_CSV}"
            )
        if reader.returncode:
            cause = said.rpartition("\n")[2].partition(": ")[2]
            raise InvalidRequestError(f"{name} is no workbook, or a damaged one: {cause}.")
        copy.seek(0)
        yield from copy


def _rows(lines: Iterator[bytes], header: Header) -> Iterator[Row]:
    for row in map(msgspec.json.Decoder(SheetRow).decode, lines):
        if not header.is_repeated_in(row.cells, f"Row {row.number}"):
            faults = (
                f"has no value under {quote(header.columns[place])}, but {row.faults[place]}"
                for place in header.places
                if place in row.faults
            )
            yield header.row(row.number, row.cells, next(faults, ""))._replace(unit="Row")
