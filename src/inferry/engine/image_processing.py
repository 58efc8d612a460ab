"""What a checkpoint's `preprocessor_config.json` says to do to a picture."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config, is_number

PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILES = PROCESSOR_FILE, "processor_config.json"  # the second may hold the first

_LONGEST_SIDE = 4096
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # as Pillow numbers its filters, up to 5
_VIT = {"size": 224, "resample": _BILINEAR, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_BIT = {
    "size": 224,
    "resample": _BICUBIC,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_TILED = {
    **_VIT,
    "resample": _LANCZOS,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
}
# By the start of a processor's class: its defaults, and whether a size of one number is a square's.
_PROCESSORS: dict[str, tuple[dict[str, Any], bool]] = {
    "ViT": (_VIT, True),
    "Siglip": ({**_VIT, "resample": _BICUBIC}, True),
    "Bit": (_BIT, False),
    "CLIP": (_BIT, False),
    "Gemma3": (_VIT, True),
    "Idefics3": (_TILED, True),
    "SmolVLM": (_TILED, True),
}
_USUAL_PROCESSORS = {"vit": "ViT", "dinov2": "Bit", "clip": "CLIP", "siglip": "Siglip"}

Pixels = NDArray[np.uint8]  # [height, width, 3]


class Size(NamedTuple):
    width: int
    height: int


class Tiling(NamedTuple):
    """Idefics3's. A picture is scaled, stretched to a grid of tiles, and also shown whole."""

    longest_side: int
    tile_side: int
    splits: bool

    def scaled(self, size: Size) -> Size:
        long, ratio = self.longest_side, size.width / size.height
        short = int(long / ratio if ratio >= 1 else long * ratio)
        short = max(1, short + short % 2)
        return Size(long, short) if ratio >= 1 else Size(short, long)

    def grid(self, scaled: Size) -> Size:
        """How many tiles across and down."""
        if not self.splits:
            return Size(1, 1)
        long, ratio = math.ceil(max(scaled) / self.tile_side), scaled.width / scaled.height
        side = long * self.tile_side
        short = math.ceil(int(side / ratio if ratio >= 1 else side * ratio) / self.tile_side)
        return Size(long, short) if ratio >= 1 else Size(short, long)


def takes_images(config: Config) -> bool:
    classes = map(str, config.get("architectures", list, []))
    classifies = any("ForImageClassification" in name for name in classes)
    return classifies or config.get("model_type", str) in _USUAL_PROCESSORS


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
    tiling: Tiling | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ImageProcessing":
        given = processor_config(checkpoint)
        if not given.fields:
            raise LoadError(f"{checkpoint.path} lacks {PROCESSOR_FILE}. Save its processor there.")
        given = given.renamed(image_processor_type="feature_extractor_type")
        usual = _USUAL_PROCESSORS.get(checkpoint.config.get("model_type", str))
        name = given.get("image_processor_type", str, usual)
        if not (kind := next(filter(name.startswith, _PROCESSORS), None)):
            given.refuse("image_processor_type", f"It implements {', '.join(_PROCESSORS)}.")
        defaults, is_square = _PROCESSORS[kind]
        config = given.with_defaults(**defaults)
        config.expect(do_resize=True, do_pan_and_scan=False)
        resize: Size | int
        if tiling := _read_tiling(config) if defaults is _TILED else None:
            resize = Size(tiling.tile_side, tiling.tile_side)
        else:
            config.expect(do_pad=False)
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
        with np.errstate(all="ignore"):
            scales, offsets = np.float32(scale) / deviation, -mean / deviation
            if not np.isfinite(255 * scales + offsets).all():
                raise LoadError(
                    f"With the rescale_factor, image_mean and image_std of {config.name}, pixels "
                    "would be infinite. Save the model's own processor there."
                )
        return cls(resize, resample, size, scales, offsets, tiling)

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


def processor_config(checkpoint: Checkpoint) -> Config:
    """Empty if it has none."""
    own, outer = (Config(checkpoint.settings(name), name) for name in PROCESSOR_FILES)
    nested = outer.get("image_processor", dict, {})
    return Config(nested, outer.name) if nested else own


def _read_tiling(config: Config) -> Tiling:
    sizes = (Config(config.get(name, dict), config.name) for name in ("size", "max_image_size"))
    longest, tile = (each.size("longest_edge") for each in sizes)
    if max(longest, tile) > _LONGEST_SIDE:
        raise LoadError(f"{config.name} has a longest_edge of over {_LONGEST_SIDE}.")
    return Tiling(longest, tile, config.get("do_image_splitting", bool, True))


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
    if len(values) != 3 or not all(map(is_number, values)):
        raise LoadError(f"{config.name} has {name} = {quote(given)}, not three numbers.")
    return np.array(values, np.float32)
