"""A row and its answer, as a line of JSON or of a table."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from inferry.tools.files.row import Row
from inferry.tools.files.tables import unused
from inferry.tools.files.tasks import Fields

# A spreadsheet of another country splits at its own delimiter, heedless of our quotation marks.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?", re.ASCII)


class Writer(Protocol):
    def opening(self) -> bytes: ...

    def line(self, number: int, row: Row, answer: Fields) -> bytes: ...


def writer_for(file: Path | None, given: Sequence[str], added: Sequence[str]) -> Writer:
    delimiter = {".csv": ",", ".tsv": "\t"}.get(file.suffix.lower()) if file else None
    return _Table(delimiter, given, [*added, "error"]) if delimiter else _JsonLines()


class _JsonLines:
    def opening(self) -> bytes:
        return b""

    def line(self, number: int, row: Row, answer: Fields) -> bytes:
        return msgspec.json.encode({"row": number, "input": row.fields, **answer}) + b"\n"


class _Table:
    """The input's columns, and then the answer's."""

    def __init__(self, delimiter: str, given: Sequence[str], added: Sequence[str]) -> None:
        self._delimiter, self._given, self._added = delimiter, given, added

    def opening(self) -> bytes:
        names = [*self._given, *(unused(name, self._given) for name in self._added)]
        return "\ufeff".encode() + self._encode(names)  # without which Excel reads no UTF-8

    def line(self, number: int, row: Row, answer: Fields) -> bytes:
        given = [row.fields[name] for name in self._given] if len(self._given) > 1 else [row.text]
        return self._encode([*given, *(answer.get(name, "") for name in self._added)])

    def _encode(self, values: Sequence[object]) -> bytes:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self._delimiter).writerow(map(_cell, values))
        return buffer.getvalue().encode()


def _cell(value: object) -> str:
    """An apostrophe goes before whatever a spreadsheet would take for the start of a formula."""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if isinstance(value, float | list) or _NUMBER.fullmatch(text):  # a list is an embedding
        return text
    return _FORMULA.sub(r"\1'", text.replace("\0", "\ufffd"))
