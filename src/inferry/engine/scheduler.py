"""Which sequences have places in the batch. Plain policy: no threads, tensors or clock."""

import math
from collections import Counter, abc
from heapq import nsmallest
from itertools import count
from typing import Generic

from inferry.engine.cache import PagePool
from inferry.engine.paging import CacheLayout, Pager
from inferry.engine.plan import Plan
from inferry.engine.sequence import S, SequenceGroup
from inferry.engine.sharing import share_step
from inferry.engine.states import PAGES_PER_SEQUENCE
from inferry.engine.timing import StepTimer

# A request's priority, and how many places it would have. The lower claim is the better.
_Claim = tuple[float, int]


class Scheduler(Generic[S]):
    """Shares the places in the batch, and the pages of the cache, between requests.

    A sequence gets a place, and pages for all of its tokens so far, before it runs. One that loses
    them waits to be resumed. The first sequence of the oldest request of the best priority never
    does, so it always advances, provided that it fits the cache alone.

    Beams come and go together. One with no token pending keeps its place, and waits for the others.
    """

    def __init__(
        self,
        layout: CacheLayout,
        max_running: int,
        step_tokens: int,
        timer: StepTimer | None = None,
        overrun: int = 0,
    ) -> None:
        """A step may have `overrun` tokens more, if those can't be cut."""
        self.pager = Pager[S](layout, step_tokens + overrun)
        with_states = layout.pages.state // PAGES_PER_SEQUENCE or max_running
        self.max_running = min(max_running, step_tokens, with_states)
        self.step_tokens = step_tokens
        self.timer = timer
        self.requests: dict[SequenceGroup[S], None] = {}  # oldest first
        self.running: dict[S, SequenceGroup[S]] = {}
        self.num_steps = self.num_preemptions = 0
        self._waiting: dict[S, SequenceGroup[S]] = {}
        self._beams: dict[S, abc.Sequence[S]] = {}
        self._arrivals = count()
        # The best claim that found too few pages, and the sequences that were running then.
        self._blocked: S | None = None
        self._blocked_claim: _Claim = 0, 0
        self._before_blocked: set[S] = set()

    def __contains__(self, sequence: S) -> bool:
        return sequence in self.running or sequence in self._waiting

    @property
    def sequences(self) -> list[S]:
        return [*self.running, *self._waiting]

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: SequenceGroup[S], beams: abc.Sequence[S]) -> None:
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
        self._before_blocked.discard(sequence)
        if sequence is self._blocked:
            self._blocked = None
        self.pager.release(sequence)
        if not (request.running or request.waiting):
            del self.requests[request]

    def reset(self) -> None:
        """Drops every sequence and empties the cache."""
        for held in (self.requests, self.running, self._waiting, self._beams):
            held.clear()
        self._blocked = None
        self.pager.reset()

    def beams_of(self, sequence: S) -> abc.Sequence[S]:
        """With itself."""
        return self._beams[sequence]

    def schedule(self) -> Plan[S]:
        plan: Plan[S] = Plan(self.timer, self.step_tokens)
        self._grow(plan)
        if self._waiting:
            self._admit()
        share_step(plan, dict.fromkeys(self.running.values()), self.num_steps)
        plan.group_by_adapter()
        self.pager.add_saves(plan.feeds)
        return plan

    def commit(self, plan: Plan[S]) -> None:
        """Counts the plan as done, apart from its drafts: see `Pager.accept_draft`."""
        self.num_steps += 1
        for sequence in plan.sources.values():
            self.pager.publish_source(self._beams[sequence])
        for sequence, feed in plan.feeds.items():
            self.pager.advance(sequence, len(feed.tokens) - len(plan.drafts.get(sequence, ())))
            request = self.running[sequence]
            request.last_step, request.has_run = self.num_steps, True

    def _grow(self, plan: Plan[S]) -> None:
        """Gives each running sequence pages to write to, if need be at another's cost."""
        for sequence in list(self.running):
            while sequence in self.running and not self.pager.grow(sequence, plan.copies):
                self._preempt(next(self._victims((-math.inf, 0))))

    def _admit(self) -> None:
        """Gives each free place to the request that has the fewest.

        A sequence whose prefix another is computing waits to share it, and its place is kept.
        """
        kept = Counter[SequenceGroup[S]]()

        def rank(request: SequenceGroup[S]) -> tuple[int, int, int]:
            return request.priority, len(request.running) + kept[request], request.arrival

        line = nsmallest(self.max_running, (x for x in self.requests if x.waiting), key=rank)
        if self._blocked:  # which those before it in line may be waiting for
            line = list({*line, self._waiting[self._blocked]})
        while line := [each for each in line if kept[each] < len(each.waiting)]:
            request = min(line, key=rank)
            beams = self._beams[request.waiting[kept[request]]]
            claim = request.priority, len(request.running) + kept[request] + len(beams)
            lacking = len(self.running) + kept.total() + len(beams) - self.max_running
            if lacking > 0 and not self._choose_victims(claim, lacking, Counter()):
                return
            if self._awaits_prefix(request, kept[request]):
                kept[request] += len(beams)
            elif not self._start(request, beams, claim, lacking):
                line.remove(request)

    def _awaits_prefix(self, request: SequenceGroup[S], index: int) -> bool:
        """Of a waiting sequence. Those before it in its request do."""
        sequence, before = request.waiting[index], request.waiting[index - 1]
        if index and (before.source_key, before.tokens) == (sequence.source_key, sequence.tokens):
            return True
        is_long = sequence.num_input_tokens > self.step_tokens

        def is_worth_waiting_for(other: SequenceGroup[S]) -> bool:
            is_advancing = other.last_step == self.num_steps
            return other is request or (
                other.priority <= request.priority and (is_long or is_advancing)
            )

        others = (each for each, own in self.running.items() if is_worth_waiting_for(own))
        return self.pager.is_being_computed(sequence, by=others)

    def _start(
        self, request: SequenceGroup[S], beams: abc.Sequence[S], claim: _Claim, lacking_places: int
    ) -> bool:
        """Returns whether they got the places and pages. No one gives way unless that is enough."""
        if not self._may_overtake(request, beams):
            return False
        while (lacking_pages := self.pager.count_lacking(beams)) or lacking_places > 0:
            if not (victims := self._choose_victims(claim, lacking_places, lacking_pages)):
                if not self._blocked or claim < self._blocked_claim:
                    self._blocked, self._blocked_claim = beams[0], claim
                    self._before_blocked = set(self.running)
                return False
            for victim in victims:
                self._preempt(victim)
                lacking_places -= len(victim)
        self.pager.start(beams)
        for beam in beams:
            request.waiting.remove(beam)
            request.running.append(beam)
            self.running[beam] = self._waiting.pop(beam)
        if beams[0] is self._blocked:
            self._blocked, self._before_blocked = None, set()
        return True

    def _may_overtake(self, request: SequenceGroup[S], beams: abc.Sequence[S]) -> bool:
        """Those that go ahead of the blocked sequence may use only the pages that it won't need.

        So it fits once the sequences from before it have ended.
        """
        blocked = self._blocked
        if (
            not blocked
            or (own := self._waiting[blocked]) is request
            or request.priority < own.priority
        ):
            return True
        ahead = [each for each in self.running if each not in self._before_blocked]
        return self.pager.could_hold([*self._beams[blocked], *ahead, *beams])

    def _choose_victims(
        self, claim: _Claim, places: int, pages: Counter[PagePool]
    ) -> list[abc.Sequence[S]]:
        """Those that would give way to the claim and free that much, or else none."""
        chosen, released = [], Counter[tuple[PagePool, int]]()
        for beams in self._victims(claim):
            chosen.append(beams)
            places -= len(beams)
            for pool, page in (each for beam in beams for each in self.pager.held(beam)):
                released[pool, page] += 1
                pages[pool] -= released[pool, page] == pool.count_holders(page)
            if places <= 0 and not +pages:
                return chosen
        return []

    def _victims(self, claim: _Claim) -> abc.Iterator[abc.Sequence[S]]:
        """The running sequences that would give way to the claim, in order."""
        places = Counter(self.running.values())

        def rank(request: SequenceGroup[S]) -> tuple[int, int, int]:
            extra_places = places[request] - len(self._beams[request.running[0]])
            return request.priority, extra_places, request.arrival

        while places := +places:
            request = max(places, key=rank)
            beams = self._beams[request.running[places[request] - 1]]
            places[request] -= len(beams)
            if (request.priority, places[request]) < claim:
                return
            yield beams

    def _preempt(self, beams: abc.Sequence[S]) -> None:
        for beam in reversed(beams):
            request = self._waiting[beam] = self.running.pop(beam)
            request.running.remove(beam)
            request.waiting.appendleft(beam)
            self._before_blocked.discard(beam)
            self.pager.release(beam)
            self.num_preemptions += 1
