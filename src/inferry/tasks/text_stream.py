"""Turning an answer's bytes into text as they arrive."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TextStream:
    """Gives out whole characters only, and nothing that may yet turn out to be a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self._stop = stop
        self._decoder = _Utf8Decoder("replace")
        self._held = ""
        self.stopped = False

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """Returns the text that is now certain."""
        text = self._held + self._decoder.decode(piece, last)
        end = len(text)
        # The stop string that is completed first wins, however the text was cut into pieces.
        if found := [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            end = min(found)[1]
        elif self._stop and not last:
            end = next((i for i in range(end) if self._begins_stop(text[i:])), end)
        self._held = text[end:]
        return text[:end]

    def _begins_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
