"""The models that load on demand, and which of them makes way for another. No I/O, and no clock."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from inferry.core.model import Model

# A busy model is left alone for this long after its load, or for as long as that took.
_LEAST_TURN_SECONDS = 1.0


class LoadPolicy(NamedTuple):
    on_demand: bool = False
    max_loaded: int | None = None
    keep_alive: float = 300  # seconds


@dataclass(eq=False)
class Slot:
    """One name. `load` and `unload` change what the manager has under it."""

    placeholder: Model  # stands for it while it is unloaded
    load: Callable[[], Awaitable[object]]
    unload: Callable[[], Awaitable[object]] | None  # none if it has to stay
    keep_alive: float
    asked_keep_alive: float | None = None  # by a request, until it is next unloaded
    versions: list[Model] = field(default_factory=list)
    needs: set["Slot"] = field(default_factory=set)  # the models that it calls
    loading: "asyncio.Task[None] | None" = None
    is_urgent: bool = False  # that load is for another model, and so doesn't wait for its turn
    promised: int = 0  # requests that wait for that load
    waiting: int = 0  # those too that wait for it to be drained
    draining: asyncio.Event | None = None  # set when that ends, in eviction or not
    turn_ends: float = 0
    failed: float = -math.inf  # when a load last did

    @property
    def is_busy(self) -> bool:
        return any(model.is_busy or model.has_sessions for model in self.versions)

    @property
    def is_idle(self) -> bool:
        return not (self.is_busy or self.promised or self.loading)

    @property
    def last_used(self) -> float:
        return max(model.last_used for model in self.versions)

    @property
    def expiry(self) -> float:
        asked = self.asked_keep_alive
        return self.last_used + (self.keep_alive if asked is None else asked)

    @property
    def num_bytes(self) -> int:
        return sum(model.account.charges.total() for model in self.versions if model.account)

    def begin_turn(self, began: float, now: float) -> None:
        self.turn_ends = now + max(_LEAST_TURN_SECONDS, now - began)

    def stop_draining(self) -> None:
        if self.draining:
            self.draining.set()
        self.draining = None


def needed_by(slots: Iterable[Slot]) -> set[Slot]:
    """At any remove."""
    found: set[Slot] = set()
    unseen = list(slots)
    while unseen:
        more = unseen.pop().needs - found
        found |= more
        unseen += more
    return found


def evictable(slots: Iterable[Slot]) -> list[Slot]:
    """Those that are loaded and that no other needs, the one used longest ago first."""
    present = [each for each in slots if each.versions or each.loading]
    free = (each for each in present if each.versions and each.unload)
    # Two that need each other can only go one after the other.
    return sorted(
        (x for x in free if all(y in needed_by([x]) for y in present if x in y.needs)),
        key=lambda each: each.last_used,
    )


def next_to_drain(candidates: Iterable[Slot], now: float) -> Slot | None:
    """A session's next request must get through, so a model that has one is never held back."""
    due = (each for each in candidates if each.turn_ends <= now)
    able = [each for each in due if not any(model.has_sessions for model in each.versions)]
    return min(able, key=lambda each: each.turn_ends, default=None)
