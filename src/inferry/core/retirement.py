"""Models that take no more requests, and are stopped once they have finished the ones they have."""

import asyncio
from collections.abc import Iterable, Sequence

from inferry.core.allocator import return_freed_memory
from inferry.core.background import detached
from inferry.core.memory import Ledger
from inferry.core.model import Model

_LOOK_SECONDS = 0.02


class Retirement:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._leaving: dict[Model, asyncio.Task[None]] = {}
        self.is_closed = False
        self.freed_bytes = 0  # so far

    @property
    def models(self) -> list[Model]:
        return list(self._leaving)

    @property
    def num_bytes(self) -> int:
        return sum(model.account.charges.total() for model in self._leaving if model.account)

    @property
    def is_stopping(self) -> bool:
        """Whether one of them will be gone in a moment."""
        return not all(model.is_busy or model.has_sessions for model in self._leaving)

    def begin(self, models: Iterable[Model], successors: Sequence[Model]) -> None:
        """The successors pass on the rest of each session that has begun."""
        heirs = [each for model in successors for each in model.capabilities]
        for model in (each for each in models if each.capabilities):
            self._leaving[model] = detached(self._retire(model, bool(heirs)))
            for old in model.capabilities:
                for heir in heirs:
                    heir.succeed(old)

    def close(self) -> None:
        self.is_closed = True
        for model in self._leaving:
            for capability in model.capabilities:
                capability.close()

    async def finished(self) -> None:
        await asyncio.gather(*self._leaving.values())

    async def _retire(self, model: Model, has_heirs: bool) -> None:
        try:
            while not self.is_closed and (model.is_busy or (has_heirs and model.has_sessions)):
                await asyncio.sleep(_LOOK_SECONDS)
            await asyncio.gather(*(each.stop() for each in reversed(model.capabilities)))
        finally:
            model.capabilities = ()
            if not self.is_closed:
                await asyncio.sleep(_LOOK_SECONDS)  # for threads to let go of it
                return_freed_memory()
            if model.account:
                self.freed_bytes += model.account.charges.total()
                self._ledger.close(model.account)
            del self._leaving[model]
