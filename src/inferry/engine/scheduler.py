"""Which sequences run, and which of their tokens. Plain policy: no threads, tensors or clock."""

from collections import Counter, abc
from heapq import nsmallest
from itertools import count, groupby
from operator import attrgetter
from typing import Generic

from inferry.engine.cache import PagePool
from inferry.engine.paging import Pager
from inferry.engine.plan import Plan
from inferry.engine.sequence import Request, S
from inferry.engine.timing import StepTimer

# Of the steps that large requests compete for, one in this many goes to the one that has waited
# longest. The others go to the smallest, which keeps the mean wait low.
_STEPS_PER_LONGEST_WAIT = 4


class Scheduler(Generic[S]):
    """Shares the places in the batch, and the time of each step, between requests.

    A sequence gets a place, and pages for all of its tokens so far, before it runs. One that loses
    them waits to be resumed. The first sequence of the oldest request of the best priority never
    does, so it always advances, provided that it fits the cache alone.

    Beams come and go together. One with no token pending keeps its place, and waits for the others.
    """

    def __init__(
        self, pool: PagePool, max_running: int, step_tokens: int, timer: StepTimer | None = None
    ) -> None:
        self.pager = Pager[S](pool)
        self.max_running = min(max_running, step_tokens)
        self.step_tokens = step_tokens
        self.timer = timer
        self.requests: dict[Request[S], None] = {}  # oldest first
        self.running: dict[S, Request[S]] = {}
        self.num_steps = self.num_preemptions = 0
        self._waiting: dict[S, Request[S]] = {}
        self._beams: dict[S, abc.Sequence[S]] = {}
        self._arrivals = count()

    def __contains__(self, sequence: S) -> bool:
        return sequence in self.running or sequence in self._waiting

    @property
    def sequences(self) -> list[S]:
        return [*self.running, *self._waiting]

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request[S], beams: abc.Sequence[S]) -> None:
        """One sequence, or the beams of a search. All but the first of those start empty."""
        if request not in self.requests:
            self.requests[request] = None
            request.arrival, request.last_step = next(self._arrivals), self.num_steps
        request.waiting += beams
        self._waiting |= dict.fromkeys(beams, request)
        self._beams |= dict.fromkeys(beams, beams)

    def remove(self, sequence: S) -> None:
        if request := self.running.pop(sequence, None):
            request.running.remove(sequence)
        else:
            request = self._waiting.pop(sequence)
            request.waiting.remove(sequence)
        del self._beams[sequence]
        self.pager.release(sequence)
        if not (request.running or request.waiting):
            del self.requests[request]

    def reset(self) -> None:
        """Drops every sequence and empties the cache."""
        for held in (self.requests, self.running, self._waiting, self._beams):
            held.clear()
        self.pager.reset()

    def schedule(self) -> Plan[S]:
        plan = Plan[S](self.timer, self.step_tokens)
        self._grow(plan)
        self._admit()
        priority = attrgetter("priority")
        active = sorted(dict.fromkeys(self.running.values()), key=priority)
        for _, equals in groupby(active, priority):
            self._share(plan, list(equals))
            plan.limit_to_double()
        return plan

    def commit(self, plan: Plan[S]) -> None:
        """Counts the plan as done, apart from its drafts: see `Pager.advance`."""
        self.num_steps += 1
        for sequence in plan.sources.values():
            self.pager.publish_source(self._beams[sequence])
        for sequence, feed in plan.feeds.items():
            self.pager.advance(sequence, len(feed.tokens) - len(plan.drafts.get(sequence, ())))
            self.running[sequence].last_step = self.num_steps

    def _grow(self, plan: Plan[S]) -> None:
        """Gives each running sequence pages to write to, if need be at another's cost."""
        for sequence in list(self.running):
            while sequence in self.running and not self.pager.grow(sequence, plan.copies):
                self._preempt(self._most_favoured())

    def _admit(self) -> None:
        """Gives each place to the request with the fewest. It stops at the first that has no room.

        A sequence whose prefix another is computing waits to share it, and its place is kept.
        """
        kept = Counter[Request[S]]()

        def places(request: Request[S]) -> int:
            return len(request.running) + kept[request]

        def rank(request: Request[S]) -> tuple[int, int, int]:
            return request.priority, places(request), request.arrival

        waiting = (each for each in self.requests if each.waiting)
        line = nsmallest(self.max_running, waiting, key=rank)
        while line := [each for each in line if kept[each] < len(each.waiting)]:
            request = min(line, key=rank)
            beams = self._beams[request.waiting[kept[request]]]
            if len(self.running) + kept.total() + len(beams) <= self.max_running:
                peers = (x for x, own in self.running.items() if own.priority <= request.priority)
                if self.pager.is_being_computed(beams[0], by=peers):
                    kept[request] += len(beams)
                    continue
                if self.pager.start(beams):
                    self._start(request, beams)
                    continue
            if not self._make_room(request.priority, places(request) + len(beams)):
                return

    def _start(self, request: Request[S], beams: abc.Sequence[S]) -> None:
        for beam in beams:
            request.waiting.remove(beam)
            request.running.append(beam)
            self.running[beam] = self._waiting.pop(beam)

    def _make_room(self, priority: int, places: int) -> bool:
        """For a request that would then have so many places. Returns whether anyone gave way."""
        if not self.running:
            return False
        other = self._most_favoured()
        left = len(other.running) - len(self._beams[other.running[-1]])
        if gives_way := (other.priority, left) >= (priority, places):
            self._preempt(other)
        return gives_way

    def _most_favoured(self) -> Request[S]:
        """The request with the least claim to its last place."""

        def rank(request: Request[S]) -> tuple[int, int, int]:
            extra_places = len(request.running) - len(self._beams[request.running[0]])
            return request.priority, extra_places, request.arrival

        return max(set(self.running.values()), key=rank)

    def _preempt(self, request: Request[S]) -> None:
        for beam in reversed(self._beams[request.running[-1]]):
            request.waiting.appendleft(request.running.pop())
            self._waiting[beam] = self.running.pop(beam)
            self.pager.release(beam)
            self.num_preemptions += 1

    def _share(self, plan: Plan[S], requests: list[Request[S]]) -> None:
        """Fills the step from requests of one priority: streams, then small ones, then large."""
        is_best = not plan.feeds
        due = {each: [x for x in each.running if x.num_pending] for each in requests}
        if is_best:
            for sequences in due.values():
                if sequences and sequences[0].is_decoding:
                    plan.add(sequences.pop(0), 1)
            plan.budget = max(plan.budget, 2 * plan.seconds(plan.load))  # they mustn't take it all

        sizes = {each: plan.seconds(plan.load_with(own)) for each, own in due.items() if own}
        large, has_newcomer = [], False
        for request in sorted(sizes, key=sizes.__getitem__):
            if plan.fits(plan.load_with(due[request]), share=0.5):
                has_newcomer |= request.running[0].num_cached_tokens == due[request][0].num_computed
                for sequence in due[request]:
                    plan.add(sequence, sequence.num_pending)
            else:
                large.append(request)
        if has_newcomer:
            plan.limit_to_double()

        if self.num_steps % _STEPS_PER_LONGEST_WAIT == 0:
            large.sort(key=attrgetter("last_step", "arrival"))
        for turn, sequence in enumerate(x for request in large for x in due[request]):
            if not plan.add_what_fits(sequence, must_advance=is_best and turn == 0):
                break
