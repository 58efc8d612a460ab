"""Which items leave together, and when. Plain policy: the caller brings the time and the lock."""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Any, Generic, TypeVar

R = TypeVar("R")


class Ticket(Generic[R]):
    """An item, from its arrival until its one answer."""

    __slots__ = ("arrived", "cost", "deadline", "is_last_try", "item", "key", "priority", "reply")

    def __init__(
        self,
        item: Any,
        reply: R,
        key: Hashable = None,
        cost: float = 0.0,
        priority: int = 0,
        deadline: float = math.inf,
    ) -> None:
        self.item = item
        self.reply = reply  # where the answer goes
        self.key = key
        self.cost = cost
        self.priority = priority
        self.deadline = deadline
        self.arrived = 0.0
        self.is_last_try = False


class _Lane(Generic[R]):
    """The waiting tickets of one key."""

    def __init__(self) -> None:
        self.levels: dict[int, OrderedDict[Ticket[R], int]] = {}  # by priority, with their turns
        self.size = 0
        self.cost = 0.0

    def __iter__(self) -> Iterator[Ticket[R]]:
        for priority in sorted(self.levels, reverse=True):
            yield from self.levels[priority]

    def rank(self) -> tuple[int, int]:
        priority = max(self.levels)
        return -priority, next(iter(self.levels[priority].values()))

    def oldest_arrival(self) -> float:
        return min(next(iter(level)).arrived for level in self.levels.values())


class BatchQueue(Generic[R]):
    """Higher priorities leave first, and equal ones in order of arrival.

    The first in line takes along the next tickets of its key, as far as the limits allow. One that
    is over the cost limit by itself leaves alone. A ticket is held from `put` until `remove`.
    """

    def __init__(self, max_size: int, max_cost: float = math.inf, max_delay: float = 0.0) -> None:
        self._max_size, self._max_cost, self._max_delay = max_size, max_cost, max_delay
        self._lanes: dict[Hashable, _Lane[R]] = {}
        self._retries: deque[list[Ticket[R]]] = deque()
        self._deadlines: list[tuple[float, int, Ticket[R]]] = []  # a heap, cleaned lazily
        self._turns = count()
        self.waiting: set[Ticket[R]] = set()
        self.taken: set[Ticket[R]] = set()  # running, or about to be tried again

    def put(self, ticket: Ticket[R], now: float) -> None:
        ticket.arrived, turn = now, next(self._turns)
        if (lane := self._lanes.get(ticket.key)) is None:
            lane = self._lanes[ticket.key] = _Lane()
        if (level := lane.levels.get(ticket.priority)) is None:
            level = lane.levels[ticket.priority] = OrderedDict()
        level[ticket] = turn
        lane.size += 1
        lane.cost += ticket.cost
        self.waiting.add(ticket)
        if ticket.deadline < math.inf:
            if len(self._deadlines) > 2 * (len(self.waiting) + len(self.taken)) + 256:
                self._deadlines = sorted(each for each in self._deadlines if self.holds(each[2]))
            heapq.heappush(self._deadlines, (ticket.deadline, turn, ticket))

    def holds(self, ticket: Ticket[R]) -> bool:
        return ticket in self.taken or ticket in self.waiting

    def remove(self, ticket: Ticket[R]) -> bool:
        """Returns whether it was still held: the one caller that is told so must answer it."""
        if ticket in self.taken:
            self.taken.remove(ticket)
        elif ticket in self.waiting:
            self._leave_lane(ticket)
        else:
            return False
        return True

    def take(self, now: float) -> list[Ticket[R]]:
        """The next batch, which is empty if none is due. Remove what is `overdue` first."""
        while self._retries:
            if batch := [ticket for ticket in self._retries.popleft() if ticket in self.taken]:
                return batch
        due = [lane for lane in self._lanes.values() if self._departure(lane) <= now]
        if not due:
            return []
        batch, cost = [], 0.0
        for ticket in due[0] if len(due) == 1 else min(due, key=_Lane.rank):
            cost += ticket.cost
            if batch and (len(batch) == self._max_size or cost > self._max_cost):
                break
            batch.append(ticket)
        for ticket in batch:
            self._leave_lane(ticket)
        self.taken.update(batch)
        return batch

    def retry(self, batches: list[list[Ticket[R]]]) -> None:
        """Makes these batches of taken tickets the next to leave."""
        self._retries.extendleft(reversed(batches))

    def next_departure(self) -> float:
        if self._retries:
            return -math.inf
        return min(map(self._departure, self._lanes.values()), default=math.inf)

    def overdue(self, now: float) -> list[Ticket[R]]:
        """The tickets, waiting or taken, whose deadlines have come since the last call."""
        tickets = []
        while self._deadlines and self._deadlines[0][0] <= now:
            if self.holds(ticket := heapq.heappop(self._deadlines)[2]):
                tickets.append(ticket)
        return tickets

    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def _departure(self, lane: _Lane[R]) -> float:
        if not self._max_delay or lane.size >= self._max_size or lane.cost >= self._max_cost:
            return -math.inf
        return lane.oldest_arrival() + self._max_delay

    def _leave_lane(self, ticket: Ticket[R]) -> None:
        self.waiting.remove(ticket)
        lane = self._lanes[ticket.key]
        level = lane.levels[ticket.priority]
        del level[ticket]
        lane.size -= 1
        lane.cost -= ticket.cost
        if not lane.size:
            del self._lanes[ticket.key]
        elif not level:
            del lane.levels[ticket.priority]
