"""Chat completions and responses, through OpenAI's client."""

import json

import openai
import pydantic
import pytest
from chats import CALLS, QUESTION, TOOLS, hermes
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from inferry.core import limits
from inferry.engine.sampling import Sampler

ANSWER = f"<think>Hm.</think>\n\nOne moment.\n{hermes()}"
FLAT_TOOLS = [{"type": "function", **each["function"]} for each in TOOLS]


class Verdict(pydantic.BaseModel):
    warm: bool


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as made:
        yield made


def test_a_chat_streams_its_calls_and_takes_their_results(client, say):
    say(ANSWER)
    request = {"model": "agent", "messages": QUESTION, "tools": TOOLS}
    whole = client.chat.completions.create(**request)
    ChatCompletion.model_validate(whole.to_dict())
    chunks = [
        ChatCompletionChunk.model_validate(x.to_dict())
        for x in client.chat.completions.create(**request, stream=True)
    ]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    for [choice] in (whole.choices, state.get_final_completion().choices):
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "One moment.")
        assert message.reasoning_content == message.reasoning == "Hm."
        assert [
            (x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls
        ] == CALLS
    assert sum(bool(x.choices[0].delta.tool_calls) for x in chunks) > 10
    assert whole.usage.completion_tokens_details.reasoning_tokens

    results = [{"role": "tool", "tool_call_id": x.id, "content": "21"} for x in message.tool_calls]
    say("It is.")
    last = client.chat.completions.create(**request | {"messages": [*QUESTION, message, *results]})
    assert (last.choices[0].message.content, last.choices[0].message.tool_calls) == ("It is.", None)
    assert say.prompt.count("<tool>21") == 2


def test_typed_output_on_every_route(client):
    chat = client.chat.completions.parse(
        model="agent", messages=QUESTION, response_format=Verdict, reasoning_effort="none"
    )
    assert type(chat.choices[0].message.parsed) is Verdict
    response = client.responses.parse(
        model="agent", input="Warm?", text_format=Verdict, reasoning={"effort": "none"}
    )
    assert type(response.output_parsed) is Verdict
    choice = {"structured_outputs": {"choice": ["yes"]}}
    answer = client.completions.create(model="agent", prompt=["a", "b"], extra_body=choice)
    assert [each.text for each in answer.choices] == ["yes", "yes"]
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"uniqueItems": True}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        client.chat.completions.create(
            model="agent", messages=QUESTION, response_format=wanted, stream=True
        )
    assert caught.value.param == "response_format"


def test_a_response_is_the_same_whole_streamed_and_fetched(client, say):
    say(ANSWER)
    request = {"model": "agent", "input": QUESTION, "tools": FLAT_TOOLS, "top_logprobs": 1}
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    whole = client.responses.create(**request)
    assert client.responses.retrieve(whole.id) == whole
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "One moment.")
        assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    Response.model_validate(whole.to_dict())
    events = [each.to_dict() for each in client.responses.create(**request, stream=True)]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))

    cut = client.responses.create(**request, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_streamed_response_keeps_every_logprob_and_its_cut_off_call_can_be_sent_back(client, say):
    say("Héllo ☃ a b")
    request = {"model": "agent", "input": QUESTION, "top_logprobs": 1}
    with client.responses.stream(**request) as stream:
        streamed = stream.get_final_response().output[0].content[0].logprobs
    whole = client.responses.create(**request)
    assert len(streamed) == whole.usage.output_tokens
    assert [x.bytes for x in streamed] == [x.bytes for x in whole.output[0].content[0].logprobs]

    say(hermes())
    *_, last = client.responses.create(
        **request, tools=FLAT_TOOLS, max_output_tokens=44, stream=True
    )
    [call] = last.response.output
    assert (call.type, call.status) == ("function_call", "incomplete")
    client.responses.create(model="agent", input=[*QUESTION, call.to_dict()], max_output_tokens=1)
    assert "weather" not in say.prompt


def test_a_conversation_goes_on_by_id_by_items_or_by_references(client, say):
    say(ANSWER)
    request = {"model": "agent", "tools": FLAT_TOOLS}
    first = client.responses.create(**request, input=QUESTION, instructions="Be brief.")
    assert "<system>Be brief." in say.prompt
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "21"}
        for x in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": each.id} for each in first.output]
    say("It is.")
    prompts = set()
    for history in (
        {"previous_response_id": first.id, "input": results},
        {"input": [*QUESTION, *first.output, *results]},
        {"input": [*QUESTION, *references, *results]},
    ):
        assert client.responses.create(**request, **history).output_text == "It is."
        prompts.add(say.prompt)
    [prompt] = prompts
    assert "<assistant>Hm.One moment.<tool_call>" in prompt
    assert "Be brief." not in prompt


@pytest.mark.parametrize(
    ("limit", "size"), [("STORED_RESPONSES", 2), ("STORED_RESPONSE_BYTES", 3000)]
)
def test_the_store_is_bounded(client, say, monkeypatch, limit, size):
    monkeypatch.setattr(limits, limit, size)
    made = [client.responses.create(model="agent", input="a", store=i < 6) for i in range(7)]
    client.responses.delete(made[5].id)
    assert client.responses.retrieve(made[4].id) == made[4]
    for gone in (made[0], made[5], made[6]):
        with pytest.raises(openai.NotFoundError, match="keeps only its latest"):
            client.responses.create(model="agent", input="a", previous_response_id=gone.id)


def test_what_responses_lacks_is_refused_by_name(client):
    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]
    for name, value in {
        "tools": [{"type": "web_search"}],
        "background": True,
        "input": picture,
    }.items():
        with pytest.raises(openai.BadRequestError, match=name):
            client.responses.create(**{"model": "agent", "input": "a", name: value})


def test_a_stream_that_fails_raises_in_the_client(client, monkeypatch):
    monkeypatch.setattr(Sampler, "plan_draw", None)
    with pytest.raises(openai.APIError, match="TypeError in the server"):
        list(client.responses.create(model="agent", input="a", stream=True))
