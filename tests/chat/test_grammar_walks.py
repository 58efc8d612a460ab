"""Random walks through each format's grammar: whatever it allows, the parser reads."""

import json
import random
from functools import cache

import chats
import jsonschema
import numpy as np
import pytest
import tiny
import tokenizers
from chat.schemas import OBJECTS
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from inferry.core.conversation import CallEnd, Conversation, Message, OutputFormat, Tool
from inferry.tasks.chat.forms import Forms
from inferry.tasks.chat.parser import AnswerParser
from inferry.tasks.chat.prompting import Prompter
from inferry.tasks.chat.template import ChatTemplate
from inferry.tasks.tokenizer import Tokenizer

# Whole tags and a few other pieces are tokens, so that a walk meets them often.
PIECES = [*chats.MARKERS, "<think>", "</think>", "<tool_call>", "</parameter>", "<|channel>thought"]
LIKELY = [*PIECES, *"\n\\\"',:]})"]
END = 0
OPEN_VALUES = [
    {},
    {"type": "string"},
    {"type": ["string", "null"]},
    {"type": "string", "minLength": 1},
    {"type": "array", "items": {"type": ["string", "integer"]}, "minItems": 2},
    {"type": "object", "additionalProperties": {"type": "string"}},
    {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": True},
    {"anyOf": [{"type": "array", "prefixItems": [{"const": 1}]}, {"type": "array"}]},
    {"anyOf": [{"type": "string", "format": "date"}, {"type": "string"}, {"type": "number"}]},
    {"type": "array", "items": {"$ref": "#/properties/v"}},
]
OPEN = st.sampled_from(OPEN_VALUES).map(
    lambda value: {"type": "object", "properties": {"v": value}, "required": ["v"]}
)


@cache
def model(style):
    inner = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    inner.add_tokens(PIECES)
    tokenizer, size = Tokenizer(inner, {}), inner.get_vocab_size()
    tags = "{# <channel|> #}" if style == "Gemma 4" else "{# </think> #}"
    prompter = Prompter(ChatTemplate(chats.template(style) + tags, {}), tokenizer.has_token)
    weights = np.ones(size)
    weights[[END, *(tokenizer.encode(x, add_specials=False)[0] for x in LIKELY)]] = 25
    return tokenizer, Forms(tokenizer, size, prompter), weights


def walk(style, conversation, seed):
    """A whole answer that the grammar allows, and how to read it."""
    tokenizer, forms, weights = model(style)
    form = forms.for_chat(conversation, "")
    constraint, draws, text = form.grammar.constraint([END]), np.random.default_rng(seed), b""
    for _ in range(600):
        chances = weights * constraint.mask()
        token = int(draws.choice(len(chances), p=chances / chances.sum()))
        assert constraint.accept(token)
        if token == END:
            return text.decode(), form.markup
        text += tokenizer.piece(token)
    return assume(False)


def read(markup, text, sizes):
    """The reasoning, the text and the calls."""
    parser, events = AnswerParser(markup), []
    while text:
        size = sizes()
        events += parser.push(text[:size])
        text = text[size:]
    events += parser.push("", last=True)
    texts = dict.fromkeys(["Reasoning", "Text", "CallArguments"], "")
    for each in events:
        if (kind := type(each).__name__) in texts:
            texts[kind] += each.text
    return texts, [(x.call.name, x.call.arguments_json) for x in events if type(x) is CallEnd]


@pytest.mark.parametrize("style", ["Harmony", "Gemma 4", "LFM2", "Qwen's XML", "Mistral Nemo"])
@settings(max_examples=80)
@given(
    schema=OBJECTS | OPEN,
    choice=st.sampled_from(["required", "required", "auto"]),
    is_typed=st.booleans(),
    seed=st.integers(0, 999),
)
def test_what_a_grammar_allows_is_valid_however_it_is_cut(style, schema, choice, is_typed, seed):
    conversation = Conversation(
        [Message("user", "Q")],
        [Tool(name, parameters=schema, strict=True) for name in ("f", "f.json")],
        choice,
        format=OutputFormat("json", chats.RECORD, "format") if is_typed else None,
    )
    text, markup = walk(style, conversation, seed)
    texts, calls = read(markup, text, lambda: len(text))
    cuts = random.Random(seed)
    assert read(markup, text, lambda: 1) == (texts, calls)
    assert read(markup, text, lambda: cuts.randint(1, 12)) == (texts, calls)
    assert texts["CallArguments"] == "".join(arguments for _, arguments in calls)
    for name, arguments in calls:
        assert name in ("f", "f.json")
        jsonschema.validate(json.loads(arguments), schema)
    if choice == "required":
        assert calls
        assert not texts["Text"]
    elif is_typed and not calls:
        jsonschema.validate(json.loads(texts["Text"]), chats.RECORD)
