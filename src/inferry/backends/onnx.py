"""ONNX Runtime."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.backends.base import Backend, Options
from inferry.core.errors import InvalidRequestError, LoadError, ModelError, quote
from inferry.core.machine import thread_budget
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

_RENAMED = {
    "float16": "FP16",
    "float": "FP32",
    "double": "FP64",
    "bfloat16": "BF16",
    "string": "BYTES",
}
_ONNX_BFLOAT16 = 16
_FATAL_ONLY = 4  # its errors are raised, and need not be printed too
_LEVELS = {"0": "ENABLE_ALL", "-1": "ENABLE_BASIC", "1": "ENABLE_EXTENDED", "2": "DISABLE_ALL"}


class OnnxRuntime(Backend):
    def __init__(self, file: Path, options: Options) -> None:
        if options.device != "cpu":
            raise LoadError(f"device is {quote(options.device)}, but only 'cpu' can be used.")
        session_options = _session_options(options)
        try:
            self._session = ort.InferenceSession(file, session_options, ["CPUExecutionProvider"])
        except Exception as error:
            raise LoadError(f"ONNX Runtime can't load {file}: {_gist(error)}") from error
        self._session.disable_fallback()
        self._quietly = ort.RunOptions()
        self._quietly.log_severity_level = _FATAL_ONLY
        self.inputs = [_spec(each) for each in self._session.get_inputs()]
        self.inputs += [
            _spec(each, optional=True) for each in self._session.get_overridable_initializers()
        ]
        self.outputs = [_spec(each) for each in self._session.get_outputs()]
        self._has_bf16 = any(spec.datatype == "BF16" for spec in (*self.inputs, *self.outputs))

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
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


def _session_options(options: Options) -> Any:
    session = ort.SessionOptions()
    session.log_severity_level = _FATAL_ONLY
    session.intra_op_num_threads = options.threads or thread_budget()
    session.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in options.settings.items():
        try:
            if name == "inter_op_thread_count":
                session.inter_op_num_threads = int(value)
            elif name == "execution_mode":
                session.execution_mode = ort.ExecutionMode(int(value))
            elif name == "enable_mem_arena":
                session.enable_cpu_mem_arena = value.lower() in ("1", "true", "on")
            elif name == "enable_mem_pattern":
                session.enable_mem_pattern = value.lower() in ("1", "true", "on")
            elif name == "graph_level":
                level = getattr(ort.GraphOptimizationLevel, f"ORT_{_LEVELS[value]}")
                session.graph_optimization_level = level
            else:
                session.add_session_config_entry(name, value)
        except (KeyError, ValueError):
            raise LoadError(f"ONNX Runtime can't take {quote(value)} for {name}.") from None
    return session


def _spec(tensor: Any, *, optional: bool = False) -> TensorSpec:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    datatype = _RENAMED.get(element, element.upper())
    if datatype not in DTYPES:
        advice = " With skl2onnx, export with options={'zipmap': False}." * ("map" in tensor.type)
        raise LoadError(
            f"The model's {quote(tensor.name)} is a {tensor.type}. Only tensors of numbers and "
            f"strings can be served.{advice}"
        )
    shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in tensor.shape)
    return TensorSpec(tensor.name, datatype, shape, optional)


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
