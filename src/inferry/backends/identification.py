"""Telling what a path holds, before a library that trusts its input is handed it."""

import codecs
import os
import re
import zipfile
import zlib
from pathlib import Path

from inferry.backends.formats import PADDLES, Format, ModelFile, damaged
from inferry.core.errors import LoadError, quote
from inferry.core.paths import is_checkpoint_folder, is_gguf

# In the order in which a folder is searched.
_SUFFIXES = {
    ".onnx": Format.ONNX,
    ".pdmodel": Format.PADDLE,
    ".json": Format.PADDLE_JSON,
    ".xml": Format.IR,
    ".savedmodel": Format.SAVED_MODEL,
    ".graphdef": Format.GRAPH_DEF,
    ".pb": Format.GRAPH_DEF,
    ".tflite": Format.TFLITE,
    ".pt2": Format.PT2,
    ".pt": Format.TORCHSCRIPT,
    ".pth": Format.TORCHSCRIPT,
    ".torchscript": Format.TORCHSCRIPT,
    ".nb": Format.LITE,
    ".plan": Format.PLAN,
    ".engine": Format.PLAN,
    ".ubj": Format.XGBOOST,
    ".bst": Format.XGBOOST,
    ".joblib": Format.PICKLE,
    ".pkl": Format.PICKLE,
    ".pickle": Format.PICKLE,
}
_COMPRESSED = (".z", ".gz", ".bz2", ".xz", ".lzma")  # as joblib may write a pickle
_WEIGHTS = {Format.PADDLE: ".pdiparams", Format.PADDLE_JSON: ".pdiparams", Format.IR: ".bin"}
_GZIP = b"\x1f\x8b\x08"
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
    b"<!doctype html": "a web page. Download the file itself",
    b"<html": "a web page. Download the file itself",
    _GZIP: "a gzip archive. Unpack it",
    b"\x89hdf": "an HDF5 file. From Keras, save it with model.export(FOLDER)",
}
_TREES = {
    Format.XGBOOST: re.compile(
        rb'\{\s*"(learner"|Config"|version":\s*\[)|\{L\0{7}(\x07learner|\x06Config)|binf'
    ),
    Format.LIGHTGBM: re.compile(rb"tree\s+version"),
}
_PICKLE = re.compile(rb"\x80[\3-\5]")
_SAVE_SCRIPT = "Save it with torch.jit.save(torch.jit.trace(model, x), FILE) or torch.export.save."


def identify(path: Path, weights: Path | None = None) -> ModelFile:
    """`path` is a model's file, or a folder that holds one model. Nothing is unpickled."""
    try:
        file = _identify(_sole_model(path) if path.is_dir() else path, weights)
    except OSError as error:
        raise LoadError(f"Can't read {error.filename or path}: {error.strerror}.") from None
    if file.format is Format.PICKLE and file.path != path:
        raise LoadError(
            f"{file.path} is a pickle, and loading one runs its code. If you trust it, name the "
            "file itself, and not its folder."
        )
    return file


def tree_format(path: Path) -> Format | None:
    """XGBoost's and LightGBM's files go by many names, so their first bytes decide."""
    head = _head(path).removeprefix(codecs.BOM_UTF8).lstrip() if path.is_file() else b""
    return next((kind for kind, start in _TREES.items() if start.match(head)), None)


def is_pickle(path: Path) -> bool:
    """By its name alone, so that no file runs as code unless its name says that it is."""
    suffix = Path(path.stem).suffix if path.suffix in _COMPRESSED else path.suffix
    return _SUFFIXES.get(suffix) is Format.PICKLE


def is_model_file(path: Path) -> bool:
    """Whether a `Runtime` is what it is meant for, even if it is missing or broken."""
    if path.is_dir():  # the engine's folders and UTC's may hold graphs too
        is_text_model = is_checkpoint_folder(path) or (path / "vocab.txt").exists()
        return not is_text_model and bool(_models_in(path))
    return (path.suffix in _SUFFIXES or path.is_file()) and not is_gguf(path)


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """macOS leaves a `._model.onnx` beside each file that it copies to another kind of drive."""
    return sorted(each for each in folder.glob(pattern) if not each.name.startswith("."))


def check_file(path: Path) -> None:
    """Raises if this can't be any part of a model."""
    if path.is_dir():
        raise LoadError(f"{path} is a folder, and a file is needed. It holds {_listing(path)}.")
    if not path.is_file():
        raise LoadError(f"There is no file {quote(str(path))}.")
    if not (head := _head(path)):
        raise LoadError(f"{path} is empty. Copy or download it again.")
    for start, what in _IMPOSTORS.items():
        if head.lower().startswith(start) and not (start == _GZIP and is_pickle(path)):
            raise LoadError(f"{path} is {what}.")


def unknown(path: Path) -> LoadError:
    """For a file that no backend reads."""
    if _PICKLE.match(_head(path)):
        return LoadError(
            f"{path} is a pickle, and loading one runs its code. If you trust it, rename it to end "
            "in .pkl or .joblib."
        )
    if path.suffix == ".tl":
        return LoadError(
            f"{path} is a Treelite checkpoint, which no backend here runs. Serve the XGBoost, "
            "LightGBM or scikit-learn model that it was made from."
        )
    known = ", ".join(each.value for each in Format if each is not Format.OTHER)
    return LoadError(f"{path} is in no format that is known here. Those are: {known}.")


def _identify(path: Path, weights: Path | None) -> ModelFile:
    check_file(path)
    if path.name == "saved_model.pb":
        for part in visible_files(path.parent, "variables/*"):
            check_file(part)
        return ModelFile(Format.SAVED_MODEL, path.parent)
    if path.suffix in (".pdiparams", ".pdparams"):
        raise LoadError(
            f"{path} holds only weights. Name the .pdmodel or .json that paddle.jit.save writes."
        )
    kind = _format(path)
    if kind in (Format.TORCHSCRIPT, Format.PT2):
        kind = _torch_format(path)
    if kind in _WEIGHTS and not weights:
        weights = path.with_suffix(_WEIGHTS[kind])
        weights = weights if weights.exists() else None
    if weights and kind not in _WEIGHTS:
        raise LoadError(f"{path} holds its own weights, so leave out {weights}.")
    if weights and not (kind is Format.IR and weights.is_file() and not weights.stat().st_size):
        check_file(weights)
    file = ModelFile(kind, path, weights)
    if kind in (*PADDLES, Format.LITE):
        from inferry.backends.paddle_files import check_paddle  # which loads protobuf

        check_paddle(file)
    return file


def _format(path: Path) -> Format:
    if is_pickle(path):
        return Format.PICKLE
    # XGBoost's old binary format has no mark of its own.
    named = Format.XGBOOST if path.name == "xgboost.model" else _SUFFIXES.get(path.suffix)
    if named is Format.XGBOOST and _PICKLE.match(_head(path)):
        return Format.OTHER
    return tree_format(path) or named or _sniff(path)


def _sniff(path: Path) -> Format:
    head = _head(path)
    if head.startswith((b"PK\x03\x04", b"\x80\x02")):
        return Format.TORCHSCRIPT
    if head[4:8] == b"TFL3":
        return Format.TFLITE
    return Format.ONNX if head.startswith(b"\x08") else Format.OTHER


def _torch_format(path: Path) -> Format:
    """By the archive's listing. Nothing is unpickled."""
    if _head(path).startswith(b"\x80"):
        raise LoadError(f"{path} is a pickle, such as a state_dict, with no graph. {_SAVE_SCRIPT}")
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] or name: name for name in archive.namelist()}
            pickled = archive.open(names["data.pkl"]).read(1 << 20) if "data.pkl" in names else b""
    except (zipfile.BadZipFile, NotImplementedError, ValueError, RuntimeError, zlib.error):
        raise damaged(path, "a PyTorch archive") from None
    if "constants.pkl" in names:
        return Format.TORCHSCRIPT
    if any(name.startswith("data/aotinductor/") for name in names):
        raise LoadError(f"{path} is compiled by AOTInductor. Save it with torch.export.save.")
    if names.keys() & {"archive_format", "serialized_exported_program.json"}:
        return Format.PT2
    if b"_forward_hooks" in pickled:
        raise LoadError(
            f"{path} is a whole module that torch.save has pickled, which takes its Python code "
            f"to load. {_SAVE_SCRIPT}"
        )
    if pickled:
        raise LoadError(f"{path} is a state_dict or a checkpoint, with no graph. {_SAVE_SCRIPT}")
    raise LoadError(
        f"{path} is a zip archive, and not a model that can be run. Unpack or export it."
    )


def _sole_model(folder: Path) -> Path:
    found = _models_in(folder)
    if len(found) != 1:
        fault = "several models" if found else "no model"
        raise LoadError(
            f"{folder} is a folder with {fault} in it: it holds {_listing(folder)}. Name a file "
            f"that ends in one of {', '.join(_SUFFIXES)}, or a SavedModel's folder."
        )
    return _sole_model(found[0]) if found[0].is_dir() else found[0]


def _models_in(folder: Path) -> list[Path]:
    """Those of the first format that it has. One that is called `model` stands alone."""
    if (folder / "saved_model.pb").exists():
        return [folder / "saved_model.pb"]
    for suffix in _SUFFIXES:
        found = visible_files(folder, f"*{suffix}")
        if suffix in (".json", ".xml"):  # most such files are no models
            partner = _WEIGHTS[_SUFFIXES[suffix]]
            found = [each for each in found if each.with_suffix(partner).exists()]
        if suffix == ".ubj":  # and the trees that go by other names
            found += filter(tree_format, visible_files(folder, "*.json"))
            found += filter(tree_format, visible_files(folder, "*.txt"))
        if found:
            return [each for each in found if each.stem == "model"] or found
    return []


def _listing(folder: Path) -> str:
    return ", ".join(sorted(map(os.path.basename, folder.iterdir()))[:8]) or "nothing"


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
