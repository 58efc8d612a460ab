"""Calls in each family's format: finding the format, holding a model to it, and reading it."""

import json

import chats
import jsonschema
import pytest
from chat.schemas import KEYS, OBJECTS
from chats import CALLS, MARKERS, QUESTION, RECORD, STYLES, TOOLS, calls_of, hermes, tool
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import inferry
from inferry.core.conversation import (
    CallArguments,
    CallEnd,
    Conversation,
    Message,
    Reasoning,
    Text,
    Tool,
    ToolCall,
)
from inferry.tasks.chat.markup import CALL_FORMATS, HARMONY, REASONING_TAGS, Markup
from inferry.tasks.chat.parser import AnswerParser
from inferry.tasks.chat.prompting import Prompter
from inferry.tasks.chat.template import ChatTemplate

FORMATS = {each.name: each for each in CALL_FORMATS}


def as_text(generator, text):
    return f"<|channel|>final<|message|>{text}" if generator.format is HARMONY else text


@pytest.fixture(scope="module", params=STYLES)
def styled(request, tmp_path_factory):
    folder = chats.save(tmp_path_factory.mktemp("styled"), chats.template(request.param), MARKERS)
    with inferry.Generator(folder) as generator:
        generator.format = FORMATS[request.param]
        yield generator


def test_each_format_is_found_in_its_template(styled):
    assert FORMATS.keys() == STYLES.keys()
    assert styled._model.prompter.tools == (styled.format, "tools", True)


@settings(max_examples=25)
@given(st.lists(OBJECTS, min_size=1, max_size=2), st.integers(0, 99))
def test_a_random_model_makes_only_valid_calls(styled, schemas, seed):
    tools = {f"f{'f' * i}": schema for i, schema in enumerate(schemas)}
    listed = [
        {"function": {"name": name, "parameters": x, "strict": True}} for name, x in tools.items()
    ]
    answer = styled.chat(
        QUESTION, tools=listed, tool_choice="required", seed=seed, logit_bias={0: 5}
    )
    assume(answer.finish_reason != "length")  # now and then it never closes a string
    assert (answer.finish_reason, answer.text) == ("tool_calls", "")
    for name, arguments in calls_of(answer):
        jsonschema.validate(arguments, tools[name])


def test_text_calls_and_typed_answers_are_told_apart(styled, monkeypatch):
    say, form = chats.Script(monkeypatch, styled), styled.format
    calls = CALLS if form.separator else CALLS[:1]
    loose = [tool("weather", city={"type": "string"}, metric={"type": "boolean"}), TOOLS[1]]
    written = form.write([ToolCall("", name, json.dumps(x)) for name, x in calls])
    lead = "" if form.is_bare else "One moment."
    say(f"{lead}\n{written}".lstrip())
    answer = styled.chat(QUESTION, tools=loose)
    assert (answer.text, calls_of(answer), answer.finish_reason) == (lead, calls, "tool_calls")
    say(written)
    named = {"type": "object", "properties": {"name": {"type": "string"}}}
    assert calls_of(styled.chat(QUESTION, tools=loose, json_schema=named)) == calls
    say(as_text(styled, '{"name": "weathervane"}'))
    assert styled.chat(QUESTION, tools=loose, json_schema=named).parsed == {"name": "weathervane"}
    say(as_text(styled, "[Yes] {it} <tool> is.\n"))
    answer = styled.chat(QUESTION, tools=loose)
    assert (answer.text, answer.finish_reason) == ("[Yes] {it} <tool> is.\n", "stop")


_TEXT = st.text('a"\\\n {}[]()<>/,=é🙂', max_size=8)
_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=400)
@given(
    st.sampled_from(CALL_FORMATS),
    st.lists(st.dictionaries(KEYS, _JSON, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["", "Hm <tool_call> </think"]),
    st.lists(st.integers(1, 9), min_size=1),
)
def test_a_calls_text_cut_anywhere_parses_to_the_same_call(form, arguments, thought, sizes):
    calls = [ToolCall("", f"f{i}", json.dumps(x)) for i, x in enumerate(arguments)]
    calls = calls if form.separator else calls[:1]
    is_raw = lambda value: form.syntax == "xml" and isinstance(value, str)  # noqa: E731
    kinds = {
        x.name: {k: "text" if is_raw(v) else "json" for k, v in x.arguments.items()} for x in calls
    }
    lead = "" if form.is_bare else "So < [ it is."
    text = (
        (thought and f"<think>\n{thought}\n</think>\n\n")
        + (lead and f"{lead}\n")
        + form.write(calls)
    )
    parser, events = AnswerParser(Markup(REASONING_TAGS[0], calls=form, tools=kinds)), []
    while text:
        sizes = [*sizes[1:], sizes[0]]
        events += parser.push(text[: sizes[0]])
        text = text[sizes[0] :]
    events += parser.push("", last=True)

    def joined(kind, index=None):
        return "".join(x.text for x in events if type(x) is kind and vars(x).get("index") == index)

    found = [each.call for each in events if isinstance(each, CallEnd)]
    assert [(x.name, x.arguments) for x in found] == [(x.name, x.arguments) for x in calls]
    assert [joined(CallArguments, i) for i in range(len(found))] == [
        x.arguments_json for x in found
    ]
    assert (joined(Reasoning), joined(Text)) == (thought, lead)


def test_xml_takes_its_types_from_the_schema(tmp_path, monkeypatch):
    generator = inferry.Generator(chats.save(tmp_path, chats.template("Qwen's XML")))
    kinds = {"text": "string", "number": "integer", "maybe": ["string", "null"], "flag": "boolean"}
    values = {"text": "12\n", "number": "12", "maybe": "None", "flag": "True"}
    written = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in values.items())
    chats.Script(monkeypatch, generator)(
        f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>"
    )
    answer = generator.chat(
        QUESTION, tools=[tool("f", **{k: {"type": x} for k, x in kinds.items()})]
    )
    assert calls_of(answer) == [("f", {"text": "12\n", "number": 12, "maybe": None, "flag": True})]
    with pytest.raises(inferry.InvalidRequestError, match="'f' has anyOf at its top"):
        generator.chat(QUESTION, tools=[{"function": {"name": "f", "parameters": {"anyOf": [{}]}}}])


@pytest.mark.parametrize("wrong", [("wealth", {}), ("add", {"a": "one", "c": 2}), ("add", {})])
def test_a_call_that_has_begun_is_held_to_the_schema_under_auto(agent, say, wrong):
    say(hermes([wrong]))
    [(name, arguments), *_] = calls_of(agent.chat(QUESTION, tools=TOOLS, seed=0))
    [schema] = (x["function"]["parameters"] for x in TOOLS if x["function"]["name"] == name)
    jsonschema.validate(arguments, schema | {"additionalProperties": False})


def test_tool_choice_in_all_its_forms(agent, say):
    def names(**options):
        answer = agent.chat(QUESTION, tools=TOOLS, seed=0, **options)
        assert "<tool_call>" not in answer.text
        return [each.name for each in answer.tool_calls]

    add = {"type": "function", "function": {"name": "add"}}
    only_add = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [add]}}
    say(hermes())
    assert names() == ["weather", "add"]
    assert names(parallel_tool_calls=False) == ["weather"]
    assert names(tool_choice="none") == []
    assert "weather" in say.prompt
    assert names(tool_choice=add) == ["add"]
    assert {*names(tool_choice=only_add)} == {"add"}
    say("No.")
    assert names(tool_choice=only_add) == []
    assert names(tool_choice="required", reasoning_effort="none")


def test_stop_strings_end_text_but_no_call_and_a_cut_call_is_left_out(agent, say):
    say("Wait Os" + hermes())
    answer = agent.chat(QUESTION, tools=TOOLS, stop="Oslo")
    assert (answer.text, calls_of(answer)) == ("Wait Os", CALLS)
    answer = agent.chat(QUESTION, tools=TOOLS, stop="it")
    assert (answer.text, answer.tool_calls, answer.stop_string) == ("Wa", [], "it")
    say(hermes())
    answer = agent.chat(QUESTION, tools=TOOLS, max_tokens=len(say._tokens) - 20)
    assert (calls_of(answer), answer.finish_reason) == (CALLS[:1], "length")


def test_reasoning_comes_apart_and_the_template_hears_of_it(agent, say):
    say("\n<think>Hm.</think>\n\nNo.")
    assert agent.chat(QUESTION).reasoning == agent.chat(QUESTION, tools=TOOLS).reasoning == "Hm."
    say("<think>\nHm, no.\n</think>\n\nNo.")
    answer = agent.chat(QUESTION, reasoning_effort="low", stop="no")
    assert (answer.reasoning, answer.text, say.prompt[-3:]) == ("Hm, no.", "No.", "low")
    assert 0 < answer.reasoning_tokens < len(answer.token_ids)
    assert agent.chat(QUESTION, reasoning_format="none").text.startswith("<think>")
    say("Hm.</think>\n\n" + hermes())
    answer = agent.chat(
        QUESTION, tools=TOOLS, tool_choice="required", chat_template_kwargs={"opens": 1}
    )
    assert (answer.reasoning, calls_of(answer)) == ("Hm.", CALLS)
    say("Yes.")
    assert agent.chat(QUESTION, reasoning_effort="none").text == "Yes."
    assert say.prompt.endswith("<think></think>")


def test_results_go_back_through_the_template(agent, say):
    say("<think>Hm.</think>\n\n" + hermes(CALLS[:1]))
    answer = agent.chat(QUESTION, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "21"}
    agent.chat([*QUESTION, answer.message, result], tools=TOOLS, max_tokens=1)
    assert say.prompt.endswith(f"<assistant>Hm.{hermes(CALLS[:1])}<end><tool>21<end><assistant>")
    agent.chat([*QUESTION, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert say.prompt.endswith("<assistant>It is")


ROLES = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + ROLES
HISTORY = Conversation(
    [
        Message("user", "Q"),
        Message("assistant", "", calls=[ToolCall("1", "f", '{"a": 1}')]),
        Message("tool", "R", call_id="1"),
    ],
    [Tool("f", "Does it")],
)


@pytest.mark.parametrize(("source", "first"), [(ROLES, "<system>"), (NO_SYSTEM, "<user>")])
def test_a_template_that_knows_no_tools_gets_a_general_prompt(source, first, caplog):
    prompter = Prompter(ChatTemplate(source, {}), lambda _: False)
    text = prompter.render(HISTORY)
    assert text.startswith(first)
    assert "Does it" in text
    call = prompter.tools.format.write(HISTORY.messages[1].calls)
    assert f"Q<assistant>{call}<user>The tool f returned: R\n" in text
    prompter.render(HISTORY)
    assert caplog.text.count("described in a general prompt") == 1


def test_a_template_that_only_lists_tools_has_its_calls_written_for_it():
    tokens = {"<|tool_call_start|>", "<|tool_call_end|>"}
    prompter = Prompter(ChatTemplate("{{ tools }}" + ROLES, {}), tokens.__contains__)
    assert prompter.render(HISTORY).endswith("<|tool_call_start|>[f(a=1)]<|tool_call_end|><tool>R")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(agent, say, caplog):
    loose = tool("f", tags={"type": "array", "uniqueItems": True}, mail={"pattern": "(?!a)"})
    say(hermes([("f", {"tags": [1]})]))
    assert calls_of(agent.chat(QUESTION, tools=[loose])) == [("f", {"tags": [1]})]
    assert "uniqueItems" in caplog.text
    assert "(?!a)" in caplog.text
    loose["function"]["strict"] = True
    with pytest.raises(inferry.InvalidRequestError, match=r"tool 'f' can't be.*uniqueItems"):
        agent.chat(QUESTION, tools=[*TOOLS, loose])


BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [tool("a b")]}, "'a b' needs a name"),
        ({"tools": [tool("f"), tool("f")]}, "twice"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "type object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any"}, "'auto' or 'none' or 'required'"),
        ({"tools": TOOLS, "tool_choice": tool("f")}, "names 'f'"),
        ({"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        ({"messages": [BAD_CALL]}, "not a JSON object"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "needs text"),
        (
            {"messages": [{"role": "user", "content": "a", "images": ["a"]}]},
            "images is not supported",
        ),
        ({"json_schema": RECORD, "toolz": []}, "Did you mean tools"),
    ],
)
def test_a_bad_chat_is_refused_with_its_cause(agent, options, message):
    with pytest.raises(inferry.InvalidRequestError, match=message):
        agent.chat(**{"messages": QUESTION, **options})


def test_typed_output_that_begins_like_a_call_is_held_to_the_tool(styled, monkeypatch):
    say = chats.Script(monkeypatch, styled)
    say(styled.format.write([ToolCall("", "add", '{"a": "one"}')]))
    anything = {"structured_outputs": {"regex": "(?s).*"}, "max_tokens": 200, "seed": 0}
    for name, arguments in calls_of(styled.chat(QUESTION, tools=TOOLS, **anything)):
        jsonschema.validate(arguments, TOOLS[name == "add"]["function"]["parameters"])
    say(as_text(styled, "Plain"))
    assert styled.chat(QUESTION, tools=TOOLS, **anything).text == "Plain"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "minLength": 1}, "hello"),
        ({"type": "string", "maxLength": 5}, "a\nb"),
        ({}, "hello"),
        ({}, {"a": [1]}),
        ({"type": ["string", "integer"]}, 5),
        ({"type": ["string", "integer"]}, "true"),
        ({"type": "integer, string"}, "five"),
        ({"type": "float"}, 1.5),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 7),
        ({"type": "string", "pattern": r"(a)\1\b"}, "aa"),
        ({"$ref": "https://example.com/schema"}, 3),
        (
            {
                "properties": {"k": {"const": 1}, "a": {"type": "string"}},
                "required": ["k"],
                "anyOf": [{"properties": {"a": {"const": "x"}}}],
            },
            {"k": 1, "a": "x"},
        ),
    ],
    ids=str,
)
def test_a_value_comes_through_as_its_format_writes_it(styled, schema, value, monkeypatch):
    written = styled.format.write([ToolCall("", "f", json.dumps({"a": value}))])
    if "anyOf" in schema:  # only JSON can follow it beside other rules
        written = written.replace('{a:<|"|>x<|"|>,k:1}', json.dumps(value))
    chats.Script(monkeypatch, styled)(written)
    answer = styled.chat(QUESTION, tools=[tool("f", "a", a=schema)], max_tokens=200)
    assert calls_of(answer) == [("f", {"a": value})]


def test_a_continued_answer_keeps_its_space_and_takes_no_format(styled, monkeypatch):
    chats.Script(monkeypatch, styled)(" 42")
    begun = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}
    begun["continue_final_message"] = True
    assert styled.chat(**begun, tools=TOOLS).text == " 42"
    with pytest.raises(inferry.InvalidRequestError, match="can't go on from the assistant's"):
        styled.chat(**begun, response_format={"type": "json_object"})


def test_unicode_escapes_are_whole_characters(styled, monkeypatch):
    say, options = chats.Script(monkeypatch, styled), {"json_schema": {"type": "string"}, "seed": 0}
    say(as_text(styled, r'"\u00e9\ud83d\ude00"'))
    assert styled.chat(QUESTION, **options).parsed == "é😀"
    say(as_text(styled, r'"\ud83d"'))
    assert styled.chat(QUESTION, **options, max_tokens=18).text != r'"\ud83d"'
