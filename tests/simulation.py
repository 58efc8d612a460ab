"""A scheduler with no model behind it, and a clock that only its steps move."""

from inferry.engine.executors.base import ByGroup
from inferry.engine.paging import CacheLayout
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequence import Sequence, SequenceGroup
from inferry.engine.timing import Load, StepTimer

PAGE = 4


class Simulation:
    """Each step takes the time that `prices` give it, which the scheduler has to learn."""

    def __init__(self, pages, max_running=8, step_tokens=64, prices=None, guess=None, page=PAGE):
        """`pages` is a number, or a whole `CacheLayout`."""
        self.prices, self.now = prices, 0
        self.layout = CacheLayout(ByGroup(pages)) if isinstance(pages, int) else pages
        self.layout = self.layout._replace(page_tokens=page)
        timer = prices and StepTimer(guess or prices)
        self.scheduler = Scheduler(self.layout, max_running, step_tokens, timer)
        self.limits, self.outputs, self.beams, self.times = {}, {}, {}, {}

    def add(self, prompt, new_tokens, request=None, width=1, **options):
        """Returns the first beam."""
        beams = [Sequence(prompt, **options), *(Sequence([]) for _ in range(width - 1))]
        for beam in beams:
            self.limits[beam], self.outputs[beam] = len(prompt) + new_tokens, []
            self.beams[beam], self.times[beam] = beams, [self.now]
        self.scheduler.add(request or SequenceGroup(), beams)
        return beams[0]

    def add_request(self, prompts, new_tokens, priority=0):
        request = SequenceGroup(priority)
        return [self.add(prompt, new_tokens, request) for prompt in prompts]

    def remove(self, sequence):
        for beam in self.beams[sequence]:
            self.scheduler.remove(beam)
            del self.limits[beam]

    def step(self):
        """Returns each sequence that ran, with its feed."""
        plan = self.scheduler.schedule()
        self.run(plan)
        self.scheduler.commit(plan)
        for sequence, feed in plan.feeds.items():
            self.outputs[sequence] += range(
                sequence.num_computed - feed.wanted, sequence.num_computed
            )
        for first in {self.beams[each][0]: None for each in plan.feeds}:
            if not any(beam.num_pending for beam in self.beams[first]):
                self.extend(self.beams[first])
        return list(plan.feeds.items())

    def run(self, plan):
        assert plan.load == Load.of(plan.step)
        if self.prices:
            step, row, *others = self.prices
            rows, *counts = plan.load
            seconds = step + row * (rows - 1)
            seconds += sum(price * count for price, count in zip(others, counts, strict=True))
            self.now += seconds
            self.scheduler.timer.observe(plan.load, seconds)

    def extend(self, beams):
        assert all(beam in self.scheduler.running for beam in beams)
        length = len(beams[0].tokens) + 1
        begun = sum(bool(beam.tokens) for beam in beams)
        if len(beams) > 1:
            self.scheduler.pager.branch(beams, [i * length // 3 % begun for i in range(len(beams))])
        for i, beam in enumerate(beams):
            beam.tokens.append((sum(beam.tokens[-50:]) + i) % 2)
            self.times[beam].append(self.now)
        if length == self.limits[first := beams[0]]:
            start = 0 if first.wants_prompt_logits else first.num_prompt_tokens - 1
            assert self.outputs[first] == list(range(start, length - 1))
            self.remove(first)

    def drain(self, *sequences):
        """Until those have ended, or all."""
        for _ in range(20_000):
            if not any(each in self.limits for each in sequences or self.limits):
                return
            self.step()
        raise AssertionError("they never ended")


class CheckedSimulation(Simulation):
    """Stands in for the kernels too. Each slot of the cache holds the prefix that led to it."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.slots, self.states = {}, {}
        self.num_encoded = self.num_copies = 0

    def run(self, plan):
        super().run(plan)
        feeds, sources, copies = plan.step
        assert 0 < len(feeds) <= len(self.scheduler.running) <= self.scheduler.max_running
        assert sum(len(feed.tokens) for feed in feeds + sources[:-1]) <= self.scheduler.step_tokens
        for group, page, target in copies:
            self.slots |= {
                (group, target, i): self.slots.get((group, page, i)) for i in range(PAGE)
            }
        for source in sources:
            for i in range(len(source.tokens)):
                self.slots[0, source.pages[i // PAGE], i % PAGE] = source.tokens, i
        self.num_encoded += len(sources)
        self.num_copies += len(copies)
        for sequence, feed in plan.feeds.items():
            assert feed.tokens
            assert feed.tokens == sequence.tokens[feed.position : feed.position + len(feed.tokens)]
            self.slots |= {
                slot: x for i, slot, x in self.seen(sequence, feed) if i >= feed.position
            }
        for sequence, feed in plan.feeds.items():
            assert feed.source_tokens == len(sequence.source)
            for i in range(feed.source_tokens):
                assert self.slots[0, feed.source_pages[i // PAGE], i % PAGE] == (sequence.source, i)
            assert all(self.slots[slot] == prefix for _, slot, prefix in self.seen(sequence, feed))
        if self.layout.pages.state:
            self.run_recurrent(plan.feeds)

    def seen(self, sequence, feed):
        """Each position that it attends to, with the slot and what should be there."""
        tables = [(feed.pages, 0)]
        if window := self.layout.window:
            tables.append((feed.window_pages, max(0, feed.position + 1 - window)))
        for group, (pages, first) in enumerate(tables):
            for i in range(first, feed.position + len(feed.tokens)):
                assert 0 <= pages[i // PAGE] < self.layout.pages[group]
                yield (
                    i,
                    (group, pages[i // PAGE], i % PAGE),
                    (sequence.source, sequence.tokens[: i + 1]),
                )

    def run_recurrent(self, feeds):
        """Feeds run in any order, so none may write a page that another reads or writes."""
        written = [page for feed in feeds.values() for _, page in feed.saves]
        assert len(set(written)) == len(written)
        for sequence, feed in feeds.items():
            if feed.position:
                assert self.states[feed.state] == sequence.tokens[: feed.position]
                assert feed.state not in written or feed.state == feed.saves[-1][1]
        for sequence, feed in feeds.items():
            for count, page in feed.saves:
                self.states[page] = sequence.tokens[: feed.position + count]
