"""Ray Serve, on a real cluster: a head, and two worker nodes.

The tests share one deployment behind the default proxy, until one of them ends it with SIGTERM.
"""

import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import anthropic
import httpx
import huggingface_hub
import numpy as np
import ollama
import openai
import pictures
import pytest
import ray_cluster
import sounds
import tiny
import tree_models
import yaml
import zoo
from prometheus_client.parser import text_string_to_metric_families
from skips import need_wheels
from support import INFERRY, wait_until

import inferry
from inferry.core.machine import thread_budget
from inferry.engine.hub import find_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

KEY, ADMIN_KEY, PAGE = "user-secret", "admin-secret", "https://app.example.com"
ON_RAY = [*INFERRY, "serve", "--ray", ray_cluster.ADDRESS]
ON_DEMAND = "eyes", "labels", "embed", "whisper", "base"  # the last has an adapter
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
ROLLOUT = "[weights]\n1 = 1\n2 = 1\n[labels]\nstable = 1\n[shadow]\nversion = 3"
TREES = tree_models.boosted("xgboost", "Regressor").fit(np.eye(4), np.arange(4))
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


def save_on_demand_models(home):
    pictures.save_seeing(home / "eyes", "idefics3")
    pictures.save(home / "labels")
    tiny.save(tiny.model("bert", ""), home / "embed")
    (home / "whisper").symlink_to(find_checkpoint(sounds.WHISPER).path)
    tables = (f"[models.{name}]\non-demand = true\n" for name in ON_DEMAND)
    base = tiny.save(tiny.model(), home / "base")
    tiny.save_adapter(tiny.model(), base, home / "sql", target_modules="all-linear")
    (home / "inferry.toml").write_text("".join(tables) + 'lora = ["sql=./sql"]')


@pytest.fixture(scope="module")
def cluster():
    need_wheels("Ray")
    if not ray_cluster.can_isolate():
        pytest.skip("Ray runs only in a network namespace, and unshare can't make one here.")
    with ray_cluster.cluster() as made:
        (made.home / "functions.py").write_text(FUNCTIONS)
        made.env["PYTHONPATH"] = str(made.home)
        save_on_demand_models(made.home)
        made.add_node(0)
        made.workers = {name: made.add_node(4, env={"NODE": name}) for name in "ab"}
        yield made


@contextmanager
def deployed(cluster, endless):
    models = cluster.home / "models"
    zoo.onnx_model(models, "double", zoo.times(2))
    zoo.onnx_model(models, "stateful", zoo.times(2), "max_batch_size: 1 sequence_batching {}")
    for version in (1, 2, 3):
        zoo.onnx_model(models, "rolled", zoo.times(version), version=version)
    (models / "rolled/rollout.toml").write_text(ROLLOUT)
    tree_models.save(TREES, models / "trees/1/model.ubj")
    flags = ["--replicas=2", "--model-repository=models", "--exit-on-error=false"]
    flags += ["--api-key", KEY, f"--admin-key={ADMIN_KEY}", "--allow-origin", PAGE]
    flags += ["--precision=fp32", "--log-requests", "--drain-seconds=120"]
    flags += ["--config=inferry.toml"]
    log = cluster.home / "log"
    with (
        log.open("w") as errors,
        cluster.client(headers={"authorization": f"Bearer {KEY}"}) as http,
    ):
        command = [*ON_RAY, endless, "functions.py:tell", *(f"{x}={x}" for x in ON_DEMAND), *flags]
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


def openai_client(http):
    return openai.OpenAI(
        base_url=f"{http.base_url}/v1", api_key=KEY, http_client=http, max_retries=0
    )


def ollama_client(http):
    headers = {"authorization": f"Bearer {KEY}"}
    return ollama.Client(str(http.base_url), headers=headers, trust_env=False)


def total(http, name):
    return sum(each.value for each in samples(http, name))


def turn_takers(http):
    """For each API, what sends a conversation, and tells how many of its tokens were cached."""
    client, asked = openai_client(http), {"model": "endless", "max_tokens": 2}

    def chat(messages):
        *_, last = client.chat.completions.create(
            messages=messages, stream=True, stream_options={"include_usage": True}, **asked
        )
        return last.usage.prompt_tokens_details.cached_tokens

    def completions(messages):
        prompt = "\n".join(each["content"] for each in messages)
        return client.completions.create(
            prompt=prompt, **asked
        ).usage.prompt_tokens_details.cached_tokens

    def responses(messages):
        answer = client.responses.create(
            model="endless", input=messages, max_output_tokens=16, store=False
        )
        return answer.usage.input_tokens_details.cached_tokens

    def anthropics(messages):
        with (
            anthropic.Anthropic(base_url=str(http.base_url), api_key=KEY, max_retries=0) as own,
            own.messages.stream(messages=messages, **asked) as stream,
        ):
            return stream.get_final_message().usage.cache_read_input_tokens

    def ollamas(messages):  # whose answers don't say
        before = total(http, "inferry_cached_tokens_total")
        list(ollama_client(http).chat("endless", messages, stream=True, options={"num_predict": 2}))
        return total(http, "inferry_cached_tokens_total") - before

    return chat, completions, responses, anthropics, ollamas


def check_that_conversations_find_their_prefixes(http):
    """A turn of 300 letters has over 200 tokens. Left to the proxy, half would miss the last."""
    for take_turn in turn_takers(http):
        messages, cached = [], []
        for _ in range(5):
            messages.append({"role": "user", "content": secrets.token_hex(150)})
            cached.append(take_turn(messages))
            messages.append({"role": "assistant", "content": "I see."})
        assert min(np.diff(cached)) > 200, (take_turn.__name__, cached)


def check_that_responses_are_found(http):
    responses, asked = openai_client(http).responses, {"model": "endless", "max_output_tokens": 16}
    last = responses.create(input="Hello", **asked)
    for _ in range(4):
        assert responses.retrieve(last.id).output_text == last.output_text
        reference = {"type": "item_reference", "id": last.output[0].id}
        responses.create(input=[reference, {"role": "user", "content": "And?"}], **asked)
        earlier = last
        *_, done = responses.create(
            input="And?", previous_response_id=last.id, stream=True, **asked
        )
        last = done.response
        assert last.usage.input_tokens > earlier.usage.input_tokens
        responses.delete(earlier.id)
        with pytest.raises(openai.NotFoundError, match="There is no response"):
            responses.retrieve(earlier.id)


def test_haproxy_is_the_default_though_no_node_asked_for_it(http, cluster):
    assert list(cluster.home.glob("*/cfg"))
    assert "Python proxy" not in (cluster.home / "log").read_text()


def test_a_conversation_goes_to_the_replica_that_holds_its_prefix(http):
    check_that_conversations_find_their_prefixes(http)


def test_a_stored_response_is_found_from_either_replica(http):
    check_that_responses_are_found(http)


def test_an_adapter_answers_in_each_replica(http, cluster):
    options = {"max_tokens": 8, "temperature": 0}
    with inferry.Generator(cluster.home / "sql", precision="fp32") as merged:
        expected = merged.generate(tiny.PROSE[:60], **options).text
    complete = partial(openai_client(http).completions.create, prompt=tiny.PROSE[:60], **options)
    assert {complete(model="sql").choices[0].text for _ in range(4)} == {expected}
    assert complete(model="base").choices[0].text != expected


def test_a_rollout_has_its_weights_labels_and_shadow(http):
    def versions(path):
        return {http.post(f"{path}/infer", json=BODY).json()["model_version"] for _ in range(30)}

    assert versions("/v2/models/rolled") == {"1", "2"}
    assert versions("/v2/models/rolled/versions/stable") == {"1"}
    wait_until(lambda: total(http, "inferry_shadow_requests_total") > 0)


def test_trees_give_their_librarys_answer(http):
    answer = http.post("/v1/models/trees:predict", json={"instances": np.eye(4).tolist()}).json()
    np.testing.assert_allclose(np.ravel(answer["predictions"]), TREES.predict(np.eye(4)), 1e-6)


def test_a_shared_system_prompt_is_spread_over_the_replicas(http):
    responses, rules = openai_client(http).responses, secrets.token_hex(300)
    asked = {"model": "endless", "instructions": rules, "max_output_tokens": 16}
    answers = [responses.create(input=f"Question {n}", **asked) for n in range(12)]
    assert len({each.id[:-32] for each in answers}) == 2


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"input": [1, {}], "previous_response_id": 1}']
)
def test_a_bad_body_is_refused_by_its_own_route(http, body):
    for path in ("/v1/responses", "/v1/messages", "/api/chat"):
        reply = http.post(path, content=body)
        assert (reply.status_code, "error" in reply.json()) == (400, True)


def test_ollama_and_the_console_load_and_unload_in_every_replica(http):
    client = ollama_client(http)

    def loaded():
        return {"eyes" in [each.model for each in client.ps().models] for _ in range(4)}

    assert "eyes" in [each.model for each in client.list().models]
    client.generate("eyes", "Hi", options={"num_predict": 1})  # in one of them
    assert loaded() == {True}
    assert client.generate("eyes").done_reason == "load"
    cards = [http.get("/v1/models/eyes").json() for _ in range(4)]
    assert {each["state"] for each in cards} == {"ready"}
    assert client.generate("eyes", keep_alive=0).done_reason == "unload"
    wait_until(lambda: loaded() == {False})
    http.post("/console/load/eyes").raise_for_status()
    assert {http.get("/v1/models/eyes").json()["state"] for _ in range(4)} == {"ready"}
    assert http.post("/console/unload/eyes").status_code == 403
    as_admin = {"authorization": f"Bearer {ADMIN_KEY}"}
    http.post("/console/unload/eyes", headers=as_admin).raise_for_status()
    wait_until(lambda: loaded() == {False})


def test_pictures_in_a_chat_and_as_uploads(http, cluster):
    file = pictures.saved(pictures.picture())
    text = {"type": "text", "text": "What is it?"}
    with inferry.Generator(cluster.home / "eyes", precision="fp32") as generator:
        messages = [{"role": "user", "content": [{"type": "image", "image": file}, text]}]
        expected = generator.chat(messages, max_tokens=8, temperature=0).text
    messages[0]["content"][0] = {"type": "image_url", "image_url": {"url": pictures.address(file)}}
    answer = openai_client(http).chat.completions.create(
        model="eyes", messages=messages, max_tokens=8, temperature=0
    )
    assert answer.choices[0].message.content == expected
    labels = http.post("/predictions/labels", files={"data": file}).json()
    assert {each["label"] for each in labels} == {"ferry", "bird", "cloud"}


def test_a_recording_is_uploaded_and_its_text_streamed(http):
    file = "clip.wav", sounds.encoded(sounds.speech())
    transcriptions = openai_client(http).audio.transcriptions
    *deltas, done = transcriptions.create(model="whisper", file=file, stream=True, language="en")
    assert "".join(each.delta for each in deltas) == done.text
    assert sounds.likeness(done.text, sounds.SENTENCE) > 0.5


def test_teis_embeddings_and_tokenizing(http, cluster):
    client = huggingface_hub.InferenceClient(f"{http.base_url}/embed?model=embed", token=KEY)
    with inferry.Embedder(cluster.home / "embed", precision="fp32") as embedder:
        expected = embedder.embed(["the ferry"])
    np.testing.assert_allclose(
        client.feature_extraction("the ferry", normalize=False), expected, 1e-5
    )
    tokens = http.post("/tokenize", json={"model": "endless", "prompt": "the ferry"}).json()[
        "tokens"
    ]
    assert tokens == tiny.tokenizer().encode("the ferry")


def test_it_answers_as_one_process_does(http, endless):
    assert "endless: fp32 on" in http.banner
    assert "1 thread(s)" in http.banner
    asked = {"prompt": "a", "max_tokens": 20, "temperature": 0}
    generator = inferry.Generator(endless, precision="fp32")
    expected = generator.generate(["a"], max_tokens=20, temperature=0)
    stream = openai_client(http).completions.create(model="endless", stream=True, **asked)
    assert "".join(each.choices[0].text for each in stream) == expected[0].text
    inferred = http.post("/v2/models/double/infer", json=BODY)
    assert inferred.json()["outputs"][0]["data"] == [2, 4, 6, 8]
    assert len(inferred.headers.get_list("x-request-id")) == 1
    assert "<title>" in http.get("/").text


def test_a_stream_flows_until_its_client_leaves(http):
    """The prompt is one replica's, so the other passes its requests on."""

    def running():
        return total(http, "inferry_sequences_running")

    body = {"model": "endless", "prompt": "a" * 200, "max_tokens": 199_000, "ignore_eos": True}
    for _ in range(4):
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

    def logged():
        logs = [cluster.home / "log", *filter(Path.is_file, cluster.logs.rglob("*"))]
        return b"".join(file.read_bytes() for file in logs)

    wait_until(lambda: b"GET '/v1/models' 403" in logged())
    # Ray shows the command line on its dashboard.
    text = logged() + Path(f"/proc/{http.process.pid}/cmdline").read_bytes()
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
            try:
                replies.append(([caller, turn], http.post("/predict/tell", json=[caller, turn])))
            except httpx.RemoteProtocolError:  # HAProxy may close the connection instead
                replies.append(([caller, turn], httpx.Response(502)))

    def replicas_on(node):
        answers = [reply.json() for _, reply in replies[-200:] if reply.is_success]
        return len({each["replica"] for each in answers if each["node"] == node})

    def converse(n, turns):
        messages = [{"role": role, "content": f"On {n}"} for role in ["user", "assistant"] * turns]
        body = {"model": "endless", "messages": messages[:-1], "max_tokens": 1}
        with suppress(httpx.RemoteProtocolError):
            reply = http.post("/v1/chat/completions", json=body)
            return reply.status_code if "json" in reply.headers["content-type"] else None
        return None  # the proxy itself chose the replica that is lost

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call, number) for number in range(8)]
        try:
            wait_until(lambda: replicas_on("a") and replicas_on("b"))
            assert [converse(n, 1) for n in range(8)] == [200] * 8
            cluster.remove_node(cluster.workers["b"])
            assert {converse(n, 2) for n in range(8)} - {None} == {200}
            wait_until(lambda: replicas_on("a") == 2, 300)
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
            wait_until(lambda: http.get("/v1/models").is_error)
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


def test_behind_the_python_proxy_too_a_conversation_finds_its_replica(cluster, endless):
    """HAProxy can't reach the replicas at this host."""
    cluster.shut_down_serve()
    flags = ["--replicas=2", "--host=localhost"]
    with (log := cluster.home / "python.log").open("w") as errors:
        process = cluster.start(*ON_RAY, endless, *flags, stderr=errors)
    assert any("curl" in line for line in process.stdout), log.read_text()
    assert "couldn't reach every replica at localhost" in log.read_text()
    with cluster.client() as http:
        check_that_conversations_find_their_prefixes(http)
        check_that_responses_are_found(http)
    process.terminate()
    assert process.wait(60) == 0
