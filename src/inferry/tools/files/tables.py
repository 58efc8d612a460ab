"""CSV and its kin: finding the header and the delimiter, and getting past a broken row."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.columns import Selection
from inferry.tools.files.headers import Candidate, Header, Record, candidates, no_header
from inferry.tools.files.row import FileLayout, Line, Quoting, Row

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
_MISPLACED = "has a quotation mark out of place"
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\n?', re.IGNORECASE)


class Table:
    def __init__(self, lines: Iterator[Line], layout: FileLayout, *, is_tsv: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
        head, selection = list(islice(lines, limits.HEADER_LINES)), Selection(layout)
        (_, header, places), delimiter = _find_header(head, selection, layout.quoting)
        # A spreadsheet with one column has no delimiter, and so quotes no commas.
        self._delimiter = delimiter if len(header.cells) > 1 else _NO_DELIMITER
        self._has_tabs = self._delimiter == "\t" or (is_tsv and len(header.cells) == 1)
        self._quoting = layout.quoting
        rest = chain(head[header.line - 1 :], lines)
        self._records = _records(rest, self._delimiter, layout.quoting)
        self.header = Header(next(self._records), places, selection)

    def __iter__(self) -> Iterator[Row]:
        width = len(self.header.columns)
        for line, cells, fault, texts in self._records:
            if self._quoting is None and texts and (fault or len(texts) > 1):
                cells, fault = self._settled(Record(line, cells, fault, texts))
            if self.header.is_repeated_in(cells, f"Line {line}"):
                continue
            if not fault and any(cells[width:]):
                fault = (
                    f"has {len(cells)} cells, and the header names {width}. Name each column, "
                    "and put quotation marks around a text that holds the delimiter"
                )
            yield self.header.row(line, cells, fault)

    def _settled(self, record: Record) -> tuple[list[str], str]:
        """The cells and the fault of a record whose quotation marks may be only text."""
        line, cells, fault, texts = record
        rows = [text.split(self._delimiter) for text in texts if text.strip()]
        if any(len(row) != len(self.header.cells) for row in rows):
            return cells, fault
        if fault.startswith(_MISPLACED) and (self._has_tabs or texts[0].count('"') % 2 == 0):
            return cells, ""
        are_numbered = len(self.header.cells) > 1 and all(
            row[0].strip().isdecimal() for row in rows
        )
        if len(rows) > 1 and (self._has_tabs or are_numbered):
            raise InvalidRequestError(
                f"A quotation opens on line {line} and closes on line {line + len(texts) - 1}, so "
                "those lines may be one row, or a row each. Add --quoting csv for one row, or "
                "--quoting none for a row each."
            )
        return cells, fault


def _find_header(
    head: list[Line], selection: Selection, quoting: Quoting | None
) -> tuple[Candidate, str]:
    """The first row that names the columns, unless that is a lone title above a wider one."""
    hint = _EXCELS_HINT.fullmatch(head[0].text)
    delimiters = hint[1] if hint else _DELIMITERS
    readings = {d: list(_records(iter(head), d, quoting)) for d in delimiters}
    found: list[tuple[tuple[bool, int, int], Candidate, str]] = []
    for delimiter, records in readings.items():
        for each in candidates(records, selection, "Line", has_header=bool(found)):
            rank = each.is_doubtful, each.record.line, -len(each.record.cells)
            found.append((rank, each, delimiter))
    if found:
        return min(found)[1:]
    # A broken row is no header, unless it is the first. The last may only have been cut off.
    records = [x for own in readings.values() for x in own if x is own[0] or not x.fault]
    raise InvalidRequestError(
        f"{no_header(records, selection, 'Line')} For a file with no header and one column, give "
        "--input-format lines."
    )


def _records(lines: Iterator[Line], delimiter: str, quoting: Quoting | None) -> Iterator[Record]:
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
                record = Record(used[0].number, [cell.strip() for cell in cells], fault, texts)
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
            yield Record(first.number, cells, first.fault or fault, [first.text])
