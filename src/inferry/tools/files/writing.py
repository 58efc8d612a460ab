"""A row and its answer, as a line of JSON or of a table."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from inferry.core.bodies import Json
from inferry.tools.files.columns import as_text, distinct
from inferry.tools.files.row import Row

DELIMITERS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet of another country splits at its own delimiter, heedless of our quotation marks.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?", re.ASCII)


class Writer(Protocol):
    def opening(self) -> bytes: ...

    def line(self, number: int, row: Row, answer: Json) -> bytes: ...


def writer_for(file: Path | None, given: Sequence[str] | None, added: Sequence[str]) -> Writer:
    delimiter = DELIMITERS.get(file.suffix.lower()) if file else None
    return _Table(delimiter, given, [*added, "error"]) if delimiter else JsonLines()


class JsonLines:
    def opening(self) -> bytes:
        return b""

    def line(self, number: int, row: Row, answer: Json) -> bytes:
        return msgspec.json.encode({"row": number, "input": row.fields, **answer}) + b"\n"


class _Table:
    """The input's columns, or else its text, and then the answer's."""

    def __init__(self, delimiter: str, given: Sequence[str] | None, added: Sequence[str]) -> None:
        self._delimiter, self._given, self._added = delimiter, given, added

    def opening(self) -> bytes:
        given = ["text"] if self._given is None else self._given
        names = [*given, *distinct(self._added, given)]
        return "\ufeff".encode() + self._encode(names)  # without which Excel reads no UTF-8

    def line(self, number: int, row: Row, answer: Json) -> bytes:
        given = [row.indent + row.text] if self._given is None else map(row.fields.get, self._given)
        return self._encode([*given, *map(answer.get, self._added)])

    def _encode(self, values: Sequence[object]) -> bytes:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter).writerow(map(_cell, values))
        return buffer.getvalue().encode()


def _cell(value: object) -> str:
    """An apostrophe goes before whatever a spreadsheet would take for the start of a formula."""
    text = as_text(value)
    is_vector = isinstance(value, list) and all(isinstance(each, float) for each in value)
    is_finite = isinstance(value, float) and math.isfinite(value)
    if is_finite or is_vector or _NUMBER.fullmatch(text):
        return text
    return _FORMULA.sub(r"\1'", text.replace("\0", "\ufffd"))
