import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest
from worker_models import Managed, Obedient, hang, pid

import inferry
from inferry.compat.service_streamer import Streamer, ThreadedStreamer


def upper(batch):
    return [text.upper() for text in batch if text != "drop"]


@pytest.mark.parametrize("kind", [ThreadedStreamer, Streamer])
def test_the_calls_that_programs_make(kind):
    streamer = kind(upper, batch_size=4, max_latency=3600)  # a bound, and no wait
    assert streamer.predict(["a"]) == ["A"]
    assert streamer.predict([]) == []
    texts = [f"t{i}" for i in range(100)]
    future = streamer.submit(texts)
    assert future.result() == future.result(timeout=0) == upper(texts)
    assert future.done()
    assert asyncio.run(streamer.apredict(("a", "b"))) == ["A", "B"]

    with pytest.raises(AttributeError):
        streamer.predict([None])
    with pytest.raises(inferry.InferryError, match="1 results for 2 items"):
        streamer.predict(["drop", "a"])
    assert streamer.predict(["alive"]) == ["ALIVE"]
    streamer.destroy_workers()
    with pytest.raises(inferry.InferryError, match="closed"):
        streamer.predict(["a"])


def test_managed_models_get_their_arguments_and_gpus():
    streamer = Streamer(Managed, 1, 0.1, 2, (3, 5), ["<"], {"suffix": ">"}, True, "fork")
    assert set(streamer.predict(["a"] * 8)) == {"<a> on 3=3", "<a> on 5=5"}
    streamer.destroy_workers()


def test_timeouts():
    gate = threading.Event()
    streamer = ThreadedStreamer(lambda batch: gate.wait(30) and batch, 4, worker_timeout=0.05)
    future = streamer.submit([1])
    for attempt in (lambda: streamer.predict([2]), lambda: future.result(0.05)):
        with pytest.raises(TimeoutError):
            attempt()
    time.sleep(0.05)
    gate.set()
    assert future.result() == [1]


def test_worker_timeout_ends_only_a_batch_that_no_one_waits_for():
    streamer = Streamer(Obedient().predict, 1, wait_for_worker_ready=True, worker_timeout=0.3)
    [first] = streamer.submit([lambda _: time.sleep(0.8) or os.getpid()]).result(30)
    with pytest.raises(TimeoutError):
        streamer.predict([hang])
    assert streamer.submit([pid]).result(30) != [first]
    assert ThreadedStreamer(upper, 1, worker_timeout=None).predict(["a"]) == ["A"]


GUARDED = """
import threading
from inferry.compat.service_streamer import Streamer

LOCK = threading.Lock()

class Item: ...

def predict(batch):
    with LOCK:
        return [Item() if isinstance(item, Item) else None for item in batch]

if __name__ == "__main__":
    assert type(Streamer(predict, 4).predict([Item()])[0]) is Item
"""


def test_a_script_whose_globals_cannot_be_sent_is_run_again_in_the_worker(tmp_path):
    (tmp_path / "script.py").write_text(GUARDED)
    assert subprocess.run([sys.executable, tmp_path / "script.py"], timeout=60).returncode == 0


def test_blocking_a_loop_names_apredict():
    async def handler():
        return ThreadedStreamer(upper, 4).predict(["a"])

    with pytest.warns(RuntimeWarning, match="apredict"):
        assert asyncio.run(handler()) == ["A"]


def test_a_streamer_made_at_import_beside_its_model_starts_no_workers_in_its_workers(tmp_path):
    (tmp_path / "app.py").write_text(
        "import psutil\n"
        "from inferry.compat.service_streamer import Streamer\n"
        "def children(batch): return [len(psutil.Process().children())]\n"
        "streamer = Streamer(children, 1, wait_for_worker_ready=True)\n"
    )
    command = [sys.executable, "-c", "import app; print(app.streamer.predict([0]))"]
    assert subprocess.check_output(command, cwd=tmp_path, timeout=60) == b"[0]\n"
