"""FastDeploy's `RuntimeOption`, and what it means to a `Runtime`."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

from inferry.backends import catalog
from inferry.backends.base import Options
from inferry.backends.formats import Format, ModelFile
from inferry.core.errors import LoadError

ModelFormat = Enum("ModelFormat", "PADDLE ONNX TORCHSCRIPT RKNN SOPHGO")
LitePowerMode = Enum(
    "LitePowerMode",
    "LITE_POWER_HIGH LITE_POWER_LOW LITE_POWER_FULL LITE_POWER_NO_BIND LITE_POWER_RAND_HIGH "
    "LITE_POWER_RAND_LOW",
    start=0,
)

_GRAPH_LEVELS = {0: "2", 1: "-1", 2: "1", 99: "0"}  # from ONNX Runtime's numbers to Triton's
_HINTS = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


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
    shape_info: Any = None
    cpu_operators: Any = None

    def set_device(self, name: str = "CPU") -> None:
        self.device = name

    def set_shape_info(self, shape_info: Any) -> None:
        self.shape_info = shape_info

    def set_cpu_operators(self, operators: Any) -> None:
        self.cpu_operators = operators


@dataclass(slots=True)
class TrtOption:
    enable_fp16: bool = False
    serialize_file: str = ""
    max_batch_size: int = 32
    max_workspace_size: int = 1 << 30
    shapes: dict[str, list[Sequence[int]]] = field(default_factory=dict)

    def set_shape(
        self,
        name: str,
        min: Sequence[int],
        opt: Sequence[int] | None = None,
        max: Sequence[int] | None = None,
    ) -> None:
        self.shapes[name] = [min, opt or min, max or opt or min]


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


def _setter(group: str, name: str, *fixed: object) -> Callable[..., None]:
    """One of the older methods, each of which sets one field: to its argument, or to `fixed`."""

    def set_field(self: "RuntimeOption", *arguments: object, **keywords: object) -> None:
        value, *_ = *arguments, *keywords.values(), *fixed
        setattr(getattr(self, group) if group else self, name, value)

    return set_field


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise LoadError(f"Inferry can't use {what}. It runs plain models on cpu, cuda and ascend.")

    return refuse


def _idle(name: str) -> Callable[..., None]:
    return lambda *_, **__: _warn(name)


class RuntimeOption:
    def __init__(self) -> None:
        self.model_file = self.params_file = ""
        self.model_format = ModelFormat.PADDLE
        self.buffers: tuple[bytes, bytes] | None = None
        self.device, self.cpu_thread_num = "cpu", -1
        self.backend: str | None = None
        self.profiling: tuple[int, int] | None = None
        self.ort_option, self.openvino_option = OrtOption(), OpenVinoOption()
        self.trt_option = TrtOption()
        self.paddle_infer_option, self.paddle_lite_option = PaddleInferOption(), PaddleLiteOption()

    def set_model_path(
        self,
        model_path: str | os.PathLike[str],
        params_path: str | os.PathLike[str] = "",
        model_format: ModelFormat = ModelFormat.PADDLE,
    ) -> None:
        self.model_file, self.params_file = os.fspath(model_path), os.fspath(params_path)
        self.model_format, self.buffers = model_format, None

    def set_model_buffer(
        self,
        model_buffer: bytes,
        params_buffer: bytes = b"",
        model_format: ModelFormat = ModelFormat.PADDLE,
    ) -> None:
        self.model_format, self.buffers = model_format, (model_buffer, params_buffer)

    def use_gpu(self, device_id: int = 0) -> None:
        self.device = f"cuda:{device_id}"

    def set_trt_input_shape(
        self,
        tensor_name: str,
        min_shape: Sequence[int],
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
    ) -> None:
        self.trt_option.set_shape(tensor_name, min_shape, opt_shape, max_shape)

    def enable_paddle_to_trt(self) -> None:
        self.backend, self.paddle_infer_option.enable_trt = "paddle", True

    def enable_profiling(
        self, inclue_h2d_d2h: bool = False, repeat: int = 100, warmup: int = 50
    ) -> None:
        """Copies to and from a device always count."""
        self.profiling = repeat, warmup

    use_cpu = _setter("", "device", "cpu")
    use_ascend = _setter("", "device", "ascend:0")
    use_ort_backend = _setter("", "backend", "onnxruntime")
    use_openvino_backend = _setter("", "backend", "openvino")
    use_trt_backend = _setter("", "backend", "tensorrt")
    use_poros_backend = _setter("", "backend", "torch")
    use_paddle_infer_backend = use_paddle_backend = _setter("", "backend", "paddle")
    use_paddle_lite_backend = use_lite_backend = _setter("", "backend", "paddle_lite")
    set_cpu_thread_num = _setter("", "cpu_thread_num", -1)
    disable_profiling = _setter("", "profiling", None)

    set_ort_graph_opt_level = _setter("ort_option", "graph_optimization_level", -1)
    enable_trt_fp16 = _setter("trt_option", "enable_fp16", True)
    disable_trt_fp16 = _setter("trt_option", "enable_fp16", False)
    set_trt_cache_file = _setter("trt_option", "serialize_file")
    set_trt_max_batch_size = _setter("trt_option", "max_batch_size")
    set_trt_max_workspace_size = _setter("trt_option", "max_workspace_size")
    set_paddle_mkldnn = _setter("paddle_infer_option", "enable_mkldnn", True)
    enable_paddle_trt_collect_shape = _setter("paddle_infer_option", "collect_trt_shape", True)
    enable_lite_fp16 = _setter("paddle_lite_option", "enable_fp16", True)
    disable_lite_fp16 = _setter("paddle_lite_option", "enable_fp16", False)
    set_lite_power_mode = _setter("paddle_lite_option", "power_mode")
    set_lite_device_names = _setter("paddle_lite_option", "nnadapter_device_names")
    set_lite_context_properties = _setter("paddle_lite_option", "nnadapter_context_properties")
    set_lite_model_cache_dir = _setter("paddle_lite_option", "nnadapter_model_cache_dir")

    enable_pinned_memory = _idle("enable_pinned_memory")
    disable_pinned_memory = _idle("disable_pinned_memory")
    set_external_raw_stream = _idle("set_external_raw_stream")
    use_kunlunxin, use_rknpu2 = _refusal("KunlunXin"), _refusal("RKNPU2")
    use_sophgo, use_ipu = _refusal("Sophgo"), _refusal("an IPU")
    set_encryption_key = _refusal("an encrypted model")


def arguments_for(option: RuntimeOption, file: ModelFile) -> dict[str, Any]:
    """As in FastDeploy, only the options of the backend in use count."""
    backend = option.backend
    if not backend and option.device.startswith("ascend") and file.format is not Format.ONNX:
        backend = "paddle_lite"
    backend = backend or catalog.choose(None, file, Options(option.device)).name
    arguments = _READERS[backend](option) if backend in _READERS else {}
    threads = max(arguments.pop("threads", -1), 0) or max(option.cpu_thread_num, 0) or None
    return {"backend": backend, "device": option.device, "threads": threads, **arguments}


def _for_ort(option: RuntimeOption) -> dict[str, Any]:
    own = option.ort_option
    settings = {
        "graph_level": _GRAPH_LEVELS.get(own.graph_optimization_level, -1),
        "inter_op_thread_count": own.inter_op_num_threads,
        "execution_mode": own.execution_mode,
    }
    given = {name: value for name, value in settings.items() if value != -1}
    return {"threads": own.intra_op_num_threads, "settings": given}


def _for_openvino(option: RuntimeOption) -> dict[str, Any]:
    own = option.openvino_option
    if own.device != "CPU":
        raise LoadError(f"OpenVINO runs on the CPU here, and not on {own.device!r}.")
    _warn_if_set(own, "affinity", "shape_info", "cpu_operators")
    settings: dict[str, object] = {"NUM_STREAMS": own.num_streams} if own.num_streams > 1 else {}
    settings |= {"PERFORMANCE_HINT": own.hint} if own.hint in _HINTS else {}
    return {"threads": own.cpu_thread_num, "settings": settings}


def _for_tensorrt(option: RuntimeOption) -> dict[str, Any]:
    """Engines are kept beside `serialize_file`, under names that tell when they are stale."""
    own = option.trt_option
    _warn_if_set(own, "max_batch_size")
    return {
        "precision": "fp16" if own.enable_fp16 else None,
        "shapes": own.shapes,
        "cache": Path(own.serialize_file).parent if own.serialize_file else None,
        "settings": {"workspace_bytes": own.max_workspace_size},
    }


def _for_paddle(option: RuntimeOption) -> dict[str, Any]:
    own = option.paddle_infer_option
    _warn_if_set(own, "enable_log_info", "mkldnn_cache_size")
    arguments = _for_tensorrt(option) if own.enable_trt else {"settings": {}}
    if own.enable_trt and own.collect_trt_shape:  # without shapes, Paddle collects its own
        del arguments["shapes"]
    switches = {
        "tensorrt": (own.enable_trt, False),
        "onednn": (own.enable_mkldnn, True),
        "ir_optim": (own.switch_ir_optim, True),
    }
    arguments["settings"] |= {name: x for name, (x, usual) in switches.items() if x != usual}
    return arguments


def _for_lite(option: RuntimeOption) -> dict[str, Any]:
    own = option.paddle_lite_option
    _warn_if_set(own, "nnadapter_dynamic_shape_info")
    settings = {"power_mode": LitePowerMode(own.power_mode).name[len("LITE_POWER_") :].lower()}
    for name in (each.name for each in fields(own) if each.name.startswith("nnadapter_")):
        if not (value := getattr(own, name)) or name.endswith("_info"):
            continue
        if option.device == "cpu":
            _warn(f"On the CPU, {name}")
        else:
            settings[name] = ",".join(value) if isinstance(value, list | tuple) else str(value)
    return {
        "threads": own.cpu_threads,
        "precision": "fp16" if own.enable_fp16 else None,
        "cache": own.optimized_model_dir or None,
        "settings": settings,
    }


_READERS = {
    "onnxruntime": _for_ort,
    "openvino": _for_openvino,
    "tensorrt": _for_tensorrt,
    "paddle": _for_paddle,
    "paddle_lite": _for_lite,
}


def _warn_if_set(group: Any, *names: str) -> None:
    for name in names:
        if getattr(group, name) != getattr(type(group)(), name):
            _warn(name)


def _warn(name: str) -> None:
    warnings.warn(f"{name} is accepted, and has no effect.", stacklevel=3)
