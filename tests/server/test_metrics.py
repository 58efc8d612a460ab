"""The metrics page, and `deploy/monitoring/` on a real Prometheus that scrapes it."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
import zoo
from clients import floats, inferry_serving
from real_triton import free_ports
from skips import need
from support import wait_until
from tritonclient.utils import InferenceServerException

from inferry.core import limits
from inferry.core.records import RequestRecord
from inferry.protocols.request_metrics import RequestMetrics

FILES = Path(__file__).parents[2] / "deploy/monitoring"
RULES = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"][0]["rules"]
QUANTILES = "summary_quantiles=0.5:0.05,0.99:0.001"


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama):
    root = tmp_path_factory.mktemp("watched")
    models = root / "models"
    every = "version_policy { all {} }"
    zoo.python(models, "slow", "scale", zoo.SCALE + every, versions=[2, 3], seconds=0.06)
    narrow = "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    zoo.python(models, "gated", "scale", f"{narrow}\n{zoo.SCALE}", gate=root / "gate")
    zoo.python(models, "count", "count", zoo.COUNT, pause=0.15)
    zoo.onnx_model(models, "double", zoo.times(2, "N, M"))
    zoo.ensemble(models, "twice", zoo.XY, zoo.step("double", {"x": "x"}, {"y": "y"}))
    zoo.folder(models, "broken", "max_batch_size: many")
    (root / "mine.py").write_text("def same(items): return items")
    flags = ["--exit-on-error=false", "--vllm-metrics", "--metrics-config", QUANTILES]
    flags += [f"--metrics-config={kind}_latencies=true" for kind in ("summary", "histogram")]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags.append(f"--otlp-traces-endpoint=127.0.0.1:{closed.getsockname()[1]}")
        others = llama, f"{root}/mine.py:same", "absent=./absent"
        with inferry_serving(models, *others, *flags) as clients:
            clients.gate = root / "gate"
            yield clients


def test_latency_and_waiting_are_counted_by_model_version_and_protocol(server):
    server.y("slow", np.ones(1, np.float32), over="http", model_version="2")
    for wait in [server.send("slow", {"x": np.ones(1, np.float32)}) for _ in range(3)]:
        wait()

    def count(name, le, **labels):
        return server.metric(f"inferry_{name}_seconds_bucket", model="slow", le=le, **labels)

    for labels, total in (
        ({"version": "2", "protocol": "http"}, 1),
        ({"version": "3", "protocol": "grpc"}, 3),
    ):
        assert [count("request", le, **labels) for le in ("0.0005", "0.05", "+Inf")] == [
            0,
            0,
            total,
        ]
        assert count("queue", "+Inf", **labels) == total
    waited, took = (
        server.metric(f"inferry_{name}_seconds_sum", model="slow", version="3")
        for name in ("queue", "request")
    )
    assert 0.06 < waited < took - 3 * 0.06

    of_three = {"model": "slow", "version": "3"}
    for name in ("request", "queue", "compute_infer"):
        summary = f"nv_inference_{name}_summary_us"
        total = server.metric(f"nv_inference_{name}_duration_us", **of_three)
        assert server.metric(f"{summary}_count", **of_three) == 3
        assert server.metric(f"{summary}_sum", **of_three) == total
        median, top = (server.metric(summary, quantile=q, **of_three) for q in ("0.5", "0.99"))
        assert 0 < median < top < total - median + 1


def test_an_ensembles_members_are_counted_apart(server):
    server.y("twice", np.ones(1, np.float32))
    assert server.metric("inferry_request_seconds_count", model="twice", protocol="grpc") == 1
    assert server.metric("inferry_queue_seconds_count", model="double", protocol="ensemble") == 1


def test_a_decoupled_model_has_a_time_to_its_first_response(server):
    with server.stream() as (send, receive):
        send("count", {"x": np.array([3], np.int32)})
        assert [receive().as_numpy("i").item() for _ in range(3)] == [0, 1, 2]
        wait_until(lambda: server.metric("nv_inference_request_success", model="count"))
    first = server.metric("nv_inference_first_response_histogram_ms_sum")
    assert server.metric("nv_inference_first_response_histogram_ms_bucket", le="+Inf") == 1
    assert 0 < first < 1e3 * server.metric("inferry_request_seconds_sum", model="count") - 100


def test_a_name_that_only_a_client_supplied_becomes_no_label(server):
    for over in ("http", "grpc"):
        for name, version in (("made-up", ""), ("slow", "9999")):
            with pytest.raises(InferenceServerException):
                server.y(name, floats(1), over=over, model_version=version)
    for path in ("/v1/completions", "/predict/made-up", "/made-up"):
        assert server.raw.post(path, json={"model": "made-up", "prompt": "a"}).status_code == 404
    values = {value for sample in server.metrics() for value in sample.labels.values()}
    assert not [value for value in values if "made-up" in value or value == "9999"]
    assert server.metric("inferry_requests_total", model="", status="404") == 6


def overfill(server):
    """One request runs, one waits until it is cancelled, and one is turned away."""
    server.gate.unlink(missing_ok=True)
    waited = server.metric("nv_inference_queue_summary_us_count", model="gated")
    held = server.send("gated", {"x": floats(-5)})
    wait_until(lambda: server.metric("nv_inference_queue_summary_us_count", model="gated") > waited)
    waiting = server.send("gated", {"x": floats(1)})
    wait_until(lambda: server.metric("nv_inference_pending_request_count", model="gated"))
    with pytest.raises(InferenceServerException, match="is full"):
        server.y("gated", floats(1), over="http")
    waiting.cancel()
    wait_until(lambda: not server.metric("nv_inference_pending_request_count", model="gated"))
    server.gate.touch()
    held()


def test_failures_are_counted_by_status_and_have_no_latency(server):
    overfill(server)
    for x in (floats(-1), floats(1).astype(np.int32)):
        with pytest.raises(InferenceServerException):
            server.y("gated", x)
    counts = {
        (each.labels["protocol"], each.labels["status"]): each.value
        for each in server.metrics()
        if each.name == "inferry_requests_total" and each.labels["model"] == "gated" and each.value
    }
    over_grpc = {("grpc", status): 1 for status in ("200", "400", "499", "500")}
    assert counts == {("http", "429"): 1, **over_grpc}
    assert server.metric("inferry_request_seconds_count", model="gated") == 1


def test_a_client_that_leaves_the_fast_path_is_counted_once(server):
    server.gate.unlink(missing_ok=True)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [-5]}]}
    with pytest.raises(httpx.ReadTimeout):
        server.raw.post("/v2/models/gated/infer", json=body, timeout=httpx.Timeout(60, read=0.2))
    wait_until(lambda: server.served.metric("inferry_http_requests_total", status="499"))
    server.gate.touch()
    server.y("gated", floats(1))
    over_http = {"model": "gated", "protocol": "http"}
    counts = [
        server.metric("inferry_requests_total", status=x, **over_http) for x in ("499", "200")
    ]
    assert counts == [1, 0]


def generate(server, tokens):
    asked = {"model": "tiny", "prompt": "a" * 70, "max_tokens": tokens, "ignore_eos": True}
    assert server.raw.post("/v1/completions", json={**asked, "stream": True}).status_code == 200


def test_the_time_of_an_answer_is_that_of_its_first_token_and_the_rest(server):
    generate(server, 41)
    first, each, whole = (
        server.metric(f"inferry_{name}_seconds_sum", model="tiny")
        for name in ("first_token", "time_per_output_token", "request")
    )
    assert 0 < server.metric("inferry_queue_seconds_sum", model="tiny") < first
    assert first < first + 40 * each <= whole
    names = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc")
    assert [server.metric(f"vllm:{name}", model_name="tiny") for name in names] == [0, 0, 0]


@pytest.mark.parametrize(("model", "failures"), [("broken", 1), ("absent", 1), ("double", 0)])
def test_failed_loads_are_counted(server, model, failures):
    assert server.metric("inferry_model_load_failures_total", model=model) == failures
    assert server.metric("inferry_model_ready", model=model) == 1 - failures


def test_a_version_that_has_gone_leaves_the_page_in_time(monkeypatch):
    metrics = RequestMetrics()
    for version in "12":
        record = RequestRecord()
        record.model, record.version = "m", version
        metrics.observe(record, 0.1)

    def versions():
        metrics.forget_all_but({("m", "2")})
        return {x.labels["version"] for family in metrics.families() for x in family.samples}

    assert versions() == {"1", "2"}
    monkeypatch.setattr(limits, "RETIRED_SERIES_SECONDS", 0)
    assert versions() == {"2"}


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """Runs the files as they are, but for the target's address and the intervals."""
    need("prometheus", "promtool")
    folder = shutil.copytree(FILES, tmp_path_factory.mktemp("prometheus") / "files")
    config = folder / "prometheus.yml"
    subprocess.run(["promtool", "check", "config", config], check=True)
    text = config.read_text().replace("127.0.0.1:8000", server.addresses["http"])
    config.write_text(text.replace("15s", "250ms"))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
    with (
        subprocess.Popen([*command, f"--web.listen-address={address}"]) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as api,
    ):

        def query(text):
            """The series that have a number."""
            reply = api.get("/query", params={"query": text})
            assert reply.status_code != 400, reply.text
            found = reply.json()["data"]["result"] if reply.is_success else []
            return [each["metric"] for each in found if math.isfinite(float(each["value"][1]))]

        def has_scraped():
            with suppress(httpx.TransportError):
                return query("up == 1")

        try:
            wait_until(has_scraped, 120)
            for _ in range(2):  # a rate needs two scrapes that differ
                overfill(server)
                generate(server, 3)
                server.raw.post("/predict/same", json=1)
                with pytest.raises(InferenceServerException):
                    server.y("gated", floats(-1))
                spans = server.metric("inferry_spans_started_total")
                wait_until(lambda: query(f"inferry_spans_started_total >= {spans}"))  # noqa: B023
            yield query
        finally:
            process.kill()


def test_every_query_of_the_dashboard_has_an_answer(prometheus):
    dashboard = json.loads((FILES / "dashboard.json").read_text())
    queries = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"][1:]:
        queries.append(re.fullmatch(r"label_values\((.*), (job|model)\)", variable["query"])[1])
    values = {"$job": "inferry", "$model": ".*", "$__rate_interval": "5m"}
    queries = [re.sub(r"\$\w+", lambda found: values[found[0]], each) for each in queries]
    assert len(queries) > 20
    assert [each for each in queries if not prometheus(each)] == []


def test_every_alert_has_a_value_to_compare_and_the_right_ones_go_off(prometheus):
    values = [re.fullmatch(r"(?s)(.*) [<>] [\d.]+\s*", rule["expr"])[1] for rule in RULES]
    assert [each for each in values if not prometheus(each)] == []
    expected = {
        *(
            (f"InferryModel{fault}", model)
            for fault in ("NotReady", "LoadFailed")
            for model in ("absent", "broken")
        ),
        ("InferryErrors", "gated"),
        ("InferryQueueFull", "gated"),
        ("InferrySpansLost", None),
    }

    def alerts():
        found = prometheus('ALERTS{alertname!~"Inferry(Slow|Long|Down).*"}')  # a busy machine's
        return {(each["alertname"], each.get("model")) for each in found}

    wait_until(lambda: alerts() >= expected)
    assert alerts() == expected
