"""Who waits for whom, by a clock that only the simulated steps move."""

import random
import threading
from itertools import count, pairwise
from unittest.mock import Mock

import pytest
from simulation import Simulation
from support import reading, wait_until

import inferry
from inferry.engine import turns
from inferry.engine.timing import STEP_SECONDS, Load, Prices, StepTimer

SMALL = Prices(step=0.005, row=5e-4, logits=1e-4, key=1e-6, score=5e-7, source_token=0)
LARGE = Prices(step=0.07, row=3e-3, logits=2e-4, key=8e-6, score=1e-6, source_token=0)
_tokens = count(2)


def prompt(length):
    return [next(_tokens)] * length


def machine(prices):
    """Its first guesses are far off, and it has served one request."""
    guess = Prices(prices.step * 2, *(price / 3 for price in prices[1:]))
    world = Simulation(4000, 64, 256, prices, guess, page=32)
    world.drain(world.add(prompt(2000), 20))
    return world


def gaps(world, sequence):
    return [end - start for start, end in pairwise(world.times[sequence])]


HEAVY = {
    "many choices": lambda: ([prompt(40)] * 128, 200),
    "many prompts": lambda: ([prompt(100) for _ in range(17)] * 16, 50),
    "a long prompt": lambda: ([prompt(8100)], 1),
}


@pytest.mark.parametrize("prices", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("heavy", HEAVY)
def test_a_light_request_waits_one_step_and_costs_a_heavy_one_little(heavy, prices):
    alone = machine(prices)
    alone.drain(light := alone.add(prompt(12), 16))
    own_first, own_next, *_ = gaps(alone, light)
    began = alone.now
    alone.add_request(*HEAVY[heavy]())
    alone.drain()

    world = machine(prices)
    start, budget = world.now, world.scheduler.timer.budget
    world.add_request(*HEAVY[heavy]())
    for _ in range(30):
        before = world.now
        world.step()
    light = world.add(prompt(12), 16)
    world.times[light] = [before]  # at worst it came as that step began
    world.drain()
    first, *others = gaps(world, light)
    assert first < 1.2 * budget + 2 * own_first
    assert max(others) < 1.2 * budget + own_next
    assert world.now - start < 1.1 * (alone.now - began)


@pytest.mark.parametrize("heavy", HEAVY)
def test_a_flood_of_light_requests_does_not_starve_a_heavy_one(heavy):
    alone, world = machine(SMALL), machine(SMALL)
    alone.add_request(*HEAVY[heavy]())
    alone.drain()
    own = world.add_request(*HEAVY[heavy]())
    while any(each in world.limits for each in own):
        while len(world.scheduler.requests) < 9:
            world.add(prompt(60), 2)
        world.step()
        assert world.now < 2 * 9 * alone.now  # half of an equal share


def test_requests_have_equal_places_whatever_their_sizes():
    world = machine(SMALL)
    for choices in (200, 30, 4, 100):
        world.add_request([prompt(5)] * choices, 99)
        world.step()
    assert [len(each.running) for each in world.scheduler.requests] == [20, 20, 4, 20]
    preemptions = world.scheduler.num_preemptions
    for _ in range(20):
        world.step()
    assert world.scheduler.num_preemptions == preemptions


def test_equal_long_prompts_mostly_go_in_order():
    world = machine(SMALL)
    began, prompts = world.now, [world.add(prompt(2000), 1) for _ in range(8)]
    world.drain()
    waits = [world.times[each][1] - began for each in prompts]
    assert waits[0] < waits[-1] / 4
    assert sum(waits) / 8 < 0.7 * waits[-1]


def test_a_better_priority_takes_places_and_time_from_a_worse():
    alone, world = machine(SMALL), machine(SMALL)
    alone.drain(stream := alone.add(prompt(12), 30))
    own = max(gaps(alone, stream)[1:])
    background = [world.add_request([prompt(300)], 50, priority=1)[0] for _ in range(70)]
    for _ in range(30):
        world.step()
    assert len(world.scheduler.running) == 64
    progress = sum(len(world.times[each]) for each in background)
    world.drain(stream := world.add(prompt(12), 30))
    assert max(gaps(world, stream)[1:]) < 3 * own
    assert sum(len(world.times[each]) for each in background) > progress + 30
    world.drain()


def test_priority_orders_the_queue():
    world = Simulation(pages=99, max_running=1, prices=SMALL)
    added = {each: world.add_request([prompt(3)], 2, each)[0] for each in (0, 5, -2, 1)}
    world.drain()
    assert sorted(added, key=lambda each: world.times[added[each]][1]) == [-2, 0, 1, 5]


@pytest.mark.parametrize("seed", range(4))
def test_the_timer_learns_a_noisy_machine_and_follows_its_slowing(seed):
    rng, timer = random.Random(seed), StepTimer(Prices(0.2, 1e-3, 1e-3, 1e-6, 1e-5, 0))

    def seconds(load):
        return max(0.05 + load.rows * 1e-3, load.rows * 3e-3) + load.scores * 1e-6

    loads = [Load().plus(rows, at, 1) for rows in (1, 2, 8, 24, 100) for at in (0, 500, 4000)]
    for load in rng.choices(loads, k=400):
        outlier = 20 if rng.random() < 0.02 else 1
        timer.observe(load, seconds(load) * rng.lognormvariate(0, 0.1) * outlier)
    for _ in range(20):  # only lone tokens show that it has slowed
        timer.observe(loads[0], 2 * seconds(loads[0]))
    for load in loads:
        assert timer.seconds(load) == pytest.approx(2 * seconds(load), rel=0.35)


def share(steps, rounds=200):
    """Each model's part of the time. A model is the seconds of its step, and what it tolerates."""
    used, device = [0.0] * len(steps), f"device {next(_tokens)}"

    def work(index, seconds, tolerance):
        with turns.Turn(device, lambda: sum(used)) as turn:
            wait_until(lambda: len(turns._lines[device]) == len(steps) or sum(used))
            while sum(used) < rounds * STEP_SECONDS:
                used[index] += seconds
                turn.give_way(tolerance)
                wait_until(lambda: len(turns._lines[device]) == len(steps) or done.is_set())
            done.set()

    done = threading.Event()
    threads = [threading.Thread(target=work, args=(i, *each)) for i, each in enumerate(steps)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [each / sum(used) for each in used]


def test_two_streaming_models_share_time_and_a_backlog_gives_single_steps():
    assert share([(0.005, 0.005), (0.1, 0.1)], 20) == pytest.approx([0.5, 0.5], abs=0.05)
    assert share([(0.005, 0.005), (0.2, 0)], 40) == pytest.approx([0.025, 0.975], abs=0.005)


def test_a_stuck_holder_only_delays_the_next(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)
    with turns.Turn("stuck"), turns.Turn("stuck"):
        assert len(turns._lines["stuck"]) == 2
    assert not turns._lines["stuck"]


def test_a_request_that_fills_the_queue_leaves_room_for_a_small_one(endless):
    generator = inferry.Generator(endless, max_batch_size=4, max_queue=4)
    model, endless = generator._model, {"ignore_eos": True}
    sampling = model.sampling({"n": 8, **endless})
    with model.start([model.encode("Hi", sampling)], sampling):
        wait_until(lambda: reading(generator, "sequences_running") == 4)
        assert len(generator.generate("Go", n=4, max_tokens=3, **endless)) == 4
        with pytest.raises(inferry.QueueFullError, match="holds 8 of 8 sequences"):
            generator.generate("Go", n=5)


def test_a_prompt_that_needs_the_whole_cache_drains_it_once():
    steps = []
    for lengths in ([], [4070]):
        world = Simulation(128, 64, 256, SMALL, page=32)
        world.add_request([prompt(10) for _ in range(200)], 20)
        world.step()
        for length in lengths:
            world.add(prompt(length), 2)
        world.drain()
        steps.append(world.scheduler.num_steps)
    assert steps[1] < steps[0] + 60


def test_small_requests_overtake_one_that_waits_for_pages_without_starving_it():
    world = Simulation(128, 64, 256, SMALL, page=32)
    world.add(prompt(2000), 60)
    for _ in range(20):
        world.step()
    blocked = world.add(prompt(3000), 1)
    while blocked in world.limits:
        small = world.add(prompt(40), 30)
        world.step()
        assert world.scheduler.num_steps > 30 or len(world.times[small]) == 2
        assert world.scheduler.num_steps < 200


def test_a_small_request_does_not_wait_for_a_prefix_that_is_far_back_in_line():
    world = machine(SMALL)
    for _ in range(8):
        world.add(prompt(3000), 1)
    long = world.add(prompt(8000), 1)
    world.step()
    world.drain(small := world.add([*long.tokens[:40], 0], 1))
    assert gaps(world, small)[0] < STEP_SECONDS


def test_plain_decoding_leaves_the_price_of_drafts_alone():
    rng, timer, true = random.Random(0), StepTimer(LARGE), StepTimer(LARGE)
    drafted = Load().plus(8, 100, 8)
    expected = timer.seconds(drafted)
    for step in range(20_000):
        load = Load().plus(1 if step % 300 else 100, step % 300, 1)
        timer.observe(load, true.seconds(load) * rng.lognormvariate(0, 0.1))
    assert timer.seconds(drafted) == pytest.approx(expected, rel=0.25)


def test_an_interrupted_wait_leaves_the_line(monkeypatch):
    monkeypatch.setattr(threading.Event, "wait", Mock(side_effect=KeyboardInterrupt))
    with turns.Turn("interrupted"), pytest.raises(KeyboardInterrupt):
        turns.Turn("interrupted").__enter__()
    assert not turns._lines["interrupted"]
