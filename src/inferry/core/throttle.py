"""Keeping a trouble that recurs from filling the log."""

from collections.abc import Hashable
from time import monotonic

_QUIET_SECONDS = 60


class Throttle:
    def __init__(self) -> None:
        self._quiet_until: dict[Hashable, float] = {}

    def allows(self, kind: Hashable = None) -> bool:
        """True at most once a minute, for each kind."""
        if is_due := monotonic() >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = monotonic() + _QUIET_SECONDS
        return is_due
