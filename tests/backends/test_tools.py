"""`inferry convert`, `tune` and `doctor`."""

import math
import os
import subprocess
from importlib.metadata import version

import numpy as np
import onnx
import pytest
import zoo
from formats import FOLDER, assert_right, copy, sample
from hypothesis import given
from hypothesis import strategies as st
from skips import need_wheels
from support import INFERRY

import inferry
from inferry.backends import store
from inferry.backends.base import Options
from inferry.backends.identification import identify
from inferry.backends.openvino import OpenVino
from inferry.core.tensors import DTYPES, TensorSpec
from inferry.repository.building import BuildOptions as RepositoryOptions
from inferry.repository.standalone import serve_runtime
from inferry.tools import convert, tune
from inferry.tools.check import check
from inferry.tools.samples import Samples, distance, parse_spec

INPUTS = ["--input", "x:FP32:-1,64", "--input", "shift:fp32:-1,1"]


def run(*arguments):
    return subprocess.run([*INFERRY, *map(str, arguments)], capture_output=True, text=True)


def assert_converted(file, tolerance=2e-5):
    assert_right(inferry.Runtime(file).infer(inputs := sample(7)).values(), inputs, tolerance)


def test_torchscript_to_a_repository_entry(tmp_path):
    ended = run("convert", FOLDER / "model.pt", tmp_path / "models/net", "--opset", 13, *INPUTS)
    assert "in opset 13" in ended.stdout, ended.stderr
    assert_converted(tmp_path / "models/net/1")
    (verdict,) = check(tmp_path / "models", RepositoryOptions())
    assert (verdict.findings, verdict.config.max_batch_size) == ([], 8)


@pytest.mark.parametrize("name", ["model.pt2", "model.savedmodel", "model.json"])
def test_each_frameworks_exporter(name, tmp_path):
    if name == "model.json":
        need_wheels("paddle2onnx")
    outcome = convert.convert(convert.ConversionJob(FOLDER / name, tmp_path / "m.onnx"))
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]
    assert_converted(outcome.file)


@pytest.mark.parametrize("calibrates", [False, True])
def test_int8(calibrates, tmp_path):
    np.savez(real := tmp_path / "real.npz", **sample(64))
    order = convert.ConversionJob(
        FOLDER / "model.onnx", tmp_path / "m.onnx", sample=real if calibrates else None, int8=True
    )
    assert 0 < convert.convert(order).distance < 0.1
    kinds = {each.data_type for each in onnx.load(order.target).graph.initializer}
    assert onnx.TensorProto.INT8 in kinds
    assert_converted(order.target, 0.5)


def test_int8_from_paddle(tmp_path):
    need_wheels("paddle2onnx")
    source = FOLDER.with_name("paddle-mlp")
    order = convert.ConversionJob(source, tmp_path / "m.onnx", int8=True)
    assert 0 < convert.convert(order).distance < 0.05
    assert order.target.stat().st_size < (source / "model.pdiparams").stat().st_size / 2


def test_a_conversion_that_fails_leaves_nothing(tmp_path):
    source, target = FOLDER / "model.onnx", tmp_path / "out/m.onnx"
    for order, words in (
        (convert.ConversionJob(source, target, int8=True, tolerance=1e-6), "outputs differ by"),
        (convert.ConversionJob(source, target, opset=999), "Can't convert"),
        (convert.ConversionJob(source, source), "is there already"),
        (convert.ConversionJob(FOLDER / "model.pt", target), "--input x:FP32"),
        (convert.ConversionJob(FOLDER / "model.xml", target), "is OpenVINO IR. Give one of"),
        (
            convert.ConversionJob(source, target, inputs=[parse_spec("x:INT8:1")]),
            r"is FP32 \[-1, 64\]",
        ),
        (convert.ConversionJob(source, target, sample=source), "from numpy.savez"),
    ):
        with pytest.raises(inferry.LoadError, match=words):
            convert.convert(order)
    assert list(target.parent.iterdir()) == []


def test_a_sample_that_is_no_use(tmp_path):
    np.save(tmp_path / "lone.npy", np.ones(3))
    np.savez(tmp_path / "scalar.npz", x=1.0)
    np.savez(tmp_path / "empty.npz", x=[])
    for file in tmp_path.iterdir():
        with pytest.raises(inferry.LoadError, match=r"from numpy\.savez"):
            Samples([TensorSpec("x", "FP64", (-1,))], [], file).make(1)


def test_the_commands_print_and_write_in_an_ascii_locale(tmp_path):
    model = onnx.compose.add_prefix(onnx.load(FOLDER / "model.onnx"), "船")
    onnx.save(model, source := tmp_path / "m.onnx")
    locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for command in (["convert", source, tmp_path / "net"], ["check", tmp_path / "net"]):
        ended = subprocess.run([*INFERRY, *command], capture_output=True, env=locale)
        assert (ended.returncode, b"\\u8239x: FP32" in ended.stdout) == (0, True), ended.stderr


def test_tune_and_then_auto(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path))
    model = copy("model.onnx", tmp_path)
    assert inferry.Runtime(model, backend="auto").backend == "onnxruntime"
    assert "Run: inferry tune" in caplog.text
    ended = run("tune", model, "--seconds", 0.01, "--threads", 1, "--backend", "openvino")
    assert "will use openvino on 1 thread" in ended.stdout, ended.stderr
    assert (
        inferry.Runtime(copy("model.onnx", tmp_path, "moved"), backend="auto").backend == "openvino"
    )
    zoo.graph(model, zoo.times(2))
    assert inferry.Runtime(model, backend="auto").backend == "onnxruntime"


def test_a_record_of_the_first_version_sets_the_batch(tmp_path):
    file, options = identify(FOLDER / "model.onnx"), Options(cache=tmp_path)
    record = store.remember(file, options, store.Tuning("", 0))
    assert record.parent.name == "runtimes-1"
    record.write_text('{"backend": "openvino", "threads": 1, "batch_size": 4}')
    runtime = inferry.Runtime(file.path, backend="auto", cache=tmp_path)
    assert (runtime.backend, serve_runtime("m", runtime, 64).max_batch_size) == ("openvino", 4)
    record.write_text("{")
    assert inferry.Runtime(file.path, backend="auto", cache=tmp_path).backend == "onnxruntime"


def test_a_fast_backend_that_is_wrong_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_CACHE", str(tmp_path))
    monkeypatch.setattr(OpenVino, "run", lambda _, inputs, __: {"y": inputs["x"]})
    model = zoo.graph(tmp_path / "m.onnx", zoo.times(1.01))
    outcome = tune.tune(tune.TuningJob(model, threads=[1], seconds=0))
    assert [(x.backend, x.fault) for x in outcome.candidates] == [
        ("onnxruntime", ""),
        ("openvino", "Its outputs differ by 0.0099."),
    ]


def test_distance():
    def between(a, b):
        return distance({"y": np.array(a)}, {"z": np.array(b)})

    assert (between([1, np.nan], [2, np.nan]), between([], []), between([0], [0])) == (0.5, 0, 0)
    for a, b in (([np.nan], [1]), ([1], [np.nan]), ([np.inf], [1]), ([1], [1, 1])):
        assert between(a, b) == math.inf


@given(
    st.text(st.characters(exclude_characters="\n"), min_size=1),
    st.sampled_from([*DTYPES]),
    st.lists(st.integers(-1, 999), max_size=8),
)
def test_any_spec_can_be_written(name, datatype, shape):
    text = f"{name}:{datatype}:{','.join(map(str, shape))}"
    assert parse_spec(text) == TensorSpec(name, datatype, tuple(shape))
    with pytest.raises(inferry.LoadError, match="NAME:TYPE:SHAPE"):
        parse_spec(f"{text},")


def test_doctor():
    lines = dict(line.split(None, 1) for line in run("doctor").stdout.splitlines() if line)
    assert lines["torch"].startswith(f"torch {version('torch')}; reads TorchScript")
    assert lines["paddle_lite"].startswith("missing: pip install 'inferry[paddle-lite]'")
    assert lines["Devices"].startswith("cpu")
