"""Temporary folders for large things, which don't pile up even if servers are killed.

A process keeps all of its own under one root, in which it holds a file locked. The next process to
make a root beside it removes those whose lock is free.
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

_PREFIX, _LOCK = "inferry-scratch-", "lock"
_making = threading.Lock()


class ScratchFolder:
    """It is removed on `close`, once nothing refers to it, or when the process ends."""

    def __init__(self, parent: str | None = None) -> None:
        with _making:
            root = _root_in(Path(parent or tempfile.gettempdir()).absolute())
        self.path = Path(tempfile.mkdtemp(prefix="", dir=root))
        self._finalizer = weakref.finalize(self, _remove_soon, self.path)
        self._finalizer.atexit = False

    def close(self) -> None:
        self._finalizer()


def _remove_soon(folder: Path) -> None:
    """Not on this thread, which may be an event loop's."""
    with suppress(RuntimeError):  # Python is ending, and the root goes with it
        threading.Thread(target=partial(_remove, folder), daemon=True).start()


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


@cache
def _root_in(parent: Path) -> Path:
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (other / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(other)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    held, name = tempfile.mkstemp(dir=root)  # and never closed
    fcntl.flock(held, fcntl.LOCK_EX)
    Path(name).rename(root / _LOCK)  # so it is never seen unlocked
    atexit.register(_remove_at_exit, root, os.getpid())
    return root


def _remove_at_exit(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        _remove(root)
