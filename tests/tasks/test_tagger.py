"""Token classification, against transformers."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import inferry
from inferry.engine.direct import Tokens
from inferry.tasks.loading import capability_of
from inferry.tasks.spans import find_spans

NER = "dslim/bert-base-NER"
STORY = "Émile Zola 🚢 sailed from Dover to Saint-Malo with the Brittany Ferries Company, in 1898."
KINDS = [
    "bert",
    "roberta",
    "distilbert",
    "modernbert",
    "deberta-v2",
    "albert",
    "gte",
    "qwen3",
    "gpt2",
]


@pytest.fixture(scope="module")
def tagger():
    with inferry.Tagger(NER, precision="fp32") as loaded:
        yield loaded


@pytest.mark.parametrize("kind", KINDS)
def test_each_tokens_logits(kind, exact, tmp_path):
    model = tiny.model(kind, "ForTokenClassification", num_labels=5)
    model.save_pretrained(tmp_path)
    sequences = [tiny.token_ids(count, count, least=4) for count in (70, 1, 33)]
    rows = capability_of(tagger := inferry.Tagger(tmp_path, **exact))._run(
        list(map(Tokens, sequences))
    )
    for ids, own in zip(sequences, rows, strict=True):
        np.testing.assert_allclose(own, tiny.logits(model, ids), atol=1e-4)
    tagger.close()


def test_spans_are_those_of_the_pipeline(tagger):
    pipeline = transformers.pipeline("ner", NER, aggregation_strategy="first", dtype=torch.float32)
    texts = [STORY, "nothing here", tiny.PROSE[:900]]
    for text, spans in zip(texts, tagger.tag(texts), strict=True):
        expected = pipeline(text)
        assert [(x.label, x.start, x.end) for x in spans] == [
            (x["entity_group"], x["start"], x["end"]) for x in expected
        ]
        np.testing.assert_allclose(
            [x.score for x in spans], [x["score"] for x in expected], atol=1e-4
        )
    assert ("LOC", "Dover") in [(x.label, x.text) for x in tagger.tag(STORY)]


def test_a_long_text_is_tagged_to_its_end(tagger):
    cities = ["Paris", "Berlin", "Madrid", "Oslo", "Vienna", "Lisbon"]
    text = "".join(f"{tiny.PROSE[:700]}. Then we flew to {city}. " for city in cities)
    found = [x for x in tagger.tag(text) if x.text in cities]
    assert [(x.label, x.start) for x in found] == [("LOC", text.index(city)) for city in cities]


def test_windows_count_each_token_once(tagger):
    for length in range(0, 1500, 17):
        windows = capability_of(tagger)._windows(length)
        counted = [token for tokens, rows in windows for token in [None, *tokens][rows]]
        assert counted == list(range(length))


def test_bad_input(tagger):
    assert tagger.tag(" ") == []
    for texts, message in (
        ("", "is empty"),
        ([1, 2], "not pairs or token ids"),
        (["a" * 2**20] * 5, "limit"),
    ):
        with pytest.raises(inferry.InvalidRequestError, match=message):
            tagger.tag(texts)
    with pytest.raises(inferry.LoadError, match=r"holds a token classifier.*inferry\.Tagger"):
        inferry.Classifier(NER)


def spans_of(pieces, tags):
    labels = sorted(set(tags))
    ends = np.cumsum([len(each) for each in pieces])
    offsets = np.stack([ends - [len(each) for each in pieces], ends], 1)
    logits = np.eye(len(labels), dtype=np.float32)[[labels.index(each) for each in tags]]
    return find_spans("".join(pieces), offsets, logits, labels)


@pytest.mark.parametrize(
    ("pieces", "tags", "expected"),
    [
        ("Ann|a| Lee| Bo", "B-P O I-P B-P", ["Anna Lee", "Bo"]),
        ("A| B| C| D", "B-P E-P I-P S-P", ["A B", "C", "D"]),
        ("A| B| C", "NAME NAME CITY", ["A B", "C"]),
        (" Paris|,| |then", "B-L O B-L O", ["Paris"]),
        ("去|北|京|了", "O B-L I-L O", ["北京"]),
    ],
)
def test_schemes_of_labels(pieces, tags, expected):
    assert [x.text for x in spans_of(pieces.split("|"), tags.split())] == expected


@given(
    st.lists(
        st.tuples(st.text("a ,京", min_size=1), st.sampled_from(["O", "B-X", "I-X", "E-Y"])),
        min_size=1,
    )
)
def test_spans_are_in_order_and_have_no_space_at_their_start(tokens):
    end = 0
    for span in spans_of(*zip(*tokens, strict=True)):
        assert end <= span.start < span.end
        assert span.text == span.text.lstrip()
        end = span.end
