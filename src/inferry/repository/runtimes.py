"""What a config's backend, parameters and optimization mean to a `Runtime`."""

import os
import shlex
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from inferry.backends import catalog
from inferry.backends.base import UNSTATED
from inferry.backends.runtime import (
    PickleError,
    Runtime,
    largest_batch,
    loaded_signature,
    takes_table,
)
from inferry.backends.store import version_of
from inferry.core.errors import quote
from inferry.core.machine import gpu_count, thread_budget
from inferry.core.tensors import TensorSpec
from inferry.repository.config import completion, schema, tables
from inferry.repository.config.ignored import note_ignored_parameters
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

# Where a config's name for a backend is not its own. None is the one that suits the format.
_ALIASES = {"pytorch": "torch", "fastdeploy": None}

# Parameters that mean the same to every backend, and the arguments that they are.
_COMMON = {
    "device": "device",
    "precision": "precision",
    "threads": "threads",
    "intra_op_thread_count": "threads",
    "INTRA_OP_THREAD_COUNT": "threads",
    "TF_NUM_INTRA_THREADS": "threads",
    "INFERENCE_NUM_THREADS": "threads",
    "cpu_nthread": "threads",
}
# Triton's names for a backend's settings. A setting also goes by its own name.
_SETTINGS: dict[str | None, dict[str, str]] = {
    "onnxruntime": {
        name: name
        for name in (
            "inter_op_thread_count",
            "execution_mode",
            "enable_mem_arena",
            "enable_mem_pattern",
            "session.intra_op.allow_spinning",
            "session.inter_op.allow_spinning",
        )
    },
    "openvino": {name: name for name in ("NUM_STREAMS", "PERFORMANCE_HINT")}
    | {"CPU_EXTENSION_PATH": "op_libraries"},
    "torch": {"INFERENCE_MODE": "inference_mode"},
    "tensorflow": {
        "TF_SIGNATURE_DEF": "signature",
        "TF_GRAPH_TAG": "tag",
        "TF_NUM_INTER_THREADS": "inter_op_thread_count",
    },
}
_TABLE_ROWS = 4096  # in a batch
_BOUNDS = ("min_shape", "opt_shape", "max_shape")
_ACCELERATORS = "optimization.execution_accelerators"
_GPU_BUILDS = {
    "onnxruntime": "onnxruntime-gpu",
    "paddle": "paddlepaddle-gpu",
    "tensorflow": "tensorflow",
    "torch": "torch",
}


def backends() -> list[str]:
    return [*(each.name for each in catalog.entries()), *_ALIASES, "auto"]


def can_use_gpus(config: Message) -> bool:
    """Whether a group that doesn't say where it runs may be put on one."""
    if not gpu_count() or "device" in config.parameters:
        return False
    backend = _ALIASES.get(config.backend, config.backend)
    if backend in _GPU_BUILDS:
        return "+cpu" not in (version_of(_GPU_BUILDS[backend]) or "+cpu")
    accelerators = config.optimization.execution_accelerators.gpu_execution_accelerator
    return backend == "tensorrt" or bool(accelerators)


def loader(
    config: Message,
    file: Path,
    device: str,
    threads: int | None,
    report: Report,
    pickles: Collection[str] = (),
) -> Callable[[], Runtime]:
    """`pickles` are the models that whoever started the server has allowed to be pickles."""
    gathered = _RuntimeArguments(config, report, {"device": device, "threads": threads})
    accelerators = config.optimization.execution_accelerators
    kind, other = ("cpu", "gpu") if device == "cpu" else ("gpu", "cpu")
    for accelerator in getattr(accelerators, f"{kind}_execution_accelerator"):
        gathered.accelerate(accelerator.name, dict(accelerator.parameters), kind)
    kinds = {schema.enum_name(group, "kind") for group in config.instance_group}
    if getattr(accelerators, f"{other}_execution_accelerator") and len(kinds) == 1:
        report.note(_ACCELERATORS, f"No instance is on a {other.upper()}, so its list is unused.")
    gathered.read_parameters()
    arguments = gathered.arguments()
    report.raise_errors()
    return partial(_load, config.name, file, **arguments, allow_pickle=config.name in pickles)


def _load(name: str, file: Path, /, **arguments: Any) -> Runtime:
    try:
        return Runtime(file, **arguments)
    except PickleError as error:
        flag = f"--allow-pickle {shlex.quote(name)}"
        raise PickleError(f"{error} If you trust it, start with {flag}.") from None


def default_batch_size(config: Message, runtime: Runtime, usual: int, report: Report) -> int:
    """For a config that gives none. As in Triton, a TensorRT plan's profiles decide."""
    largest, usual = largest_batch(runtime), usual_batch_size(runtime, usual)
    if largest and config.max_batch_size > largest:
        report.note(
            "max_batch_size",
            f"The model takes at most {largest} rows, so a larger batch fails. Write {largest}.",
        )
    return largest if largest and (runtime.backend == "tensorrt" or largest < usual) else usual


def usual_batch_size(runtime: Runtime, for_tensors: int) -> int:
    """A table's row costs far less than a call, so a request of many is best left whole."""
    return _TABLE_ROWS if takes_table(runtime) else for_tensors


def note_table(config: Message, runtime: Runtime) -> None:
    """Marks a model that takes a table, unless its backend does."""
    if takes_table(runtime) and config.backend not in tables.BACKENDS:
        config.parameters[tables.MARK].string_value = "true"


def note_signature(config: Message, runtime: Runtime) -> None:
    """Writes a SavedModel's signature into the config, since TF Serving's clients name it."""
    if (name := loaded_signature(runtime)) and name != "serving_default":
        config.parameters["TF_SIGNATURE_DEF"].string_value = name


class _RuntimeArguments:
    """The arguments of a `Runtime`, as they are gathered from a config."""

    def __init__(self, config: Message, report: Report, options: dict[str, Any]) -> None:
        self._config, self._report, self._options = config, report, options
        self._backend: str | None = _ALIASES.get(config.backend, config.backend)
        self._settings: dict[str, object] = {}
        self._bounds: dict[str, dict[str, str]] = {}

    def accelerate(self, name: str, parameters: dict[str, str], kind: str) -> None:
        if name in _BOUNDS:
            self._bounds[name] = parameters
            return
        if self._config.backend == "fastdeploy":
            self._choose_as_fastdeploy(name, parameters)
        elif (name, kind, self._backend) == ("openvino", "cpu", "onnxruntime"):
            self._backend = name
        elif (name, kind) == ("tensorrt", "gpu") and self._backend in ("onnxruntime", "paddle"):
            self._settings["tensorrt"] = True
        elif name != self._backend and (name, self._backend) != ("cuda", "onnxruntime"):
            self._report.note(_ACCELERATORS, f"{quote(name)} has no effect on this backend.")
            return
        for key, value in parameters.items():
            if key == "cpu_threads":
                self._set("threads", value, _ACCELERATORS)
            elif key in ("precision", "precision_mode"):
                self._set("precision", value.lower().removeprefix("trt_"), _ACCELERATORS)
            elif (name, key) == ("tensorrt", "max_workspace_size_bytes"):
                self._settings["workspace_bytes"] = value
            elif (key, self._backend) == ("use_mkldnn", "paddle"):
                self._settings["onednn"] = value
            elif self._backend == "onnxruntime" and (name == "cuda" or key.startswith("trt_")):
                self._settings[key] = value
            else:
                self._report.note(_ACCELERATORS, f"The parameter {quote(key)} has no effect.")

    def read_parameters(self) -> None:
        parameters, known = schema.parameters(self._config), dict(_SETTINGS.get(self._backend, {}))
        if self._backend not in (None, "auto"):
            known |= {name: name for name in catalog.named(str(self._backend)).settings or ()}
        used = {*_COMMON, *known, *tables.own_parameters(self._config)}
        for name, value in parameters.items():
            if name in _COMMON:
                self._set(_COMMON[name], value, "parameters")
            elif name in known:
                self._settings[known[name]] = value
            elif (name, self._backend) == ("DISABLE_OPTIMIZED_EXECUTION", "torch"):
                self._settings["optimized_execution"] = value.lower() not in ("1", "true", "on")
                used.add(name)
        note_ignored_parameters(self._config, used, self._report)
        if libraries := self._config.model_operations.op_library_filename:
            self._settings["op_libraries"] = os.pathsep.join(libraries)
        if self._backend == "onnxruntime":
            self._settings["graph_level"] = self._config.optimization.graph.level
        elif self._config.optimization.graph.level:
            self._report.note("optimization.graph", "Only ONNX Runtime heeds the graph's level.")

    def arguments(self) -> dict[str, Any]:
        inputs, outputs = _declared(self._config)
        return self._options | {
            "backend": self._backend,
            "settings": self._settings,
            "shapes": self._shapes(),
            "inputs": inputs,
            "outputs": outputs,
        }

    def _choose_as_fastdeploy(self, name: str, parameters: dict[str, str]) -> None:
        """There the accelerator is the backend."""
        if name not in ("paddle", "onnxruntime", "openvino", "tensorrt"):
            self._report.error(
                _ACCELERATORS,
                f"Write paddle, onnxruntime, openvino or tensorrt, not {quote(name)}.",
            )
        elif name == "tensorrt" and parameters.pop("use_paddle", "").lower() in ("1", "true"):
            self._backend, self._settings["tensorrt"] = "paddle", True
        else:
            self._backend = name

    def _set(self, option: str, value: str, field: str) -> None:
        if option != "threads":
            self._options[option] = value
        elif value == "-1" and self._backend == "fil":  # its word for all
            self._options[option] = thread_budget()
        elif value.isdecimal():
            self._options[option] = int(value) or self._options[option]
        else:
            self._report.error(
                field, f"Write a number of threads, or 0 for all, not {quote(value)}."
            )

    def _shapes(self) -> dict[str, list[list[int]]]:
        try:
            return {
                name: [list(map(int, self._bounds[bound][name].split())) for bound in _BOUNDS]
                for shapes in self._bounds.values()
                for name in shapes
            }
        except (KeyError, ValueError):
            self._report.error(
                _ACCELERATORS, f'Give an input each of {", ".join(_BOUNDS)}, as in "1 3 224 224".'
            )
            return {}


def _declared(config: Message) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """The tensors as the model sees them, for a format that doesn't describe its own."""
    scattered = {name for each in config.batch_output for name in each.target_name}

    def spec(tensor: Message) -> TensorSpec:
        is_flat = tensor.name in scattered or getattr(tensor, "allow_ragged_batch", False)
        shape = () if is_flat else schema.batched(config, schema.model_dims(tensor))
        return schema.client_spec(config, tensor)._replace(shape=shape)

    def listed(tensors: Message, others: list[str]) -> list[TensorSpec]:
        specs = {each.name: spec(each) for each in tensors}
        unlisted = [TensorSpec(name, UNSTATED, ()) for name in others if name not in specs]
        return [*specs.values(), *unlisted] if specs else []

    inputs, outputs = completion.supplied_by_server(config)
    return listed(config.input, inputs), listed(config.output, outputs)
