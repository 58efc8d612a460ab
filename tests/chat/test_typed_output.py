"""A random model has no idea of any format, so all that is valid here is the grammar's doing."""

import dataclasses
import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import chats
import jsonschema
import msgspec
import numpy as np
import pydantic
import pytest
import tiny
from chat.schemas import SCHEMAS
from chats import QUESTION, RECORD
from hypothesis import given, settings
from hypothesis import strategies as st

import inferry
from inferry.core import limits
from inferry.engine.constraints import Vocabulary

NO_THINKING = {"reasoning_effort": "none"}


@settings(max_examples=150)
@given(SCHEMAS, st.sampled_from([0, 1, 100]), st.sampled_from([0, 3]), st.integers(0, 99))
def test_an_answer_to_a_random_schema_validates(agent, schema, temperature, top_k, seed):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    options = {"temperature": temperature, "top_k": top_k, "seed": seed}
    answer = agent.chat(QUESTION, response_format=wanted, **options, **NO_THINKING)
    assert answer.finish_reason == "stop"
    assert answer.parsed == json.loads(answer.text)
    jsonschema.validate(answer.parsed, schema)


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"structured_outputs": {"regex": r" \d{3}/[é-ë]"}}, r" \d{3}/[é-ë]"),
        ({"structured_outputs": {"choice": ["a", "a b", '"\\\n\x7f', ""]}}, r'|a|a b|"\\\n\x7f'),
        ({"structured_outputs": {"grammar": 'root ::= "(" [0-9] ")" | "x"'}}, r"\(\d\)|x"),
        ({"structured_outputs": {"grammar": 'start: A "-" A\nA: /[a-c]/'}}, "[a-c]-[a-c]"),
        ({"structured_outputs": {"json": '{"type": "boolean"}'}}, "true|false"),
        ({"guided_regex": "a|bc"}, "a|bc"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "q"{2}'}, "qq"),
        ({"json_schema": {"enum": [1, 2]}}, "1|2"),
    ],
)
def test_each_kind_of_format(agent, option, pattern):
    for answer in agent.generate("Hi", n=12, seed=0, **option):
        assert answer.finish_reason == "stop"
        assert re.fullmatch(pattern, answer.text)


def test_an_answer_is_the_same_in_any_company(agent):
    def answer(seed):
        wanted = {"type": "json_object"} if seed % 3 else None
        return agent.generate("Hi", response_format=wanted, seed=seed, max_tokens=40).token_ids

    alone = list(map(answer, range(12)))
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(answer, range(12))) == alone


def test_tokens_keep_their_relative_chances(agent):
    prompt = 5
    letters = [tiny.tokenizer()(each).input_ids[0] for each in "xyz"]
    biases = dict(zip(letters, (5, 4, 3), strict=True))  # about half of the first draws fit
    weights = np.exp(agent.logits([prompt])[0, letters] + [5, 4, 3])
    choice = {"choice": [*"xyz"]}
    options = {"n": 128, "structured_outputs": choice, "logit_bias": biases}
    answers = [
        each for seed in range(16) for each in agent.generate([prompt], seed=seed, **options)
    ]
    counts = np.array([sum(each.text == letter for each in answers) for letter in "xyz"])
    np.testing.assert_allclose(counts / len(answers), weights / weights.sum(), atol=0.03)


@dataclasses.dataclass
class Plain:
    mood: Literal["glad", "sad"]
    day: datetime.date | None


class Fast(msgspec.Struct):
    warm: bool


class Checked(pydantic.BaseModel):
    inner: Plain
    age: int = pydantic.Field(ge=0, le=9)


@pytest.mark.parametrize("kind", [Plain, Fast, Checked])
def test_a_class_is_filled_in(agent, kind):
    assert type(agent.chat(QUESTION, response_format=kind, seed=1, **NO_THINKING).parsed) is kind
    cut = agent.generate("Hi", response_format=kind, max_tokens=2)
    assert (cut.finish_reason, cut.parsed) == ("length", None)


def test_a_class_that_refuses_its_answer_does_not_lose_it(agent):
    class Strict(Fast):
        def __post_init__(self):
            raise ValueError("never")

    with pytest.raises(inferry.InferryError, match=r'(?s)never.*"warm"'):
        agent.generate("Hi", response_format=Strict)


def test_white_space_is_bounded_whatever_the_schema_says(agent):
    biases = {tiny.tokenizer()(each).input_ids[0]: 100 for each in " \n\t"}
    schema = RECORD | {"x-guidance": {"whitespace_flexible": True}}
    answer = agent.generate("Hi", json_schema=schema, logit_bias=biases, max_tokens=200)
    assert answer.finish_reason == "stop"


def test_no_option_can_break_the_format(agent):
    breakers = {
        "stop": ["a", '"'],
        "min_tokens": 99,
        "no_repeat_ngram_size": 1,
        "logit_bias": {0: 100},
    }
    answer = agent.generate("Hi", structured_outputs={"regex": 'a{5}"'}, **breakers)
    assert (answer.text, answer.finish_reason) == ('aaaaa"', "stop")
    for name, value in (("num_beams", 2), ("ignore_eos", True)):
        with pytest.raises(inferry.InvalidRequestError, match=f"{name} can't be used with"):
            agent.generate("Hi", json_schema=RECORD, **{name: value})


def test_reasoning_may_come_before_a_typed_answer(agent, say):
    say('<think>\nNot JSON: <tool_call>\n</think>\n\n{"warm": true}')
    answer = agent.chat(QUESTION, json_schema=RECORD)
    assert (answer.reasoning, answer.parsed) == ("Not JSON: <tool_call>", {"warm": True})
    assert "".join(agent.stream(QUESTION, json_schema=RECORD)) == answer.text


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema can't.*uniqueItems"),
        (
            {"json_schema": {"properties": {"a": {"not": {}}}, "x-guidance": {"lenient": True}}},
            '"not"',
        ),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, "pattern.*look-around"),
        ({"json_schema": {"oneOf": [{"type": "object"}, {"required": ["a"]}]}}, "oneOf"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"guided_regex": "(a"}, "guided_regex can't be enforced"),
        ({"guided_regex": "a" * (limits.GRAMMAR_CHARACTERS + 1)}, "over 1048576 characters"),
        ({"guided_grammar": "root ::= ("}, "neither Lark"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "start: " + "(" * 30_000}, "can't be enforced"),
        ({"guided_grammar": "start: " + " " * 40_000}, "over 32768 characters"),
        ({"guided_choice": []}, "at least 1"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "not both"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"response_format": {"type": "json_schema"}}, "no schema"),
        ({"response_format": object}, "has no JSON schema"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(agent, option, message):
    with pytest.raises(inferry.InvalidRequestError, match=message):
        agent.generate("Hi", **option)


def test_a_long_chain_of_references_does_not_exhaust_the_stack(agent):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(25_000)} | {"25000": {"const": 7}}
    assert agent.generate("Hi", json_schema={"$ref": "#/$defs/0", "$defs": chain}).parsed == 7


def test_a_grammar_is_compiled_once_while_it_is_among_the_latest(agent, monkeypatch):
    compiled, compile_one = [], Vocabulary.compile
    monkeypatch.setattr(Vocabulary, "compile", lambda *x: compiled.append(x) or compile_one(*x))
    for number in [0, 0, *range(1, limits.GRAMMARS + 1), limits.GRAMMARS, 0]:
        assert agent.generate("Hi", guided_choice=[f"#{number}"]).text == f"#{number}"
    assert len(compiled) == limits.GRAMMARS + 2


def test_an_encoder_decoder_and_a_real_vocabulary(tmp_path):
    bart = tiny.save(tiny.model("bart", "ForSeq2SeqLM"), tmp_path)
    tiny.edit_json(bart / "generation_config.json", num_beams=3, forced_bos_token_id=0)
    for model in (bart, tiny.SMOLLM):
        answer = inferry.Generator(model, precision="int8").generate(
            "Hi", json_schema=chats.RECORD, max_tokens=200
        )
        jsonschema.validate(answer.parsed, RECORD)
