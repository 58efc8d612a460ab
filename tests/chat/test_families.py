"""What is special about each family: its channels, its ends, its spellings and its history."""

import json

import anthropic
import chats
import httpx
import openai
import pytest
from chats import CALLS, MARKERS, QUESTION, RECORD, TOOLS, calls_of, tool

import inferry
from inferry.core.conversation import Conversation, Message, Tool, ToolCall
from inferry.tasks.chat.prompting import Prompter
from inferry.tasks.chat.template import ChatTemplate

HARMONY = (
    "effort={{ reasoning_effort }} {{ tools }}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{% elif m.tool_calls %}"
    "{% if m.content %}{{ raise_exception('Text beside a call') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}({{ m.thinking }})<|start|>assistant"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
OSLO = json.dumps(CALLS[0][1])


def load(tmp_path_factory, source):
    return inferry.Generator(chats.save(tmp_path_factory.mktemp("family"), source, MARKERS))


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """Like a GGUF file, it names <|end|> as an end, and neither <|call|> nor <|return|>."""
    folder = chats.save(tmp_path_factory.mktemp("oss"), HARMONY, MARKERS)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    ends = [each["id"] for each in added if each["content"] == "<|end|>"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with inferry.Generator(folder) as generator:
        yield generator


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    ending = "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"
    with load(tmp_path_factory, chats.template("Gemma 4", ending)) as generator:
        yield generator


@pytest.fixture(scope="module")
def lfm(tmp_path_factory):
    with load(tmp_path_factory, chats.template("LFM2", chats.THINKING)) as generator:
        yield generator


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with load(tmp_path_factory, chats.template("Qwen's XML")) as generator:
        yield generator


@pytest.fixture
def ask(monkeypatch):
    """The answer of a model that tries to say a text."""

    def ask(generator, text, messages=QUESTION, **options):
        ask.script = chats.Script(monkeypatch, generator)
        ask.script(text)
        answer = generator.chat(messages, seed=0, max_tokens=300, **options)
        monkeypatch.undo()
        return answer

    return ask


def parts(answer):
    return answer.reasoning, answer.text, calls_of(answer)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_harmonys_channels_are_reasoning_and_text(oss, ask, tools):
    answer = ask(oss, f"{THOUGHT}{FINAL}No.<|return|>More", tools=tools)
    assert (*parts(answer), answer.finish_reason) == ("Hm.", "No.", [], "stop")
    assert oss._model.tokenizer.decode(answer.token_ids).endswith("No.<|return|>")
    assert 0 < answer.reasoning_tokens < len(answer.token_ids)
    assert parts(ask(oss, f"{PREAMBLE}{FINAL}No.", tools=tools)) == ("", "Wait.\n\nNo.", [])
    kept = ask(oss, f"{THOUGHT}{FINAL}No.", tools=tools, reasoning_format="none")
    assert parts(kept) == ("", "<|channel|>analysis<|message|>Hm.<|end|>\n\nNo.", [])


@pytest.mark.parametrize(
    "header",
    [
        CALL,
        "<|channel|>commentary to=functions.weather<|message|>",
        "<|channel|>analysis to=functions.weather json<|message|>",
        " to=functions.weather<|channel|>commentary json<|message|>",
    ],
)
def test_harmonys_recipient_may_stand_on_either_side_of_the_channel(oss, ask, header):
    said = f"{THOUGHT}{PREAMBLE}{header}{OSLO}"
    answer = ask(oss, f"{said}<|call|>", tools=TOOLS)
    assert (*parts(answer), answer.finish_reason) == ("Hm.", "Wait.", CALLS[:1], "tool_calls")
    assert oss._model.tokenizer.decode(answer.token_ids) == said


def test_harmony_follows_tool_choice_and_typed_output_after_reasoning(oss, ask):
    assert not ask(oss, THOUGHT + CALL + OSLO, tools=TOOLS, tool_choice="none").tool_calls
    answer = ask(oss, f"{THOUGHT}{FINAL}No.", tools=TOOLS, tool_choice=tool("add"))
    assert (answer.reasoning, answer.text, answer.tool_calls[0].name) == ("Hm.", "", "add")
    typed = '<|channel|>final <|constrain|>json<|message|>{"warm": true}'
    answer = ask(oss, THOUGHT + typed, tools=TOOLS, json_schema=RECORD)
    assert (answer.reasoning, answer.parsed) == ("Hm.", {"warm": True})


def test_a_continued_harmony_message_can_go_on_to_a_call(oss, ask):
    begun = [*QUESTION, {"role": "assistant", "content": "I will"}]
    said = f" look.<|end|><|start|>assistant{CALL}{OSLO}"
    answer = ask(oss, said, begun, tools=TOOLS, continue_final_message=True)
    assert parts(answer) == ("", " look.", CALLS[:1])


@pytest.mark.parametrize(
    ("asked", "told"), [("high", "high"), ("minimal", "low"), ("xhigh", "high"), ("none", "low")]
)
def test_harmony_is_told_an_effort_that_it_knows(oss, ask, asked, told):
    assert ask(oss, f"{FINAL}No.", reasoning_effort=asked).text == "No."
    assert ask.script.prompt.startswith(f"effort={told} ")
    assert ask.script.prompt.endswith(THOUGHT.replace("Hm.", "")) == (asked == "none")


@pytest.mark.parametrize("ids", ["ab", ("", "")])
def test_harmonys_history_has_one_call_to_a_turn_and_one_system_message(ids):
    calls = [ToolCall(ids[0], "f", "{}"), ToolCall(ids[1], "g", "{}")]
    results = [Message("tool", "F", call_id=ids[0]), Message("tool", "G", call_id=ids[1])]
    messages = [
        *(Message("system", "A"), Message("user", "Q"), Message("system", "B")),
        Message("assistant", "Wait.", reasoning="Hm.", calls=calls),
        *(reversed(results) if all(ids) else results),
    ]
    text = Prompter(ChatTemplate(HARMONY, {}), lambda _: False).render(Conversation(messages))
    turn = "({})<|start|>assistant to=functions.{}<|channel|>commentary json<|message|>{{}}"
    assert text.endswith(
        "<|start|>system<|message|>A\n\nB<|end|><|start|>user<|message|>Q<|end|>"
        + (turn.format("Hm.\n\nWait.", "f") + "<|start|>tool<|message|>F<|end|>")
        + (turn.format("", "g") + "<|start|>tool<|message|>G<|end|><|start|>assistant")
    )


def test_harmony_comes_apart_on_every_api(oss, monkeypatch):
    chats.Script(monkeypatch, oss)(THOUGHT + PREAMBLE + CALL + OSLO)
    function, asked = TOOLS[0]["function"], {"model": "oss", "messages": QUESTION}
    with (
        chats.serving_here(oss=oss) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="-") as client,
        anthropic.Anthropic(base_url=served.url, api_key="-") as other,
    ):
        message = client.chat.completions.create(**asked, tools=TOOLS).choices[0].message
        found = [(message.reasoning, message.content, message.tool_calls[0].function.arguments)]
        tools = [{"type": "function", **function}]
        thought, text, call = client.responses.create(model="oss", input="Q", tools=tools).output
        found.append((thought.content[0].text, text.content[0].text, call.arguments))
        tools = [{"name": "weather", "input_schema": function["parameters"]}]
        with other.messages.stream(**asked, tools=tools, max_tokens=300) as stream:
            thought, text, call = stream.get_final_message().content
        found.append((thought.thinking, text.text, json.dumps(call.input)))
        body = {**asked, "tools": TOOLS, "stream": False}
        message = httpx.post(f"{served.url}/api/chat", json=body, trust_env=False).json()["message"]
        arguments = json.dumps(message["tool_calls"][0]["function"]["arguments"])
        found.append((message["thinking"], message["content"], arguments))
    assert found == [("Hm.", "Wait.", OSLO)] * 4


def test_gemma_thinks_and_then_calls_in_its_own_notation(gemma, ask):
    place = {"type": "object", "properties": {"z": {"enum": ["up", 1]}, "Lat": {"type": "number"}}}
    tools = [tool("go", to=place, names={"type": "array"}, more={"type": "object"}), tool("stop")]
    answer = ask(
        gemma,
        "<|channel>thought\nHm.\n<channel|><|tool_call>call:go{more:{k:null},"
        'names:[<|"|>a"\\\n},<|"|>,true],to:{Lat:-1.5,z:<|"|>up<|"|>}}<tool_call|>'
        "<|tool_call>call:stop{}<tool_call|><|tool_response>",
        tools=tools,
    )
    given = {"more": {"k": None}, "names": ['a"\\\n},', True], "to": {"Lat": -1.5, "z": "up"}}
    assert parts(answer) == ("Hm.", "", [("go", given), ("stop", {})])
    assert gemma._model.tokenizer.decode(answer.token_ids).endswith("<|tool_response>")
    messages = [*QUESTION, {**answer.message, "content": "Wait."}]
    typed = ask(gemma, '<|channel>thought\nSo<channel|>{"warm":true}', messages, json_schema=RECORD)
    assert (typed.reasoning, typed.parsed) == ("So", {"warm": True})
    assert "<assistant>Hm.\n\nWait.<|tool_call>" in ask.script.prompt


def test_tags_that_are_special_tokens_can_stay_in_the_text(gemma, ask):
    said = "<|channel>thought\nHm.<channel|>No."
    assert ask(gemma, said, reasoning_format="none").text == said


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "'a \"b\", c)\n'", 'a "b", c)\n'),
        ({"type": "string"}, r"'it\'s\n\\ \d'", "it's\n\\ \\d"),
        ({"type": "string", "maxLength": 2}, r"'\'a'", "'a"),
        ({"enum": ["it's", None]}, r"'it\'s'", "it's"),
        ({"type": "array", "items": {"type": "string"}}, "['a', \"b\"]", ["a", "b"]),
        ({"type": "object"}, "{'a': [True, None], \"b\": 1e3}", {"a": [True, None], "b": 1000}),
    ],
)
def test_a_pythonic_call_takes_pythons_literals(lfm, ask, schema, written, value):
    said = f"<think>Hm.</think><|tool_call_start|>[f(a={written})]<|tool_call_end|>"
    answer = ask(lfm, said, tools=[tool("f", a=schema)], tool_choice="required")
    assert parts(answer) == ("Hm.", "", [("f", {"a": value})])


def test_a_schema_that_refers_to_itself_keeps_its_notation_at_any_depth(lfm, ask):
    nested = tool(
        "f", a={"type": "array", "items": {"anyOf": [{"$ref": "#/properties/a"}, {"const": "x"}]}}
    )
    written = "[" * 30 + "'x'" + "]" * 30
    answer = ask(lfm, f"<|tool_call_start|>[f(a={written})]<|tool_call_end|>", tools=[nested])
    assert calls_of(answer) == [("f", {"a": json.loads(written.replace("'", '"'))})]


@pytest.mark.parametrize("before", ["", "\n"])
@pytest.mark.parametrize("after", ["", "\n"])
def test_an_xml_value_needs_no_new_lines_around_it(qwen, ask, before, after):
    cases = {
        "text": ({"type": "string"}, "a\nb", "a\nb"),
        "short": ({"type": "string", "minLength": 2, "maxLength": 2}, "ab", "ab"),
        "choice": ({"enum": ["up", "down"]}, "up", "up"),
        "maybe": ({"type": ["string", "null"]}, "null", None),
        "number": ({"type": "integer"}, "12", 12),
        "any": ({}, "[1]", [1]),
    }
    written = "".join(
        f"<parameter={key}>{before}{x[1]}{after}</parameter>{after}" for key, x in cases.items()
    )
    tools = [tool("f", **{key: x[0] for key, x in cases.items()})]
    answer = ask(
        qwen, f"<tool_call>\n<function=f>\n{written}</function>\n</tool_call>", tools=tools
    )
    assert calls_of(answer) == [("f", {key: x[2] for key, x in cases.items()})]


@pytest.mark.parametrize("written", ["\na", "a\n"])
def test_the_new_lines_around_an_xml_value_do_not_count_towards_its_length(qwen, ask, written):
    pair = tool("f", "a", a={"type": "string", "minLength": 2, "maxLength": 2})
    said = f"<tool_call>\n<function=f>\n<parameter=a>{written}</parameter>\n</function>"
    [call, *_] = ask(qwen, said, tools=[pair]).tool_calls
    assert len(call.arguments["a"]) == 2


ROLES = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tools }}{% endfor %}"
LISTED = '[{"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}]'
TURNS = [
    Message("system", "S"),
    Message("user", "Q"),
    Message("assistant", "", calls=[ToolCall("1", "f", "{}")]),
    Message("tool", "R", call_id="1"),
]


def rendered(source, messages, tokens=()):
    prompter = Prompter(ChatTemplate(source, {}), tokens.__contains__)
    return prompter.render(Conversation(messages, [Tool("f")]))


def test_phi_4_gets_its_tools_in_the_system_message():
    tokens = ["<|tool_call|>", "<|/tool_call|>"]
    call = '<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>'
    assert rendered(ROLES, TURNS, tokens) == f"<system>S{LISTED}<user>Q<assistant>{call}<tool>R"
    assert rendered(ROLES, TURNS[1:2], tokens).endswith(f"{LISTED}<user>Q")


def test_smollm3_gets_its_tools_in_its_own_variable():
    source = "{% if xml_tools %}{{ xml_tools | tojson }}{% endif %}" + ROLES
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    text = rendered(source, TURNS, ["<tool_call>"])
    assert text == f"{LISTED}<system>S<user>Q<assistant>{call}<tool>R"


def test_a_template_whose_two_roles_must_alternate_takes_any_history():
    source = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Out of turn') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    )
    text = rendered(source, [*TURNS, Message("user", "And?")])
    assert text.startswith("<user>S\n\nYou have access")
    assert text.endswith("<user>The tool f returned: R\nAnd?")
