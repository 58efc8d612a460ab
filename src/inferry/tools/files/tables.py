"""CSV and its kin: finding the header and the delimiter, and getting past a broken row."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.row import FileLayout, Line, Quoting, Row, find_column, no_such_column

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
_MISPLACED = "has a quotation mark out of place"
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\n?', re.IGNORECASE)


class _Record(NamedTuple):
    line: int
    cells: list[str]
    fault: str = ""
    texts: Sequence[str] = ()  # its lines

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class _Header(NamedTuple):
    record: _Record
    delimiter: str
    index: int  # type: ignore[assignment]  # of the text's column


class Table:
    def __init__(self, lines: Iterator[Line], layout: FileLayout, *, is_tsv: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
        head = list(islice(lines, limits.HEADER_LINES))
        header, delimiter, self._index = _find_header(head, layout)
        # A spreadsheet with one column has no delimiter, and so quotes no commas.
        self._delimiter = delimiter if len(header.cells) > 1 else _NO_DELIMITER
        self._has_tabs = self._delimiter == "\t" or (is_tsv and len(header.cells) == 1)
        self._quoting = layout.quoting
        rest = chain(head[header.line - 1 :], lines)
        self._records = _records(rest, self._delimiter, layout.quoting)
        self.header_line, self._header, *_ = next(self._records)
        width = max(index for index, name in enumerate(self._header, 1) if name)
        if width > limits.COLUMNS:
            raise InvalidRequestError(f"There are {width} columns. The limit is {limits.COLUMNS}.")
        self.columns: list[str] = []
        for name in self._header[:width]:
            self.columns.append(unused(name or "unnamed", self.columns))

    def __iter__(self) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells, fault, texts in self._records:
            if self._quoting is None and texts and (fault or len(texts) > 1):
                cells, fault = self._settled(_Record(line, cells, fault, texts))
            if width > 1 and cells == self._header:  # as on each page of a report
                continue
            if not fault and any(cells[width:]):
                fault = (
                    f"has {len(cells)} cells, and the header names {width}. Put quotation marks "
                    "around a text that holds the delimiter"
                )
            cells += [""] * (width - len(cells))
            yield Row(line, dict(zip(self.columns, cells, strict=False)), cells[self._index], fault)

    def _settled(self, record: _Record) -> tuple[list[str], str]:
        """The cells and the fault of a record whose quotation marks may be only text."""
        line, cells, fault, texts = record
        rows = [text.split(self._delimiter) for text in texts if text.strip()]
        if any(len(row) != len(self._header) for row in rows):
            return cells, fault
        if fault.startswith(_MISPLACED) and (self._has_tabs or texts[0].count('"') % 2 == 0):
            return cells, ""
        are_numbered = len(self._header) > 1 and all(row[0].strip().isdecimal() for row in rows)
        if len(rows) > 1 and (self._has_tabs or are_numbered):
            raise InvalidRequestError(
                f"A quotation opens on line {line} and closes on line {line + len(texts) - 1}, so "
                "those lines may be one row, or a row each. Add --quoting csv for one row, or "
                "--quoting none for a row each."
            )
        return cells, fault


def unused(name: str, taken: Iterable[str]) -> str:
    """The name, or else the first of `name_2`, `name_3`... that is free."""
    known, free, number = {each.casefold() for each in taken}, name, 1
    while free.casefold() in known:
        number += 1
        free = f"{name}_{number}"
    return free


def _find_header(head: list[Line], layout: FileLayout) -> _Header:
    """The first row that names the column, unless that is a lone title above a wider one."""
    hint = _EXCELS_HINT.fullmatch(head[0].text)
    column, delimiters = layout.column, hint[1] if hint else _DELIMITERS
    readings = {d: list(_records(iter(head), d, layout.quoting)) for d in delimiters}
    found: list[tuple[tuple[bool, int, int], _Header]] = []
    for delimiter, records in readings.items():
        for place, record in enumerate(records):
            try:
                index = None if record.fault else find_column(record.cells, column)
            except InvalidRequestError as error:
                if found:  # it is a row of data
                    continue
                raise InvalidRequestError(f"Line {record.line} {error} Rename one.") from None
            # A name that the user didn't give may well be a value, in a row like those above it.
            if column is None and any(each.width >= record.width > 1 for each in records[:place]):
                continue
            heads_rows = all(len(each.cells) > 1 for each in records[place + 1 : place + 3])
            if index is not None:
                rank = not (record.width > 1 and heads_rows), record.line, -len(record.cells)
                found.append((rank, _Header(record, delimiter, index)))
    if found:
        return min(found)[1]
    # A broken row is no header, unless it is the first. The last may only have been cut off.
    records = [x for own in readings.values() for x in own if x is own[0] or not x.fault]
    likeliest = min(records, key=lambda each: (-each.width, each.line), default=_Record(1, []))
    raise InvalidRequestError(
        f"Line {likeliest.line} {likeliest.fault or no_such_column(likeliest.cells, column)}. "
        f"The header must be within the first {limits.HEADER_LINES} lines. For a file with no "
        "header and one column, give --input-format lines."
    )


def _records(lines: Iterator[Line], delimiter: str, quoting: Quoting | None) -> Iterator[_Record]:
    """A stray quotation mark would swallow the rows after it, so those are read again."""
    again: deque[Line] = deque()
    used: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, None):
            size = len(line.text) + (size if used else 0)
            used.append(line)
            if size > limits.ROW_CHARACTERS + 1:
                raise csv.Error(f"the row is over the limit of {limits.ROW_CHARACTERS} characters")
            yield line.text

    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
    dialect["quoting"] = csv.QUOTE_NONE if quoting is Quoting.none else csv.QUOTE_MINIMAL
    while True:
        try:
            for cells in csv.reader(feed(), **dialect):
                fault = next((line.fault for line in used if line.fault), "")
                texts = [line.text for line in used]
                record = _Record(used[0].number, [cell.strip() for cell in cells], fault, texts)
                used.clear()
                if record.width or fault:
                    yield record
            return
        except csv.Error as error:
            first, *rest = used
            again.extendleft(reversed(rest))
            used.clear()
            cause = str(error).replace(_NO_DELIMITER, "the end of the line")
            cells = [cell.strip() for cell in first.text.split(delimiter)]
            fault = f"{_MISPLACED}: {cause}. If such marks are just text, add --quoting none"
            yield _Record(first.number, cells, first.fault or fault, [first.text])
