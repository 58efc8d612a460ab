"""Starting, overload, clients that leave, and stopping."""

import asyncio
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import fastapi
import httpx
import openai
import psutil
import pytest
from support import INFERRY, serving, wait_until

import inferry
from inferry.engine import _native

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


def endless_stream(server, **options):
    stream = server.client.completions.create(
        model="endless",
        prompt="a",
        stream=True,
        extra_body={"ignore_eos": True, "max_tokens": 199_000, **options},
    )
    next(stream)
    return stream


def test_the_banner_states_the_settings_and_its_curl_line_works(llama):
    with serving(f"it's={llama}", env={**os.environ, "INFERRY_PRECISION": "int8"}) as server:
        assert f"it's: int8 on {_native.instruction_sets()[0]}" in server.banner
        _, url, _, _, _, body = shlex.split(server.banner.splitlines()[-1])
        assert url.startswith("http://127.0.0.1:")
        assert server.http.post(url, content=body).json()["model"] == "it's"


@pytest.mark.parametrize("interrupted", [False, True])
def test_health_is_503_until_the_model_has_loaded(llama, tmp_path, interrupted):
    slow = shutil.copytree(llama, tmp_path / "slow") / "generation_config.json"
    slow.unlink()
    os.mkfifo(slow)  # the load waits here for a writer
    with serving(slow.parent, ready=False) as server:
        health = server.http.get("/health")
        assert (health.status_code, health.json()["models"]) == (503, {"slow": "loading"})
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        if interrupted:
            server.process.terminate()
            assert server.process.wait(10) == 0
        else:
            slow.write_text("{}")
            wait_until(lambda: server.http.get("/health").status_code == 200)
            assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_a_failure_to_start_is_one_clear_line(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            ([llama, "--http-port", str(taken.getsockname()[1])], "Can't listen on"),
            ([tmp_path, "--http-port", "0"], "config.json"),
            ([llama, llama, "--http-port", "0"], "Two models"),
        ):
            result = subprocess.run([*INFERRY, "serve", *arguments], capture_output=True, text=True)
            assert result.returncode == 1
            [line] = result.stderr.splitlines()
            assert message in line


def test_a_full_queue_refuses_until_a_client_leaves_and_then_the_server_rests(endless):
    with serving(endless, "--max-batch-size", 1, "--max-queue", 0) as server:
        with endless_stream(server), pytest.raises(openai.RateLimitError) as caught:
            endless_stream(server)
        assert caught.value.response.headers["retry-after"] == "1"
        wait_until(lambda: not server.metric("inferry_sequences_running"))

        unstreamed = {"prompt": "a", "max_tokens": 199_000, "ignore_eos": True}
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=unstreamed, timeout=0.2)
        wait_until(lambda: server.metric("inferry_http_requests_total", status="499") == 2)
        wait_until(lambda: not server.metric("inferry_cache_usage_ratio"))

        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(1)
        assert sum(process.cpu_times()[:2]) - before < 0.2  # a spinning thread would use 1


def test_sigterm_lets_a_stream_finish(endless):
    with serving(endless) as server:
        stream = endless_stream(server, max_tokens=12_000)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(10) == 0


@pytest.mark.parametrize(("seconds", "again"), [(1, False), (600, True)])
def test_a_drain_that_is_cut_short_ends_streams_with_an_error(endless, seconds, again):
    with serving(endless, "--drain-seconds", seconds) as server:
        stream = endless_stream(server)
        server.process.terminate()
        if again:
            server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="closed before it finished"):
            list(stream)
        assert server.process.wait(10) == 0


@pytest.mark.parametrize(("seconds", "again"), [(1, False), (600, True)])
def test_a_drain_that_is_cut_short_refuses_a_body_that_is_half_sent(llama, seconds, again):
    with serving(llama, "--drain-seconds", seconds) as server, ExitStack() as stack:
        address, clients = ("127.0.0.1", httpx.URL(server.url).port), []
        for path in (b"/v1/completions", b"/v2/models/tiny/infer"):  # by ASGI, and by the short cut
            clients.append(stack.enter_context(socket.create_connection(address, 30)))
            clients[-1].sendall(b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{" % path)
        server.http.get("/health")  # by when it has read them
        server.process.terminate()
        if again:
            server.process.send_signal(signal.SIGINT)
        assert [client.recv(12) for client in clients] == [b"HTTP/1.1 503"] * 2
        assert server.process.wait(10) == 0


def test_the_app_mounts_in_another(llama):
    app = fastapi.FastAPI()
    app.mount("/llm", inferry.Server({"mine": inferry.Generator(llama)}).asgi)
    transport = httpx.ASGITransport(app)

    async def ask():
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.post("/llm/v1/completions", json={"prompt": "a"})

    assert asyncio.run(ask()).json()["model"] == "mine"
