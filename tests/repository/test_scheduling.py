"""Batches, queues, failures, sequences and ensembles, seen from a client."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import zoo
from clients import floats, inferry_serving
from support import wait_until
from tritonclient.utils import InferenceServerException

GATE, POISON, CRASH, REFUSE, HANG = -5, -1, -2, -3, -4


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("scheduling")


@pytest.fixture(scope="module")
def server(place):
    root = place / "models"

    def scale(name, batching="", config=zoo.SCALE, **settings):
        files = {"journal": place / f"{name}.log", "gate": place / f"{name}.gate"}
        config = f"max_batch_size: 4 {config} dynamic_batching {{ {batching} }}"
        zoo.python(root, name, "scale", config, **files, **settings)

    scale("batch", inferry__worker_timeout=3, fails_if=place / "broken")
    scale("once", inferry__retry="false")
    scale("patient", "preferred_batch_size: [2, 4] max_queue_delay_microseconds: 30000000")
    scale("padded", inferry__pad="x=9", inferry__trim="y=x")
    scale(
        "ranked",
        """priority_levels: 3 default_priority_level: 2
        default_queue_policy { allow_timeout_override: true max_queue_size: 5 }
        priority_queue_policy { key: 3
            value { timeout_action: DELAY allow_timeout_override: true } }""",
    )
    zoo.python(root, "count", "count", zoo.COUNT, journal=place / "count.log", pause=0.01)
    slots = "sequence_batching { max_sequence_idle_microseconds: 1500000 }"
    zoo.python(root, "slots", "slot", f"max_batch_size: 2 {zoo.XY} {slots}")
    state = """state { input_name: "total" output_name: "next_total" data_type: TYPE_FP32 dims: [-1]
        initial_state { data_type: TYPE_FP32 dims: [1] data_file: "start" } }
        max_sequence_idle_microseconds: 60000000"""
    config = (
        f"max_batch_size: 3 {zoo.XY} sequence_batching {{ {state} }} instance_group {{ count: 2 }}"
    )
    made = zoo.python(root, "carry", "carry", config)
    (made / "initial_state").mkdir()
    (made / "initial_state" / "start").write_bytes(floats(100).tobytes())
    rnn = """(float[N, 1] x, float[N, 1] total, int32[N] start) => (float[N, 1] y, float[N, 1] next)
        { y = Add(x, total) next = Identity(y) }"""
    state = "state { input_name: 'total' output_name: 'next' data_type: TYPE_FP32 dims: [1] }"
    start = zoo.control("start", "START", "int32_false_true: [0, 1]")
    zoo.onnx_model(
        root,
        "rnn",
        rnn,
        f"sequence_batching {{ oldest {{}} {state} {start} }}",
    )
    both = [zoo.step("batch", {"x": "x"}, {"y": "y"}), zoo.step("once", {"x": "x"}, {"y": "z"})]
    zoo.ensemble(root, "both", "max_batch_size: 4" + zoo.XY + zoo.tensor("output", "z"), *both)
    zoo.onnx_model(root, "square", "(int32[N, 1] i) => (int32[N, 1] j) { j = Mul(i, i) }")
    config = zoo.tensor("input", "x", "INT32", [1]) + zoo.tensor("output", "j", "INT32", [1])
    steps = [zoo.step("square", {"i": "i"}, {"j": "j"}), zoo.step("count", {"x": "x"}, {"i": "i"})]
    zoo.ensemble(root, "squares", config, *steps)
    with inferry_serving(root) as clients:
        yield clients


class Held:
    """Requests that gather while their model is busy."""

    def __init__(self, server, model, journal):
        self.server, self.model, self.journal = server, model, journal

    def send(self, *rows, **options):
        before = self.waiting()
        wait = self.server.send(self.model, {"x": np.array(rows, np.float32)}, **options)
        wait_until(lambda: self.waiting() > before)
        return wait

    def waiting(self):
        return self.server.metric("nv_inference_pending_request_count", model=self.model)

    def batches(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines()][1:]


@pytest.fixture
def busy(server, place):
    @contextmanager
    def hold(model):
        gate, journal = place / f"{model}.gate", place / f"{model}.log"
        gate.unlink(missing_ok=True)
        journal.write_text("")
        first = server.send(model, {"x": floats(GATE)})
        wait_until(journal.read_text)
        try:
            yield Held(server, model, journal)
        finally:
            gate.touch()
            first()

    return hold


def ys(waits):
    results = [wait() for wait in waits]
    return [r.message() if isinstance(r, Exception) else r.as_numpy("y").tolist() for r in results]


def test_requests_gather_while_the_model_is_busy(busy):
    with busy("batch") as held:
        waits = [held.send([1]), held.send([2, 2]), held.send([3], [4]), held.send([5], [6])]
    assert ys(waits) == [[[1]], [[2, 2]], [[3], [4]], [[5], [6]]]
    assert held.batches() == [[[1], [3, 4]], [[2, 2]], [[5, 6]]]


def test_a_preferred_size_ends_the_wait(server):
    first = server.send("patient", {"x": floats(1)})
    wait_until(lambda: server.metric("nv_inference_pending_request_count", model="patient"))
    assert ys([server.send("patient", {"x": floats(2)}), first]) == [[[2]], [[1]]]
    assert server.metric("nv_inference_exec_count", model="patient") == 1


def test_a_large_request_is_split(server, place):
    (place / "batch.log").write_text("")
    x = np.arange(10, dtype=np.float32)[:, None]
    assert server.y("batch", x) == x.tolist()
    sizes = [len(json.loads(line)[0]) for line in (place / "batch.log").read_text().splitlines()]
    assert sizes == [4, 4, 2]


def test_padding_and_trimming(busy):
    with busy("padded") as held:
        waits = [held.send([1]), held.send([2, 2, 2]), held.send([3, 3])]
    assert ys(waits) == [[[1]], [[2, 2, 2]], [[3, 3]]]
    assert held.batches() == [[[1, 9, 9], [2, 2, 2], [3, 3, 9]]]


def test_priorities_timeouts_and_the_queues_size(busy, server):
    with busy("ranked") as held:
        waits = [held.send([1], priority=3, timeout=1000), held.send([2], priority=3)]
        waits += [held.send([3]), held.send([4], priority=1), held.send([5], priority=99)]
        with pytest.raises(InferenceServerException, match=r"503.*timeout expired"):
            server.y("ranked", floats(6), over="http", timeout=50_000)  # the model is still busy
        waits += [held.send([7]) for _ in range(3)]
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*max_queue_size is 5"):
            server.y("ranked", floats(8))
    ys(waits)
    assert [x for batch in held.batches() for (x,) in batch] == [4, 3, 5, 7, 7, 7, 2, 1]
    assert server.metric("nv_inference_request_failure", model="ranked", reason="REJECTED") == 2


def test_a_cancelled_request_never_reaches_the_model(busy):
    with busy("batch") as held:
        kept, cancelled = held.send([1]), held.send([2])
        cancelled.cancel()
        wait_until(lambda: held.waiting() == 1)
    assert ys([kept]) == [[[1]]]
    assert held.batches() == [[[1]]]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (POISON, "ValueError: poisoned"),
        (CRASH, "The worker of 'batch' exited with status 3."),
        (REFUSE, "no"),
    ],
)
def test_a_failure_stays_with_its_request(busy, bad, message):
    with busy("batch") as held:
        waits = [held.send([x]) for x in (1, 2, bad, 4)]
    assert ys(waits) == [[[1]], [[2]], message, [[4]]]
    assert (len(held.batches()) == 1) == (bad == REFUSE)


@pytest.mark.parametrize(("bad", "cause"), [(POISON, "poisoned"), (CRASH, "status 3")])
def test_retries_can_be_turned_off(busy, server, bad, cause):
    with busy("once") as held:
        waits = [held.send([1]), held.send([bad])]
    assert all(cause in message for message in ys(waits))
    assert server.y("once", floats(5)) == [[5]]
    assert held.batches() == [[[1], [bad]], [[5]]]


def test_a_hung_worker_is_replaced(server):
    with pytest.raises(InferenceServerException, match="gave no answer in 3 s"):
        server.y("batch", floats(HANG))
    assert server.y("batch", floats(1)) == [[1]]


def test_health_tells_of_a_worker_that_cannot_be_replaced(server, place):
    (place / "broken").touch()
    os.kill(server.infer("batch", {"x": floats(1)}).as_numpy("pid").item(), signal.SIGKILL)
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*no worker"):
        server.y("batch", floats(1))
    assert not any(
        [server.http.is_server_ready(), *map(server.http.is_model_ready, ("batch", "both"))]
    )
    (place / "broken").unlink()
    wait_until(server.http.is_server_ready)
    assert server.y("batch", floats(1)) == [[1]]


def test_independent_steps_run_side_by_side(server, place):
    for name in ("batch", "once"):
        (place / f"{name}.gate").unlink(missing_ok=True)
        (place / f"{name}.log").write_text("")
    wait = server.send("both", {"x": floats(GATE)})
    wait_until(lambda: all((place / f"{name}.log").read_text() for name in ("batch", "once")))
    for name in ("batch", "once"):
        (place / f"{name}.gate").touch()
    assert wait().as_numpy("z").item() == GATE


def test_an_ensemble_runs_its_tail_for_each_response_of_a_decoupled_step(server):
    events = server.raw.post("/v2/models/squares/generate_stream", json={"x": 4}).text.split(
        "data: "
    )
    assert [json.loads(event)["j"] for event in events[1:]] == [0, 1, 4, 9]


def test_a_decoupled_model_hears_that_its_client_has_left(server, place):
    with server.raw.stream("POST", "/v2/models/count/generate_stream", json={"x": 10**6}) as reply:
        next(reply.iter_lines())
    assert wait_until(lambda: "cancelled" in (place / "count.log").read_text())


@pytest.mark.parametrize(("model", "start"), [("carry", 100), ("rnn", 0)])
def test_more_sequences_than_seats_each_keep_their_state(server, model, start):
    def run(identity):
        values = np.random.default_rng(identity).integers(9, size=20).tolist()
        totals = []
        for i, value in enumerate(values):
            flags = {"sequence_start": i == 0, "sequence_end": i == 19}
            totals += server.y(model, floats(value), sequence_id=f"s{identity}", **flags)[0]
        return totals == (start + np.cumsum(values)).tolist()

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(run, range(24)))


def test_sequences_keep_their_slots_until_they_end_expire_or_crash(server):
    def slot(identity, x=0, **flags):
        return server.y("slots", floats(x), sequence_id=identity, **flags)[0][0]

    assert [slot(1, sequence_start=True), slot(2, sequence_start=True), slot(2), slot(1)] == [
        0,
        1,
        1,
        0,
    ]
    third = server.send("slots", {"x": floats(0)}, sequence_id=3, sequence_start=True)
    assert slot(2, sequence_end=True) == 1
    assert third().as_numpy("y")[0, 0] == 1
    time.sleep(1.6)
    with pytest.raises(InferenceServerException, match="no live sequence 1"):
        slot(1)
    slot(4, sequence_start=True)
    with pytest.raises(InferenceServerException, match="status 3"):
        slot(5, CRASH, sequence_start=True)
    with pytest.raises(InferenceServerException, match="no live sequence 4"):
        slot(4)
    assert slot(6, sequence_start=True) == 0
