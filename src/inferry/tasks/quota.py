"""A limit on a task's calls in flight, which counts them from before they are tokenized."""

import threading
from collections.abc import Callable

from inferry.core.errors import QueueFullError
from inferry.core.model import Capability


class Quota:
    """A `with` block holds a place, or is refused. `queued` counts those that are held elsewhere.

    Tokenizing only to refuse would take the cores from the model when it needs them most, and
    texts would pile up in front of the tokenizer, where no limit holds.
    """

    def __init__(self, capacity: int, unit: str, queued: Callable[[], int] = int) -> None:
        self._capacity, self._unit, self._queued = capacity, unit, queued
        self._held = 0
        self._lock = threading.Lock()

    @property
    def taken(self) -> int:
        return self._held + self._queued()

    def __enter__(self) -> None:
        with self._lock:
            if self.taken >= self._capacity:
                raise QueueFullError(
                    f"The queue is full, at {self._capacity} {self._unit}. Try again shortly."
                )
            self._held += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._held -= 1


class Task(Capability):
    """A model on the engine, whatever it reads."""

    quota: Quota  # a server holds a place while it tokenizes or decodes

    @property
    def is_busy(self) -> bool:
        return self.quota.taken > 0
