"""Paddle Inference. It has a process to itself."""

import os
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import inference

from inferry.backends import store
from inferry.backends.base import Backend, Options, gist, wants_tensorrt, workspace_bytes
from inferry.backends.formats import Format, ModelFile
from inferry.backends.paddle_files import read_program
from inferry.core.errors import InvalidRequestError, LoadError
from inferry.core.tensors import Tensors

_PRECISIONS = {None: "Float32", "fp16": "Half", "bf16": "Bfloat16"}
_KEPT_SHAPES = 16  # oneDNN would keep kernels for every shape that it has met
_FIRST_POOL_MEGABYTES = 256


class Paddle(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        self.inputs, self.outputs, _ = read_program(file)
        config = inference.Config(str(file.path), str(file.weights or ""))
        config.disable_glog_info()
        config.switch_ir_optim(options.switch("ir_optim", True))
        config.set_cpu_math_library_num_threads(options.num_threads)
        with_tensorrt = wants_tensorrt(options)
        if options.kind == "cuda":
            precision = _use_gpu(config, options)
            if with_tensorrt:
                _use_tensorrt(config, file, options, precision)
        elif options.switch("onednn", config.mkldnn_enabled()):
            config.enable_mkldnn()
            config.set_mkldnn_cache_capacity(_KEPT_SHAPES)
        else:
            config.disable_mkldnn()
        self._predictor = inference.create_predictor(config)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        for name, array in inputs.items():
            self._predictor.get_input_handle(name).copy_from_cpu(array)
        try:
            self._predictor.run()
        except ValueError as error:
            raise InvalidRequestError(f"The model refused its input: {gist(error)}") from None
        return {name: self._predictor.get_output_handle(name).copy_to_cpu() for name in outputs}


def _use_gpu(config: Any, options: Options) -> Any:
    """Returns Paddle's name for the precision."""
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # cuDNN and cuBLAS would round fp32 to TF32
    precision = getattr(inference.PrecisionType, _PRECISIONS[options.lowered])
    config.enable_use_gpu(_FIRST_POOL_MEGABYTES, options.index, precision)
    if not config.use_gpu():  # a build for the CPU only logs it
        raise LoadError(
            f"This Paddle can't use {options.device}. Run: "
            "pip uninstall paddlepaddle && pip install paddlepaddle-gpu"
        )
    return precision


def _use_tensorrt(config: Any, file: ModelFile, options: Options, precision: Any) -> None:
    if file.format is Format.PADDLE_JSON or not any(inference.get_trt_compile_version()):
        raise LoadError(
            "Paddle uses TensorRT only for a .pdmodel, and in a build that has it. Use the backend "
            "tensorrt."
        )
    engines = store.engines(file, options, paddle.__version__)
    engines.mkdir(parents=True, exist_ok=True)
    config.set_optim_cache_dir(str(engines))
    config.enable_tensorrt_engine(
        workspace_size=workspace_bytes(options),
        precision_mode=precision,
        use_static=True,
        use_calib_mode=False,
    )
    if options.shapes:
        least, best, most = (
            {x: [*span[i]] for x, span in options.shapes.items()} for i in range(3)
        )
        config.set_trt_dynamic_shape_info(least, most, best)
    else:  # it learns them from the inputs that come
        config.enable_tuned_tensorrt_dynamic_shape()
