"""Pictures and sounds in requests. They come whole: no address is fetched or opened."""

import base64
import re

from inferry.core.errors import InvalidRequestError, quote
from inferry.tasks.vision import Images

SAMPLE_IMAGE = (
    "data:image/gif;base64,R0lGODdhAQABAIAAAAtyhQAAACwAAAAAAQABAAACAkQBADs="  # one blue pixel
)

_ADDRESS = re.compile(r"data:\S*,|(https?|file)://\S+\Z", re.IGNORECASE)  # never meant as text
_PREFIX = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


def images_of(given: str | list[str], name: str, *, allows_text: bool = False) -> Images:
    if not given:
        raise InvalidRequestError(f"{name} is empty.", param=name)
    images = Images.of(given, name)
    items = [
        each
        if allows_text and not _ADDRESS.match(each)
        else content_of(each, images.name_of(i), name)
        for i, each in enumerate(map(str, images.items))
    ]
    return images._replace(items=items)


def data_address(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def content_of(address: str, name: str, param: str) -> bytes:
    if not (prefix := _PREFIX.match(address)):
        raise InvalidRequestError(
            f"{name} must hold a file, as data:TYPE;base64,CONTENT, and not be {quote(address)}. "
            "The server fetches no URL and opens no path.",
            param=param,
        )
    try:
        return base64.b64decode(address[prefix.end() :])
    except ValueError as error:
        raise InvalidRequestError(f"{name} isn't valid base64: {error}.", param=param) from None
