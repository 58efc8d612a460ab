"""`inferry.Embedder` against sentence-transformers."""

import asyncio
import json
import shutil
import warnings

import accuracy
import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import inferry
from inferry.engine.checkpoint import FolderCheckpoint
from inferry.engine.direct import Tokens
from inferry.engine.hub import locate
from inferry.tasks.inputs import Inputs, Reader
from inferry.tasks.loading import capability_of
from inferry.tasks.tokenizer_files import read_tokenizer

TEXTS = ["The ferry.", "渡船很好", "a", "  Café, [SEP] the FERRY  ", "the ferry " * 20]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save(tiny.model("bert", ""), tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedder(bert):
    return inferry.Embedder(bert, precision="fp32")


def assembled(bert, folder, *after, **options):
    first = modules.Transformer(str(bert), max_seq_length=100)
    SentenceTransformer(modules=[first, *after], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


def assert_agrees(folder, settings, texts=TEXTS):
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    actual = inferry.Embedder(folder, **settings).embed(texts)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=5e-5)


@pytest.mark.parametrize("mode", ["cls", "mean", MODES[::-1]])
def test_poolings(bert, mode, exact, tmp_path):
    assert_agrees(assembled(bert, tmp_path, modules.Pooling(72, mode)), exact)


def test_dense_layers_a_norm_and_a_default_prompt(bert, exact, tmp_path):
    plain = modules.Dense(30, 9, bias=False, activation_function=torch.nn.Identity())
    after = modules.Pooling(72, "cls"), modules.Dense(72, 30), plain, modules.Normalize()
    prompts = {"prompts": {"query": "the query "}, "default_prompt_name": "query"}
    assert_agrees(assembled(bert, tmp_path, *after, **prompts), exact)
    short = inferry.Embedder(tmp_path).embed(TEXTS, dimensions=4)
    assert short.shape == (5, 4)
    np.testing.assert_allclose(np.linalg.norm(short, axis=1), 1, rtol=1e-6)


def test_the_files_as_older_versions_wrote_them(bert, tmp_path):
    assembled(bert, tmp_path, modules.Pooling(72))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 72, **flags})
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    with pytest.warns(UserWarning, match=r"truncated: texts\[4\]\."):
        assert_agrees(tmp_path, {"precision": "fp32"})
    with pytest.raises(
        inferry.InvalidRequestError, match=r"texts\[3\] has 16 tokens.*length is 12"
    ):
        inferry.Embedder(tmp_path).embed([*TEXTS[:3], "a " * 14], truncate=False)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", '[{"type": "evil.Transformer"}]', r"'evil.Transformer'.*inferry\.batched"),
        ("modules.json", '[{"type": "x", "path": "../x"}]', "must lie in the model's"),
        ("modules.json", "{}", "list of JSON objects"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "'median'"),
        ("sentence_bert_config.json", '{"max_seq_length": "9"}', "max_seq_length = '9'"),
    ],
)
def test_what_is_not_implemented_is_named(bert, file, content, message, tmp_path):
    (assembled(bert, tmp_path, modules.Pooling(72)) / file).write_text(content)
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Embedder(tmp_path)


def test_the_forms_of_input(embedder):
    vectors = embedder.embed(TEXTS)
    ids = tiny.word_pieces()(TEXTS).input_ids
    np.testing.assert_array_equal(embedder.embed(ids), vectors)
    np.testing.assert_array_equal(embedder.embed(np.array(TEXTS)), vectors)
    np.testing.assert_array_equal(embedder.embed(TEXTS[1]), vectors[1])
    np.testing.assert_array_equal(embedder.embed(np.array([ids[0]] * 2)), vectors[[0, 0]])
    np.testing.assert_array_equal(embedder.embed(["a"] * 3000), vectors[[2] * 3000])
    assert embedder.embed([]).shape == (0, 72)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", ""], r"texts\[1\] is empty"),
        (["a", "b", []], r"texts\[2\] is empty"),
        ([("a", "")], r"texts\[0\]\[1\] is empty"),
        ("", "texts is empty"),
        (["a", None], r"texts\[1\] must be text"),
        ([b"a"], r"texts\[0\] must be text"),
        ([[1, 331]], r"texts\[0\] holds 331"),
        ([["a", "b", "c"]], r"texts\[0\] holds 'a'"),
        (["a", "\ud800"], r"texts\[1\] is not valid Unicode"),
        (["a", "a " * 255], r"texts\[1\] has 257 tokens.*256.*truncate"),
        ([[5] * 257], r"texts\[0\] has 257 tokens"),
        (["a" * (2**20 + 1)], "even with truncation"),
    ],
)
def test_bad_input_is_named(embedder, texts, message):
    with pytest.raises(inferry.InvalidRequestError, match=message):
        embedder.embed(texts)


def test_truncation_on_request_says_so(embedder):
    with pytest.warns(UserWarning, match="truncated: texts"):
        cut = embedder.embed("a " * 300, truncate=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_array_equal(cut, embedder.embed("a " * 254, truncate=True))


def test_the_queue_counts_calls_and_frees_a_cancelled_ones_place(bert):
    embedder = inferry.Embedder(bert, max_batch_size=1, max_queue=1)
    task = capability_of(embedder)
    work = task.embed(Inputs.of(["a"] * 300, "texts"))

    async def crowd():
        calls = [asyncio.create_task(task.arun(work)) for _ in range(3)]
        await asyncio.sleep(0)
        calls[0].cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    for _ in range(2):
        cancelled, vectors, refused = asyncio.run(crowd())
        assert isinstance(cancelled, asyncio.CancelledError)
        assert vectors.shape == (300, 72)
        assert isinstance(refused, inferry.QueueFullError)


def test_calls_share_batches(bert):
    embedder = inferry.Embedder(bert)
    task = capability_of(embedder)
    work = task.embed(Inputs.of("a", "texts"))

    async def crowd():
        return await asyncio.gather(*(task.arun(work) for _ in range(500)))

    assert len(asyncio.run(crowd())) == 500
    assert task._queue.stats().mean_batch_size > 1


def test_a_nan_fails_only_the_call_that_meets_it(tmp_path):
    model = tiny.model("bert", "")
    model.embeddings.word_embeddings.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    embedder = inferry.Embedder(tmp_path)
    before, task = embedder.embed([5] * 33), capability_of(embedder)
    bad, good = task._queue.map([Tokens([7] * 64), Tokens([5] * 33)])
    assert np.isnan(bad).all()
    np.testing.assert_array_equal(good, before)
    with pytest.raises(inferry.InferryError, match="NaN"):
        embedder.embed([7])


def test_closing(bert):
    with inferry.Embedder(bert) as embedder:
        assert "precision='bf16'" in repr(embedder)
    with pytest.raises(inferry.InferryError, match="closed"):
        embedder.embed("a")


WORDS = st.lists(st.sampled_from(["the", "ferry", "船", "zq", "."]), min_size=1, max_size=9).map(
    " ".join
)


@given(st.tuples(WORDS, WORDS) | WORDS, st.integers(5, 20))
def test_texts_are_framed_and_cut_as_transformers_does(bert, text, limit):
    reader = Reader(read_tokenizer(FolderCheckpoint(bert)), tiny.VOCABULARY, 2, limit)
    [(ids, types, _)], _ = reader.read(Inputs.of([text], "texts"), truncate=True)
    expected = tiny.word_pieces()([text], truncation=True, max_length=limit)
    assert (ids, types or [0] * len(ids)) == (expected.input_ids[0], expected.token_type_ids[0])


@pytest.mark.parametrize("name", [tiny.MINILM, "facebook/bart-base"])
def test_a_tokenizer_from_its_vocabulary_alone(name, tmp_path):
    folder = locate(name, bool)
    for file in ("config.json", "vocab.txt", "vocab.json", "merges.txt"):
        if (folder / file).exists():
            shutil.copy(folder / file, tmp_path)
    texts = [*TEXTS, tiny.PROSE, ("A <s> pair", "[MASK] of two")]
    expected = transformers.AutoTokenizer.from_pretrained(name)
    for source in (folder, tmp_path):
        reader = Reader(read_tokenizer(FolderCheckpoint(source)), 60000, 2, 999)
        sequences, _ = reader.read(Inputs.of(texts, "texts"), truncate=False)
        assert [each.ids for each in sequences] == [expected([text]).input_ids[0] for text in texts]


def test_real_weights():
    texts = [*tiny.PROSE.split(". "), *TEXTS, tiny.PROSE[:900], tiny.PROSE]
    expected = SentenceTransformer(tiny.MINILM, device="cpu").encode(texts)
    for precision in accuracy.PRECISIONS:
        with pytest.warns(UserWarning, match=rf"truncated: texts\[{len(texts) - 1}\]"):
            cosines = (
                inferry.Embedder(tiny.MINILM, precision=precision).embed(texts) * expected
            ).sum(1)
        accuracy.check(tiny.MINILM, precision, np.abs(1 - cosines).max())
