"""When to start a worker again. It does no I/O, so a thread or an event loop can drive it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from inferry.core.errors import LoadError
from inferry.core.model import State

log = logging.getLogger("inferry")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # in seconds


class CrashError(Exception):
    """The worker died or hung. The message says how, as in "was killed by SIGKILL"."""


class Supervisor:
    """Its driver starts the worker when `delay` has run out, and reports what becomes of it."""

    def __init__(self, name: str, on_change: Callable[[], object] = lambda: None) -> None:
        self._name, self._on_change = name, on_change
        self.state = State.LOADING
        self.error: BaseException | None = None  # why it has failed to start
        self.has_run = False  # whether this worker has been given a batch
        self._pause = self._next_start = 0.0

    def delay(self) -> float:
        return max(self._next_start - monotonic(), 0)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """For a driver that starts the worker in a caller's time, and so can't wait for `delay`."""
        if seconds := self.delay():
            raise LoadError(f"{self.error} The next try is in {seconds:.2g} s.")
        try:
            yield
        except BaseException as error:
            self.failed_to_start(error)
            raise
        self.started()

    def started(self) -> None:
        self.has_run, self.error = False, None
        self._become(State.READY)

    def failed_to_start(self, error: BaseException) -> None:
        self.error = error
        self._become(State.FAILED, min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE))

    def lost(self, ending: str) -> None:
        """One that dies with no work to blame may do so again, so its successor waits a little."""
        log.warning("The worker of %r %s. Starting another.", self._name, ending)
        self._become(State.LOADING, 0 if self.has_run else _FIRST_PAUSE)

    def stopped(self) -> None:
        self._become(State.STOPPED)

    def _become(self, state: State, pause: float = 0.0) -> None:
        self.state, self._pause, self._next_start = state, pause, monotonic() + pause
        self._on_change()
