"""A loaded version gives the same answers whatever is written to its files."""

import os
import shutil
import signal
import tempfile
import time

import formats
import numpy as np
import onnx
import psutil
import pytest
import zoo
from clients import floats, inferry_serving
from support import wait_until

import inferry

WIDTH = 4096
SIMPLE = """
import os
import numpy as np
import triton_python_backend_utils as pb
from factor import FACTOR

class TritonPythonModel:
    def execute(self, requests):
        y, pid = np.float32([FACTOR]), np.int32([os.getpid()])
        return [pb.InferenceResponse([pb.Tensor("y", y), pb.Tensor("pid", pid)]) for _ in requests]
"""


def with_external_data(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    text = f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ y = Mul(x, k) }}"
    model = onnx.load(zoo.graph(file, text))
    weights = np.linspace(value, 2 * value, WIDTH, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "k"))
    onnx.save(model, file, save_as_external_data=True, location="model.onnx.data")
    return file.with_name("model.onnx.data"), weights


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_weights_are_overwritten_and_cut_short(backend, tmp_path):
    data, weights = with_external_data(tmp_path / "old/model.onnx", 2)
    runtime = inferry.Runtime(tmp_path / "old/model.onnx", backend=backend)
    for content in (with_external_data(tmp_path / "new/model.onnx", 3)[0].read_bytes(), b""):
        data.write_bytes(content)
        y = runtime.infer({"x": np.ones((1, WIDTH), np.float32)})["y"]
        np.testing.assert_array_equal(y[0], weights)


def test_with_no_room_for_a_copy_a_model_loads_with_a_warning(tmp_path, monkeypatch, caplog):
    with_external_data(tmp_path / "model.onnx", 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert inferry.Runtime(tmp_path / "model.onnx").inputs[0].name == "x"
    assert "is used in place" in caplog.text


def test_an_isolated_backend_is_not_restarted_from_other_files(tmp_path):
    for suffix in ("pdmodel", "pdiparams"):
        shutil.copy(formats.FOLDER / f"old.{suffix}", tmp_path)
    runtime = inferry.Runtime(tmp_path / "old.pdmodel")
    inputs = {x.name: np.zeros(np.abs(x.shape), zoo.DTYPES[x.datatype]) for x in runtime.inputs}
    runtime.close()
    os.utime(tmp_path / "old.pdiparams", (1, 1))
    with pytest.raises(inferry.LoadError, match=r"old\.pdiparams has changed since"):
        runtime.infer(inputs)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed")


@pytest.fixture(scope="module")
def clients(root):
    flags = ["--model-control-mode=explicit", "--cache-config=local,size=100000"]
    with inferry_serving(root, *flags) as clients:
        yield clients


def state_of(clients, name):
    index = clients.http.get_model_repository_index()
    return [each["state"] for each in index if each["name"] == name]


def test_a_replaced_worker_runs_the_loaded_code_or_none(root, clients):
    config = f'backend: "python" {zoo.SCALE} instance_group {{ count: 2 kind: KIND_CPU }}'
    version = zoo.folder(root, "edited", config) / "1"
    (version / "model.py").write_text(SIMPLE)
    (version / "factor.py").write_text("FACTOR = 2")
    clients.http.load_model("edited")
    x = np.float32([1])
    (version / "factor.py").write_text("FACTOR = 3")
    os.kill(clients.infer("edited", {"x": x}).as_numpy("pid").item(), signal.SIGKILL)
    wait_until(lambda: "can't replace" in str(clients.http.get_model_repository_index()))
    assert state_of(clients, "edited") == ["UNAVAILABLE"]
    assert [clients.y("edited", x) for _ in range(4)] == [[2]] * 4

    (version / "factor.py").write_text("FACTOR = 2")
    wait_until(lambda: state_of(clients, "edited") == ["READY"])


def test_a_load_replaces_a_hung_worker(root, clients):
    zoo.python(root, "hung", "scale", f"max_batch_size: 1 {zoo.SCALE}")
    clients.http.load_model("hung")
    first = clients.infer("hung", {"x": floats(1)}).as_numpy("pid").item()
    clients.http.load_model("hung")
    assert clients.infer("hung", {"x": floats(1)}).as_numpy("pid").item() == first
    hanging = clients.send("hung", {"x": floats(-4)})
    time.sleep(1.5)
    hanging.cancel()
    clients.http.load_model("hung")
    assert clients.y("hung", floats(5), client_timeout=20) == [[5]]
    wait_until(lambda: not psutil.pid_exists(first))


def test_an_ensembles_cache_and_labels_follow_its_members(root, clients):
    labelled = zoo.tensor("output", "y", dims=[4], extra='label_filename: "labels"')
    config = f"max_batch_size: 1 {zoo.tensor('input', 'x', dims=[4])}"
    for version in (1, 2):
        member = zoo.onnx_model(root, "member", zoo.times(version), config + labelled, version)
    (member / "labels").write_text("cat\ndog\n")
    config += zoo.tensor("output", "out", dims=[4]) + "response_cache { enable: true }"
    zoo.ensemble(root, "whole", config, zoo.step("member", {"x": "x"}, {"y": "out"}))
    clients.http.load_model("whole")

    def best():
        body = {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 5, 0, 0]}]
        }
        body["outputs"] = [{"name": "out", "parameters": {"classification": 1}}]
        return clients.raw.post("/v2/models/whole/infer", json=body).json()["outputs"][0]["data"]

    assert best() == best() == ["10.000000:1:dog"]
    shutil.rmtree(member / "2")
    clients.http.load_model("member")
    assert best() == ["5.000000:1:dog"]
