"""Each example, under its real framework, with enough callers to make batches."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from support import wait_until

EXAMPLES = Path(__file__).parents[1] / "examples"


@contextmanager
def running(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, *arguments.format(port=port).split()]
    with subprocess.Popen(command, cwd=EXAMPLES) as process:
        try:
            wait_until(is_listening, 300)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
                yield client
        finally:
            process.terminate()


def in_a_crowd(ask):
    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(ask, range(96)))
    assert max(answer["batch_size"] for answer in answers) > 1
    return answers


def test_tornado_with_bert():
    texts = ["What a lovely crossing.", "The boat was late, cold and filthy."]
    with running("tornado_bert.py {port}") as client:
        answers = in_a_crowd(
            lambda i: client.post("/classify", json={"texts": [texts[i % 2]]}).json()["results"][0]
        )
    assert [answer["label"] for answer in answers] == ["POSITIVE", "NEGATIVE"] * 48


@pytest.mark.parametrize(
    "arguments",
    [
        "-m uvicorn --port {port} fastapi_app:app",
        "-m gunicorn -b 127.0.0.1:{port} --workers 2 --threads 32 --preload flask_app:app",
        "-m gunicorn -b 127.0.0.1:{port} --workers 2 --worker-class gevent flask_app:app",
    ],
)
def test_fastapi_and_flask(arguments):
    with running(arguments) as client:
        answers = in_a_crowd(lambda i: client.get("/score", params={"text": "a " * i}).json())
    assert [answer["words"] for answer in answers] == list(range(96))
