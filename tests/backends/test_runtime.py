"""Choosing a backend, its options, and what is said of mistakes."""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
import types

import numpy as np
import onnx
import psutil
import pytest
import torch
from formats import DECLARED, FOLDER, MLP, assert_right, copy, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from skips import need_wheels
from support import wait_until

import inferry
from inferry.backends import catalog, store
from inferry.backends.base import Options, ShapeRange
from inferry.backends.identification import identify
from inferry.backends.isolation import in_worker
from inferry.backends.naming import bind
from inferry.backends.onnx import provider_options
from inferry.core.machine import gpu_count, processor
from inferry.core.tensors import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ONNX = FOLDER / "model.onnx"


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("nothing.onnx", {}, "There is no file"),
        ("model.savedmodel/variables", {}, "folder with no model in it: it holds variables"),
        ("old.pdiparams", {}, "holds only weights"),
        ("old.pdmodel", {"weights": FOLDER}, "is a folder, and a file is needed"),
        ("old.pdmodel", {"weights": ONNX}, "not the .pdiparams"),
        ("make.py", {}, "no format that is known"),
        ("model.onnx", {"backend": "caffe"}, "There are: onnxruntime, torch"),
        ("model.pt", {"backend": "openvino"}, "is TorchScript. Use the backend torch"),
        ("model.json", {"backend": "openvino"}, "Use the backend paddle or onnxruntime"),
        ("model.onnx", {"backend": "tensorrt"}, "not on cpu. Use the backend onnxruntime or open"),
        ("model.xml", {"device": "cuda:0"}, "not on cuda. This format runs on cpu"),
        ("model.onnx", {"device": "gpu"}, "cpu, cuda:N or ascend:N"),
        ("model.onnx", {"device": "cuda:99"}, "There is no cuda:99"),
        ("model.onnx", {"device": "ascend:0"}, "pip install onnxruntime-cann"),
        ("model.onnx", {"precision": "int8"}, "convert --int8"),
        ("model.onnx", {"backend": "onnxruntime", "precision": "bf16"}, "Use the backend openvino"),
        ("model.onnx", {"settings": {"tensorrt": True}}, "not on cpu"),
        ("model.onnx", {"settings": {"fast": 1}}, "no setting 'fast'"),
        ("model.pt", {"settings": {"fast": 1}}, "no setting 'fast'. It has: inference_mode"),
        ("model.onnx", {"shapes": {"x": [(4, 64), (1, 64), (8, 64)]}}, "its least, its best"),
        ("model.onnx", {"shapes": {"x": [(1, 9)] * 3}}, r"must fit \[-1, 64\]"),
        ("model.onnx", {"shapes": {"w": [(1,)] * 3}}, "the inputs are"),
        ("model.pt", {"inputs": DECLARED[:1]}, "also takes 'shift'"),
        ("model.pt", {"inputs": ["x"]}, "Describe a tensor as"),
    ],
)
def test_a_mistake_is_named_with_its_mend(name, options, words):
    with pytest.raises(inferry.LoadError, match=words):
        inferry.Runtime(FOLDER / name, **options)


def test_files_that_are_not_what_they_seem(tmp_path):
    file, weights = tmp_path / "model.pt", torch.nn.Linear(2, 2).state_dict()
    for write, words in (
        (lambda: torch.save(weights, file), "a state_dict or a checkpoint.*torch.jit.trace"),
        (lambda: torch.save(weights, file, _use_new_zipfile_serialization=False), "a pickle"),
        (lambda: file.write_text("<!DOCTYPE html>"), "a web page"),
        (lambda: file.write_text(""), "is empty"),
    ):
        write()
        with pytest.raises(inferry.LoadError, match=words):
            inferry.Runtime(file)
    model = copy("old.pdmodel", tmp_path)
    model.with_suffix(".pdiparams").unlink()
    with pytest.raises(inferry.LoadError, match="needs its weights"):
        inferry.Runtime(model)
    with pytest.raises(inferry.LoadError, match=r"holds 1 tensors.*needs 6"):
        inferry.Runtime(MLP / "model.pdmodel", weights=FOLDER / "old.pdiparams")


def test_a_missing_extra(monkeypatch):
    monkeypatch.setattr(
        catalog, "find_spec", lambda name: name not in ("tensorflow", "paddle2onnx")
    )
    with pytest.raises(
        inferry.LoadError, match=r"inferry\[tensorflow\]'. Or use the backend openv"
    ):
        inferry.Runtime(FOLDER / "model.savedmodel", backend="tensorflow")
    with pytest.raises(inferry.LoadError, match=r"inferry\[paddle\]"):
        inferry.Runtime(MLP, backend="onnxruntime")
    assert inferry.Runtime(FOLDER / "model.savedmodel").backend == "openvino"


@settings(max_examples=400)
@given(st.sampled_from(["old.pdmodel", "old.pdiparams", "model.json", "model.nb"]), st.data())
def test_any_damage_to_paddles_files_is_passed_or_refused(tmp_path_factory, name, data):
    folder = tmp_path_factory.getbasetemp() / "damaged"
    model = copy(name.replace("pdiparams", "pdmodel"), folder)
    content = bytearray((FOLDER / name).read_bytes())
    if is_cut := data.draw(st.booleans()):
        del content[data.draw(st.integers(0, len(content) - 64)) :]
    else:
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (folder / name).write_bytes(content)
    try:
        identify(model)
    except inferry.LoadError:
        return
    assert not is_cut or name == "old.pdmodel"  # whose last fields are optional


def test_weights_elsewhere_a_file_with_no_suffix_and_paddles_own_answers(tmp_path):
    need_wheels("paddle2onnx")
    wanted = np.load(MLP / "expected.npz")
    graph, weights = shutil.copy(MLP / "model.pdmodel", tmp_path), MLP / "model.pdiparams"
    for backend in ("openvino", "onnxruntime"):
        runtime = inferry.Runtime(graph, weights=weights, backend=backend)
        (y,) = runtime.infer({"x": wanted["x"]}).values()
        np.testing.assert_allclose(y, wanted["y"], atol=1e-5)
    for name, backend in (("model.onnx", "onnxruntime"), ("model.pt2", "torch")):
        assert inferry.Runtime(shutil.copy(FOLDER / name, tmp_path / "blob")).backend == backend


@pytest.mark.parametrize("name", ["model.xml", "model.pt2", "model.pt"])
def test_bf16_when_it_is_asked_for(name):
    if name == "model.xml" and "bf16" not in processor()["features"]:
        pytest.skip("this CPU has no bf16")
    inputs = sample()
    outputs = inferry.Runtime(FOLDER / name, precision="bf16").infer(inputs).values()
    assert_right(outputs, inputs, 0.5)
    with pytest.raises(AssertionError):
        assert_right(outputs, inputs)


@pytest.mark.parametrize(
    ("names", "slots"),
    [
        (["b", "a"], "ba"),
        (["INPUT__1", "anything__0"], "ba"),
        (["b", "x__0"], "ab"),
        (["p", "q"], "ab"),
        (["x__0", "y__0"], None),
        (["x__2"], None),
        (["p", "q", "r"], None),
    ],
)
def test_tritons_rules_for_names(names, slots):
    assert bind(names, ["a", "b"]) == (slots and dict(zip(names, slots, strict=True)))


def test_torchscript_needs_no_description():
    runtime, inputs = inferry.Runtime(FOLDER / "model.pt"), sample()
    for given_as in (inputs, {"INPUT__1": inputs["shift"].tolist(), "INPUT__0": inputs["x"]}):
        outputs = runtime.infer(given_as)
        assert list(outputs) == ["OUTPUT__0", "OUTPUT__1"]
        assert_right(outputs.values(), inputs)
    with pytest.raises(inferry.InferryError, match="shapes cannot be multiplied"):
        runtime.infer({**inputs, "x": inputs["shift"]})


class Unruly(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, given: dict[str, torch.Tensor]):
        self.total.add_(given["a"].mul_(2))
        return {"total": self.total}


def test_torchscript_with_dicts_that_changes_its_input_and_keeps_its_output(tmp_path):
    torch.jit.script(Unruly()).save(tmp_path / "m.pt")
    runtime, a = inferry.Runtime(tmp_path, inputs=[("a", "FP32", [1])]), np.ones(1, np.float32)
    assert [each["total"][0] for each in [runtime.infer({"a": a}) for _ in range(2)]] == [2, 4]
    assert a[0] == 1


def test_a_worker_that_dies_is_replaced_and_none_outlives_its_runtime():
    before = set(psutil.Process().children())
    runtime = inferry.Runtime(FOLDER / "model.savedmodel", settings={"signature": "length"})
    (worker,) = set(psutil.Process().children()) - before
    data = np.array([b"\xff\x00", b""], object)
    worker.kill()
    wait_until(lambda: (worker.status(), worker.num_threads()) == (psutil.STATUS_ZOMBIE, 1))
    outputs = runtime.infer({"data": data})
    assert (outputs["size"].tolist(), outputs["same_bytes"].tolist()) == ([2, 0], data.tolist())
    del runtime
    gc.collect()
    assert set(psutil.Process().children()) <= before


def test_after_a_failed_restart_calls_are_refused_until_the_pause_is_over(monkeypatch):
    monkeypatch.setattr("inferry.core.supervisor.monotonic", lambda: 0)
    with inferry.Runtime(FOLDER / "old.pdmodel") as runtime:
        inputs = {x.name: np.zeros(np.abs(x.shape), DTYPES[x.datatype]) for x in runtime.inputs}
        runtime.close()
        with monkeypatch.context() as patch:
            patch.setattr("inferry.backends.isolation._load", lambda *_: os._exit(3))
            with pytest.raises(inferry.WorkerError, match="status 3"):
                runtime.infer(inputs)
            with pytest.raises(inferry.LoadError, match=r"status 3\. The next try is in 0\.25 s"):
                runtime.infer(inputs)
        monkeypatch.setattr("inferry.core.supervisor.monotonic", lambda: 0.25)
        assert runtime.infer(inputs)


def test_an_abort_is_an_error():
    def abort():
        os.write(2, b"terminate called\n  what():  std::bad_alloc\n")
        signal.raise_signal(signal.SIGKILL)

    with pytest.raises(
        inferry.WorkerError, match="SIGKILL: it asked for more memory than there is"
    ):
        in_worker(abort)


def test_a_worker_starts_while_another_thread_imports_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert in_worker(len, np.zeros(3)) == 3


FIRST_CALLS = """
import sys, threading
from inferry.backends.openvino import ov

def call():
    start.wait()
    ov.Type.f32.to_dtype()

sys.setswitchinterval(1e-6)
start = threading.Barrier(16)
for _ in range(16):
    threading.Thread(target=call).start()
"""


def test_threads_may_make_openvinos_first_calls_at_once():
    subprocess.run([sys.executable, "-c", FIRST_CALLS], check=True, timeout=120)


def test_the_cache_follows_the_content(tmp_path):
    options, made = Options(cache=tmp_path / "cache"), []
    file = identify(copy("old.pdmodel", tmp_path))

    def fetch():
        return store.kept(
            store.place(file, options, ".x"), lambda x: made.append(x.write_text("a"))
        )

    assert fetch() == fetch()
    file.weights.write_bytes(file.weights.read_bytes()[:-1] + b"!")
    assert (fetch().read_text(), len(made), len(list(store.folder(options).iterdir()))) == (
        "a",
        2,
        2,
    )
    with pytest.raises(inferry.LoadError, match="Set INFERRY_CACHE"):
        store.kept(file.path / "x", print)


@pytest.mark.parametrize("name", ["weights.bin", "w" * 200])
def test_the_cache_follows_the_tensors_that_onnx_keeps_apart(tmp_path, name):
    apart = {"save_as_external_data": True, "location": name, "size_threshold": 0}
    onnx.save(onnx.load(ONNX), tmp_path / "m.onnx", **apart)
    file, weights = identify(tmp_path / "m.onnx"), tmp_path / name
    before = store.place(file, Options(), ".plan")
    weights.write_bytes(weights.read_bytes()[::-1])
    assert store.place(file, Options(), ".plan") != before


def test_what_macos_leaves_beside_a_model_is_no_model(tmp_path):
    shutil.copy(ONNX, tmp_path / "net.onnx")
    utc = shutil.copytree(FOLDER.with_name("utc"), tmp_path / "utc")
    for stray in (tmp_path / "._net.onnx", utc / "._model.onnx"):
        stray.write_bytes(b"\0\5\26\7")
    assert "onnxruntime on cpu, in its own precision" in repr(inferry.Runtime(tmp_path))
    assert inferry.ZeroShot(utc).classify("好", ["好评"])[0].label == "好评"


def test_what_onnx_runtimes_providers_are_told():
    def told(*arguments, **options):
        return provider_options(identify(ONNX), Options(*arguments, **options))

    assert told("cuda:1") == {"CUDAExecutionProvider": {"device_id": "1", "use_tf32": "0"}}
    modes = [told("ascend", None, x)["CANNExecutionProvider"] for x in (None, "fp32", "fp16")]
    assert [each["precision_mode"] for each in modes] == [
        "allow_fp32_to_fp16",
        "must_keep_origin_dtype",
        "force_fp16",
    ]
    shapes = {"a": ShapeRange((1, 8), (2, 8), (4, 8)), "b": ShapeRange((1,), (2,), (3,))}
    first, _ = told("cuda", None, "fp16", shapes, settings={"tensorrt": "1"}).values()
    assert (first["trt_fp16_enable"], first["trt_profile_max_shapes"]) == ("True", "a:4x8,b:3")
    with pytest.raises(inferry.LoadError, match="tensorrt=true"):
        told("cuda", None, "fp16")


@pytest.mark.skipif(gpu_count() > 0, reason="there is a GPU")
@pytest.mark.parametrize("name", ["model.onnx", "model.pt"])
def test_a_build_without_cuda_is_not_quietly_the_cpu(name, monkeypatch):
    monkeypatch.setattr(catalog, "gpu_count", lambda: 1)
    with pytest.raises(inferry.LoadError, match=r"has no CUDA"):
        inferry.Runtime(FOLDER / name, device="cuda:0")


def test_another_package_adds_a_backend(tmp_path):
    (info := tmp_path / "abacus-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: abacus\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[inferry.backends]\nabacus = abacus:ENTRY\nbad = no:X")
    (tmp_path / "m.beads").write_text("3")
    source = """
        from inferry.backends import Backend, Entry, Format, TensorSpec

        ENTRY = Entry("abacus", "abacus:Abacus", [Format.OTHER], {"cpu": ()}, is_isolated=True)

        class Abacus(Backend):
            def __init__(self, file, options):
                self.factor = int(file.path.read_text())
                self.inputs, self.outputs = ([TensorSpec(x, "INT64", (-1,))] for x in "xy")

            def run(self, inputs, outputs):
                return {"y": inputs["x"] * self.factor}
    """
    (tmp_path / "abacus.py").write_text(textwrap.dedent(source))
    use = "import inferry; print(inferry.Runtime('m.beads').infer({'x': [2]})['y'])"
    ended = subprocess.run(
        [sys.executable, "-c", use], cwd=tmp_path, capture_output=True, text=True
    )
    assert (ended.stdout, "'bad' is broken" in ended.stderr) == ("[6]\n", True)


@pytest.mark.parametrize("without", ["", "paddle"])
def test_utc_as_paddle_exported_it(without, tmp_path, monkeypatch):
    folder = FOLDER.with_name("utc")
    shutil.copytree(folder, tmp_path / "utc", ignore=shutil.ignore_patterns("*.onnx"))
    monkeypatch.setattr(catalog, "find_spec", lambda name: name not in (without, "paddlelite"))
    question = ["汤很香", "好"], ["好评", "差评"]
    before = set(psutil.Process().children())
    model = inferry.ZeroShot(tmp_path / "utc")
    assert model._model.describe()["backend"] == ("openvino" if without else "paddle")
    scores = [
        [x.score for row in m.classify(*question) for x in row]
        for m in (model, inferry.ZeroShot(folder))
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)
    model.close()
    wait_until(lambda: set(psutil.Process().children()) <= before)


@pytest.mark.parametrize("changed", [None, "name", "datatype", "shape"])
def test_a_description_that_the_file_overrules_is_warned_of(changed, caplog):
    own = inferry.Runtime(ONNX).inputs[0]
    given = {"name": own.name, "datatype": own.datatype, "shape": [7, *own.shape[1:]]}
    if changed:
        given[changed] = {"name": "other", "datatype": "INT8", "shape": [1] * 5}[changed]
    assert inferry.Runtime(ONNX, inputs=[tuple(given.values())]).inputs[0] == own
    assert ("describes its own tensors" in caplog.text) == bool(changed)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("xgboost.model", b"\0\0\0?" + bytes(200), "XGBoost's old binary format"),
        ("checkpoint.tl", b"\4" + bytes(20), "a Treelite checkpoint"),
        ("model.sav", pickle.dumps({"a": 1}, 4), "a pickle, and loading one runs its code"),
    ],
)
def test_a_sound_file_of_another_library_is_called_what_it_is(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(inferry.LoadError, match=words):
        inferry.Runtime(tmp_path / name)


def test_a_pickled_module_is_told_from_its_state(tmp_path):
    module = torch.nn.Linear(2, 2)
    for saved, words in ((module, "a whole module"), (module.state_dict(), "a state_dict")):
        torch.save(saved, tmp_path / "model.pt")
        with pytest.raises(inferry.LoadError, match=words):
            inferry.Runtime(tmp_path / "model.pt")
