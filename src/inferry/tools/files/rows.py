"""Reading lines, JSON Lines and tables, a row at a time, as people and their programs save them."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from itertools import chain
from json import detect_encoding
from pathlib import Path
from typing import Any

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.text import name_of
from inferry.tools.files.row import FileFormat, FileLayout, Line, Row, find_column, no_such_column
from inferry.tools.files.tables import Table

_FORMATS = dict.fromkeys([".csv", ".tsv"], FileFormat.csv)
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], FileFormat.jsonl)
_NOT_TEXT = {
    b"PK\3\4": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1\x15": "in Parquet's format",
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_LIST = re.compile(r'\ufeff?\s*\[\s*[{"\]]')
# Bytes that can't be decoded become a surrogate, so that they fail their own row and no other.
_MARKING = "inferry-mark"
codecs.register_error(_MARKING, lambda error: ("\udc80", error.end))


class Rows:
    """Blank lines and empty rows are no rows. `columns` are those that all the rows have."""

    def __init__(self, stream: io.BufferedReader, name: str, layout: FileLayout) -> None:
        self._stream, column = stream, layout.column
        start = stream.peek()
        if what := next((what for mark, what in _NOT_TEXT.items() if start.startswith(mark)), None):
            raise InvalidRequestError(f"{name} is {what}. Save it as CSV or text, in UTF-8.")
        encoding = layout.encoding or detect_encoding(start)
        # Kept, since a wrapper that is collected closes its stream.
        self._reader = io.TextIOWrapper(stream, encoding, _MARKING)
        self.columns, self.header_line = ["text"], 0
        kind = layout.format or _FORMATS.get(Path(name).suffix.lower())
        may_be_json = kind is FileFormat.jsonl or (kind is None and column is not None)
        if may_be_json and _LIST.match(start.decode(encoding, "ignore")):
            self._rows = _objects(self._elements(name), column)
            return
        lines = self._lines()
        head = []
        for line in lines:
            head.append(line)
            if line.text.strip():
                break
        first = head[-1].text.strip() if head else ""
        guess = (
            FileFormat.lines
            if column is None
            else FileFormat.jsonl
            if first[:1] == "{"
            else FileFormat.csv
        )
        kind, lines = kind or guess, chain(head, lines)
        if kind is FileFormat.csv and first:
            table = Table(lines, layout, is_tsv=name.lower().endswith(".tsv"))
            self.columns, self.header_line = table.columns, table.header_line
            self._rows = iter(table)
        elif kind is FileFormat.jsonl:
            if first == "{":
                raise InvalidRequestError(
                    f"{name} is one JSON object. Give a list of objects, or an object on each "
                    "line. `jq .KEY` takes the list out of an object."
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

    def _lines(self) -> Iterator[Line]:
        reader, limit = self._reader, limits.ROW_CHARACTERS
        for number, text in enumerate(iter(lambda: reader.readline(limit + 1), ""), 1):
            # Files that were joined with `cat` have a mark at each seam.
            text = text.removeprefix("\ufeff").removesuffix("\x1a")
            if len(text) > limit and text[-1] != "\n":
                while (rest := reader.readline(limit)) and rest[-1] != "\n":
                    pass
                yield Line(number, "\n", f"is longer than the limit of {limit} characters")
            else:
                yield self._checked(number, text)

    def _elements(self, name: str) -> Iterator[Line]:
        """Those of a JSON list, each with the number of the line that it begins on."""
        text = self._reader.read(limits.JSON_FILE_CHARACTERS + 1).removeprefix("\ufeff")
        if len(text) > limits.JSON_FILE_CHARACTERS:
            raise InvalidRequestError(
                f"{name} is a JSON list of over {limits.JSON_FILE_CHARACTERS} characters. "
                "`jq -c '.[]'` turns it into JSON Lines, which may be of any length."
            )
        if undecoded := _UNDECODED.search(text):
            line = self._checked(text.count("\n", 0, undecoded.start()) + 1, undecoded[0])
            raise InvalidRequestError(f"Line {line.number} {line.fault}.")
        try:
            elements = msgspec.json.decode(text, type=list[msgspec.Raw])
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{name} is not a JSON list: {error}.") from None

        def located() -> Iterator[Line]:
            number, counted, end = 1, 0, text.index("[") + 1
            for element in (bytes(each).decode() for each in elements):
                begin = text.index(element, end)
                number += text.count("\n", counted, begin)
                counted, end = begin, begin + len(element)
                yield Line(number, element)

        return located()

    def _checked(self, number: int, text: str) -> Line:
        if not _UNDECODED.search(text):
            return Line(number, text)
        cause = "holds NUL bytes" if "\0" in text else f"isn't {name_of(self._reader.encoding)}"
        fault = f"{cause}. Save the file as UTF-8, or give its --encoding"
        return Line(number, _UNDECODED.sub("\ufffd", text), fault)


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
