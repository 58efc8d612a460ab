"""The console in Chromium, and the OpenAPI description against the routes that it describes."""

import json
import re
import shutil
import subprocess

import jsonschema
import openapi_spec_validator
import pictures
import pytest
import sounds
import tiny
import zoo
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from support import serving

import inferry

MARKUP = "<img src=x onerror=document.title=1><b>it's $(exit) `bold`</b>"
QUIET = ["quic", "gpu", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama):
    root, head = tmp_path_factory.mktemp("console"), "ForSequenceClassification"
    models = {
        "embed": tiny.model("bert", ""),
        "rerank": tiny.model("bert", head, num_labels=1),
        "classify": tiny.model("distilbert", head, id2label={0: MARKUP, 1: "plain"}),
        "nli": tiny.model("bert", head, id2label={0: "contradiction", 1: "entailment"}),
        "tag": tiny.model("bert", "ForTokenClassification"),
    }
    folders = [tiny.save(model, root / name) for name, model in models.items()]
    pictures.save(root / "see")
    folders.append(root / "see")
    (root / "same.py").write_text("def same(items):\n    return items")
    for version in (1, 2):
        config = "version_policy { all {} }"
        zoo.onnx_model(root / "models", "double", zoo.times(2), config, version)
    zoo.python(root / "models", "count", "count", zoo.COUNT)
    zoo.folder(root / "models", "broken", f'max_batch_size: "{MARKUP}"')
    flags = ["--model-repository", root / "models", "--exit-on-error=false", "--precision", "fp32"]
    with serving(llama, sounds.WHISPER, *folders, f"<i>f?={root}/same.py:same", *flags) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium isn't installed.")
    with sync_playwright() as playwright:
        flags = [f"--disable-{each}" for each in QUIET]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser, server):
    """Whatever a test does, no script fails, nothing is fetched from afar, and text stays text."""
    expect.set_options(timeout=30_000)
    with browser.new_page() as page:
        troubles = []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda r: r.url.startswith(server.url) or troubles.append(r.url))
        page.goto(server.url)
        yield page
        assert troubles == []
        assert page.locator("main img, main b, main i").count() == 0


def choose(page, model):
    page.locator("nav strong").get_by_text(model, exact=True).click()
    expect(page.locator("#try h2")).to_have_text(model)


def send(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("button.primary")).to_have_text("Send")


def curl(page):
    command = page.locator(".curl").text_content()
    return subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout


def test_a_chat_streams_and_remembers(page, generator):
    expect(page.locator("#details")).to_contain_text("precisionfp32")
    messages = []
    for content in (MARKUP, "And then?"):
        send(page, content=content, max_tokens="12")
        messages.append({"role": "user", "content": content})
        reply = generator.chat(messages, max_tokens=12, temperature=0).text
        messages.append({"role": "assistant", "content": reply})
    assert page.locator(".turn").all_text_contents() == [each["content"] for each in messages]
    send(page, content="Too much", max_tokens="999")
    expect(page.get_by_role("alert")).to_contain_text("context length is 256")
    expect(page.locator("[name=content]")).to_have_value("Too much")


def test_a_models_markup_is_shown_as_text(page):
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in (MARKUP[:9], MARKUP[9:])]
    body = "".join(f"data: {json.dumps(each)}\n\n" for each in events)
    page.route("**/completions", lambda r: r.fulfill(body=body, content_type="text/event-stream"))
    send(page)
    expect(page.locator(".turn").last).to_have_text(MARKUP)
    choose(page, "broken")
    expect(page.locator("#try .error")).to_contain_text("<img src=x")
    choose(page, "<i>f?")
    send(page, item=json.dumps(MARKUP))
    assert json.loads(page.locator(".result").text_content()) == json.loads(curl(page)) == MARKUP


def test_each_task_shows_what_its_curl_line_gets(page):
    for model in ("classify", "nli"):
        choose(page, model)
        send(page, input=MARKUP)
        labels = json.loads(curl(page))["data"][0]["labels"]
        shown = [f"{each['label']}{each['score']:.3f}" for each in labels]
        expect(page.locator(".score")).to_have_text(shown)
        expect(page.locator("progress").first).to_have_js_property("value", labels[0]["score"])
    for model, answer in (
        ("rerank", "A wren is a bird."),
        ("embed", "72 dimensions"),
        ("count", '"i":0'),
        ("double", '"data":[2.0,2.0,2.0,2.0]'),
    ):
        choose(page, model)
        send(page)
        expect(page.locator(".result")).to_contain_text(answer)
    for fact in ("versions1, 2", "backendonnxruntime", "xFP32 [-1, 4]"):
        expect(page.locator("#details")).to_contain_text(fact)


def test_a_chosen_picture_is_classified(page):
    choose(page, "see")
    file = {"name": "a.png", "mimeType": "image/png", "buffer": pictures.saved(pictures.picture())}
    page.set_input_files("[name=input]", file)
    expect(page.locator(".curl")).to_contain_text("data:image/png;base64,")
    send(page)
    labels = json.loads(curl(page))["data"][0]["labels"]
    expect(page.locator(".score")).to_have_text([f"{x['label']}{x['score']:.3f}" for x in labels])


def test_a_chosen_recording_is_transcribed(page):
    choose(page, sounds.WHISPER)
    file = {"name": "a.wav", "mimeType": "audio/wav", "buffer": sounds.encoded(sounds.speech())}
    page.set_input_files("[name=file]", file)
    expect(page.locator(".curl")).to_contain_text("request.json")
    send(page)
    expect(page.locator(".result")).to_contain_text("history")


def test_the_plots_follow_the_load(page, server):
    expect(page.locator("figure strong").first).to_have_text("0")
    server.http.post("/v1/embeddings", json={"model": "embed", "input": ["a"] * 40})
    for title in ("Requests", "Mean latency", "Batch size"):
        plot = page.locator("figure", has_text=title)
        expect(plot.locator("small")).to_have_text(re.compile(r"peak [\d.,]+"))
        assert plot.locator(".line").get_attribute("d")
    page.route("**/state", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Not answering")


def test_it_fits_a_phone_and_follows_the_dark(page):
    page.set_viewport_size({"width": 340, "height": 700})
    choose(page, "double")
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (max(map(int, re.findall(r"\d+", colour))) < 128) == (scheme == "dark")


def test_it_serves_its_own_files_alone_wherever_it_is_mounted(generator):
    client = TestClient(Starlette(routes=[Mount("/llm", inferry.Server({"m": generator}).asgi)]))
    page = client.get("/llm")
    for link in re.findall(r'(?:href|src)="(.+?)"', page.text):
        assert client.get(page.url.join(link)).status_code == 200
    for path in ("console/%2e%2e/routes.py", "console/", "other"):
        assert client.get(f"/llm/{path}").status_code == 404


@pytest.fixture(scope="module")
def description(server):
    return server.http.get("/openapi.json").json()


def test_the_description_is_valid_and_has_every_route(description):
    openapi_spec_validator.validate(description)
    paths = [re.sub(r"\{\w+\}", "x", path) for path in description["paths"]]
    routes = inferry.Server({}).asgi._router.routes
    described = {route.label for route in routes if any(map(route.pattern.fullmatch, paths))}
    assert {route.label for route in routes} - described == {"/console/", "/console/state"}


def test_real_answers_fit_their_descriptions(server, description):
    def check(value, content):
        schema = content["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": description["components"]})

    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
    silence = pictures.address(sounds.encoded(0 * sounds.speech()))
    recording = {"model": sounds.WHISPER, "file": silence}
    bodies = {
        "chat/completions": chat,
        "completions": {"model": "tiny", "prompt": "Hi", "logprobs": 1},
        "responses": {"model": "tiny", "input": "Hi"},
        **dict.fromkeys(["messages", "count_tokens"], chat),
        "api/chat": {**chat, "stream": False},
        "api/generate": {"model": "tiny", "prompt": "Hi", "stream": False},
        "api/embed": {"model": "embed", "input": "a"},
        "api/embeddings": {"model": "embed", "prompt": "a"},
        "api/show": {"model": "tiny"},
        **{key: {"model": "embed", "inputs": "a"} for key in ["embed", ""]},
        "predict": {"model": "classify", "inputs": "a"},
        "tokenize": {"model": "tiny", "prompt": "Hi"},
        "detokenize": {"model": "tiny", "tokens": [1]},
        "embeddings": {"model": "embed", "input": ["a"]},
        "rerank": {"model": "rerank", "query": "a", "documents": ["b"]},
        "zero-shot": {"model": "nli", "input": "a", "labels": ["b"]},
        "classify": {"model": "classify", "input": "a"},
        "tag": {"model": "tag", "input": "a"},
        **dict.fromkeys(["transcriptions", "translations"], recording),
        "infer": {"inputs": [tensor]},
        "generate": {"x": [1, 2, 3, 4]},
        "generate_stream": {"x": [1, 2, 3, 4]},
        "{model}:predict": {"instances": [[1, 2, 3, 4]]},
        "{version}:predict": {"inputs": [[1, 2, 3, 4]]},
        "register": {"key": "/none", "byte_size": 1},
    }
    refused = set()
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            body = next((bodies[end] for end in bodies if path.endswith(f"/{end}")), {})
            if "requestBody" in operation:
                check(body, operation["requestBody"])
            url = path.format(model="double", version="2", region="r", id="none")
            response = server.http.request(method, url, json=body if method == "post" else None)
            assert response.status_code != 405, url
            assert "There is no route" not in response.text
            if response.headers["content-type"] == "application/json":
                check(
                    response.json(),
                    operation["responses"]["200" if response.is_success else "default"],
                )
            if not response.is_success and "sharedmemory" not in url:
                refused.add(url.rpartition("/")[2])
    assert refused == {
        "health",
        "ping",
        "ready",
        "load",
        "unload",
        "double",
        "invoke",
        "invocations",
        "none",
        "info",
    }
