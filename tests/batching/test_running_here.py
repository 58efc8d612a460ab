"""An idle encoder runs a lone call on its caller's thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import inferry
from inferry.batching.decorator import batcher_of


def started(model):
    function = inferry.batched(model, max_batch_size=4, cost=float, max_batch_cost=10)
    function.start()
    return function, batcher_of(function).map_here


def test_only_one_batch_on_a_plain_thread_of_an_open_function():
    function, here = started(lambda items: [threading.get_ident()] * len(items))

    async def on_a_loop():
        return here([1])

    assert here([4, 6]) == [threading.get_ident()] * 2
    assert [here([]), here([1] * 5), here([5, 6]), asyncio.run(on_a_loop())] == [None] * 4
    assert (function.stats().completed, function.stats().batch_sizes) == (2, {2: 1})
    function.close()
    assert here([1]) is None


def test_the_model_still_runs_one_batch_at_a_time():
    running, has_begun, may_end = threading.Lock(), threading.Event(), threading.Event()

    def model(items):
        assert running.acquire(blocking=False)
        has_begun.set()
        may_end.wait()
        running.release()
        return [1 / item for item in items]

    function, here = started(model)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(here, [0])
        has_begun.wait()
        second = pool.submit(here, [1]).result()
        queued = function.submit(2)
        ended_early = queued in wait([queued], timeout=0.1).done
        may_end.set()
    assert (second, ended_early, queued.result()) == (None, False, 0.5)
    with pytest.raises(ZeroDivisionError):
        first.result()
    assert here([4]) == [0.25]
    assert (function.stats().completed, function.stats().failed) == (2, 1)
