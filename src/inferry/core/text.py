"""Text as editors, shells and spreadsheets save it."""

import codecs
import re
import unicodedata

from inferry.core.errors import InvalidRequestError

SNIFFED_BYTES = 4096

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # which starts as UTF-16's does
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What UTF-16 is full of when it is read as UTF-8: control characters, and bytes that make no sense.
_ODDITIES = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f\udc80-\udcff]")
_WESTERN = re.compile(rb"[\s -~\x80\x85\x91-\x97\xa0-\xff]*")
_NATIONAL_SETS = ("gb2312", "shift_jis", "euc_kr", "big5")


class EncodingError(InvalidRequestError):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(f"Line {line} {cause}. Save it as UTF-8 text.")
        self.cause, self.line = cause, line


def decode(content: bytes) -> str:
    """Without its byte order mark."""
    encoding = encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "ignore")
        raise EncodingError(f"isn't {encoding[:6].upper().rstrip('-')}", _lines(before)) from None
    if "\0" in text:
        raise EncodingError("holds NUL bytes", _lines(text.partition("\0")[0]))
    return text


def with_line_feeds(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def encoding_of(content: bytes) -> str:
    """Judged by its start. With no mark, it is UTF-8 unless it reads well only as UTF-16."""
    head = content[:SNIFFED_BYTES]
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    # Two letters of ASCII are an ideograph in UTF-16, so a stray byte must not be enough.
    oddities = _ODDITIES.findall(head.decode(errors="surrogateescape"))
    if len(oddities) <= len(head) / 8 or _WESTERN.fullmatch(head):
        return "utf-8"
    readings = {name: _start_of(head, name) for name in ("utf-16-le", "utf-16-be")}
    # A letter with its halves swapped is an ideograph, so the letters have the casting vote.
    name, text = max(
        readings.items(), key=lambda each: _familiar(each[1]) + sum(map(str.isascii, each[1]))
    )
    return name if text and _familiar(text) >= 0.9 * len(text) else "utf-8"


def _start_of(head: bytes, encoding: str) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head, len(head) < SNIFFED_BYTES)
    except UnicodeDecodeError:
        return ""


def _familiar(text: str) -> int:
    """How many of its characters people write. Bytes that are misread give few such."""
    return sum(map(_is_familiar, text))


def _is_familiar(character: str) -> bool:
    if unicodedata.category(character) in ("Cc", "Cn", "Co"):
        return character in "\t\n\r"
    if not "\u2e80" <= character <= "\ufdff":
        return True
    return any(len(character.encode(name, "ignore")) == 2 for name in _NATIONAL_SETS)


def _lines(text: str) -> int:
    return with_line_feeds(text).count("\n") + 1
