"""FastDeploy's `RuntimeOption`, which only records what it is told."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn

from inferry.core.errors import LoadError

ModelFormat = Enum("ModelFormat", "PADDLE ONNX TORCHSCRIPT RKNN SOPHGO")
LitePowerMode = Enum(
    "LitePowerMode",
    "LITE_POWER_HIGH LITE_POWER_LOW LITE_POWER_FULL LITE_POWER_NO_BIND LITE_POWER_RAND_HIGH "
    "LITE_POWER_RAND_LOW",
    start=0,
)


@dataclass(slots=True)
class OrtOption:
    graph_optimization_level: int = -1
    intra_op_num_threads: int = -1
    inter_op_num_threads: int = -1
    execution_mode: int = -1


@dataclass(slots=True)
class OpenVinoOption:
    device: str = "CPU"
    num_streams: int = 1
    cpu_thread_num: int = -1
    hint: str = "UNDEFINED"
    affinity: str = "YES"
    _shape_info: Any = None
    _cpu_operators: Any = None

    def set_device(self, name: str = "CPU") -> None:
        self.device = name

    def set_shape_info(self, shape_info: Any) -> None:
        self._shape_info = shape_info

    def set_cpu_operators(self, operators: Any) -> None:
        self._cpu_operators = operators


@dataclass(slots=True)
class TrtOption:
    enable_fp16: bool = False
    serialize_file: str = ""
    max_batch_size: int = 32
    max_workspace_size: int = 1 << 30
    _shapes: dict[str, list[Sequence[int]]] = field(default_factory=dict)

    def set_shape(
        self,
        name: str,
        min: Sequence[int],
        opt: Sequence[int] | None = None,
        max: Sequence[int] | None = None,
    ) -> None:
        self._shapes[name] = [min, opt or min, max or opt or min]


@dataclass(slots=True)
class PaddleInferOption:
    enable_mkldnn: bool = True
    enable_trt: bool = False
    collect_trt_shape: bool = False
    switch_ir_optim: bool = True
    enable_log_info: bool = False
    mkldnn_cache_size: int = -1


@dataclass(slots=True)
class PaddleLiteOption:
    power_mode: Any = LitePowerMode.LITE_POWER_NO_BIND
    enable_fp16: bool = False
    cpu_threads: int = -1
    optimized_model_dir: str = ""
    nnadapter_device_names: Sequence[str] = ()
    nnadapter_context_properties: str = ""
    nnadapter_model_cache_dir: str = ""
    nnadapter_subgraph_partition_config_path: str = ""
    nnadapter_mixed_precision_quantization_config_path: str = ""
    nnadapter_dynamic_shape_info: Any = None


@dataclass
class Choices:
    """What FastDeploy's scripts set only through methods."""

    model_file: str = ""
    params_file: str = ""
    buffers: tuple[bytes, bytes] | None = None  # in place of those files
    model_format: ModelFormat = ModelFormat.PADDLE
    device: str = "cpu"
    backend: str | None = None
    threads: int = -1
    profiling: tuple[int, int] | None = None  # the calls to time, and those that come before


class RuntimeOption:
    def __init__(self) -> None:
        self._choices = Choices()
        self.ort_option, self.openvino_option = OrtOption(), OpenVinoOption()
        self.trt_option = TrtOption()
        self.paddle_infer_option, self.paddle_lite_option = PaddleInferOption(), PaddleLiteOption()

    def set_model_path(
        self,
        model_path: str | os.PathLike[str],
        params_path: str | os.PathLike[str] = "",
        model_format: ModelFormat = ModelFormat.PADDLE,
    ) -> None:
        choices = self._choices
        choices.model_file, choices.params_file = os.fspath(model_path), os.fspath(params_path)
        choices.model_format, choices.buffers = model_format, None

    def set_model_buffer(
        self,
        model_buffer: bytes,
        params_buffer: bytes = b"",
        model_format: ModelFormat = ModelFormat.PADDLE,
    ) -> None:
        self._choices.model_format = model_format
        self._choices.buffers = model_buffer, params_buffer

    def use_cpu(self) -> None:
        self._choices.device = "cpu"

    def use_gpu(self, device_id: int = 0) -> None:
        self._choices.device = f"cuda:{device_id}"

    def use_ascend(self) -> None:
        self._choices.device = "ascend:0"

    def use_ort_backend(self) -> None:
        self._choices.backend = "onnxruntime"

    def use_openvino_backend(self) -> None:
        self._choices.backend = "openvino"

    def use_trt_backend(self) -> None:
        self._choices.backend = "tensorrt"

    def use_poros_backend(self) -> None:
        self._choices.backend = "torch"

    def use_paddle_infer_backend(self) -> None:
        self._choices.backend = "paddle"

    def use_paddle_lite_backend(self) -> None:
        self._choices.backend = "paddle_lite"

    use_paddle_backend, use_lite_backend = use_paddle_infer_backend, use_paddle_lite_backend

    def set_cpu_thread_num(self, thread_num: int = -1) -> None:
        self._choices.threads = thread_num

    def enable_profiling(
        self, inclue_h2d_d2h: bool = False, repeat: int = 100, warmup: int = 50
    ) -> None:
        """Copies to and from a device always count."""
        self._choices.profiling = repeat, warmup

    def disable_profiling(self) -> None:
        self._choices.profiling = None

    # The older ways to set the fields of the groups.

    def set_ort_graph_opt_level(self, level: int = -1) -> None:
        self.ort_option.graph_optimization_level = level

    def set_trt_input_shape(
        self,
        tensor_name: str,
        min_shape: Sequence[int],
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
    ) -> None:
        self.trt_option.set_shape(tensor_name, min_shape, opt_shape, max_shape)

    def enable_trt_fp16(self) -> None:
        self.trt_option.enable_fp16 = True

    def disable_trt_fp16(self) -> None:
        self.trt_option.enable_fp16 = False

    def set_trt_cache_file(self, cache_file_path: str) -> None:
        self.trt_option.serialize_file = cache_file_path

    def set_trt_max_batch_size(self, trt_max_batch_size: int) -> None:
        self.trt_option.max_batch_size = trt_max_batch_size

    def set_trt_max_workspace_size(self, trt_max_workspace_size: int) -> None:
        self.trt_option.max_workspace_size = trt_max_workspace_size

    def enable_paddle_to_trt(self) -> None:
        self.use_paddle_infer_backend()
        self.paddle_infer_option.enable_trt = True

    def enable_paddle_trt_collect_shape(self) -> None:
        self.paddle_infer_option.collect_trt_shape = True

    def set_paddle_mkldnn(self, use_mkldnn: bool = True) -> None:
        self.paddle_infer_option.enable_mkldnn = use_mkldnn

    def enable_lite_fp16(self) -> None:
        self.paddle_lite_option.enable_fp16 = True

    def disable_lite_fp16(self) -> None:
        self.paddle_lite_option.enable_fp16 = False

    def set_lite_power_mode(self, mode: LitePowerMode | int) -> None:
        self.paddle_lite_option.power_mode = mode

    def set_lite_device_names(self, device_names: Sequence[str]) -> None:
        self.paddle_lite_option.nnadapter_device_names = device_names

    def set_lite_context_properties(self, context_properties: str) -> None:
        self.paddle_lite_option.nnadapter_context_properties = context_properties

    def set_lite_model_cache_dir(self, model_cache_dir: str) -> None:
        self.paddle_lite_option.nnadapter_model_cache_dir = model_cache_dir

    # What has no counterpart here.

    def enable_pinned_memory(self) -> None:
        warn_of_idle("enable_pinned_memory")

    def disable_pinned_memory(self) -> None:
        warn_of_idle("disable_pinned_memory")

    def set_external_raw_stream(self, cuda_stream: object) -> None:
        warn_of_idle("set_external_raw_stream")

    def use_kunlunxin(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("KunlunXin")

    def use_rknpu2(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("RKNPU2")

    def use_sophgo(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("Sophgo")

    def use_ipu(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("an IPU")

    def set_encryption_key(self, encryption_key: str) -> NoReturn:
        _refuse("an encrypted model")


def choices_of(option: RuntimeOption) -> Choices:
    return option._choices


def warn_of_idle(name: str) -> None:
    warnings.warn(f"{name} is accepted, and has no effect.", stacklevel=3)


def _refuse(what: str) -> NoReturn:
    raise LoadError(f"Inferry can't use {what}. It runs plain models on cpu, cuda and ascend.")
