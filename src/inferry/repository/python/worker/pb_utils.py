"""What a model imports as `triton_python_backend_utils`."""

import logging
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from inferry.core.errors import printable
from inferry.repository.python import wire
from inferry.repository.python.worker.configs import ModelConfig
from inferry.repository.python.worker.requests import (
    TRITONSERVER_RESPONSE_COMPLETE_FINAL,
    InferenceRequest,
    InferenceResponse,
    ResponseIterator,
    TritonError,
)
from inferry.repository.python.worker.server import TritonModelException, plain_text, server
from inferry.repository.python.worker.tensors import (
    TRITON_STRING_TO_NUMPY,
    Tensor,
    deserialize_bytes_tensor,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
)

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = wire.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = wire.SEQUENCE_END
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 2

Config = Mapping[str, Any]


class PreferredMemory(NamedTuple):
    """Tensors are always on the CPU."""

    preferred_memory_type: int
    preferred_device_id: int = 0


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    return _named(request.inputs(), name)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return _named(response.output_tensors(), name)


def get_input_config_by_name(config: Config, name: str) -> Config | None:
    return next((each for each in config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(config: Config, name: str) -> Config | None:
    return next((each for each in config.get("output", ()) if each["name"] == name), None)


def using_decoupled_model_transaction_policy(config: Config) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def get_model_dir() -> str:
    return server.version_folder


def load_model(model_name: str, config: str = "", files: Mapping[str, bytes] | None = None) -> None:
    if files:
        raise TritonModelException("load_model takes no files. Write them into the repository.")
    server.ask("load", str(model_name), plain_text(config) if config else None)


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    server.ask("unload", str(model_name), bool(unload_dependents))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    return bool(server.ask("is_ready", str(model_name), str(model_version)))


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: object, level: int = INFO) -> None:
        if server.is_connected:
            server.tell("log", int(level), str(message).encode(errors="replace").decode())
        elif level > Logger.VERBOSE:  # in a process that the model has started
            print(printable(str(message)).replace("\n", "\n    "), file=sys.stderr, flush=True)

    @classmethod
    def log_info(cls, message: object) -> None:
        cls.log(message, cls.INFO)

    @classmethod
    def log_warn(cls, message: object) -> None:
        cls.log(message, cls.WARNING)

    @classmethod
    def log_error(cls, message: object) -> None:
        cls.log(message, cls.ERROR)

    @classmethod
    def log_verbose(cls, message: object) -> None:
        cls.log(message, cls.VERBOSE)


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException("kind must be MetricFamily.COUNTER, GAUGE or HISTOGRAM.")
        self._name, self._kind = plain_text(str(name)), plain_text(kind)
        server.ask("family", self._name, self._kind, plain_text(str(description)))

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Iterable[float] | None = None
    ) -> "_Metric":
        if (buckets is None) == (self._kind == self.HISTOGRAM):
            raise TritonModelException("A histogram needs buckets, and no other metric has them.")
        texts = {plain_text(str(k)): plain_text(str(v)) for k, v in (labels or {}).items()}
        bounds = [] if buckets is None else list(map(float, buckets))
        return _Metric(server.ask("metric", self._name, texts, bounds), self._kind)


class _Metric:
    def __init__(self, number: int, kind: str) -> None:
        self._number, self._kind = number, kind

    def increment(self, value: float) -> None:
        self._change("increment", value, *(("gauge", "counter") if value >= 0 else ("gauge",)))

    def set(self, value: float) -> None:
        self._change("set", value, "gauge")

    def observe(self, value: float) -> None:
        self._change("observe", value, "histogram")

    def value(self) -> float:
        return float(server.ask("value", self._number))

    def _change(self, verb: str, value: float, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"A {self._kind} can't {verb} {value}.")
        server.tell(verb, self._number, float(value))


def _named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None
