"""What a checkpoint's `preprocessor_config.json` says to do to a picture."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config

PROCESSOR_FILE = "preprocessor_config.json"

_LONGEST_SIDE = 4096
_BILINEAR, _BICUBIC = 2, 3  # as Pillow numbers its filters, up to 5
_VIT = {"size": 224, "resample": _BILINEAR, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_BIT = {
    "size": 224,
    "resample": _BICUBIC,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# By the start of a processor's class: its defaults, and whether a size of one number is a square's.
_PROCESSORS: dict[str, tuple[dict[str, Any], bool]] = {
    "ViT": (_VIT, True),
    "Siglip": ({**_VIT, "resample": _BICUBIC}, True),
    "Bit": (_BIT, False),
    "CLIP": (_BIT, False),
}
_USUAL_PROCESSORS = {"vit": "ViT", "dinov2": "Bit", "clip": "CLIP", "siglip": "Siglip"}

Pixels = NDArray[np.uint8]  # [height, width, 3]


class Size(NamedTuple):
    width: int
    height: int


def takes_images(config: Config) -> bool:
    return config.get("model_type", str) in _USUAL_PROCESSORS


def has_text_tower(config: Config) -> bool:
    return config.get("model_type", str) in ("clip", "siglip")


@dataclass(frozen=True)
class ImageProcessing:
    """A picture is resized, cropped about its centre, and then scaled channel by channel."""

    resize: Size | int  # one number is that of the shorter side
    resample: int
    size: Size  # at the end
    scales: NDArray[np.float32]
    offsets: NDArray[np.float32]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ImageProcessing":
        given = Config(checkpoint.settings(PROCESSOR_FILE), PROCESSOR_FILE)
        if not given.fields:
            raise LoadError(f"{checkpoint.path} lacks {PROCESSOR_FILE}. Save its processor there.")
        given = given.renamed(image_processor_type="feature_extractor_type")
        usual = _USUAL_PROCESSORS[checkpoint.config.get("model_type", str)]
        name = given.get("image_processor_type", str, usual)
        if not (kind := next(filter(name.startswith, _PROCESSORS), None)):
            given.refuse("image_processor_type", f"It implements {', '.join(_PROCESSORS)}.")
        defaults, is_square = _PROCESSORS[kind]
        config = given.with_defaults(**defaults)
        config.expect(do_resize=True, do_pad=False)

        resize = _read_size(config, "size", is_square=is_square)
        crops = config.get("do_center_crop", bool, False)
        size = _read_size(config, "crop_size", is_square=True) if crops else resize
        if not isinstance(size, Size):
            config.refuse("size", "Pictures must all end up with one height and width.")
        if (resample := config.get("resample", int)) not in range(6):
            config.refuse("resample")

        rescales = config.get("do_rescale", bool, True)
        scale = config.positive("rescale_factor", 1 / 255) if rescales else 1
        mean, deviation = np.zeros(3, np.float32), np.ones(3, np.float32)
        if config.get("do_normalize", bool, True):
            mean, deviation = (_read_channels(config, x) for x in ("image_mean", "image_std"))
        if not deviation.all():
            config.refuse("image_std")
        return cls(resize, resample, size, np.float32(scale) / deviation, -mean / deviation)

    def resized(self, size: Size) -> Size:
        """Before the crop."""
        if isinstance(self.resize, Size):
            return self.resize
        return Size(*(self.resize * side // min(size) for side in size))

    def patches(self, pixels: Pixels, side: int) -> NDArray[np.float32]:
        """A row for each square, in reading order, with its values by channel, row and column."""
        down, across = self.size.height // side, self.size.width // side
        grid = pixels[: down * side, : across * side].reshape(down, side, across, side, 3)
        values = grid.transpose(0, 2, 4, 1, 3).reshape(down * across, 3, -1)
        scaled = values * self.scales[:, None] + self.offsets[:, None]
        return scaled.reshape(down * across, -1)


def _read_size(config: Config, name: str, *, is_square: bool) -> Size | int:
    given = config.fields.get(name)
    if not isinstance(given, dict):
        given = {"height": given, "width": given} if is_square else {"shortest_edge": given}
    sides = {key: side for key, side in given.items() if side is not None}
    if not all(type(side) is int and 1 <= side <= _LONGEST_SIDE for side in sides.values()):
        raise LoadError(
            f"{config.name} has {name} = {quote(given)}, not sides from 1 to {_LONGEST_SIDE}."
        )
    if sides.keys() == {"shortest_edge"}:
        return int(sides["shortest_edge"])
    if sides.keys() != {"height", "width"}:
        config.refuse(name)
    return Size(**sides)


def _read_channels(config: Config, name: str) -> NDArray[np.float32]:
    given = config.fields[name]
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(type(each) in (int, float) for each in values):
        raise LoadError(f"{config.name} has {name} = {quote(given)}, not three numbers.")
    return np.array(values, np.float32)
