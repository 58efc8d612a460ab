"""A row of a file, and what is known about the file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple

from inferry.core.bodies import Json
from inferry.tools.files.template import Spans, Template


class FileFormat(str, Enum):
    """Of text. Workbooks and Parquet are known by their first bytes."""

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
    template: Template | None = None
    sheet: str | None = None


class Line(NamedTuple):
    number: int
    text: str
    fault: str = ""  # completes "Line 7 ..."


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    text: str
    fault: str = ""
    cells: Spans = ()  # in the text, if a template made it
    request: Json | None = None  # in place of a text: a chat, or the body of a batch's request
    unit: Literal["Line", "Row"] = "Line"
    indent: str = ""  # what was stripped from the start of the text, which still has it in `fields`

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"


@dataclass
class Rows:
    """An open file. Its rows can be read once."""

    rows: Iterator[Row]
    columns: list[str] | None  # that a table of answers repeats. With None, it repeats the text.
    count_lines: Callable[[], int | None]  # near enough for a progress bar
    kind: Literal["texts", "chats", "batch"] = "texts"
    notes: Sequence[str] = ()  # for the user, about what is passed over
    sheet: str | None = None

    def __iter__(self) -> Iterator[Row]:
        return self.rows
