"""How a function is batched."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypedDict

from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError, quote


class Keywords(TypedDict, total=False):
    """The keyword arguments of `batched`, which documents them."""

    max_batch_size: int
    max_delay: float
    cost: Callable[[Any], float] | None
    max_batch_cost: float | None
    key: Callable[[Any], Hashable] | None
    max_queue: int
    timeout: float | None
    retry: bool
    workers: int
    devices: Sequence[Any]
    init_args: Sequence[Any]
    init_kwargs: Mapping[str, Any]
    worker_timeout: float
    load_timeout: float
    broker: str | None


_BROKERS = ("redis://", "rediss://", "unix://")
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_batch_size": (Integral, 1, math.inf),
    "max_delay": (Real, 0, 3600),
    "max_batch_cost": (Real, 0, math.inf),
    "max_queue": (Integral, 1, math.inf),
    "timeout": (Real, 0, math.inf),
    "workers": (Integral, 0, 1024),
    "worker_timeout": (Real, 0.001, math.inf),
    "load_timeout": (Real, 0.001, math.inf),
}


@dataclass(frozen=True)
class BatchOptions:
    max_batch_size: int = 64
    max_delay: float = 0.0
    cost: Callable[[Any], float] | None = None
    max_batch_cost: float | None = None
    key: Callable[[Any], Hashable] | None = None
    max_queue: int = 8192
    timeout: float | None = None
    retry: bool = True
    workers: int = 0
    devices: Sequence[Any] = ()
    init_args: Sequence[Any] = ()
    init_kwargs: Mapping[str, Any] = field(default_factory=dict)
    worker_timeout: float = 120.0
    load_timeout: float = 600.0
    broker: str | None = field(default=None, repr=False)  # it may hold a password

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            value = getattr(self, name)
            if value is not None or getattr(BatchOptions, name) is not None:
                check_number(name, value, *limits)
        for name in ("cost", "key"):
            if not ((value := getattr(self, name)) is None or callable(value)):
                raise InvalidRequestError(f"{name} must be a function, not {quote(value)}.")
        for name in ("devices", "init_args"):
            if not isinstance(value := getattr(self, name), list | tuple | range):
                raise InvalidRequestError(f"{name} must be a list, not {quote(value)}.")
        if self.broker is not None and not str(self.broker).startswith(_BROKERS):
            raise InvalidRequestError(f"broker must start with one of {', '.join(_BROKERS)}.")
        if (self.cost is None) != (self.max_batch_cost is None):
            raise InvalidRequestError("cost and max_batch_cost go together: give both, or neither.")
