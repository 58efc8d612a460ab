"""Loading, reloading and unloading; flags; starting and stopping."""

import json
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
import zoo
from clients import floats, inferry_serving, inputs_of
from support import INFERRY, serving, wait_until
from tritonclient.utils import InferenceServerException

POLL = ["--model-control-mode=poll", "--repository-poll-secs=0.05"]
EXPLICIT = "--model-control-mode=explicit"
X = floats(1, 1, 1, 1)


def factor(server, model, **options):
    return server.y(model, X, **options)[0][0]


def index(server, name):
    lines = server.http.get_model_repository_index()
    return [(e.get("version"), e.get("state"), e.get("reason")) for e in lines if e["name"] == name]


@contextmanager
def traffic(server, model):
    """Yields the factors, or errors, that four busy clients have seen."""
    seen, done = set(), threading.Event()

    def ask():
        while not done.is_set():
            try:
                seen.add(factor(server, model))
            except InferenceServerException as error:
                seen.add(str(error))

    threads = [threading.Thread(target=ask) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_polling_drops_no_request_and_survives_a_broken_version(tmp_path):
    zoo.onnx_model(tmp_path, "m", zoo.times(1))
    with inferry_serving(tmp_path, *POLL) as server, traffic(server, "m") as seen:
        wait_until(lambda: 1 in seen)
        zoo.onnx_model(tmp_path, "m", zoo.times(2), version=2)
        wait_until(lambda: 2 in seen)
        (zoo.folder(tmp_path, "m", versions=[3]) / "3" / "model.onnx").write_bytes(b"half a fi")
        wait_until(lambda: "3/model.onnx" in str(index(server, "m")))
        assert (factor(server, "m"), server.http.is_server_ready()) == (2, True)
        zoo.onnx_model(tmp_path, "m", zoo.times(3), version=3)
        wait_until(lambda: 3 in seen)
        zoo.python(tmp_path, "m", "scale", "max_batch_size: 4" + zoo.XY, versions=[4], seconds=0.01)
        wait_until(lambda: 4 in seen)
        zoo.python(tmp_path, "m", "scale", "max_batch_size: 4" + zoo.XY, versions=[4], factor=5)
        wait_until(lambda: 5 in seen)
        wait_until(lambda: len(psutil.Process(server.served.process.pid).children()) == 1)
    assert seen == {1, 2, 3, 4, 5}


def test_polling_finds_new_models_and_lets_go_of_removed_ones(tmp_path):
    with inferry_serving(tmp_path, *POLL) as server:
        zoo.ensemble(
            tmp_path, "e", zoo.XY.replace("-1", "-1, 4"), zoo.step("m", {"x": "x"}, {"y": "y"})
        )
        wait_until(lambda: "There is no model 'm'" in str(index(server, "e")))
        assert not server.http.is_server_ready()
        zoo.onnx_model(tmp_path, "m", zoo.times(2))
        wait_until(server.http.is_server_ready)
        assert factor(server, "e") == 2
        shutil.rmtree(tmp_path / "e")
        wait_until(lambda: not server.http.is_model_ready("e"))
        assert factor(server, "m") == 2


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", ["10"]),
        ("version_policy { latest { num_versions: 2 } }", ["2", "10"]),
        ("version_policy { all {} }", ["1", "2", "10"]),
        ("version_policy { specific { versions: [1, 7] } }", ["1"]),
    ],
)
def test_version_policies(tmp_path, policy, served):
    for version in (1, 2, 10, "011", "old"):
        zoo.onnx_model(tmp_path, "m", zoo.times(len(str(version))), policy, version)
    with inferry_serving(tmp_path) as server:
        assert server.http.get_model_metadata("m")["versions"] == served
        assert factor(server, "m") == len(served[-1])


def test_explicit_mode(tmp_path):
    journal = tmp_path / "journal"
    zoo.python(tmp_path, "m", "scale", "max_batch_size: 4" + zoo.XY, journal=journal)
    zoo.ensemble(tmp_path, "e", "max_batch_size: 4" + zoo.XY, zoo.step("m", {"x": "x"}, {"y": "y"}))
    zoo.folder(tmp_path, "broken", "max_batch_size: many")
    with inferry_serving(tmp_path, EXPLICIT) as server:
        assert index(server, "m") == [(None, None, None)]
        server.http.load_model("e")
        assert factor(server, "e") == 1
        with pytest.raises(InferenceServerException, match=r"400.*config.pbtxt:1"):
            server.http.load_model("broken")
        for name in ("nobody", "..", str(tmp_path / "m")):
            with pytest.raises(InferenceServerException, match=r"NOT_FOUND"):
                server.grpc.load_model(name)
        assert server.http.is_server_ready()
        server.grpc.unload_model("e", unload_dependents=True)
        wait_until(lambda: index(server, "m") == [("1", "UNAVAILABLE", "unloaded")])
        assert "finalized" in journal.read_text()


def test_a_load_takes_no_file_or_path_from_the_network(tmp_path):
    zoo.python(tmp_path, "m", "scale", zoo.XY)
    with inferry_serving(tmp_path, EXPLICIT, "--load-model=m") as server:
        config = server.http.get_model_config("m")
        for change in [
            {"default_model_filename": "../../other.py"},
            {"default_model_filename": "other.py"},
            {"parameters": {"journal": {"string_value": str(tmp_path / "x")}}},
            {"output": [{**config["output"][0], "label_filename": "config.pbtxt"}]},
        ]:
            with pytest.raises(InferenceServerException, match="can't name a file"):
                server.http.load_model("m", config=json.dumps(config | change))
        for client in (server.http, server.grpc):
            with pytest.raises(InferenceServerException, match="never taken from the network"):
                client.load_model("m", config="{}", files={"file:1/model.py": b"print()"})
            with pytest.raises(InferenceServerException, match="--allow-client-shm"):
                client.register_system_shared_memory("region", "/key", 8)


def test_a_sequence_ends_on_the_version_that_began_it(tmp_path):
    def write(factor):
        batching = "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
        zoo.python(tmp_path, "m", "scale", f"max_batch_size: 2 {zoo.XY} {batching}", factor=factor)

    write(1)
    with inferry_serving(tmp_path, EXPLICIT, "--load-model", "*") as server:
        assert factor(server, "m", sequence_id=1, sequence_start=True) == 1
        for new in (2, 3):
            write(new)
            server.http.load_model("m")
            assert factor(server, "m", sequence_id=new, sequence_start=True) == new
        assert [factor(server, "m", sequence_id=i, sequence_end=True) for i in (1, 2, 3)] == [
            1,
            2,
            3,
        ]
        wait_until(lambda: len(psutil.Process(server.served.process.pid).children()) == 1)


def test_a_model_that_fails_at_the_start(tmp_path):
    zoo.onnx_model(tmp_path, "good", zoo.times(2))
    (zoo.folder(tmp_path, "bad") / "1" / "model.py").write_text("\nimport no_such_thing")
    command = [*INFERRY, "serve", "--model-store", tmp_path, "--http-port=0"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "model.py:2: ModuleNotFoundError" in ended.stderr
    with inferry_serving(tmp_path, "--exit-on-error=false") as server:
        assert (factor(server, "good"), server.http.is_server_ready()) == (2, False)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*no_such_thing"):
            factor(server, "bad")
    with inferry_serving(tmp_path, "--exit-on-error=0", "--strict-readiness", "off") as server:
        assert server.grpc.is_server_ready()


def test_what_has_no_effect_is_named_once(tmp_path):
    config = """optimization { priority: PRIORITY_MAX } version_policy { all {} }
        parameters { key: "colour" value { string_value: "red" } }"""
    for version in (1, 2):
        zoo.onnx_model(tmp_path / "models", "m", zoo.times(2), config, version)
    flags = [
        "--pinned-memory-pool-byte-size",
        "0",
        "--backend-config=python,shm-region-prefix-name=a",
    ]
    with inferry_serving(
        tmp_path / "models", *flags, "--log-file", tmp_path / "log", *POLL
    ) as server:
        zoo.onnx_model(tmp_path / "models", "m", zoo.times(3), version=3)
        wait_until(lambda: factor(server, "m") == 3)
    log = (tmp_path / "log").read_text()
    names = ("config.pbtxt:1: optimization.priority", "'colour'", "--pinned-memory", "shm-region")
    assert [log.count(name) for name in names] == [1] * 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--grpc-use-ssl=true"], "--grpc-use-ssl isn't supported"),
        (["--http-restricted-api", "inference:key=1"], "--http-restricted-api"),
        (["--load-model=m"], "explicit"),
        (["--strict-readiness=perhaps"], "true or false"),
        (["--cache-config=redis,host=a"], "local,size=BYTES"),
        (["--model-repository=hdfs://models"], "can't be read from hdfs://"),
    ],
)
def test_flags_that_cannot_be_honoured(tmp_path, flags, cause):
    command = [*INFERRY, "serve", f"--model-repository={tmp_path}", "--http-port=0", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode
    assert cause in ended.stderr


def test_it_listens_on_loopback_and_drains_both_protocols(tmp_path):
    files = {"gate": tmp_path / "gate", "journal": tmp_path / "journal"}
    zoo.python(tmp_path / "models", "m", "scale", zoo.XY, **files)
    with inferry_serving(tmp_path / "models") as server:
        process = psutil.Process(server.served.process.pid)
        family = [process, *process.children()]
        sockets = [s for each in family for s in each.net_connections() if s.status == "LISTEN"]
        assert [s.laddr.ip.removeprefix("::ffff:") for s in sockets] == ["127.0.0.1"] * 3
        over_grpc, answers = server.send("m", {"x": floats(-5)[0]}), []
        wait_until(files["journal"].exists)

        def over_http():
            with tritonclient.http.InferenceServerClient(server.addresses["http"]) as client:
                result = client.infer("m", inputs_of(tritonclient.http, {"x": X[0]}))
                answers.append(result.as_numpy("y")[0])

        (thread := threading.Thread(target=over_http)).start()
        wait_until(lambda: server.metric("nv_inference_pending_request_count"))
        for each in family:  # as a service manager does
            each.send_signal(signal.SIGTERM)
        wait_until(lambda: not any(s.status == "LISTEN" for s in process.net_connections()))
        files["gate"].touch()
        thread.join()
        assert (over_grpc().as_numpy("y").item(), answers) == (-5, [1])
        assert server.served.process.wait(30) == 0
        assert "finalized" in files["journal"].read_text()
        assert not any(each.is_running() for each in family)


def test_no_process_outlives_a_killed_server(tmp_path):
    zoo.python(tmp_path, "m", "scale", zoo.XY)
    with inferry_serving(tmp_path) as server:
        children = psutil.Process(server.served.process.pid).children()
        assert len(children) == 1
    wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))


def test_a_language_model_in_a_repository(tmp_path, llama, generator):
    shutil.copytree(llama, tmp_path / "llm" / "1")
    (tmp_path / "llm" / "config.pbtxt").write_text(zoo.parameters(precision="fp32"))
    options = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    expected = generator.generate("A ferry", **options).text
    with inferry_serving(tmp_path) as server:
        body = {"text_input": "A ferry", "parameters": options}
        assert (
            server.raw.post("/v2/models/llm/generate", json=body).json()["text_output"] == expected
        )
        events = server.raw.post("/v2/models/llm/generate_stream", json=body).text.split("data: ")
        assert "".join(json.loads(event)["text_output"] for event in events[1:]) == expected
        arrays = {"text_input": np.array([b"A ferry"], object)}
        result = server.infer("llm", arrays, parameters=options)
        assert result.as_numpy("text_output").item().decode() == expected
        reply = server.raw.post("/v1/completions", json={"prompt": "A ferry", **options})
        assert reply.json()["choices"][0]["text"] == expected
        reply = server.raw.post("/v2/models/llm/generate_stream", json={**body, "max_token": 1})
        assert (reply.status_code, "Did you mean max_tokens" in reply.text) == (400, True)
    with serving(llama, "--precision=fp32") as served:
        assert (
            served.http.post("/v2/models/tiny/generate", json=body).json()["text_output"]
            == expected
        )


def test_grpc_alone(tmp_path):
    zoo.onnx_model(tmp_path, "m", zoo.times(2))
    flags = ["--allow-http=false", "--allow-metrics=false", "--grpc-port=0"]
    command = [*INFERRY, "serve", f"--model-repository={tmp_path}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        address = process.stdout.readline().split()[2].rstrip(",")
        with tritonclient.grpc.InferenceServerClient(address) as client:
            ready = wait_until(client.is_server_ready)
            listening = [s for s in psutil.Process(process.pid).net_connections() if not s.raddr]
            process.terminate()
            assert (ready, len(listening), process.wait(30)) == (True, 1, 0)
