"""Every architecture against transformers."""

import json

import accuracy
import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import GRANITE, LLAMA3, YARN
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import inferry
from inferry.engine import _native
from inferry.engine.executors import formats

YARN_TUNED = {**YARN, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
DENSE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
DENSE |= {"position_embedding_type": "rope", "shared_intermediate_size": 90, "mamba_n_heads": 4}
LONGROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5, "rope_theta": 1e3}
LONGROPE |= {"short_factor": [1.0, 1.5, 3.0], "long_factor": [2.0, 4.0, 9.0]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA_EXPERTS |= {"moe_intermediate_size": 30, "hidden_size_per_layer_input": 0}
VARIANTS = {
    "llama": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0},
    "llama biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama wide heads": {"head_dim": 40, "num_key_value_heads": 6, "hidden_act": "gelu"},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "llama llama3": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 37},
    "mistral no window": {"sliding_window": None},
    "qwen2": {"sliding_window": 20},
    "qwen2 window": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen2 yarn": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 24},
    "qwen3 yarn": {"attention_bias": True, "rope_parameters": YARN_TUNED},
    "granite": {**GRANITE, "attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": {**GRANITE, **DENSE, "tie_word_embeddings": True},
    "llama dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}},
    "gemma3_text": {},
    "gemma3_text scaled": {"attention_bias": True, "rope_parameters": GEMMA_ROPE},
    "phi3": {"sliding_window": 37},
    "phi3 longrope": {"original_max_position_embeddings": 160, "rope_parameters": LONGROPE},
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt_neox in turn": {
        "rotary_pct": 1.0,
        "use_parallel_residual": False,
        "attention_bias": False,
    },
    "gemma2": {},
    "gemma4_text": {"use_double_wide_mlp": True, "final_logit_softcapping": 5.0},
    "gemma4_text experts": {
        **GEMMA_EXPERTS,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "mixtral": {"sliding_window": 37},
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 24},
    "qwen3_moe partly": {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "gpt_oss": {},
    "lfm2": {},
    "lfm2 biased": {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {"attention_bias": True},
    "gpt2": {},
    "gpt2 by layer": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    "gpt2 unscaled": {"scale_attn_weights": False, "n_inner": 50, "tie_word_embeddings": False},
    "gptj": {"rotary_dim": 10},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_weights(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_SMALL_MODEL", 0)  # so that int4 is what a large model gets
    model = tiny.model(variant.split()[0], **VARIANTS[variant])
    model.save_pretrained(tmp_path)
    ids = tiny.token_ids(150)
    expected, has_experts = tiny.logits(model, ids), "Experts" in repr(model)
    # Large scores magnify any rounding, and so does a state that is corrected at each token.
    slack = 3.5 if any(x in variant for x in ("unscaled", "gemma4", "qwen3_5")) else 1
    for isa in _native.instruction_sets():
        monkeypatch.setenv("INFERRY_ISA", isa)
        exact = inferry.Generator(tmp_path, precision="fp32", step_tokens=47)
        assert isa in repr(exact)
        np.testing.assert_allclose(exact.logits(ids), expected, atol=2e-4 * slack)
        for precision, limit in (("bf16", 3e-4), ("int8", 8e-3), ("int4", 0.13)):
            rounded = inferry.Generator(tmp_path, precision=precision).logits(ids)
            errors = sorted(map(tiny.mean_kl, expected, rounded))
            # Where two experts nearly tie, rounding sends a token to the other.
            assert np.mean(errors[: 110 if has_experts else 150]) < limit * slack

    answer = exact.generate(ids[:30], max_tokens=60, temperature=0, ignore_eos=True).token_ids
    assert tiny.logits(model, ids[:30] + answer)[29:-1].argmax(-1).tolist() == answer


def check_logits(model, folder):
    ids = tiny.token_ids(100)
    actual = inferry.Generator(folder, precision="fp32").logits(ids)
    np.testing.assert_allclose(actual, tiny.logits(model, ids), atol=2e-4)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_rotary_settings_as_older_checkpoints_store_them(key, tmp_path):
    model = tiny.model(rope_parameters=LLAMA3)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"], scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_logits(model, tmp_path)


def test_gemma_as_published_with_a_vision_part(tmp_path):
    text = tiny.model("gemma3_text", rope_parameters=GEMMA_ROPE).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    for name in ("rope_parameters", "layer_types", "num_hidden_layers"):
        del text[name]
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "num_hidden_layers": 2}
    text |= {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "sliding_window_pattern": 2}
    tiny.edit_json(tmp_path / "config.json", text_config=text)
    ids = tiny.token_ids(100)
    actual = inferry.Generator(tmp_path, precision="fp32").logits(ids)
    np.testing.assert_allclose(actual, tiny.logits(model, ids), atol=2e-5)


def test_gemma_4_as_first_published(tmp_path):
    """With other parts than text, and with the settings that `per_layer_config` has replaced."""
    settings = VARIANTS["gemma4_text experts"]
    model = tiny.model("gemma4_text", **settings)
    tiny.save_as_text_part(model, tmp_path, "gemma4", "audio_tower.", "embed_vision.")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    text |= {"global_head_dim": 40, "use_bidirectional_attention": "vision", **settings}
    tiny.edit_json(tmp_path / "config.json", text_config=text)
    check_logits(model, tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_qwen_as_published_with_a_vision_part(kind, tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1]}
    model = tiny.model(f"{kind}_text", rope_parameters=rotary)
    tiny.save_as_text_part(model, tmp_path, kind, "visual.")
    check_logits(model, tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_that_were_saved_stacked(kind, tmp_path):
    model = tiny.model(kind)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    check_logits(model, tmp_path)


def test_gpt_oss_keeps_its_mxfp4(tmp_path):
    model = tiny.model("gpt_oss", hidden_size=96, intermediate_size=64)
    tensors, rng = {}, torch.Generator().manual_seed(0)
    for name, parameter in model.state_dict().items():
        if name.endswith("_proj"):
            experts, inputs, outputs = parameter.shape
            shape, options = (
                (experts, outputs, inputs // 32),
                {"generator": rng, "dtype": torch.uint8},
            )
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **options)
            scales = tensors[f"{name}_scales"] = torch.randint(119, 123, shape, **options)
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            tensors[name] = parameter
    model.config.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    check_logits(model, tmp_path)
    kept, ids = inferry.Generator(tmp_path), tiny.token_ids(100)
    assert "quantization='MXFP4'" in repr(kept)
    assert np.median(list(map(tiny.mean_kl, tiny.logits(model, ids), kept.logits(ids)))) < 2e-3


def test_longrope_ends_the_context_where_its_frequencies_would_change(tmp_path):
    tiny.model("phi3", **VARIANTS["phi3 longrope"]).save_pretrained(tmp_path)
    assert "context_tokens=160" in repr(inferry.Generator(tmp_path))


@pytest.mark.parametrize("name", [tiny.SMOLLM, tiny.GPT2])
def test_real_weights_on_prose(name):
    ids = transformers.AutoTokenizer.from_pretrained(name)(tiny.PROSE).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = tiny.logits(model, ids)
    for precision in accuracy.PRECISIONS:
        actual = inferry.Generator(name, precision=precision).logits(tiny.PROSE)
        accuracy.check(name, precision, tiny.mean_kl(expected, actual))
        # KL is blind to a shift, and GPT-2's logits have one of 100.
        assert np.abs(actual - expected).mean() < (10 if precision == "int4" else 2)


def test_an_8_bit_cache_is_small_and_close():
    usual, narrow = (inferry.Generator(tiny.SMOLLM, cache_precision=x) for x in (None, "int8"))
    sizes = [each._model._loaded.executor.page_bytes.full for each in (usual, narrow)]
    assert sizes[1] < 0.55 * sizes[0]
    assert 0 < tiny.mean_kl(usual.logits(tiny.PROSE), narrow.logits(tiny.PROSE)) < 2e-3
    with pytest.raises(inferry.LoadError, match="cache_precision must be one of bf16, int8, fp32"):
        inferry.Generator(tiny.SMOLLM, cache_precision="int4")
