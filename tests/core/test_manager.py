"""Loading on demand, with models that are only a size."""

import asyncio
import math
import random
from concurrent.futures import Future

import pytest

from inferry.core import manager, slots
from inferry.core.background import in_thread
from inferry.core.errors import LoadError
from inferry.core.manager import ModelManager
from inferry.core.memory import Ledger, current_account
from inferry.core.model import Capability, Model, State
from inferry.core.slots import LoadPolicy
from inferry.core.units import read_duration, read_size

MB = 10**6


class Sized(Capability):
    state = State.READY

    def describe(self):
        return {}

    def readings(self):
        return []

    def close(self):
        self.state = State.STOPPED


@pytest.fixture(autouse=True)
def small_world(monkeypatch):
    """100 MB for models, of which nothing but their charges takes any."""
    monkeypatch.setattr(Ledger, "model_budget", 100 * MB)
    monkeypatch.setattr(manager, "ledger", Ledger)
    monkeypatch.setattr(manager, "resident_bytes", int)
    monkeypatch.setattr(slots, "_LEAST_TURN_SECONDS", 0.02)
    for module in ("manager", "retirement"):
        monkeypatch.setattr(f"inferry.core.{module}.return_freed_memory", int)
        monkeypatch.setattr(f"inferry.core.{module}._LOOK_SECONDS", 0.001)


def world(sizes, calls=(), **policy):
    """A model's name is a letter. It `calls` others as it loads."""
    models = ModelManager(policy=LoadPolicy(True, **policy))

    def offer(name, size):
        async def make():
            for other in dict(calls).get(name, ()):
                async with models.lease(other, caller=name):
                    pass
            await in_thread(lambda: current_account().charge("weights", size * MB))
            assert models.ledger.model_bytes <= 100 * MB
            return Model(name, Sized())

        async def load():
            models.replace(name, [await models.build(name, "1", make)])

        async def unload():
            assert not models.find(name).leases
            models.replace(name, [])

        models.offer(Model(name), load, unload)

    for name, size in zip("abcdef", sizes, strict=False):
        offer(name, size)
    return models


def loaded(models):
    return "".join(model.name for model in models if model.capabilities)


async def use(models, names, seconds=0, **options):
    for name in names:
        async with models.lease(name, **options) as model:
            await asyncio.sleep(seconds)
            assert model.state is State.READY


def run(test):
    def in_a_loop():
        asyncio.run(asyncio.wait_for(test(), 30))

    return in_a_loop


@run
async def test_concurrent_requests_share_one_load():
    models = world([10])
    await asyncio.gather(*(use(models, "a") for _ in range(9)))
    assert models.events == {("loads", "a"): 1}


@run
async def test_the_idle_model_used_longest_ago_makes_way():
    for models in world([1] * 3, max_loaded=2), world([40] * 3):
        await use(models, "abac")
        assert loaded(models) == "ac"


@run
async def test_a_busy_model_stays_and_the_request_waits():
    models = world([60, 60])
    async with models.lease("a"):
        waiting = asyncio.create_task(use(models, "b"))
        await asyncio.sleep(0.1)
        assert (loaded(models), waiting.done()) == ("a", False)
    await waiting
    assert loaded(models) == "b"


@run
async def test_a_request_that_leaves_evicts_nothing():
    models = world([1, 1], max_loaded=1)
    async with models.lease("a"):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(use(models, "b"), 0.05)
        await use(models, "a")
    await asyncio.sleep(0.05)
    assert loaded(models) == "a"


@run
async def test_what_can_never_fit_is_refused_without_evicting():
    models = world([60, 101])
    await use(models, "a")
    with pytest.raises(LoadError, match="needs 101 MB for its weights, and 100 MB is left"):
        await use(models, "b")
    assert (loaded(models), models.ledger.model_bytes) == ("a", 60 * MB)


@run
async def test_an_idle_model_goes_when_its_time_is_up():
    models = world([1] * 3, keep_alive=0.01)
    await use(models, "a")
    await use(models, "b", keep_alive=math.inf)
    await use(models, "c", seconds=0.5)
    assert loaded(models) == "bc"
    await asyncio.sleep(0.5)
    assert (loaded(models), models.ledger.model_bytes) == ("b", MB)


@run
async def test_a_model_and_those_that_it_calls_count_as_one():
    models = world([1, 30, 30, 90], calls={"a": "bc"}, max_loaded=1)
    await use(models, "abc")
    assert loaded(models) == "abc"
    await use(models, "d")
    assert loaded(models) == "d"


@run
async def test_one_that_calls_more_than_fits_fails_at_once():
    with pytest.raises(LoadError, match="'c' failed to load"):
        await use(world([1, 60, 60], calls={"a": "bc"}), "a")


@pytest.mark.parametrize("size", [30, 60])
def test_the_thread_of_a_cancelled_load_takes_no_memory_and_evicts_nothing(size):
    models, began, cancelled, outcome = world([60]), Future(), Future(), Future()

    def make():
        began.set_result(None)
        cancelled.result()
        try:
            outcome.set_result(current_account().charge("weights", size * MB))
        except LoadError as error:
            outcome.set_result(str(error))

    @run
    async def play():
        await use(models, "a")
        load = asyncio.create_task(models.build("b", "1", lambda: in_thread(make)))
        await asyncio.wrap_future(began)
        load.cancel()
        await asyncio.wait([load])
        cancelled.set_result(None)
        assert await asyncio.wrap_future(outcome) == "The load of 'b' was cancelled."
        assert (loaded(models), models.ledger.model_bytes) == ("a", 60 * MB)

    play()


@pytest.mark.parametrize("seed", range(6))
def test_every_request_is_answered_within_the_limits(seed):
    """Some clients never let their model fall idle, and some leave."""
    rng = random.Random(seed)
    most = rng.choice([1, 2, None])
    models = world([rng.randint(10, 45) for _ in range(6)], calls={"f": "e"}, max_loaded=most)

    async def hammer(name):
        while True:
            await use(models, name, 0.003)

    async def wander():
        for _ in range(6):
            patience = rng.choice([0.004, 20, 20])
            try:
                await asyncio.wait_for(use(models, rng.choice("abcdef"), 0.002), patience)
            except asyncio.TimeoutError:
                assert patience < 1
            assert len(loaded(models).replace("ef", "f")) <= (most or 6)

    async def play():
        hammers = [asyncio.create_task(hammer(name)) for name in "aabb"]
        await asyncio.gather(*(wander() for _ in range(4)))
        assert all(each.cancel() for each in hammers)
        await models.stop()

    asyncio.run(play())
    assert models.ledger.model_bytes == 0


def test_sizes_and_durations():
    assert list(map(read_size, ["6GB", "512 MiB", "1.5g", "0"])) == [6e9, 2**29, 1.5e9, 0]
    durations = {"5m": 300, "1h30m": 5400, "250ms": 0.25, 10: 10, "10": 10, "0s": 0, -1: math.inf}
    assert {each: read_duration(each) for each in durations} == durations
    assert read_duration("-1m") == math.inf
    for wrong in ("", "soon", "5 minutes", "nan", True, [1]):
        with pytest.raises(ValueError, match="no duration"):
            read_duration(wrong)
    with pytest.raises(ValueError, match="no size"):
        read_size("6,5GB")
