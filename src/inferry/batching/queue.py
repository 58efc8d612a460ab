"""The batching policy: when a batch leaves, what it holds, and what follows when it fails.

It does no I/O, has no lock, and is told the time. `dispatcher.py` drives it from threads, and
`repository/scheduling/batcher.py` from an event loop.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate
from typing import Generic, TypeVar


class Ticket:
    """An item's place in the queue. The defaults live in the class, and cost a call nothing."""

    key: Hashable = None
    cost = 0.0
    priority = 0
    deadline = math.inf
    # Set by the queue.
    arrived = 0.0
    turn = 0
    has_crashed = False  # it was in a batch whose worker was lost


T = TypeVar("T", bound=Ticket)


class _Lane(Generic[T]):
    """The waiting tickets of one key."""

    def __init__(self) -> None:
        self.levels: dict[int, OrderedDict[T, None]] = {}  # by priority
        self.size = 0
        self.cost = 0.0

    def __iter__(self) -> Iterator[T]:
        for priority in sorted(self.levels, reverse=True):
            yield from self.levels[priority]

    def rank(self) -> tuple[int, int]:
        priority = max(self.levels)
        return -priority, next(iter(self.levels[priority])).turn

    def oldest_arrival(self) -> float:
        return min(next(iter(level)).arrived for level in self.levels.values())


class BatchQueue(Generic[T]):
    """Higher priorities leave first, and equal ones in order of arrival.

    The first in line takes along the next tickets of its key, as far as the limits allow. One that
    is over the cost limit by itself leaves alone. A batch that can be cut to one of the `preferred`
    costs is cut to the highest, and needn't wait. A ticket is held from `put` until `remove`.
    """

    def __init__(
        self,
        max_size: int,
        max_cost: float = math.inf,
        max_delay: float = 0.0,
        preferred: Iterable[float] = (),
        *,
        retries: bool = True,
    ) -> None:
        self._max_size, self._max_cost, self._max_delay = max_size, max_cost, max_delay
        self._preferred = frozenset(preferred) - {max_cost}
        self._may_retry = retries
        self._lanes: dict[Hashable, _Lane[T]] = {}
        self._retries: deque[list[T]] = deque()
        self._timed: dict[int, T] = {}  # the tickets that have deadlines, by turn
        self._deadlines: list[tuple[float, int]] = []  # a heap of them, cleaned lazily
        self._turn = 0
        self.num_waiting = 0
        self.taken: set[T] = set()  # running, or about to be tried again

    def __iter__(self) -> Iterator[T]:
        """Every ticket held."""
        yield from self.taken
        for lane in self._lanes.values():
            yield from lane

    def put(self, ticket: T, now: float) -> None:
        ticket.arrived = now
        ticket.turn = self._turn = self._turn + 1
        if (lane := self._lanes.get(ticket.key)) is None:
            lane = self._lanes[ticket.key] = _Lane()
        if (level := lane.levels.get(ticket.priority)) is None:
            level = lane.levels[ticket.priority] = OrderedDict()
        level[ticket] = None
        lane.size += 1
        lane.cost += ticket.cost
        self.num_waiting += 1
        if ticket.deadline < math.inf:
            if len(self._deadlines) > 2 * len(self._timed) + 256:
                self._deadlines = sorted(each for each in self._deadlines if each[1] in self._timed)
            self._timed[ticket.turn] = ticket
            heapq.heappush(self._deadlines, (ticket.deadline, ticket.turn))

    def remove(self, tickets: Iterable[T]) -> list[T]:
        """Returns those that were still held: the one caller that gets a ticket must answer it."""
        held = [ticket for ticket in tickets if ticket in self.taken or self._leave_lane(ticket)]
        self.taken.difference_update(held)
        if self._timed:
            for ticket in held:
                self._timed.pop(ticket.turn, None)
        return held

    def take(self, now: float) -> list[T]:
        """The next batch, which is empty if none is due. Remove what is `overdue` first."""
        while self._retries:
            if batch := [ticket for ticket in self._retries.popleft() if ticket in self.taken]:
                return batch
        due = list(self._lanes.values())
        if self._max_delay:
            due = [lane for lane in due if self._departure(lane) <= now]
        if not due:
            return []
        lane = due[0] if len(due) == 1 else min(due, key=_Lane.rank)
        fits = lane.size <= self._max_size and lane.cost <= self._max_cost
        if fits and len(lane.levels) == 1 and not self._preferred:
            batch = list(lane.levels.popitem()[1])  # the usual case: all of it
            del self._lanes[batch[0].key]
            self.num_waiting -= len(batch)
        else:
            batch = self._front_of(lane)
            if not self._max_delay or lane.oldest_arrival() + self._max_delay > now:
                batch = self._preferred_part(batch) or batch
            for ticket in batch:
                self._leave_lane(ticket)
        self.taken.update(batch)
        return batch

    def put_back(self, batch: list[T]) -> None:
        """Makes a batch that was taken the next to leave."""
        self._retries.appendleft(batch)

    def recover(self, batch: list[T], *, crashed: bool) -> list[T]:
        """Retries a failed batch so that only the guilty fail. Returns the tickets to fail now.

        A batch that raised is halved, until a ticket raises alone. A crash costs a new worker, so
        after one each ticket gets a single further try, alone. Those removed are left out.
        """
        held = [ticket for ticket in batch if ticket in self.taken]
        if not self._may_retry or (batch[0].has_crashed if crashed else len(batch) == 1):
            return held
        if crashed:
            for ticket in held:
                ticket.has_crashed = True
            parts = [[ticket] for ticket in held]
        else:
            parts = [held[: len(held) // 2], held[len(held) // 2 :]]
        self._retries.extendleft(filter(None, reversed(parts)))
        return []

    def next_departure(self) -> float:
        if self._retries:
            return -math.inf
        return min(map(self._departure, self._lanes.values())) if self._lanes else math.inf

    def overdue(self, now: float) -> list[T]:
        """The tickets, waiting or taken, whose deadlines have come since the last call."""
        tickets = []
        while self._deadlines and self._deadlines[0][0] <= now:
            if ticket := self._timed.get(heapq.heappop(self._deadlines)[1]):
                tickets.append(ticket)
        return tickets

    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else math.inf

    def _departure(self, lane: _Lane[T]) -> float:
        if not self._max_delay or lane.size >= self._max_size or lane.cost >= self._max_cost:
            return -math.inf
        if self._preferred and self._preferred_part(self._front_of(lane)):
            return -math.inf
        return lane.oldest_arrival() + self._max_delay

    def _preferred_part(self, batch: list[T]) -> list[T]:
        costs = enumerate(accumulate(ticket.cost for ticket in batch), 1)
        sizes = (size for size, cost in costs if cost in self._preferred or cost == self._max_cost)
        return batch[: max(sizes, default=0)] if self._preferred else []

    def _front_of(self, lane: _Lane[T]) -> list[T]:
        batch: list[T] = []
        cost = 0.0
        for ticket in lane:
            cost += ticket.cost
            if batch and (len(batch) == self._max_size or cost > self._max_cost):
                break
            batch.append(ticket)
        return batch

    def _leave_lane(self, ticket: T) -> bool:
        """Returns whether it was waiting."""
        lane = self._lanes.get(ticket.key)
        level = lane.levels.get(ticket.priority) if lane else None
        if not lane or not level or ticket not in level:
            return False
        del level[ticket]
        self.num_waiting -= 1
        lane.size -= 1
        lane.cost -= ticket.cost
        if not lane.size:
            del self._lanes[ticket.key]
        elif not level:
            del lane.levels[ticket.priority]
        return True
