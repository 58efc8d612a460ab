"""Batched functions, served."""

import asyncio
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support import INFERRY, serving, wait_until
from worker_models import Obedient

import inferry

APP = """
import time, numpy, inferry

def plain(items):
    return numpy.array([[1 / item, 0] for item in items])

def odd(items):
    return [object()] * len(items)

@inferry.batched(workers=1, max_queue=1, timeout=1.5)
class Sleeper:
    def predict(self, items):
        time.sleep(max(items))
        return items

@inferry.batched(workers=1)
class Broken:
    def __init__(self):
        raise OSError("no weights")
    def predict(self, items): ...

number = 3
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    file = tmp_path_factory.mktemp("app") / "app.py"
    file.write_text(APP)
    return file


def test_functions_beside_a_language_model(app, llama):
    example = Path(__file__).parents[2] / "examples/scorer.py"
    with serving(f"{example}:score", f"inverse={app}:plain", f"{app}:odd", llama) as server:
        assert "/predict/score" in server.banner

        def post(name, item):
            return server.http.post(f"/predict/{name}", json=item)

        with ThreadPoolExecutor(16) as threads:
            answers = list(threads.map(lambda i: post("score", "a " * i).json(), range(48)))
        assert [answer["words"] for answer in answers] == list(range(48))
        assert server.metric("inferry_batches_total", model="score") < 48
        assert server.metric("inferry_items_completed_total", model="score") == 48
        assert post("inverse", 4).json() == [0.25, 0]

        for response, status, message in (
            (post("inverse", 0), 500, "ZeroDivisionError: division by zero"),
            (post("odd", 0), 500, "can't be written as JSON"),
            (post("other", 0), 404, "no model 'other'"),
            (post("tiny", 0), 400, "can't answer single items"),
            (server.http.post("/predict/score", content="{"), 400, "JSON"),
            (server.http.post("/v1/completions", json={"model": "odd"}), 400, "can't generate"),
        ):
            assert response.status_code == status
            assert message in response.json()["error"]["message"]


def test_overload_leaving_deadlines_and_draining(app):
    with serving(f"{app}:Sleeper") as server, ThreadPoolExecutor() as threads:

        def post(seconds, **options):
            return server.http.post("/predict/Sleeper", json=seconds, **options)

        slow = threads.submit(post, 2)
        wait_until(lambda: server.metric("inferry_items_running"))
        leaving = threads.submit(post, 0, timeout=0.6)
        wait_until(lambda: server.metric("inferry_items_waiting"))
        assert post(0).status_code == 429
        assert isinstance(leaving.exception(), httpx.ReadTimeout)
        wait_until(lambda: server.metric("inferry_items_cancelled_total"))
        assert slow.result().status_code == 504

        assert post(0).json() == 0
        last = threads.submit(post, 0.5)
        wait_until(lambda: server.metric("inferry_items_running"))
        server.process.terminate()
        assert (last.result().json(), server.process.wait(10)) == (0.5, 0)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("{app}:Broken", "OSError: no weights"),
        ("{app}:missing", "has no 'missing'"),
        ("{app}:number", "not 3"),
        ("{app}", "Name the function"),
        ("nowhere.py:f", "no file"),
    ],
)
def test_a_function_that_cannot_be_served(app, target, message):
    command = [*INFERRY, "serve", target.format(app=app), "--http-port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]


def test_health_follows_the_models_load(tmp_path):
    model = inferry.batched(Obedient, init_args=[tmp_path / "weights"])
    transport = httpx.ASGITransport(inferry.Server({"m": model}).asgi)

    async def ask(method, path, **options):
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return await client.request(method, path, **options)

    wait_until(lambda: asyncio.run(ask("GET", "/health")).json()["models"] == {"m": "failed"})
    assert asyncio.run(ask("POST", "/predict/m", json=1)).status_code == 503
    (tmp_path / "weights").touch()
    wait_until(lambda: asyncio.run(ask("GET", "/health")).status_code == 200)
    assert asyncio.run(ask("POST", "/predict/m", json={"a": None})).json() == {"a": None}
