"""Small stand-ins for the files that the manual takes its reader to have."""

import re
import shutil
from pathlib import Path

import formats
import numpy as np
import onnx.parser
import openpyxl
import pictures
import sounds
import tiny
import torch
from manual.pages import ROOT

import inferry
from inferry.engine import _native
from inferry.repository import _triton_schema

_GRAPH = '<ir_version: 8, opset_import: ["" : 17]> g (float[{1}] {0}) => (float[{1}] y) {{{2}}}'
# An editable install's finder comes before PYTHONPATH, and would pass the copy over.
_PREFER_PATH = """import sys
sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]
"""


def _onnx(path, name="x", shape="N, 2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(_GRAPH.format(name, shape, f"y = Neg({name})")), path)


def _repository(path):
    _onnx(path / "scorer/1/model.onnx")
    tiny.save(tiny.model(), path / "chat/1")


def _torchscript(path):
    torch.jit.trace(torch.nn.Conv2d(3, 2, 32, 32), torch.zeros(1, 3, 224, 224)).save(path)


def _source(path):
    shutil.copytree(Path(inferry.__file__).parent, path)
    shutil.copy(_native.__file__, path / "engine")
    shutil.copy(_triton_schema.__file__, path / "repository")
    path.with_name("sitecustomize.py").write_text(_PREFER_PATH)


def _photos(path):
    path.mkdir()
    for seed, name in enumerate(["harbour.jpg", "ferry.png"]):
        pictures.picture(seed).save(path / name)


def _pages(path):
    path.mkdir()
    for name in ("access.md", "batching.md", "sharing.md"):
        shutil.copy(ROOT / "docs" / name, path)


def _adapter(path):
    base = tiny.save(tiny.model(), path.with_name("my-model"))
    tiny.save_adapter(tiny.model(), base, path)


def _tickets(path):
    book = openpyxl.Workbook()
    for row in (["id", "subject", "body"], [1001, "Charged twice", "Please refund one payment."]):
        book.active.append(row)
    book.save(path)


def _copy(folder, *left_out):
    return lambda path: shutil.copytree(folder, path, ignore=shutil.ignore_patterns(*left_out))


_MAKERS = {
    "model.onnx": _onnx,
    "resnet.onnx": lambda path: _onnx(path, "input", "N, 3, H, W"),
    "model.pt": _torchscript,
    "model.savedmodel": _copy(formats.FOLDER / "model.savedmodel"),
    "./inference": _copy(formats.MLP),
    "sample.npz": lambda path: np.savez(path, x=formats.sample(64)["x"]),
    "./models": _repository,
    "./releases": lambda path: [_onnx(path / f"scorer/{n}/model.onnx") for n in (1, 2, 3)],
    "./exports/mlp": lambda path: _copy(formats.FOLDER / "model.savedmodel")(path / "1700000000"),
    "./my-model": lambda path: tiny.save(tiny.model(), path),
    "./sql-adapter": _adapter,
    "./starcoder2": lambda path: tiny.save(tiny.model("starcoder2", sliding_window=20), path),
    "./utc-base": _copy(ROOT / "tests/data/utc", "*.pd*"),
    "texts.csv": lambda path: path.write_text("text\nA ferry\nA bird\n"),
    "reviews.csv": lambda path: path.write_text("id,review\n7,Lovely\n8,Late and cold\n"),
    "tickets.xlsx": _tickets,
    "tickets.txt": lambda path: path.write_text("I was charged twice.\nWhere is my parcel?\n"),
    "interview.mp3": lambda path: path.write_bytes(
        sounds.encoded(sounds.speech(), "mp3", "libmp3lame")
    ),
    "photos/": _photos,
    "./docs": _pages,
    "examples/": _copy(ROOT / "examples", "resnet"),
    "src/inferry/": _source,
}


def lay_out(text, folder):
    """Makes those that the text names."""
    for name, make in _MAKERS.items():
        if re.search(rf"(?<![\w-]){re.escape(name)}", text):
            make(folder / name)
