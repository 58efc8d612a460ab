"""A text costs what is used of it, and gives the tokens that it would as a whole."""

import random

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import inferry
from inferry.engine.history import History
from inferry.engine.hub import find_checkpoint
from inferry.tasks.loading import capability_of
from inferry.tasks.text_stream import TextStream
from inferry.tasks.tokenizer_files import read_tokenizer

PIECES = [*tiny.PROSE.split(" "), " ", " " * 99, "\n\n", "a" * 150, "渡船", "1,2,", "[SEP]", "</s>"]


class Counting:
    """Stands before the library's tokenizer, and counts the characters that reach it."""

    def __init__(self, inner):
        self.inner, self.characters = inner, 0

    def __getattr__(self, name):
        def counted(texts, **options):
            self.characters += sum(map(len, texts))
            return getattr(self.inner, name)(texts, **options)

        return counted if name.startswith("encode_batch") else getattr(self.inner, name)


@pytest.mark.parametrize("name", [tiny.MINILM, tiny.GPT2, "google/flan-t5-small"])
def test_the_start_of_a_text_has_the_tokens_of_the_whole(name):
    tokenizer, rng = read_tokenizer(find_checkpoint(name)), random.Random(0)
    for count in (1, 7, 100):
        texts = [
            rng.choice(["", " "]).join(rng.choices(rng.sample(PIECES, 9) + PIECES[-9:], k=size))
            for size in rng.choices([1, 30, 300, 1000], k=20)
        ]
        wholes = tokenizer.encode_all(texts, add_specials=False)
        assert list(tokenizer.encode_starts(texts, count)) == [ids[:count] for ids in wholes]


def test_little_of_a_huge_text_is_tokenized(llama, tmp_path):
    huge = "1,2," * 250_000
    embedder = inferry.Embedder(tiny.save(tiny.model("bert", ""), tmp_path))
    generator = inferry.Generator(llama)
    counters = []
    for tokenizer in (
        capability_of(embedder).tokenizer,
        capability_of(generator).tokenizer,
    ):
        counters.append(Counting(tokenizer._inner))
        tokenizer._inner = counters[-1]
    with pytest.warns(UserWarning, match="truncated"):
        vectors = embedder.embed([huge, huge[:1000]], truncate=True)
    np.testing.assert_array_equal(*vectors)
    with pytest.raises(inferry.InvalidRequestError, match="at least 2050 tokens"):
        embedder.embed(huge)
    with pytest.raises(inferry.InvalidRequestError, match="has over 512 tokens, but this model's"):
        generator.generate(huge)
    assert all(each.characters < 100_000 for each in counters)


def test_a_chat_of_too_many_turns_is_not_rendered(generator):
    with pytest.raises(inferry.InvalidRequestError, match="at most 65536 items"):
        generator.chat([None] * 450_000)
    with pytest.raises(inferry.InvalidRequestError, match="has 300 turns"):
        generator.chat([{"role": "user", "content": "a"}] * 300)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(1, 5), st.integers(1, 9))
def test_a_history_knows_what_a_fresh_look_at_its_tokens_would(tokens, size, prompt):
    history = History()
    for length in range(min(prompt, len(tokens)), len(tokens) + 1):
        history.follow(past := tokens[:length], prompt)
        runs = {tuple(past[i : i + size]) for i in range(length - size + 1)}
        stem = tuple(past[max(0, length - size + 1) :])
        assert set(history.repeating(size).tolist()) == {x[-1] for x in runs if x[:-1] == stem}
        counts = dict(zip(*(each.tolist() for each in history.distinct()), strict=True))
        assert counts == {token: past[prompt:].count(token) for token in past}


@pytest.mark.parametrize(
    ("pieces", "text", "stops"),
    [
        (["Hi", "<a>", "us", "er", "!"], "Hi", True),
        (["Hi", "<", "a>user"], "Hi", True),
        (["Hi", "<a>", "us", "<b>", "ual"], "Hiusual", False),
        (["Hi", "<b>", "\n", "<a>", "x"], "Hi", True),
    ],
)
def test_a_stop_string_may_hold_special_tokens(pieces, text, stops):
    stream, given = TextStream(["<a>user", "<b>\n<a>"]), ""
    for piece in pieces:
        if not stream.stop_string:
            is_special = piece in ("<a>", "<b>")
            given += stream.push("", special=piece) if is_special else stream.push(piece)
    assert (given, bool(stream.stop_string)) == (text, stops)
