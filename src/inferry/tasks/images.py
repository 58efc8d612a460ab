"""From pictures as people have them to the pixels that a model takes."""

from __future__ import annotations

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.engine.image_processing import ImageProcessing, Pixels, Size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def read_image(given: object, name: str, processing: ImageProcessing) -> Pixels:
    """`name` is what errors call it. Of an animation, the first frame is taken."""
    try:
        image = _opened(given, name)
        _check_size(Size(*image.size), name, processing)
        image = _in_rgb(ImageOps.exif_transpose(image))
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        raise _refusal(name, f"is in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise _refusal(name, f"has more pixels than the limit of {limits.IMAGE_PIXELS}") from None
    except Exception as error:  # a decoder may raise anything
        cause = getattr(error, "strerror", None) or error
        raise _refusal(name, f"can't be read: {cause}") from None
    image = image.resize(processing.resized(Size(*image.size)), processing.resample)
    width, height = processing.size
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return np.asarray(image.crop((left, top, left + width, top + height)))


def _opened(given: object, name: str) -> Image.Image:
    """Only its header is read."""
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, os.PathLike):
        with Path(given).expanduser().open("rb") as stream:
            given = stream.read(limits.IMAGE_BYTES + 1)
    if not isinstance(given, bytes | bytearray):
        advice = "For a file, give a pathlib.Path"
        raise _refusal(name, f"must be a Path, bytes or a PIL image, not {quote(given)}. {advice}")
    if len(given) > limits.IMAGE_BYTES:
        raise _refusal(name, f"is over the limit of {limits.IMAGE_BYTES} bytes")
    return Image.open(io.BytesIO(given), formats=_FORMATS)


def _check_size(size: Size, name: str, processing: ImageProcessing) -> None:
    shape, limit = f"is {size.width} by {size.height} pixels", limits.IMAGE_PIXELS
    if not 1 <= size.width * size.height <= limit:
        raise _refusal(name, f"{shape}, and must have from 1 to {limit}")
    resized = processing.resized(size)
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
