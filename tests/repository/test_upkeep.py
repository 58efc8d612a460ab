"""What only a long or a crowded life shows: leaks, and work done for requests that are refused."""

import asyncio
import gc
import json
import shutil
import socket
import struct
import threading

import httpx
import pytest
import tiny
import zoo
from clients import inferry_serving
from support import serving, wait_until

from inferry.backends.runtime import Runtime
from inferry.core.errors import InvalidRequestError
from inferry.core.manager import ModelManager
from inferry.engine.loading import Settings
from inferry.repository.building import BuildOptions
from inferry.repository.repository import Repository
from inferry.server.app import App
from inferry.tasks.tokenizer import Tokenizer

LONG = "a" + " " * 3000  # so that a thread tokenizes it
REQUESTS = {
    "/v1/completions": {"model": "m", "prompt": LONG, "max_tokens": 1},
    "/v2/models/m/generate": {"text_input": LONG, "max_tokens": 1},
    "/v1/embeddings": {"model": "m", "input": LONG},
}


class SlowTokenizer:
    """Every text waits at the gate."""

    def __init__(self, monkeypatch):
        self.gate, self.entered, encode_all = threading.Event(), [], Tokenizer.encode_all

        def encode_later(tokenizer, texts, **options):
            if texts[0].strip() == "a" != texts[0]:
                self.entered.append(texts)
                assert self.gate.wait(10)
            return encode_all(tokenizer, ["a"] * len(texts), **options)

        monkeypatch.setattr(Tokenizer, "encode_all", encode_later)


@pytest.mark.parametrize("path", REQUESTS)
def test_a_request_has_its_place_from_before_it_is_tokenized(path, llama, tmp_path, monkeypatch):
    """So one too many is refused unread, and a model that is unloaded waits for it."""
    version = tmp_path / "m" / "1"
    if path == "/v1/embeddings":
        tiny.save(tiny.model("bert", ""), version)
    else:
        shutil.copytree(llama, version)

    async def ask():
        models, options = ModelManager(), BuildOptions(Settings(max_batch_size=1, max_queue=0))
        repository = Repository([tmp_path], models, options, "explicit", ["m"])
        assert not await repository.start()
        tokenizer, transport = SlowTokenizer(monkeypatch), httpx.ASGITransport(App(models))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            first = asyncio.create_task(client.post(path, json=REQUESTS[path]))
            await asyncio.to_thread(wait_until, lambda: tokenizer.entered)
            second = await client.post(path, json=REQUESTS[path])
            await repository.unload("m")
            await asyncio.sleep(0.3)
            tokenizer.gate.set()
            assert ("queue is full" in second.text, len(tokenizer.entered)) == (True, 1)
            assert (await first).status_code == 200
        await models.stop()

    asyncio.run(ask())


def test_a_failed_load_keeps_nothing_that_it_had_loaded(tmp_path):
    def count_runtimes():
        gc.collect()
        return sum(type(each) is Runtime for each in gc.get_objects())

    async def load():
        repository = Repository([tmp_path], ModelManager(), BuildOptions(), "explicit")
        with pytest.raises(InvalidRequestError, match="nameless"):
            await repository.load("m")
        return repository

    zoo.onnx_model(tmp_path, "m", zoo.times(2), zoo.tensor("input", "nameless"))
    before, repository = count_runtimes(), asyncio.run(load())
    wait_until(lambda: count_runtimes() <= before, 5)
    assert "nameless" in str(repository.entries["m"].failure)


def test_a_line_of_the_log_has_the_id_of_its_own_request_or_none(tmp_path):
    files = {"gate": tmp_path / "gate", "journal": tmp_path / "journal"}
    zoo.python(tmp_path / "models", "m", "scale", zoo.XY, inferry__retry="false", **files)
    flags = ["--model-control-mode=explicit", "--log-requests", "--log-format=json"]
    with inferry_serving(tmp_path / "models", *flags, "--log-file", tmp_path / "log") as server:

        def post(path, identity, **body):
            server.raw.post(path, json=body, headers={"x-request-id": identity})

        def ask(identity, x):
            post("/v2/models/m/generate", identity, x=x)

        post("/v2/repository/models/m/load", "loader")
        threads = [threading.Thread(target=ask, args=each) for each in [("slow", -5), ("bad", -1)]]
        threads[0].start()
        wait_until(files["journal"].exists)
        threads[1].start()
        wait_until(lambda: server.metric("nv_inference_pending_request_count"))
        files["gate"].touch()
        for thread in threads:
            thread.join()
        ask("fatal", -2)
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    ids = [
        [line.get("request_id") for line in lines if words in line["message"] and "ms" not in line]
        for words in ("Loaded", "poisoned", "Starting another")
    ]
    assert ids == [["loader"], ["bad"], [None]]


CENSUS = """
import gc, inferry

@inferry.batched
def census(names):
    gc.collect()
    return [sum(type(each).__name__ == name for each in gc.get_objects()) for name in names]
"""


def test_a_connection_that_is_reset_is_forgotten_at_once(tmp_path):
    (tmp_path / "census.py").write_text(CENSUS)
    with serving(f"{tmp_path}/census.py:census") as server:
        for _ in range(5):
            with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.sendall(b"GET /health HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n")
                while not client.recv(4096).endswith(b"}"):
                    pass
        wait_until(lambda: server.http.post("/predict/census", json="_Flow").json() == 1, 10)
