"""Stand-ins for `tensorrt` and CUDA's runtime, with the refusals of TensorRT 10.

A plan here is JSON. It doubles `x`, and its device memory is the host's.
"""

import ctypes
import enum
import json
from types import SimpleNamespace

import numpy as np

TensorFormat = enum.Enum("TensorFormat", "LINEAR CHW4")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
Status = enum.Enum("Status", "cudaSuccess")
OK = Status.cudaSuccess


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING = range(3)


class Engine:
    num_io_tensors = 2

    def __init__(self, plan):
        self.plan, self.profiles = plan, plan["profiles"]
        self.num_optimization_profiles = len(self.profiles)
        self.profiles_run = []

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == "x" else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name="FLOAT")

    def get_tensor_shape(self, name):
        return [-1, 4]

    def get_tensor_format(self, name, profile_index=0):
        return TensorFormat[self.plan.get("formats", {}).get(f"{name}{profile_index}", "LINEAR")]

    def get_tensor_profile_shape(self, name, profile_index):
        return [[rows, 4] for rows in self.profiles[profile_index]]

    def is_shape_inference_io(self, name):
        return False

    def create_execution_context(self):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.addresses = engine, {}
        self.active_optimization_profile, self.shape = 0, None

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.active_optimization_profile, self.shape = profile_index, None
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.engine.profiles[self.active_optimization_profile]
        self.shape = shape if least <= shape[0] <= most else None
        return self.shape is not None

    def get_tensor_shape(self, name):
        return self.shape or [-1, 4]

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory

    def execute_async_v3(self, stream_handle):
        floats = ctypes.c_float * (self.shape[0] * 4)
        x, y = (np.ctypeslib.as_array(floats.from_address(self.addresses[n])) for n in "xy")
        y[:] = 2 * x
        self.engine.profiles_run.append(self.active_optimization_profile)
        return True


def modules():
    """What to put into `sys.modules`."""
    plugins, memory = [], []

    class Runtime:
        engine_host_code_allowed = False

        def __init__(self, logger):
            self.logger = logger

        def deserialize_cuda_engine(self, content):
            plan = json.loads(content.removeprefix(b"ftrt"))
            error = plan.get("error")
            if plan.get("plugin") and not plugins:
                error = "Cannot find plugin: EfficientNMS_TRT"
            if plan.get("version_compatible") and not self.engine_host_code_allowed:
                error = "Cannot deserialize engine with lean runtime"
            return self.logger.log(ILogger.ERROR, error) if error else Engine(plan)

    def allocate(size):
        memory.append(ctypes.create_string_buffer(size))
        return OK, ctypes.addressof(memory[-1])

    def copy(target, source, size, kind, stream):
        ctypes.memmove(target, source, size)
        return (OK,)

    idle = ("cudaSetDevice", "cudaFree", "cudaStreamSynchronize", "cudaStreamDestroy")
    cudart = SimpleNamespace(
        cudaError_t=Status,
        cudaMemcpyKind=enum.Enum("Kind", "cudaMemcpyHostToDevice cudaMemcpyDeviceToHost"),
        cudaStreamCreate=lambda: (OK, 1),
        cudaMalloc=allocate,
        cudaMemcpyAsync=copy,
        **dict.fromkeys(idle, lambda _: (OK,)),
    )
    tensorrt = SimpleNamespace(
        __version__="10.0",
        ILogger=ILogger,
        Runtime=Runtime,
        TensorFormat=TensorFormat,
        TensorIOMode=TensorIOMode,
        init_libnvinfer_plugins=lambda logger, namespace: plugins.append(namespace),
    )
    bindings = SimpleNamespace(runtime=cudart)
    return {"tensorrt": tensorrt, "cuda": SimpleNamespace(), "cuda.bindings": bindings}
