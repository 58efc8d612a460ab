"""Pictures over HTTP, and from the shell."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pictures
import pytest
from pictures import address, picture, saved
from support import serving, wait_until

import inferry
from inferry.protocols.media_fields import SAMPLE_IMAGE

FILES = [saved(picture(0)), saved(picture(1), "JPEG")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    pictures.save(root / "labels")
    pictures.save(root / "vectors", "dinov2", "")
    pictures.save_towers(root / "both", "clip")
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root / "labels", root / "vectors", root / "both") as served:
        yield served


@pytest.fixture(scope="module")
def labels(root):
    with inferry.Classifier(root / "labels") as classifier:
        return [[each._asdict() for each in own] for own in classifier.classify(FILES)]


def test_openais_client_gets_the_librarys_vectors(server, root):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        answer = client.embeddings.create(model="vectors", input=list(map(address, FILES)))
    with inferry.Embedder(root / "vectors") as embedder:
        np.testing.assert_array_equal([x.embedding for x in answer.data], embedder.embed(FILES))


def test_an_address_and_an_upload_get_the_librarys_labels(server, labels):
    answer = server.http.post("/v1/classify", json={"input": list(map(address, FILES))}).json()
    assert [each["labels"] for each in answer["data"]] == labels
    assert server.http.post("/predictions/labels", content=FILES[0]).json() == labels[0]
    assert server.http.post("/predictions/labels", files={"data": FILES[1]}).json() == labels[1]


def test_labels_may_come_with_a_picture(server, root):
    body = {"model": "both", "input": address(FILES[0]), "labels": ["the ferry", "a bird"]}
    with inferry.ZeroShot(root / "both") as chooser:
        expected = [each._asdict() for each in chooser.classify(FILES[0], body["labels"])]
    assert server.http.post("/v1/zero-shot", json=body).json()["data"][0]["labels"] == expected
    assert (
        "only compares" in server.http.post("/v1/zero-shot", json=body | {"multi_label": True}).text
    )

    body = {"model": "both", "input": [address(FILES[0]), "data: a word"]}
    data = server.http.post("/v1/embeddings", json=body).json()["data"]
    with inferry.Embedder(root / "both") as embedder:
        expected = embedder.embed([FILES[0], "data: a word"])
    np.testing.assert_array_equal([each["embedding"] for each in data], expected)
    refusal = server.http.post("/v1/embeddings", json={"model": "both", "input": server.url})
    assert "fetches no URL" in refusal.text


def test_a_request_cannot_name_a_file_or_a_url(server, root):
    (file := root / "secret.png").write_bytes(FILES[0])
    for given in (str(file), file.as_uri(), f"{server.url}/console/icon.svg"):
        answer = server.http.post("/v1/classify", json={"input": [given]})
        assert answer.status_code == 400
        assert "fetches no URL and opens no path" in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/classify", {"input": [address(FILES[0]), address(b"<html>")]}, "input[1] is in none"),
        ("/v1/classify", {"input": "data:image/png;base64,abcde"}, "base64"),
        ("/v1/classify", {"input": "data:image/png;base64,é"}, "base64"),
        ("/v1/classify", {"input": []}, "is empty"),
        ("/v1/embeddings", {"model": "labels", "input": "a"}, "classify images"),
        ("/tokenize", {"model": "labels", "prompt": "a"}, "classify images"),
    ],
)
def test_a_bad_request_is_told_its_cause(path, body, cause, server):
    answer = server.http.post(path, json=body)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_waiting_pictures_are_in_the_ledger(server):
    def held():
        return server.metric("inferry_memory_bytes", model="", use="requests")

    body = {"model": "labels", "input": [SAMPLE_IMAGE] * 1024}
    with ThreadPoolExecutor(1) as pool:
        sent = [pool.submit(server.http.post, "/v1/classify", json=body) for _ in range(20)]
        wait_until(lambda: held() > 1024 * 35 * 35 * 3)
        pool.shutdown(cancel_futures=True)
    assert len(sent[0].result().json()["data"]) == 1024
    wait_until(lambda: held() < 10_000)


def test_a_folder_is_answered_and_a_bad_file_fails_alone(root, labels, tmp_path):
    (tmp_path / "more").mkdir()
    files = {"a.PNG": FILES[0], "b.jpg": FILES[1][:300], "more/c é.jpeg": FILES[1]}
    for name, content in {**files, "._a.png": b"", "notes.txt": b""}.items():
        (tmp_path / name).write_bytes(content)

    def run(*arguments):
        command = [sys.executable, "-m", "inferry", "run", root / "labels", *arguments]
        return list(map(json.loads, subprocess.check_output(command).splitlines()))

    first, bad, last = rows = run("--input", tmp_path)
    assert [row["input"]["file"] for row in rows] == [str(tmp_path / name) for name in files]
    assert [first["score"], last["score"]] == [own[0]["score"] for own in labels]
    assert "b.jpg can't be read" in bad["error"]
    assert run(tmp_path / "a.PNG")[0]["label"] == labels[0][0]["label"]
