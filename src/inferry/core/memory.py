"""The ledger of the process's memory. Whatever is large is charged to it before it is allocated."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from inferry.core.errors import LoadError, QueueFullError
from inferry.core.machine import memory_budget, resident_bytes
from inferry.core.units import show_size

# As shares of the budget: what models must leave for requests, and the most that those may take.
_LEAST_FOR_REQUESTS, _MOST_FOR_REQUESTS = 1 / 16, 1 / 4
_SMALL_BYTES = 1 << 14  # for requests this small, the limits on their number are enough


class Account:
    """The memory of one model. Outside a server, it has the machine to itself."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.charges = Counter[str]()  # by use: "weights", "cache", "scratch" or "other"

    def available(self) -> int:
        """The most that could still be charged."""
        return memory_budget() - self.charges.total()

    def usual_cache_bytes(self) -> int:
        """The most that its cache should take, unless a size has been asked for."""
        return self.available() // 2

    def shortage(self) -> str:
        return f"this process may use {show_size(memory_budget())}"

    def charge(self, use: str, count: int) -> None:
        """May wait for other models to make way, so never call it on a server's event loop."""
        self.check(use, count)
        self.charges[use] += count

    def check(self, use: str, count: int) -> None:
        if count > self.available():
            raise LoadError(
                f"The model needs {show_size(count)} for its {use}, and {self.shortage()}."
            )


class DeviceAccount(Account):
    """For the memory of a GPU, which the ledger knows nothing of."""

    def __init__(self, free_bytes: int) -> None:
        super().__init__()
        self._free_bytes = free_bytes

    def available(self) -> int:
        return self._free_bytes - self.charges.total()

    def shortage(self) -> str:
        return f"the device has {show_size(self._free_bytes)} free"


_loading = ContextVar[Account | None]("loading", default=None)


@contextmanager
def charging(account: Account | None = None) -> Iterator[Account]:
    """Makes it the account of the model that is being loaded. By default that stays as it is."""
    token = _loading.set(account := account or _loading.get() or Account())
    try:
        yield account
    finally:
        _loading.reset(token)


def current_account() -> Account:
    return _loading.get() or Account()


class Ledger:
    """Only the server's event loop changes it."""

    def __init__(self) -> None:
        self.budget = memory_budget()
        self.own_bytes = resident_bytes()  # of Python and the server
        self.accounts: set[Account] = set()
        self.model_bytes = 0
        self.request_bytes = 0  # of those that are arriving, waiting, running or unread

    @property
    def model_budget(self) -> int:
        return int(self.budget * (1 - _LEAST_FOR_REQUESTS)) - self.own_bytes

    @property
    def is_full_of_requests(self) -> bool:
        budget, held = self.budget, self.request_bytes
        if held <= budget * _LEAST_FOR_REQUESTS:
            return False
        return held > min(budget * _MOST_FOR_REQUESTS, budget - self.own_bytes - self.model_bytes)

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Counts so many bytes of a request during the block, or refuses it."""
        if count > _SMALL_BYTES and self.is_full_of_requests:
            raise QueueFullError(
                "Waiting requests fill the memory that they may use. Try again shortly."
            )
        self.request_bytes += count
        try:
            yield
        finally:
            self.request_bytes -= count

    def open(self, account: Account) -> None:
        self.accounts.add(account)

    def enter(self, account: Account, use: str, count: int) -> None:
        account.charges[use] += count
        self.model_bytes += count

    def close(self, account: Account) -> None:
        self.accounts.discard(account)
        self.model_bytes -= account.charges.total()
        account.charges.clear()


@cache
def ledger() -> Ledger:
    return Ledger()
