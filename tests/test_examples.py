"""Each example, under its real framework, with enough callers to make batches."""

import runpy
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import transformers
from clients import inferry_serving
from support import wait_until
from tritonclient.utils import InferenceServerException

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


def test_resnet_through_tritonclient(tmp_path):
    example = shutil.copytree(EXAMPLES / "resnet", tmp_path / "resnet")
    subprocess.run([sys.executable, example / "export.py"], check=True)
    picture = files("sklearn.datasets.images") / "flower.jpg"
    with inferry_serving(example / "models") as server:
        command = [sys.executable, example / "client.py", picture, server.addresses["http"]]
        lines = subprocess.check_output(command, text=True).splitlines()
        with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*JPEG"):
            server.infer("classify", {"jpeg": np.array([[b"GIF89a"]], object)})
    expected = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    pixels = runpy.run_path(f"{example}/models/decode/1/pictures.py")["prepare"](
        picture.read_bytes()
    )
    score, index = expected(torch.tensor(pixels[None])).logits[0].max(0)
    for line, label in zip(lines, ([], *[[expected.config.id2label[int(index)]]] * 2), strict=True):
        _, found_score, found_index, *found_label = line.split(":")
        assert float(found_score) == pytest.approx(score.item(), abs=1e-3)
        assert (int(found_index), found_label) == (index, label)
