"""All of the protocol but inference, as the JSON that HTTP sends and gRPC converts."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from inferry.core import limits
from inferry.core.errors import (
    InvalidRequestError,
    UnavailableError,
    UnknownModelError,
    quote,
)
from inferry.core.inference import Answer, Response, TensorModel
from inferry.core.manager import ModelManager
from inferry.core.model import Control, Listing, Model, State
from inferry.core.records import note_model
from inferry.core.statistics import PHASES, Duration
from inferry.protocols.kserve.shared_memory import SharedMemory

Json = dict[str, Any]

NO_SETTINGS = "Tracing and logging are set by flags alone: --trace-config and --log-verbose."
NO_CUDA_MEMORY = "CUDA shared memory isn't supported. Use system shared memory."

_EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
]
_DURATIONS = ("success", "fail", "queue", *PHASES, "cache_hit", "cache_miss")


@dataclass(frozen=True)
class ServiceOptions:
    max_body_bytes: int = limits.TENSOR_BODY_BYTES
    allows_shared_memory: bool = False
    is_readiness_strict: bool = True


class Service:
    def __init__(
        self, models: ModelManager, control: Control | None, options: ServiceOptions
    ) -> None:
        self.models, self.control, self.options = models, control, options
        self.memory = SharedMemory(is_allowed=options.allows_shared_memory)
        # Those that TF Serving's and TorchServe's routes take to a model that counts none itself.
        self.item_requests = Duration()

    def model(self, name: str, version: str) -> TensorModel:
        model = self.models.find(name, version)
        note_model(model.name, model.version)
        return model.require(TensorModel)

    def when_loaded(self, name: str, size: int, submit: Callable[[], Answer]) -> Answer:
        """Submits a request of that size: at once if it can, with no task in between."""

        async def later() -> Response:
            with self.models.ledger.holding(size):
                async with self.models.lease(name):
                    return await submit()

        return submit() if self.models.is_at_hand(name) else asyncio.create_task(later())

    def is_ready(self) -> bool:
        states = {model.state for model in self.models.live_versions()}
        if self.options.is_readiness_strict:
            return all(state.takes_requests for state in states)
        return any(state.takes_requests for state in states) or State.LOADING not in states

    def is_model_ready(self, name: str, version: str = "") -> bool:
        try:
            return self.models.resolve(name, version).state.takes_requests
        except UnknownModelError:
            return False

    def server_metadata(self) -> Json:
        from importlib.metadata import version

        extensions = _EXTENSIONS + ["system_shared_memory"] * self.options.allows_shared_memory
        return {"name": "inferry", "version": version("inferry"), "extensions": extensions}

    async def loaded(self, name: str, version: str = "") -> Model:
        """For a question about a model, whose answer mustn't change with a draw."""
        async with self.models.lease(name, version):
            return self.models.resolve(name, version)

    async def model_config(self, name: str, version: str = "") -> Json:
        return (await self.loaded(name, version)).require(TensorModel).config()

    async def model_metadata(self, name: str, version: str = "") -> Json:
        model = (await self.loaded(name, version)).require(TensorModel)
        versions = [each.version for each in ([model] if version else self.models.versions(name))]
        tensors = {
            role: [
                {"name": s.name, "datatype": s.datatype, "shape": [*s.shape]}
                for s in specs.values()
            ]
            for role, specs in (("inputs", model.inputs), ("outputs", model.outputs))
        }
        return {"name": model.name, "versions": versions, "platform": model.platform, **tensors}

    def statistics(self, name: str = "", version: str = "") -> Json:
        if version:
            models = [self.models.resolve(name, version)]
        else:
            models = self.models.versions(name) if name else self.models.every_version()
        return {
            "model_stats": [_statistics(m) for each in models if (m := each.offer(TensorModel))]
        }

    async def index(self, *, only_ready: bool) -> list[Json]:
        lines = await self.control.index() if self.control else []
        listed = {line.name for line in lines}
        for model in self.models.every_version():
            if model.name not in listed:
                is_named = model.state in (State.READY, State.LOADING)
                state = model.state.name if is_named else "UNAVAILABLE"
                lines.append(Listing(model.name, model.version, state))
        return [
            {field: value for field, value in line._asdict().items() if value}
            for line in lines
            if line.state == "READY" or not only_ready
        ]

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        config = parameters.get("config")
        if extra := parameters.keys() - {"config"}:
            raise InvalidRequestError(
                f"A load takes only the parameter 'config', not {quote(min(extra))}. A model's "
                "files are never taken from the network: put them in the repository."
            )
        if not (config is None or (isinstance(config, str) and len(config) <= limits.CONFIG_BYTES)):
            raise InvalidRequestError(
                f"config must be JSON in a string of at most {limits.CONFIG_BYTES} characters."
            )
        await self._control().load(name, config or None)

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        await self._control().unload(name, dependents=parameters.get("unload_dependents") is True)

    def _control(self) -> Control:
        if self.control is None:
            raise UnavailableError("Loading and unloading need a --model-repository.")
        return self.control


def _statistics(model: TensorModel) -> Json:
    figures = model.statistics
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": int(figures.last_request * 1e3),
        "inference_count": figures.rows,
        "execution_count": figures.executions,
        "inference_stats": {name: _duration(figures.requests[name]) for name in _DURATIONS},
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows, **{phase: _duration(phases[phase]) for phase in PHASES}}
            for rows, phases in sorted(figures.batches.items())
        ],
        "memory_usage": [],
    }


def _duration(duration: Duration) -> Json:
    return {"count": duration.count, "ns": int(duration.seconds * 1e9)}
