"""What the system can tell of a folder: that it has changed, and who is still writing there."""

import fcntl
import logging
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

log = logging.getLogger("inferry")

# On any other kind of disk, a file may be written by a machine whose doings this one can't see.
_LOCAL_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}


class Change(Enum):
    CREATED = auto()  # and still open, unless it is a link
    WRITTEN = auto()  # and still open
    CLOSED = auto()  # by a writer, or moved here whole
    UNKNOWN = auto()  # events were lost


class Watcher:
    """Without inotify it has no news, and those who wait on it are left to poll.

    It leaves out the files that move away. A library that pairs the two halves of a move holds up
    all later events while it waits for the second, and every claim of a request is such a move.
    """

    def __init__(self, folder: Path) -> None:
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        self._inotify = None
        if sys.platform == "linux":
            from inotify_simple import INotify, flags

            self._changes = {
                flags.CREATE: Change.CREATED,
                flags.MODIFY: Change.WRITTEN,
                flags.CLOSE_WRITE: Change.CLOSED,
                flags.MOVED_TO: Change.CLOSED,
            }
            try:
                inotify = INotify()
                inotify.add_watch(folder, sum(self._changes))
            except OSError as error:
                log.warning("No file events from %s (%s), so it is polled.", folder, error.strerror)
            else:
                self._inotify = inotify
                self._poll.register(inotify, select.POLLIN)
        # Where events tell all, a poll is only for what has had to wait.
        self.poll_seconds = 0.5 if self._inotify and is_local(folder) else 0.25

    def wait(self, seconds: float) -> list[tuple[str, Change]]:
        """Returns early when there is news, or on `wake`."""
        if self._bell.fileno() in dict(self._poll.poll(1000 * seconds)):
            self._bell.recv(4096)
        events = self._inotify.read(timeout=0) if self._inotify else ()
        return [(each.name, self._changes.get(each.mask, Change.UNKNOWN)) for each in events]

    def wake(self) -> None:
        with suppress(BlockingIOError):  # it has been rung enough
            self._rope.send(b"!")


def is_local(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    except OSError:
        return False
    kinds = {os.fsdecode(point.replace(rb"\040", b" ")): kind for _, point, kind, *_ in mounts}
    folder = folder.resolve()
    kind = next((kinds[str(p)] for p in (folder, *folder.parents) if str(p) in kinds), b"")
    return kind.decode() in _LOCAL_DISKS


def has_writer(file: Path) -> bool | None:
    """Linux grants a read lease only if no one has the file open to write, however long ago they
    opened it. It tells that to the file's owner and to root. Others get `None`.
    """
    if sys.platform != "linux":
        return None
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        # A writer who comes during the lease sends a signal, and the usual one is fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    finally:
        os.close(descriptor)
    return False
