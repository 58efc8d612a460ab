"""Real threads and locks, even where gevent has patched them into greenlets.

A model on a greenlet would hold up every other greenlet, so that no batch could gather.
"""

import sys
import threading
from _thread import LockType
from collections.abc import Callable
from importlib import import_module
from typing import Any


def unpatched(module: str, name: str) -> Any:
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(import_module(module), name)


def is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


new_lock: Callable[[], LockType] = unpatched("_thread", "allocate_lock")
# For state that a finalizer may reach while its lock is held.
new_reentrant_lock: Callable[[], threading.RLock] = unpatched("_thread", "RLock")
thread_id: Callable[[], int] = unpatched("_thread", "get_ident")


def is_main_thread() -> bool:
    return thread_id() == threading.main_thread().ident or is_patched()  # gevent hides which it is


def start_thread(name: str, target: Callable[[], object]) -> None:
    if is_patched():
        unpatched("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


class Condition:
    """As in `threading`, on real locks, and waking the newest sleeper, whose cache is warmest."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self.sleepers: list[LockType] = []

    def wait(self, seconds: float) -> None:
        gate = new_lock()
        gate.acquire()
        self.sleepers.append(gate)
        self._lock.release()
        try:
            gate.acquire(timeout=min(max(seconds, 0), 86400))
        finally:
            self._lock.acquire()
            if gate in self.sleepers:
                self.sleepers.remove(gate)

    def notify(self) -> None:
        if self.sleepers:
            self.sleepers.pop().release()

    def notify_all(self) -> None:
        while self.sleepers:
            self.notify()
