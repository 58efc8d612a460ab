"""Reading a text that is still arriving."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text


class EndOfTextError(Exception):
    pass


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # that is still to be read
        self.is_whole = False

    def until(
        self, markers: Sequence[str], use: Callable[[str], object] = len, *, trims: bool = False
    ) -> Reading[str]:
        """Passes on the text before the first marker, and reads and returns the marker.

        `trims` drops the white space before it.
        """
        while not (found := [(at, x) for x in markers if (at := self.text.find(x)) >= 0]):
            certain = self.text if self.is_whole else _without_start_of(markers, self.text)
            holds_spaces = trims and markers and not self.is_whole
            use(self.take(len(certain.rstrip() if holds_spaces else certain)))
            yield from self._more()
        at, marker = min(found)
        before = self.take(at)
        use(before.rstrip() if trims else before)
        return self.take(len(marker))

    def before(self, markers: Sequence[str]) -> Reading[str]:
        """Reads the first marker, and returns the text before it."""
        pieces: list[str] = []
        yield from self.until(markers, pieces.append)
        return "".join(pieces)

    def word(self, end: re.Pattern[str]) -> Reading[str]:
        """The text before a character that is left unread."""
        while not (found := end.search(self.text)):
            yield from self._more()
        return self.take(found.start())

    def next_character(self) -> Reading[str]:
        """It is left unread."""
        while not self.text:
            yield from self._more()
        return self.text[0]

    def peek(self, starts: Sequence[str]) -> Reading[bool]:
        """Whether the text goes on with one of these."""
        while not self.text.startswith(tuple(starts)):
            if self.is_whole or not any(start.startswith(self.text) for start in starts):
                return False
            yield
        return True

    def skip(self, *starts: str) -> Reading[bool]:
        if is_there := (yield from self.peek(starts)):
            self.take(len(next(filter(self.text.startswith, starts))))
        return is_there

    def skip_spaces(self) -> Reading[None]:
        while not (text := self.text.lstrip()):
            yield from self._more()
        self.text = text

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def _more(self) -> Reading[None]:
        if self.is_whole:
            raise EndOfTextError
        yield


def _without_start_of(markers: Sequence[str], text: str) -> str:
    """Without an ending that may turn out to be one of the markers."""
    first = max(0, len(text) - max(map(len, markers), default=0))
    starts = (i for i in range(first, len(text)) if any(x.startswith(text[i:]) for x in markers))
    return text[: next(starts, len(text))]
