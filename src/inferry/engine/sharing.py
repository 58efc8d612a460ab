"""Dividing a step between the requests that have places in the batch."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from inferry.engine.plan import Plan
from inferry.engine.sequence import S, SequenceGroup

# Of the steps that large requests compete for, one in this many goes to the one that has waited
# longest. The others go to the smallest, which keeps the mean wait low.
_STEPS_PER_LONGEST_WAIT = 4


def share_step(plan: Plan[S], requests: Iterable[SequenceGroup[S]], number: int) -> None:
    """`number` counts the steps before it."""
    priority = attrgetter("priority")
    for rank, (_, equals) in enumerate(groupby(sorted(requests, key=priority), priority)):
        due = {each: [x for x in each.running if x.num_pending] for each in equals}
        if rank == 0:
            _add_streams(plan, due.values())
        else:
            plan.limit_to_double()
        if not any(due.values()):
            continue
        large = _add_small(plan, due)
        if number % _STEPS_PER_LONGEST_WAIT == 0:
            large.sort(key=attrgetter("last_step", "arrival"))
        for turn, sequence in enumerate(x for request in large for x in due[request]):
            if not plan.add_what_fits(sequence, must_advance=rank == turn == 0):
                break


def _add_streams(plan: Plan[S], requests: Iterable[list[S]]) -> None:
    """A token for each request that is generating, whatever that takes, out of its list."""
    for sequences in requests:
        if sequences and sequences[0].is_decoding:
            plan.add(sequences.pop(0), 1)
    plan.allow_double()  # or very many streams would keep all prompts out


def _add_small(plan: Plan[S], due: dict[SequenceGroup[S], list[S]]) -> list[SequenceGroup[S]]:
    """The requests that fit whole, in half of the step. Returns the others, smallest first."""
    sizes = {each: plan.seconds(plan.load_with(own)) for each, own in due.items() if own}
    large, has_newcomer = [], False
    for request in sorted(sizes, key=sizes.__getitem__):
        if plan.fits(plan.load_with(due[request]), share=0.5):
            has_newcomer |= not request.has_run
            for sequence in due[request]:
                plan.add(sequence, sequence.num_pending)
        else:
            large.append(request)
    if has_newcomer:  # it has already waited for the step before
        plan.limit_to_double()
    return large
