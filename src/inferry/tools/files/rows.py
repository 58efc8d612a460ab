"""Reading lines, JSON Lines and tables, a row at a time, as people and their programs save them."""

import io
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.text import SNIFFED_BYTES, encoding_of
from inferry.tools.files.row import Format, Line, Row, find_column, no_such_column
from inferry.tools.files.tables import Table

_FORMATS = dict.fromkeys([".csv", ".tsv"], Format.csv)
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], Format.jsonl)
_NOT_TEXT = {
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1\x15": "in Parquet's format",
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")


class Rows:
    """Blank lines and empty rows are no rows. `columns` are those that all the rows have."""

    def __init__(
        self, stream: io.BufferedReader, name: str, given: Format | None, column: str | None
    ) -> None:
        self._stream = stream
        lines = self._lines(name)
        head = []
        for line in lines:
            head.append(line)
            if line.text.strip():
                break
        first = head[-1].text.strip() if head else ""
        guess = Format.lines if column is None else Format.jsonl if first[:1] == "{" else Format.csv
        kind = given or _FORMATS.get(Path(name).suffix.lower(), guess)
        self.columns, self.header_line = ["text"], 0
        lines = chain(head, lines)
        if kind is Format.csv and first:
            table = Table(lines, column)
            self.columns, self.header_line = table.columns, table.header_line
            self._rows = iter(table)
        elif kind is Format.jsonl:
            if first[:1] == "[" or first == "{":
                raise InvalidRequestError(
                    f"{name} is one JSON document, and JSON Lines has an object on each line. "
                    "`jq -c '.[]'` turns a list into that."
                )
            self._rows = _objects(lines, column)
        elif column is not None and first:
            raise InvalidRequestError("--column is for CSV and JSON Lines. Lines have no columns.")
        else:
            self._rows = (_plain(line) for line in lines if line.text.strip() or line.fault)

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def count_lines(self) -> int | None:
        """Near enough for a progress bar. A pipe's can't be known."""
        if not self._stream.seekable():
            return None
        descriptor, step = self._stream.fileno(), 1 << 20
        starts = range(0, os.fstat(descriptor).st_size, step)
        return sum(os.pread(descriptor, step, start).count(b"\n") for start in starts) or None

    def _lines(self, name: str) -> Iterator[Line]:
        head = self._stream.peek(SNIFFED_BYTES)
        if kind := next((kind for mark, kind in _NOT_TEXT.items() if head.startswith(mark)), None):
            raise InvalidRequestError(f"{name} is {kind}. Save it as CSV or text, in UTF-8.")
        encoding = encoding_of(head)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        # Kept, since a wrapper that is collected closes its stream.
        self._reader = reader = io.TextIOWrapper(self._stream, encoding, errors)
        limit = limits.ROW_CHARACTERS
        for number, text in enumerate(iter(lambda: reader.readline(limit + 1), ""), 1):
            # Files that were joined with `cat` have a mark at each seam.
            text, fault = text.removeprefix("\ufeff").removesuffix("\x1a"), ""
            if len(text) > limit and text[-1] != "\n":
                while (rest := reader.readline(limit)) and rest[-1] != "\n":
                    pass
                text, fault = "\n", f"is longer than the limit of {limit} characters"
            elif _UNDECODED.search(text):
                cause = "holds NUL bytes" if "\0" in text else "isn't UTF-8"
                text, fault = _UNDECODED.sub("\ufffd", text), f"{cause}. Save the file as UTF-8"
            yield Line(number, text, fault)


def _plain(line: Line) -> Row:
    text = line.text.strip()
    return Row(line.number, {"text": text}, text, line.fault)


def _objects(lines: Iterator[Line], column: str | None) -> Iterator[Row]:
    for line in lines:
        if line.fault:
            yield _plain(line)
        elif line.text.strip():
            try:
                yield _object(line, column)
            except InvalidRequestError as error:
                yield _plain(line)._replace(fault=str(error).rstrip("."))


def _object(line: Line, column: str | None) -> Row:
    try:
        value: Any = msgspec.json.decode(line.text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"isn't JSON: {error}") from None
    fields = {column or "text": value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        raise InvalidRequestError(f"must be an object or a string, not {quote(value)}")
    names = list(fields)
    if (index := find_column(names, column)) is None:
        return Row(line.number, fields, "", no_such_column(names, column))
    if not isinstance(text := fields[names[index]], str):
        return Row(line.number, fields, "", f"has {quote(text)} as its text, which is no string")
    return Row(line.number, fields, text.strip())
