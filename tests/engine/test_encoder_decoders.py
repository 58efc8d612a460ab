"""BART and T5 against transformers, alone and in company."""

import asyncio
import random
from copy import deepcopy

import accuracy
import numpy as np
import pytest
import tiny
import torch
import transformers
from support import reading

import inferry
from inferry.engine import _native, loading

VARIANTS = {
    "bart": {},
    "bart scaled": {"scale_embedding": True, "activation_function": "relu"},
    "bart untied": {"tie_word_embeddings": False},
    "t5": {},
    "t5 gated": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "t5 near": {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 24},
}


def seq2seq(variant):
    model = tiny.model(variant.split()[0], "ForSeq2SeqLM", **VARIANTS[variant])
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(0, 0.5)
    return model


@pytest.fixture(scope="module", params=["bart", "t5"])
def folder(request, tmp_path_factory):
    return tiny.save(seq2seq(request.param), tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_weights(variant, exact, tmp_path):
    model = seq2seq(variant)
    model.save_pretrained(tmp_path)
    generator = inferry.Generator(tmp_path, step_tokens=47, **exact)
    ids, source = tiny.token_ids(150), tiny.token_ids(171, 1, least=2)
    actual = generator.logits(ids, source=source)
    expected = tiny.logits(model, ids, source)
    # T5's unscaled scores magnify rounding, the reference's own too, by as much as the CPU decides.
    noise = abs(expected - tiny.logits(deepcopy(model).double(), ids, source)).max()
    np.testing.assert_allclose(actual, expected, atol=5e-4 + noise)

    answer = generator.generate(source, max_tokens=40, ignore_eos=True)
    assert (
        tiny.logits(model, [2, *answer.token_ids], source)[:-1].argmax(-1).tolist()
        == answer.token_ids
    )
    assert (answer.prompt_tokens, answer.cached_tokens) == (171, 171)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_answers_are_the_same_in_any_company(folder, isa, precision, monkeypatch):
    monkeypatch.setenv("INFERRY_ISA", isa)
    monkeypatch.setattr(loading, "thread_budget", lambda: 8)
    rng = random.Random(f"{isa}{precision}")
    stem = tiny.token_ids(70)
    sources = [stem, [*stem[:-1], 9], stem[:40], tiny.token_ids(5, 5)]
    # The bias gives different sources equal decoder prefixes, longer than a page.
    styles = [{"logit_bias": {7: 100}, "logprobs": 3}, {"temperature": 1, "logprobs": 3}]
    requests = [
        {
            "prompts": source,
            "max_tokens": rng.randint(40, 60),
            "seed": 1,
            "ignore_eos": True,
            **style,
        }
        for style in (*styles, {"num_beams": 3, "n": 3})
        for source in sources
    ]
    alone = [
        inferry.Generator(folder, precision=precision, threads=1).generate(**request)
        for request in requests
    ]
    assert alone[0].token_ids[:40] == alone[1].token_ids[:40]
    assert alone[0].logprobs[39] != alone[1].logprobs[39]
    crowded = inferry.Generator(
        folder,
        precision=precision,
        threads=3,
        step_tokens=rng.choice([9, 50, 200]),
        cache_tokens=320,
    )

    async def all_at_once():
        return await asyncio.gather(*(crowded.agenerate(**request) for request in requests))

    def gist(answer):
        return [each.token_ids for each in answer] if type(answer) is list else answer.logprobs

    assert list(map(gist, asyncio.run(all_at_once()))) == list(map(gist, alone))
    assert reading(crowded, "preemptions_total") > 0


def test_a_request_joins_and_leaves_a_running_batch(tmp_path):
    tiny.save(tiny.model("t5", "ForSeq2SeqLM", n_positions=100_000), tmp_path)
    generator = inferry.Generator(tmp_path)
    expected = inferry.Generator(tmp_path).generate([7, 8, 9], max_tokens=9)
    endless = generator.stream([5, 6], ignore_eos=True, temperature=1)
    next(endless)
    assert generator.generate([7, 8, 9], max_tokens=9) == expected
    assert reading(generator, "sequences_running") == 1
    endless.close()


def test_prompt_and_answer_each_have_a_context(tmp_path):
    generator = inferry.Generator(tiny.save(seq2seq("bart"), tmp_path))
    assert len(generator.generate([5] * 256, ignore_eos=True).token_ids) == 255
    with pytest.raises(inferry.InvalidRequestError, match=r"257 tokens.*256"):
        generator.generate([5] * 257)
    with pytest.raises(inferry.InvalidRequestError, match="max_tokens is 256"):
        generator.generate([5], max_tokens=256)
    with pytest.raises(inferry.InvalidRequestError, match="need a source"):
        generator.logits([2, 5])
    small = inferry.Generator(tmp_path, cache_tokens=160)
    assert len(small.generate([5] * 96, ignore_eos=True).token_ids) == 63
    with pytest.raises(inferry.InvalidRequestError, match="cache_tokens leaves 31 for each"):
        small.generate([5] * 96, max_tokens=32, num_beams=2)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("google/flan-t5-small", "Translate to German: The ferry leaves at noon, and I am late."),
        ("facebook/bart-base", "The ferry <mask> at noon, and we were late again."),
    ],
)
def test_real_weights_write_what_transformers_writes(name, prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=40)[0].tolist()
    answer = inferry.Generator(name, precision="fp32").generate(prompt, max_tokens=40)
    assert answer.token_ids == expected[1:]
    assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)

    source = tokenizer(tiny.PROSE[:900]).input_ids
    ids = [expected[0], *source]
    reference = tiny.logits(model, ids, source)
    for precision in accuracy.PRECISIONS:
        actual = inferry.Generator(name, precision=precision).logits(ids, source=source)
        accuracy.check(name, precision, tiny.mean_kl(reference, actual))
