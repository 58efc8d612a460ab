"""ONNX Runtime."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from inferry.backends import store
from inferry.backends.base import (
    Backend,
    Options,
    as_text,
    ascend_precision_mode,
    load_op_libraries,
    wants_tensorrt,
    workspace_bytes,
)
from inferry.backends.formats import Format, ModelFile, damaged, parts
from inferry.backends.onnx_sequences import SequenceOutputs, element_type, try_out
from inferry.core.errors import InvalidRequestError, LoadError, ModelError, quote
from inferry.core.files import private_copy
from inferry.core.tensors import DTYPES, Array, ColumnSpec, Tensors, TensorSpec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf

_RENAMED = {
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}
_TABLE_EXPORTERS = ("skl2onnx", "OnnxMLTools")
_ONNX_BFLOAT16 = 16
_FATAL_ONLY = 4  # its errors are raised, and need not be printed too
_LEVELS = {"0": "ENABLE_ALL", "-1": "ENABLE_BASIC", "1": "ENABLE_EXTENDED", "2": "DISABLE_ALL"}
_BUILDS = {"cuda": "onnxruntime-gpu", "ascend": "onnxruntime-cann"}
_OWN = (
    "inter_op_thread_count",
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    "graph_level",
    "op_libraries",
    "tensorrt",
    "workspace_bytes",
)
_TENSORRT_SWITCHES = (  # besides those whose names end in _enable
    "trt_detailed_build_log",
    "trt_dump_ep_context_model",
    "trt_dump_subgraphs",
    "trt_engine_hw_compatible",
    "trt_force_sequential_engine_build",
    "trt_force_timing_cache",
    "trt_int8_use_native_calibration_table",
    "trt_layer_norm_fp32_fallback",
)


class OnnxRuntime(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        providers, session_options = _providers(file, options), _session_options(options)
        path = file.path
        if file.format is not Format.ONNX:
            from inferry.backends.exporters import as_onnx

            path = as_onnx(file, options)
        try:
            with _apart_from_writers(path) as source:
                self._session = ort.InferenceSession(
                    source, session_options, list(providers.items()), enable_fallback=False
                )
        except InvalidProtobuf:
            raise damaged(path, "an ONNX model") from None
        except Exception as error:
            raise LoadError(f"ONNX Runtime can't load {path}: {_gist(error)}") from error
        if failed := providers.keys() - set(self._session.get_providers()):
            raise LoadError(
                f"ONNX Runtime couldn't start its {min(failed)}. Check that the libraries of "
                f"{options.device} are installed, in the versions that this build needs."
            )
        self._session.disable_fallback()
        self._quietly = ort.RunOptions()
        self._quietly.log_severity_level = _FATAL_ONLY
        self.inputs = [_spec(each) for each in self._session.get_inputs()]
        self.inputs += [
            _spec(each, optional=True) for each in self._session.get_overridable_initializers()
        ]
        self._texts = {spec.name for spec in self.inputs if spec.datatype == "BYTES"}
        is_table = self._session.get_modelmeta().producer_name in _TABLE_EXPORTERS
        if is_table:
            self.inputs = list(map(_as_cells, self.inputs))
        self._sequences = self._describe_outputs(is_table)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if self._sequences is None:
            return self._run(inputs, outputs)
        return self._sequences.as_tensors(partial(self._run, inputs), outputs)

    def _describe_outputs(self, is_table: bool) -> SequenceOutputs | None:
        own = self._session.get_outputs()
        self.outputs = [_spec(each, element_type(each.type)) for each in own]
        self._has_bf16 = any(spec.datatype == "BF16" for spec in (*self.inputs, *self.outputs))
        if not (names := [each.name for each in own if each.type.startswith("seq(")]):
            return None
        maps = {each.name for each in own if each.type.startswith("seq(map(")}
        trials = try_out(partial(self._run, outputs=names), self.inputs)
        sequences = SequenceOutputs(self.outputs, names, maps, trials, splits=is_table)
        self.outputs = sequences.specs
        return sequences

    def _run(self, inputs: Tensors, outputs: Sequence[str]) -> dict[str, Any]:
        if self._texts:
            inputs = inputs | {x: as_text(x, inputs[x]) for x in self._texts & inputs.keys()}
        try:
            if self._has_bf16:  # which it can't take from numpy, or give to it
                values = {name: _to_value(array) for name, array in inputs.items()}
                results = self._session.run_with_ort_values(outputs, values, self._quietly)
                arrays = list(map(_from_value, results))
            else:
                arrays = self._session.run(outputs, inputs, self._quietly)
        except InvalidArgument as error:
            raise InvalidRequestError(f"The model refused its input: {_gist(error)}") from error
        except Exception as error:
            raise ModelError(f"The model failed: {_gist(error)}") from error
        return dict(zip(outputs, arrays, strict=True))


def _apart_from_writers(model: Path) -> AbstractContextManager[Path]:
    """ONNX Runtime maps external data. Any that lies outside the folder is left to its checks."""
    _, *external = parts(ModelFile(Format.ONNX, model))
    homes = model.parent.resolve(), model.resolve().parent  # the hub's cache is made of links
    is_inside = all(
        not os.path.relpath(each, model.parent).startswith("..")
        and any(map(each.resolve().is_relative_to, homes))
        for each in external
    )
    return private_copy(model, external) if external and is_inside else nullcontext(model)


def provider_options(file: ModelFile, options: Options) -> dict[str, dict[str, str]]:
    """The providers that the options ask for, in order. Settings not of the session go to them."""
    given = {k: v for k, v in options.settings.items() if k not in _OWN and "." not in k}
    device = {"device_id": str(options.index)}
    with_tensorrt = wants_tensorrt(options)
    if options.kind == "cpu":
        if given:
            raise LoadError(
                f"On a CPU, ONNX Runtime has no setting {quote(min(given))}. It has "
                f"{', '.join(_OWN)}, and its session's entries, such as session.use_env_allocators."
            )
        return {"CPUExecutionProvider": {}}
    if options.kind == "ascend":
        mode = ascend_precision_mode(options)
        return {"CANNExecutionProvider": {**device, "precision_mode": mode, **given}}
    tensorrt = {name: given.pop(name) for name in list(given) if name.startswith("trt_")}
    for name in tensorrt:
        if name.endswith("_enable") or name in _TENSORRT_SWITCHES:
            tensorrt[name] = str(options.switch(name))  # it takes True, and refuses Triton's 1
    cuda = {"CUDAExecutionProvider": {**device, "use_tf32": "0", **given}}
    if with_tensorrt:
        return {"TensorrtExecutionProvider": device | _tensorrt(file, options) | tensorrt, **cuda}
    if options.lowered or tensorrt:
        raise LoadError("On CUDA, fp16 and the trt_ settings need the setting tensorrt=true.")
    return cuda


def _tensorrt(file: ModelFile, options: Options) -> dict[str, str]:
    chosen = {
        "trt_fp16_enable": str(options.lowered == "fp16"),
        "trt_max_workspace_size": str(workspace_bytes(options)),
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(store.engines(file, options, ort.__version__)),
    }
    for index, bound in enumerate(("min", "opt", "max") if options.shapes else ()):
        chosen[f"trt_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, span[index]))}" for name, span in options.shapes.items()
        )
    return chosen


def _providers(file: ModelFile, options: Options) -> dict[str, dict[str, str]]:
    """Asked for one that it lacks, it would warn and use the CPU."""
    providers = provider_options(file, options)
    if missing := providers.keys() - set(ort.get_available_providers()):
        raise LoadError(
            f"This build of ONNX Runtime has no {min(missing)}. For {options.device}, run: "
            f"pip uninstall onnxruntime && pip install {_BUILDS[options.kind]}"
        )
    if options.kind == "cuda":
        ort.preload_dlls()  # the CUDA and cuDNN that pip installs are on no library path
    if tensorrt := providers.get("TensorrtExecutionProvider"):
        Path(tensorrt["trt_engine_cache_path"]).mkdir(parents=True, exist_ok=True)
    return providers


def _session_options(options: Options) -> Any:
    session = ort.SessionOptions()
    session.log_severity_level = _FATAL_ONLY
    session.intra_op_num_threads = options.num_threads
    session.add_session_config_entry("session.force_spinning_stop", "1")
    load_op_libraries(options, session.register_custom_ops_library)
    for name, value in options.settings.items():
        try:
            if name == "inter_op_thread_count":
                session.inter_op_num_threads = int(value)
            elif name == "execution_mode":
                session.execution_mode = ort.ExecutionMode(int(value))
            elif name == "enable_mem_arena":
                session.enable_cpu_mem_arena = options.switch(name)
            elif name == "enable_mem_pattern":
                session.enable_mem_pattern = options.switch(name)
            elif name == "graph_level":
                level = getattr(ort.GraphOptimizationLevel, f"ORT_{_LEVELS[value]}")
                session.graph_optimization_level = level
            elif "." in name:
                session.add_session_config_entry(name, value)
        except (KeyError, ValueError):
            raise LoadError(f"ONNX Runtime can't take {quote(value)} for {name}.") from None
    return session


def _spec(tensor: Any, kind: str = "", *, optional: bool = False) -> TensorSpec:
    element = (kind or tensor.type).removeprefix("tensor(").removesuffix(")")
    datatype = _RENAMED.get(element, element.upper())
    if datatype not in DTYPES:
        raise LoadError(
            f"The model's {quote(tensor.name)} is a {tensor.type}. Only tensors of numbers and "
            "strings can be served, and as outputs, sequences of those or of maps."
        )
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, datatype, shape, optional)


def _as_cells(spec: TensorSpec) -> TensorSpec:
    """Only floats have a missing value."""
    return ColumnSpec(*spec) if spec.datatype.startswith("FP") and len(spec.shape) == 2 else spec


def _to_value(array: Array) -> Any:
    if array.dtype != DTYPES["BF16"]:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)


def _from_value(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    content = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(content, DTYPES["BF16"]).reshape(value.shape())


def _gist(error: Exception) -> str:
    """Without the prefix that all of its messages have."""
    return " ".join(str(error).split(" : ", 3)[-1].split())
