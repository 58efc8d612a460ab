"""Spoiled requests with pictures, and spoiled pictures, in every API that takes one."""

import base64

import hypothesis.strategies as st
import pytest
from fuzz.noise import fuzzing, spoiled_bytes, spoiled_json
from fuzz.replies import JSON, check
from hypothesis import given
from pictures import address, picture, saved

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
FILES = [saved(picture(size=(9, 2)), each) for each in FORMATS]
PNG = FILES[0]
OLLAMA = {"model": "eyes", "options": {"num_predict": 2}}


def turn(*content):
    return {"role": "user", "content": [*content]}


def openai(file):
    part = {"type": "image_url", "image_url": {"url": address(file), "detail": "auto"}}
    messages = [turn(part, {"type": "text", "text": "a"})]
    return "/v1/chat/completions", {"model": "eyes", "messages": messages, "max_tokens": 2}


def responses(file):
    part = {"type": "input_image", "image_url": address(file), "detail": "low"}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": [part]}
    items = [turn(part, {"type": "input_text", "text": "a"}), call, result]
    return "/v1/responses", {"model": "eyes", "input": items, "max_output_tokens": 16}


def anthropic(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    block = {"type": "image", "source": source}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    messages = [turn(block), {"role": "assistant", "content": [call]}, turn(result)]
    return "/v1/messages", {"model": "eyes", "messages": messages, "max_tokens": 2}


def ollama_chat(file):
    message = {"role": "user", "content": "a", "images": [base64.b64encode(file).decode()]}
    return "/api/chat", {**OLLAMA, "messages": [message], "stream": False}


def ollama_generate(file):
    return "/api/generate", {**OLLAMA, "prompt": "a", "images": [base64.b64encode(file).decode()]}


def classify(file):
    return "/v1/classify", {"model": "labels", "input": [address(file)]}


APIS = [openai, responses, anthropic, ollama_chat, ollama_generate, classify]


@pytest.mark.parametrize("api", APIS)
def test_the_requests_are_good_until_they_are_spoiled(whole_server, api):
    for path, body in map(api, FILES):
        reply = whole_server.http.post(path, json=body)
        assert reply.status_code == 200, reply.text


@fuzzing(200)
@given(st.sampled_from(APIS), st.data())
def test_a_spoiled_request(whole_server, api, data):
    path, body = api(PNG)
    check(whole_server.http.post(path, content=data.draw(spoiled_json(body)), headers=JSON))


@fuzzing(60, share=0.4)
@given(st.sampled_from(APIS), st.sampled_from(FILES).flatmap(spoiled_bytes))
def test_a_spoiled_picture(whole_server, api, file):
    path, body = api(file)
    check(whole_server.http.post(path, json=body))
