"""Which guesses a step checks: those that make for the most tokens a second."""

from collections import Counter
from weakref import WeakKeyDictionary

from inferry.engine.decoding import EngineSequence, SampledSequence
from inferry.engine.plan import Plan
from inferry.engine.scheduler import Scheduler
from inferry.engine.speculation.draft_model import ANY_GUESS, DraftModel
from inferry.engine.speculation.drafter import Drafter
from inferry.engine.timing import Load

MOST_DRAFTS = 31  # of one sequence in a step
_LEAST_GAIN = 1.03  # the estimates are no finer than this

_Drafters = dict[SampledSequence, Drafter]


class Speculator:
    def __init__(self, scheduler: Scheduler[EngineSequence], model: DraftModel | None) -> None:
        self._scheduler, self._model = scheduler, model
        self._drafters = WeakKeyDictionary[SampledSequence, Drafter]()

    def add_drafts(self, plan: Plan[EngineSequence]) -> None:
        """Drafts use only what the step has to spare."""
        scheduler = self._scheduler
        if plan.is_full or scheduler.num_waiting or len(plan.feeds) == scheduler.max_running > 1:
            return
        drafters = {
            sequence: self._begin(sequence)
            for sequence, feed in plan.feeds.items()
            if isinstance(sequence, SampledSequence)
            and sequence.num_prompt_tokens < len(sequence.tokens)
            and len(feed.tokens) == sequence.num_pending
        }
        if self._model:
            self._ask(self._model, plan, drafters)
        for drafter in drafters.values():
            drafter.extend()
        counts = _best_counts(plan, drafters, feeds_again=scheduler.pager.states is not None)
        for sequence, count in counts.items():
            if scheduler.pager.reserve(sequence, len(sequence.tokens) + count):
                plan.add_drafts(sequence, drafters[sequence].tokens[:count])

    def close(self) -> None:
        if self._model:
            self._model.executor.close()

    def _begin(self, sequence: SampledSequence) -> Drafter:
        if not (drafter := self._drafters.get(sequence)):
            drafter = self._drafters[sequence] = Drafter(sequence)
        drafter.begin(sequence, min(MOST_DRAFTS, sequence.max_length - len(sequence.tokens) - 1))
        return drafter

    def _ask(self, model: DraftModel, plan: Plan[EngineSequence], drafters: _Drafters) -> None:
        """For one more guess in each chain, as long as that pays for both models' time."""
        asked, spent = drafters, 0.0
        while True:
            for drafter in asked.values():
                drafter.extend(unless_worse_than=ANY_GUESS)
            load, tokens = plan.load, float(len(plan.feeds))
            for sequence, drafter in drafters.items():
                for chance in drafter.chances:
                    load, tokens = load.plus_draft(sequence.num_computed), tokens + chance
            rate = tokens / (spent + plan.seconds(load))

            asked = {x: own for x, own in asked.items() if self._can_ask(model, x, own)}
            own_load = Load()
            for sequence, drafter in asked.items():
                load = load.plus_draft(sequence.num_computed)
                own_load = own_load.plus(1, sequence.num_computed, 1)
                tokens += drafter.chance_with(ANY_GUESS)
            spent += model.timer.seconds(own_load)
            if not plan.fits(load) or tokens / (spent + plan.seconds(load)) < _LEAST_GAIN * rate:
                return
            guesses = model.guess({sequence: own.tokens for sequence, own in asked.items()})
            asked = {x: asked[x] for x, guess in guesses.items() if asked[x].add(guess)}

    def _can_ask(self, model: DraftModel, sequence: SampledSequence, drafter: Drafter) -> bool:
        length = len(sequence.tokens) + len(drafter.guesses)
        fits = max(length, len(sequence.source)) <= model.context
        return drafter.is_open and fits and self._scheduler.pager.reserve(sequence, length)


def _best_counts(
    plan: Plan[EngineSequence], drafters: _Drafters, *, feeds_again: bool
) -> dict[SampledSequence, int]:
    """How many guesses of each chain to check.

    The likeliest go first. Every number of them is tried, since a dear row may open cheap ones.
    With `feeds_again`, a right guess costs a second row in the next step.
    """
    guesses = [(chance, x) for x, drafter in drafters.items() for chance in drafter.chances]
    guesses.sort(key=lambda guess: -guess[0])
    load, tokens = plan.load, float(len(plan.feeds))
    best_rate, best_count = _LEAST_GAIN * tokens / plan.seconds(load), 0
    for count, (chance, sequence) in enumerate(guesses, 1):
        load, tokens = load.plus_draft(sequence.num_computed), tokens + chance
        if feeds_again and chance > 0.5:
            load = load.plus(1, 0, 0)
        if not plan.fits(load):
            break
        if (rate := tokens / plan.seconds(load)) > best_rate:
            best_rate, best_count = rate, count
    return Counter(sequence for _, sequence in guesses[:best_count])
