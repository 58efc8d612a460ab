"""GGUF files of tiny models, laid out as llama.cpp's converter does, by the `gguf` package."""

import json
import re
from itertools import product

import gguf
import numpy as np
import tiny
import torch
from gguf import GGMLQuantizationType as Type

from inferry.engine.gguf.blocks import BLOCK_TYPES

# A row must be whole blocks, and the largest have 256 weights.
LLAMA_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
GPT2_SIZES = {"n_embd": 256, "n_head": 4, "n_inner": 512}
_STAYS_FLOAT = re.compile("conv1d|conv.conv|ffn_gate_inp|token_types|position_embd")
_ARCHITECTURES = {"mixtral": "llama", "gpt_oss": "gpt-oss"}
_ARCHITECTURES |= {"modernbert": "modern-bert", "nomic_bert": "nomic-bert"}
# The converter names these by itself.
_UNMAPPED = {
    "self_attn.sinks": "blk.{}.attn_sinks.weight",
    "layer_scalar": "blk.{}.layer_output_scale.weight",
    "router.scale": "blk.{}.ffn_gate_inp.scale",
    "router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "dt_bias": "blk.{}.ssm_dt.bias",
}
# transformers saves nomic's modules under other names than it gives them in memory.
_NOMIC = {"post_attention_layernorm": "attn_output_norm", "post_mlp_layernorm": "layer_output_norm"}
_NOMIC |= {f"{x}_proj": f"attn_{x}" for x in "qkv"}
# Each key, after the architecture's name, and the fields of a config that it may come from.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window local_attention",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def model(kind="llama", head="ForCausalLM", **settings):
    made = tiny.model(kind, head, **(GPT2_SIZES if kind == "gpt2" else LLAMA_SIZES) | settings)
    with torch.no_grad():
        for parameter in made.parameters():
            parameter *= 0.4 if parameter.ndim >= 2 else 1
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


def save(made, file, type_of=lambda name: "F32", edit=lambda writer: None, fused=(), **splitting):
    """Gives the first file. The model is left with the weights that it holds.

    `fused` has the modules of a layer to join, each under its new name.
    """
    config, rng = made.config, np.random.default_rng(0)
    kind = _architecture(config)
    writer = gguf.GGUFWriter(file, kind, **splitting)
    for key, value in _settings(config, kind).items():
        value_type = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{kind}.{key}", value, value_type)
    _describe_tokenizer(writer)
    tensors = {name: (np.float32(x), Type.F32) for name, x in _rotary_tensors(config, kind).items()}
    for name, values in _parameters(made, kind):
        places = _places(name, values.shape, config, kind)
        is_matrix = values.ndim > 1 and name.endswith("weight") and not _STAYS_FLOAT.search(name)
        stored = Type[type_of(name)] if is_matrix else Type.F32
        content = quantized(np.ascontiguousarray(values[places]), stored, rng)
        values[places] = gguf.dequantize(content, stored)
        tensors[name] = _converted(name, content, kind), stored
    for layer, (whole, parts) in product(range(config.num_hidden_layers), dict(fused).items()):
        names = [f"blk.{layer}.{part}.weight" for part in parts]
        if tensors.keys() >= {*names}:
            contents, types = zip(*map(tensors.pop, names), strict=True)
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(contents, axis=-2), types[0]
    for name, (content, stored) in tensors.items():
        writer.add_tensor(name, content, raw_dtype=stored)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(file)[0]


def _architecture(config):
    if getattr(config, "use_bidirectional_attention", False):
        return "gemma-embedding"
    plain = config.model_type.removesuffix("_text").replace("_", "")
    return _ARCHITECTURES.get(config.model_type, plain)


def _parameters(made, kind):
    """Each one's name in a file, and a view of its values."""
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.get_tensor_name_map(number, made.config.num_hidden_layers)
    scalars = [(name, x) for name, x in made.named_buffers() if name.endswith("layer_scalar")]
    for own, parameter in [*made.named_parameters(), *scalars]:
        values, layer = parameter.detach().numpy(), re.search(r"\d+|$", own)[0]
        if match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", own):
            values = values.swapaxes(1, 2) if kind == "gpt-oss" and not match[2] else values
            halves = [values[:, ::2], values[:, 1::2]] if kind == "gpt-oss" else _halves(values)
            views = {"down": values} if match[1] == "down" else {"gate": halves[0], "up": halves[1]}
            for part, view in views.items():
                yield f"blk.{layer}.ffn_{part}_exps.{'bias' if match[2] else 'weight'}", view
        elif ending := next(filter(own.endswith, _UNMAPPED), None):
            yield _UNMAPPED[ending].format(layer), values
        elif kind == "nomic-bert" and (module := _NOMIC.get(own.split(".")[-2])):
            yield f"blk.{layer}.{module}.{own.split('.')[-1]}", values
        elif not own.startswith("pooler."):
            known = (names.get_name(x + own, (".weight", ".bias")) for x in ("", "model."))
            yield next(filter(None, known), own), values.T if ".c_" in own else values


def _halves(stack):
    return stack[:, : stack.shape[1] // 2], stack[:, stack.shape[1] // 2 :]


def _places(name, shape, config, kind):
    """The index that puts a tensor's rows or columns in a file's order."""
    module, rows = name.split(".")[2 if name.startswith("blk") else 0], np.arange(shape[0])
    if kind in ("llama", "granite", "smollm3") and module in ("attn_q", "attn_k"):
        return rows.reshape(-1, 2, _head_width(config) // 2).swapaxes(1, 2).ravel()
    if kind == "gptneox" and module == "attn_qkv":
        return rows.reshape(-1, 3, _head_width(config)).swapaxes(0, 1).ravel()
    if kind.startswith("qwen35"):
        heads, width = config.linear_num_value_heads, config.linear_value_head_dim
        turns = np.arange(heads).reshape(config.linear_num_key_heads, -1).T.ravel()
        values = np.arange(heads * width).reshape(heads, width)[turns].ravel()
        if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return turns
        if module in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            return np.r_[rows[: -len(values)], rows[-len(values) :][values]]
        if module == "ssm_out":
            return np.s_[:, values]
    return rows


def _converted(name, content, kind):
    if name.endswith("ssm_a"):
        return -np.exp(content)
    if content.ndim > 1 and 1 in content.shape:
        return content.squeeze()
    has_offsets = kind.startswith(("gemma", "qwen35")) and kind != "gemma4"
    is_norm = name.endswith("norm.weight") and "ssm" not in name
    return content + 1 if has_offsets and is_norm else content


def _head_width(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rotary_tensors(config, kind):
    rotary = getattr(config, "rope_parameters", {})
    if kind == "gemma4":
        pairs = config.per_layer_config[-1].head_dim // 2
        turning = int(pairs * rotary["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": [1] * turning + [1e30] * (pairs - turning)}
    lengths = ("short", "long") if "short_factor" in rotary else ()
    return {f"rope_factors_{length}.weight": rotary[f"{length}_factor"] for length in lengths}


def _settings(config, kind):
    fields = config.to_dict()
    fields |= {name: getattr(config, name) for name in config.attribute_map if name not in fields}
    settings = {
        key: fields[name]
        for key, names in _SETTINGS.items()
        for name in names.split()
        if fields.get(name) is not None
    }
    if kind == "granite":
        settings["attention.head_count_kv"] = [
            config.num_key_value_heads
        ] * config.num_hidden_layers
    elif kind == "lfm2":
        counts = [0 if x == "conv" else config.num_key_value_heads for x in config.layer_types]
        settings["attention.head_count_kv"] = counts
    elif kind == "smollm3":
        settings["attention.rope_pattern"] = [bool(x) for x in config.no_rope_layers]
    elif kind == "gemma4":
        settings |= _gemma4_settings(config)
    elif kind.startswith("qwen35"):
        settings["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        if config.num_hidden_layers < 4:  # else the file implies them
            recurs = [layer == "linear_attention" for layer in config.layer_types]
            settings["attention.recurrent_layers"] = recurs
    return settings | _rotary_settings(config, fields.get("rope_parameters"))


def _gemma4_settings(config):
    layers = [config.per_layer_config[i] for i in range(config.num_hidden_layers)]
    first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    inner = [config.intermediate_size * (1 + (i >= first_wide)) for i in range(len(layers))]
    return {
        "feed_forward_length": inner,
        "attention.sliding_window_pattern": [x == "sliding_attention" for x in config.layer_types],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.value_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
    }


def _rotary_settings(config, rotary):
    if not rotary:
        return {}
    if "full_attention" in rotary:
        sliding = {"rope.freq_base_swa": rotary["sliding_attention"]["rope_theta"]}
        return _rotary_settings(config, rotary["full_attention"]) | sliding
    settings, scaling = {"rope.freq_base": float(rotary["rope_theta"])}, rotary["rope_type"]
    if scaling != "proportional" and (share := rotary.get("partial_rotary_factor")):
        settings["rope.dimension_count"] = int(share * _head_width(config))
    if scaling in ("linear", "yarn"):
        settings |= {"rope.scaling.type": scaling, "rope.scaling.factor": rotary["factor"]}
    if scaling in ("yarn", "longrope"):
        trained = rotary["original_max_position_embeddings"]
        settings["rope.scaling.original_context_length"] = trained
    if scaling == "longrope":
        settings["rope.scaling.attn_factor"] = rotary["attention_factor"]
    return settings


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
