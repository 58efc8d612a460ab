"""The pictures of a request to an encoder."""

import re

from inferry.core.data_urls import content_of
from inferry.core.errors import InvalidRequestError
from inferry.tasks.vision import Images

SAMPLE_IMAGE = (
    "data:image/gif;base64,R0lGODdhAQABAIAAAAtyhQAAACwAAAAAAQABAAACAkQBADs="  # one blue pixel
)

_ADDRESS = re.compile(r"data:\S*,|(https?|file)://\S+\Z", re.IGNORECASE)  # never meant as text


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
