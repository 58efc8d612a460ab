"""Ray Serve, on a real cluster: a head, and two worker nodes.

The tests share one deployment, until one of them ends it with SIGTERM.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest
import ray_cluster
import yaml
import zoo
from prometheus_client.parser import text_string_to_metric_families
from skips import need_wheels
from support import INFERRY, wait_until

import inferry
from inferry.core.machine import thread_budget

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

KEY, ADMIN_KEY, PAGE = "user-secret", "admin-secret", "https://app.example.com"
ON_RAY = [*INFERRY, "serve", "--ray", ray_cluster.ADDRESS]
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
# Serve's proxy can't bind its port while the connections of an earlier one are in TIME_WAIT.
AWAIT_PORT = """
import socket, time
while socket.socket().connect_ex(("127.0.0.1", 8000)):
    try:
        socket.socket().bind(("127.0.0.1", 8000))
        break
    except OSError:
        time.sleep(0.5)
"""
FUNCTIONS = """
import os, time
import inferry

def tell(items):
    time.sleep(0.1)
    if isinstance(items[0], str):  # a file, which holds the batch for as long as it is there
        open(items[0], 'w').close()
        while os.path.exists(items[0]):
            time.sleep(0.01)
    facts = {"node": os.environ["NODE"], "replica": os.getpid(), "batch": len(items)}
    return [{"item": item, **facts} for item in items]

def mounted(args):
    from ray import serve
    app = serve.ingress(lambda: inferry.Server({"mine": inferry.Generator(args["model"])}).asgi)
    return serve.deployment(app(), ray_actor_options={"num_cpus": 0}).bind()
"""


@pytest.fixture(scope="module")
def cluster():
    need_wheels("Ray")
    if not ray_cluster.can_isolate():
        pytest.skip("Ray runs only in a network namespace, and unshare can't make one here.")
    with ray_cluster.cluster() as made:
        (made.home / "functions.py").write_text(FUNCTIONS)
        made.env["PYTHONPATH"] = str(made.home)
        made.add_node(0)
        made.workers = {name: made.add_node(4, env={"NODE": name}) for name in "ab"}
        yield made


@contextmanager
def deployed(cluster, endless):
    models = cluster.home / "models"
    zoo.onnx_model(models, "double", zoo.times(2))
    zoo.onnx_model(models, "stateful", zoo.times(2), "max_batch_size: 1 sequence_batching {}")
    flags = ["--replicas=2", "--model-repository=models", "--exit-on-error=false"]
    flags += ["--api-key", KEY, f"--admin-key={ADMIN_KEY}", "--allow-origin", PAGE]
    flags += ["--precision=fp32", "--log-requests", "--drain-seconds=120"]
    log = cluster.home / "log"
    assert cluster.start(sys.executable, "-c", AWAIT_PORT).wait(120) == 0
    with (
        log.open("w") as errors,
        cluster.client(headers={"authorization": f"Bearer {KEY}"}) as http,
    ):
        command = [*ON_RAY, endless, "functions.py:tell", *flags]
        for _ in range(3):  # Serve gives its proxies a minute, which a busy machine can exceed
            http.process = cluster.start(*command, cwd=cluster.home, stderr=errors)
            http.banner = ""
            while "curl" not in http.banner and (line := http.process.stdout.readline()):
                http.banner += line
            if line or "didn't start in time" not in log.read_text():
                break
        assert line, log.read_text()
        yield http


def has_route(http):
    with suppress(httpx.TransportError):
        return "/" in http.get("/-/routes").json()
    return False


@pytest.fixture(scope="module")
def deployment(cluster, endless):
    """Gives a client of the application, and deploys that anew if a test has ended it."""
    with ExitStack() as stack:
        clients = []

        def current():
            if clients and clients[-1].process.poll() is None and not has_route(clients[-1]):
                clients[-1].process.wait(60)
            if not clients or clients[-1].process.poll() is not None:
                clients.append(stack.enter_context(deployed(cluster, endless)))
            return clients[-1]

        yield current


@pytest.fixture
def http(deployment):
    return deployment()


def samples(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_it_answers_as_one_process_does(http, endless):
    assert "endless: fp32 on" in http.banner
    assert "1 thread(s)" in http.banner
    asked = {"prompt": "a", "max_tokens": 20, "temperature": 0}
    generator = inferry.Generator(endless, precision="fp32")
    expected = generator.generate(["a"], max_tokens=20, temperature=0)
    client = openai.OpenAI(base_url=f"{ray_cluster.URL}/v1", api_key=KEY, http_client=http)
    stream = client.completions.create(model="endless", stream=True, **asked)
    assert "".join(each.choices[0].text for each in stream) == expected[0].text
    inferred = http.post("/v2/models/double/infer", json=BODY)
    assert inferred.json()["outputs"][0]["data"] == [2, 4, 6, 8]
    assert len(inferred.headers.get_list("x-request-id")) == 1
    assert "<title>" in http.get("/").text


def test_a_stream_flows_until_its_client_leaves(http):
    def running():
        return sum(each.value for each in samples(http, "inferry_sequences_running"))

    body = {"model": "endless", "prompt": "a", "max_tokens": 199_000, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json={**body, "stream": True}) as stream:
        lines = stream.iter_lines()
        assert (next(lines)[:6], running()) == ("data: ", 1)
    wait_until(lambda: not running())


def test_each_replica_batches_for_itself(http):
    answers = []

    def is_batched():  # on a busy machine, the proxy may at times be slower than the model
        with ThreadPoolExecutor(64) as pool:
            wave = list(pool.map(lambda n: http.post("/predict/tell", json=n).json(), range(64)))
        assert [each["item"] for each in wave] == list(range(64))
        answers.extend(wave)
        return max(each["batch"] for each in wave) > 5  # where Serve would stop, left alone

    wait_until(is_batched)
    assert len({each["replica"] for each in answers}) == 2


def test_the_figures_are_those_of_all_replicas(http):
    def figures():
        [stats] = http.get("/v2/models/double/stats").json()["model_stats"]
        rows = sum(e["batch_size"] * e["compute_infer"]["count"] for e in stats["batch_stats"])
        counted = samples(http, "nv_inference_request_success_total")
        assert len({each.labels["ray_replica"] for each in counted}) == 2
        console = http.get("/console/state").json()["totals"]["rows"]
        return stats["inference_count"], rows, sum(each.value for each in counted), console

    before = figures()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: http.post("/v2/models/double/infer", json=BODY), range(32)))
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [32] * 4
    assert http.get("/v2/models/absent/stats").status_code == 404


def test_what_lies_in_one_replica_is_refused(http):
    for action in ("load", "unload"):
        reply = http.post(
            f"/v2/repository/models/double/{action}",
            headers={"authorization": f"Bearer {ADMIN_KEY}"},
        )
        assert (reply.status_code, "only one of the replicas" in reply.text) == (501, True)
    assert "may reach another" in http.post("/v2/models/stateful/infer", json=BODY).text
    region = {"key": "/region", "byte_size": 4}
    reply = http.post("/v2/systemsharedmemory/region/r/register", json=region)
    assert (reply.status_code, "another machine" in reply.text) == (501, True)


def test_keys_and_origins_hold_and_no_log_has_a_key(http, cluster):
    def status(path, **headers):
        return http.get(path, headers=headers).status_code

    guarded = ["/v2", "/v1/models", "/metrics", "/v2/models/stats", "/console/state"]
    assert [status(path, authorization="Bearer no") for path in guarded] == [401] * 5
    assert status("/v2/health/live", authorization="") == 200
    assert http.post("/v2/repository/models/double/load").status_code == 403
    assert [status("/v1/models", origin=each) for each in (PAGE, "null")] == [200, 403]
    logs = [cluster.home / "log", *filter(Path.is_file, cluster.logs.rglob("*"))]
    text = b"".join(file.read_bytes() for file in logs)
    # Ray shows the command line on its dashboard.
    text += Path(f"/proc/{http.process.pid}/cmdline").read_bytes()
    assert b"GET '/v1/models' 403" in text
    assert not any(key.encode() in text for key in (KEY, ADMIN_KEY))


def test_a_proxy_that_listens_otherwise_is_not_passed_over(http, cluster):
    second = cluster.start(*ON_RAY, "functions.py:tell", "--http-port=8001", stderr=subprocess.PIPE)
    error = second.communicate()[1]
    assert "already runs on this cluster, at 127.0.0.1:8000 with no TLS" in error


def test_a_node_is_lost_under_load(http, cluster):
    """The node is put back, and Ray leaves the replicas where they are."""
    replies, done = [], threading.Event()

    def call(caller):
        for turn in range(sys.maxsize):
            if done.is_set():
                return
            replies.append(([caller, turn], http.post("/predict/tell", json=[caller, turn])))

    def replicas_on(node):
        answers = [reply.json() for _, reply in replies[-200:] if reply.is_success]
        return len({each["replica"] for each in answers if each["node"] == node})

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call, number) for number in range(8)]
        try:
            wait_until(lambda: replicas_on("a") and replicas_on("b"))
            cluster.remove_node(cluster.workers["b"])
            wait_until(lambda: replicas_on("a") == 2, 120)
            cluster.workers["b"] = cluster.add_node(4, env={"NODE": "b"})
        finally:
            done.set()
    for caller in callers:
        caller.result()  # none has timed out
    failed = [reply for _, reply in replies if not reply.is_success]
    assert all(reply.json()["item"] == item for item, reply in replies if reply.is_success)
    assert all(reply.is_server_error for reply in failed)
    assert len(failed) < len(replies) / 4


def test_the_ray_services_config_deploys_and_so_does_a_mounted_server(http, cluster, llama):
    service = yaml.safe_load((Path(__file__).parents[2] / "deploy/ray-service.yaml").read_text())
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    config["http_options"]["host"] = "127.0.0.1"
    [ours] = config["applications"]
    ours |= {"name": "built", "route_prefix": "/built"}
    ours["args"]["models"] = [str(llama)]
    ours["runtime_env"] = {"env_vars": {"INFERRY_API_KEY": "another", "INFERRY_HOST": "0.0.0.0"}}
    mounted = {"name": "mounted", "route_prefix": "/llm", "import_path": "functions:mounted"}
    config["applications"].append({**mounted, "args": {"model": str(llama)}})
    cluster.deploy(config)
    assert http.get("/built/v1/models").status_code == 401
    state = http.get("/built/console/state", headers={"authorization": "Bearer another"}).json()
    facts = state["models"][0]["facts"]
    assert (facts["precision"], facts["threads"]) == ("int8", min(2, thread_budget()))
    streamed = http.post("/llm/v1/completions", json={"prompt": "a", "stream": True})
    assert streamed.text.endswith("data: [DONE]\n\n")


def test_sigterm_withdraws_the_routes_and_lets_a_request_finish(http, cluster):
    held = cluster.home / "held"
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(http.post, "/predict/tell", json=str(held))
        try:
            wait_until(held.exists)
            http.process.terminate()
            wait_until(lambda: "/" not in http.get("/-/routes").json())
            with pytest.raises(subprocess.TimeoutExpired):
                http.process.wait(2)
        finally:
            held.unlink()
        assert reply.result().json()["item"] == str(held)
    assert http.process.wait(60) == 0


def test_a_replica_that_cannot_load_ends_the_command_with_the_cause(cluster):
    (cluster.home / "cut.onnx").write_bytes(b"\x08\x07\x12")
    process = cluster.start(*ON_RAY, "cut.onnx", cwd=cluster.home, stderr=subprocess.PIPE)
    last = process.stderr.read().splitlines()[-1]
    assert (process.wait(), last[:26]) == (1, "Error: cut.onnx is cut off")
