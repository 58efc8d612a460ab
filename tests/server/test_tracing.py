"""Traces over OTLP, and the log line that leads to each."""

import json
import os
import re
import secrets
import socket
import time

import anthropic
import click
import numpy as np
import pytest
import tiny
import zoo
from clients import floats, inferry_serving
from collector import collecting
from support import serving, wait_until
from tritonclient.utils import InferenceServerException

from inferry.cli import monitoring_flags
from inferry.cli.monitoring_flags import MonitoringFlags
from inferry.core.errors import LoadError
from inferry.transport.trace_options import TraceOptions

CALLER = "00f067aa0ba902b7"
SOON = "--trace-config=opentelemetry,bsp_schedule_delay=20"
SECRET = "my dearest secret"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 5}


def new_trace(flags="01"):
    identity = secrets.token_hex(16)
    return identity, {"traceparent": f"00-{identity}-{CALLER}-{flags}"}


def tree(spans, parent=CALLER):
    return [(each.name, *tree(spans, each.id)) for each in spans if each.parent == parent]


@pytest.fixture(scope="module")
def collector():
    with collecting() as made:
        yield made


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector, llama, endless):
    root = tmp_path_factory.mktemp("traced")
    models = root / "models"
    config = f"max_batch_size: 4 dynamic_batching {{}}\n{zoo.SCALE}"
    zoo.python(models, "slow", "scale", config, versions=[3], seconds=0.1)
    zoo.python(models, "count", "count", zoo.COUNT)
    zoo.onnx_model(models, "double", zoo.times(2, "N, M"))
    steps = zoo.step("double", {"x": "x"}, {"y": "m"}), zoo.step("slow", {"x": "m"}, {"y": "y"})
    zoo.ensemble(models, "chain", f"max_batch_size: 4\n{zoo.XY}", *steps)
    zoo.ensemble(models, "counting", zoo.COUNT, zoo.step("count", {"x": "x"}, {"i": "i"}))
    encoder = tiny.save(tiny.model("bert", ""), root / "encoder")
    (root / "mine.py").write_text("def same(items): return items")
    flags = ["--trace-config=mode=opentelemetry", "--trace-config=level=TIMESTAMPS", SOON]
    flags += [f"--trace-config=opentelemetry,url={collector.url}/v1/traces"]
    flags += ["--trace-config=rate=0", "--trace-config", "opentelemetry,resource=service.name=shop"]
    flags += ["--log-requests", "--log-format=json", "--log-file", root / "log"]
    with inferry_serving(
        models, llama, endless, encoder, f"{root}/mine.py:same", *flags
    ) as clients:

        def lines(trace):
            entries = map(json.loads, (root / "log").read_text().split("\n")[:-1])
            return [each for each in entries if each.get("trace_id") == trace and "ms" in each]

        clients.line = lambda trace: wait_until(lambda: lines(trace))[0]
        yield clients


@pytest.mark.parametrize("over", ["http", "grpc"])
def test_an_inference_joins_its_callers_trace(server, collector, over):
    trace, headers = new_trace()
    before = time.time()
    assert server.y("slow", floats(1), over=over, headers=headers) == [[3]]
    whole, queue, batch = spans = collector.trace(trace, 3)
    assert tree(spans) == [("infer slow", ("queue",), ("batch",))]
    assert before < whole.began < queue.began < batch.began < batch.ended - 0.1 < time.time()
    assert batch.ended <= whole.ended
    assert (whole.attributes["model_name"], whole.attributes["model_version"]) == ("slow", "3")
    assert batch.attributes == {"batch.requests": 1, "batch.rows": 1}
    assert collector.resource["service.name"] == "shop"
    line = server.line(trace)
    assert (line["model"], line["version"]) == ("slow", "3")
    assert line["request_id"] == whole.attributes["inferry.request_id"]


def test_an_ensembles_steps_are_spans_and_a_failure_marks_its_own(server, collector):
    trace, headers = new_trace()
    with pytest.raises(InferenceServerException):
        server.y("chain", floats(-0.5), headers=headers)  # which the second step gets as -1
    spans = collector.trace(trace, 7)
    inside = ("queue",), ("batch",)
    assert tree(spans) == [("infer chain", ("step double", *inside), ("step slow", *inside))]
    assert [each.name for each in spans if each.has_failed] == ["infer chain", "step slow"]
    assert "poisoned" in server.line(trace)["error"]


def test_each_request_of_a_grpc_stream_has_its_own_spans(server, collector):
    trace, headers = new_trace()
    with server.stream(headers=headers) as (send, receive):
        send("counting", {"x": np.array([2], np.int32)})
        assert [receive().as_numpy("i").item() for _ in range(2)] == [0, 1]
        collector.trace(trace, 4)
        send("absent", {"x": floats(1)})
        assert "no model" in str(receive())
    spans = collector.trace(trace, 5)
    assert tree(spans) == [("infer counting", ("step count", ("queue",), ("batch",))), ("gRPC",)]
    assert spans[-1].attributes["error.type"] == "UnknownModelError"
    assert [each.attributes["inferry.status"] for each in spans[:2]] == [200, 200]


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_has_its_phases_and_tokens(server, collector, streams):
    trace, headers = new_trace()
    asked = {**CHAT, "temperature": 0, "extra_headers": headers, "extra_body": {"ignore_eos": True}}
    create = server.served.client.chat.completions.create
    if streams:
        *_, answer = create(**asked, stream=True, stream_options={"include_usage": True})
    else:
        answer = create(**asked)
    spans = collector.trace(trace, 4)
    assert tree(spans) == [("chat tiny", ("queue",), ("prefill",), ("decode",))]
    assert (
        spans[0].attributes.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "inferry",
            "gen_ai.request.model": "tiny",
            "gen_ai.request.max_tokens": 5,
            "gen_ai.request.temperature": 0,
            "gen_ai.response.id": answer.id,
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.input_tokens": answer.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": 5,
        }.items()
    )
    fields = ("model", "input_tokens", "output_tokens", "finish_reason", "response_id")
    expected = ["tiny", answer.usage.prompt_tokens, 5, "length", answer.id]
    assert [server.line(trace)[name] for name in fields] == expected


def test_a_stream_of_anthropics_is_logged_with_its_id(server):
    trace, headers = new_trace()
    with anthropic.Anthropic(base_url=server.served.url, api_key="-") as client:
        first, *_ = client.messages.create(**CHAT, stream=True, extra_headers=headers)
    assert server.line(trace)["response_id"] == first.message.id


def test_a_stream_that_its_client_leaves_is_logged_with_what_it_had_come_to(server, collector):
    trace, headers = new_trace()
    asked = {"model": "endless", "prompt": "a", "max_tokens": 100_000, "ignore_eos": True}
    body = {**asked, "stream": True}
    with server.raw.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
        next(reply.iter_lines())
    line = server.line(trace)
    assert "withdrawn" in line["error"]
    assert 0 < line["output_tokens"] < 100_000
    assert collector.trace(trace, 4)[0].attributes["inferry.status"] == 499


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/v1/embeddings", {"model": "encoder", "input": ["a", "b"]}, "embeddings encoder"),
        ("/predict/same", 1, "infer same"),
        ("/v1/models/double:predict", {"instances": [[1]]}, "infer double"),
        ("/v2/models/tiny/generate", {"text_input": "a", "max_tokens": 2}, "text_completion tiny"),
    ],
)
def test_other_routes_are_traced_too(server, collector, path, body, expected):
    trace, headers = new_trace()
    assert server.raw.post(path, json=body, headers=headers).status_code == 200
    phases = [("prefill",), ("decode",)] if "tiny" in path else [("batch",)]
    assert tree(collector.trace(trace, 2 + len(phases))) == [(expected, ("queue",), *phases)]


def test_users_text_stays_out_even_if_an_error_quotes_it(server, collector):
    trace, headers = new_trace()
    post = server.raw.post
    assert post("/v1/chat/completions", json=CHAT, headers=headers).status_code == 200
    refused = post("/v1/chat/completions", json={**CHAT, "model": SECRET}, headers=headers)
    assert SECRET in refused.text
    assert not collector.trace(trace, 5)[-1].has_failed  # since the fault is the client's
    assert b"secret" not in collector.received


def test_what_the_caller_did_not_sample_is_logged_and_not_traced(server, collector):
    (unsampled, theirs), (trace, ours) = new_trace("00"), new_trace()
    known = {span.trace for span in collector.spans}
    for headers in (theirs, {}, {"traceparent": "00-nonsense"}, ours):
        assert server.y("double", floats(1), over="http", headers=headers) == [[2]]
    collector.trace(trace, 3)
    assert {x.trace for x in collector.spans if x.name == "infer double"} - known == {trace}
    assert server.line(unsampled)["model"] == "double"


def test_sampling_content_and_the_last_spans_at_the_end(llama, tmp_path):
    model = zoo.graph(tmp_path / "double.onnx", zoo.times(2))
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    flags = ["--trace-content", "--trace-config=rate=3", "--trace-config=count=2"]
    flags += ["--trace-config=opentelemetry,bsp_schedule_delay=600000"]
    trace, headers = new_trace()
    with (
        collecting() as collector,
        serving(llama, model, *flags, "--otlp-traces-endpoint", collector.url) as served,
    ):
        for number in range(1, 13):  # by the fast path
            assert served.http.post("/v2/models/double/infer", json=body).status_code == 200
            assert served.metric("inferry_spans_started_total") == 3 * min(number // 3, 2)
        served.client.chat.completions.create(**CHAT, extra_headers=headers)
        served.process.terminate()
        assert served.process.wait(30) == 0
    assert [span.name for span in collector.spans].count("infer double") == 2
    [asked] = json.loads(collector.trace(trace, 4)[0].attributes["gen_ai.input.messages"])
    assert SECRET in asked["parts"][0]["content"]


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(tmp_path):
    (tmp_path / "mine.py").write_text("def same(items): return items")
    flags = [SOON, "--trace-config=opentelemetry,bsp_max_queue_size=8", "--log-requests"]
    with socket.create_server(("127.0.0.1", 0)) as deaf, (tmp_path / "log").open("w") as log:
        flags += [f"--otlp-traces-endpoint=127.0.0.1:{deaf.getsockname()[1]}"]
        patient = {**os.environ, "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        with serving(f"{tmp_path}/mine.py:same", *flags, stderr=log, env=patient) as served:
            assert [served.http.post("/predict/same", json=i).json() for i in range(50)] == [
                *range(50)
            ]
            assert served.metric("inferry_spans_started_total") == 150
            assert served.metric("inferry_spans_exported_total") == 0
            served.process.terminate()
            assert served.process.wait(25) == 0
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) == 52  # the requests and the scrapes, and none for a span that was dropped
    assert re.search(r"200 in \S+ ms model='same' version='1' .* trace_id='\w{32}'$", lines[0])


def read(*trace_config, endpoint=None, content=False, metrics=()):
    ignored = []
    flags = MonitoringFlags(endpoint, content, trace_config, metrics, vllm_metrics=False)
    return flags.monitoring(ignored).traces, ignored


def test_tritons_settings_mean_what_they_do_there():
    url = "opentelemetry,url=collector:4318"
    assert read("mode=opentelemetry", url) == (
        TraceOptions("http://collector:4318/v1/traces", rate=1000),
        [],
    )
    assert read("mode=opentelemetry", "level=OFF") == (None, [])
    assert read(endpoint="https://collector/otlp")[0] == TraceOptions("https://collector/otlp")
    assert read("triton,file=trace.json", "level=TENSORS", metrics=["later=1"]) == (
        None,
        [
            "--metrics-config=later",
            "--trace-config=triton,file",
            "--trace-config=level=TENSORS",
            "Without mode=opentelemetry, --trace-config",
        ],
    )


@pytest.mark.parametrize(
    ("settings", "given", "cause"),
    [
        (["rate=often"], {}, "whole number from 0"),
        (["opentelemetry,resource=shop"], {}, "KEY=VALUE"),
        ([], {"endpoint": "grpc://collector:4317"}, "OTLP over HTTP"),
        ([], {"content": True}, "needs --otlp-traces-endpoint"),
        ([], {"metrics": ["summary_latencies=maybe"]}, "true or false"),
        ([], {"metrics": ["summary_quantiles=95:1"]}, "pairs such as"),
    ],
)
def test_a_wrong_setting_is_refused(settings, given, cause):
    with pytest.raises(click.UsageError, match=cause):
        read(*settings, **given)


def test_without_the_extra_tritons_flags_warn_and_our_own_fails(monkeypatch, caplog):
    monkeypatch.setattr(monitoring_flags, "find_spec", lambda _: None)
    assert read("mode=opentelemetry") == (None, [])
    assert "inferry[tracing]" in caplog.text
    with pytest.raises(LoadError, match=r"inferry\[tracing\]"):
        read(endpoint="collector:4318")
