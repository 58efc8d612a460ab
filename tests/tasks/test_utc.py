"""UTC against what PaddleNLP and Paddle gave."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferry
from inferry.tasks.inputs import Inputs
from inferry.tasks.utc_format import UtcFormat

FOLDER = Path(__file__).parents[1] / "data/utc"
GOLDEN = json.loads((FOLDER / "cases.json").read_bytes())
CASES = {case["name"]: case for case in GOLDEN["cases"]}
LOGITS = np.load(FOLDER / "expected.npz")


@pytest.fixture(scope="module")
def utc():
    return inferry.ZeroShot(FOLDER)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "utc")


def prompt_of(model, case):
    inputs = Inputs.of((case["text_a"], case["text_b"]), "texts", allows_blank_half=True)
    return model._model.choose(inputs, case["choices"], max_length=case["max_length"]).sequences[0]


@pytest.mark.parametrize("name", CASES)
def test_the_arrays(name, folder):
    case = CASES[name]
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"model_max_length": case["model_max_length"]})
    )
    model = inferry.ZeroShot(folder)
    arrays = model._model._format.batch([prompt_of(model, case)])
    arrays["attention_mask"] = arrays["attention_mask"][0]
    assert {name: array[0].tolist() for name, array in arrays.items()} == case["expected"]


def test_a_padded_batch_and_its_logits(utc):
    prompts = [prompt_of(utc, CASES[name]) for name in GOLDEN["batch"]["cases"]]
    for name, array in utc._model._format.batch(prompts).items():
        np.testing.assert_array_equal(array, LOGITS[name], strict=True)
    for name, together, logits in zip(
        GOLDEN["batch"]["cases"], utc._model._queue.map(prompts), LOGITS["y"], strict=True
    ):
        labels, text = CASES[name]["choices"], CASES[name]["text_a"]
        weights = np.exp(logits[: len(labels)])
        np.testing.assert_allclose(together, logits[: len(labels)], atol=1e-5)
        for multi_label, scores in (
            (None, weights / (1 + weights)),
            (False, weights / weights.sum()),
        ):
            actual = utc.classify(text, labels, multi_label=multi_label)
            assert [each.label for each in actual] == [labels[i] for i in np.argsort(-scores)]
            np.testing.assert_allclose(
                [each.score for each in actual], -np.sort(-scores), atol=1e-5
            )
    assert [each.label for each in utc.classify(text, labels, threshold=0.2)] == ["shipping delay"]


def test_special_tokens_in_the_input_stay_text(utc):
    case = {"text_a": "cls [O-MASK] [SEP]", "text_b": "", "choices": ["[SEP]"], "max_length": 64}
    ids = prompt_of(utc, case).ids
    assert (ids.count(1), ids.count(2), ids.count(66)) == (1, 3, 1)
    assert len(utc.classify(case["text_a"], case["choices"])) == 1


def test_a_vocabulary_without_the_labels_token_and_saved_on_windows(utc, folder):
    lines = (folder / "vocab.txt").read_text().splitlines()
    (folder / "vocab.txt").write_bytes("\r\n".join(lines[:-1]).encode("utf-8-sig"))
    arguments = "汤很香", ["好评", "差评"]
    assert inferry.ZeroShot(folder).classify(*arguments) == utc.classify(*arguments)
    (folder / "vocab.txt").write_text("\n".join(lines[2:]))
    with pytest.raises(inferry.LoadError, match=r"lacks \[CLS\], \[PAD\]"):
        inferry.ZeroShot(folder)


def test_too_long_is_an_error_unless_a_length_is_given(utc):
    with pytest.raises(
        inferry.InvalidRequestError, match=r"texts\[1\] has 607 tokens with the labels"
    ):
        utc.classify(["好", "好" * 600], ["好评"])
    with pytest.raises(inferry.InvalidRequestError, match="labels need 7 tokens"):
        utc.classify("好", ["好评"], max_length=6)
    with pytest.warns(UserWarning, match="truncated"):
        cut = utc.classify("好" * 600, ["好评"], max_length=17)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cut == utc.classify("好" * 10, ["好评"], max_length=17)


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=4),
    st.integers(0, 12),
    st.integers(0, 12),
    st.integers(0, 25),
)
def test_texts_share_the_room(sizes, a, b, room):
    labels = [[9] * size for size in sizes]
    ids, types, positions, _ = UtcFormat(1, 2, 0, 3, 512).prompt(
        labels, [7] * a, [8] * b, UtcFormat.overhead(labels) + room
    )
    assert len(ids) == len(types) == len(positions)
    kept = ids.count(7), ids.count(8)
    assert min(a + b, room - 1) <= sum(kept) <= room
    assert all(count >= min(whole, room // 2) for count, whole in zip(kept, (a, b), strict=True))
