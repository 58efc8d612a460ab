"""Paddle Lite has no wheel for this Python, so its tests are run again by one that it has."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from formats import FOLDER, MLP, sample

import inferry
import inferry.compat.fastdeploy as fd
from inferry.backends.base import Options
from inferry.backends.identification import identify
from inferry.backends.paddle_lite import configure

HERE = Path(__file__).parent
PYTHON = Path(sys.prefix, "lite/bin/python")
HAS_LITE = bool(find_spec("paddlelite"))
needs_lite = pytest.mark.skipif(not HAS_LITE, reason="run on Python 3.10, by the first test")


def lite_option(model, weights, *, ascend=False):
    option = fd.RuntimeOption()
    option.set_model_path(model, weights)
    option.use_ascend() if ascend else option.use_cpu()
    option.use_paddle_lite_backend()
    return option


@pytest.mark.skipif(HAS_LITE, reason="paddlelite is installed here")
@pytest.mark.skipif(not PYTHON.exists(), reason="paddlelite is not installed: it needs python3.10")
def test_on_python_3_10():
    paths = os.pathsep.join(map(str, (HERE.parents[1] / "src", HERE.parent)))
    command = [PYTHON, "-m", "pytest", "-qv", f"--confcutdir={HERE}", "-pno:cacheprovider"]
    command += ["-k", "paddle_lite", HERE / "test_contract.py", __file__]
    ended = subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, capture_output=True)
    assert ended.returncode == 0, ended.stdout.decode()
    assert b"by the first test" not in ended.stdout


def test_a_folder_given_as_both_paths():
    with pytest.raises(inferry.LoadError, match="is a folder") as caught:
        fd.Runtime(lite_option(MLP, MLP, ascend=True))
    assert f"set_model_path('{MLP}/model.pdmodel', '{MLP}/model.pdiparams')" in str(caught.value)


@pytest.mark.skipif(HAS_LITE, reason="it is installed")
def test_where_it_is_missing():
    with pytest.raises(
        inferry.LoadError, match=r"inferry\[paddle-lite\].*Or use the backend paddle"
    ):
        inferry.Runtime(MLP, backend="paddle_lite")


@needs_lite
def test_a_paddle_model_is_optimised_once(tmp_path):
    wanted, stamps = np.load(MLP / "expected.npz"), []
    option = lite_option(MLP / "model.pdmodel", MLP / "model.pdiparams")
    option.paddle_lite_option.optimized_model_dir = str(tmp_path)
    for _ in range(2):
        (y,) = fd.Runtime(option).infer({"x": wanted["x"]})
        np.testing.assert_allclose(y, wanted["y"], atol=1e-5)
        stamps.append([each.stat().st_mtime_ns for each in tmp_path.rglob("*.nb")])
    assert len(stamps[0]) == 1
    assert stamps[0] == stamps[1]


@needs_lite
def test_an_abort_fails_one_call():
    runtime, good = inferry.Runtime(FOLDER / "model.nb"), sample(3)
    with pytest.raises(inferry.WorkerError, match="SIGABRT: Wrong broadcast type"):
        runtime.infer({**good, "shift": sample(2)["shift"]})
    assert len(runtime.infer(good)) == 2


@needs_lite
def test_ascend_is_not_quietly_the_cpu():
    with pytest.raises(inferry.LoadError, match="nnadapter_with_huawei_ascend_npu=ON"):
        fd.Runtime(lite_option(MLP / "model.pdmodel", MLP / "model.pdiparams", ascend=True))


def settings_in_the_library(options):
    from paddlelite import lite

    config = configure(lite, identify(MLP), options)
    return (
        config.nnadapter_device_names(),
        config.nnadapter_context_properties(),
        config.nnadapter_model_cache_dir(),
    )


@needs_lite
def test_nnadapters_settings_reach_the_library():
    settings = {"nnadapter_context_properties": "A=1;", "nnadapter_model_cache_dir": "kept"}
    names, properties, cache = settings_in_the_library(Options("ascend:3", settings=settings))
    assert (names, cache) == (["huawei_ascend_npu"], "kept")
    assert {"A=1", "HUAWEI_ASCEND_NPU_SELECTED_DEVICE_IDS=3"} < set(properties.split(";"))
