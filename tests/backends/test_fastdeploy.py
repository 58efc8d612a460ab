"""Scripts written for FastDeploy 1.x."""

import numpy as np
import pytest
from formats import FOLDER, MLP, assert_right, sample

import inferry
import inferry.compat.fastdeploy as fd
from inferry.backends.identification import identify
from inferry.compat._fastdeploy_arguments import arguments_for


def test_a_script():
    wanted = np.load(MLP / "expected.npz")
    option = fd.RuntimeOption()
    option.set_model_path(f"{MLP}/model.pdmodel", f"{MLP}/model.pdiparams")
    option.use_cpu()
    option.set_cpu_thread_num(thread_num=1)
    option.paddle_infer_option.enable_mkldnn = False
    option.trt_option.set_shape("x", [1, 64], [1, 64], [1, 64])  # which only TensorRT heeds
    runtime = fd.Runtime(option)
    info = runtime.get_input_info(0)
    assert (info.name, info.shape, info.dtype) == ("x", [-1, 64], np.float32)
    assert (runtime.num_inputs(), runtime.num_outputs()) == (1, 1)
    (y,) = runtime.infer({info.name: np.asfortranarray(wanted["x"])})
    np.testing.assert_allclose(y, wanted["y"], atol=1e-5)


def test_buffers_profiling_and_torchscript():
    option, inputs = fd.RuntimeOption(), sample()
    option.set_model_buffer((FOLDER / "model.onnx").read_bytes(), model_format=fd.ModelFormat.ONNX)
    option.use_ort_backend()
    option.set_ort_graph_opt_level(99)
    option.enable_profiling(repeat=2, warmup=1)
    assert_right((runtime := fd.Runtime(option)).infer(inputs), inputs)
    assert runtime.get_profile_time() > 0
    option.disable_profiling()
    unprofiled = fd.Runtime(option)
    option.enable_profiling()  # for the next runtime, and not for one that has been made
    unprofiled.infer(inputs)
    assert unprofiled.get_profile_time() == 0
    option.set_model_buffer(*((FOLDER / f"old.{x}").read_bytes() for x in ("pdmodel", "pdiparams")))
    option.use_openvino_backend()
    option.openvino_option.num_streams = 2
    assert_right(fd.Runtime(option).infer(inputs), inputs)
    option.set_model_path(FOLDER / "model.pt", model_format=fd.ModelFormat.TORCHSCRIPT)
    option.use_poros_backend()
    assert_right(fd.Runtime(option).forward(*inputs.values()), inputs)


def test_the_options_of_other_devices():
    option, file = fd.RuntimeOption(), identify(MLP)
    option.use_gpu(1)
    option.use_paddle_backend()
    option.paddle_infer_option.enable_trt = True
    option.enable_trt_fp16()
    option.set_trt_input_shape("x", min_shape=[1, 64], max_shape=[8, 64])
    option.set_trt_cache_file("engines/model.trt")
    arguments = arguments_for(option, file)
    assert (arguments["device"], arguments["precision"]) == ("cuda:1", "fp16")
    assert arguments["shapes"] == {"x": [[1, 64], [1, 64], [8, 64]]}
    assert (arguments["cache"].name, arguments["settings"]["tensorrt"]) == ("engines", True)
    option = fd.RuntimeOption()
    option.use_ascend()
    option.paddle_lite_option.nnadapter_model_cache_dir = "kept"
    arguments = arguments_for(option, file)
    assert (arguments["backend"], arguments["device"]) == ("paddle_lite", "ascend:0")
    assert arguments["settings"] == {"power_mode": "no_bind", "nnadapter_model_cache_dir": "kept"}


def test_mistakes():
    option = fd.RuntimeOption()
    with pytest.raises(inferry.LoadError, match="set_model_path first"):
        fd.Runtime(option)
    option.set_model_path(FOLDER / "model.onnx")
    with pytest.raises(inferry.LoadError, match=r"Pass model_format=ModelFormat\.ONNX"):
        fd.Runtime(option)
    with pytest.raises(inferry.LoadError, match="can't use KunlunXin"):
        option.use_kunlunxin()
    with pytest.raises(TypeError):
        option.use_ascend(1)
    with pytest.raises(AttributeError):
        option.trt_option.enable_fp61 = True
    with pytest.warns(UserWarning, match="no effect"):
        option.enable_pinned_memory()
