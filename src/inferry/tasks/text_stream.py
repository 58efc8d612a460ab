"""Finding stop strings in an answer's text as it arrives."""

import re
from collections.abc import Sequence

_MARK = re.compile("[\ud800-\udfff]")
# What transformers closes up, in this order, for a tokenizer with `clean_up_tokenization_spaces`.
_GAPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# Only after one of these can a gap go on, so the text can be cut after any other character.
_INSIDE_GAPS = "".join(gap[:-1] for gap in _GAPS)


class TextStream:
    """Gives out nothing that may yet turn out to be a stop string."""

    def __init__(self, stop: Sequence[str] = (), *, closes_gaps: bool = False) -> None:
        self._spelled = self._marked = self._stop = stop
        self._closes_gaps = closes_gaps
        self._marks: dict[str, str] = {}
        self._held = self._loose = ""
        self.stop_string: str | None = None  # once one is found

    def push(self, text: str, *, special: str = "", last: bool = False) -> str:
        """Returns the text that is now certain.

        `special` is the spelling of a token that the text leaves out, and a stop string may hold.
        """
        text += special and self._mark(special)
        text = self._held + (self._close_gaps(text, last) if self._closes_gaps else text)
        end = len(text)
        # The stop string that is completed first wins, however the text was cut into pieces.
        places = ((text.find(stop), index, stop) for index, stop in enumerate(self._stop))
        if self._stop and (found := [(at + len(x), at, i) for at, i, x in places if at >= 0]):
            _, end, index = min(found)
            self.stop_string = self._spelled[index % len(self._spelled)]
        elif self._stop and not last:
            end = next((i for i in range(end) if self._begins_stop(text[i:])), end)
        self._held = text[end:]
        return _MARK.sub("", text[:end]) if self._marks else text[:end]

    def _mark(self, special: str) -> str:
        """What stands for the token meanwhile: a surrogate, which no decoded text can hold."""
        if special not in self._marks and any(special in stop for stop in self._marked):
            mark = self._marks[special] = chr(0xD800 + len(self._marks))
            self._marked = [stop.replace(special, mark) for stop in self._marked]
            self._stop = [*self._spelled, *self._marked]
        return self._marks.get(special, "")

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
