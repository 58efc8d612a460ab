"""The formats of model files, and the files that make up one model."""

import os
import re
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError


class Format(str, Enum):
    ONNX = "ONNX"
    IR = "OpenVINO IR"
    TFLITE = "TFLite"
    TORCHSCRIPT = "TorchScript"
    PT2 = "torch.export"
    SAVED_MODEL = "SavedModel"
    GRAPH_DEF = "GraphDef"
    PADDLE = "Paddle .pdmodel"
    PADDLE_JSON = "Paddle .json"
    LITE = "Paddle Lite"
    PLAN = "TensorRT plan"
    XGBOOST = "XGBoost"
    LIGHTGBM = "LightGBM"
    PICKLE = "pickle"
    OTHER = "unknown"  # which only another package's backend may read


class ModelFile(NamedTuple):
    format: Format
    path: Path  # a file, or a SavedModel's folder
    weights: Path | None = None  # where they lie apart


PADDLES = (Format.PADDLE, Format.PADDLE_JSON)

# In ONNX's protobuf: the key "location", and then the tag and the length of its value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_LONGEST_LOCATION = 4096


def parts(file: ModelFile) -> list[Path]:
    """All the files of a model, the main one first."""
    if file.format is Format.SAVED_MODEL:
        return sorted(each for each in file.path.rglob("*") if each.is_file())
    beside = _external_data(file.path) if file.format is Format.ONNX else [file.weights]
    # Unlike `Path.is_file`, this takes a name that is too long for one that is missing.
    return [file.path, *(each for each in beside if each and os.path.isfile(each))]  # noqa: PTH113


def _external_data(model: Path) -> list[Path]:
    """The files in which an ONNX model keeps tensors. Searched for, since parsing would load it."""
    names, content = set(), b""
    with model.open("rb") as stream:
        while block := stream.read(1 << 22):
            content = content[-2 * _LONGEST_LOCATION :] + block
            for found in _LOCATION.finditer(content) if b"\x08location" in content else ():
                length = sum((byte & 127) << 7 * place for place, byte in enumerate(found[1]))
                if found.end() + length <= len(content):
                    names.add(os.fsdecode(content[found.end() : found.end() + length]))
    return [model.parent / name for name in sorted(names)]


def damaged(path: Path, kind: str) -> LoadError:
    return LoadError(
        f"{path} is cut off or damaged, or is not {kind}. It has {path.stat().st_size} bytes. "
        "Copy or export it again."
    )
