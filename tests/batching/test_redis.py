"""Callers and workers in different processes, with a real Redis between them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import msgspec
import numpy as np
import pytest
import redis
from real_triton import free_ports
from skips import need
from support import INFERRY, wait_until

import inferry
from inferry.batching.redis import messages
from inferry.compat.service_streamer import RedisStreamer

APP = """
import json, os, time
import flask, inferry

class Odd(Exception): pass

@inferry.batched(broker=os.environ["BROKER"], **json.loads(os.environ["OPTIONS"]))
def predict(items):
    texts = [item for item in items if isinstance(item, str)]
    with open(os.environ["JOURNAL"], "a") as journal:
        print(json.dumps(texts), file=journal)
    while "hold" in texts and not os.path.exists(os.environ["JOURNAL"] + ".open"):
        time.sleep(0.01)
    for text, error in (("bad", ValueError), ("odd", Odd)):
        if text in texts:
            raise error(text)
    facts = [len(items), os.getpid()]
    return [object() if str(item) == "object" else [item, *facts] for item in items]

web = flask.Flask(__name__)
web.get("/<text>")(lambda text: [*predict(text), os.getpid()])
"""
STREAMER = """
import sys
from inferry.compat.service_streamer import ManagedModel, RedisWorker, run_redis_workers_forever

class Model(ManagedModel):
    def init_model(self, suffix):
        self.suffix = suffix
    def predict(self, batch):
        return [text + self.suffix for text in batch]

if __name__ == "__main__":
    where = {"redis_broker": sys.argv[1], "prefix": sys.argv[2], "model_init_args": [sys.argv[2]]}
    if sys.argv[2] == "!":
        run_redis_workers_forever(Model, 64, 0.1, worker_num=2, **where)
    RedisWorker(Model, 64, **where).run_forever()
"""


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack, (self.port,) = folder, stack, free_ports(1)
        self.url, self.journal = f"redis://:secret@127.0.0.1:{self.port}", folder / "journal"
        self.redis = redis.Redis.from_url(self.url)
        (folder / "app.py").write_text(APP)
        self.journal.touch()
        self.start_redis()

    def spawn(self, *command, **options):
        variables = {
            "BROKER": self.url,
            "JOURNAL": str(self.journal),
            "OPTIONS": json.dumps(options),
        }
        process = subprocess.Popen(
            command, cwd=self.folder, env=os.environ | variables, stdout=subprocess.PIPE
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def start_redis(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", "secret"]
        self.server = self.spawn("redis-server", *flags, "--save", "")
        while b"Ready" not in (line := self.server.stdout.readline()):
            assert line

    def worker(self, **options):
        process = self.spawn(*INFERRY, "worker", "app.py:predict", **options)
        assert b"secret" not in (line := process.stdout.readline())
        assert b"Taking" in line
        return process

    def caller(self, name="predict", **options):
        function = inferry.batched(lambda _: [], broker=f"{self.url}#{name}", **options)
        self.stack.callback(function.close)
        return function

    def batches(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines()]

    def release(self):
        self.journal.with_suffix(".open").touch()

    def queued(self, name="predict"):
        return self.redis.xlen(f"inferry:1:{{{name}}}:items")


@pytest.fixture
def rig(tmp_path):
    need("redis-server")
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


def test_every_way_of_calling_and_of_failing(rig):
    worker, predict = rig.worker(), rig.caller()
    array = np.arange(6, dtype=np.float16).reshape(2, 3).T
    np.testing.assert_array_equal(predict({"x": array})[0]["x"], array, strict=True)
    assert asyncio.run(predict.aio(b"\xff"))[0] == b"\xff"
    assert [each[0] for each in predict.map(range(2000))] == list(range(2000))
    held = predict.submit("hold")
    wait_until(lambda: ["hold"] in rig.batches())
    good, bad, odd, unfit = map(predict.submit, ("good", "bad", "odd", "object"))
    wait_until(lambda: rig.queued() == 5)
    worker.terminate()  # it answers what it has
    rig.release()
    assert (held.result()[0], worker.wait(30)) == ("hold", 0)
    rig.worker()
    assert good.result()[0] == "good"
    assert (type(bad.exception()), "app.py" in str(bad.exception().__cause__)) == (ValueError, True)
    assert (type(odd.exception()), str(odd.exception())) == (inferry.WorkerError, "Odd: odd")
    assert "result can't go through Redis" in str(unfit.exception())
    with pytest.raises(inferry.InvalidRequestError, match="item can't go through Redis"):
        predict(np.array([object()]))
    assert rig.queued() == 0


@pytest.mark.parametrize("worker_class", ["sync", "gevent"])
def test_four_gunicorn_processes_make_one_batch(rig, worker_class):
    rig.worker(max_delay=30, max_batch_size=4)
    (port,) = free_ports(1)
    flags = ["-b", f"127.0.0.1:{port}", "-w", "4", "-k", worker_class, "--worker-connections=1"]
    web = rig.spawn(sys.executable, "-m", "gunicorn", *flags, "--graceful-timeout=1", "app:web")
    rig.stack.callback(lambda: (web.terminate(), web.wait()))

    def ask(text):
        with suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/{text}", timeout=60, trust_env=False).json()

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda text: wait_until(lambda: ask(text)), "abcd"))
    assert [answer[:2] for answer in answers] == [[text, 4] for text in "abcd"]
    assert len({answer[3] for answer in answers}) == 4


def test_a_dead_workers_items_are_taken_over_and_a_slow_ones_are_not(rig):
    predict, first = rig.caller(), rig.worker()
    held = predict.submit("hold")
    wait_until(rig.batches)
    second = rig.worker()
    time.sleep(7)  # longer than a claim lasts
    assert rig.batches() == [["hold"]]
    first.kill()
    first.wait()
    rig.release()
    assert held.result(30) == ["hold", 1, second.pid]


@pytest.mark.parametrize(("retry", "deliveries"), [(False, 1), (True, 3)])
def test_an_item_that_workers_died_with_is_given_up(rig, retry, deliveries):
    doomed, key = rig.caller().submit("doomed"), "inferry:1:{predict}:items"
    wait_until(rig.queued)
    rig.redis.xgroup_create(key, "workers", "0")
    ((entry, _),) = rig.redis.xrange(key)
    rig.redis.xreadgroup("workers", "dead", {key: ">"})
    rig.redis.xclaim(key, "workers", "dead", 0, [entry], idle=60_000, retrycount=deliveries)
    rig.worker(retry=retry)
    assert "died with this item" in str(doomed.exception(30))
    assert rig.batches() == []


def test_a_restart_of_redis(rig):
    rig.worker()
    predict = rig.caller()
    held = predict.submit("hold")
    wait_until(rig.batches)
    rig.server.send_signal(signal.SIGKILL)
    for error in (held.exception(30), predict.submit("meanwhile").exception(30)):
        assert (error.status, "Redis at 127.0.0.1" in str(error)) == (503, True)
        assert "secret" not in str(error)
    with pytest.raises(inferry.LoadError):
        predict.start()
    rig.release()
    rig.start_redis()
    assert predict("after")[0] == "after"


def test_queues_are_bounded_and_everything_expires(rig):
    predict, other = rig.caller(max_queue=2), rig.caller(max_queue=2)
    late, gone = predict.submit("late", timeout=1), other.submit("gone")
    wait_until(lambda: rig.queued() == 2)
    with pytest.raises(inferry.QueueFullError, match="in Redis"):
        predict("extra")
    assert 60 < rig.redis.ttl("inferry:1:{predict}:items") <= 120
    other.close()
    assert (type(late.exception()), gone.exception().status) == (inferry.DeadlineError, 503)
    wait_until(lambda: rig.queued() == 0)
    # What a caller that was killed leaves behind, and what is no item at all.
    for value, seconds in (("stale", 0), ("unread", 60)):
        item = messages.Item("dead", 0, seconds, 0, messages.encode(value, "item"))
        rig.redis.xadd("inferry:1:{predict}:items", {"item": msgspec.msgpack.encode(item)})
    rig.redis.xadd("inferry:1:{predict}:items", {"item": b"\x80\x04pickle"})
    rig.worker()
    wait_until(lambda: rig.queued() == 0)
    assert rig.batches() == [["unread"]]
    assert 0 < rig.redis.ttl("inferry:1:{predict}:answers:dead") <= 60


def test_service_streamers_redis_classes(rig):
    (rig.folder / "work.py").write_text(STREAMER)
    for prefix in "!?":
        rig.spawn(sys.executable, "work.py", rig.url.removeprefix("redis://"), prefix)
    for prefix in "!?":
        streamer = RedisStreamer(rig.url, prefix)
        texts = list(map(str, range(300)))
        assert streamer.submit(texts).result(60) == [text + prefix for text in texts]
        assert streamer.predict([]) == []


@hypothesis.given(
    hnp.arrays(
        hnp.floating_dtypes() | hnp.integer_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_come_back(array):
    (found,) = messages.decode(messages.encode([array], "item"))
    np.testing.assert_array_equal(found, array, strict=True)


dtypes = st.sampled_from(["<f4", "|O8", "<U0", "<f3", "<U999999999", "f4,O"])
arrays = st.tuples(dtypes, st.lists(st.integers(-2, 2**63 - 1), max_size=3), st.binary(max_size=8))


@hypothesis.given(st.integers(0, 2), arrays.map(msgspec.msgpack.encode) | st.binary())
def test_any_extension_is_a_plain_array_or_a_refusal(code, content):
    try:
        found = messages.decode(msgspec.msgpack.encode(msgspec.msgpack.Ext(code, content)))
    except inferry.InvalidRequestError as error:
        found = error
    assert "malformed" in str(found) or (found.nbytes <= 8 and not found.dtype.hasobject)


@pytest.mark.parametrize("dtype", ["<U1", ">U1"])
def test_an_array_of_text_holds_only_unicode(dtype):
    last = np.array(["\U0010ffff"], dtype)
    assert messages.decode(messages.encode(last, "item")).tolist() == last.tolist()
    with pytest.raises(inferry.InvalidRequestError, match="isn't Unicode"):
        messages.decode(messages.encode(np.frombuffer(b"\xff" * 4, dtype), "item"))


def test_callers_and_workers_leave_a_primary_that_has_been_demoted(rig):
    def connections():
        return {each["id"] for each in rig.redis.client_list()} - {str(rig.redis.client_id())}

    rig.worker()
    wait_until(lambda: rig.redis.ttl("inferry:1:{predict}:items") > 0)  # even an idle one expires
    predict = rig.caller()
    assert predict("before")[0] == "before"
    old = connections()
    rig.redis.replicaof("127.0.0.1", free_ports(1)[0])
    assert predict.submit("meanwhile").exception(30).status == 503
    wait_until(lambda: not old & connections())
    rig.redis.replicaof("no", "one")
    wait_until(lambda: not predict.submit("after").exception(30))
