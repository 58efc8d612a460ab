"""Limits on clients' connections: how many there are, the memory they hold, and their slowness."""

import asyncio
import logging
import resource
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from inferry.core import limits
from inferry.core.memory import ledger
from inferry.core.statistics import PROCESS_COUNTS
from inferry.core.throttle import Throttle

MEMORY_FULL = (
    "Unfinished requests and unread responses fill a quarter of the server's memory, or all that "
    "its models leave."
)

log = logging.getLogger("inferry")

_OWN_FILES = 256  # for loading models and starting workers
_CHECKS = 12  # of each connection, in the time that a client is given


class ConnectionLimit:
    """How many connections the process has and may have, on all its ports together."""

    def __init__(self) -> None:
        self._files = files = _most_files()
        self.maximum = min(limits.CONNECTIONS, files - min(_OWN_FILES, files // 2))
        self.num_open = 0
        self._warnings = Throttle()

    def note_refusal(self) -> None:
        PROCESS_COUNTS["connections_refused"] += 1
        if self._warnings.allows():
            is_for_files = self.maximum < limits.CONNECTIONS
            cause = f", since `ulimit -n` is {self._files}" if is_for_files else ""
            log.warning("Connections are being refused: the limit is %d%s.", self.maximum, cause)


@cache
def connection_limit() -> ConnectionLimit:
    return ConnectionLimit()


class ConnectionUsage:
    """The memory that one connection holds, and how long it has kept the server waiting.

    One timer per connection adds to `waited` and calls `check`, so a request needs no timer of its
    own. The connection sets `waited` back to 0 whenever its client makes progress.
    """

    def __init__(self, transport: asyncio.Transport, check: Callable[[], None]) -> None:
        self._limit, self._transport, self._check = connection_limit(), transport, check
        self._limit.num_open += 1
        self.waited = self._stalled = 0.0
        self.arriving = self._unread = self._unsent = 0  # bytes
        self._schedule_check()

    def admit(self, extra: int = 0) -> bool:
        """Whether there is room for it. A refusal is counted and logged."""
        if not (has_room := self._limit.num_open <= self._limit.maximum + extra):
            self._limit.note_refusal()
        return has_room

    @property
    def is_over_budget(self) -> bool:
        """It holds some of the memory, and too much of that is held."""
        return self.arriving + self._unread > 0 and ledger().is_full_of_requests

    def note_arriving(self, more: int) -> None:
        """Counts the bytes of requests that aren't whole yet."""
        self.arriving += more
        ledger().request_bytes += more

    def note_unread(self, total: int) -> None:
        ledger().request_bytes += total - self._unread
        self._unread = total

    def close(self) -> None:
        self._timer.cancel()
        self._limit.num_open -= 1
        self.note_arriving(-self.arriving)
        self.note_unread(0)
        del self._check  # which holds the connection

    def _schedule_check(self) -> None:
        seconds = limits.CLIENT_SECONDS / _CHECKS
        self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer, seconds)

    def _on_timer(self, seconds: float) -> None:
        self._schedule_check()
        unsent = self._transport.get_write_buffer_size()
        if unsent != self._unsent:  # a client that is reading isn't idle
            self._unsent, self.waited, self._stalled = unsent, 0, 0
        self.waited += seconds
        self._stalled += seconds if unsent else 0
        if self._stalled > limits.CLIENT_SECONDS:
            self._transport.abort()  # a close would wait for the client to read
        elif not self._transport.is_closing():
            self._check()


def _most_files() -> int:
    """First asks for as many as it could use, since the usual soft limit is 1,024."""
    wanted = limits.CONNECTIONS + _OWN_FILES
    soft, hard = (
        wanted if each == resource.RLIM_INFINITY else each
        for each in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < min(wanted, hard):
        with suppress(OSError, ValueError):
            ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), ceiling))
            return min(wanted, hard)
    return soft
