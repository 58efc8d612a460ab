"""Files inside requests. They come whole: no address is fetched or opened."""

import base64
import re

from inferry.core.errors import InvalidRequestError, quote

_PREFIX = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


def data_address(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def content_of(address: str, name: str, param: str) -> bytes:
    if not (prefix := _PREFIX.match(address)):
        raise InvalidRequestError(
            f"{name} must hold a file, as data:TYPE;base64,CONTENT, and not be {quote(address)}. "
            "The server fetches no URL and opens no path.",
            param=param,
        )
    return from_base64(address[prefix.end() :], name, param)


def from_base64(text: str, name: str, param: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise InvalidRequestError(f"{name} isn't valid base64: {error}.", param=param) from None
