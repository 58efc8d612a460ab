"""What tables of text and sheets share: finding the header, and naming the cells below it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.tools.files.columns import Selection, check_width, distinct, folded
from inferry.tools.files.row import Row


class Record(NamedTuple):
    line: int
    cells: list[str]
    fault: str = ""
    texts: Sequence[str] = ()  # its lines

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


class Candidate(NamedTuple):
    """A record that names the columns, and so may be the header."""

    is_doubtful: bool  # it is a lone cell, or what follows it is
    record: Record
    places: list[int]


def candidates(
    records: Sequence[Record], selection: Selection, unit: str, *, has_header: bool = False
) -> Iterator[Candidate]:
    above: list[Record] = []
    for place, record in enumerate(records):
        if any(_heads(each, record) for each in above):
            continue
        try:
            places = None if record.fault else selection.find(record.cells)
        except InvalidRequestError as error:
            if has_header:  # it is a row of data
                continue
            raise InvalidRequestError(f"{unit} {record.line} {error} Rename one.") from None
        # A name that the user didn't give may well be a value, in a row like those above it.
        is_like_above = any(each.width >= record.width > 1 for each in records[:place])
        if places is not None and (selection.wanted or not is_like_above):
            heads_rows = all(len(each.cells) > 1 for each in records[place + 1 : place + 3])
            has_header = True
            above.append(record)
            yield Candidate(not (record.width > 1 and heads_rows), record, places)


def _heads(candidate: Record, record: Record) -> bool:
    """Whether a later record is its repeat or one of its rows. A title may well have two cells."""
    is_repeat = candidate.cells == record.cells and record.width > 1
    return is_repeat or candidate.width >= max(record.width, 3)


def no_header(records: Sequence[Record], selection: Selection, unit: str) -> str:
    """Says what is wrong with the record that looks most like a header."""
    likeliest = min(records, key=lambda each: (-each.width, each.line), default=Record(1, []))
    return (
        f"{unit} {likeliest.line} {likeliest.fault or selection.complaint(likeliest.cells)}. "
        f"The header must be within the first {limits.HEADER_LINES} {unit.lower()}s."
    )


class Header:
    def __init__(
        self, record: Record, places: Sequence[int], selection: Selection, *, width: int = 0
    ) -> None:
        """`width` is that of the widest row, if it is known."""
        self.line, self.cells, self.places = record.line, record.cells, places
        width = max(width, *(index for index, name in enumerate(self.cells, 1) if name))
        check_width(width)
        names = self.cells[:width] + [""] * (width - len(self.cells))
        self.columns = distinct([name or "unnamed" for name in names])
        self._selection, self._keys = selection, [self.columns[index] for index in places]
        self._names = _placed_names(self.cells)
        self._longest = 2 * max(map(len, self.cells))  # of a cell that is worth comparing

    def is_repeated_in(self, cells: list[str], place: str) -> bool:
        """As on each page of a report, or where two files were joined."""
        if len(self.columns) == 1 or any(len(cell) > self._longest for cell in cells):
            return False
        names = _placed_names(cells)
        is_moved = names != self._names and sorted(names.values()) == sorted(self._names.values())
        if is_moved and len(names) > 1:
            raise InvalidRequestError(
                f"{place} repeats the header with its columns in other places. Put the table "
                "that starts there in a file of its own."
            )
        return names == self._names

    def row(self, line: int, cells: list[str], fault: str) -> Row:
        cells = cells + [""] * (len(self.columns) - len(cells))
        fields = dict(zip(self.columns, cells, strict=False))
        return self._selection.row(line, fields, self._keys, fault)

    def notes(self, unit: str) -> list[str]:
        note = f"{unit} {self.line} is the header, and what is above it is passed over."
        return [note] if self.line > 1 else []


def _placed_names(cells: Sequence[str]) -> dict[int, str]:
    return {place: folded(cell) for place, cell in enumerate(cells) if cell}
