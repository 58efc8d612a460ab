"""Served models, and finding them by name."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from inferry.core.errors import (
    InvalidRequestError,
    LoadError,
    UnavailableError,
    UnknownModelError,
    quote,
)
from inferry.core.statistics import Family


class Reading(NamedTuple):
    """One figure for the metrics page. A name that ends in `_total` is a counter."""

    name: str
    meaning: str
    value: float


class State(str, Enum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"  # to load
    STOPPED = "stopped"


class Capability(ABC):
    """Something that a loaded model can do. A protocol asks for the one that it needs."""

    action: ClassVar[str]  # completes "The model can't ..."

    @property
    @abstractmethod
    def state(self) -> State: ...

    @property
    def is_busy(self) -> bool:
        """Whether `close` would fail a request. Only what can be reloaded needs to tell."""
        return False

    @abstractmethod
    def describe(self) -> dict[str, str | int]:
        """How the model is being run."""

    @abstractmethod
    def readings(self) -> Iterable[Reading]: ...

    @abstractmethod
    def close(self) -> None:
        """Fails the requests in flight, and takes no more."""


C = TypeVar("C", bound=Capability)


class Model:
    """A name and a version, and what answers to them once it has loaded."""

    def __init__(
        self, name: str, *capabilities: Capability, version: str = "1", failure: str = ""
    ) -> None:
        self.name, self.version = name, version
        self.created = int(time.time())
        self.capabilities = capabilities
        self.failure = failure  # why it has none

    @property
    def state(self) -> State:
        if not self.capabilities:
            return State.FAILED if self.failure else State.LOADING
        states = (each.state for each in self.capabilities)
        return next((state for state in states if state is not State.READY), State.READY)

    def describe(self) -> dict[str, str | int]:
        return {key: value for each in self.capabilities for key, value in each.describe().items()}

    def offer(self, kind: type[C]) -> C | None:
        for capability in self.capabilities:
            if isinstance(capability, kind):
                return capability
        return None

    def require(self, kind: type[C]) -> C:
        if capability := self.offer(kind):
            return capability
        if self.capabilities:
            raise InvalidRequestError(f"The model {quote(self.name)} can't {kind.action}.")
        fate = f"failed to load: {self.failure}" if self.failure else "is still loading."
        raise UnavailableError(f"The model {quote(self.name)} {fate}")


class Registry:
    """The models of one server. `org/name` also answers to `name`, unless another model could."""

    def __init__(self, models: Iterable[Model] = ()) -> None:
        self._versions: dict[str, list[Model]] = {}  # oldest first
        for model in models:
            self.add(model)

    def __iter__(self) -> Iterator[Model]:
        """The newest version of each."""
        return iter([versions[-1] for versions in self._versions.values()])

    def __contains__(self, name: str) -> bool:
        return name in self._versions

    def every_version(self) -> list[Model]:
        return [model for versions in self._versions.values() for model in versions]

    def add(self, model: Model) -> None:
        if model.name in self._versions:
            raise LoadError(f"Two models are named {quote(model.name)}. Rename one: NAME=MODEL.")
        self._versions[model.name] = [model]

    def replace(self, name: str, versions: list[Model]) -> None:
        """With no versions, the name is withdrawn."""
        self._versions[name] = versions
        if not versions:
            del self._versions[name]

    def versions(self, name: str) -> list[Model]:
        if name in self._versions:
            return self._versions[name]
        matches = [each for each in self._versions if each.rpartition("/")[2] == name]
        if len(matches) == 1:
            return self._versions[matches[0]]
        known = ", ".join(self._versions) or "none"
        raise UnknownModelError(
            f"There is no model {quote(name)}. This server has: {known}.", param="model"
        )

    def find(self, name: str, version: str = "") -> Model:
        versions = self.versions(name)
        if not version or not versions[-1].capabilities:
            return versions[-1]
        for model in versions:
            if model.version == version:
                return model
        known = ", ".join(model.version for model in versions)
        raise UnknownModelError(
            f"The model {quote(name)} has no version {quote(version)}. It has: {known}."
        )


class Listing(NamedTuple):
    """A line of a repository's index. A model that was never loaded has only a name."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class Control(Protocol):
    """Loading and unloading, for those who lie below the repository or beside it."""

    async def index(self) -> list[Listing]: ...

    async def load(self, name: str, config: str | None = None) -> None:
        """`config` is JSON that stands in for the model's file."""

    async def unload(self, name: str, *, dependents: bool = False) -> None: ...

    def families(self) -> list[Family]:
        """The metrics that its models have defined."""


class Lifecycle(Protocol):
    """The server's life, for a protocol that follows it or ends it. Any thread may call."""

    @property
    def has_loaded(self) -> bool: ...

    def quit(self) -> None:
        """Finishes what has begun, and exits with 0."""
