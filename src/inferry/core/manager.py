"""A server's models through their lives: loading, leases, eviction and retirement."""

import asyncio
import logging
import math
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from time import monotonic
from typing import TypeVar

from inferry.core import limits
from inferry.core.allocator import return_freed_memory
from inferry.core.background import detached
from inferry.core.errors import InferryError, LoadError, QueueFullError, UnavailableError, quote
from inferry.core.machine import resident_bytes
from inferry.core.memory import Account, charging, ledger
from inferry.core.model import Model, State
from inferry.core.records import note_model
from inferry.core.registry import Registry, Routing
from inferry.core.retirement import Retirement
from inferry.core.slots import LoadPolicy, Slot, evictable, needed_by, next_to_drain
from inferry.core.units import show_size

T = TypeVar("T")
Wait = Callable[[Awaitable[object]], Awaitable[object]]

log = logging.getLogger("inferry")

_LOOK_SECONDS, _SWEEP_SECONDS = 0.01, 0.2
_RETRY_SECONDS = 5  # so that a model which can't load doesn't keep evicting those that can
_MOST_CACHE_SHARES = 4


class ModelManager(Registry):
    """Its methods are called on the server's event loop.

    Loads on demand take turns, in the order asked for. If one needs room and no model is idle, a
    busy one is drained: its new requests wait, and load it again in their turn.
    """

    def __init__(self, models: Iterable[Model] = (), policy: LoadPolicy | None = None) -> None:
        super().__init__(models)
        self.policy, self.ledger = policy or LoadPolicy(), ledger()
        self.retirement = Retirement(self.ledger)
        self.events = Counter[tuple[str, str]]()  # "loads", "load_failures", "evictions", by model
        self.slots: dict[str, Slot] = {}
        self._line: list[Slot] = []
        self._unmeasured: dict[Account, bool] = {}  # loads under way, and whether each is alone
        self._measured: dict[tuple[str, str], int] = {}  # what a load took beyond its charges
        self._sweeper: asyncio.Task[None] | None = None

    def offer(
        self,
        placeholder: Model,
        load: Callable[[], Awaitable[object]],
        unload: Callable[[], Awaitable[object]] | None,
        keep_alive: float | None = None,
    ) -> None:
        """Adds a model that a request will load."""
        self.add(placeholder)
        placeholder.is_on_demand = True
        seconds = self.policy.keep_alive if keep_alive is None else keep_alive
        self.slots[placeholder.name] = Slot(placeholder, load, unload, seconds)

    def withdraw(self, name: str) -> None:
        if slot := self.slots.pop(name, None):
            slot.stop_draining()
        self.replace(name, [])

    def replace(self, name: str, versions: list[Model], routing: Routing | None = None) -> None:
        """The versions that it had finish their requests. With no new ones, it is unloaded."""
        if previous := self.routings.pop(name, None):
            previous.close()
        if routing:
            self.routings[name] = routing
        old = [model for model in self._versions.get(name, ()) if model not in versions]
        self.retirement.begin(old, successors=versions)
        if slot := self.slots.get(name):
            slot.versions = versions
            if not versions:
                slot.needs, slot.asked_keep_alive = set(), None
                slot.stop_draining()
                versions = [slot.placeholder]
        self._versions[name] = versions
        if not versions:
            del self._versions[name]

    async def build(self, name: str, version: str, make: Callable[[], Awaitable[Model]]) -> Model:
        """Loads a model, with what it allocates charged to it. It is still to be put in place."""
        account, key = _ManagedAccount(self, name), (name, version)
        self._unmeasured = dict.fromkeys(self._unmeasured, False) | {account: not self._unmeasured}
        self.ledger.open(account)
        try:
            await self.charge(account, "other", self._measured.get(key, 0))
            before, freed = resident_bytes(), self.retirement.freed_bytes
            with charging(account):
                model = await make()
            # A library's own allocations can only be seen afterwards.
            return_freed_memory()
            if self._unmeasured[account] and freed == self.retirement.freed_bytes:
                grown = resident_bytes() - before - account.charges["weights"]
                self._measured[key] = max(0, grown)
                self.ledger.enter(account, "other", max(0, grown) - account.charges["other"])
        except BaseException:
            self.ledger.close(account)
            raise
        finally:
            del self._unmeasured[account]
        model.account = account
        self.events["loads", name] += 1
        return model

    def is_at_hand(self, name: str) -> bool:
        """Whether a request may go straight to it, with no lease, if it does so at once."""
        if not self.slots or not (slot := self.slot_named(name)):
            return True
        for model in slot.versions:
            model.last_used = monotonic()
        return bool(slot.versions) and not (slot.draining or slot.waiting)

    @asynccontextmanager
    async def lease(
        self,
        name: str,
        version: str = "",
        *,
        caller: str | None = None,
        keep_alive: float | None = None,
        wait: Wait = lambda waiting: waiting,
    ) -> AsyncIterator[Model]:
        """The model stays loaded during the block. `wait` may cut the wait for it short.

        `caller` is a model that needs this one. The two then stay together, and count as one.
        """
        if slot := self.slot_named(name):
            if caller in self.slots and self.slots[caller] is not slot:
                self.slots[caller].needs.add(slot)
            note_model(slot.placeholder.name)
            await self._await_loaded(slot, wait, is_urgent=caller is not None)
            if keep_alive is not None:
                slot.asked_keep_alive = keep_alive
        model = self.find(name, version)
        note_model(model.name, model.version)
        held = self.resolve(name, model.version)  # for which a routed one only stands
        held.leases += 1
        try:
            yield model
        finally:
            held.leases -= 1
            (held.parent or held).last_used = monotonic()

    def close(self) -> None:
        """Fails the requests in flight."""
        for slot in self.slots.values():
            if slot.loading:
                slot.loading.cancel()
            slot.stop_draining()
        for routing in self.routings.values():
            routing.close()
        self.retirement.close()
        for model in self.every_version():
            for capability in model.capabilities:
                capability.close()

    async def stop(self) -> None:
        self.close()
        if self._sweeper:
            self._sweeper.cancel()
        self.retirement.begin(self.every_version(), successors=[])
        await self.retirement.finished()

    def available(self, name: str) -> int:
        """To a load of that model, once all those that can make way have."""
        kept = self._kept_for(name)
        freed = sum(x.num_bytes for x in self.slots.values() if x.unload and x not in kept)
        unused = self.ledger.model_budget - self.ledger.model_bytes
        return unused + freed + self.retirement.num_bytes

    def charges(self) -> Counter[tuple[str, str]]:
        """The ledger, by model and use. What is the server's own has no model."""
        own = {("", "server"): self.ledger.own_bytes, ("", "requests"): self.ledger.request_bytes}
        charges = Counter(own)
        for account in self.ledger.accounts:
            for use, count in account.charges.items():
                charges[account.name, use] += count
        return charges

    def cache_share(self) -> int | None:
        """With several models, their caches together take about a quarter of the budget."""
        count = min(len(self._versions), self.policy.max_loaded or math.inf, _MOST_CACHE_SHARES)
        return int(self.ledger.budget // (4 * count)) if count > 1 else None

    async def charge(self, account: Account, use: str, count: int) -> None:
        def fits() -> bool:
            if account not in self.ledger.accounts:  # a loader's thread outlives its task
                raise LoadError(f"The load of {quote(account.name)} was cancelled.")
            account.check(use, count)
            return self.ledger.model_bytes + count <= self.ledger.model_budget

        if count:
            await self._make_room(account.name, fits)
        self.ledger.enter(account, use, count)

    def slot_named(self, name: str) -> Slot | None:
        model = self.versions(name)[-1]
        return self.slots.get((model.parent or model).name)

    async def _await_loaded(self, slot: Slot, wait: Wait, *, is_urgent: bool) -> None:
        """An urgent request comes from a model, which the line may itself be waiting for."""
        name = quote(slot.placeholder.name)
        if slot.waiting >= limits.LOAD_WAITERS:
            raise QueueFullError(
                f"{slot.waiting} requests wait for {name} to load. Try again shortly."
            )
        slot.waiting += 1
        try:
            while not slot.versions or (slot.draining and not is_urgent):
                if self.retirement.is_closed or slot.placeholder.name not in self.slots:
                    raise UnavailableError(f"The model {name} was stopped.")
                if slot.draining:
                    await wait(slot.draining.wait())
                else:
                    await self._await_load(slot, wait, is_urgent=is_urgent)
        finally:
            slot.waiting -= 1

    async def _await_load(self, slot: Slot, wait: Wait, *, is_urgent: bool) -> None:
        if not slot.loading and monotonic() > slot.failed + _RETRY_SECONDS:
            self._line.append(slot)
            slot.loading = detached(self._load_in_turn(slot))
            self._sweeper = self._sweeper or detached(self._sweep())
        if slot.loading:
            slot.is_urgent |= is_urgent
            slot.promised += 1
            try:
                await wait(asyncio.wait([slot.loading]))
            finally:
                slot.promised -= 1
        if failure := not slot.versions and slot.placeholder.failure:
            raise LoadError(f"The model {quote(slot.placeholder.name)} failed to load: {failure}")

    def _is_in_turn(self, slot: Slot) -> bool:
        return bool(slot.loading) and (slot.is_urgent or self._line[0] is slot)

    async def _load_in_turn(self, slot: Slot) -> None:
        def has_place() -> bool:
            is_counted = slot.unload and slot.promised and not slot.is_urgent
            count = len(evictable(self.slots.values())) + self.retirement.is_stopping
            return not is_counted or count < (self.policy.max_loaded or math.inf)

        name, slot.placeholder.failure = slot.placeholder.name, ""
        try:
            while not self._is_in_turn(slot):
                await asyncio.sleep(_LOOK_SECONDS)
            await self._make_room(name, has_place)
            if slot.promised:  # or else all who asked have left
                began = monotonic()
                await slot.load()
                slot.begin_turn(began, monotonic())
        except Exception as error:
            is_ours = isinstance(error, InferryError)
            slot.placeholder.failure = str(error) if is_ours else f"{type(error).__name__}: {error}"
            slot.failed, slot.needs = monotonic(), set()
            self.events["load_failures", name] += 1
            log.error("%r failed to load. %s", name, slot.placeholder.failure, exc_info=not is_ours)
        finally:
            self._line.remove(slot)
            slot.loading, slot.is_urgent = None, False

    def _kept_for(self, name: str) -> set[Slot]:
        """The models that can't make way for it: those that call it, and all that they call."""
        if not (own := self.slots.get(name)):
            return set()
        callers = {own, *(each for each in self.slots.values() if own in needed_by([each]))}
        return callers | needed_by(callers)

    async def _make_room(self, name: str, is_enough: Callable[[], bool]) -> None:
        # Two running models may each be waiting for room that the other holds.
        is_called = any(each.is_busy for each in self._kept_for(name))
        deadline = monotonic() + (limits.CALLED_ROOM_SECONDS if is_called else limits.ROOM_SECONDS)
        drained: Slot | None = None
        try:
            while not is_enough():
                kept = self._kept_for(name)
                others = [each for each in evictable(self.slots.values()) if each not in kept]
                idle = next((each for each in others if each.is_idle), None)
                if idle and not self.retirement.is_stopping:
                    await self._evict(idle, f"to make way for {name!r}")
                    continue
                if monotonic() > deadline or self.retirement.is_closed:
                    raise LoadError("There is no room for it: the loaded models stay busy.")
                if (chosen := next_to_drain(others, monotonic())) is not drained:
                    if drained:
                        drained.stop_draining()
                    drained = chosen
                if drained:
                    drained.draining = drained.draining or asyncio.Event()
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            if drained:
                drained.stop_draining()

    async def _evict(self, slot: Slot, reason: str) -> None:
        assert slot.unload
        slot.draining = slot.draining or asyncio.Event()  # in case unloading has to wait
        await slot.unload()
        self.events["evictions", slot.placeholder.name] += 1
        log.info("Unloaded %r %s", slot.placeholder.name, reason)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for slot in evictable(self.slots.values()):
                if not slot.is_idle:
                    for model in slot.versions:
                        model.last_used = monotonic()
                elif any(model.state in (State.FAILED, State.STOPPED) for model in slot.versions):
                    await self._evict(slot, "since it has failed")
                elif slot.versions and slot.expiry <= monotonic():
                    await self._evict(slot, "since it is idle")


class _ManagedAccount(Account):
    """A loader's thread uses it, and the manager's loop does the work."""

    def __init__(self, manager: ModelManager, name: str) -> None:
        super().__init__(name)
        self._manager, self._loop = manager, asyncio.get_running_loop()
        self._thread = threading.current_thread()

    def available(self) -> int:
        async def ask() -> int:
            return self._manager.available(self.name)

        if threading.current_thread() is self._thread:
            return self._manager.available(self.name)
        return asyncio.run_coroutine_threadsafe(ask(), self._loop).result()

    def usual_cache_bytes(self) -> int:
        half = super().usual_cache_bytes()
        return min(half, self._manager.cache_share() or half)

    def shortage(self) -> str:
        left, budget = show_size(max(0, self.available())), show_size(self._manager.ledger.budget)
        return f"{left} is left of the memory budget of {budget}"

    def charge(self, use: str, count: int) -> None:
        charge = self._manager.charge(self, use, count)
        asyncio.run_coroutine_threadsafe(charge, self._loop).result()
