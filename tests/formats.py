"""The files in data/formats, which all hold one function, and the backends that read each."""

import runpy
import shutil
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "data/formats"
MLP = FOLDER.with_name("paddle-mlp")
READS = {
    "onnxruntime": ["model.onnx", "old.pdmodel", "model.json"],
    "openvino": ["model.xml", "model.onnx", "old.pdmodel", "model.savedmodel", "model.tflite"],
    "torch": ["model.pt", "model.pt2"],
    "tensorflow": ["model.savedmodel", "model.graphdef"],
    "paddle": ["old.pdmodel", "model.json"],
    "paddle_lite": ["model.nb", "old.pdmodel"],
}
DECLARED = [("x", "FP32", [-1, 64]), ("shift", "FP32", [-1, 1])]

expected = runpy.run_path(str(FOLDER / "make.py"))["expected"]


def sample(rows=3, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal((rows, n), np.float32) for name, _, (_, n) in DECLARED}


def assert_right(outputs, inputs, tolerance=2e-5):
    """Each format names and orders the two outputs in its own way."""
    actual = sorted(outputs, key=lambda array: -array.shape[1])
    for array, wanted in zip(actual, expected(**inputs), strict=True):
        assert (array.dtype, array.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(array, wanted, atol=tolerance, rtol=0)


def copy(name, folder, stem=None):
    """With its weights."""
    source = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{stem or source.stem}{source.suffix}"
    (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    if partner := {".xml": ".bin", ".pdmodel": ".pdiparams", ".json": ".pdiparams"}.get(
        source.suffix
    ):
        shutil.copy(source.with_suffix(partner), target.with_suffix(partner))
    return target
