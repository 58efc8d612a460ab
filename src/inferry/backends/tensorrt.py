"""TensorRT: a plan as it is, or one that is built from ONNX and cached."""

import ctypes
import logging
import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
from cuda.bindings import runtime as cudart

from inferry.backends import store
from inferry.backends.base import (
    Backend,
    Options,
    ShapeRange,
    gist,
    load_op_libraries,
    unservable,
    workspace_bytes,
)
from inferry.backends.exporters import as_onnx
from inferry.backends.formats import Format, ModelFile
from inferry.core.errors import InvalidRequestError, LoadError, ModelError, quote
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec, tensor_error

_RENAMED = {"FLOAT": "FP32", "HALF": "FP16"}

log = logging.getLogger("inferry")


class _Logger(trt.ILogger):  # type: ignore[misc]
    """TensorRT's calls return None or False, and give the cause only to the process's logger."""

    last_error = ""

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
            self.last_error = message
            log.error("TensorRT: %s", message)

    def cause(self) -> str:
        message, self.last_error = self.last_error, ""
        return gist(message).rstrip(".") if message else "it gave no cause"


_LOGGER = _Logger()


class TensorRt(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        self._gpu = options.index
        _checked(cudart.cudaSetDevice(self._gpu))
        load_op_libraries(options, ctypes.CDLL)  # a plugin registers itself as it loads
        trt.init_libnvinfer_plugins(_LOGGER, "")
        plan = _plan(file, options)
        self._runtime = trt.Runtime(_LOGGER)
        self._runtime.engine_host_code_allowed = True  # a version-compatible plan has its runtime
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise LoadError(
                f"TensorRT {trt.__version__} can't read {plan}: {_LOGGER.cause()}. If another "
                "version or kind of GPU built it, build it again here, or give the ONNX model."
            )
        self.inputs, self.outputs = [], []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(_spec(engine, name))
        self._profiles = [
            {spec.name: _shape_range(engine, spec.name, index) for spec in self.inputs}
            for index in range(engine.num_optimization_profiles)
        ]
        self.max_batch_size = max(
            min((span.most[0] for span in profile.values() if span.most), default=0)
            for profile in self._profiles
        )
        self._context = engine.create_execution_context()
        if self._context is None:
            raise LoadError(f"TensorRT can't prepare to run {plan}: {_LOGGER.cause()}.")
        self._stream = _checked(cudart.cudaStreamCreate())
        self._buffers: dict[str, tuple[int, int]] = {}  # each tensor's address and capacity
        self._turn = threading.Lock()
        weakref.finalize(self, _release, self._buffers, self._stream)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        kinds = cudart.cudaMemcpyKind
        with self._turn:
            _checked(cudart.cudaSetDevice(self._gpu))
            self._select_profile(inputs)
            for name, array in inputs.items():
                if not self._context.set_input_shape(name, array.shape):
                    raise tensor_error(name, f"has the shape {[*array.shape]}, outside the plan's")
                address = self._bind(name, array)
                self._copy(address, array.ctypes.data, array, kinds.cudaMemcpyHostToDevice)
            results = {spec.name: self._allocate(spec) for spec in self.outputs}
            addresses = {name: self._bind(name, array) for name, array in results.items()}
            if not self._context.execute_async_v3(int(self._stream)):
                raise ModelError(f"TensorRT failed to run the model: {_LOGGER.cause()}.")
            for name in outputs:
                array = results[name]
                self._copy(array.ctypes.data, addresses[name], array, kinds.cudaMemcpyDeviceToHost)
            _checked(cudart.cudaStreamSynchronize(self._stream))
        return {name: results[name] for name in outputs}

    def _select_profile(self, inputs: Tensors) -> None:
        """Of those that admit the shapes, the one that was tuned for the nearest."""
        shapes = {name: array.shape for name, array in inputs.items()}
        distances = {
            index: sum(math.dist(shape, profile[name].best) for name, shape in shapes.items())
            for index, profile in enumerate(self._profiles)
            if all(profile[name].admits(shape) for name, shape in shapes.items())
        }
        if not distances:
            ranges = "; or ".join(
                ", ".join(f"{x} from {[*s.least]} to {[*s.most]}" for x, s in profile.items())
                for profile in self._profiles
            )
            given = ", ".join(f"{name} {[*shape]}" for name, shape in shapes.items())
            raise InvalidRequestError(f"The plan takes {ranges}. It can't take {given}.")
        index = min(distances, key=distances.__getitem__)
        if index != self._context.active_optimization_profile and (
            not self._context.set_optimization_profile_async(index, int(self._stream))
        ):
            raise ModelError(f"TensorRT can't switch to profile {index}: {_LOGGER.cause()}.")

    def _allocate(self, spec: TensorSpec) -> Array:
        shape = tuple(self._context.get_tensor_shape(spec.name))
        if -1 in shape:
            raise ModelError(
                f"The shape of {quote(spec.name)} depends on the data. Use the backend "
                "onnxruntime, with the setting tensorrt=true."
            )
        return np.empty(shape, DTYPES[spec.datatype])

    def _bind(self, name: str, array: Array) -> int:
        address, capacity = self._buffers.get(name, (0, 0))
        if (size := max(array.nbytes, 1)) > capacity:
            self._buffers.pop(name, None)
            _checked(cudart.cudaFree(address))
            address = int(_checked(cudart.cudaMalloc(size)))
            self._buffers[name] = address, size
        self._context.set_tensor_address(name, address)
        return address

    def _copy(self, target: int, source: int, array: Array, direction: Any) -> None:
        _checked(cudart.cudaMemcpyAsync(target, source, array.nbytes, direction, self._stream))


def _plan(file: ModelFile, options: Options) -> Path:
    if file.format is Format.PLAN:
        if options.lowered:
            raise LoadError("A plan's precision was fixed when it was built. Leave it out.")
        return file.path
    gpu = _checked(cudart.cudaGetDeviceProperties(options.index)).name
    facts = trt.__version__, gpu, options.lowered, options.shapes, options.settings
    target = store.place(file, options, ".plan", *facts)
    return store.kept(target, partial(_build, file, options))


def _build(file: ModelFile, options: Options, target: Path) -> None:
    builder = trt.Builder(_LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse_from_file(str(as_onnx(file, options))):
        cause = parser.get_error(0).desc() if parser.num_errors else "it is cut off or damaged"
        raise LoadError(f"TensorRT can't read {file.path}: {cause}")
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes(options))
    config.clear_flag(trt.BuilderFlag.TF32)
    if options.lowered:
        if not hasattr(trt.BuilderFlag, options.lowered.upper()):
            raise LoadError(
                f"TensorRT {trt.__version__} keeps the model's own types. Export the model in "
                f"{options.lowered}, and leave the precision out."
            )
        config.set_flag(getattr(trt.BuilderFlag, options.lowered.upper()))
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in options.shapes:
            profile.set_shape(tensor.name, *options.shapes[tensor.name])
        elif -1 in tuple(tensor.shape):
            raise LoadError(
                f"The input {quote(tensor.name)} is {list(tensor.shape)}. TensorRT needs its "
                "least, best and greatest shapes."
            )
    config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise LoadError(f"TensorRT couldn't build a plan for {file.path}: {_LOGGER.cause()}.")
    target.write_bytes(plan)


def _spec(engine: Any, name: str) -> TensorSpec:
    kind = engine.get_tensor_dtype(name).name
    if (datatype := _RENAMED.get(kind, kind)) not in DTYPES:
        raise unservable(name, kind)
    if engine.is_shape_inference_io(name):
        raise unservable(name, "shape tensor", " Use the backend onnxruntime.")
    for profile in range(engine.num_optimization_profiles):
        if (layout := engine.get_tensor_format(name, profile)) != trt.TensorFormat.LINEAR:
            raise LoadError(
                f"The plan's {quote(name)} is laid out as {layout.name}, and only LINEAR can be "
                "passed. Build the plan without I/O formats, or give the ONNX model."
            )
    return TensorSpec(name, datatype, tuple(engine.get_tensor_shape(name)))


def _shape_range(engine: Any, name: str, profile: int) -> ShapeRange:
    shape = tuple(engine.get_tensor_shape(name))
    if -1 not in shape:
        return ShapeRange(shape, shape, shape)
    return ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, profile)))


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values[0] if values else None


def _release(buffers: dict[str, tuple[int, int]], stream: Any) -> None:
    for address, _ in buffers.values():
        cudart.cudaFree(address)
    cudart.cudaStreamDestroy(stream)
