"""The process that chooses a workbook's sheet, and copies its rows to standard output."""

import os
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import chain, islice, repeat
from typing import IO

import msgspec
from python_calamine import (
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.text import with_line_feeds
from inferry.tools.files.columns import Selection, folded
from inferry.tools.files.headers import Candidate, Record, candidates, no_header
from inferry.tools.files.row import FileLayout
from inferry.tools.files.template import Template
from inferry.tools.files.workbooks import AS_CSV, REFUSED, SheetHead, SheetQuery, SheetRow
from inferry.tools.files.xlsx import Corrections, corrections

_UNCALCULATED = (
    "a formula that was never calculated. Open the workbook in a spreadsheet and save it"
)


class Sheet:
    def __init__(self, book: CalamineWorkbook, name: str) -> None:
        self.name = name
        try:
            self._cells = book.get_sheet_by_name(name, load_merged_cells=True)
            merged = self._cells.merged_cell_ranges
        except MergedCellsNotSupported:  # in .ods
            self._cells, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
        self._merged = defaultdict[int, list[tuple[int, int]]](list)
        for (top, column), (bottom, _) in merged:
            self._merged[top].append((column, bottom))
        self.head = [
            Record(row.number, row.cells)
            for row in islice(self.rows({}), limits.HEADER_LINES)
            if row.number <= limits.HEADER_LINES
        ]

    def rows(self, corrected: Corrections) -> Iterator[SheetRow]:
        """Those that hold anything. A cell that is merged downwards gives its value to each."""
        if self._cells.start is None or self._cells.end is None:
            return
        left = self._cells.start[1]  # calamine leaves out empty columns before the first, not rows
        above: dict[int, tuple[int, object]] = {}  # a merged cell's last row and its value
        # To calamine a formula with no result is no cell, so it may lie below the last row.
        indices = range(max(self._cells.end[0], *corrected, 0) + 1)
        cells = chain[Sequence[object]](self._cells.iter_rows(preserve_errors=True), repeat([]))
        for index, given in zip(indices, cells, strict=False):
            values: dict[int, object] = {i: x for i, x in enumerate(given, left) if x != ""}
            values |= corrected.get(index, {})
            for column, bottom in self._merged.get(index, ()):
                above[column] = bottom, values.get(column, "")
            if any(map(_text, values.values())) or None in values.values():
                values |= {i: value for i, (bottom, value) in above.items() if index <= bottom}
                yield _row(index + 1, {i - left: x for i, x in values.items() if i >= left})

    def header(self, selection: Selection) -> Candidate | None:
        """The first row that names the columns, unless it is a title or a header's upper half."""
        if not (found := list(candidates(self.head, selection, "Row"))):
            return None
        first, widest = min(found), max(found, key=lambda each: each.record.width)
        between = set(range(first.record.line + 1, widest.record.line))
        # In an unbroken run of rows, the wider one is data that happens to hold a column's name.
        is_data = between and between <= {each.line for each in self.head}
        return first if is_data or widest.record.line < first.record.line else widest


def _row(number: int, values: dict[int, object]) -> SheetRow:
    texts = {place: text for place, value in values.items() if (text := _text(value))}
    cells = [texts.get(place, "") for place in range(max(texts, default=-1) + 1)]
    faults = {
        place: _UNCALCULATED if value is None else f"the error {texts[place]}"
        for place, value in values.items()
        if isinstance(value, CellError | None)
    }
    return SheetRow(number, cells, faults)


def _text(value: object) -> str:
    """A sheet has only floats for numbers, so an id would else read 1001.0 or 1.2e+16."""
    match value:
        case None:
            return ""
        case str():
            return with_line_feeds(value).strip()
        case bool():
            return str(value).upper()
        case float():  # spreadsheets show 15 digits, which hides the error in 0.1 + 0.2
            digits = repr(value) if value.is_integer() else f"{value:.15g}"
            return f"{Decimal(digits).normalize():f}"
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case CellError():
            return value.value
    return str(value)  # dates and times, in ISO 8601's order


def _names(book: CalamineWorkbook, wanted: str | None) -> list[str]:
    """Of the sheets to look in. A hidden one must be asked for."""
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if wanted is None:
        return [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    names = [each.name for each in sheets]
    alike = [wanted] if wanted in names else [x for x in names if folded(x) == folded(wanted)]
    if not alike:
        known = ", ".join(map(quote, names))
        raise InvalidRequestError(f"There is no sheet {quote(wanted)}. There are {known}.")
    return alike


def _choose(
    book: CalamineWorkbook, wanted: str | None, selection: Selection
) -> tuple[Sheet, Candidate]:
    """The one sheet that has the columns."""
    chosen, fitting, heads = None, [], {}
    for name in _names(book, wanted):
        sheet = Sheet(book, name)
        heads[name] = sheet.head
        if header := sheet.header(selection):
            fitting.append(quote(name))
            chosen = chosen or (sheet, header)
    if len(fitting) > 1:
        raise InvalidRequestError(
            f"The sheets {', '.join(fitting)} all have the columns. Name one with --sheet."
        )
    if chosen:
        return chosen
    if not any(heads.values()):
        raise InvalidRequestError(f"The first {limits.HEADER_LINES} rows are empty.")
    widest = max(heads, key=lambda name: max((each.width for each in heads[name]), default=0))
    complaint = no_header(heads[widest], selection, "Row")
    raise InvalidRequestError(f"In the sheet {quote(widest)}, r{complaint[1:]}")


def _copy(stream: IO[bytes], query: SheetQuery) -> Iterator[SheetHead | SheetRow]:
    template = Template(query.template) if query.template else None
    selection = Selection(FileLayout(column=query.column, template=template))
    stream.seek(0)
    try:
        book = CalamineWorkbook.from_filelike(stream)
    except PasswordError:
        raise InvalidRequestError("It has a password. Save a copy without one.") from None
    sheet, (_, header, places) = _choose(book, query.sheet, selection)
    corrected = corrections(stream, sheet.name)

    def body() -> Iterator[SheetRow]:
        return (row for row in sheet.rows(corrected) if row.number > header.line)

    height, width = header.line, 0
    for row in body():
        height, width = row.number, max(width, len(row.cells))
    yield SheetHead(sheet.name, len(book.sheet_names) > 1, header, places, height, width)
    yield from body()


def main() -> None:
    query, size = msgspec.json.decode(sys.stdin.buffer.read(), type=SheetQuery), 0
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (query.memory_bytes, query.memory_bytes))
    try:
        for each in _copy(os.fdopen(int(sys.argv[1]), "rb"), query):
            size += sys.stdout.buffer.write(msgspec.json.encode(each) + b"\n")
            if size > limits.WORKBOOK_BYTES:  # one text may stand in any number of cells
                raise InvalidRequestError(
                    f"Its text is over the limit of {limits.WORKBOOK_BYTES} bytes. {AS_CSV}"
                )
    except InvalidRequestError as error:
        sys.stderr.buffer.write(str(error).encode())
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
