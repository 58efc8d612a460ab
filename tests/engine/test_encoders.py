"""BERT and its relatives, and the classifiers, against transformers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import inferry
from inferry.engine import _native, loading
from inferry.engine.hub import find_checkpoint
from inferry.tasks.loading import capability_of, load_task

VARIANTS = {
    "bert": {},
    "bert relu": {"hidden_act": "relu", "layer_norm_eps": 0.01},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 3},
    "distilbert": {},
    "mpnet": {},
    "modernbert": {},
    "modernbert biased": {
        **{f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")},
        "classifier_pooling": "mean",
        "local_attention": 70,
    },
    "albert": {},
    "albert groups": {"num_hidden_groups": 2, "inner_group_num": 2},
    "deberta-v2": {},
    "deberta-v2 second": {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2},
    "deberta-v2 apart": {
        **{"share_att_key": False, "position_biased_input": True, "norm_rel_ebd": "none"},
        **{"position_buckets": -1, "max_relative_positions": 40},
    },
    "nomic_bert": {},
    "gte": {},
    "ernie": {},
    "ernie tasks": {"use_task_id": True},
}
SEQUENCES = [tiny.token_ids(count, count, least=4) for count in (150, 1, 33, 32, 7, 64, 252)]


@torch.no_grad()
def outputs(model, name):
    return [getattr(model(torch.tensor([ids])), name)[0].numpy() for ids in SEQUENCES]


def scores_by_number(answers):
    return np.array([[score for _, score in sorted(labels)] for labels in answers])


@pytest.mark.parametrize("variant", [*VARIANTS, "t5"])
def test_mean_states(variant, exact, tmp_path):
    head = "ForTextEncoding" if variant == "t5" else ""
    model = tiny.model(variant.split()[0], head, **VARIANTS.get(variant, {}))
    model.save_pretrained(tmp_path)
    expected = [states.mean(0) for states in outputs(model, "last_hidden_state")]
    actual = inferry.Embedder(tmp_path, step_tokens=200, **exact).embed(SEQUENCES)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_classifiers(variant, exact, tmp_path):
    settings = {**VARIANTS[variant], "num_labels": 3, "problem_type": "regression"}
    model = tiny.model(variant.split()[0], "ForSequenceClassification", **settings)
    model.save_pretrained(tmp_path)
    actual = inferry.Classifier(tmp_path, **exact).classify(SEQUENCES)
    np.testing.assert_allclose(scores_by_number(actual), outputs(model, "logits"), atol=5e-5)


@pytest.mark.parametrize(
    ("kind", "head", "settings"),
    [
        ("qwen3", "ForCausalLM", {"head_dim": 24}),
        ("mistral", "", {"sliding_window": 37}),
        ("gemma3_text", "", {"use_bidirectional_attention": True, "sliding_window": 36}),
    ],
)
def test_a_decoder_embeds_if_sentence_transformers_saved_it(kind, head, settings, exact, tmp_path):
    model = tiny.model(kind, head, **settings)
    model.save_pretrained(tmp_path)
    if kind == "mistral":
        with pytest.raises(inferry.LoadError, match="holds a language model"):
            inferry.Embedder(tmp_path)
    modules = {"Transformer": "", "Pooling": "pool"}.items()
    listed = [{"type": f"sentence_transformers.models.{x}", "path": path} for x, path in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "pool").mkdir()
    tiny.edit_json(tmp_path / "pool/config.json", pooling_mode=["lasttoken", "mean"])
    states = outputs(model.base_model, "last_hidden_state")
    expected = [np.concatenate([each[-1], each.mean(0)]) for each in states]
    actual = inferry.Embedder(tmp_path, step_tokens=200, **exact).embed(SEQUENCES)
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    assert load_task(str(tmp_path), loading.Settings()).action == "embed text"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text"])
def test_a_decoder_classifies_at_its_last_token(kind, exact, tmp_path):
    model = tiny.model(kind, "ForSequenceClassification", num_labels=3, problem_type="regression")
    model.save_pretrained(tmp_path)
    actual = inferry.Classifier(tmp_path, **exact).classify(SEQUENCES)
    np.testing.assert_allclose(scores_by_number(actual), outputs(model, "logits"), atol=5e-5)


def test_bart_classifies_at_its_end_token(exact, tmp_path):
    model = tiny.model("bart", "ForSequenceClassification", num_labels=3, eos_token_id=2)
    model.save_pretrained(tmp_path)
    sequences = [[*ids, 2] for ids in SEQUENCES]
    with torch.no_grad():
        expected = [model(torch.tensor([ids])).logits[0].softmax(0) for ids in sequences]
    actual = inferry.Classifier(tmp_path, step_tokens=100, **exact).classify(sequences)
    np.testing.assert_allclose(scores_by_number(actual), expected, atol=2e-5)


def test_nomic_and_gte_as_first_published(tmp_path):
    nomic = tiny.model("nomic_bert", "", vocab_size=384)
    older = {"n_embd": 72, "n_inner": 100, "n_head": 6, "n_layer": 2, "vocab_size": tiny.VOCABULARY}
    older |= {"pad_vocab_size_multiple": 64, "rotary_emb_base": 1000, "prenorm": False}
    # NTK's scaling multiplies the base, and slows every frequency a little.
    slower = {"rope_type": "linear", "rope_theta": 800.0, "factor": 8 ** (2 / 12)}
    gte = tiny.model("gte", "", rope_parameters=slower)
    scaled = {
        "rope_parameters": None,
        "rope_theta": 100,
        "rope_scaling": {"type": "ntk", "factor": 8},
    }
    for model, config in (
        (nomic, {**older, "model_type": "nomic_bert"}),
        (gte, {**gte.config.to_dict(), **scaled, "model_type": "new"}),
    ):
        model.save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
        expected = [states.mean(0) for states in outputs(model, "last_hidden_state")]
        actual = inferry.Embedder(tmp_path, precision="fp32").embed(SEQUENCES)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("kind", sorted({name.split()[0] for name in VARIANTS} - {"ernie"}))
def test_a_pretraining_head_and_old_names_are_taken(kind, tmp_path):
    model = tiny.model(kind, "ForMaskedLM")
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    expected = [states.mean(0) for states in outputs(model.base_model, "last_hidden_state")]
    actual = inferry.Embedder(tmp_path, precision="fp32").embed(SEQUENCES)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "int4"])
@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_a_vector_is_the_same_in_any_company(isa, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("INFERRY_ISA", isa)
    monkeypatch.setattr(loading, "thread_budget", lambda: 8)
    model = tiny.model("bert", "")
    model.save_pretrained(tmp_path)
    alone = inferry.Embedder(tmp_path, precision=precision, threads=1)
    expected = np.array([alone.embed(ids) for ids in SEQUENCES])
    reference = [states.mean(0) for states in outputs(model, "last_hidden_state")]
    bound = {"fp32": 5e-6, "bf16": 0.03, "int8": 0.15, "int4": 0.7}[precision]
    np.testing.assert_allclose(expected, reference, atol=bound)

    crowded = inferry.Embedder(tmp_path, precision=precision, threads=7, step_tokens=300)
    rng = random.Random(0)
    orders = [rng.choices(range(len(SEQUENCES)), k=rng.randint(1, 9)) for _ in range(20)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda order: crowded.embed([SEQUENCES[i] for i in order]), orders)
        for order, vectors in zip(orders, answers, strict=True):
            np.testing.assert_array_equal(vectors, expected[order])


def test_batches_keep_to_the_token_budget(tmp_path):
    tiny.model("bert", "").save_pretrained(tmp_path)
    embedder = inferry.Embedder(tmp_path, step_tokens=100)
    embedder.embed([[5] * 30] * 6 + [[5] * 200] + [[5] * 10] * 10)
    assert capability_of(embedder)._queue.stats().batch_sizes == {1: 1, 3: 2, 10: 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "funnel"}, r"'funnel'.*inferry\[transformers\]"),
        ({"architectures": ["BertForQuestionAnswering"]}, r"ONNX.*@inferry\.batched"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForSequenceClassification"]}, "holds a classifier.*Classifier"),
    ],
)
def test_a_config_is_refused_by_name(changes, message, tmp_path):
    tiny.model("bert", "").save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(inferry.LoadError, match=message):
        inferry.Embedder(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
        "albert/albert-base-v2",
    ],
)
def test_real_weights_of_newer_encoders(name):
    text, folder = tiny.PROSE[:1300], find_checkpoint(name).path
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
        expected = model(**inputs).last_hidden_state[0].mean(0)
    for precision, least in (("fp32", 0.999999), ("bf16", 0.9999), ("int8", 0.998)):
        actual = torch.from_numpy(inferry.Embedder(name, precision=precision).embed(text))
        assert torch.cosine_similarity(actual.double(), expected.double(), 0) > least
