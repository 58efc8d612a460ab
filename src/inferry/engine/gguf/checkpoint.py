"""A GGUF file, under the names that transformers gives to settings and tensors."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from inferry.core.errors import LoadError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.gguf import vocabulary
from inferry.engine.gguf.container import Tensor, read_model
from inferry.engine.quantized import Quantized
from inferry.engine.stored import Stored


class _Family(NamedTuple):
    settings: dict[str, str]  # each field of a config, and its key after the architecture's name
    modules: dict[str, str]
    layer: str  # what stands for `blk`


_LLAMA = _Family(
    {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "max_position_embeddings": "context_length",
    },
    {
        "token_embd": "embed_tokens",
        "output_norm": "norm",
        "output": "lm_head",
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    },
    "layers",
)
_GPT2 = _Family(
    {
        "n_embd": "embedding_length",
        "n_inner": "feed_forward_length",
        "n_layer": "block_count",
        "n_head": "attention.head_count",
        "n_positions": "context_length",
    },
    {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "output": "lm_head",
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    },
    "h",
)
# Mistral's files say llama.
_FAMILIES = {**dict.fromkeys(["llama", "qwen2", "qwen3", "granite"], _LLAMA), "gpt2": _GPT2}
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROTARY_SCALING = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_DIVISORS = "rope_freqs.weight"
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        header = read_model(path)
        settings = {key: _for_all_layers(key, value) for key, value in header.settings.items()}
        self._tensors, self._settings = header.tensors, Config(settings, str(path))
        self._settings.expect(**{"general.type": "model"})  # not an adapter, nor a vision part
        self._family = self._settings.choice("general.architecture", _FAMILIES)
        self._kind = self._settings.get("general.architecture", str)

    @cached_property
    def config(self) -> Config:
        settings, key = self._settings, self._key
        settings.expect(
            **{key("expert_count"): 0, key("pooling_type"): 0, key("attention.causal"): True}
        )
        if "token_embd.weight" not in self._tensors:
            raise LoadError(f"{self.path} lacks token_embd.weight, so it is no whole model.")
        fields: dict[str, Any] = {
            name: settings.size(key(own)) for name, own in self._family.settings.items()
        }
        fields |= {
            "model_type": self._kind,
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in self._tensors,
        }
        if self._family is _GPT2:
            fields["layer_norm_epsilon"] = settings.positive(key("attention.layer_norm_epsilon"))
        else:
            fields |= self._llama_fields(fields["hidden_size"], fields["num_attention_heads"])
        if (layers := settings.size(key("block_count"))) > len(self._tensors):
            raise LoadError(f"{self.path} is damaged: it lacks the tensors for {layers} layers.")
        return Config(fields, str(self.path))

    def _llama_fields(self, hidden: int, heads: int) -> dict[str, Any]:
        settings, key = self._settings, self._key
        width = settings.size(key("attention.key_length"), hidden // heads)
        settings.expect(
            **{key("attention.value_length"): width, key("rope.dimension_count"): width}
        )
        kinds = {"none": "default", "linear": "linear", "yarn": "yarn"}
        rotary = self._renamed(_ROTARY_SCALING, key("rope.scaling"))
        usual = "linear" if rotary.get("factor") else "none"
        rotary["rope_type"] = settings.choice(key("rope.scaling.type"), kinds, usual)
        if divisors := self._tensors.get(_DIVISORS):
            if divisors.shape != (width // 2,):
                raise LoadError(f"{self.path} is damaged: {_DIVISORS} doesn't fit its heads.")
            rotary["divisors"] = widen(_stored(divisors).read()).tolist()
        settings.expect(**{key("rope.scaling.finetuned"): True} if self._kind == "granite" else {})
        return {
            **self._renamed(_MULTIPLIERS, self._kind),
            "head_dim": width,
            "num_key_value_heads": settings.size(key("attention.head_count_kv"), heads),
            "rms_norm_eps": settings.positive(key("attention.layer_norm_rms_epsilon")),
            "rope_theta": settings.positive(key("rope.freq_base"), 10000.0),
            "rope_parameters": rotary,
            "attention_bias": "blk.0.attn_output.bias" in self._tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self._tensors,
        }

    def tensors(self) -> dict[str, Stored]:
        return dict(self._translated(name) for name in self._tensors if name != _DIVISORS)

    def _translated(self, name: str) -> tuple[str, Stored]:
        tensor, family = self._tensors[name], self._family
        match = _TENSOR_NAME.fullmatch(name)
        if not match or match[2] not in family.modules:
            return name, _stored(tensor)  # which no architecture will use, and so is refused
        layer, module, part = match.groups()
        is_rotated = self._kind in ("llama", "granite") and module in ("attn_q", "attn_k")
        stored = _stored(tensor, self.config.size("head_dim") if is_rotated else 0)
        if family is _GPT2 and layer and len(tensor.shape) == 2:
            stored = stored.transposed()
        prefix = f"{family.layer}.{layer}." if layer else ""
        return f"{prefix}{family.modules[module]}.{part}", stored

    def settings(self, name: str) -> dict[str, Any]:
        if name == "tokenizer_config.json":
            return vocabulary.tokenizer_settings(self._settings)
        if name == "generation_config.json":
            ends = vocabulary.end_tokens(self._settings)
            return self._renamed(_SAMPLING, "general.sampling") | {"eos_token_id": ends}
        return {}

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        return vocabulary.assemble(self._settings)

    def _key(self, name: str) -> str:
        return f"{self._kind}.{name}"

    def _renamed(self, names: dict[str, str], prefix: str) -> dict[str, Any]:
        fields = self._settings.fields
        keys = {name: f"{prefix}.{own}" for name, own in names.items()}
        return {name: fields[key] for name, key in keys.items() if key in fields}


def _for_all_layers(key: str, value: Any) -> Any:
    """A number of heads may be given for each layer, even where all have the same."""
    is_listed = ".head_count" in key and isinstance(value, list)
    return value[0] if is_listed and value and value.count(value[0]) == len(value) else value


def _stored(tensor: Tensor, head_width: int = 0) -> Stored:
    """With `head_width`, the rows are those of Llama's queries or keys."""
    kind, shape = tensor.type, tensor.shape
    if len(shape) == 1 and kind.coding:
        return Stored(shape, kind.name, partial(np.empty, 0))  # refused by its type, if it is used
    row = (*shape[1:-1], shape[-1] // kind.weights) if shape[1:] else ()
    read: Callable[[int, int], NDArray[Any]] = partial(
        tensor.file.read_rows, tensor.offset, row, kind.layout
    )
    if head_width:
        read = partial(_in_halves, read, head_width)
    if not kind.coding:
        return Stored.by_rows(shape, kind.name, read)
    quantized = Quantized(kind.coding, lambda begin, end: kind.coded(read(begin, end)))
    return Stored.by_rows(shape, kind.name, quantized.dequantize, quantized)


def _in_halves(
    read: Callable[[int, int], NDArray[Any]], width: int, begin: int, end: int
) -> NDArray[Any]:
    """GGUF puts the two rows that rotate together side by side, and not half a head apart."""
    first = begin - begin % width
    head, row = np.divmod(np.arange(begin - first, end - first), width)
    half, pair = np.divmod(row, width // 2)
    rows: NDArray[Any] = read(first, end + -end % width)[head * width + 2 * pair + half]
    return rows
