from operator import mul

from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import CheckedSimulation

from inferry.engine.executors.base import ByGroup
from inferry.engine.paging import CacheLayout
from inferry.engine.sequence import SequenceGroup
from inferry.engine.timing import Prices

PROMPTS = st.builds(
    lambda shared, own: [1] * shared + own,
    st.integers(0, 10),
    st.lists(st.integers(0, 1), min_size=1, max_size=6),
)
PLAIN = st.fixed_dictionaries(
    {"prompt": PROMPTS, "new_tokens": st.integers(1, 12), "wants_prompt_logits": st.booleans()}
)
SEARCHES = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 7).map(lambda length: [0] * length),
        "new_tokens": st.integers(1, 9),
        "width": st.integers(1, 3),
        "source": st.none() | PROMPTS,
    }
)
# With these, a step has time for some five tokens, or for one.
PRICES = st.sampled_from([None, Prices(0.01, 0.03, 0.01, 1e-4, 1e-3, 0.02), Prices(*[0.2] * 6)])


def events(sequences):
    """A sequence for one of six requests, a step, or the number of a sequence that leaves."""
    arrivals = st.tuples(st.integers(0, 5), sequences)
    return st.lists(st.one_of(arrivals, arrivals, st.just("step"), st.integers(0, 9)), max_size=40)


def play(world, events):
    requests = [SequenceGroup(priority) for priority in (0, 0, 0, 0, 1, -1)]
    for event in events:
        if isinstance(event, tuple):
            world.add(request=requests[event[0]], **event[1])
        elif world.limits and event == "step":
            world.step()
        elif world.limits:
            world.remove(list(world.limits)[event % len(world.limits)])
    world.drain()
    assert all(part.pool.num_free == part.pool.num_pages for part in world.scheduler.pager._parts)
    assert not world.scheduler.requests


@settings(max_examples=400)
@given(events(PLAIN), st.integers(7, 14), st.integers(1, 6), st.integers(1, 20), PRICES)
def test_every_sequence_ends_having_read_only_its_own_prefix(
    events, pages, running, tokens, prices
):
    play(CheckedSimulation(pages, running, tokens, prices), events)


@settings(max_examples=400)
@given(events(SEARCHES), st.integers(16, 24), st.integers(3, 7), st.integers(3, 20), PRICES)
def test_beams_and_sources_end_having_read_only_their_own(events, pages, running, tokens, prices):
    play(CheckedSimulation(pages, running, tokens, prices), events)


@st.composite
def layouts(draw, least_pages, beams=1):
    """With sliding layers, recurrent ones, or both."""
    full = draw(st.integers(least_pages, 2 * least_pages))
    window = draw(st.sampled_from([None, 1, 3, 4, 9]))
    states = draw(st.integers(2 * beams, 14)) if not window or draw(st.booleans()) else 0
    pages = ByGroup(full, draw(st.integers(least_pages, full)), states)
    return CacheLayout(pages, window, snapshots=draw(st.integers(0, 6)))


@settings(max_examples=500)
@given(events(PLAIN), layouts(7), st.integers(1, 6), st.integers(1, 20), PRICES)
def test_windows_and_states_hold_each_sequences_own_prefix(events, layout, running, tokens, prices):
    play(CheckedSimulation(layout, running, tokens, prices), events)


@settings(max_examples=300)
@given(
    events(SEARCHES.map(lambda search: search | {"source": None})),
    layouts(12, beams=3),
    st.integers(3, 7),
    st.integers(3, 20),
)
def test_beams_have_windows_and_states_of_their_own(events, layout, running, tokens):
    play(CheckedSimulation(layout, running, tokens), events)


def test_sliding_layers_hold_only_their_window():
    world = CheckedSimulation(CacheLayout(ByGroup(60, 5), window=6), step_tokens=8)
    world.add([1, 2, 3] * 50, 70)
    world.drain()
    assert world.scheduler.num_preemptions == 0


def test_a_chats_next_turn_goes_on_from_a_snapshot():
    world = CheckedSimulation(CacheLayout(ByGroup(60, 0, 12), snapshots=6))
    first = world.add([1, 2, 3] * 10, 15)
    world.drain()
    whole, edited = world.add([*first.tokens, 7], 1), world.add([*first.tokens[:25], 7], 1)
    world.drain()
    assert (whole.num_cached_tokens, edited.num_cached_tokens) == (44, 20)


LARGE = st.fixed_dictionaries(
    {
        "prompt": st.builds(mul, st.sampled_from([[0], [1], [2]]), st.sampled_from([1, 9, 22, 28])),
        "new_tokens": st.integers(1, 4),
    }
)


@settings(max_examples=400)
@given(events(LARGE), st.integers(1, 3), st.integers(3, 20))
def test_sequences_that_need_most_of_the_cache_all_get_it(events, running, tokens):
    play(CheckedSimulation(8, running, tokens), events)


def test_a_preempted_sequence_does_not_wait_for_a_later_one_of_its_request():
    world = CheckedSimulation(pages=8)
    world.add_request([[1] * 20, [2] * 20], 4)
    world.step()
    world.add_request([[3] * 20], 1, priority=-1)
    world.drain()
    assert world.scheduler.num_preemptions == 1


def test_beams_share_one_encoding_and_copy_only_the_page_that_they_write():
    world = CheckedSimulation(pages=40)
    world.add([0] * 9, 7, width=3, source=[5] * 10)
    for _ in range(5):
        copies = world.num_copies
        world.step()
        assert world.num_copies - copies <= 2
        assert world.scheduler.pager.pool.num_free >= 40 - 3 - 2 - 3 * 2
    assert world.num_encoded == 1
    assert world.num_copies > 0


def test_long_sources_enter_one_a_step_beside_the_streams():
    world = CheckedSimulation(pages=90, step_tokens=10)
    for i in range(3):
        world.add([0], 9, source=[i] * 50)
    assert [len(world.step()) for _ in range(3)] == [1, 2, 3]


def test_a_long_prompt_does_not_stall_a_stream():
    world = CheckedSimulation(pages=50, step_tokens=10)
    stream = world.add([1], 20)
    world.step()
    long = world.add([2] * 90, 1)
    for _ in range(10):
        assert [(each, len(feed.tokens)) for each, feed in world.step()] == [(stream, 1), (long, 9)]


def test_equal_prompts_and_sources_are_computed_once():
    world = CheckedSimulation(pages=30)
    for _ in range(3):
        world.add([5] * 13, 3)
        world.add([0], 3, source=[6] * 9)
    assert sorted(len(feed.tokens) for _, feed in world.step()) == [1, 13]
    assert [len(feed.tokens) for _, feed in world.step()] == [1] * 6
    assert world.num_encoded == 1


def test_a_step_that_is_not_committed_publishes_nothing():
    world = CheckedSimulation(pages=20)
    failed = world.add([5] * 13, 2, source=[6] * 9)
    world.scheduler.schedule()
    world.remove(failed)
    again = world.add([5] * 13, 2, source=[6] * 9)
    world.drain()
    assert (again.num_cached_tokens, world.num_encoded) == (0, 1)


def test_equal_pages_after_different_beginnings_are_not_shared():
    world = CheckedSimulation(pages=20)
    world.add([1] * 4 + [7] * 5, 1)
    world.add([2] * 5, 1)
    other = world.add([2] * 4 + [7] * 5, 1)
    world.drain()
    assert other.num_cached_tokens == 4


def test_the_youngest_makes_room_and_resumes():
    world = CheckedSimulation(pages=3)
    oldest, youngest = world.add([1] * 4, 6), world.add([2] * 4, 6)
    world.step()
    assert [each for each, _ in world.step()] == [oldest]
    assert list(world.scheduler.running) == [oldest]
    world.drain()
    assert len(youngest.tokens) == 10
