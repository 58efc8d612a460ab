"""TensorRT: a plan as it is, or one that is built from ONNX and cached."""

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
from inferry.backends.base import Backend, Options, unservable, workspace_bytes
from inferry.backends.exporters import as_onnx
from inferry.backends.formats import Format, ModelFile
from inferry.core.errors import LoadError, ModelError, quote
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec, tensor_error

_LOGGER = trt.Logger(trt.Logger.ERROR)
_RENAMED = {"FLOAT": "FP32", "HALF": "FP16"}


class TensorRt(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        self._gpu = options.index
        _checked(cudart.cudaSetDevice(self._gpu))
        plan = _plan(file, options)
        self._runtime = trt.Runtime(_LOGGER)
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise LoadError(
                f"TensorRT {trt.__version__} can't read {plan}. A plan fits only the version and "
                "the kind of GPU that built it. Build it again here, or give the ONNX model."
            )
        self.inputs, self.outputs = [], []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(_spec(engine, name))
        self._context = engine.create_execution_context()
        self._stream = _checked(cudart.cudaStreamCreate())
        self._buffers: dict[str, tuple[int, int]] = {}  # each tensor's address and capacity
        self._turn = threading.Lock()
        weakref.finalize(self, _release, self._buffers, self._stream)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        kinds = cudart.cudaMemcpyKind
        with self._turn:
            _checked(cudart.cudaSetDevice(self._gpu))
            for name, array in inputs.items():
                if not self._context.set_input_shape(name, array.shape):
                    raise tensor_error(name, f"has the shape {[*array.shape]}, outside the plan's")
                address = self._bind(name, array)
                self._copy(address, array.ctypes.data, array, kinds.cudaMemcpyHostToDevice)
            results = {spec.name: self._allocate(spec) for spec in self.outputs}
            addresses = {name: self._bind(name, array) for name, array in results.items()}
            if not self._context.execute_async_v3(int(self._stream)):
                raise ModelError("TensorRT failed to run the model. Its log has the cause.")
            for name in outputs:
                array = results[name]
                self._copy(array.ctypes.data, addresses[name], array, kinds.cudaMemcpyDeviceToHost)
            _checked(cudart.cudaStreamSynchronize(self._stream))
        return {name: results[name] for name in outputs}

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
        raise LoadError(f"TensorRT couldn't build a plan for {file.path}. Its log has the cause.")
    target.write_bytes(plan)


def _spec(engine: Any, name: str) -> TensorSpec:
    kind = engine.get_tensor_dtype(name).name
    if (datatype := _RENAMED.get(kind, kind)) not in DTYPES:
        raise unservable(name, kind)
    if engine.is_shape_inference_io(name):
        raise unservable(name, "shape tensor", " Use the backend onnxruntime.")
    return TensorSpec(name, datatype, tuple(engine.get_tensor_shape(name)))


def _checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status != cudart.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values[0] if values else None


def _release(buffers: dict[str, tuple[int, int]], stream: Any) -> None:
    for address, _ in buffers.values():
        cudart.cudaFree(address)
    cudart.cudaStreamDestroy(stream)
