"""Models that take no more requests, and are stopped once they have finished the ones they have."""

import asyncio
import ctypes
import gc
import sys
from collections.abc import Iterable

from inferry.core.child import in_thread
from inferry.core.model import Capability, Model
from inferry.repository.model import ConfiguredModel

_QUIET_SECONDS = 1.0  # a request may have found the model, and not yet have a place in it


class Retirement:
    def __init__(self) -> None:
        self._leaving: dict[Model, asyncio.Task[None]] = {}
        self._is_closed = False

    def holds(self, name: str, version: str) -> bool:
        return any((model.name, model.version) == (name, version) for model in self._leaving)

    def begin(self, models: Iterable[Model], successors: list[Model]) -> None:
        """The successors pass on the rest of each sequence that has begun."""
        heirs = [tensors for each in successors if (tensors := each.offer(ConfiguredModel))]
        for model in models:
            self._leaving[model] = asyncio.create_task(self._retire(model, bool(heirs)))
            tensors = model.offer(ConfiguredModel)
            if tensors and tensors.message.HasField("sequence_batching"):
                for heir in heirs:
                    heir.inherit_sequences(tensors)

    def close(self) -> None:
        self._is_closed = True
        for model in self._leaving:
            for capability in model.capabilities:
                capability.close()

    async def finish_now(self) -> None:
        self.close()
        await asyncio.gather(*self._leaving.values())

    async def _retire(self, model: Model, has_heirs: bool) -> None:
        try:
            for capability in reversed(model.capabilities):
                if isinstance(capability, ConfiguredModel):
                    await capability.drain(sequences=has_heirs)
                    await capability.stop()
                else:
                    await self._await_quiet(capability)
                    capability.close()
        finally:
            del self._leaving[model]
            asyncio.get_running_loop().call_later(0.1, _free_memory)

    async def _await_quiet(self, capability: Capability) -> None:
        quiet = 0.0
        while quiet < _QUIET_SECONDS and not self._is_closed:
            await asyncio.sleep(0.05)
            quiet = 0 if capability.is_busy else quiet + 0.05


def _free_memory() -> None:
    gc.collect()  # a model's weights hang on cycles
    # glibc keeps what is freed for the thread that had it, and the next load is another thread's.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        in_thread(lambda: trim(0), "inferry-trim")
