from collections import Counter

import numpy as np
import pytest
import tiny
import torch
import transformers

PROMPT = tiny.token_ids(9)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"top_k": 7}, [transformers.TopKLogitsWarper(7)]),
        ({"top_p": 0.3}, [transformers.TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"temperature": 0.5, "top_k": 30, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(0.5),
                transformers.TopKLogitsWarper(30),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_makes(generator, options, warpers):
    scores = torch.from_numpy(generator.logits(PROMPT)[-1:])
    expected = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0].numpy()
    counts = Counter(
        each.token_ids[0]
        for seed in range(32)
        for each in generator.generate(PROMPT, n=128, max_tokens=1, seed=seed, **options)
    )
    assert set(counts) == set(np.flatnonzero(expected))
    chi_squared = sum(
        (n - 4096 * expected[t]) ** 2 / (4096 * expected[t]) for t, n in counts.items()
    )
    assert chi_squared < len(counts) + 4 * (2 * len(counts)) ** 0.5


def test_repetition_penalty_matches_transformers(generator):
    expected = tiny.model().generate(
        torch.tensor([PROMPT]), max_new_tokens=40, repetition_penalty=1.5, eos_token_id=-1
    )
    actual = generator.generate(PROMPT, max_tokens=40, repetition_penalty=1.5, **GREEDY).token_ids
    assert actual == expected[0, len(PROMPT) :].tolist()
    assert actual != generator.generate(PROMPT, max_tokens=40, **GREEDY).token_ids


def test_penalties_and_biases_steer_the_choice_but_not_the_logprobs(generator):
    options = {"presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": {5: 6, 9: 5.5}}
    answer = generator.generate(PROMPT, max_tokens=30, logprobs=2, **options, **GREEDY)
    logits = generator.logits(PROMPT + answer.token_ids)[len(PROMPT) - 1 :]
    for i, (token, logprob, top) in enumerate(answer.logprobs):
        plain = torch.from_numpy(logits[i]).log_softmax(-1)
        assert logprob == pytest.approx(plain[token].item(), abs=1e-5)
        assert list(top) == plain.topk(2).indices.tolist()
        counts = np.bincount(answer.token_ids[:i], minlength=tiny.VOCABULARY)
        steered = logits[i] - 0.4 * (counts > 0) - 0.7 * counts
        steered[[5, 9]] += [6, 5.5]
        assert token == steered.argmax()
    assert 1 < answer.token_ids.count(5) < 15


def test_seeds(generator):
    def sample(**options):
        answers = generator.generate(PROMPT, max_tokens=12, ignore_eos=True, **options)
        return [tuple(each.token_ids) for each in answers]

    assert sample(seed=1, n=4)[:2] == sample(seed=1, n=2)
    assert len({*sample(seed=1, n=4), *sample(seed=2, n=4), *sample(n=2), *sample(n=2)}) == 12


@pytest.mark.parametrize(
    "option", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-300}]
)
def test_extremes_are_greedy(generator, option):
    expected = generator.generate(PROMPT, max_tokens=8, **GREEDY).token_ids
    assert generator.generate(PROMPT, max_tokens=8, ignore_eos=True, **option).token_ids == expected
