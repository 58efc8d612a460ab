"""`inferry bench`, on Inferry and on a server whose timing is known."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
import tiny
import zoo
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support import serving

from inferry.cli import app
from inferry.core.errors import InferryError
from inferry.tools.bench.client import Address, ClientConnection, ResponseReader
from inferry.tools.bench.load import read_stream

ROLE = b'data: {"choices": [{"delta": {"role": "assistant"}}]}\r\n\r\n'
TEXT = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
END = b': a comment\n\ndata: {"choices": [], "usage": {"completion_tokens": 7}}\n\ndata: [DONE]\n\n'


@pytest.fixture
def bench(tmp_path):
    def run(*arguments):
        flags = ["--seconds", "0.1", "--concurrency", "1,3", "--json", tmp_path / "out.json"]
        command = list(map(str, ["bench", *flags, *arguments]))
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert "Requests/s" in result.stdout, result.output
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_it_finds_what_each_model_takes(bench, llama, tmp_path):
    zoo.onnx_model(tmp_path / "models", "double", zoo.times(2))
    embed = tiny.save(tiny.model("bert", ""), tmp_path / "embed")
    with serving(f"a<b&={llama}", embed, "--model-repository", tmp_path / "models") as served:
        report = bench(served.url, "--model", "double", "--shape", "x:2,4")
        sent = sum(each["requests"] + each["concurrency"] for each in report["levels"]) + 1
        assert served.metric("nv_inference_count_total", model="double") == 2 * sent

        flags = ["--max-tokens", 5, "--prompt-words", 4, "--plot", tmp_path / "out.svg"]
        for level in bench(f"{served.url}/v1", "--model", "a<b&", *flags)["levels"]:
            assert level["tokens_per_second"] == pytest.approx(5 * level["requests_per_second"])
        assert "a<b& at /v1/chat" in "".join(ElementTree.parse(flags[-1]).getroot().itertext())

        assert bench(served.url, "--model", "embed")["route"] == "/v1/embeddings"
        for flags, message in (
            ([], "Choose a --model"),
            (["--model", "none"], "There is no model 'none'"),
            (["--model", "double", "--shape", "x:1,5"], r"must have \[-1, 4\]"),
        ):
            with pytest.raises(InferryError, match=message):
                bench(served.url, *flags)
    with pytest.raises(InferryError, match="No answer from 127"):
        bench(served.url)


class Slow(BaseHTTPRequestHandler):
    """Closes each connection, knows no `ignore_eos`, and fails every third stream at its end."""

    def do_GET(self):
        self.answer(200, b'{"data": [{"id": "m"}]}')

    def do_POST(self):
        if "ignore_eos" in json.loads(self.rfile.read(int(self.headers["content-length"]))):
            return self.answer(400, b"{}")
        self.server.streams.append(self.headers["authorization"])
        fails = len(self.server.streams) % 3 == 0
        return self.answer(200, ROLE, TEXT, b'data: {"error": "full"}\n\n' if fails else END)

    def answer(self, status, first, *rest):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(first)
        for piece in rest:
            time.sleep(0.02)
            self.wfile.write(piece)


@contextmanager
def slow_server(handler=Slow):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.streams = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_it_times_the_first_text_and_counts_errors_apart(bench):
    with slow_server() as server:
        flags = ["--concurrency", 4, "--api-key", "k"]
        [level] = bench(f"127.0.0.1:{server.server_port}", *flags)["levels"]
    assert set(server.streams) == {"Bearer k"}
    assert level["requests"] + level["errors"] == len(server.streams) - 4 - 1
    assert "full" in level["first_error"]
    assert 19 <= level["first_token_ms"]["p50"] <= level["latency_ms"]["p50"] >= 39


class Terse(Slow):
    """A v2 server that has nulls where others have lists."""

    def do_GET(self):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [1]}]
        self.answer(
            200, json.dumps({"inputs": inputs, "input": [None], "extensions": None}).encode()
        )


def test_a_server_that_tells_little(bench):
    with slow_server(Terse) as server:
        report = bench(f"127.0.0.1:{server.server_port}", "--model", "m", "--concurrency", 1)
    assert report["inputs"] == "x FP32 [1], as JSON"


def test_a_connection_that_never_opens_is_said_to_time_out(monkeypatch):
    monkeypatch.setattr(asyncio, "open_connection", lambda *_, **__: asyncio.sleep(9))
    with pytest.raises(InferryError, match=": timed out"):
        asyncio.run(ClientConnection(Address.parse("127.0.0.1:1", None), 0.01).send(b""))


@given(st.sets(st.integers(1, len(ROLE + TEXT + END) - 1)))
def test_a_stream_may_be_cut_anywhere(cuts):
    stream, response = ROLE + TEXT + END, ResponseReader()
    ends = sorted({*cuts, len(stream)})
    response.pieces = [(end, stream[at:end]) for at, end in zip([0, *ends], ends, strict=False)]
    assert read_stream(response) == (min(e for e in ends if e >= len(ROLE + TEXT) - 1), 7)
