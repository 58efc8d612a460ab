"""The console in Chromium."""

import base64
import json
import random
import re
import shutil
import subprocess

import numpy as np
import pictures
import pytest
import sounds
from every_kind import MARKUP, serving_every_kind
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from support import serving

import inferry

PHONE = {"width": 390, "height": 720}
PICTURE = pictures.saved(pictures.picture())
QUIET = ["quic", "gpu", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama):
    with serving_every_kind(tmp_path_factory.mktemp("models"), llama) as served:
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
    with browser.new_page(permissions=["clipboard-read", "clipboard-write"]) as page:
        troubles, own = [], (server.url, "data:", "blob:")
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("request", lambda r: r.url.startswith(own) or troubles.append(r.url))
        page.on("console", lambda m: "Content Security" in m.text and troubles.append(m.text))
        page.goto(server.url)
        yield page
        assert troubles == []
        assert page.locator("main :is(img:not([src^='data:']), b, i, script)").count() == 0


def choose(page, model):
    page.locator("nav strong").get_by_text(model, exact=True).click()
    expect(page.locator("#try h2")).to_have_text(model)


def press(page, name):
    page.get_by_role("button", name=name).click()


def send(page, **fields):
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    press(page, "Send")
    expect(page.locator("button.primary")).to_have_text("Send")


def curl(page, folder=None):
    page.locator(".command").get_by_role("button", name="Cop").click()
    expect(page.locator(".command")).to_contain_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    if "@request.json" in command:
        with page.expect_download() as download:
            press(page, "Save request.json")
        download.value.save_as(folder / download.value.suggested_filename)
    return subprocess.run(["sh", "-c", command], capture_output=True, check=True, cwd=folder).stdout


def drop(page, name, kind, content):
    script = """([name, type, bytes]) => {
        const carried = new DataTransfer();
        carried.items.add(new File([new Uint8Array(bytes)], name, {type}));
        return carried;
    }"""
    carried = page.evaluate_handle(script, [name, kind, list(content)])
    for event in ("dragover", "drop"):
        page.dispatch_event("#try h2", event, {"dataTransfer": carried})


def events(*deltas, ending="stop"):
    choices = [*({"delta": each} for each in deltas), {"delta": {}, "finish_reason": ending}]
    return "".join(f"data: {json.dumps({'choices': [each]})}\n\n" for each in choices)


def script_replies(page, *streams):
    """Returns the bodies that the page has sent."""
    sent = []

    def reply(route):
        sent.append(route.request.post_data_json)
        route.fulfill(body=streams[len(sent) - 1], content_type="text/event-stream")

    page.route("**/completions", reply)
    return sent


def begin_endless_reply(page):
    """Returns a function that adds paragraphs to it, and waits until they are shown."""
    page.evaluate("""() => {
        const usual = fetch;
        window.fetch = async (url, options) => !url.endsWith("completions") ? usual(url, options)
            : new Response(new ReadableStream({start(stream) {
                window.feed = (text) => stream.enqueue(new TextEncoder().encode(text));
                options.signal.onabort = () => stream.error(options.signal.reason);
            }}));
    }""")
    page.press("[name=content]", "Enter")

    def grow(last):
        text = "More.\n\n" * 40 + f"{last}\n\n"
        page.evaluate("text => feed(text)", events({"content": text}, ending=None))
        expect(page.locator(".answer p").last).to_have_text(last)

    return grow


def test_a_chat_streams_and_remembers(page, generator):
    expect(page.locator("#details")).to_contain_text("precisionfp32")
    press(page, "Options")
    messages = [{"role": "system", "content": "Be brief."}]
    for content in (MARKUP, "And then?"):
        with page.expect_request("**/completions") as request:
            send(page, content=content, max_tokens="12", system="Be brief.")
        messages.append({"role": "user", "content": content})
        assert request.value.post_data_json["messages"] == messages
        reply = generator.chat(messages, max_tokens=12, temperature=0).text
        messages.append({"role": "assistant", "content": reply})
    expect(page.locator(".turn.user")).to_have_text([MARKUP, "And then?"])
    expect(page.locator(".footer").last).to_contain_text("Cut off at the limit on tokens12 tokens")
    press(page, "curl")
    chunks = map(json.loads, re.findall(rb"data: (\{.*)", curl(page)))
    deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
    assert "".join(each.get("content", "") for each in deltas) == reply
    for action, count in (("New chat", 0), ("Undo", 4)):
        press(page, action)
        expect(page.locator(".turn")).to_have_count(count)


def test_an_error_is_in_view_and_gives_the_message_back_until_a_retry(page):
    script_replies(page, events({"content": "Long.\n\n" * 9}))
    page.set_viewport_size(PHONE)
    send(page)
    page.unroute("**/completions")
    press(page, "Options")
    send(page, content="Too much", max_tokens="999")
    expect(page.get_by_role("alert")).to_contain_text("context length is 256")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.locator("[name=content]")).to_have_value("Too much")
    send(page, max_tokens="1")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.fill("[name=content]", " ")
    page.press("[name=content]", "Enter")
    expect(page.locator(".turn")).to_have_count(4)


def test_an_answer_fills_a_schema(page):
    press(page, "Options")
    send(page, schema="{")
    expect(page.get_by_role("alert")).to_contain_text("The schema, under Options, isn't JSON")
    record = {"properties": {"a": {"const": "*[x]*, y"}}, "additionalProperties": False}
    send(page, schema=json.dumps({"type": "object", "required": ["a"], **record}))
    assert page.locator(".answer pre").text_content() == '{\n  "a": "*[x]*, y"\n}'
    expect(page.get_by_role("button", name="Options (1)")).to_be_visible()


def test_reasoning_calls_and_drafts_are_shown_and_each_call_gets_its_result(page):
    def call(index, **function):
        return {"tool_calls": [{"index": index, "id": f"id{index}", "function": function}]}

    details = {"accepted_prediction_tokens": 3, "rejected_prediction_tokens": 4}
    usage = {"choices": [], "usage": {"completion_tokens": 9, "completion_tokens_details": details}}
    deltas = [call(0, name="f", arguments='{"a"'), call(0, arguments=":1}"), call(1, name=MARKUP)]
    calls = events({"reasoning_content": "Hm."}, *deltas, ending="tool_calls")
    sent = script_replies(page, f"{calls}data: {json.dumps(usage)}\n\n", events({"content": "So."}))
    press(page, "Options")
    page.locator(".field", has_text="Tools").get_by_role("button").click()
    page.get_by_label("Must call a tool").check()
    send(page)
    expect(page.locator(".calls small")).to_have_text(["Calls f", f"Calls {MARKUP}"])
    expect(page.locator(".footer")).to_contain_text("3 of 7 drafts accepted")
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("Hm.", exact=True)).to_be_visible()
    for name, result in (("f", "one"), (MARKUP, "two")):
        page.get_by_label(f"Result of {name}").fill(result)
        send(page)
    expect(page.locator(".answer").last).to_have_text("So.")
    _, reply, *results = sent[1]["messages"]
    assert reply["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"a":1}'}
    assert [(x["tool_call_id"], x["content"]) for x in results] == [("id0", "one"), ("id1", "two")]
    assert [each.get("tool_choice") for each in sent] == ["required", None]
    assert sent[0]["tools"][0]["function"]["name"] == "get_weather"


def test_on_a_phone_a_stream_follows_the_reader_and_escape_stops_it(page):
    page.set_viewport_size(PHONE)
    grow = begin_endless_reply(page)
    grow("First")
    for each in (page.get_by_text("First"), page.get_by_role("button", name="Stop")):
        expect(each).to_be_in_viewport(ratio=1)
    page.press(".transcript", "Home")
    expect(page.locator(".turn.user")).to_be_in_viewport()
    grow("Second")
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    expect(page.locator(".turn.user")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator(".footer .warning")).to_have_text("Stopped")
    expect(page.locator("button.primary")).to_have_text("Send")


def test_work_outlives_another_model_a_silent_server_and_a_reload(page):
    choose(page, "double")
    page.fill("[name=body]", "edited")
    choose(page, "tiny")
    grow = begin_endless_reply(page)
    grow("First")
    page.fill("[name=content]", "A draft")
    choose(page, "double")
    choose(page, "tiny")
    grow("Second")
    page.reload()
    expect(page.locator(".answer p").last).to_have_text("Second")
    page.route("**/{state,completions}", lambda route: route.abort())
    expect(page.get_by_role("status")).to_have_text("Not answering")
    expect(page.locator(".state.ready")).to_have_count(0)
    expect(page.locator("figure strong")).to_have_text(["\N{EN DASH}"] * 4)
    send(page)
    expect(page.get_by_role("alert")).to_contain_text("The server isn't answering")
    page.unroute_all()
    expect(page.locator("nav [aria-current] .state")).to_have_text("ready")
    expect(page.locator(".turn")).to_have_count(2)
    expect(page.locator("[name=content]")).to_have_value("A draft")
    choose(page, "double")
    expect(page.locator("[name=body]")).to_have_value("edited")


def test_a_models_markup_is_shown_as_text(page):
    script_replies(page, events({"content": MARKUP[:9]}, {"content": MARKUP[9:]}))
    send(page)
    expect(page.locator(".answer")).to_have_text(MARKUP.replace("`", ""))
    choose(page, "broken")
    expect(page.locator("#try pre.error")).to_contain_text("<img src=x")
    choose(page, "<i>f?")
    send(page, item=json.dumps(MARKUP))
    assert json.loads(page.locator(".result").text_content()) == json.loads(curl(page)) == MARKUP


def rendered(page, texts):
    """Each as HTML without attributes, with its text and its links."""
    script = """async (texts) => {
        const { markdown } = await import("./console/markdown.js");
        return texts.map((text) => {
            const box = document.createElement("div");
            box.append(...markdown(text));
            box.querySelectorAll("button").forEach((each) => each.remove());
            const links = [...box.querySelectorAll("a")].map((each) => each.href);
            for (const each of box.querySelectorAll("*"))
                each.getAttributeNames().forEach((name) => each.removeAttribute(name));
            return [box.innerHTML, box.textContent, links];
        });
    }"""
    return page.evaluate(script, texts)


def test_markdown(page):
    cases = {
        "# A\nb **c *d*** ~~e~~": "<h3>A</h3><p>b <strong>c <em>d</em></strong> <del>e</del></p>",
        "2*3*4, a_b_c, __init__, \\*, \\(x\\)": "<p>2*3*4, a_b_c, __init__, *, \\(x\\)</p>",
        "``a`*b*`` <u>": "<p><code>a`*b*</code> &lt;u&gt;</p>",
        "1. a\n   - b\n\n2. c\n- d": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li>"
        "<li><p>c</p></li></ol><ul><li><p>d</p></li></ul>",
        "> a\n\n---": "<blockquote><p>a</p></blockquote><hr>",
        "|a|b|\n|-|-:|\n|c\\|d|e|": "<div><table><tr><th>a</th><th>b</th></tr>"
        "<tr><td>c|d</td><td>e</td></tr></table></div>",
        "```py\nif a: # *b*\n\n  <": "<div><div><small>py</small></div>"
        "<pre><span>if</span> a: <span># *b*</span>\n\n  &lt;</pre></div>",
        "[a](javascript:b()) [c](/d)": "<p>[a](javascript:b()) [c](/d)</p>",
    }
    assert [html for html, _, _ in rendered(page, list(cases))] == list(cases.values())
    [(_, text, links)] = rendered(page, ["![a](https://a.test/b_(c)), or http://d.test/e."])
    assert (text, links) == ("a, or http://d.test/e.", ["https://a.test/b_(c)", "http://d.test/e"])


def test_any_text_keeps_its_words_and_makes_no_other_markup(page):
    pieces = ["\n", "\n", " ", "  ", "*", "**", "_", "`", "\n```\n", "~~", "- ", "1. ", "> ", "# "]
    pieces += ["|", "\n|-|\n", "\\", "[", "](", ")", "[Z](data:,)", " https://a.test ", "Z", MARKUP]
    chance = random.Random(0)
    texts = ["".join(chance.choices(pieces, k=30)) for _ in range(500)]
    texts += [each * 5000 + "Z" for each in ("> ", "- ", "**a ", "[", "` ``", " ")]
    known = "p h3 h4 h5 h6 ul ol li blockquote hr div table tr th td pre small span code a"
    for source, (html, text, links) in zip(texts, rendered(page, texts), strict=True):
        assert set(re.findall(r"<(\w+)", html)) <= {*known.split(), "strong", "em", "del"}
        assert all(link.startswith("https://a.test") for link in links)
        assert text.count("Z") == source.count("Z"), source


def test_each_task_shows_what_its_curl_line_gets(page):
    for model in ("classify", "nli"):
        choose(page, model)
        send(page, input=MARKUP)
        labels = json.loads(curl(page))["data"][0]["labels"]
        shown = [f"{each['label']}{each['score']:.3f}" for each in labels]
        expect(page.locator(".score")).to_have_text(shown)
        expect(page.locator("#try progress").first).to_have_js_property("value", labels[0]["score"])
    for model, answer in (
        ("rerank", "A wren is a bird."),
        ("count", '"i":0'),
        ("double", '"data":[2.0,2.0,2.0,2.0]'),
    ):
        choose(page, model)
        send(page)
        expect(page.locator(".result")).to_contain_text(answer)
    for fact in ("versions1, 2", "backendonnxruntime", "xFP32 [-1, 4]"):
        expect(page.locator("#details")).to_contain_text(fact)


def test_texts_are_compared_and_one_that_is_cut_is_named(page):
    choose(page, "embed")
    send(page, input=f"<b>a</b>\n\n{'wren ' * 40}")
    a, b = (np.array(each["embedding"]) for each in json.loads(curl(page))["data"])
    cosine = f"{a @ b / np.linalg.norm(a) / np.linalg.norm(b):.2f}"
    expect(page.locator(".matrix td")).to_have_text(["1.00", cosine, cosine, "1.00"])
    expect(page.locator(".warning")).to_contain_text("only a part was read: text 2.")


def test_the_sample_runs_for_a_large_image_and_for_sequences(page, tmp_path):
    choose(page, "large")
    send(page)
    expect(page.locator(".result")).to_contain_text(f"[{3 * 640 * 640}.0]")
    assert json.loads(curl(page, tmp_path))["outputs"][0]["data"] == [3 * 640 * 640]
    choose(page, "session")
    expect(page.locator("[name=body]")).to_have_value(re.compile("sequence_start"))
    send(page)
    expect(page.locator(".result")).to_contain_text('"data":[2.0,2.0,2.0,2.0]')


def test_a_dropped_picture_is_classified(page, tmp_path):
    choose(page, "see")
    send(page)
    expect(page.get_by_role("alert")).to_have_text("Choose a picture first.")
    drop(page, "a.txt", "text/plain", b"a")
    expect(page.get_by_role("alert")).to_have_text("a.txt isn't a picture.")
    drop(page, "a.png", "image/png", PICTURE)
    expect(page.get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 90)
    send(page)
    labels = json.loads(curl(page, tmp_path))["data"][0]["labels"]
    expect(page.locator(".score")).to_have_text([f"{x['label']}{x['score']:.3f}" for x in labels])


def test_a_dropped_recording_is_transcribed(page):
    choose(page, sounds.WHISPER)
    drop(page, "a.mp3", "audio/mpeg", sounds.encoded(sounds.speech(), "mp3", "libmp3lame"))
    expect(page.locator(".preview")).to_contain_text("a.mp3")
    send(page)
    expect(page.locator(".result")).to_contain_text("history")


def test_a_chat_takes_pictures_if_its_model_does(page):
    def with_images(route):
        state = route.fetch().json()
        state["models"][0]["facts"]["images"] = "yes"
        route.fulfill(json=state)

    drop(page, "a.png", "image/png", PICTURE)
    expect(page.get_by_role("alert")).to_have_text("This model takes no files.")
    page.route("**/state", with_images)
    sent = script_replies(page, events({"content": "A ferry."}))
    with page.expect_file_chooser() as chooser:
        press(page, "Picture")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": PICTURE})
    drop(page, "b.png", "image/png", PICTURE)
    expect(page.locator(".preview")).to_have_count(2)
    send(page, content="What is it?")
    url = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}] * 2
    assert sent[0]["messages"][0]["content"] == [*parts, {"type": "text", "text": "What is it?"}]
    expect(page.locator(".preview")).to_have_count(0)
    page.unroute_all(behavior="wait")
    page.reload()
    expect(page.locator(".turn img")).to_have_count(2)


def test_finding_a_model_by_its_failure_the_keyboard_or_the_address(page, server):
    expect(page.locator("nav strong").first).to_have_text("broken")
    page.get_by_role("link", name=re.compile(r"\d+ of \d+ ready")).click()
    expect(page.locator("#try h2")).to_have_text("broken")
    page.locator("nav a").first.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#try h2")).to_have_text("tiny")
    expect(page.locator("nav [aria-current]")).to_be_focused()
    page.goto(f"{server.url}/#model=nobody")
    expect(page.locator("#try")).to_contain_text("no model named “nobody”")
    page.goto(f"{server.url}/#model={sounds.WHISPER.partition('/')[2]}")
    expect(page.locator("#try h2")).to_have_text(sounds.WHISPER)


def test_the_plots_follow_the_load_and_keep_their_scale_on_a_phone(page, server):
    page.set_viewport_size(PHONE)
    expect(page.locator("figure strong").first).to_have_text("0")
    server.http.post("/v1/embeddings", json={"model": "embed", "input": ["a"] * 40})
    for title in ("Requests", "Mean latency", "Batch size"):
        plot = page.locator("figure", has_text=title)
        expect(plot.get_by_text(re.compile(r"peak [\d.,]+"))).to_be_visible()
        assert plot.locator(".line").get_attribute("d")


def test_it_fits_a_phone_and_follows_the_dark(page):
    page.set_viewport_size({"width": 340, "height": 700})
    for model in ("double", "tiny"):
        choose(page, model)
        assert page.evaluate("document.documentElement.scrollWidth") == 340
    lengthen = "badge => (badge.append(', 100 on demand'), document.documentElement.scrollWidth)"
    assert page.locator("#health a").evaluate(lengthen) == 340
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (max(map(int, re.findall(r"\d+", colour))) < 128) == (scheme == "dark")


def test_a_model_is_loaded_on_demand_and_unloaded_and_its_chat_stays(browser, llama):
    with serving(llama, "--on-demand") as served, browser.new_page() as page:
        page.goto(served.url)
        expect(page.locator("#health")).to_have_text("1 on demand")
        press(page, "Load")
        press(page, "Options")
        send(page, max_tokens="2")
        expect(page.locator("#health")).to_have_text("1 of 1 ready")
        expect(page.locator("#details")).to_contain_text(re.compile(r"memory[\d.]+ MiB"))
        press(page, "Unload")
        expect(page.locator("nav .state")).to_have_text("unloaded")
        assert served.http.post("/console/unload/tiny").is_success
        assert served.metric("inferry_memory_bytes", model="tiny") == 0
        page.reload()
        send(page, content="Again")
        expect(page.locator(".turn")).to_have_count(4)


def test_what_cannot_be_unloaded_has_no_button(page, server):
    for model in ("tiny", "double"):
        choose(page, model)
        expect(page.get_by_role("button", name="load")).to_have_count(0)
    assert "--on-demand" in server.http.post("/console/unload/tiny").json()["error"]["message"]


def test_it_serves_its_own_files_alone_wherever_it_is_mounted(generator):
    client = TestClient(Starlette(routes=[Mount("/llm", inferry.Server({"m": generator}).asgi)]))
    page = client.get("/llm")
    for link in re.findall(r'(?:href|src)="(.+?)"', page.text):
        assert client.get(page.url.join(link)).status_code == 200
    for path in ("console/%2e%2e/routes.py", "console/", "other"):
        assert client.get(f"/llm/{path}").status_code == 404
