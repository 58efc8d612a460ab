import anthropic
import pydantic
import pytest
from chats import CALLS, QUESTION, TOOLS, hermes

from inferry.engine.sampling import Sampler

OWN_TOOLS = [
    {"name": x["function"]["name"], "input_schema": x["function"]["parameters"]} for x in TOOLS
]
REQUEST = {"model": "agent", "messages": QUESTION, "max_tokens": 8000}  # over the context


class Verdict(pydantic.BaseModel):
    warm: bool


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0) as client:
        yield client.messages


def test_blocks_are_the_same_whole_and_streamed_and_can_be_sent_back(messages, say):
    say(f"<think>Hm.</think>\n\nOne moment.\n{hermes()}")
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    request = {**REQUEST, "tools": OWN_TOOLS, "system": system}
    whole = messages.create(**request)
    anthropic.types.Message.model_validate(whole.to_dict())
    with messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    count = messages.count_tokens(**{k: v for k, v in request.items() if k != "max_tokens"})
    for message in (whole, streamed):
        thought, text, *uses = message.content
        assert (thought.thinking, text.text, message.stop_reason) == (
            "Hm.",
            "One moment.",
            "tool_use",
        )
        assert [(each.name, each.input) for each in uses] == CALLS
        assert (
            message.usage.input_tokens + message.usage.cache_read_input_tokens == count.input_tokens
        )

    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "21"} for each in uses]
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    say("It is.")
    last = messages.create(**request | {"messages": QUESTION + turns})
    assert (last.content[0].text, last.stop_reason) == ("It is.", "end_turn")
    assert say.prompt.endswith("</tool_call><end><tool>21<end><tool>21<end><assistant>")


def test_a_failed_tool_result_says_so(messages, say):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True}
    messages.create(model="agent", max_tokens=1, messages=[{"role": "user", "content": [result]}])
    assert "<tool>Error: No city" in say.prompt


def test_tool_choice(messages, say):
    def names(**choice):
        answer = messages.create(
            **REQUEST, tools=OWN_TOOLS, tool_choice=choice, thinking={"type": "disabled"}
        )
        return [each.name for each in answer.content if each.type == "tool_use"]

    say(hermes())
    assert names(type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert (names(type="tool", name="add"), names(type="none")) == (["add"], [])
    say("No.")
    assert names(type="any")


def test_endings_a_prefilled_answer_and_typed_output(messages, say):
    say(" warm. Very.")
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    answer = messages.create(**REQUEST | {"messages": begun}, stop_sequences=["x", ". "])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        " warm",
        "stop_sequence",
        ". ",
    )
    assert say.prompt.endswith("<assistant>It is")
    assert messages.create(**REQUEST | {"max_tokens": 1}).stop_reason == "max_tokens"
    typed = messages.parse(**REQUEST, output_format=Verdict, thinking={"type": "disabled"})
    assert type(typed.parsed_output) is Verdict


def test_errors_have_anthropics_shape(messages, monkeypatch):
    with pytest.raises(anthropic.NotFoundError) as caught:
        messages.create(**REQUEST | {"model": "other"})
    assert caught.value.body["error"]["type"] == "not_found_error"
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\] is a picture"):
        messages.create(**REQUEST | {"messages": [{"role": "user", "content": [picture]}]})
    monkeypatch.setattr(Sampler, "plan_draw", None)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(messages.create(**REQUEST, stream=True))
