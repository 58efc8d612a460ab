"""Guessing that a sequence goes on as it did the last time that it ended like this."""

import sys
from collections.abc import Iterable

from inferry.engine.speculation.guesses import Guess, Kind

# By the length of the match: 1, 2, up to 4, 8 and 16 tokens, and longer.
_KINDS = [Kind(chance) for chance in (0.2, 0.4, 0.6, 0.8, 0.9, 0.96)]
_LONGEST_SEARCHED = 8  # a longer match is as good as unique
_COPYING = 4  # a match this long is taken for a passage that is being copied


class Lookup:
    """The longest ending of some tokens that also occurs earlier in them.

    Each token is kept as a character, so that a search is one call, and a copy costs nothing.
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = "".join(map(_character, tokens))
        self._next = self._length = 0  # where the earlier occurrence ends, and how long it is
        self._copied_to = len(self._text)
        self._search(_LONGEST_SEARCHED)

    def guess(self) -> Guess | None:
        if not self._length:
            return None
        kind = _KINDS[min((self._length - 1).bit_length(), len(_KINDS) - 1)]
        return Guess(ord(self._text[self._next]), kind)

    def append(self, token: int) -> None:
        self._text += _character(token)
        if self._length and self._text[self._next] == self._text[-1]:
            self._next, self._length = self._next + 1, self._length + 1
            if self._length >= _COPYING:
                self._copied_to = self._next
        else:
            self._search(min(self._length + 1, _LONGEST_SEARCHED))

    def _search(self, longest: int) -> None:
        """After an edit, a copy goes on near where it left off. Otherwise the latest is best."""
        text, end = self._text, len(self._text) - 1
        self._length = 0
        for length in range(1, min(longest, end) + 1):
            ending = text[-length:]
            start = text.find(ending, max(0, self._copied_to - length), end)
            if start < 0 and (start := text.rfind(ending, 0, end)) < 0:
                return
            self._next, self._length = start + length, length


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
