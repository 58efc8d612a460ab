"""What the libraries of GPUs and Ascend are told. They are stand-ins here, or run on the CPU."""

import asyncio
import json
import sys

import fake_tensorrt
import numpy as np
import onnxruntime
import pytest
import torch
import zoo
from formats import FOLDER
from google.protobuf.text_format import Parse

import inferry
from inferry.backends import catalog
from inferry.backends import torch as torch_backend
from inferry.backends.base import Options
from inferry.backends.identification import identify
from inferry.backends.onnx import provider_options
from inferry.core.errors import InvalidRequestError
from inferry.core.inference import Request
from inferry.repository import runtimes
from inferry.repository.config.report import Report
from inferry.repository.config.schema import ModelConfig
from inferry.repository.standalone import serve_runtime


def rows(count):
    return np.arange(count * 4, dtype=np.float32).reshape(count, 4)


@pytest.fixture
def load_plan(tmp_path, monkeypatch):
    for name, module in fake_tensorrt.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.delitem(sys.modules, "inferry.backends.tensorrt", raising=False)
    monkeypatch.setattr(catalog, "gpu_count", lambda: 1)
    monkeypatch.setattr(catalog, "lack", lambda *_: None)

    def load(profiles=((1, 2, 8),), **plan):
        (tmp_path / "model.plan").write_text("ftrt" + json.dumps({"profiles": profiles, **plan}))
        return inferry.Runtime(tmp_path / "model.plan", device="cuda:0")

    yield load
    sys.modules.pop("inferry.backends.tensorrt", None)


@pytest.mark.parametrize("need", ["plugin", "version_compatible"])
def test_a_plan_loads_with_a_plugin_or_its_own_runtime(load_plan, need):
    assert (load_plan(**{need: True}).infer({"x": rows(3)})["y"] == 2 * rows(3)).all()


def test_a_plan_that_fails_to_load_gives_tensorrts_cause(load_plan):
    with pytest.raises(inferry.LoadError, match="Cannot find plugin: Mine"):
        load_plan(error="Cannot find plugin: Mine")


def test_a_vectorised_tensor_is_refused_in_any_profile(load_plan):
    with pytest.raises(inferry.LoadError, match="'y' is laid out as CHW4"):
        load_plan([(1, 1, 1), (2, 2, 2)], formats={"y1": "CHW4"})


def test_a_call_takes_the_nearest_profile_that_admits_it(load_plan):
    runtime = load_plan([(1, 1, 8), (2, 8, 16)])
    for count in (16, 1, 7, 2):
        assert (runtime.infer({"x": rows(count)})["y"] == 2 * rows(count)).all()
    assert runtime._backend._engine.profiles_run == [1, 0, 1, 0]
    with pytest.raises(InvalidRequestError, match=r"to \[16, 4\]. It can't take x \[17, 4\]"):
        runtime.infer({"x": rows(17)})


def test_a_plans_profiles_bound_the_batch(load_plan):
    runtime, report = load_plan([(1, 1, 8), (2, 8, 16)]), Report("config")
    assert serve_runtime("m", runtime, 64).max_batch_size == 16
    assert runtimes.default_batch_size(ModelConfig(), runtime, 4, report) == 16
    runtimes.default_batch_size(ModelConfig(max_batch_size=32), runtime, 4, report)
    assert ["at most 16 rows" in str(each) for each in report.findings] == [True]


def test_declared_shapes_bound_the_batch(tmp_path):
    file = zoo.graph(tmp_path / "model.onnx", zoo.times(2))
    runtime = inferry.Runtime(file, shapes={"x": [[1, 4], [2, 4], [8, 4]]})
    assert serve_runtime("m", runtime, 64).max_batch_size == 8


def test_tritons_tensorrt_switches_are_spelled_as_onnx_runtime_takes_them():
    given = {"trt_engine_cache_enable": "1", "trt_dump_subgraphs": "0", "trt_dla_core": "1"}
    pairs = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in given.items())
    config = f"""backend: "onnxruntime" optimization {{ execution_accelerators {{
        gpu_execution_accelerator {{ name: "tensorrt" {pairs} }} }} }}"""
    load = runtimes.loader(Parse(config, ModelConfig()), FOLDER, "cuda:0", None, Report("config"))
    settings = {name: str(value) for name, value in load.keywords["settings"].items()}
    told = provider_options(identify(FOLDER / "model.onnx"), Options("cuda", settings=settings))
    assert [told["TensorrtExecutionProvider"][name] for name in given] == ["True", "False", "1"]


def test_pips_cuda_libraries_are_loaded_before_the_session(monkeypatch):
    steps = []

    def session(*_, **__):
        steps.append("session")
        raise RuntimeError("no GPU")

    monkeypatch.setattr(catalog, "gpu_count", lambda: 1)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: steps.append("libraries"))
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(inferry.LoadError, match="no GPU"):
        inferry.Runtime(FOLDER / "model.onnx", device="cuda:0")
    assert steps == ["libraries", "session"]


def test_ascend_sees_few_batch_sizes_and_clients_see_no_padding(tmp_path):
    runtime = inferry.Runtime(zoo.graph(tmp_path / "model.onnx", zoo.times(2)))
    runtime.device, infer, sizes = "ascend:0", runtime.infer, set()
    model = serve_runtime("m", runtime, 48)
    runtime.infer = lambda inputs, names: sizes.add(len(inputs["x"])) or infer(inputs, names)

    async def ask():
        for count in range(1, 49):
            response = await model.submit(Request({"x": rows(count)}))
            np.testing.assert_array_equal(response.outputs["y"], 2 * rows(count))

    asyncio.run(ask())
    assert sizes == {1, 2, 4, 8, 16, 32, 48}


@pytest.mark.filterwarnings("ignore")
def test_torchscript_on_cuda_has_no_tf32_and_no_cudnn_attention(tmp_path, monkeypatch):
    convolution, x = torch.nn.Conv1d(1, 1, 1), torch.ones(1, 1, 4)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch.jit.trace(torch.nn.Sequential(convolution, convolution), x).save(tmp_path / "model.pt")
    module = torch.jit.load(tmp_path / "model.pt")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.jit, "load", lambda *_: module)
    torch_backend.Torch(identify(tmp_path / "model.pt"), Options("cuda"))
    graph = module.inlined_graph
    allowed = [[*node.inputs()][-1].toIValue() for node in graph.findAllNodes("aten::_convolution")]
    assert allowed == [False, False]
    assert torch.equal(module(x), convolution(convolution(x)))
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.cudnn_sdp_enabled()
