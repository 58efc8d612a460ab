"""The requests that wait in a folder: which is the oldest, and whether its writer has finished."""

import heapq
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from stat import S_ISREG
from time import monotonic, sleep, thread_time
from typing import NamedTuple

from inferry.core import limits
from inferry.protocols.spool.watching import Change, has_writer, is_local

SETTLE_SECONDS = 2.0
# An event that says "still open" is doubted after this long: a change of date gives one, too.
_PAUSE_SECONDS = 600
_CLOSING_SECONDS = 0.002
# How many times its own cost must pass before the next listing, if the folder has changed and if
# it hasn't. So listings take a fixed share of the time, however many files there are.
_REST_IF_CHANGED, _REST_IF_SAME = 20, 500


class _Sighting(NamedTuple):
    modified: int
    order: int  # files that are written in one tick of the clock have the same date
    name: str
    size: int
    is_plain: bool
    since: float  # by this machine's clock, which a file server's may not match


def is_request(name: str) -> bool:
    """macOS keeps a file's attributes in `._NAME`, on a drive that has no place for them."""
    return name.endswith((".request", ".request.json")) and not name.startswith("._")


class Backlog:
    def __init__(self, folder: Path, settle_seconds: float | None) -> None:
        self._folder, self._settle_seconds = folder, settle_seconds
        self._is_local = is_local(folder)
        self._line: list[_Sighting] = []  # a heap
        self._aside: dict[str, _Sighting] = {}  # had their turn, and weren't ready
        self._last_changes: dict[str, Change] = {}  # of all in the two
        self._order = count()
        self._listed_version, self._listed_at, self._listing_cost = 0, 0.0, 0.0

    def note(self, name: str, change: Change) -> None:
        if not is_request(name):
            return
        if name in self._last_changes:
            self._last_changes[name] = change
            if change is Change.CLOSED and name in self._aside:
                heapq.heappush(self._line, self._aside.pop(name))
        elif len(self._last_changes) < limits.SPOOL_BACKLOG and (seen := self._look(name)):
            self._last_changes[name] = change
            heapq.heappush(self._line, seen)

    def forget_changes(self) -> None:
        """After a gap in the events, the last that was heard of a file may not be the last."""
        self._last_changes = dict.fromkeys(self._last_changes, Change.UNKNOWN)
        self._listed_at = 0.0

    def poll(self) -> None:
        """Finds what no event has told of, and gives those that weren't ready another turn."""
        while self._aside:
            heapq.heappush(self._line, self._aside.popitem()[1])
        version = self._folder.stat().st_mtime_ns
        rest = _REST_IF_SAME if version == self._listed_version else _REST_IF_CHANGED
        if monotonic() < self._listed_at + rest * self._listing_cost:
            return
        began = thread_time()
        names = os.listdir(self._folder)  # noqa: PTH208, for a Path each would cost five times this
        found = sorted(n for n in names if n not in self._last_changes and is_request(n))
        self._listing_cost = thread_time() - began
        for name in found:
            self.note(name, Change.UNKNOWN)
        self._listed_version, self._listed_at = version, monotonic()

    def take(self, is_busy: Callable[[str], bool]) -> str | None:
        """The oldest that is whole. One whose namesake is being answered waits for that."""
        while self._line:
            before = heapq.heappop(self._line)
            name, now = before.name, self._look(before.name)
            if now is None:
                del self._last_changes[name]
                continue
            seen = before if (now.modified, now.size) == (before.modified, before.size) else now
            if is_busy(name) or not self._is_whole(seen):
                self._aside[name] = seen
            else:
                del self._last_changes[name]
                return name
        return None

    def _look(self, name: str) -> _Sighting | None:
        with suppress(OSError):  # if it is still there, a listing will find it again
            status = (self._folder / name).lstat()
            order, is_plain = next(self._order), S_ISREG(status.st_mode)
            return _Sighting(status.st_mtime_ns, order, name, status.st_size, is_plain, monotonic())
        return None

    def _is_whole(self, seen: _Sighting) -> bool:
        if not seen.is_plain:  # it will be refused
            return True
        if is_open := self._is_open(seen):
            return False
        quiet = monotonic() - seen.since
        if self._settle_seconds is not None:
            return quiet >= self._settle_seconds
        # Some programs make an empty file, close it, and open it again to write.
        return (is_open is False and seen.size > 0) or quiet >= SETTLE_SECONDS

    def _is_open(self, seen: _Sighting) -> bool | None:
        file, change = self._folder / seen.name, self._last_changes[seen.name]
        verdict = has_writer(file) if self._is_local else None
        if verdict and change is Change.CLOSED:  # the event comes just before the file is let go
            self._last_changes[seen.name] = Change.UNKNOWN
            sleep(_CLOSING_SECONDS)
            return has_writer(file)
        if verdict is not None:
            return verdict
        if change is Change.WRITTEN or (change is Change.CREATED and not seen.size):
            return monotonic() - seen.since < _PAUSE_SECONDS
        return False if change is Change.CLOSED else None
