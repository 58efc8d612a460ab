"""Weights, labels and a shadow, changed while tritonclient keeps sending."""

import asyncio
import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import zoo
from clients import Clients, floats, inferry_serving
from hypothesis import given
from hypothesis import strategies as st
from support import wait_until
from tritonclient.utils import InferenceServerException

import inferry
from inferry.core import limits
from inferry.core.inference import Request
from inferry.repository.building import BuildOptions
from inferry.repository.config.report import ConfigError
from inferry.repository.rollout.plan import Rollout, read_rollout
from inferry.repository.rollout.shadow import Shadow, ShadowCounts, difference
from inferry.repository.standalone import serve_runtime
from inferry.tools.check import check

ONES = floats(1, 1, 1, 1)
NEVER_READY = """import time
class TritonPythonModel:
    def execute(self, requests):
        time.sleep(600)
"""


def write(folder, text):
    (folder / ".new").write_text(text)
    (folder / ".new").rename(folder / "rollout.toml")


def multiples(root, name, rollout, factors=(1, 2, 3), config=None):
    """Unless it is told otherwise, each version multiplies by its own number."""
    for version, factor in enumerate(factors, 1):
        folder = zoo.onnx_model(root, name, zoo.times(factor), config, version)
    write(folder, rollout)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("rollout")
    multiples(root, "split", "[weights]\n1 = 90\n2 = 10\n[labels]\nstable = 1\nnext = 3")
    multiples(root, "moving", "[weights]\n1 = 1\n2 = 0\n3 = 0\n[labels]\nstable = 1")
    multiples(root, "watched", "[weights]\n1 = 1\n[shadow]\nversion = 2", (4, 4.0001, 5))
    multiples(root, "member", "[weights]\n1 = 1\n2 = 0")
    multiples(root, "guarded", "[weights]\n1 = 1")
    (multiples(root, "unloadable", "[shadow]\nversion = 3") / "3/model.onnx").write_text("no")
    config = "max_batch_size: 4 response_cache { enable: true }" + zoo.XY
    zoo.ensemble(root, "cached", config, zoo.step("member", {"x": "x"}, {"y": "y"}))

    stuck = zoo.folder(root, "stuck", zoo.XY.replace("[-1]", "[-1, 4]"), (1, 2))
    zoo.graph(stuck / "1/model.onnx", zoo.times(1))
    (stuck / "2/model.py").write_text(NEVER_READY)
    write(stuck, "[shadow]\nversion = 2")

    state = 'state { input_name: "total" output_name: "next" data_type: TYPE_FP32 dims: [1] }'
    config = zoo.XY.replace("[-1]", "[1]") + "max_batch_size: 32 sequence_batching {"
    config += f"oldest {{}} max_sequence_idle_microseconds: 600000000 {state} }}"
    for version in (1, 2):
        text = f"""(float[N,1] x, float[N,1] total) => (float[N,1] y, float[N,1] next)
            <float k = {{{version}}}> {{ next = Add(x, total) y = Mul(next, k) }}"""
        zoo.onnx_model(root, "sums", text, config, version)
    write(root / "sums", "[weights]\n1 = 1\n2 = 1\n[labels]\nold = 1\nnew = 2")

    flags = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
    with inferry_serving(root, *flags, "--cache-config=local,size=100000") as clients:
        clients.root = root
        yield clients


def total(server, name, **labels):
    return server.served.metric(f"inferry_{name}", **labels)


def roll(server, model, text, until, **labels):
    """Writes the rollout, and waits for a metric to be 1 or more."""
    write(server.root / model, text)
    wait_until(lambda: total(server, until, model=model, **labels) >= 1, 120)


def answering(server, model, over="grpc", **options):
    """The version that answered, which its answer and its number must agree on."""
    result = server.infer(model, {"x": ONES}, over, **options)
    said = result.get_response()
    version = int(said["model_version"] if over == "http" else said.model_version)
    assert result.as_numpy("y").tolist() == [[version] * 4]
    return version


def test_versions_share_requests_by_their_weights(server):
    counts = Counter(answering(server, "split", x) for x in ("grpc", "http") for _ in range(150))
    assert counts.keys() == {1, 2}
    assert abs(counts[2] - 30) < 6 * math.sqrt(300 * 0.1 * 0.9)
    shares = [total(server, "version_share", model="split", version=x) for x in "123"]
    assert shares == [0.9, 0.1, 0]
    assert {answering(server, "split", model_version="2") for _ in range(20)} == {2}


def test_a_label_stands_wherever_a_version_does(server):
    for over in ("grpc", "http"):
        assert answering(server, "split", over, model_version="next") == 3
        assert getattr(server, over).is_model_ready("split", "next")
    assert server.http.get_model_metadata("split", "next")["versions"] == ["3"]
    assert server.http.get_inference_statistics("split", "next")["model_stats"][0]["version"] == "3"
    rows, raw = ONES.tolist(), server.raw
    answer = raw.post("/v1/models/split/labels/next:predict", json={"instances": rows}).json()
    assert answer == {"predictions": [[3] * 4]}
    (status,) = raw.get("/v1/models/split/labels/next").json()["model_version_status"]
    assert status["version"] == "3"
    assert raw.post("/predictions/split/next", json=rows[0]).json() == [3] * 4
    with pytest.raises(InferenceServerException, match="It has: 1, 2, 3, stable, next"):
        answering(server, "split", model_version="stabel")


def test_metadata_is_always_that_of_the_heaviest_version(server):
    pages = (server.raw.get("/v1/models/split/metadata").json() for _ in range(60))
    assert {page["model_spec"]["version"] for page in pages} == {"1"}


@contextmanager
def load_on(server, model):
    """Yields the count of answers, by what was asked for and the version that gave them."""
    counts, done = Counter(), threading.Event()

    def send(over, label):
        with closing(Clients(*server.addresses.values())) as own:
            while not done.is_set():
                counts[over, label, answering(own, model, over, model_version=label)] += 1

    with ThreadPoolExecutor() as pool:
        senders = [
            pool.submit(send, x, label) for x in ("grpc", "http") for label in ("", "stable")
        ]
        try:
            yield counts
        finally:
            done.set()
            for sender in senders:
                sender.result()


def test_no_request_fails_and_nothing_reloads_while_the_rollout_changes(server):
    def step(text, *expected):
        before = Counter(dict(counts))
        write(server.root / "moving", text)
        keys = [(over, *each) for over in ("grpc", "http") for each in expected]
        wait_until(lambda: all(counts[key] > before[key] + 10 for key in keys), 120)

    with load_on(server, "moving") as counts:
        step("[weights]\n1 = 1\n2 = 1\n[labels]\nstable = 1\n[shadow]\nversion = 3", ("", 2))
        step("[weights]\n1 = 0\n2 = 1\n[labels]\nstable = 2\n[shadow]\nversion = 3", ("stable", 2))
        assert not any(version == 3 for *_, version in list(counts))
        step("[weights]\n1 = 0\n2 = 0\n3 = 1\n[labels]\nstable = 3", ("", 3), ("stable", 3))
        assert total(server, "model_loads_total", model="moving") == 3
        step("[weights]\n2 = 1\n[labels]\nstable = 2", ("", 2), ("stable", 2))  # unloads two
        step("[weights]\n1 = 1\n[labels]\nstable = 1", ("", 1), ("stable", 1))
    assert total(server, "shadow_requests_total", model="moving", outcome="different") > 0
    assert server.http.get_model_metadata("moving")["versions"] == ["1"]


def test_a_sequence_stays_on_its_version(server):
    def send(identity, **options):
        result = server.infer("sums", {"x": floats(1)}, sequence_id=identity, **options)
        return int(result.get_response().model_version), result.as_numpy("y").item()

    versions = {each: send(each, sequence_start=True)[0] for each in range(1, 29)}
    assert set(versions.values()) == {1, 2}
    # The same id is another sequence under each label.
    for label in ("old", "new"):
        send(99, sequence_start=True, model_version=label)
    changes = (
        "[weights]\n1 = 1\n2 = 0\n[labels]\nold = 2\nnew = 1",
        "[weights]\n2 = 1\n[labels]\nold = 2\nnew = 2",
    )
    for count, text in enumerate(changes, 2):
        roll(server, "sums", text, "version_share", version=str(count - 1))
        assert {x: send(x) for x in versions} == {x: (v, v * count) for x, v in versions.items()}
        assert [send(99, model_version=x) for x in ("old", "new")] == [(1, count), (2, 2 * count)]
    again = next(each for each, version in versions.items() if version == 1)
    assert [send(again, sequence_start=True), send(again)] == [(2, 2), (2, 4)]


def test_a_shadows_differences_are_a_metric(server):
    def copies(version, outcome):
        labels = {"model": "watched", "version": version, "outcome": outcome}
        return total(server, "shadow_requests_total", **labels)

    def send_five(version, outcome):
        server.y("watched", ONES, model_version="1")  # which isn't copied
        assert [server.y("watched", ONES) for _ in range(5)] == [[[4] * 4]] * 5
        wait_until(lambda: copies(version, outcome) == 5)

    send_five("2", "same")
    write(server.root / "watched", "[weights]\n1 = 1\n[shadow]\nversion = 3")
    wait_until(lambda: server.grpc.is_model_ready("watched", "3"), 120)
    send_five("3", "different")
    labels = {"model": "watched", "version": "3", "output": "y"}
    assert total(server, "shadow_difference_sum", **labels) == pytest.approx(5 * 0.2)
    buckets = [total(server, "shadow_difference_bucket", **labels, le=x) for x in ("0.1", "0.5")]
    assert (buckets, copies("2", "different"), copies("3", "same")) == ([0, 5], 0, 0)


def test_a_shadow_that_hangs_holds_up_nobody(server):
    assert {answering(server, "stuck") for _ in range(limits.SHADOW_COPIES + 20)} == {1}
    assert total(server, "shadow_requests_total", model="stuck", outcome="dropped") >= 19
    write(server.root / "stuck", "[weights]\n1 = 1")
    wait_until(lambda: not server.grpc.is_model_ready("stuck", "2"))


def test_copies_wait_for_live_requests_and_their_failures_are_only_counted(tmp_path):
    def model(shape):
        return serve_runtime(
            "m", inferry.Runtime(zoo.graph(tmp_path / "m.onnx", zoo.times(1, shape)))
        )

    async def run():
        live, counts, request = model("N, 4"), ShadowCounts(), Request({"x": ONES})
        shadow = Shadow(model("N, 5"), [live], 0, counts)
        await (answer := live.submit(request))
        live.statistics.waiting = 1
        shadow.offer(live, request, answer)
        await asyncio.sleep(0.1)
        assert counts.outcomes.total() == 0
        live.statistics.waiting = 0
        while not counts.outcomes.total():
            await asyncio.sleep(0.01)
        assert +counts.outcomes == {("1", "failed"): 1}

    asyncio.run(run())


def test_a_shadow_that_fails_to_load_is_left_out(server):
    assert answering(server, "unloadable") == 2
    assert server.grpc.is_server_ready()
    (verdict,) = check(server.root / "unloadable", BuildOptions())
    assert "The shadow, version 3, failed to load" in verdict.findings[0].text


def test_an_ensemble_follows_its_members_rollout_past_its_cache(server):
    assert server.y("cached", ONES) == [[1] * 4]
    roll(server, "member", "[weights]\n1 = 0\n2 = 1", "version_share", version="2")
    assert server.y("cached", ONES) == [[2] * 4]


def test_a_wrong_file_leaves_the_rollout_as_it_was(server):
    def reasons():
        index = server.http.get_model_repository_index()
        return [each.get("reason", "") for each in index if each["name"] == "guarded"]

    for text, words in (("", "It says nothing"), ("[weights]\n7 = 1", "names '7'")):
        write(server.root / "guarded", text)
        wait_until(lambda: words in "".join(reasons()))  # noqa: B023
        assert answering(server, "guarded") == 1
    (server.root / "guarded/rollout.toml").unlink()
    wait_until(lambda: answering(server, "guarded") == 3, 120)


def test_a_load_request_applies_a_change(tmp_path):
    folder = multiples(tmp_path, "m", "[weights]\n1 = 1\n2 = 0")
    with inferry_serving(tmp_path, "--model-control-mode=explicit", "--load-model=m") as clients:
        write(folder, "[weights]\n1 = 0\n2 = 1")
        assert answering(clients, "m") == 1
        clients.grpc.load_model("m")
        assert (answering(clients, "m"), total(clients, "model_loads_total")) == (2, 2)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("[labels]\nstable = 1\n[weights]\nstable = 9\n2 = 1\n[shadow]\nversion = 3", "utf-8"),
        (
            '[Weights]\r\n1 = "9"\r\n02 = 1.0\r\n[LABELS]\r\nstable = 1\r\n[Shadow]\r\nVersion = 3',
            "utf-16",
        ),
        ("weights = {1 = 9, 2 = 1, 3 = 0}\nlabels.stable = 1\nshadow.version = 3", "utf-8-sig"),
    ],
)
def test_spellings_of_one_rollout(text, encoding, tmp_path):
    (tmp_path / "rollout.toml").write_bytes(text.encode(encoding))
    assert read_rollout(tmp_path, {1, 2, 3}) == Rollout({1: 9, 2: 1}, {"stable": 1}, 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[weights\n", "isn't TOML"),
        ("[weights]\n1 =\xa09", "That line is '1 =\\xa09'"),
        ("[weight]\n1 = 1", "takes weights, labels, shadow"),
        ("shadow = 2", "the line [shadow]"),
        ("[labels]\nshadow = 2", "It is a table"),
        ("[labels]\n1 = 2", "'1' can't be a label"),
        ("[labels]\nstable = true", "names True"),
        ("[weights]\n1 = 0", "more than 0"),
        ("[weights]\n1 = -1", "from 0 to"),
        ("[weights]\n1 = nan", "from 0 to"),
        ('[weights]\n1 = "10%"', "plain number"),
        ("[weights]\n1 = 1\n01 = 2", "version 1 twice"),
        ("[weights]\n1 = 1\n2 = 1\n[shadow]\nversion = 2", "answers nobody"),
        ("[shadow]\ntolerance = 0.1", "version = 2"),
    ],
)
def test_a_wrong_rollout_is_refused(text, words, tmp_path):
    write(tmp_path, text)
    with pytest.raises(ConfigError, match=r"rollout\.toml: ") as raised:
        read_rollout(tmp_path, {1, 2})
    assert words in str(raised.value)


@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=6))
def test_a_difference_is_from_0_to_1_and_0_for_equals(pairs):
    live, shadow = np.array(pairs).reshape(-1, 2).T
    assert 0 <= difference(live, shadow) == difference(shadow, live) <= 1
    assert difference(live, live.copy()) == 0


@pytest.mark.parametrize(
    ("live", "shadow", "expected"),
    [
        ([1.0, -8.0], [2.0, -8.0], 1 / 8),
        ([1.0], [math.nan], 1),
        ([1.0], [[1.0]], 1),
        ([1000], [1001], 1),
        ([b"a"], ["a"], 0),
        ([b"a"], [b"b"], 1),
    ],
)
def test_differences(live, shadow, expected):
    assert difference(np.array(live), np.array(shadow)) == expected
