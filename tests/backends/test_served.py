"""Every format in a repository, and as a file that is served."""

import numpy as np
import pytest
import zoo
from clients import inferry_serving
from formats import FOLDER, assert_right, copy, sample
from google.protobuf.text_format import Parse
from support import serving

from inferry.repository import runtimes
from inferry.repository.building import BuildOptions
from inferry.repository.config.report import Report
from inferry.repository.config.schema import ModelConfig
from inferry.tools.check import check

TRITONS = "".join(
    zoo.tensor(role, name, dims=[size])
    for role, name, size in (
        ("input", "INPUT__1", 1),
        ("input", "INPUT__0", 64),
        ("output", "total__1", 1),
        ("output", "y__0", 8),
    )
)


def accelerated(kind, **accelerators):
    listed = ""
    for name, parameters in accelerators.items():
        pairs = "".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in parameters.items())
        listed += f'{kind}_execution_accelerator {{ name: "{name}" {pairs} }}'
    return f"optimization {{ execution_accelerators {{ {listed} }} }}"


MODELS = {
    "ir": ("model.xml", None),
    "pt2": ("model.pt2", None),
    "script": ("model.pt", f'platform: "pytorch_libtorch" max_batch_size: 8 {TRITONS}'),
    "saved": ("model.savedmodel", zoo.parameters(TF_NUM_INTRA_THREADS=1)),
    "onnx_on_openvino": ("model.onnx", 'backend: "openvino"'),
    "fastdeploy": (
        "old.pdmodel",
        'backend: "fastdeploy"' + accelerated("cpu", openvino={"cpu_threads": 1}),
    ),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for name, (file, config) in MODELS.items():
        copy(file, zoo.folder(root, name, config) / "1", "model")
    with inferry_serving(root) as clients:
        yield clients


@pytest.mark.parametrize("name", MODELS)
def test_a_repository(server, name):
    inputs = sample(11)  # more than a batch
    given = {"INPUT__0": inputs["x"], "INPUT__1": inputs["shift"]} if name == "script" else inputs
    result = server.infer(name, given)
    assert_right([result.as_numpy(each.name) for each in result.get_response().outputs], inputs)


def test_files_with_flags():
    described = ["--input", "x:FP32:-1,64", "--input", "shift:FP32:-1,1"]
    with serving(FOLDER / "model.pt", "--precision", "bf16", *described) as served:
        inputs = sample()
        body = {"inputs": {name: array.tolist() for name, array in inputs.items()}}
        answer = served.http.post("/v1/models/model:predict", json=body).json()["outputs"]
    assert_right(outputs := [np.float32(each) for each in answer.values()], inputs, 0.5)
    with pytest.raises(AssertionError):
        assert_right(outputs, inputs)


def test_check_names_what_is_missing(tmp_path):
    copy("model.pt", zoo.folder(tmp_path, "bare") / "1")
    copy("model.pt", zoo.folder(tmp_path, "wrong", 'backend: "openvino"') / "1")
    bare, wrong = (str(verdict.findings[0]) for verdict in check(tmp_path, BuildOptions()))
    assert "List them in a config.pbtxt" in bare
    assert "Use the backend torch" in wrong


BOUNDS = {"min_shape": {"x": "1 64"}, "opt_shape": {"x": "4 64"}, "max_shape": {"x": "8 64"}}


@pytest.mark.parametrize(
    ("config", "wanted", "notes"),
    [
        (
            'backend: "fastdeploy"'
            + accelerated("gpu", tensorrt={"precision": "trt_fp16"}, **BOUNDS),
            {
                "backend": "tensorrt",
                "precision": "fp16",
                "shapes": {"x": [[1, 64], [4, 64], [8, 64]]},
            },
            0,
        ),
        (
            'backend: "fastdeploy"' + accelerated("gpu", paddle={"cpu_threads": 12, "odd": 1}),
            {"backend": "paddle", "threads": 12},
            1,
        ),
        (
            'backend: "onnxruntime"' + accelerated("gpu", tensorrt={"max_workspace_size_bytes": 9}),
            {"settings": {"tensorrt": True, "workspace_bytes": "9", "graph_level": 0}},
            0,
        ),
        (
            'backend: "pytorch"'
            + accelerated("gpu", tensorrt={})
            + zoo.parameters(INFERENCE_MODE=0),
            {"backend": "torch", "settings": {"inference_mode": "0"}},
            1,
        ),
        (
            'backend: "paddle_lite"'
            + zoo.parameters(device="ascend:1", nnadapter_device_names="a"),
            {"device": "ascend:1", "settings": {"nnadapter_device_names": "a"}},
            0,
        ),
    ],
)
def test_what_a_config_asks_of_a_runtime(config, wanted, notes):
    report = Report("config")
    arguments = runtimes.loader(
        Parse(config, ModelConfig()), FOLDER, "cuda:0", None, report
    ).keywords
    assert ({name: arguments[name] for name in wanted}, len(report.findings)) == (wanted, notes)


def test_tf_servings_clients_may_name_the_signature_that_was_loaded(tmp_path):
    zoo.python(tmp_path, "m", "scale", zoo.XY, TF_SIGNATURE_DEF="score")
    with serving("--model-repository", tmp_path) as served:
        for name, status in (("score", 200), ("serving_default", 200), ("other", 400)):
            body = {"signature_name": name, "inputs": [1]}
            assert served.http.post("/v1/models/m:predict", json=body).status_code == status
        assert '"score":{"inputs"' in served.http.get("/v1/models/m/metadata").text
