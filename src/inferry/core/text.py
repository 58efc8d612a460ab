"""Text as editors, shells and spreadsheets save it."""

import io
import re
from json import detect_encoding

from inferry.core.errors import InvalidRequestError, quote


class EncodingError(InvalidRequestError):
    def __init__(self, cause: str, line: int) -> None:
        super().__init__(f"Line {line} {cause}. Save it as UTF-8 text.")
        self.cause, self.line = cause, line


def decode(content: bytes, encoding: str | None = None) -> str:
    """Without its byte order mark. Unless it is named, the encoding is UTF-8, -16 or -32."""
    encoding = encoding or detect_encoding(content)
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "ignore")
        raise EncodingError(f"isn't {name_of(encoding)}", _lines(before)) from None
    if "\0" in text:
        raise EncodingError("holds NUL bytes", _lines(text.partition("\0")[0]))
    return text


def check_encoding(name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        raise InvalidRequestError(
            f"There is no encoding {quote(name)}. Give one such as cp1252, gbk or utf-16-le."
        ) from None
    return name


def name_of(encoding: str) -> str:
    return re.sub("-(SIG|LE|BE)$", "", encoding.upper())


def with_line_feeds(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def _lines(text: str) -> int:
    return with_line_feeds(text).count("\n") + 1
