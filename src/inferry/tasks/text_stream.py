"""Turning an answer's bytes into text as they arrive."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
# What transformers closes up, in this order, for a tokenizer with `clean_up_tokenization_spaces`.
_GAPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Only after one of these can a gap go on, so the text can be cut after any other character.
_INSIDE_GAPS = "".join(gap[:-1] for gap in _GAPS)


class TextStream:
    """Gives out whole characters only, and nothing that may yet turn out to be a stop string."""

    def __init__(self, stop: Sequence[str] = (), *, closes_gaps: bool = False) -> None:
        self._stop, self._closes_gaps = stop, closes_gaps
        self._decoder = _Utf8Decoder("replace")
        self._held = self._loose = ""
        self.stopped = False

    def push(self, piece: bytes, *, last: bool = False) -> str:
        """Returns the text that is now certain."""
        text = self._decoder.decode(piece, last)
        text = self._held + (self._close_gaps(text, last) if self._closes_gaps else text)
        end = len(text)
        # The stop string that is completed first wins, however the text was cut into pieces.
        if found := [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            end = min(found)[1]
        elif self._stop and not last:
            end = next((i for i in range(end) if self._begins_stop(text[i:])), end)
        self._held = text[end:]
        return text[:end]

    def _close_gaps(self, text: str, last: bool) -> str:
        text = self._loose + text
        end = text.find(" ", len(text.rstrip(_INSIDE_GAPS)))
        if last or end < 0:
            end = len(text)
        text, self._loose = text[:end], text[end:]
        for gap in _GAPS:
            text = text.replace(gap, gap.strip())
        return text

    def _begins_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
