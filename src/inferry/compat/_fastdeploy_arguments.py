"""What FastDeploy's options mean to an `inferry.Runtime`."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from inferry.backends import Format, ModelFile, Options, catalog
from inferry.compat._fastdeploy_options import (
    LitePowerMode,
    RuntimeOption,
    choices_of,
    warn_of_idle,
)
from inferry.core.errors import LoadError

_GRAPH_LEVELS = {0: "2", 1: "-1", 2: "1", 99: "0"}  # from ONNX Runtime's numbers to Triton's
_HINTS = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


def arguments_for(option: RuntimeOption, file: ModelFile) -> dict[str, Any]:
    """As in FastDeploy, only the options of the backend in use count."""
    choices = choices_of(option)
    backend, device = choices.backend, choices.device
    if not backend and device.startswith("ascend") and file.format is not Format.ONNX:
        backend = "paddle_lite"
    backend = backend or catalog.choose(None, file, Options(device)).name
    arguments = _READERS[backend](option) if backend in _READERS else {}
    threads = max(arguments.pop("threads", -1), 0) or max(choices.threads, 0) or None
    return {"backend": backend, "device": device, "threads": threads, **arguments}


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
    _warn_if_set(own, "affinity", "_shape_info", "_cpu_operators")
    settings: dict[str, object] = {"NUM_STREAMS": own.num_streams} if own.num_streams > 1 else {}
    settings |= {"PERFORMANCE_HINT": own.hint} if own.hint in _HINTS else {}
    return {"threads": own.cpu_thread_num, "settings": settings}


def _for_tensorrt(option: RuntimeOption) -> dict[str, Any]:
    """Engines are kept beside `serialize_file`, under names that tell when they are stale."""
    own = option.trt_option
    _warn_if_set(own, "max_batch_size")
    return {
        "precision": "fp16" if own.enable_fp16 else None,
        "shapes": own._shapes,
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
        if choices_of(option).device == "cpu":
            warn_of_idle(f"On the CPU, {name}")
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
            warn_of_idle(name.lstrip("_"))
