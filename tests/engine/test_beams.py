"""Beam search and the generation config, against transformers."""

import random

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import reading, wait_until

import inferry
from inferry.engine.beams import _best
from inferry.engine.history import History


def ends_often(kind, head):
    """A model whose end tokens, 0 and 1, are likely enough for beams to finish at many lengths."""
    model = tiny.model(kind, head, vocab_size=12, tie_word_embeddings=False, pad_token_id=11)
    model.lm_head.weight.data *= 0.6
    return model


def random_config(rng):
    return {
        "num_beams": rng.choice([1, 2, 3, 5]),
        "eos_token_id": rng.choice([0, [0, 1]]),
        "length_penalty": rng.choice([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
        "no_repeat_ngram_size": rng.choice([0, 2, 3]),
        "repetition_penalty": rng.choice([1.0, 1.4]),
    }


def until_end(tokens, ends):
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((i + 1 for i, token in enumerate(tokens) if token in ends), None)]


def test_an_encoder_decoder_follows_its_generation_config(exact, tmp_path):
    model = ends_often("bart", "ForSeq2SeqLM")
    model.save_pretrained(tmp_path)
    lengths = set()
    for seed in range(25):
        rng = random.Random(seed)
        config = random_config(rng) | {
            "max_length": rng.choice([3, 12, 45]),
            "min_length": rng.choice([0, 2, 9]),
            "forced_bos_token_id": rng.choice([None, 4]),
            "forced_eos_token_id": rng.choice([None, 0]),
        }
        tiny.edit_json(tmp_path / "generation_config.json", **config)
        source = rng.choices(range(2, 11), k=40)
        [expected] = model.generate(torch.tensor([source]), **config).tolist()
        answer = inferry.Generator(tmp_path, **exact).generate(source)
        assert answer.token_ids == expected[1:], config
        if config["forced_eos_token_id"] == 0:
            assert (answer.finish_reason == "length") == (len(expected) == config["max_length"])
        lengths.add(len(expected))
    assert len(lengths) > 5


def test_a_decoder_gives_its_best_n(exact, tmp_path):
    model = ends_often("llama", "ForCausalLM")
    model.save_pretrained(tmp_path)
    for seed in range(12):
        rng = random.Random(seed)
        options = random_config(rng) | {"num_beams": 4}
        ends = options.pop("eos_token_id")
        tiny.edit_json(tmp_path / "generation_config.json", eos_token_id=ends)
        prompt = rng.choices(range(2, 11), k=rng.randint(20, 40))
        expected = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=15,
            num_return_sequences=3,
            eos_token_id=ends,
            **options,
        )
        answers = inferry.Generator(tmp_path, **exact).generate(
            prompt, max_tokens=15, n=3, **options
        )
        assert [each.token_ids for each in answers] == [
            until_end(row[len(prompt) :], ends) for row in expected.tolist()
        ]


def test_beams_stream_stop_and_are_cancelled(generator, endless):
    options = {"num_beams": 3, "max_tokens": 30, "ignore_eos": True}
    text = generator.generate("Hi", **options).text
    assert "".join(generator.stream("Hi", **options)) == text
    stop = next(letter for letter in text[5:] if letter.isascii())
    assert generator.generate("Hi", stop=stop, **options).text == text.partition(stop)[0]

    slow = inferry.Generator(endless)
    model = slow._model
    sampling = model.sampling({"num_beams": 3, "ignore_eos": True})
    with model.start([model.encode([5], sampling)], sampling):
        wait_until(lambda: reading(slow, "sequences_running") == 3)
    wait_until(lambda: reading(slow, "cache_usage_ratio") == 0)


def test_a_temperature_turns_the_checkpoints_search_off(tmp_path):
    tiny.save(tiny.model("bart", "ForSeq2SeqLM"), tmp_path)
    tiny.edit_json(tmp_path / "generation_config.json", num_beams=4)
    generator = inferry.Generator(tmp_path, max_batch_size=8)
    drawn = {generator.generate("Hi", temperature=1, seed=i, max_tokens=9).text for i in range(3)}
    assert len(drawn) == 3
    for options, message in [
        ({"num_beams": 2, "temperature": 0.5}, "temperature must be 0"),
        ({"logprobs": 1}, "num_beams is 4.*no logprobs"),
        ({"n": 5}, "n is 5"),
        ({"num_beams": 9}, "only 8"),
        ({"early_stopping": "always"}, "early_stopping"),
    ]:
        with pytest.raises(inferry.InvalidRequestError, match=message):
            generator.generate("Hi", **options)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_banning_every_token_is_an_error(num_beams, tmp_path):
    ends_often("llama", "ForCausalLM").save_pretrained(tmp_path)
    generator = inferry.Generator(tmp_path)
    with pytest.raises(inferry.InferryError, match="options ban"):
        generator.generate([3], no_repeat_ngram_size=1, ignore_eos=True, num_beams=num_beams)
    wait_until(lambda: reading(generator, "cache_usage_ratio") == 0)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=12), st.integers(1, 5))
def test_the_banned_tokens_are_those_that_repeat_a_run(tokens, size):
    runs = {tuple(tokens[i : i + size]) for i in range(len(tokens) - size + 1)}
    expected = {token for token in range(3) if tuple([*tokens, token][-size:]) in runs}
    history = History()
    for length in range(len(tokens)):
        history.follow(tokens[: length + 1], 1)
    assert set(history.repeating(size)) == expected


@given(st.lists(st.sampled_from([-np.inf, -1, 0, 2, 3]), min_size=1), st.integers(1, 9))
def test_the_best_are_found_as_by_sorting(scores, count):
    finite = [i for i, score in enumerate(scores) if score > -np.inf]
    assert _best(np.float32(scores), count) == sorted(finite, key=lambda i: -scores[i])[:count]
