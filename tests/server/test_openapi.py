"""The OpenAPI description, against the routes that it describes."""

import re

import jsonschema
import openapi_spec_validator
import pictures
import pytest
import sounds
from every_kind import serving_every_kind

import inferry


@pytest.fixture(scope="module")
def server(tmp_path_factory, llama):
    with serving_every_kind(tmp_path_factory.mktemp("models"), llama) as served:
        yield served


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
