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
from pathlib import Path

_PREFIX, _LOCK = "inferry-scratch-", "lock"
_roots: dict[Path, Path] = {}  # by the folder that each is in
_making = threading.Lock()


class ScratchFolder:
    """It is removed once nothing refers to it, or when the process ends."""

    def __init__(self, parent: str | None = None) -> None:
        place = Path(parent or tempfile.gettempdir()).absolute()
        with _making:
            root = _roots.get(place) or _roots.setdefault(place, _new_root(place))
        self.path = Path(tempfile.mkdtemp(prefix="", dir=root))
        weakref.finalize(self, _remove_soon, self.path).atexit = False


@atexit.register
def remove_scratch_folders() -> None:
    """Call it before an exit that skips `atexit`."""
    while _roots:
        _remove_root(_roots.popitem()[1])


os.register_at_fork(after_in_child=_roots.clear)


def _remove_soon(folder: Path) -> None:
    """Not on this thread, which may be an event loop's."""
    with suppress(RuntimeError):  # Python is ending, and the root goes with it
        threading.Thread(target=shutil.rmtree, args=[folder, True], daemon=True).start()


def _remove_root(root: Path) -> None:
    """The lock goes last, so that a removal which is cut short is taken up again."""
    with suppress(OSError):
        for folder in filter(Path.is_dir, root.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        if not any(map(Path.is_dir, root.iterdir())):
            shutil.rmtree(root)


def _new_root(parent: Path) -> Path:
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (other / _LOCK).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not other.is_symlink() and other.stat().st_uid == os.getuid():
                _remove_root(other)
    root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    held, name = tempfile.mkstemp(dir=root)  # and never closed
    fcntl.flock(held, fcntl.LOCK_EX)
    Path(name).rename(root / _LOCK)  # so it is never seen unlocked
    return root
