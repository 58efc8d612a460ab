"""A real server that loads on demand, with the clients that people have."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import pytest
import tiny
import tritonclient.grpc as triton
import zoo
from support import INFERRY, serving, wait_until

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0}
COMMIT = "c0ffee" * 6 + "0123"


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_demand")
    tiny.save(tiny.model("bert", ""), folder / "embed")
    (folder / "functions.py").write_text("def same(items):\n    return items\n")
    zoo.onnx_model(folder / "models", "double", zoo.times(2, "N, 1"))
    zoo.common(folder / "models")
    named = [f"one={llama}", f"two={llama}", folder / "embed", f"{folder}/functions.py:same"]
    flags = ["--on-demand", "--max-loaded-models", 1, "--model-repository", folder / "models"]
    with serving(*named, *flags, "--grpc-port", 0, "--metrics-port", 0) as served:
        yield served


def loaded(server):
    states = server.http.get("/health").raise_for_status().json()["models"]
    return {name for name, state in states.items() if state != "unloaded"}


def test_nothing_is_loaded_until_it_is_asked_for(server):
    assert "one: loads on demand" in server.banner
    assert not loaded(server)
    assert server.http.get("/v2/health/ready").status_code == 200
    assert {"one", "embed", "double"} <= {model.id for model in server.client.models.list()}
    assert [each.model for each in ollama.Client(server.url).list().models] == [
        "one",
        "two",
        "embed",
    ]


def test_requests_for_more_models_than_may_be_loaded_all_get_their_answers(server):
    def chat(name):
        return server.client.chat.completions.create(model=name, **HI).choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(chat, ["one", "two"] * 6))) == 1
    assert len(loaded(server)) == 1
    assert server.metric("inferry_model_evictions_total") >= 1
    assert server.metric("inferry_memory_bytes", use="weights") > 100_000


def test_every_protocol_loads_its_model(server):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [3]}
    for path, body, expected in (
        ("/v2/models/double/infer", {"inputs": [x]}, "[6.0]"),
        ("/embed", {"model": "embed", "inputs": "a"}, "[["),
        ("/v1/models/double:predict", {"instances": [[3]]}, "[[6.0]]"),
        ("/v2/models/one/generate", {"text_input": "a", "max_tokens": 1}, "text_output"),
        ("/predictions/double", [3], "6.0"),
        ("/v1/messages", {"model": "two", **HI}, "content"),
        ("/predict/same", "an item", "an item"),
    ):
        assert expected in server.http.post(path, json=body).raise_for_status().text
    assert loaded(server) == {"two", "same"}

    client, tensor = (
        triton.InferenceServerClient(server.address("gRPC")),
        triton.InferInput("x", [1, 1], "FP32"),
    )
    tensor.set_data_from_numpy(np.full((1, 1), 3, np.float32))
    assert client.is_model_ready("double")
    assert client.infer("double", [tensor]).as_numpy("y") == 6
    assert client.get_model_metadata("one").inputs[0].name == "text_input"
    answers = []
    client.start_stream(lambda result, error: answers.append(error or result.get_response().id))
    for number in "012":
        client.async_stream_infer("double", [tensor], request_id=number)
    client.stop_stream()
    assert answers == [*"012"]


def test_an_ensemble_and_a_caller_bring_the_models_that_they_need(server):
    server.http.post("/v2/models/diamond/generate", json={"x": [[1]]}).raise_for_status()
    assert loaded(server) - {"same"} == {"diamond", "scale", "echo"}
    called = server.http.post("/v2/models/call/generate", json={"model": "double", "x": [[4]]})
    assert (called.json()["y"], loaded(server) - {"same"}) == (8, {"call", "double"})
    server.client.chat.completions.create(model="one", **HI)
    assert loaded(server) - {"same"} == {"one"}


def test_ollamas_keep_alive(server):
    client = ollama.Client(server.url)
    assert client.generate("one", keep_alive=-1).done_reason == "load"
    assert [(each.model, each.expires_at.year) for each in client.ps().models] == [("one", 9999)]
    assert client.generate("one", keep_alive=0).done_reason == "unload"
    wait_until(lambda: not client.ps().models)
    wait_until(lambda: not server.metric("inferry_memory_bytes", model="one"))
    with pytest.raises(ollama.ResponseError, match="keep_alive: 'soon' is no duration"):
        client.generate("one", keep_alive="soon")


def test_the_consoles_load_calls_off_its_unload(server):
    for action in ("load", "unload", "load"):
        server.http.post(f"/console/{action}/one").raise_for_status()
    time.sleep(0.6)  # in which idle models are looked for three times
    assert "one" in loaded(server)


@pytest.fixture
def hub(llama, tmp_path):
    """The environment of a command whose cache has org/tiny, and a download that was cut off."""
    for name in ("tiny", "partial"):
        home = tmp_path / f"hub/models--org--{name}"
        shutil.copytree(llama, home / "blobs")
        (snapshot := home / "snapshots" / COMMIT).mkdir(parents=True)
        for blob in (home / "blobs").glob("*" if name == "tiny" else "*.json"):
            (snapshot / blob.name).symlink_to(blob)
        (home / "refs").mkdir()
        (home / "refs/main").write_text(COMMIT)
    return {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}


def test_with_no_model_named_it_serves_the_cache_and_nothing_else(hub, llama):
    def command(*words):
        return subprocess.run([*INFERRY, *words], env=hub, capture_output=True, text=True)

    with serving("--on-demand", env=hub) as server:
        assert [(each.id, each.revision) for each in server.client.models.list()] == [
            ("org/tiny", COMMIT)
        ]
        assert server.client.chat.completions.create(model="tiny", **HI).usage.completion_tokens
        for name in ("org/partial", tiny.SMOLLM, str(llama)):
            assert (
                server.http.post("/v1/chat/completions", json={"model": name, **HI}).status_code
                == 404
            )
    [_, line] = command("list").stdout.splitlines()
    assert line.split()[:3] == ["org/tiny", "generate", "text"]
    assert "org/tiny is here: 0.4" in command("pull", "org/tiny").stdout
    assert "Removed org/tiny, which frees 0.4" in command("rm", "org/tiny").stdout
    assert "not in the hub's cache" in command("rm", "org/tiny").stderr


def test_what_exceeds_the_budget_is_refused_with_the_figures():
    command = [*INFERRY, "serve", f"a={tiny.GPT2}", f"b={tiny.GPT2}", "--http-port=0"]
    ended = subprocess.run(
        [*command, "--memory-budget=700MB"], capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 1
    said = ended.stdout + ended.stderr
    assert "b failed to load. The weights need 249 MB in bf16, and" in said
    assert "is left of the memory budget of 700 MB. In int" in said
