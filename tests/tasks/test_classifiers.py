"""`Classifier`, `Reranker` and `ZeroShot` on NLI, against transformers' pipelines."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import inferry

TEXTS = ["The ferry.", "渡船很好", "the ferry " * 9]
LABELS = ["ferry", "很好", "a {b}"]
NLI = {0: "entailment", 1: "neutral", 2: "contradiction"}


def classifier(folder, **settings):
    model = tiny.model("bert", "ForSequenceClassification", **settings)
    return model, tiny.save(model, folder)


def pipeline(task, model):
    return transformers.pipeline(task, model, tokenizer=tiny.word_pieces(), device="cpu")


def assert_labels(actual, labels, scores):
    assert [each.label for each in actual] == list(labels)
    np.testing.assert_allclose([each.score for each in actual], scores, atol=2e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": NLI},
        {"num_labels": 1},
        {"num_labels": 4, "problem_type": "multi_label_classification"},
    ],
)
def test_texts_and_pairs(settings, tmp_path):
    model, folder = classifier(tmp_path, **settings)
    ours = inferry.Classifier(folder, precision="fp32")
    answers = ours.classify([*TEXTS, ("The ferry", "很好")])
    given = [*TEXTS, {"text": "The ferry", "text_pair": "很好"}]
    expected = pipeline("text-classification", model)(given, top_k=None)
    for actual, own in zip(answers, expected, strict=True):
        assert_labels(actual, [each["label"] for each in own], [each["score"] for each in own])
    assert ours.classify(TEXTS[0]) == answers[0]
    assert ours.classify(("The ferry", "很好")) == answers[3]


def test_ranking(tmp_path):
    model, folder = classifier(tmp_path, num_labels=1)
    reranker = inferry.Reranker(folder, precision="fp32")
    documents = [*TEXTS, "a " * 300]
    with pytest.raises(
        inferry.InvalidRequestError, match=r"documents\[3\] has 305 tokens with the"
    ):
        reranker.rank("the ferry", documents)
    with pytest.warns(UserWarning, match=r"documents\[3\]"):
        ranking = reranker.rank("the ferry", documents, truncate=True)
    batch = tiny.word_pieces()(
        ["the ferry"] * 4,
        documents,
        padding=True,
        truncation=True,
        max_length=256,
        return_tensors="pt",
    )
    with torch.no_grad():
        scores, order = model(**batch).logits[:, 0].sigmoid().sort(descending=True)
    assert [each.index for each in ranking] == order.tolist()
    np.testing.assert_allclose([each.score for each in ranking], scores, atol=2e-5)
    assert len(reranker.rank("a", ("b", "c"), top_n=1)) == 1
    assert reranker.rank("a", []) == []
    for query, documents, message in [("", ["a"], "query is empty"), ("a", "b", "must be a list")]:
        with pytest.raises(inferry.InvalidRequestError, match=message):
            reranker.rank(query, documents)
    with pytest.raises(inferry.LoadError, match="'entailment'"):
        inferry.ZeroShot(folder)


@pytest.mark.parametrize("names", [NLI, {0: "not_entailment", 1: "ENTAILMENT"}])
def test_zero_shot(names, tmp_path):
    ids = {name: i for i, name in names.items()}
    model, folder = classifier(tmp_path, id2label=names, label2id=ids)
    ours, theirs = (
        inferry.ZeroShot(folder, precision="fp32"),
        pipeline("zero-shot-classification", model),
    )
    for labels, options in [
        (LABELS, {}),
        (LABELS, {"multi_label": True, "hypothesis_template": "很{}"}),
        (LABELS[:1], {}),
    ]:
        for text, actual in zip(TEXTS, ours.classify(TEXTS, labels, **options), strict=True):
            expected = theirs(text, labels, **options)
            assert_labels(actual, expected["labels"], expected["scores"])

    every = ours.classify("the ferry a b", LABELS)
    assert ours.classify(("the ferry", "a b"), LABELS) == every
    assert ours.classify("the ferry a b", LABELS, threshold=every[1].score) == every[:1]
    short = {"hypothesis_template": "{}"}
    with pytest.warns(UserWarning, match="truncated"):
        cut = ours.classify("the ferry a b", ["a", "b"], max_length=6, **short)
    assert cut == ours.classify("the ferry", ["a", "b"], **short)
    with pytest.raises(inferry.LoadError, match="A reranker has one"):
        inferry.Reranker(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": []}, "labels must be a list of 1 to"),
        ({"labels": "a,b"}, "labels must be a list"),
        ({"labels": ["a", " "]}, r"labels\[1\] is empty"),
        ({"labels": ["a", 3]}, r"labels\[1\] must be text"),
        ({"labels": ["a", "a"]}, "repeats 'a'"),
        ({"labels": ["a " * 300]}, "no room for a text"),
        ({"texts": ["a", ("", "")]}, r"texts\[1\] is empty"),
        ({"texts": ["a", "a " * 250]}, r"texts\[1\] has \d+ tokens with a label"),
        ({"threshold": 2}, "threshold"),
        ({"max_length": 257}, "max_length"),
        ({"multi_label": "yes"}, "multi_label"),
        ({"hypothesis_template": "{0.__class__}"}, "hypothesis_template"),
    ],
)
def test_a_bad_question_is_named(arguments, message, tmp_path):
    model = inferry.ZeroShot(classifier(tmp_path, id2label=NLI)[1])
    with pytest.raises(inferry.InvalidRequestError, match=message):
        model.classify(**{"texts": "a", "labels": ["a"], **arguments})


def test_a_real_nli_model():
    name, labels = "cross-encoder/nli-MiniLM2-L6-H768", ["cooking", "travel", "finance"]
    text = "We took the night ferry to the islands."
    expected = transformers.pipeline("zero-shot-classification", name, device="cpu")(text, labels)
    actual = inferry.ZeroShot(name, precision="fp32").classify(text, labels)
    assert_labels(actual, expected["labels"], expected["scores"])
    assert inferry.ZeroShot(name, precision="int8").classify(text, labels)[0].label == "travel"
