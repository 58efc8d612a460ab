"""A served model, and what it can do."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import ClassVar, NamedTuple, Protocol, TypeVar

from inferry.core.errors import (
    InvalidRequestError,
    UnavailableError,
    quote,
)
from inferry.core.memory import Account
from inferry.core.statistics import CustomMetric


class Reading(NamedTuple):
    """One figure for the metrics page. A name that ends in `_total` is a counter."""

    name: str
    meaning: str
    value: float


class State(str, Enum):
    UNLOADED = "unloaded"  # until a request asks for it
    LOADING = "loading"
    READY = "ready"
    FAILED = "failed"  # to load
    STOPPED = "stopped"

    @property
    def takes_requests(self) -> bool:
        return self in (State.READY, State.UNLOADED)


class Capability(ABC):
    """Something that a loaded model can do. A protocol asks for the one that it needs."""

    action: ClassVar[str]  # completes "The model can't ..."

    @property
    @abstractmethod
    def state(self) -> State: ...

    @property
    def is_busy(self) -> bool:
        """Whether `close` would fail a request, of those that hold no lease on its model."""
        return False

    @property
    def has_sessions(self) -> bool:
        """Whether it keeps state for clients between their requests."""
        return False

    @abstractmethod
    def describe(self) -> dict[str, str | int]:
        """How the model is being run."""

    @abstractmethod
    def readings(self) -> Iterable[Reading]: ...

    @abstractmethod
    def close(self) -> None:
        """Fails the requests in flight, and takes no more."""

    def succeed(self, old: "Capability") -> None:  # noqa: B027
        """It takes the place of one that has sessions, whose requests it should pass on."""

    async def stop(self) -> None:
        """Closes it, and waits until it has let go of its workers."""
        self.close()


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
        self.is_on_demand = False
        self.facts: Mapping[str, str | int] = {}  # that are known without loading it
        self.account: Account | None = None
        self.leases = 0
        self.last_used = time.monotonic()
        self.adapters: dict[str, Model] = {}  # which are loaded and unloaded with it
        self.parent: Model | None = None  # of an adapter

    def add_adapter(self, name: str, *capabilities: Capability) -> None:
        self.adapters[name] = adapter = Model(name, *capabilities)
        adapter.parent = self

    @property
    def state(self) -> State:
        if self.parent:
            return self.parent.state
        if not self.capabilities:
            if self.is_on_demand:
                return State.UNLOADED
            return State.FAILED if self.failure else State.LOADING
        states = (each.state for each in self.capabilities)
        return next((state for state in states if state is not State.READY), State.READY)

    @property
    def is_busy(self) -> bool:
        parts: list[Capability | Model] = [*self.capabilities, *self.adapters.values()]
        return self.leases > 0 or any(each.is_busy for each in parts)

    @property
    def has_sessions(self) -> bool:
        return any(each.has_sessions for each in self.capabilities)

    def describe(self) -> dict[str, str | int]:
        own = {key: value for each in self.capabilities for key, value in each.describe().items()}
        inherited = {**self.parent.facts, "parent": self.parent.name} if self.parent else {}
        return {**inherited, **self.facts, **own}

    def offer(self, kind: type[C]) -> C | None:
        for capability in self.capabilities:
            if isinstance(capability, kind):
                return capability
        return None

    def require(self, kind: type[C]) -> C:
        if capability := self.offer(kind):
            return capability
        if self.capabilities:
            own = self.capabilities[0].action
            raise InvalidRequestError(
                f"The model {quote(self.name)} can't {kind.action}. It can {own}."
            )
        failure = (self.parent or self).failure
        fate = f"failed to load: {failure}" if failure else "is still loading."
        raise UnavailableError(f"The model {quote(self.name)} {fate}")


class Listing(NamedTuple):
    """A line of a repository's index. A model that was never loaded has only a name."""

    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class Control(Protocol):
    """Loading and unloading, for those who lie below the repository or beside it."""

    takes_loads: bool  # whether `load` and `unload` may be called

    async def index(self) -> list[Listing]: ...

    async def load(self, name: str, config: str | None = None) -> None:
        """`config` is JSON that stands in for the model's file."""

    async def unload(self, name: str, *, dependents: bool = False) -> None: ...

    def families(self) -> list[CustomMetric]:
        """The metrics that its models have defined."""


class Lifecycle(Protocol):
    """The server's life, for a protocol that follows it or ends it. Any thread may call."""

    @property
    def has_loaded(self) -> bool: ...

    def quit(self) -> None:
        """Finishes what has begun, and exits with 0."""
