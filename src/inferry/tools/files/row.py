"""A row of a file, and which of its columns holds the text."""

import unicodedata
from enum import Enum
from typing import Any, NamedTuple

from inferry.core.errors import InvalidRequestError, quote

_USUAL_COLUMNS = ("text", "prompt", "input")
_NAMES_SHOWN = 20


class FileFormat(str, Enum):
    lines = "lines"
    jsonl = "jsonl"
    csv = "csv"


class Quoting(str, Enum):
    """Whether a table's quotation marks enclose cells, or are part of their text."""

    csv = "csv"
    none = "none"


class FileLayout(NamedTuple):
    """What the user has said about a file. The rest is found out."""

    format: FileFormat | None = None
    column: str | None = None
    encoding: str | None = None
    quoting: Quoting | None = None


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""  # completes "Line 7 ..."


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    text: str
    fault: str = ""


def find_column(names: list[str], wanted: str | None) -> int | None:
    """Case, spacing and underscores matter only between names that differ in nothing else."""
    for candidate in _USUAL_COLUMNS if wanted is None else [wanted]:
        alike = [i for i, name in enumerate(names) if name == candidate]
        alike = alike or [i for i, name in enumerate(names) if _folded(name) == _folded(candidate)]
        if len(alike) > 1:
            raise InvalidRequestError(f"has {len(alike)} columns named {quote(candidate)}.")
        if alike:
            return alike[0]
    return None


def no_such_column(names: list[str], wanted: str | None) -> str:
    sought = "text, prompt or input" if wanted is None else quote(wanted)
    known = ", ".join(quote(name) for name in names[:_NAMES_SHOWN] if name) or "nothing"
    return f"has no column {sought}. It has {known}. Name one with --column"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
