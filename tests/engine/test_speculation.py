"""Speculation never changes a token, and guesses only as much as pays."""

import asyncio
import random

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import reading

import inferry
from inferry.engine import _native
from inferry.engine.speculation.draft_model import DraftModel
from inferry.engine.speculation.lookup import Lookup
from inferry.engine.timing import StepTimer

KINDS = {"llama": {}, "mistral": {"sliding_window": 40}}
KINDS |= {kind: {} for kind in ("bart", "t5", "gemma4_text", "gpt_oss", "qwen3_5_text")}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 100}
RECORD = {
    "type": "object",
    "properties": {"the_ferry_and_the_harbour": {"enum": ["morning", "evening"]}, "n": {}},
    "required": ["the_ferry_and_the_harbour", "n"],
}


@pytest.fixture
def row_price(monkeypatch):
    """Sets what a row costs, as a share of a step. A draft model's step costs a tenth as much."""

    def set_to(share):
        def seconds(timer, load):
            return getattr(timer, "scale", 1) * (1 + share * max(0, load.rows - 1))

        monkeypatch.setattr(StepTimer, "seconds", seconds)
        monkeypatch.setattr(StepTimer, "budget", 1e9)

    def start_draft_model(model, executor, timer, *others):
        timer.scale = 0.1
        start(model, executor, timer, *others)

    start = DraftModel.__init__
    monkeypatch.setattr(DraftModel, "__init__", start_draft_model)
    return set_to


def pair(kind, folder, **settings):
    """A tiny model's folder, and that of a copy which often disagrees with it."""
    made = tiny.model(kind, "ForSeq2SeqLM" if kind in ("bart", "t5") else "ForCausalLM", **settings)
    larger = tiny.save(made, folder / "larger")
    with torch.no_grad():
        for parameter in made.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return larger, tiny.save(made, folder / "draft")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {kind: pair(kind, tmp_path_factory.mktemp(kind), **x) for kind, x in KINDS.items()}


def random_request(rng):
    """Biases narrow a random model to a few tokens, so that it repeats itself."""
    few = tiny.token_ids(4, rng.randrange(3), least=40)
    options = {
        "prompts": few * 9 + rng.choices(few, k=rng.randint(1, 30)),
        "max_tokens": rng.randint(1, 60),
        "logit_bias": dict.fromkeys(few, rng.choice([3, 12])),
        "temperature": rng.choice([0, 0.3, 1]),
        "seed": rng.randrange(99),
        "n": rng.choice([1, 1, 3]),
    }
    extras = {
        "top_p": 0.8,
        "top_k": 2,
        "logprobs": 2,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "no_repeat_ngram_size": 9,
        "min_tokens": options["max_tokens"] // 2,
        "stop": tiny.tokenizer().decode(rng.choices(few, k=3)),
        "stop_token_ids": few[:1],
        "structured_outputs": rng.choice([{"json": RECORD}, {"regex": "(the ferry [a-e]{2} )+"}]),
    }
    return options | {name: x for name, x in extras.items() if rng.random() < 0.25}


async def together(generator, requests):
    answers = await asyncio.gather(*(generator.agenerate(**each) for each in requests))
    return [
        (each.token_ids, each.text, each.logprobs, each.finish_reason, each.stop_string)
        for choices in answers
        for each in choices
    ]


def check_against_plain(larger, speculate, rng, **settings):
    requests = [random_request(rng) for _ in range(24)]
    plain = inferry.Generator(larger, speculate="off", **settings)
    guessing = inferry.Generator(
        larger,
        speculate=speculate,
        cache_tokens=rng.choice([256, 352]),
        step_tokens=rng.choice([9, 40, 200]),
        **settings,
    )
    # Enough at once to overfill the cache, even if the first end before the last arrive.
    for start in range(0, 24, 6):
        some = requests[start : start + 6]
        assert asyncio.run(together(guessing, some)) == asyncio.run(together(plain, some))
    assert reading(guessing, "accepted_drafts_total") > 10
    assert reading(guessing, "rejected_drafts_total") > 10
    assert reading(guessing, "cache_usage_ratio") == 0
    assert reading(plain, "accepted_drafts_total") == reading(plain, "rejected_drafts_total") == 0
    return guessing


@pytest.mark.parametrize("uses_model", [False, True], ids=["lookup", "model"])
@pytest.mark.parametrize("kind", KINDS)
def test_answers_are_those_of_plain_decoding(pairs, kind, uses_model, row_price):
    row_price(0.01)
    larger, draft = pairs[kind]
    if uses_model and kind == "qwen3_5_text":
        with pytest.raises(
            inferry.LoadError, match="recurrent layers can't take a wrong guess back"
        ):
            inferry.Generator(larger, speculate=draft)
        draft = pairs["llama"][1]
    rng = random.Random(f"{kind.removesuffix('_text')}{uses_model}")
    guessing = check_against_plain(larger, draft if uses_model else "lookup", rng)
    assert reading(guessing, "preemptions_total") > 0


@pytest.mark.parametrize(
    "settings",
    [{"precision": "int4"}, {"precision": "fp32"}, {"cache_precision": "int8"}],
    ids=lambda settings: "".join(settings.values()),
)
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_rejected_drafts_leave_no_trace_in_any_cache(pairs, isa, settings, row_price, monkeypatch):
    row_price(0.01)
    monkeypatch.setenv("INFERRY_ISA", isa)
    check_against_plain(pairs["llama"][0], "lookup", random.Random(isa), **settings)


@pytest.mark.parametrize("kind", ["llama", "bart"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(pairs, kind, temperature, row_price):
    """So its own cache stays true, as pages pass from one sequence to the next."""
    row_price(0.01)
    folder = pairs[kind][0]
    generator = inferry.Generator(folder, speculate=folder, cache_tokens=352)
    for seed in (1, 2, 1, 3, 2):
        prompt = tiny.token_ids(150 if kind == "llama" else 60, seed)
        steps = reading(generator, "steps_total")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Lookup, "guess", lambda _: None)
            answer = generator.generate(prompt, **GREEDY | {"temperature": temperature})
        assert answer.rejected_drafts == 0
        assert answer.accepted_drafts == 100 - (reading(generator, "steps_total") - steps) > 70


def test_drafts_follow_the_price_of_a_row_and_the_acceptance(llama, row_price):
    generator, drafts = inferry.Generator(llama), {}
    for share in (0.01, 0.5, 1):
        row_price(share)
        for tokens in ([50], [50, 51, 52, 53]):
            options = GREEDY | {"temperature": 99, "seed": 0, "top_k": len(tokens)}
            answer = generator.generate([9], logit_bias=dict.fromkeys(tokens, 100), **options)
            drafts[share, len(tokens)] = answer.accepted_drafts + answer.rejected_drafts
    assert drafts[0.01, 1] > 85
    assert drafts[0.5, 1] > 50
    assert drafts[0.01, 4] > 100
    assert drafts[0.5, 4] < 30
    assert drafts[1, 1] == drafts[1, 4] == 0


def test_a_full_batch_has_no_drafts(llama, row_price):
    row_price(0.01)
    generator, options = inferry.Generator(llama, max_batch_size=4), {"logit_bias": {50: 100}}
    assert all(each.accepted_drafts for each in generator.generate([9], n=3, **options, **GREEDY))
    full = generator.generate([9], n=4, **options, **GREEDY)
    assert not any(each.accepted_drafts + each.rejected_drafts for each in full)


def test_what_a_grammar_forces_is_drafted_and_another_clients_text_is_not(llama, row_price):
    row_price(0.01)
    generator = inferry.Generator(llama)
    text = "abcdefghijklmnopqrstuvwxyz".upper()
    forced = generator.generate([9], structured_outputs={"choice": [text]})
    assert (forced.text, forced.accepted_drafts > 20) == (text, True)
    unique = GREEDY | {"no_repeat_ngram_size": 1}
    for _ in range(2):  # the second answer is a copy of the first
        answer = generator.generate([9], **unique)
        assert answer.accepted_drafts == answer.rejected_drafts == 0


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 60))
def test_lookup_continues_a_longest_match(tokens, known):
    lookup = Lookup(tokens[:known])
    for token in tokens[known:]:
        lookup.append(token)

    def matched(end):
        pairs = zip(tokens[:end][::-1], tokens[::-1], strict=False)
        return min(8, next((i for i, (a, b) in enumerate(pairs) if a != b), end))

    longest = max(map(matched, range(len(tokens))))
    fitting = {tokens[end] for end in range(len(tokens)) if matched(end) == longest > 0}
    guess = lookup.guess()
    assert guess.token in fitting if fitting else guess is None


def test_lookup_resumes_a_copy_after_an_edit():
    lookup = Lookup([7, 8, 1, 2, 3, 4, 5, 7, 9, 6, 7, 8, 0])
    for token in (1, 2, 3, 4, 99, 7):
        lookup.append(token)
    assert lookup.guess().token == 9


def test_a_draft_model_may_have_a_shorter_context_and_vocabulary(llama, tmp_path, row_price):
    row_price(0.01)
    small = tiny.save(tiny.model(vocab_size=320, max_position_embeddings=40), tmp_path)
    prompt = [330, 5, 325, 7]
    expected = inferry.Generator(llama, speculate="off").generate(prompt, **GREEDY)
    assert inferry.Generator(llama, speculate=small).generate(prompt, **GREEDY) == expected


def test_an_unsuitable_draft_model_is_refused_at_load(llama, pairs, tmp_path):
    other = tiny.save(tiny.model(), tmp_path / "other")
    tiny.word_pieces().save_pretrained(other)
    tiny.model().save_pretrained(tmp_path / "bare")
    for speculate, message in (
        (other, r"tokenizers differ: token \d+ is .* here, and .* there"),
        (tmp_path / "bare", "only one of the two has one"),
        (pairs["bart"][0], "only one of the two has an encoder"),
        (tmp_path / "none", "must be lookup, off or a model that loads"),
        (None, "speculate must be lookup, off or a model, not None"),
    ):
        with pytest.raises(inferry.LoadError, match=message):
            inferry.Generator(llama, speculate=speculate)
