import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferry.batching.queue import BatchQueue, Ticket

SMALL = st.integers(0, 2)
EVENTS = st.one_of(
    st.tuples(st.just("put"), SMALL, st.integers(0, 7), SMALL, st.sampled_from([1, 4, math.inf])),
    st.tuples(st.just("remove"), st.integers(0, 99)),
    st.tuples(st.sampled_from(["take", "tick"])),
)


def ticket_with(**terms):
    ticket = Ticket()
    vars(ticket).update(terms)
    return ticket


def expected_batch(line, now, size, cost, delay):
    """The policy, stated the slow way. `line` is in order of arrival."""
    ranked = sorted(line, key=lambda ticket: -ticket.priority)
    for first in ranked:
        alike = [ticket for ticket in ranked if ticket.key == first.key]
        full = len(alike) >= size or sum(ticket.cost for ticket in alike) >= cost
        if full or min(ticket.arrived for ticket in alike) + delay <= now:
            fits = [n for n in range(size + 1) if sum(t.cost for t in alike[:n]) <= cost]
            return alike[: max(1, *fits)]
    return []


@settings(max_examples=400)
@given(st.lists(EVENTS, max_size=60), st.integers(1, 4), st.sampled_from([6, math.inf]), SMALL)
def test_the_queue_follows_its_policy(events, size, cost, delay):
    queue, now, line, taken = BatchQueue(size, cost, delay), 0, [], []
    for kind, *details in events:
        if kind == "put":
            terms = dict(zip(("key", "cost", "priority"), details, strict=False))
            line.append(ticket_with(**terms, deadline=now + details[3]))
            queue.put(line[-1], now)
        elif kind == "take":
            expected = expected_batch(line, now, size, cost, delay)
            assert (queue.next_departure() <= now) == bool(expected)
            assert queue.take(now) == expected
            line, taken = [each for each in line if each not in expected], taken + expected
        else:
            held = line + taken
            if kind == "tick":
                now += 1
                gone = queue.overdue(now)
                assert set(gone) == {ticket for ticket in held if ticket.deadline <= now}
            else:
                gone = held[details[0] % (len(held) or 1) :][:1]
            assert (queue.remove(gone), queue.remove(gone)) == (gone, [])
            line, taken = ([each for each in part if each not in gone] for part in (line, taken))
        assert (queue.num_waiting, queue.taken, set(queue)) == (
            len(line),
            {*taken},
            {*line, *taken},
        )


def test_retries_go_first_without_those_who_have_left():
    queue, tickets = BatchQueue(3), [Ticket() for _ in range(4)]
    for ticket in tickets:
        queue.put(ticket, 0)
    a, b, c = queue.take(0)
    assert queue.recover([a, b, c], crashed=False) == []
    queue.remove([a])
    assert [queue.take(0), queue.take(0)] == [[b, c], tickets[3:]]


@pytest.mark.parametrize("retries", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_a_failure_stays_with_the_ticket_that_caused_it(seed, retries):
    """Three workers finish in any order, while tickets arrive and some of their callers leave."""
    rng = random.Random(seed)
    size = rng.choice([1, 2, 5, 16])
    queue = BatchQueue(size, retries=retries)
    faults = rng.choices([None, "raises", "crashes"], [12, 1, 1], k=80)
    tickets = [ticket_with(fault=fault, key=rng.randrange(2)) for fault in faults]
    coming, running, outcomes, runs, crashes = list(tickets), [], {}, Counter(), Counter()

    def settle(batch, outcome):
        for ticket in queue.remove(batch):
            assert ticket not in outcomes
            outcomes[ticket] = outcome

    def finish(batch):
        found = {ticket.fault for ticket in batch}
        if found == {None}:
            return settle(batch, "answered")
        crashed = "crashes" in found
        crashes.update(batch if crashed else [])
        failed = queue.recover(batch, crashed=crashed)
        assert outcomes.keys().isdisjoint(failed)
        return settle(failed, "failed")

    for _ in range(5000):
        event = rng.choices(["put", "take", "finish", "leave"], [20, 5, 5, 1])[0]
        if event == "put" and coming:
            queue.put(coming.pop(), 0)
        elif event == "take" and len(running) < 3 and (batch := queue.take(0)):
            assert len(batch) <= size
            assert len({ticket.key for ticket in batch}) == 1
            assert outcomes.keys().isdisjoint(batch)
            assert len(batch) == 1 or not any(crashes[ticket] for ticket in batch)
            runs.update(batch)
            running.append(batch)
        elif event == "finish" and running:
            finish(running.pop(rng.randrange(len(running))))
        elif event == "leave":
            settle([rng.choice(tickets)], "left")

    assert (len(outcomes), list(queue), queue.num_waiting) == (len(tickets), [], 0)
    for ticket, outcome in outcomes.items():
        if ticket.fault:
            assert outcome != "answered"
        elif retries:
            assert outcome != "failed"
    assert max(crashes.values(), default=0) <= 1 + retries
    assert max(runs.values()) <= (math.ceil(math.log2(size)) + 2 if retries else 1)


def test_answered_tickets_do_not_pile_up_until_their_deadlines():
    queue = BatchQueue(1)
    queue.put(stays := ticket_with(deadline=5), 0)
    for _ in range(10_000):
        queue.put(ticket := ticket_with(deadline=9), 0)
        queue.remove([ticket])
    assert len(queue._deadlines) < 300
    assert queue.overdue(9) == [stays]
