"""A GGUF file of each architecture, against transformers' forward pass."""

import gguf
import gguf_files
import numpy as np
import pytest
import tiny
import torch

import inferry
from inferry.engine.hub import find_checkpoint

IDS = tiny.token_ids(70)
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 3}
# A file has no field for the queries' scale, nor for which of Gemma 3's layers slide.
GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "intermediate_size": 256}
GEMMA3 = {**GEMMA, "num_hidden_layers": 6, "layer_types": None}
GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA4 = {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 256}
GEMMA4_EXPERTS = {**GEMMA4, **EXPERTS, "enable_moe_block": True, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
QWEN35 = {"head_dim": 64, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
QWEN35_EXPERTS = {**QWEN35, **EXPERTS, "shared_expert_intermediate_size": 512}
QWEN35_EXPERTS |= {"num_hidden_layers": 4, "layer_types": None}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.125, "attention_factor": 1.2}
LONGROPE |= {"short_factor": [1.1, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
VARIANTS = {
    "llama biases": {"attention_bias": True, "mlp_bias": True},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "mixtral": {},
    "qwen2": {"rope_parameters": tiny.YARN},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
    "qwen3_5_text": QWEN35,
    "qwen3_5_moe_text": QWEN35_EXPERTS,
    "granite": {**tiny.GRANITE, "head_dim": 64},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA3,
    "gemma4_text": {**GEMMA4, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    "gemma4_text experts": GEMMA4_EXPERTS,
    "gpt_oss": {"head_dim": 64, "rope_parameters": {**tiny.YARN, "truncate": False}},
    "lfm2": {"block_auto_adjust_ff_dim": False, "conv_bias": True},
    "phi3": {"sliding_window": 30},
    "phi3 longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 128},
    "smollm3": {"no_rope_layers": [0, 1]},
    "olmo2": {},
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5, "use_parallel_residual": False},
}
FUSED = {
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}


def model_of(variant):
    return gguf_files.model(variant.split()[0], **VARIANTS[variant])


def assert_matches(file, model):
    actual = inferry.Generator(file, precision="fp32").logits(IDS)
    np.testing.assert_allclose(actual, tiny.logits(model, IDS), atol=5e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_gives_transformers_logits_and_stays_quantized(variant, tmp_path):
    def type_of(name):
        if variant == "gpt_oss" and "exps" in name:
            return "MXFP4"
        return "Q6_K" if "attn_v" in name or "ffn_down" in name else "Q4_K"

    model = model_of(variant)
    file = gguf_files.save(model, tmp_path / "model.gguf", type_of)
    assert_matches(file, model)
    # The median, since rounding sends a token to another expert where two nearly tie.
    errors = map(tiny.mean_kl, tiny.logits(model, IDS), inferry.Generator(file).logits(IDS))
    assert np.median(list(errors)) < (1e-2 if "gemma4" in variant else 1e-3)
    tensors = [x.transpose or x for x in find_checkpoint(file).tensors().values()]
    assert all(x.quantized for x in tensors if np.prod(x.shape) > 256 * 256 or x.dtype != "F32")


@pytest.mark.parametrize("variant", ["llama linear", "gemma4_text experts", "qwen3_5_moe_text"])
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_matrices_that_the_converter_fused(variant, kind, tmp_path):
    model = model_of(variant)
    assert_matches(gguf_files.save(model, tmp_path / "a.gguf", lambda _: kind, fused=FUSED), model)


def test_the_largest_gemma_scales_its_queries_by_its_hidden_size(tmp_path):
    model = tiny.model("gemma2", num_hidden_layers=46, layer_types=None, query_pre_attn_scalar=12)
    assert_matches(gguf_files.save(model, tmp_path / "model.gguf"), model)


def test_layers_that_guess_tokens_ahead_are_left_out(tmp_path):
    def add_layer(writer):
        writer.add_block_count(4)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.3.nextn.enorm.weight", np.ones(72, "f4"))

    model = tiny.model("qwen3_5_text")
    assert_matches(gguf_files.save(model, tmp_path / "model.gguf", edit=add_layer), model)


@pytest.mark.parametrize(
    ("kind", "changes", "pooling"),
    [
        ("bert", {"type_vocab_size": 1}, "CLS"),
        ("nomic_bert", {"head_dim": 64}, "MEAN"),
        ("modernbert", {}, "MEAN"),
        ("gemma3_text", {**GEMMA3, "use_bidirectional_attention": True}, "MEAN"),
        ("qwen3", {}, "LAST"),
    ],
)
def test_an_embedding_model_pools_as_its_header_says(kind, changes, pooling, tmp_path):
    rng, model = np.random.default_rng(0), gguf_files.model(kind, "", **changes)
    shapes = {"dense_2": (90, 256), "dense_3": (256, 90)} if kind == "gemma3_text" else {}
    dense = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def add_modules(writer):
        writer.add_pooling_type(gguf.PoolingType[pooling])
        for name, weight in dense.items():
            writer.add_tensor(f"{name}.weight", weight)

    fused = FUSED if kind == "nomic_bert" else {}
    file = gguf_files.save(model, tmp_path / "model.gguf", lambda name: "Q8_0", add_modules, fused)
    states = model(torch.tensor([IDS])).last_hidden_state[0].detach().numpy()
    expected = {"CLS": states[0], "MEAN": states.mean(axis=0), "LAST": states[-1]}[pooling]
    for weight in dense.values():
        expected = weight @ expected
    expected /= np.linalg.norm(expected)
    [actual] = inferry.Embedder(file, precision="fp32").embed([IDS])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert inferry.Embedder(file).embed([IDS])[0] @ expected > 0.999


def adding(name, *shape):
    return lambda writer: writer.add_tensor(name, np.ones(shape, "f2"))


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("qwen3", lambda to: to.add_expert_count(8), "expert_count = 8"),
        ("olmo2", lambda to: to.add_sliding_window(9), "sliding_window = 9"),
        ("lfm2", lambda to: to.add_sliding_window(9), "sliding_window = 9"),
        ("gpt_oss", lambda to: to.add_rope_freq_base_swa(9), "freq_base_swa = 9"),
        ("qwen3_moe", lambda to: to.add_expert_weights_scale(2), "expert_weights_scale = 2"),
        ("qwen3_moe", lambda to: to.add_expert_group_count(2), "expert_group_count = 2"),
        ("qwen3_moe", lambda to: to.add_expert_count(4), r"gate\.weight has the shape"),
        ("qwen3_moe", adding("blk.0.ffn_up_exps.scale", 5), "no place .*ffn_up_exps.scale"),
        ("qwen3_moe", adding("blk.0.ffn_up_exps.bias", 2**19, 1), "its experts have"),
        ("qwen3_moe", adding("blk.0.ffn_gate_up_exps.weight", 5, 82, 72), "repeats another"),
        ("qwen3_5_text", lambda to: to.add_ssm_inner_size(2**24), "doesn't fit its header"),
        ("qwen3_5_text", lambda to: to.add_ssm_group_count(3), "doesn't divide 4"),
        ("bert", adding("cls.output.weight", 1, 72), "no place .*cls.output"),
    ],
)
def test_what_a_family_cant_honour_is_refused_by_name(kind, edit, message, tmp_path):
    head, task = ("", inferry.Embedder) if kind == "bert" else ("ForCausalLM", inferry.Generator)
    file = gguf_files.save(tiny.model(kind, head), tmp_path / "model.gguf", edit=edit)
    with pytest.raises(inferry.LoadError, match=message):
        task(file)
