"""OpenVINO, on the CPU."""

import os
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from inferry.backends.base import Backend, Options, load_op_libraries, unservable
from inferry.backends.formats import Format, ModelFile
from inferry.core.errors import LoadError
from inferry.core.tensors import Tensors, TensorSpec

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import openvino as ov

# Its first use of NumPy lets go of the GIL while it holds a lock. A second thread would then wait
# for that lock with the GIL, for ever. So the first use is made here.
ov.Type.f32.to_dtype()

_DATATYPES = {
    "boolean": "BOOL",
    **{f"f{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}
# Left to itself, it takes bf16 wherever the CPU has it.
_PRECISIONS = {None: "f32", "fp16": "f16", "bf16": "bf16"}


class OpenVino(Backend):
    def __init__(self, file: ModelFile, options: Options) -> None:
        if file.format is Format.TFLITE:  # whose reader follows a damaged file's offsets anywhere
            from inferry.backends.isolation import in_worker

            in_worker(_try_reading, file, options)
        core = _new_core(options)
        model = _read(core, file)
        stated = _stated_names(file)
        input_names, output_names = _names(file, model, stated)
        self.inputs = list(map(_spec, input_names, model.inputs))
        self.outputs = list(map(_spec, output_names, model.outputs))
        if stated or file.format is Format.SAVED_MODEL:  # in the order of their own backends
            for specs in (self.inputs, self.outputs):
                specs.sort(key=lambda spec: (stated.get(spec.name, 0), spec.name))
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _PRECISIONS[options.lowered],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "INFERENCE_NUM_THREADS": str(options.num_threads),
            "ENABLE_HYPER_THREADING": "YES",
            "ENABLE_CPU_PINNING": "NO",  # the cores are shared with the server
            **{name: x for name, x in options.settings.items() if name != "op_libraries"},
        }
        self._compiled = core.compile_model(model, "CPU", properties)
        used = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if options.lowered and used != _PRECISIONS[options.lowered]:
            raise LoadError(
                f"OpenVINO has no {options.lowered} on this CPU. Leave the precision out."
            )
        self._input_ports = {name: index for index, name in enumerate(input_names)}
        self._output_ports = {name: index for index, name in enumerate(output_names)}
        self._idle: deque[Any] = deque()  # requests: as many as there have been callers at once

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        given = {self._input_ports[name]: array for name, array in inputs.items()}
        results = request.infer(given, share_inputs=True)
        self._idle.append(request)
        return {name: results[self._output_ports[name]] for name in outputs}


def _new_core(options: Options) -> Any:
    core = ov.Core()
    core.set_property({"ENABLE_MMAP": False})  # or a write to the weights would change the model
    load_op_libraries(options, core.add_extension)
    return core


def _read(core: Any, file: ModelFile) -> Any:
    return core.read_model(*map(str, filter(None, (file.path, file.weights))))


def _try_reading(file: ModelFile, options: Options) -> None:
    _read(_new_core(options), file)


def _stated_names(file: ModelFile) -> dict[str, int]:
    """Those of a Paddle model's inputs and outputs, and their places."""
    if file.format is not Format.PADDLE:
        return {}
    from inferry.backends.paddle_files import read_program

    inputs, outputs, _ = read_program(file)
    return {spec.name: place for place, spec in enumerate([*inputs, *outputs])}


def _names(file: ModelFile, model: Any, stated: dict[str, int]) -> tuple[list[str], list[str]]:
    """A port has every name that its tensor ever had. Those of its framework are wanted."""

    def name(port: Any, fallback: str) -> str:
        own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
        names = sorted(port.get_names(), key=lambda x: (x not in stated, x != own, ":" in x, x))
        if names and file.format is Format.TFLITE:  # where the signature's x is serving_default_x:0
            return re.sub(r"^serving_default_(.+):0$", r"\1", names[0])
        return str(names[0]) if names else fallback

    return (
        [name(port, f"INPUT__{index}") for index, port in enumerate(model.inputs)],
        [name(port, f"OUTPUT__{index}") for index, port in enumerate(model.outputs)],
    )


def _spec(name: str, port: Any) -> TensorSpec:
    kind, shape = port.get_element_type().get_type_name(), port.get_partial_shape()
    if kind not in _DATATYPES:
        raise unservable(name, kind)
    sizes = () if shape.rank.is_dynamic else shape
    return TensorSpec(
        name, _DATATYPES[kind], tuple(size.get_length() if size.is_static else -1 for size in sizes)
    )
