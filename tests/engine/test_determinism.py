"""A request's logits are the same, bit for bit, in any company."""

import asyncio
import random

import numpy as np
import pytest
import tiny
from support import reading

import inferry
from inferry.engine import _native, loading


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(loading, "thread_budget", lambda: 8)


KINDS = {"mistral": {"sliding_window": 50}, "gpt2": {}, "gptj": {"rotary_dim": 10}}
KINDS |= {kind: {} for kind in ("gemma4_text", "gpt_oss", "lfm2", "qwen3_5_moe_text")}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        kind: tiny.save(tiny.model(kind, **settings), tmp_path_factory.mktemp(kind))
        for kind, settings in KINDS.items()
    }


def random_requests(rng):
    stems = [tiny.token_ids(100, rng.randrange(999)) for _ in range(2)]
    return [
        {
            "prompts": rng.choice(stems)[: rng.randint(40, 100)] + tiny.token_ids(i, i),
            "max_tokens": rng.randint(30, 70),
            "temperature": rng.choice([0, 0.8, 1.5]),
            "top_p": rng.choice([1, 0.9]),
            "repetition_penalty": rng.choice([1, 1.3]),
            "seed": i,
            "logprobs": 3,
            "ignore_eos": True,
        }
        for i in range(12)
    ]


PRECISIONS = ["fp32", "bf16", "int8", "int4"]
# The best kernels meet every kind. The others take turns.
CASES = [
    (kind, isa, precision)
    for i, isa in enumerate(_native.instruction_sets())
    for j, precision in enumerate(PRECISIONS)
    for k, kind in enumerate(KINDS)
    if i == 0 or (i + j + k) % 3 == 0
]


@pytest.mark.parametrize(("kind", "isa", "precision"), CASES)
def test_logprobs_ignore_batches_chunks_threads_hits_and_preemption(
    folders, kind, isa, precision, monkeypatch
):
    monkeypatch.setenv("INFERRY_ISA", isa)
    rng = random.Random(f"{kind}{isa}{precision}")
    requests = random_requests(rng)
    alone = [
        inferry.Generator(folders[kind], precision=precision, threads=1).generate(**request)
        for request in requests
    ]
    crowded = inferry.Generator(
        folders[kind],
        precision=precision,
        threads=rng.randint(2, 5),
        step_tokens=rng.choice([5, 19, 64, 200]),
        cache_tokens=rng.choice([224, 256]),
    )

    async def all_at_once():
        return await asyncio.gather(*(crowded.agenerate(**request) for request in requests))

    together = asyncio.run(all_at_once())
    assert [each.logprobs for each in together] == [each.logprobs for each in alone]
    assert not any(each.cached_tokens for each in alone)
    assert any(each.cached_tokens for each in together)
    assert reading(crowded, "preemptions_total") > 0


def test_prompt_logits_survive_preemption(llama):
    ids = tiny.token_ids(150)
    expected = inferry.Generator(llama).logits(ids)
    crowded = inferry.Generator(llama, cache_tokens=192, step_tokens=2)

    async def beside_an_older_request():
        older = crowded.agenerate([1], max_tokens=150, ignore_eos=True)
        return await asyncio.gather(older, asyncio.to_thread(crowded.logits, ids))

    for _ in range(50):  # the two must overlap, which is up to the threads
        np.testing.assert_array_equal(asyncio.run(beside_an_older_request())[1], expected)
        if reading(crowded, "preemptions_total"):
            return
    pytest.fail("nothing was pre-empted")


def test_a_real_model_in_int8():
    prompts = [tiny.PROSE[:300], tiny.PROSE[:400], "Hello"]
    options = {"max_tokens": 40, "seed": 1, "logprobs": 2, "ignore_eos": True}
    alone = inferry.Generator(tiny.SMOLLM, precision="int8", threads=1)
    crowded = inferry.Generator(tiny.SMOLLM, precision="int8", cache_tokens=160, step_tokens=23)
    expected = [alone.generate(prompt, **options).logprobs for prompt in prompts]
    assert [each.logprobs for each in crowded.generate(prompts, **options)] == expected
    assert reading(crowded, "preemptions_total") > 0
    assert reading(crowded, "cached_tokens_total") > 0
