"""A real server, through the official client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import serving

from inferry.protocols.openai.chat import ChatRequest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(llama):
    with serving(tiny.SMOLLM, llama, "--precision", "fp32") as served:
        yield served


def test_chat_says_what_transformers_says(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOLLM, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    length = prompt.input_ids.shape[1]
    expected = model.generate(**prompt, max_new_tokens=50, do_sample=False)[0, length:]

    def ask(name, messages):
        return server.client.chat.completions.create(model=name, messages=messages, temperature=0)

    answer = ask(tiny.SMOLLM, QUESTION)
    [choice] = answer.choices
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert choice.finish_reason == "stop"
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, len(expected))

    thanks = {"role": "user", "content": [{"type": "text", "text": "Say yes."}]}
    follow_up = ask("SmolLM2-135M-Instruct", [*QUESTION, choice.message.model_dump(), thanks])
    assert follow_up.usage.prompt_tokens_details.cached_tokens == 32


def test_chat_streams_add_up_in_any_company(server):
    def compare(seed):
        request = {"model": "tiny", "messages": QUESTION, "seed": seed, "n": 2, "stop": "e "}
        request |= {"max_completion_tokens": 50, "logprobs": True, "top_logprobs": 2}
        create = server.client.chat.completions.create
        whole = create(**request)
        *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        for choice in whole.choices:
            first, *parts = (c.choices[0] for c in chunks if c.choices[0].index == choice.index)
            assert first.delta.role == "assistant"
            assert "".join(part.delta.content or "" for part in parts) == choice.message.content
            assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
            assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
            spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
            assert spelled.decode(errors="replace").startswith(choice.message.content)
            assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(compare, range(16)))


def test_completions_of_several_prompts(server, generator):
    request = {"prompt": [[5, 6, 7], [8]], "n": 2, "seed": 3}
    expected = generator.generate(request["prompt"], n=2, seed=3, max_tokens=16)
    answer = server.client.completions.create(model="tiny", user="someone", **request)
    assert [choice.text for choice in answer.choices] == [each.text for each in expected]
    assert answer.usage.prompt_tokens == 4

    texts = [""] * 4
    for chunk in server.client.completions.create(model="tiny", stream=True, **request):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in expected]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(server, max_tokens):
    text = tiny.PROSE[:120]
    ids = tiny.tokenizer()(text).input_ids
    expected = torch.from_numpy(tiny.logits(tiny.model(), ids)).log_softmax(-1)
    [choice] = server.client.completions.create(
        model="tiny", prompt=text, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0
    ).choices
    scores = choice.logprobs
    assert choice.text.startswith(text)
    assert len(scores.tokens) == len(ids) + max_tokens
    assert scores.token_logprobs[0] is None
    wanted = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(wanted, abs=1e-4)
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert text.startswith(token, offset)


def test_models_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [tiny.SMOLLM, "tiny"]
    assert server.client.models.retrieve(tiny.SMOLLM).precision == "fp32"
    before = server.metric("inferry_generated_tokens_total", model="tiny")
    request = {"model": "tiny", "prompt": "a", "ignore_eos": True, "stream": True}
    assert server.http.post("/v1/completions", json=request).text.endswith("data: [DONE]\n\n")
    assert server.metric("inferry_generated_tokens_total", model="tiny") == before + 16
    assert server.metric("inferry_http_requests_total", route="/v1/completions", status="200")
    assert server.metric("inferry_first_token_seconds_count", model="tiny")


def test_an_unknown_model_and_a_long_prompt(server):
    with pytest.raises(openai.NotFoundError, match=r"'gpt-4'.*tiny") as caught:
        server.client.chat.completions.create(model="gpt-4", messages=QUESTION)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match=r"3000 tokens.*256") as caught:
        server.client.completions.create(model="tiny", prompt=[1] * 3000, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert "this model's maximum context length is" in caught.value.message  # as LiteLLM expects


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"type": "custom", "custom": {"name": "f"}}]},
        {"response_format": {"type": "structural_tag"}},
        {"mirostat": 2},
        {"cache_salt": "x"},
        {"temperature": -1},
        {"logit_bias": {"word": 1}},
        {"top_logprobs": 2},
        {"stream": "yes"},
        {"stream_options": {"other": True}},
        {"messages": []},
        {"messages": [{"role": "function", "content": "4"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"model": None},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, field):
    [name] = field
    with pytest.raises(openai.BadRequestError, match=name) as caught:
        server.client.chat.completions.create(model="tiny", messages=QUESTION, extra_body=field)
    assert caught.value.param.startswith(name)
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"prompt": "\xff"}', b'{"a":' * 9999, b'{"n": NaN}']
)
def test_a_body_that_is_not_a_json_object(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_an_offer_of_http_2_is_declined_and_its_body_kept(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for _ in range(2):
        body = {"model": "tiny", "prompt": "a"}
        assert server.http.post("/v1/completions", json=body, headers=offer).status_code == 200


def test_other_mistakes_in_http(server):
    assert server.http.get("/v3").status_code == 404
    wrong = server.http.get("/v1/completions")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    chunked = (b" " * 2**20 for _ in range(17))
    assert server.http.post("/v1/completions", content=chunked).status_code == 413
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n")
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


NAMES = [*ChatRequest.__struct_fields__, *ChatRequest.aliases, "prompt", "echo", "best_of"]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(0, 3)
    | st.floats()
    | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "1", "include_usage"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=400)
@given(st.booleans(), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_no_request_causes_a_server_error(server, is_chat, fields):
    route, prompt = ("chat/", {"messages": QUESTION}) if is_chat else ("", {"prompt": "a"})
    body = json.dumps({"model": "tiny", "max_tokens": 2, **prompt, **fields})
    response = server.http.post(f"/v1/{route}completions", content=body)
    assert response.status_code in (200, 400, 404)
    assert "server_error" not in response.text


def test_fields_in_other_servers_names(server, generator):
    def complete(**fields):
        body = {"model": "tiny", "prompt": tiny.PROSE[:150], "temperature": 0, **fields}
        response = server.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def text(**fields):
        return complete(**fields)["choices"][0]["text"]

    assert complete(max_tokens=-1, ignore_eos=True)["usage"]["total_tokens"] == 256
    assert text(n_predict=3, cache_prompt=True, keep_alive="5m", store=True, mirostat=0) == text(
        max_tokens=3
    )
    assert text(logit_bias=[[40, 100], [41, False]]) == text(logit_bias={"40": 100})
    assert text(repeat_penalty=9, repeat_last_n=0) == text()
    recent = text(repeat_penalty=9)
    assert recent == text(repetition_penalty=9, repeat_last_n=64) != text(repetition_penalty=9)
    assert text(seed=-1, temperature=1, ignore_eos=True) != text(
        seed=-1, temperature=1, ignore_eos=True
    )
    ids = generator.generate(tiny.PROSE[:150], temperature=0, max_tokens=3).token_ids
    assert text(stop_token_ids=[ids[2]]) == text(max_tokens=ids.index(ids[2]))
