"""Priorities and drafts, as a server's clients meet them."""

import json

import httpx
import pytest
from support import serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ENDLESS = {"model": "endless", "prompt": "Hi", "max_tokens": 190_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    """It has one place, so a request gets an answer only if the one before gives way."""
    spool = tmp_path_factory.mktemp("spool")
    flags = "--max-batch-size", 1, "--speculate", endless, "--cache-precision", "int8"
    with serving(endless, *flags, "--spool", spool) as served:
        served.spool = spool
        yield served


def test_usage_and_metrics_count_the_drafts(server):
    assert "drafts by" in server.banner
    options = {"model": "endless", "max_tokens": 200, "logit_bias": {"50": 100}}
    usage = server.client.completions.create(prompt="Hi", **options).usage
    details = usage.completion_tokens_details
    assert 0 < details.accepted_prediction_tokens < usage.completion_tokens == 200
    assert server.metric("inferry_accepted_drafts_total") == details.accepted_prediction_tokens
    assert server.metric("inferry_rejected_drafts_total") == details.rejected_prediction_tokens


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("completions", {"prompt": "Go", "max_tokens": 3}),
        ("chat/completions", {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 3}),
        ("responses", {"input": "Go", "max_output_tokens": 3}),
    ],
)
def test_a_lower_priority_goes_first(server, path, body):
    with server.http.stream("POST", "/v1/completions", json={**ENDLESS, "stream": True}) as first:
        next(lines := first.iter_lines())
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(f"/v1/{path}", json=body, timeout=0.2)
        assert server.http.post(f"/v1/{path}", json={**body, "priority": -1}).status_code == 200
        refused = server.http.post(f"/v1/{path}", json={**body, "priority": "high"})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "priority")
        lines.close()


def test_a_file_yields_to_a_client(server):
    wait_until(lambda: not server.metric("inferry_sequences_running"))
    (server.spool / "requests" / "long.request.json").write_text(json.dumps(ENDLESS))
    wait_until(lambda: server.metric("inferry_sequences_running"))
    answer = server.client.completions.create(model="endless", prompt="Go", max_tokens=3)
    assert answer.usage.completion_tokens > 0
    wait_until(lambda: server.metric("inferry_sequences_running"))  # the file's goes on
