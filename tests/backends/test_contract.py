"""What every backend must do, with every format that it reads, on every device that is here.

test_paddle_lite.py runs this file again on Python 3.10.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from formats import DECLARED, FOLDER, READS, assert_right, copy, sample
from skips import need_wheels

import inferry
from inferry.core.machine import gpu_count

SHAPES = {name: [(1, size), (4, size), (32, size)] for name, _, (_, size) in DECLARED}
HAS = {"cpu": True, "cuda:0": gpu_count() > 0, "ascend:0": Path("/dev/davinci_manager").exists()}
OUTPUTS = {
    **dict.fromkeys(["model.pt", "model.pt2"], ("OUTPUT__0", "OUTPUT__1")),
    **dict.fromkeys(["old.pdmodel", "model.nb"], ("elementwise_add_0.tmp_0", "reduce_sum_0.tmp_0")),
    "model.json": ("fetch_name_0", "fetch_name_1"),
    "model.tflite": ("StatefulPartitionedCall:0", "StatefulPartitionedCall:1"),
}
CASES = [
    *((backend, name, "cpu", "") for backend, names in READS.items() for name in names),
    *(
        (each, READS[each][0], "cuda:0", "")
        for each in ("onnxruntime", "torch", "tensorflow", "paddle")
    ),
    *((each, READS[each][0], "cuda:0", "tensorrt") for each in ("onnxruntime", "paddle")),
    ("torch", "model.pt2", "cuda:0", ""),
    ("tensorrt", "model.onnx", "cuda:0", ""),
    ("onnxruntime", "model.onnx", "ascend:0", ""),
    ("paddle_lite", "old.pdmodel", "ascend:0", ""),
]


def require(backend, name, device="cpu"):
    if not HAS[device]:
        pytest.skip(f"there is no {device}")
    if backend == "paddle_lite" and not find_spec("paddlelite"):
        pytest.skip("run on Python 3.10 by test_paddle_lite.py")
    if backend == "onnxruntime" and name != "model.onnx":
        need_wheels("paddle2onnx")


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(filter(None, case)))
def runtime(request):
    backend, name, device, switch = request.param
    require(backend, name, device)
    options = {
        "inputs": DECLARED if name == "model.pt" else (),
        "settings": {switch: True} if switch else {},
    }
    with inferry.Runtime(
        FOLDER / name, backend=backend, device=device, threads=1, shapes=SHAPES, **options
    ) as made:
        assert (made.backend, made.device) == (backend, device)
        made.file = name
        yield made


def test_it_describes_its_tensors_as_the_file_does(runtime):
    y, z = OUTPUTS.get(runtime.file, "yz")
    inputs = [(name, kind, (*shape,)) for name, kind, shape in DECLARED]
    is_unordered = runtime.file in ("model.savedmodel", "model.tflite")
    assert [spec[:3] for spec in runtime.inputs] == (sorted(inputs) if is_unordered else inputs)
    assert [spec[:3] for spec in runtime.outputs] == [(y, "FP32", (-1, 8)), (z, "FP32", (-1, 1))]


def test_answers_are_right_in_full_precision_and_are_the_callers_to_keep(runtime):
    samples = [sample(rows, seed) for seed, rows in enumerate((3, 3, 1, 32, 2))]
    for inputs, outputs in zip(samples, list(map(runtime.infer, samples)), strict=True):
        assert list(outputs) == [spec.name for spec in runtime.outputs]
        assert_right(outputs.values(), inputs)
        assert all(array.flags.writeable for array in outputs.values())


def test_arrays_of_any_layout(runtime):
    x, shift = sample(8).values()
    frozen = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    for view in (np.asfortranarray(x), x[::-1, ::-1], np.repeat(x, 2, 1)[:, ::2], frozen):
        inputs = {"shift": np.broadcast_to(shift[0], (8, 1)), "x": view}
        assert_right(runtime.infer(inputs).values(), inputs)


def test_one_output_by_name(runtime):
    name, inputs = runtime.outputs[1].name, sample()
    (only,) = runtime.infer(inputs, [name]).values()
    np.testing.assert_array_equal(only, runtime.infer(inputs)[name])


def test_several_threads_at_once(runtime):
    samples = [sample(1 + seed % 5, seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(samples, pool.map(runtime.infer, samples), strict=True):
            assert_right(outputs.values(), inputs)


def test_bad_input_is_refused_and_the_next_call_answered(runtime):
    good = sample()
    for bad, words in (
        ({"x": good["x"]}, "takes a dict of the inputs"),
        ({**good, "x": good["x"].astype(np.float64)}, "must be FP32"),
        ({**good, "x": good["x"][:, :5]}, r"must have \[-1, 64\]"),
        (sample(33), r"outside \[1, 64\] to \[32, 64\]"),
    ):
        with pytest.raises(inferry.InvalidRequestError, match=words):
            runtime.infer(bad)
    assert_right(runtime.infer(good).values(), good)


@pytest.mark.parametrize(("backend", "name"), [(b, x) for b, names in READS.items() for x in names])
def test_a_file_that_is_cut_off_or_a_pointer(backend, name, tmp_path):
    require(backend, name)
    model = copy(name, tmp_path)
    parts = [each for each in tmp_path.rglob("*") if each.is_file() and "finger" not in each.name]
    for part in parts:
        whole = part.read_bytes()
        part.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        with pytest.raises(inferry.LoadError, match="git lfs pull"):
            inferry.Runtime(model, backend=backend)
        part.write_bytes(whole)
    largest = max(parts, key=os.path.getsize)
    for part in [largest] if backend == "tensorflow" else parts:  # which takes seconds to start
        whole = part.read_bytes()
        part.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(inferry.LoadError, match="cut off") as caught:
            inferry.Runtime(model, backend=backend)
        assert "bad_alloc" not in str(caught.value)
        part.write_bytes(whole)
