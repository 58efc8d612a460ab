import json

import numpy as np
import ollama
import pytest
from chats import CALLS, QUESTION, RECORD, TOOLS, hermes

from inferry.engine.sampling import Sampler


@pytest.fixture(scope="module")
def client(server):
    return ollama.Client(server.url, trust_env=False)


def test_a_chat_with_tools_whole_and_streamed(client, say):
    def add(a: int, b: int) -> int:
        """Adds."""

    say(f"<think>Hm.</think>\n\nOne moment.\n{hermes()}")
    request = {"model": "agent:latest", "tools": [TOOLS[0], add], "think": True, "keep_alive": "5m"}
    whole = client.chat(**request, messages=QUESTION)
    for parts in ([whole], list(client.chat(**request, messages=QUESTION, stream=True))):
        messages = [part.message for part in parts]
        assert "".join(each.content for each in messages) == "One moment."
        assert "".join(each.thinking or "" for each in messages) == "Hm."
        calls = [call.function for each in messages for call in each.tool_calls or ()]
        assert [(each.name, each.arguments) for each in calls] == CALLS
        assert [part.done_reason for part in parts if part.done] == ["stop"]
        assert 0 < parts[-1].eval_duration < parts[-1].total_duration
    client.chat(**request, messages=[*QUESTION, whole.message, {"role": "tool", "content": "21"}])
    assert say.prompt.endswith("</tool_call><end><tool>21<end><assistant>")


def test_generate_with_its_options(client, agent):
    options = {
        "seed": 1,
        "num_predict": 40,
        "repeat_penalty": 1.5,
        "repeat_last_n": 4,
        "num_ctx": 9,
    }
    expected = agent.generate("Hi", seed=1, max_tokens=40, repetition_penalty=1.5, repeat_last_n=4)
    answer = client.generate("agent", "Hi", raw=True, options=options, logprobs=True)
    assert (answer.response, len(answer.logprobs)) == (expected.text, len(expected.token_ids))
    for wanted in (RECORD, RECORD | {"required": None}):
        typed = client.generate(
            "agent", "Hi", format=wanted, think=False, options={"num_predict": -1}
        )
        assert json.loads(typed.response).keys() <= {"warm"}
    assert client.generate("agent").done_reason == client.chat("agent").done_reason == "load"


def test_a_context_carries_a_conversation_on(client, say):
    say("Hello.")
    first = client.generate("agent", "Hi", system="Be brief.")
    client.generate("agent", "Bye", context=first.context)
    assert (
        say.prompt
        == "<system>Be brief.<end><user>Hi<end><assistant>Hello.<end><user>Bye<end><assistant>"
    )


def test_embeddings_are_normalised_and_truncated(client, embedder):
    expected = embedder.embed(["the ferry"])
    answer = client.embed("embed", ["the ferry", "a " * 300])
    np.testing.assert_allclose(answer.embeddings[0], expected[0] / np.linalg.norm(expected), 1e-5)
    assert client.embeddings("embed", "the ferry").embedding == expected[0].tolist()
    with pytest.raises(ollama.ResponseError, match="302 tokens"):
        client.embed("embed", "a " * 300, truncate=False)


def test_the_models_are_described(client, server):
    for listing in (client.list(), client.ps()):
        assert [(each.model, each.details.family) for each in listing.models] == [
            ("agent", "llama"),
            ("embed", "bert"),
        ]
    shown = client.show("agent")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == 4096
    assert server.http.post("/api/show", json={"name": "embed"}).json()["capabilities"] == [
        "embedding"
    ]
    assert server.http.get("/api/version").json()["version"].count(".") == 2


def test_errors_have_ollamas_shape(client, monkeypatch):
    with pytest.raises(ollama.ResponseError, match=r"^There is no model 'other'.*404"):
        client.show("other")
    with pytest.raises(ollama.ResponseError, match="mirostat = 2 is not supported"):
        client.generate("agent", "Hi", options={"mirostat": 2})
    monkeypatch.setattr(Sampler, "plan_draw", None)
    with pytest.raises(ollama.ResponseError, match="TypeError in the server"):
        list(client.chat("agent", QUESTION, stream=True))
