"""GGUF files of tiny models, laid out as llama.cpp's converter does, by the `gguf` package."""

import json

import gguf
import numpy as np
import tiny
import torch
from gguf import GGMLQuantizationType as Type

from inferry.engine.gguf.blocks import BLOCK_TYPES

# A row must be whole blocks, and the largest have 256 weights.
LLAMA_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
GPT2_SIZES = {"n_embd": 256, "n_head": 4, "n_inner": 512}


def model(kind="llama", **settings):
    made = tiny.model(kind, **(GPT2_SIZES if kind == "gpt2" else LLAMA_SIZES), **settings)
    with torch.no_grad():
        for parameter in made.parameters():
            parameter *= 0.4 if parameter.ndim == 2 else 1
    return made


def quantized(weights, kind, rng):
    """The package can't quantize to the K and IQ types. They get random blocks of a like size."""
    try:
        return gguf.quantize(weights, kind)
    except NotImplementedError:
        content = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(weights.shape, kind), "u1")
    blocks = content.view(BLOCK_TYPES[kind].layout)
    blocks["d"] = rng.uniform(0.5, 1, blocks.shape)
    if has_minimums := "m" in blocks.dtype.names:
        blocks["m"] = 0
        mean = gguf.dequantize(content, kind).mean()
        blocks["m"] = 1
        blocks["m"] = mean / (mean - gguf.dequantize(content, kind).mean())
    factor = weights.std() / gguf.dequantize(content, kind).std()
    for field in "dm" if has_minimums else "d":
        blocks[field] *= factor
    return content


def save(made, file, type_of=lambda name: "F32", edit=lambda writer: None, **splitting):
    """Gives the first file. The model is left with the weights that it holds."""
    kind, rng = made.config.model_type, np.random.default_rng(0)
    writer = gguf.GGUFWriter(file, kind, **splitting)
    _describe(made.config, writer)
    _describe_tokenizer(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], made.config.num_hidden_layers)
    for own, parameter in made.named_parameters():
        name, values = names.get_name(own, (".weight", ".bias")), parameter.detach().numpy()
        values = values.T if kind == "gpt2" and ".c_" in own else values
        rows = np.arange(len(values))
        if kind in ("llama", "granite") and ("q_proj" in own or "k_proj" in own):
            rows = rows.reshape(-1, 2, made.config.head_dim // 2).swapaxes(1, 2).ravel()
        stored = Type[type_of(name)] if values.ndim == 2 else Type.F32
        content = quantized(np.ascontiguousarray(values[rows]), stored, rng)
        values[rows] = gguf.dequantize(content, stored)
        writer.add_tensor(name, content, raw_dtype=stored)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(file)[0]


def _describe(config, writer):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rotary = config.rope_parameters
    writer.add_rope_freq_base(rotary["rope_theta"])
    if config.model_type == "granite":
        writer.add_head_count_kv([config.num_key_value_heads] * config.num_hidden_layers)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "qwen3":
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if rotary["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
    if rotary["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])


def _describe_tokenizer(writer):
    described = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(described["vocab"], key=described["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges([" ".join(pair) for pair in described["merges"]])
    writer.add_eos_token_id(0)
    writer.add_chat_template(tiny.CHAT_TEMPLATE)
