"""Keys, TLS, other sites' pages, and the log of requests."""

import json
import os
import shutil
import ssl
import subprocess
import urllib.request
from contextlib import closing

import anthropic
import httpx
import ollama
import openai
import pytest
import ray_cluster
import tritonclient.grpc
import trustme
import zoo
from clients import floats, inputs_of
from playwright.sync_api import expect, sync_playwright
from skips import need
from support import INFERRY, serving, wait_until
from tritonclient.utils import InferenceServerException

KEY, ADMIN_KEY = "user-secret", "admin-secret"
INFER = "/v2/models/double/infer"
BODY = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return zoo.onnx_model(tmp_path_factory.mktemp("access"), "double", zoo.times(2)).parent


@pytest.fixture(scope="module")
def guarded(models, llama):
    flags = ["--model-repository", models, "--model-control-mode=explicit", "--load-model=double"]
    variables = {**os.environ, "INFERRY_API_KEY": KEY}
    with serving(llama, *flags, "--admin-key", ADMIN_KEY, env=variables) as served:
        yield served


@pytest.fixture(scope="module")
def page():
    need("chromium")
    expect.set_options(timeout=30_000)
    program = shutil.which("chromium")
    with sync_playwright() as playwright:
        quiet = [f"--disable-{each}" for each in ("background-networking", "component-update")]
        yield playwright.chromium.launch(executable_path=program, args=quiet).new_page


def test_every_route_but_the_health_checks_and_the_consoles_files_needs_the_key(guarded):
    described = guarded.http.get("/openapi.json", headers=bearer(KEY)).json()["paths"]
    routes = [(method, path) for path, methods in described.items() for method in methods]
    routes += [("get", path) for path in ("/", "/console/state", "/console/dom.js", "/console/x")]
    routes += [("post", path) for path in ("/", "/console/load/tiny", "/v2/models/a/ready")]
    for wrong in (None, KEY[:-1]):
        open_paths = {
            f"{method} {path.rpartition('/')[2]}"
            for method, path in routes
            if guarded.http.request(method, path, json={}, headers=bearer(wrong)).status_code != 401
        }
        expected = ("health", "live", "ready", "ping", "", "dom.js")
        assert open_paths == {f"get {name}" for name in expected}
    assert guarded.http.get(f"http://{guarded.address('Metrics')}/metrics").status_code == 401
    assert KEY not in guarded.banner


def test_each_api_takes_the_key_as_its_client_sends_it_and_refuses_in_its_own_shape(guarded):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    with anthropic.Anthropic(base_url=guarded.url, api_key=KEY) as client:
        assert client.messages.count_tokens(**request).input_tokens
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            client.with_options(api_key="wrong").messages.count_tokens(**request)
    assert ollama.Client(guarded.url, headers=bearer(KEY), trust_env=False).list().models
    with pytest.raises(ollama.ResponseError, match=r"^This server needs a key"):
        ollama.Client(guarded.url, trust_env=False).list()
    assert guarded.http.post("/embed").json().keys() == {"error", "error_type"}


def test_the_ways_of_sending_a_key(guarded):
    ways = [{"headers": bearer(KEY)}, {"headers": {"x-api-key": KEY}}, {"auth": ("me", ADMIN_KEY)}]
    statuses = [guarded.http.post(INFER, json=BODY, **way).status_code for way in (*ways, {})]
    assert statuses == [200, 200, 200, 401]
    assert guarded.client.with_options(api_key=KEY).models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.AuthenticationError, match="The key is wrong"):
        guarded.client.models.list()


def test_grpc_and_the_admin_key(guarded):
    def status(call, *arguments, key):
        try:
            call(*arguments, headers=bearer(key))
        except InferenceServerException as error:
            return error.status().removeprefix("StatusCode.")
        return "OK"

    keys, inputs = (None, KEY, ADMIN_KEY), inputs_of(tritonclient.grpc, {"x": floats(1, 2, 3, 4)})
    with tritonclient.grpc.InferenceServerClient(guarded.address("gRPC")) as client:
        assert (client.is_server_ready(), client.is_model_ready("double")) == (True, True)
        assert [status(client.infer, "double", inputs, key=k) for k in keys] == [
            "UNAUTHENTICATED",
            "OK",
            "OK",
        ]
        loads = [status(client.load_model, "double", key=key) for key in keys]
        assert loads == ["UNAUTHENTICATED", "PERMISSION_DENIED", "OK"]
        outcomes = []
        client.start_stream(lambda result, error: outcomes.append(error))
        client.async_stream_infer("double", inputs)
        assert wait_until(lambda: outcomes)[0].status() == "StatusCode.UNAUTHENTICATED"
    load = "/v2/repository/models/double/load"
    assert [guarded.http.post(load, headers=bearer(k)).status_code for k in keys] == [401, 403, 200]


def test_a_client_that_waits_to_be_asked_for_a_password_is_asked(guarded):
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    passwords.add_password(None, guarded.url, "me", KEY)
    handlers = urllib.request.HTTPBasicAuthHandler(passwords), urllib.request.ProxyHandler({})
    with urllib.request.build_opener(*handlers).open(f"{guarded.url}/v1/models") as reply:
        assert json.load(reply)["data"][0]["id"] == "tiny"


def give_key(tab, label, key):
    tab.get_by_label(label, exact=True).fill(key)
    tab.keyboard.press("Enter")


def test_the_console_asks_for_the_key_itself(guarded, page):
    with closing(page()) as tab:
        with tab.expect_response("**/state") as refusal:
            tab.goto(f"{guarded.url}/#model=double")
        assert refusal.value.headers["www-authenticate"] == "Bearer"  # Basic would bring up a box
        give_key(tab, "API key", "wrong")
        expect(tab.get_by_role("alert")).to_have_text("That isn't the API key.")
        tab.wait_for_timeout(1500)  # longer than the page waits between its questions
        expect(tab.locator("[name=key]")).to_have_value("wrong")
        assert "tiny" not in tab.content()
        give_key(tab, "API key", f" {KEY} ")
        expect(tab.get_by_role("status")).to_have_text("2 of 2 ready")
        tab.reload()
        command = ["sh", "-c", tab.locator(".curl").text_content()]
        ran = subprocess.run(
            command, env=os.environ | {"INFERRY_API_KEY": KEY}, capture_output=True
        )
        assert json.loads(ran.stdout)["outputs"][0]["data"] == [2] * 4
        assert KEY not in tab.content()
        with tab.expect_popup() as metrics:
            tab.get_by_role("link", name="Metrics").click()
        expect(metrics.value.locator("body")).to_contain_text("inferry_memory_bytes")
        tab.get_by_role("button", name="Lock").click()
        expect(tab.get_by_label("API key", exact=True)).to_be_focused()
        assert (tab.evaluate("sessionStorage.length"), "double" in tab.content()) == (0, False)


def test_the_console_asks_for_the_admin_key_to_unload_and_load(guarded, page):
    assert guarded.http.post("/console/unload/tiny", headers=bearer(KEY)).status_code == 403
    with closing(page()) as tab:
        tab.goto(f"{guarded.url}/#model=double")
        give_key(tab, "API key", KEY)
        tab.get_by_role("button", name="Unload").click()
        give_key(tab, "Admin key", KEY)
        expect(tab.get_by_role("alert")).to_have_text("That isn't the admin key.")
        give_key(tab, "Admin key", ADMIN_KEY)
        expect(tab.locator("nav .state")).to_have_text(["ready", "unloaded"])
        expect(tab.get_by_role("status")).to_have_text("1 of 1 ready")
        tab.get_by_role("button", name="Load", exact=True).click()
        expect(tab.get_by_role("status")).to_have_text("2 of 2 ready")


def test_another_sites_page_may_call_only_if_it_is_allowed(models, guarded, page):
    script = """([url, body, headers]) => fetch(url, {method: "POST", body, headers})
        .then((reply) => reply.status, () => "blocked")"""
    flags = ["--model-repository", models, "--allow-origin", guarded.url]
    with serving(*flags) as served, closing(page()) as tab:
        call = [served.url + INFER, json.dumps(BODY), {"content-type": "application/json"}]
        tab.goto(f"{guarded.url}/health")
        assert tab.evaluate(script, call) == 200
        tab.goto(f"{guarded.url}/health".replace("127.0.0.1", "localhost"))
        # With no header, a browser sends it unasked, and only hides the answer.
        assert tab.evaluate(script, [*call[:2], {}]) == "blocked"
        rebound = {"origin": "http://evil.test:1", "host": "evil.test:1"}
        for headers in (rebound, {"origin": "null"}):
            assert served.http.post(INFER, json=BODY, headers=headers).status_code == 403
        assert served.http.get("/v2/models/stats").json()["model_stats"][0]["inference_count"] == 1


def test_tls_and_a_log_in_json(models, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ["--model-repository", models, "--tls-cert", tmp_path / "pem", "--api-key", KEY]
    flags += ["--log-format=json", "--log-requests", "--log-file", tmp_path / "log"]
    with serving(*flags) as served:
        trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        with httpx.Client(base_url=served.url, verify=trust, trust_env=False) as http:
            reply = http.post(
                f"{INFER}?key={KEY}", json={**BODY, "id": "private"}, headers=bearer(KEY)
            )
            assert reply.json()["outputs"][0]["data"] == [2, 4, 6, 8]
            with pytest.raises(httpx.TransportError):
                http.get(f"http://{served.address('gRPC')}/")
        secure = {"ssl": True, "root_certificates": str(tmp_path / "ca.pem")}
        with tritonclient.grpc.InferenceServerClient(served.address("gRPC"), **secure) as client:
            assert client.get_server_metadata(headers={**bearer(KEY), "x-request-id": "mine"}).name
            served.process.terminate()
            assert served.process.wait(10) == 0
    text = (tmp_path / "log").read_text()
    lines = {line.get("request_id"): line for line in map(json.loads, text.splitlines())}
    assert (lines[reply.headers["x-request-id"]]["status"], lines["mine"]["method"]) == (
        200,
        "gRPC",
    )
    assert not any(secret in text for secret in (KEY, "private"))


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        ([], {"INFERRY_API_KEY": ""}, "INFERRY_API_KEY is empty"),
        (["--api-key", "two words"], {}, "no space"),
        (["--allow-origin", "example.com"], {}, "is no origin"),
        (["--tls-cert", __file__], {}, "in PEM"),
    ],
)
def test_settings_that_would_not_guard(models, flags, variables, cause):
    command = [*INFERRY, "serve", "--model-repository", models, "--http-port=0", *flags]
    ended = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, cause in ended.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host=0.0.0.0"], True), (["--host=0.0.0.0", "--api-key=k"], False)],
)
def test_listening_beyond_loopback_without_a_key_warns(models, flags, warns):
    if not ray_cluster.can_isolate():
        pytest.skip("This listens only in a network namespace, and unshare can't make one here.")
    command = [*ray_cluster.UNSHARE, *INFERRY, "serve", "--model-repository", models, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        first = process.stdout.readline()
        process.terminate()  # which lets it finish its log
        assert (first[:9], "Set --api-key" in process.stderr.read()) == ("Listening", warns)
