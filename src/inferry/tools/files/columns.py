"""Finding the columns that a prompt is made of, and making it."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

import msgspec

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, quote
from inferry.tools.files.row import FileLayout, Row
from inferry.tools.files.template import BRACES_HINT, Template

_USUAL_COLUMNS = ("text", "prompt", "input")
_OF_CHATS = ("tools", "tool_choice", "parallel_tool_calls")  # the keys beside `messages`
_NAMES_SHOWN = 20


class Selection:
    """A template's columns, the one of `--column`, or else the first that has a usual name."""

    def __init__(self, layout: FileLayout) -> None:
        self.template = layout.template
        lone = [] if layout.column is None else [layout.column]
        self.wanted = self.template.names if self.template else lone

    def find(self, names: Sequence[str]) -> list[int] | None:
        """Their places among the names, if all are there."""
        if not self.wanted:
            usual = (_index(names, each) for each in _USUAL_COLUMNS)
            return next(([index] for index in usual if index is not None), None)
        found = [index for each in self.wanted if (index := _index(names, each)) is not None]
        return found if len(found) == len(self.wanted) else None

    def keys(self, names: Sequence[str], *, lists: Iterable[str]) -> list[str]:
        """The same by name, where values have types. `lists` are those that may hold a chat."""
        if (places := self.find(names)) is not None:
            return [names[index] for index in places]
        if not self.wanted and (chats := [x for x in lists if folded(x) == "messages"]):
            return chats[:1]
        raise InvalidRequestError(self.complaint(names))

    def complaint(self, names: Sequence[str]) -> str:
        """Completes "Line 7 ...", for names that lack a column."""
        present = set(map(folded, names))
        missing = next((quote(x) for x in self.wanted if folded(x) not in present), None)
        known = ", ".join(quote(name) for name in names[:_NAMES_SHOWN] if name) or "nothing"
        mend = f"Name one in the template. {BRACES_HINT}" if self.template else None
        return (
            f"has no column {missing or 'text, prompt or input'}. It has {known}. "
            f"{mend or 'Name one with --column'}"
        )

    def row(self, line: int, fields: Json, keys: Sequence[str], fault: str = "") -> Row:
        row, values = Row(line, fields, "", fault), [fields[key] for key in keys]
        if self.template:
            return _filled(row, self.template, values)
        [value] = values
        if isinstance(value, str | None):
            text = value or ""
            return row._replace(text=text.strip(), indent=text.removesuffix(text.lstrip()))
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            return row._replace(
                request={"messages": value, **{x: fields.get(x) for x in _OF_CHATS}}
            )
        return row._replace(fault=f"has {quote(value)} as its text, which is no string")


def distinct(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Each name, or else the first of `name_2`, `name_3`... that is free."""
    known, chosen = {each.casefold() for each in taken}, []
    given = {each.casefold() for each in names}
    for name in names:
        free, number = name, 1
        while free.casefold() in known or (number > 1 and free.casefold() in given):
            number += 1
            free = f"{name}_{number}"
        known.add(free.casefold())
        chosen.append(free)
    return chosen


def check_width(count: int) -> None:
    if count > limits.COLUMNS:
        raise InvalidRequestError(f"There are {count} columns. The limit is {limits.COLUMNS}.")


def as_text(value: object) -> str:
    """Nothing for a missing value, which pandas stores as NaN, and JSON for all but a string."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and math.isinf(value):  # which JSON would write as null
        return str(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _filled(row: Row, template: Template, values: Sequence[object]) -> Row:
    cells = [as_text(value).strip() for value in values]
    try:
        text, spans = template.fill(dict(zip(template.names, cells, strict=True)))
    except InvalidRequestError as error:
        return row._replace(fault=row.fault or str(error))
    return row._replace(text=text, cells=spans) if any(cells) else row


def _index(names: Sequence[str], wanted: str) -> int | None:
    """Case, spacing and underscores matter only between names that differ in nothing else."""
    alike = [i for i, name in enumerate(names) if name == wanted]
    alike = alike or [i for i, name in enumerate(names) if folded(name) == folded(wanted)]
    if len(alike) > 1:
        raise InvalidRequestError(f"has {len(alike)} columns named {quote(wanted)}.")
    return alike[0] if alike else None
