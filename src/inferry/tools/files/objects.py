"""Rows that are JSON: texts, chats, or the requests of a file in OpenAI's batch format."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

import msgspec

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, quote
from inferry.tools.files.columns import Selection, check_width
from inferry.tools.files.row import Line, Row, Rows
from inferry.tools.files.text_files import with_nulls

_BATCH_KEYS = {"custom_id", "url"}  # a request that lacks one of them is told so


def read_objects(
    lines: Iterator[Line], selection: Selection, count_lines: Callable[[], int | None]
) -> Rows:
    """The first object that can be read says what kind of file it is."""
    decoded = (_decoded(line, selection) for line in lines if line.text.strip() or line.fault)
    head = []
    for row in islice(decoded, limits.HEADER_LINES):
        head.append(row)
        if not row.fault:
            break
    first, rows = head[-1] if head else Row(1, {}, ""), chain(head, decoded)
    sample = _selected(first, selection)
    has_body = isinstance(first.fields.get("body"), dict)
    if sample.fault and not selection.wanted and has_body and first.fields.keys() & _BATCH_KEYS:
        return Rows(map(_request, rows), None, count_lines, "batch")
    is_chat = sample.request is not None
    columns = list(first.fields) if is_chat or selection.template else None
    check_width(len(columns or ()))
    selected = (_selected(row, selection) for row in rows)
    return Rows(selected, columns, count_lines, "chats" if is_chat else "texts")


def _decoded(line: Line, selection: Selection) -> Row:
    """A line that is no object is kept as a text, with its fault."""
    text, fault = line.text.strip(), line.fault
    if not fault:
        try:
            return Row(line.number, _fields(line.text, selection), "")
        except InvalidRequestError as error:
            fault = str(error).rstrip(".")
    return Row(line.number, {"text": text}, text, fault)


def _fields(text: str, selection: Selection) -> Json:
    try:
        value = msgspec.json.decode(with_nulls(text))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"isn't JSON: {error}") from None
    if isinstance(value, str):
        return {selection.wanted[0] if selection.wanted else "text": value}
    if not isinstance(value, dict):
        raise InvalidRequestError(f"must be an object or a string, not {quote(value)}")
    return value


def _selected(row: Row, selection: Selection) -> Row:
    if row.fault:
        return row
    lists = (key for key, value in row.fields.items() if isinstance(value, list))
    try:
        keys = selection.keys(list(row.fields), lists=lists)
    except InvalidRequestError as error:
        return row._replace(fault=str(error).rstrip("."))
    return selection.row(row.line, row.fields, keys)


def _request(row: Row) -> Row:
    if row.fault:
        return row
    given = row.fields
    for key, kind in (("custom_id", str), ("url", str), ("body", dict)):
        if not isinstance(given.get(key), kind):
            what = "a string" if kind is str else "an object"
            return row._replace(fault=f"needs {what} as its {key}, not {quote(given.get(key))}")
    if str(given.get("method", "POST")).strip().upper() != "POST":
        return row._replace(fault=f"has the method {quote(given['method'])}, which must be POST")
    return row._replace(request=given["body"])
