from hypothesis import given, settings
from hypothesis import strategies as st

from inferry.engine.cache import PagePool
from inferry.engine.scheduler import Scheduler, Sequence

PAGE = 4


class Simulation:
    """Stands in for the kernels. Each slot of the cache holds the whole prefix that led to it."""

    def __init__(self, pages, max_running=8, step_tokens=64):
        self.scheduler = Scheduler(PagePool(pages, PAGE), max_running, step_tokens)
        self.slots, self.limits, self.outputs, self.groups = {}, {}, {}, {}
        self.num_encoded = self.num_copies = 0

    def add(self, prompt, new_tokens, **options):
        sequence = Sequence(prompt, **options)
        self.limits[sequence], self.outputs[sequence] = len(prompt) + new_tokens, []
        self.scheduler.add(sequence)
        return sequence

    def add_beams(self, width, prompt, new_tokens, **options):
        group = [self.add(prompt, new_tokens, **options) for _ in range(width)]
        self.groups |= dict.fromkeys(group, group)

    def remove(self, sequence):
        for each in self.groups.get(sequence, [sequence]):
            self.scheduler.remove(each)
            del self.limits[each]

    def step(self):
        fed, (feeds, sources, copies) = self.scheduler.schedule()
        step = list(zip(fed, feeds, strict=True))
        assert 0 < len(step) <= self.scheduler.max_running
        assert sum(len(feed.tokens) for feed in feeds + sources[:-1]) <= self.scheduler.step_tokens
        for page, target in copies:
            self.slots |= {(target, i): self.slots.get((page, i)) for i in range(PAGE)}
        for source in sources:
            for i in range(len(source.tokens)):
                self.slots[source.pages[i // PAGE], i % PAGE] = source.tokens, i
        self.num_encoded += len(sources)
        self.num_copies += len(copies)
        for sequence, feed in step:
            end = feed.position + len(feed.tokens)
            assert feed.tokens
            assert feed.tokens == sequence.tokens[feed.position : end]
            for i in range(feed.position, end):
                prefix = sequence.source, sequence.tokens[: i + 1]
                self.slots[feed.pages[i // PAGE], i % PAGE] = prefix
            self.outputs[sequence] += range(end - feed.wanted, end)
        for sequence, feed in step:
            assert feed.source_tokens == len(sequence.source)
            for i in range(feed.source_tokens):
                assert self.slots[feed.source_pages[i // PAGE], i % PAGE] == (sequence.source, i)
            for i in range(sequence.num_computed):
                prefix = sequence.source, sequence.tokens[: i + 1]
                assert self.slots[feed.pages[i // PAGE], i % PAGE] == prefix
        for sequence, feed in step:
            group = self.groups.get(sequence, [sequence])
            if feed.wanted and not sequence.num_pending and sequence is group[-1]:
                self.extend(group)
        return step

    def extend(self, group):
        assert all(each in self.scheduler.running and not each.num_pending for each in group)
        length = len(group[0].tokens) + 1
        self.scheduler.branch(group, [(i * length) // 3 % len(group) for i in range(len(group))])
        for i, each in enumerate(group):
            each.tokens.append((sum(each.tokens) + i) % 2)
        if length == self.limits[group[0]]:
            for each in group:
                first = 0 if each.wants_prompt_logits else each.num_prompt_tokens - 1
                assert self.outputs[each] == list(range(first, length - 1))
            self.remove(group[0])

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


SEARCHES = st.tuples(st.integers(1, 3), st.none() | PROMPTS, st.integers(1, 7), st.integers(1, 9))


@settings(max_examples=300)
@given(
    st.lists(SEARCHES | st.just("step") | st.integers(0, 9), max_size=30),
    st.integers(16, 24),
    st.integers(3, 7),
    st.integers(3, 20),
)
def test_beams_and_sources_end_having_read_only_their_own(events, pages, running, step_tokens):
    world = Simulation(pages, running, step_tokens)
    for event in events:
        if isinstance(event, tuple):
            width, source, length, new_tokens = event
            world.add_beams(width, [0] * length, new_tokens, source=source)
        elif world.limits and event == "step":
            world.step()
        elif world.limits:
            world.remove(list(world.limits)[event % len(world.limits)])
    world.drain()
    assert world.scheduler.pool.num_free == pages


def test_beams_share_one_encoding_and_copy_only_the_page_that_they_write():
    world = Simulation(pages=40)
    world.add_beams(3, [0] * 9, 7, source=[5] * 10)
    for _ in range(5):
        copies = world.num_copies
        world.step()
        assert world.num_copies - copies <= 2
        assert world.scheduler.pool.num_free >= 40 - 3 - 2 - 3 * 2
    assert world.num_encoded == 1
    assert world.num_copies > 0


def test_long_sources_enter_one_a_step_beside_the_streams():
    world = Simulation(pages=90, step_tokens=10)
    for i in range(3):
        world.add([0], 9, source=[i] * 50)
    assert [len(world.step()) for _ in range(3)] == [1, 2, 3]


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
