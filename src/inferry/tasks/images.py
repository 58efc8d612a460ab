"""From pictures as people have them to the pixels that a model takes."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.paths import user_path
from inferry.engine.image_processing import ImageProcessing, Pixels, Size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(given: object, name: str, processing: ImageProcessing) -> Pixels:
    """`name` is what errors call it. Of an animation, the first frame is taken."""
    image = _decoded(given, name, processing.resized)
    image = image.resize(processing.resized(Size(*image.size)), processing.resample)
    width, height = processing.size
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return np.asarray(image.crop((left, top, left + width, top + height)))


def read_whole(given: object, name: str) -> Pixels:
    """For a processor that is not ours, and is taken to scale the shorter side to 1,024 at most."""
    return np.asarray(_decoded(given, name, lambda x: Size(1024, 1024 * max(x) // min(x))))


def read_tiles(given: object, name: str, processing: ImageProcessing) -> tuple[list[Pixels], int]:
    """Its parts, row by row, and then all of it. Also, how many parts a row has."""
    if not (tiling := processing.tiling):
        return [read_image(given, name, processing)], 1
    image, side = _decoded(given, name, tiling.scaled), tiling.tile_side
    image = image.resize(scaled := tiling.scaled(Size(*image.size)), processing.resample)
    across, down = tiling.grid(scaled)
    parts = []
    if across * down > 1:
        image = image.resize((across * side, down * side), processing.resample)
        corners = ((x * side, y * side) for y in range(down) for x in range(across))
        parts = [image.crop((x, y, x + side, y + side)) for x, y in corners]
    parts.append(image.resize((side, side), processing.resample))
    return list(map(np.asarray, parts)), across


def file_of(given: object, name: str) -> bytes:
    """For a picture that has to go where requests' do."""
    with _reading(name):
        if not isinstance(given, Image.Image):
            return _content(given, name)
        _in_rgb(ImageOps.exif_transpose(given)).save(stream := io.BytesIO(), "BMP")
        return stream.getvalue()


def _decoded(given: object, name: str, resize: Callable[[Size], Size]) -> Image.Image:
    with _reading(name):
        if not isinstance(given, Image.Image):  # only its header is read so far
            given = Image.open(io.BytesIO(_content(given, name)), formats=_FORMATS)
        _check_size(Size(*given.size), name, resize)
        return _in_rgb(ImageOps.exif_transpose(given))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(name, f"is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _refusal(name, f"has more pixels than the limit of {limits.IMAGE_PIXELS}") from None
    except Exception as error:  # a decoder may raise anything
        cause = getattr(error, "strerror", None) or error
        raise _refusal(name, f"can't be read: {cause}") from None


def _content(given: object, name: str) -> bytes:
    if isinstance(given, os.PathLike):
        with user_path(given).open("rb") as stream:
            given = stream.read(limits.IMAGE_BYTES + 1)
    if not isinstance(given, bytes | bytearray):
        advice = "For a file, give a pathlib.Path"
        raise _refusal(name, f"must be a Path, bytes or a PIL image, not {quote(given)}. {advice}")
    if len(given) > limits.IMAGE_BYTES:
        raise _refusal(name, f"is over the limit of {limits.IMAGE_BYTES} bytes")
    return bytes(given)


def _check_size(size: Size, name: str, resize: Callable[[Size], Size]) -> None:
    shape, limit = f"is {size.width} by {size.height} pixels", limits.IMAGE_PIXELS
    if not 1 <= size.width * size.height <= limit:
        raise _refusal(name, f"{shape}, and must have from 1 to {limit}")
    resized = resize(size)
    if resized.width * resized.height > limit:
        raise _refusal(name, f"{shape}, which is too narrow to be resized for this model")


def _in_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it on a white page. Pillow alone would clip 16 bits, and drop alpha."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image.convert("RGB")


def _refusal(name: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} {fault}.", param=name.partition("[")[0])
