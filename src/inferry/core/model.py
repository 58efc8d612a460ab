"""Served models, and finding them by name."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import ClassVar, NamedTuple, TypeVar

from inferry.core.errors import (
    InvalidRequestError,
    LoadError,
    UnavailableError,
    UnknownModelError,
    quote,
)


class Reading(NamedTuple):
    """One figure for the metrics page. A name that ends in `_total` is a counter."""

    name: str
    meaning: str
    value: float


class State(str, Enum):
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"  # to load, and will try again
    STOPPED = "stopped"


class Capability(ABC):
    """Something that a loaded model can do. A protocol asks for the one that it needs."""

    action: ClassVar[str]  # completes "The model can't ..."

    @property
    @abstractmethod
    def state(self) -> State: ...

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
    """A name, and what answers to it once it has loaded."""

    def __init__(self, name: str, *capabilities: Capability) -> None:
        self.name = name
        self.created = int(time.time())
        self.capabilities = capabilities

    @property
    def state(self) -> State:
        if not self.capabilities:
            return State.LOADING
        states = (each.state for each in self.capabilities)
        return next((state for state in states if state is not State.READY), State.READY)

    def describe(self) -> dict[str, str | int]:
        return {key: value for each in self.capabilities for key, value in each.describe().items()}

    def require(self, kind: type[C]) -> C:
        if not self.capabilities:
            raise UnavailableError(f"The model {quote(self.name)} is still loading.")
        for capability in self.capabilities:
            if isinstance(capability, kind):
                return capability
        raise InvalidRequestError(f"The model {quote(self.name)} can't {kind.action}.")


class Registry:
    """The models of one server. `org/name` also answers to `name`, unless another model could."""

    def __init__(self, models: Iterable[Model]) -> None:
        self._models: dict[str, Model] = {}
        for model in models:
            if self._models.setdefault(model.name, model) is not model:
                raise LoadError(
                    f"Two models are named {quote(model.name)}. Rename one: NAME=MODEL."
                )

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def find(self, name: str) -> Model:
        if name in self._models:
            return self._models[name]
        matches = [model for model in self if model.name.rpartition("/")[2] == name]
        if len(matches) == 1:
            return matches[0]
        raise UnknownModelError(
            f"There is no model {quote(name)}. This server has: {', '.join(self._models)}.",
            param="model",
        )
