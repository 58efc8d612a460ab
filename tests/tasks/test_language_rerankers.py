"""Rerankers that are language models, against sentence-transformers and Qwen's own recipe."""

import numpy as np
import pytest
import tiny
import torch
from sentence_transformers import CrossEncoder

import inferry
from inferry.engine.loading import Settings
from inferry.tasks.loading import load_task

QUERY, DOCUMENTS = "Which ferry?", ["The night ferry.", tiny.PROSE[:150], "A wren"]
TEMPLATE = (
    "{% for m in messages %}"
    '{{ {"system": "Task", "query": "Q", "document": "D"}[m.role] }}: {{ m.content }}\n'
    "{% endfor %}<end>Answer:"
)


def saved(kind, folder, template=None):
    made = tiny.model(kind, vocab_size=tiny.VOCABULARY + 9, max_position_embeddings=600)
    tokenizer = type(tiny.tokenizer()).from_pretrained(tiny.save(made, folder))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.pad_token, tokenizer.chat_template = "<end>", template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return made, tokenizer


def scores(ranking):
    return [score for _, score in sorted(ranking)]


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_as_sentence_transformers_saves_it(kind, exact, tmp_path):
    saved(kind, tmp_path / "plain", TEMPLATE)
    options = {"prompts": {"query": "Find boats"}, "default_prompt_name": "query", "device": "cpu"}
    peer = CrossEncoder(
        str(tmp_path / "plain"), model_kwargs={"attn_implementation": "eager"}, **options
    )
    peer.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    reranker = inferry.Reranker(tmp_path / "saved", **exact)
    pairs = [(QUERY, each) for each in DOCUMENTS]
    for instruction in (None, "Find birds"):
        expected = peer.predict(
            pairs, prompt=instruction, batch_size=1, activation_fn=torch.sigmoid
        )
        actual = reranker.rank(QUERY, DOCUMENTS, instruction=instruction)
        np.testing.assert_allclose(scores(actual), expected, atol=1e-5)
    assert load_task(str(tmp_path / "saved"), Settings()).action == "rerank documents"


def test_qwens_first_checkpoints_get_the_prompt_that_they_were_trained_on(tmp_path):
    made, tokenizer = saved("qwen3", tmp_path)
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    start = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n<Instruct>: Boats\n"
    end = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")

    def expected(document):
        ids = tokenizer.encode(f"{start}<Query>: {QUERY}\n<Document>: {document}")
        logits = tiny.logits(made, ids[: 600 - len(end)] + end)[-1]
        yes, no = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])]
        return 1 / (1 + np.exp(no - yes))

    reranker, documents = inferry.Reranker(tmp_path, precision="fp32"), [*DOCUMENTS, tiny.PROSE]
    with pytest.raises(inferry.InvalidRequestError, match=r"documents\[3\] has"):
        reranker.rank(QUERY, documents)
    with pytest.warns(UserWarning, match="truncated"):
        ranking = reranker.rank(QUERY, documents, instruction="Boats", truncate=True)
    np.testing.assert_allclose(scores(ranking), list(map(expected, documents)), atol=1e-5)
    with pytest.raises(inferry.InvalidRequestError, match="query leaves no room"):
        reranker.rank(tiny.PROSE, DOCUMENTS, truncate=True)


def test_another_language_model_is_refused(llama):
    with pytest.raises(inferry.LoadError, match='template that takes the roles "query"'):
        inferry.Reranker(llama)
