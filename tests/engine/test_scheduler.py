from hypothesis import given, settings
from hypothesis import strategies as st

from inferry.engine.cache import PagePool
from inferry.engine.scheduler import Scheduler, Sequence

PAGE = 4


class Simulation:
    """Stands in for the kernels. Each slot of the cache holds the whole prefix that led to it."""

    def __init__(self, pages, max_running=8, step_tokens=64):
        self.scheduler = Scheduler(PagePool(pages, PAGE), max_running, step_tokens)
        self.slots, self.limits, self.outputs = {}, {}, {}

    def add(self, prompt, new_tokens, **options):
        sequence = Sequence(prompt, **options)
        self.limits[sequence], self.outputs[sequence] = len(prompt) + new_tokens, []
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.limits[sequence]

    def step(self):
        step = self.scheduler.schedule()
        assert 0 < len(step) <= self.scheduler.max_running
        assert sum(len(feed.tokens) for _, feed in step) <= self.scheduler.step_tokens
        for sequence, feed in step:
            end = feed.position + len(feed.tokens)
            assert feed.tokens
            assert feed.tokens == sequence.tokens[feed.position : end]
            for i in range(feed.position, end):
                self.slots[feed.pages[i // PAGE], i % PAGE] = sequence.tokens[: i + 1]
            self.outputs[sequence] += range(end - feed.wanted, end)
        for sequence, feed in step:
            for i in range(sequence.num_computed):
                assert self.slots[feed.pages[i // PAGE], i % PAGE] == sequence.tokens[: i + 1]
        for sequence, _ in step:
            if not sequence.num_pending:
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.limits[sequence]:
                    first = 0 if sequence.wants_prompt_logits else sequence.num_prompt_tokens - 1
                    assert self.outputs[sequence] == list(range(first, len(sequence.tokens) - 1))
                    self.remove(sequence)
        return step

    def drain(self):
        for _ in range(2000):
            if self.limits:
                self.step()
        assert not self.limits


PROMPTS = st.builds(
    lambda shared, own: [1] * shared + own,
    st.integers(0, 10),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
)
EVENTS = st.one_of(
    st.tuples(PROMPTS, st.integers(1, 12), st.booleans()), st.just("step"), st.integers(0, 9)
)


@settings(max_examples=300)
@given(st.lists(EVENTS, max_size=40), st.integers(7, 14), st.integers(1, 6), st.integers(1, 20))
def test_every_sequence_ends_having_read_only_its_own_prefix(events, pages, running, step_tokens):
    world = Simulation(pages, running, step_tokens)
    for event in events:
        if isinstance(event, tuple):
            world.add(event[0], event[1], wants_prompt_logits=event[2])
        elif world.limits and event == "step":
            world.step()
        elif world.limits:
            world.remove(list(world.limits)[event % len(world.limits)])
    world.drain()
    assert world.scheduler.pool.num_free == pages


def test_a_long_prompt_does_not_stall_a_stream():
    world = Simulation(pages=50, step_tokens=10)
    stream = world.add([1], 20)
    world.step()
    long = world.add([2] * 90, 1)
    for _ in range(10):
        assert [(each, len(feed.tokens)) for each, feed in world.step()] == [(stream, 1), (long, 9)]


def test_equal_prompts_share_pages_within_one_step():
    world = Simulation(pages=20)
    for _ in range(3):
        world.add([5] * 13, 2)
    assert [len(feed.tokens) for _, feed in world.step()] == [13, 1, 1]


def test_equal_pages_after_different_beginnings_are_not_shared():
    world = Simulation(pages=20)
    world.add([1] * 4 + [7] * 5, 1)
    world.add([2] * 5, 1)
    other = world.add([2] * 4 + [7] * 5, 1)
    world.drain()
    assert other.num_cached_tokens == 4


def test_the_youngest_makes_room_and_resumes():
    world = Simulation(pages=3)
    oldest, youngest = world.add([1] * 4, 6), world.add([2] * 4, 6)
    world.step()
    assert [each for each, _ in world.step()] == [oldest]
    assert list(world.scheduler.waiting) == [youngest]
    world.drain()
    assert len(youngest.tokens) == 10
