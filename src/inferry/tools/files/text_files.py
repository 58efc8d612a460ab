"""A file's text, a line at a time, where bytes that can't be decoded spoil only their own line."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from json import detect_encoding

import msgspec

from inferry.core import limits
from inferry.core.errors import InvalidRequestError
from inferry.core.text import name_of
from inferry.tools.files.row import Line

_UNDECODED = re.compile("[\0\ud800-\udfff]")
_STRING_OR_NAN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?)|NaN')
_LIST = re.compile(r'\ufeff?\s*\[\s*[{"\]]')
# Bytes that can't be decoded become a surrogate, so that they fail their own row and no other.
_MARKING = "inferry-mark"
codecs.register_error(_MARKING, lambda error: ("\udc80", error.end))


def with_nulls(text: str) -> str:
    """JSON has no NaN, but that is what Python writes for a data frame's missing value."""
    return _STRING_OR_NAN.sub(lambda found: found[1] or "null", text) if "NaN" in text else text


class TextFile:
    def __init__(self, stream: io.BufferedReader, name: str, encoding: str | None) -> None:
        self._stream, self._name, start = stream, name, stream.peek()
        encoding = encoding or detect_encoding(start)
        self._reader = io.TextIOWrapper(stream, encoding, _MARKING)
        self.starts_like_list = bool(_LIST.match(start.decode(encoding, "ignore")))

    def count_lines(self) -> int | None:
        """A pipe's can't be known."""
        if not self._stream.seekable():
            return None
        descriptor, step = self._stream.fileno(), 1 << 20
        starts = range(0, os.fstat(descriptor).st_size, step)
        return sum(os.pread(descriptor, step, start).count(b"\n") for start in starts) or None

    def lines(self) -> Iterator[Line]:
        reader, limit = self._reader, limits.ROW_CHARACTERS
        for number, text in enumerate(iter(lambda: reader.readline(limit + 1), ""), 1):
            # Files that were joined with `cat` have a mark at each seam.
            text = text.removeprefix("\ufeff").removesuffix("\x1a")
            if len(text) > limit and text[-1] != "\n":
                while (rest := reader.readline(limit)) and rest[-1] != "\n":
                    pass
                yield Line(number, "\n", f"is longer than the limit of {limit} characters")
            else:
                yield self._checked(number, text)

    def elements(self) -> Iterator[Line]:
        """Those of a JSON list, each with the number of the line that it begins on."""
        text = self._reader.read(limits.JSON_FILE_CHARACTERS + 1).removeprefix("\ufeff")
        if len(text) > limits.JSON_FILE_CHARACTERS:
            raise InvalidRequestError(
                f"{self._name} is a JSON list of over {limits.JSON_FILE_CHARACTERS} characters. "
                "`jq -c '.[]'` turns it into JSON Lines, which may be of any length."
            )
        if undecoded := _UNDECODED.search(text):
            line = self._checked(text.count("\n", 0, undecoded.start()) + 1, undecoded[0])
            raise InvalidRequestError(f"Line {line.number} {line.fault}.")
        text = with_nulls(text)
        try:
            elements = msgspec.json.decode(text, type=list[msgspec.Raw])
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"{self._name} is not a JSON list: {error}.") from None

        def located() -> Iterator[Line]:
            number, counted, end = 1, 0, text.index("[") + 1
            for element in (bytes(each).decode() for each in elements):
                begin = text.index(element, end)
                number += text.count("\n", counted, begin)
                counted, end = begin, begin + len(element)
                yield Line(number, element)

        return located()

    def _checked(self, number: int, text: str) -> Line:
        if not _UNDECODED.search(text):
            return Line(number, text)
        cause = "holds NUL bytes" if "\0" in text else f"isn't {name_of(self._reader.encoding)}"
        fault = f"{cause}. Save the file as UTF-8, or give its --encoding"
        return Line(number, _UNDECODED.sub("\ufffd", text), fault)
