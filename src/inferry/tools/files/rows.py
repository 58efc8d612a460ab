"""Telling what kind of file the input is, and opening it."""

import io
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from inferry.core.errors import InvalidRequestError, missing_extra
from inferry.tools.files.columns import Selection, folded
from inferry.tools.files.objects import read_objects
from inferry.tools.files.row import FileFormat, FileLayout, Line, Rows
from inferry.tools.files.tables import Table
from inferry.tools.files.text_files import TextFile
from inferry.tools.files.workbooks import AS_CSV, read_workbook

_FORMATS = dict.fromkeys([".csv", ".tsv"], FileFormat.csv)
_FORMATS |= dict.fromkeys([".jsonl", ".ndjson", ".json"], FileFormat.jsonl)
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_PARQUET = b"PAR1\x15"
_BINARY_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".parquet", ".pq")
_UNPACKERS = {
    b"\x1f\x8b": "zcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"\xfd7zXZ": "xzcat",
    b"BZh91AY&SY": "bzcat",
}


def read_rows(stream: io.BufferedReader, name: str, layout: FileLayout) -> Rows:
    """Blank lines and empty rows are no rows."""
    start = stream.peek()
    if tool := next((x for magic, x in _UNPACKERS.items() if start.startswith(magic)), None):
        raise InvalidRequestError(f"{name} is compressed. Unpack it, or pipe it in from {tool}.")
    if start.startswith(_WORKBOOKS):
        if sys.version_info < (3, 11):  # whose python-calamine reads #N/A as an empty cell
            raise InvalidRequestError(f"{name} is a workbook, which needs Python 3.11. {AS_CSV}")
        _check_binary(stream, f"{name} is a workbook", layout, "python_calamine")
        return read_workbook(stream, name, layout)
    if layout.sheet is not None:
        raise InvalidRequestError(f"--sheet is for a workbook, which {name} is not.")
    if start.startswith(_PARQUET):
        _check_binary(stream, f"{name} is Parquet", layout, "pyarrow")
        from inferry.tools.files.parquet_input import read_parquet

        return read_parquet(stream, name, layout)
    return _read_text(TextFile(stream, name, layout.encoding), name, layout)


def _check_binary(stream: io.BufferedReader, what: str, layout: FileLayout, module: str) -> None:
    if layout.format or layout.quoting:
        raise InvalidRequestError(f"{what}, so --input-format and --quoting are of no use.")
    if not stream.seekable():
        raise InvalidRequestError(f"{what}, which can't be read from a pipe. Give --input FILE.")
    if not find_spec(module):
        raise missing_extra(f"{what}, and reading it", "tables")


def _read_text(file: TextFile, name: str, layout: FileLayout) -> Rows:
    selection = Selection(layout)
    kind = layout.format or _FORMATS.get(Path(name).suffix.lower())
    may_be_json = kind is FileFormat.jsonl or (kind is None and bool(selection.wanted))
    if may_be_json and file.starts_like_list:
        return read_objects(file.elements(), selection, file.count_lines)
    first, lines = _peek(file.lines())
    if not first and kind is not FileFormat.jsonl:
        kind, selection = FileFormat.lines, Selection(FileLayout())
    if kind is FileFormat.jsonl or (may_be_json and first.startswith("{")):
        if first == "{":
            raise InvalidRequestError(
                f"{name} is one JSON object. Give a list of objects, or an object on each "
                "line. `jq .KEY` takes the list out of an object."
            )
        return read_objects(lines, selection, file.count_lines)
    needs_columns = any(not selection.template or folded(x) != "text" for x in selection.wanted)
    if kind is FileFormat.csv or (kind is None and needs_columns):
        table = Table(lines, layout, is_tsv=name.lower().endswith(".tsv"))
        notes = table.header.notes("Line")
        return Rows(iter(table), table.header.columns, file.count_lines, notes=notes)
    if needs_columns:
        mend = "A template calls each {text}" if selection.template else "Leave out --column"
        raise InvalidRequestError(f"Lines have no columns. {mend}.")
    if kind is None and name.lower().endswith(_BINARY_SUFFIXES):
        raise InvalidRequestError(
            f"{name} is neither a workbook nor Parquet, despite its name. Open it and save it "
            "again, or if it is text, give its --input-format."
        )
    keys = ["text"] * max(1, len(selection.wanted))
    rows = (
        selection.row(line.number, {"text": line.text.strip()}, keys, line.fault)
        for line in lines
        if line.text.strip() or line.fault
    )
    return Rows(rows, ["text"], file.count_lines)


def _peek(lines: Iterator[Line]) -> tuple[str, Iterator[Line]]:
    """The first text that isn't blank, and all the lines."""
    head = []
    for line in lines:
        head.append(line)
        if line.text.strip():
            break
    return (head[-1].text.strip() if head else ""), chain(head, lines)
