import asyncio
import concurrent.futures
import copy
import gc
import multiprocessing
import random
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import wait_until

import inferry


class Gated:
    """A model that is busy with a first item until it is released, so that others gather."""

    def __init__(self, **options):
        self.batches, self._gate = [], threading.Event()
        self.call = inferry.batched(self._model, **options)
        self.first = self.call.submit(0)
        wait_until(lambda: self.batches)

    def _model(self, items):
        self.batches.append(list(items))
        assert self._gate.wait(30)
        return [checked(item) for item in items]

    def release(self, *futures):
        self._gate.set()
        assert not concurrent.futures.wait([self.first, *futures], 30).not_done
        return self.batches[1:]


def checked(item):
    if item < 0:
        raise ValueError(f"bad item {item}")
    return item * 2


def test_a_lone_call_leaves_at_once_and_the_others_gather():
    model = Gated(max_batch_size=3)
    futures = [model.call.submit(i) for i in range(1, 6)]
    assert (model.call.stats().waiting, model.call.stats().running) == (5, 1)
    time.sleep(0.02)
    assert model.release(*futures) == [[1, 2, 3], [4, 5]]
    assert [future.result() for future in futures] == [2, 4, 6, 8, 10]
    stats = model.call.stats()
    assert (stats.completed, stats.batch_sizes, stats.mean_batch_size) == (6, {1: 1, 2: 1, 3: 1}, 2)
    assert 0.02 < stats.max_wait < 30


def test_cost_keys_and_priorities():
    model = Gated(cost=abs, max_batch_cost=10, key=lambda item: item % 2)
    futures = [model.call.submit(item) for item in (1, 2, 3, 4, 7, 99)]
    futures.append(model.call.submit(6, priority=1))
    with pytest.raises(TypeError):
        model.call.submit("no remainder")
    assert model.release(*futures) == [[6, 2], [1, 3], [4], [7], [99]]


def test_max_delay_waits_for_company_but_not_once_the_batch_is_full():
    patient = inferry.batched(
        lambda items: [len(items)] * len(items), max_batch_size=2, max_delay=60
    )
    first = patient.submit(1)
    time.sleep(0.05)
    assert (patient(2), first.result()) == (2, 2)
    start = time.monotonic()
    assert inferry.batched(lambda items: items, max_delay=0.05)(1) == 1
    assert time.monotonic() - start >= 0.05


def test_a_full_queue_refuses_and_a_map_of_any_size_fits():
    model = Gated(max_queue=2, max_batch_size=2)
    futures = [model.call.submit(1), model.call.submit(2)]
    with pytest.raises(inferry.QueueFullError, match="max_queue"):
        model.call(3)
    model.release(*futures)
    assert model.call.stats().rejected == 1
    assert model.call.map(iter(range(500))) == list(range(0, 1000, 2))
    assert asyncio.run(model.call.amap(range(9))) == list(range(0, 18, 2))
    assert model.call.map([]) == []


def test_a_map_fills_its_batches_and_stops_at_its_first_error():
    model = Gated(max_batch_size=10)
    model.release()
    model.call.map(range(95))
    assert list(map(len, model.batches[1:])) == [10] * 9 + [5]
    with pytest.raises(ValueError, match="bad item -1"):
        model.call.map([1, -1, *range(1000, 2000)])
    assert not any(1100 in batch for batch in model.batches)
    with pytest.raises(inferry.InvalidRequestError, match="list of items"):
        model.call.map("text")


def test_a_map_of_costly_items_keeps_the_next_caller_waiting_for_one_batch():
    model = Gated(cost=lambda _: 10, max_batch_cost=30)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        mapped = thread.submit(model.call.map, range(100, 190))
        wait_until(lambda: model.call.stats().waiting)
        model.release(model.call.submit(1), mapped)
    assert 1 in model.batches[2]
    assert list(map(len, model.batches[1:])) == [3] * 30 + [1]


def test_timeouts_fire_while_the_model_is_busy_and_those_items_never_run():
    model = Gated()
    late, kept = model.call.submit(1, timeout=0.05), model.call.submit(2, timeout=60)
    for attempt in (
        lambda: model.call(3, timeout=0.02),
        lambda: asyncio.run(model.call.aio(4, timeout=0.02)),
        lambda: model.call.map([5, 6], timeout=0),
        late.result,
    ):
        with pytest.raises(TimeoutError):
            attempt()
    assert not model.first.done()
    assert model.release(kept) == [[2]]

    running = Gated(timeout=0.3)
    assert isinstance(running.first.exception(30), inferry.DeadlineError)
    running.release()
    assert running.call(1, timeout=30) == 2


def test_cancelled_items_never_run():
    model = Gated()
    future = model.call.submit(1)
    assert (future.cancel(), model.first.cancel()) == (True, False)

    async def cancel_tasks():
        tasks = [asyncio.create_task(call) for call in (model.call.aio(2), model.call.amap([3, 4]))]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        # The loop doesn't turn again until the model has gone on.
        return model.release(future, model.call.submit(5))

    assert asyncio.run(cancel_tasks()) == [[5]]
    assert model.call.stats().cancelled == 4


def test_only_the_guilty_items_fail_each_with_its_own_error():
    model, items = Gated(), [1, -2, 3, 4, 5, -6, 7]
    futures = [model.call.submit(item) for item in items]
    assert model.release(*futures)[0] == items
    outcomes = [str(future.exception() or future.result()) for future in futures]
    assert outcomes == ["2", "bad item -2", "6", "8", "10", "bad item -6", "14"]
    with pytest.raises(ValueError, match="bad item") as caught:
        model.call(-1)
    assert traceback.extract_tb(caught.tb)[-1].name == "checked"


def test_without_retries_an_item_runs_once():
    model = Gated(retry=False)
    futures = [model.call.submit(item) for item in (1, -2)]
    assert model.release(*futures) == [[1, -2]]
    assert all(isinstance(future.exception(), ValueError) for future in futures)


@pytest.mark.parametrize(
    "result", [[1], [1, 2, 3], None, "ab", {0: 0, 1: 1}, np.float32(1), torch.ones(2, 3).max(dim=1)]
)
def test_a_result_that_is_not_one_for_each_item_is_an_error(result):
    with pytest.raises(inferry.InferryError, match=r"for 2 items|for each item"):
        inferry.batched(lambda items: result).map([1, 2])


@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
)
def test_awkward_exceptions_reach_the_caller_and_spare_the_worker(error):
    @inferry.batched
    def awkward(items):
        if items == [0]:
            raise error
        return items

    with pytest.raises((inferry.WorkerError, RuntimeError)):
        asyncio.run(awkward.aio(0))
    assert awkward(1) == 1


@pytest.mark.parametrize("buffer", [np.zeros((1, 2)), torch.zeros(1, 2)])
def test_rows_do_not_change_when_the_model_reuses_its_buffer(buffer):
    @inferry.batched
    def fill(items):
        buffer[:] = items.pop()
        return buffer

    assert [row.tolist() for row in (fill(1), fill(2))] == [[1, 1], [2, 2]]


def test_a_coroutine_function_serves_loops_that_come_and_go():
    @inferry.batched
    async def double(items):
        await asyncio.sleep(0.001)
        return [item * 2 for item in items]

    async def many():
        return await asyncio.gather(*map(double.aio, range(50)))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: asyncio.run(many()), range(12)))
    assert results == [list(range(0, 100, 2))] * 12
    assert (double(1), double.__name__) == (2, "double")
    assert double.stats().mean_batch_size > 5


def test_a_loop_that_closed_with_a_call_in_flight_harms_no_one():
    model, loop = Gated(), asyncio.new_event_loop()
    waiting = model.call.aio(1)
    loop.run_until_complete(_step(waiting))
    loop.close()
    assert model.release(model.call.submit(2)) == [[1, 2]]
    waiting.close()


async def _step(coroutine):
    coroutine.send(None)


class Scaler:
    shared = inferry.batched(sorted)

    def __init__(self, factor):
        self.factor = factor

    @inferry.batched(max_batch_size=4)
    def scale(self, items):
        return [item * self.factor for item in items]

    def add_many(self, items):
        return [item + self.factor for item in items]

    add = inferry.batched(add_many)


def test_each_instance_has_its_own_queue_and_takes_its_threads_with_it():
    two, three = Scaler(2), Scaler(3)
    assert (two.scale(5), three.scale(5), copy.deepcopy(three).scale(1)) == (10, 15, 3)
    assert (Scaler(4).scale.submit(1).result(), two.shared(7)) == (4, 7)
    assert two.add(1) == 3
    assert two.scale.stats().completed == 1
    reference = weakref.ref(two)
    del two, three
    wait_until(lambda: gc.collect() >= 0 and reference() is None)
    wait_until(lambda: all(each.name != "inferry-scale" for each in threading.enumerate()))


def test_blocking_a_loop_warns_once_and_a_function_cannot_wait_for_itself():
    @inferry.batched
    def echo(items):
        return [echo(0) if item == "again" else item for item in items]

    async def block():
        return echo(1), echo(2)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert asyncio.run(block()) == (1, 2)
    assert [("await echo.aio" in str(w.message), w.filename) for w in caught] == [(True, __file__)]
    with pytest.raises(inferry.InvalidRequestError, match="calls itself"):
        echo("again")


def test_a_callback_that_would_stop_the_clock_is_refused():
    model, errors = Gated(), []

    def try_again(_):
        with pytest.raises(inferry.InvalidRequestError, match="callback") as caught:
            model.call(1)
        errors.append(caught.value)

    model.call.submit(1, timeout=0.2).add_done_callback(try_again)
    wait_until(lambda: errors)
    with pytest.raises(TimeoutError):
        model.call(2, timeout=0.01)
    model.release()


INTERRUPTED = """
import ctypes, threading, time
from concurrent.futures import ThreadPoolExecutor
import inferry

gate, ids = threading.Event(), {}
model = inferry.batched(lambda items: gate.wait(30) and items)
model.submit(0)
while not model.stats().running:
    time.sleep(0.005)

def call(item):
    ids[item] = threading.get_ident()
    return model(item)

with ThreadPoolExecutor(4) as threads:
    futures = []
    for item in range(1, 5):
        futures.append(threads.submit(call, item))
        while model.stats().waiting < item:
            time.sleep(0.005)
    time.sleep(0.05)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ids[2]), ctypes.py_object(OSError))
    gate.set()
print([future.exception() or future.result() for future in futures])
"""


def test_a_thread_that_is_interrupted_strands_no_other():
    # In a process of its own: under coverage, Python 3.11 spins until the exception is raised.
    printed = subprocess.check_output([sys.executable, "-c", INTERRUPTED], text=True, timeout=60)
    assert printed == "[1, OSError(), 3, 4]\n"


def test_a_failed_load_lets_go_of_its_half_built_model():
    copies, alive = weakref.WeakSet(), []

    @inferry.batched
    class Greedy:
        def __init__(self):
            alive.append(len(copies))
            copies.add(self)
            raise MemoryError

        def predict(self, items): ...

    with pytest.raises(inferry.LoadError):
        Greedy.start()
    wait_until(lambda: len(alive) > 1)
    Greedy.close()
    assert not any(alive)


def test_closing_answers_everyone():
    model = Gated()
    waiting = model.call.submit(1)
    waiting.add_done_callback(lambda _: model._gate.set())
    model.call.close()
    assert all("closed" in str(future.exception()) for future in (model.first, waiting))
    with pytest.raises(inferry.InferryError, match="closed"):
        model.call(1)


@pytest.mark.parametrize(
    "options",
    [{"max_batch_size": 0}, {"timeout": -1}, {"cost": len}, {"key": 3}, {"devices": ["cuda:0"]}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(inferry.InvalidRequestError, match=next(iter(options))):
        inferry.batched(len, **options)


def test_every_call_gets_one_right_answer_in_a_storm():
    @inferry.batched(max_batch_size=8, max_queue=40, key=lambda item: item % 3)
    def model(items):
        time.sleep(0.0005)
        return [checked(item) for item in items]

    def storm(seed):
        rng, calls = random.Random(seed), []
        for i in range(400):
            item = -i - 1 if rng.random() < 0.05 else i
            try:
                future = model.submit(item, timeout=rng.choice([None, 0.002]), priority=i % 2)
            except inferry.QueueFullError:
                time.sleep(0.003)
                continue
            if rng.random() < 0.1:
                future.cancel()
            calls.append((item, future))
        return calls

    def outcome(item, future):
        if future.cancelled():
            return "cancelled"
        if isinstance(future.exception(30), TimeoutError):
            return "timed_out"
        assert str(future.exception() or future.result()) in (f"bad item {item}", str(2 * item))
        return "failed" if item < 0 else "completed"

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        seen = Counter(outcome(*call) for calls in threads.map(storm, range(4)) for call in calls)
    stats = model.stats()
    assert seen == {name: getattr(stats, name) for name in seen}
    assert (len(seen), stats.waiting, stats.running) == (4, 0, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_afresh():
    model = Gated(timeout=60)
    waiting = model.call.submit(1)

    def in_child():
        model._gate.set()
        sys.exit((model.call(2), model.batches) != (4, [[0], [2]]))

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert model.release(waiting) == [[1]]


GEVENT = """
import gevent, gevent.monkey
{setup}
def sizes(items):
    gevent.monkey.get_original("time", "sleep")(0.05)  # like a model, it doesn't yield
    return [(item, len(items)) for item in items]
call = inferry.batched(sizes, workers={workers})
call.start()
greenlets = gevent.joinall([gevent.spawn(call, i) for i in range(20)], raise_error=True)
assert sorted(each.value[0] for each in greenlets) == list(range(20))
assert max(each.value[1] for each in greenlets) >= 10
assert call.submit(1).result() == call(1) == call.map([1])[0] == (1, 1)
assert isinstance(call.submit(1, timeout=0.01).exception(), TimeoutError)
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "setup",
    [
        "gevent.monkey.patch_all(); import inferry",
        "import inferry; inferry.batched; gevent.monkey.patch_all()",
        "import inferry",
    ],
)
def test_gevent(setup, workers):
    code = GEVENT.format(setup=setup, workers=workers)
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


def test_an_editor_knows_the_types():
    command = [sys.executable, "-m", "mypy", "--strict", Path(__file__).parent / "typed_usage.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_a_pair_of_columns_is_no_list_of_answers(caplog):
    columns = inferry.batched(lambda batch: (["a"] * len(batch), [0.5] * len(batch)), max_delay=0.1)
    with pytest.raises(inferry.InferryError, match=r"2 results for 1 items.*zip\(\*columns\)"):
        columns(1)
    columns.map([1, 2])
    assert "If the tuple holds columns" in caplog.text


def test_a_timeout_gives_its_value():
    slow = inferry.batched(lambda batch: time.sleep(0.3) or batch, timeout=0.05)
    with pytest.raises(inferry.DeadlineError, match=r"within the timeout of 0\.05 s"):
        slow(1)
