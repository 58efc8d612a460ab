"""What the engine lacks runs on transformers, behind the same classes and routes."""

import json
import os
import signal

import numpy as np
import psutil
import pytest
import tiny
import torch
from support import serving

import inferry

pytestmark = pytest.mark.fallback

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def continued(model, ids, **options):
    """By transformers' own `generate`."""
    model.generation_config.eos_token_id = None
    output = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, **options)
    return output[0, -12:].tolist()


def workers():
    return {each.pid for each in psutil.Process().children()}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    made, others = tiny.model("starcoder2"), workers()
    folder = tiny.save(made, tmp_path_factory.mktemp("models") / "coder")
    with inferry.Generator(folder, precision="fp32", step_tokens=40) as generator:
        yield made, generator, folder, workers() - others


def test_generation_is_that_of_transformers(coder):
    made, generator, *_ = coder
    prompts = [tiny.token_ids(count, count) for count in (1, 100, 33)]
    answers = generator.generate([*prompts, prompts[1]], **GREEDY)
    assert [x.token_ids for x in answers] == [continued(made, x) for x in [*prompts, prompts[1]]]
    assert not any(each.cached_tokens for each in answers)
    searched = generator.generate(prompts[2], num_beams=3, max_tokens=12, ignore_eos=True)
    assert searched.token_ids == continued(made, prompts[2], num_beams=3)
    np.testing.assert_allclose(
        generator.logits(prompts[1]), tiny.logits(made, prompts[1]), atol=1e-4
    )


def test_a_client_streams_and_is_told_of_the_slow_path(coder):
    _, generator, folder, _ = coder
    with serving(folder, "--precision", "fp32") as server:
        assert "coder: SLOW PATH, in transformers: fp32" in server.banner
        client = server.client
        [card] = client.models.list()
        assert card.backend == "transformers"
        assert "one at a time" in card.slow_path
        asked = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9}
        stream = client.chat.completions.create(model="coder", stream=True, **asked)
        text = "".join(each.choices[0].delta.content or "" for each in stream)
        assert text == generator.chat(**asked).text
        pattern = {"structured_outputs": {"regex": "(yes|no)!"}}
        held = client.chat.completions.create(model="coder", **asked, extra_body=pattern)
        assert held.choices[0].message.content in ("yes!", "no!")


def test_a_killed_worker_is_replaced(coder):
    made, generator, _, [worker] = coder
    ids = tiny.token_ids(20)
    os.kill(worker, signal.SIGKILL)
    try:
        answer = generator.generate(ids, **GREEDY)
    except inferry.WorkerError:  # unless its death had been noticed by then
        answer = generator.generate(ids, **GREEDY)
    assert answer.token_ids == continued(made, ids)


def test_a_setting_that_the_engine_lacks_and_a_recurrent_cache(tmp_path, caplog):
    kinds = {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "mamba_n_heads": 4}
    made = tiny.model("granitemoehybrid", **kinds, mamba_d_state=8, mamba_chunk_size=16)
    made.save_pretrained(tmp_path)
    ids = tiny.token_ids(50)
    with inferry.Generator(tmp_path, precision="fp32", step_tokens=16) as generator:
        assert generator.generate(ids, **GREEDY).token_ids == continued(made, ids)
    assert "doesn't implement position_embedding_type = 'nope'" in caplog.text
    assert "runs on transformers: inputs run one at a time" in caplog.text


def test_an_encoder_decoder(tmp_path):
    made = tiny.model("pegasus", "ForSeq2SeqLM", **tiny.BART, decoder_start_token_id=2)
    made.save_pretrained(tmp_path)
    ids = tiny.token_ids(40)
    with inferry.Generator(tmp_path, precision="fp32") as generator:
        assert generator.generate(ids, **GREEDY).token_ids == continued(made, ids)


@torch.no_grad()
def test_embeddings_with_their_pooling_and_reranking(tmp_path):
    sizes = {"embedding_size": 72, "vocab_size": len(tiny.word_pieces())}
    made = tiny.model("electra", "ForSequenceClassification", num_labels=1, **sizes)
    for model, folder in ((made, tmp_path / "ranks"), (made.electra, tmp_path / "embeds")):
        model.save_pretrained(folder)
        tiny.word_pieces().save_pretrained(folder)
    texts = ["the ferry", "a b c, the end."]
    pairs = [tiny.word_pieces()("ferry", text, return_tensors="pt") for text in texts]
    with inferry.Reranker(tmp_path / "ranks", precision="fp32") as reranker:
        scores = [score for _, score in sorted(reranker.rank("ferry", texts))]
    np.testing.assert_allclose(
        scores, [made(**x).logits.sigmoid().item() for x in pairs], atol=1e-5
    )

    alone = [tiny.word_pieces()(text, return_tensors="pt") for text in texts]
    expected = [made.electra(**x).last_hidden_state[0].mean(0) for x in alone]
    with inferry.Embedder(tmp_path / "embeds", precision="int8") as embedder:
        assert "precision='bf16'" in repr(embedder)
        np.testing.assert_allclose(embedder.embed(texts), expected, atol=0.1)


def test_a_checkpoints_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    made, marker = tiny.model(), tmp_path / "ran"
    folder = tiny.save(made, tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    tiny.edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(inferry.LoadError, match=r"code of its own.*--trust-remote-code"):
        inferry.Generator(folder)
    assert not marker.exists()
    with inferry.Generator(folder, precision="fp32", trust_remote_code=True) as generator:
        assert generator.generate([5, 6], **GREEDY).token_ids == continued(made, [5, 6])
    assert marker.exists()


@pytest.mark.parametrize(("layers", "fault"), [(3, "lacks"), (1, "has no use for")])
def test_weights_are_neither_made_up_nor_left_out(layers, fault, tmp_path):
    tiny.model("starcoder2").save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", num_hidden_layers=layers)
    with pytest.raises(inferry.LoadError, match=rf"{fault} 16 tensor\(s\), such as 'model.layers"):
        inferry.Generator(tmp_path)


def test_without_the_extra_the_error_has_the_pip_line(tmp_path, monkeypatch):
    monkeypatch.setattr("inferry.engine.recording.find_spec", lambda name: None)
    config = {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(inferry.LoadError, match=r"'falcon'.*pip install 'inferry\[transformers\]'"):
        inferry.Generator(tmp_path)
