"""A prompt with places for a row's cells."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote

if TYPE_CHECKING:  # the process that reads a workbook has no use for numpy
    from inferry.tasks.tokenizer import Tokenizer

Spans = Sequence[tuple[int, int]]

BRACES_HINT = "For a brace that is only text, write {{ or }}"
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_ZERO_WIDTH_SPACE = "\u200b"


class Template:
    """Unlike in `str.format`, all that stands between braces is a name: `{Price.net: EUR}`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._literals, self._places, end = [""], list[str](), 0
        for found in _BRACES.finditer(source):
            self._literals[-1] += source[end : found.start()]
            end = found.end()
            if found[0] in ("{{", "}}"):
                self._literals[-1] += found[0][0]
            elif name := (found[1] or "").strip():
                self._places.append(name)
                self._literals.append("")
            else:
                raise InvalidRequestError(
                    f"The template has {quote(found[0])} at character {found.start() + 1}, which "
                    f"names no column. {BRACES_HINT}."
                )
        self._literals[-1] += source[end:]
        self.names = [*dict.fromkeys(self._places)]

    def fill(self, cells: Mapping[str, str]) -> tuple[str, Spans]:
        """The prompt, and where in it each cell begins and ends."""
        if sum(len(cells[name]) for name in self._places) > limits.ROW_CHARACTERS:
            raise InvalidRequestError(
                f"gives a prompt over the limit of {limits.ROW_CHARACTERS} characters"
            )
        text, spans = self._literals[0], []
        for name, literal in zip(self._places, self._literals[1:], strict=True):
            spans.append((len(text), len(text) + len(cells[name])))
            text += cells[name] + literal
        return text, spans


def with_plain_cells(text: str, cells: Spans, tokenizer: "Tokenizer") -> str:
    """Breaks each special token that a cell helps to spell, so that it is read as text.

    Otherwise a cell could end the user's turn and begin the system's. The template's own special
    tokens stay as they are.
    """
    cuts = set()
    for token in tokenizer.specials_in(text) if cells else ():
        spelling = tokenizer.piece(token).decode()
        for found in re.finditer(f"(?={re.escape(spelling)})", text):
            start, end = found.start(), found.start() + len(spelling)
            if any(start < cell_end and cell_start < end for cell_start, cell_end in cells):
                cuts.add(start + 1)
    edges = sorted(cuts)
    pieces = zip([0, *edges], [*edges, len(text)], strict=True)
    return _ZERO_WIDTH_SPACE.join(text[start:end] for start, end in pieces)
