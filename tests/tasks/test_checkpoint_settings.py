"""What a checkpoint's other files say is honoured or refused."""

import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers
from sentence_transformers import SentenceTransformer

import inferry

IDS = tiny.token_ids(12)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.mark.filterwarnings("ignore:Too long")
@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 8}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
    ],
)
def test_an_embedder_follows_sentence_transformers(file, changes, tmp_path):
    plain = tiny.save(tiny.model("bert", ""), tmp_path / "plain")
    SentenceTransformer(str(plain), device="cpu").save(str(tmp_path / "saved"))
    tiny.edit_json(tmp_path / "saved" / file, **changes)
    texts = ["the ferry", tiny.PROSE]
    expected = SentenceTransformer(str(tmp_path / "saved"), device="cpu").encode(texts)
    actual = inferry.Embedder(tmp_path / "saved", precision="fp32").embed(texts, truncate=True)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("field", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_banned_tokens_are_those_of_transformers(field, folder, generator):
    free = generator.generate(IDS, max_tokens=12, temperature=0).token_ids
    bans = {"suppress_tokens": free[2:4], "begin_suppress_tokens": free[:1]}
    tiny.edit_json(folder / "generation_config.json", **{field: bans.get(field, [free[3:5]])})
    (folder / "generation_config.json").write_text(
        (folder / "generation_config.json").read_text().replace('"_from_model_config": true,', "")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([IDS]), max_new_tokens=12)[0, len(IDS) :].tolist()
    answer = inferry.Generator(folder, precision="fp32").generate(IDS, max_tokens=12, temperature=0)
    assert answer.token_ids == expected != free


@pytest.mark.parametrize(
    "changes", [{"penalty_alpha": 0.6}, {"do_sample": True, "typical_p": 0.5}], ids=str
)
def test_a_way_of_generating_that_is_not_built_is_refused(changes, folder):
    tiny.edit_json(folder / "generation_config.json", **changes)
    with pytest.raises(inferry.LoadError, match=f"doesn't implement {[*changes][-1]} = "):
        inferry.Generator(folder)
