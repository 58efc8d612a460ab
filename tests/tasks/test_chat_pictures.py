"""Pictures in a chat, against transformers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pictures
import pytest
import tiny
from pictures import picture, saved
from support import reading

import inferry

WIDE, TALL, SQUARE = picture(0), picture(1, (40, 133)), picture(2, (20, 20))
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 1}


def asking(*parts):
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return {"role": "user", "content": content}


CHAT = [
    asking("The ferry ", WIDE, " and", TALL, SQUARE),
    {"role": "assistant", "content": [{"type": "text", "text": "Three of them."}]},
    asking(WIDE, "And this one?"),
]


def scores(answer):
    return [each.logprob for each in answer.logprobs]


@pytest.fixture(scope="module", params=["idefics3", "gemma3"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, pictures.save_seeing(folder, request.param)


@pytest.mark.parametrize("step_tokens", [7, 256])
def test_an_answer_is_that_of_transformers(model, exact, step_tokens):
    folder, reference = model
    with inferry.Generator(folder, step_tokens=step_tokens, **exact) as generator:
        answer = generator.chat(CHAT, **GREEDY)
    length, expected = reference(CHAT, answer.token_ids)
    assert answer.prompt_tokens == length
    assert answer.token_ids == expected.argmax(1).tolist()
    np.testing.assert_allclose(scores(answer), expected.max(1), atol=2e-4)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_an_answer_has_the_same_bits_in_any_company(model, precision):
    chats = [CHAT, [asking(TALL, "What?")], [asking("No picture")], CHAT[:1], [asking(SQUARE)]]
    with inferry.Generator(model[0], precision=precision) as generator:
        alone = [scores(generator.chat(each, **GREEDY)) for each in chats]
    tight = {"step_tokens": 11, "cache_tokens": 512}
    with (
        inferry.Generator(model[0], precision=precision, **tight) as generator,
        ThreadPoolExecutor(10) as pool,
    ):
        together = pool.map(lambda each: scores(generator.chat(each, **GREEDY)), chats * 2)
        assert list(together) == alone * 2


def test_threads_leave_one_anothers_keys_and_values_alone(model):
    """A prompt is fed in parts that meet within a page. Company shifts where threads' rows meet."""
    chats = [[asking("!" * count, WIDE, TALL, "What?")] for count in range(64)]
    with inferry.Generator(model[0], threads=1) as generator:
        alone = [scores(generator.chat(each, **GREEDY)) for each in chats]
    with inferry.Generator(model[0], cache_tokens=1024) as generator, ThreadPoolExecutor(8) as pool:
        together = pool.map(lambda each: scores(generator.chat(each, **GREEDY)), chats * 2)
        assert list(together) == alone * 2


def test_the_caches_tell_pictures_apart_and_know_them_again(model):
    def ask(*parts):
        before = reading(generator, "encoded_tiles_total")
        answer = generator.chat([asking(*parts, tiny.PROSE[:150])], **GREEDY)
        return answer, reading(generator, "encoded_tiles_total") - before

    with inferry.Generator(model[0]) as generator:
        first, encoded = ask(WIDE)
        other, _ = ask(picture(7))
        assert encoded > 0 == other.cached_tokens
        assert other.prompt_tokens == first.prompt_tokens
        assert scores(other) != scores(first)
        again, encoded = ask(WIDE)
        assert (scores(again), encoded) == (scores(first), 0)
        assert again.cached_tokens > first.prompt_tokens - 33
        moved, encoded = ask("Look: ", WIDE)
        assert (moved.cached_tokens, encoded) == (0, 0)


def test_beams_see_the_picture(model):
    with inferry.Generator(model[0], precision="fp32") as generator:
        best = generator.chat(CHAT, max_tokens=1, num_beams=3)
    assert best.token_ids == [model[1](CHAT, best.token_ids)[1][0].argmax()]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([WIDE, saved(WIDE)[:300]], r"messages\[0\].content\[1\] can't be read"),
        ([WIDE, "<image><image_soft_token>"], "no text may hold"),
        ([WIDE] * 200, "maximum context length"),
        ([saved(SQUARE)] * 257, "257 pictures, and the limit is 256"),
    ],
)
def test_what_cannot_be_shown_is_refused(model, parts, cause):
    with inferry.Generator(model[0]) as generator:
        with pytest.raises(inferry.InvalidRequestError, match=cause):
            generator.chat([asking(*parts)])
        assert reading(generator, "encoded_tiles_total") == 0


def test_a_model_of_text_says_that_it_cannot_see(generator):
    with pytest.raises(inferry.InvalidRequestError, match=r"\[1\] is a picture.*text alone"):
        generator.chat([asking("What is this?", WIDE)])


def test_without_pillow_it_takes_text_and_names_the_extra(model, monkeypatch):
    part = {"type": "image_url", "image_url": {"url": pictures.address(saved(WIDE))}}
    monkeypatch.setitem(sys.modules, "inferry.tasks.images", None)
    with inferry.Generator(model[0]) as generator:
        assert generator.chat([asking("Hello")], **GREEDY).token_ids
        with pytest.raises(inferry.InvalidRequestError, match=r"inferry\[images\]"):
            generator.chat([{"role": "user", "content": [part]}])
