"""Keeps glibc's malloc from holding on to freed memory. With another C library, it does nothing."""

import ctypes
import gc
import os
import sys

from inferry.core.machine import thread_budget

_M_ARENA_MAX = -8


def limit_arenas() -> None:
    """To one for each thread that can run at once, unless the user has set a limit.

    glibc allows eight for each core, whatever a container's quota, and a new thread takes the next.
    Each keeps up to 64 MB of freed memory at its top, out of `malloc_trim`'s reach. So a server
    would grow for as long as its loads and large requests met arenas that they hadn't used before.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "MALLOC_ARENA_MAX" not in os.environ and "arena_max" not in tunables:
        _call("mallopt", _M_ARENA_MAX, max(2, thread_budget()))


def return_freed_memory() -> None:
    gc.collect()  # a model's weights hang on cycles
    # glibc keeps what is freed for the thread that had it, and the next load is another thread's.
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
