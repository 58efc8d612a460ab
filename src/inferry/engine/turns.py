"""Models that share a device take turns on it, by time."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from inferry.engine.timing import STEP_SECONDS

# Turns only set the order, and executors are safe without them. So a model that has waited this
# long goes ahead, and no one can hang on a holder that is stuck, or is itself waiting to close it.
_PATIENCE_SECONDS = 5

# For each device, the turn under way and then those that wait. Each use of a list is atomic.
_lines: defaultdict[str, list["Turn"]] = defaultdict(list)
os.register_at_fork(after_in_child=_lines.clear)


class Turn:
    """A `with` block has the device, first come, first served. It shares it by `give_way`."""

    def __init__(self, device: str, clock: Callable[[], float] = time.perf_counter) -> None:
        self._line, self._clock = _lines[device], clock
        self._began = self._tolerance = 0.0

    def __enter__(self) -> "Turn":
        self._has_come = threading.Event()
        self._line.append(self)
        try:
            if self._line[0] is not self:
                self._has_come.wait(_PATIENCE_SECONDS)
        except BaseException:  # Ctrl-C
            self.__exit__()
            raise
        self._began = self._clock()
        return self

    def __exit__(self, *_: object) -> None:
        self._line.remove(self)
        for first in self._line[:1]:
            first._has_come.set()

    def give_way(self, tolerance: float) -> None:
        """Goes to the back of the line, once it has had as long as those in it will tolerate.

        A model that tolerates its own step's time shares the device equally with one whose steps
        are shorter. One that tolerates none lets the other have a single step.
        """
        others = [each._tolerance for each in self._line[:] if each is not self]
        if others and self._clock() - self._began >= min(others):
            self._tolerance = min(tolerance, STEP_SECONDS)
            self.__exit__()
            self.__enter__()
