"""GPT-2 and GPT-NeoX."""

from typing import ClassVar

from inferry.engine.gguf.families.base import Family, Fields, FileTensor, Names
from inferry.engine.gguf.tensors import swapped
from inferry.engine.stored import Stored


class Gpt2(Family):
    model_type = "gpt2"
    layer_name = "h"
    names: ClassVar[Names] = {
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
    }

    def fields(self) -> Fields:
        return {
            "n_embd": self.hidden,
            "n_inner": self.size("feed_forward_length"),
            "n_layer": self.layers,
            "n_head": self.heads,
            "n_positions": self.settings.size("context_length"),
            "layer_norm_epsilon": self.settings.positive("attention.layer_norm_epsilon"),
        }

    def restore(self, entry: FileTensor) -> Stored:
        is_linear = entry.layer is not None and len(entry.tensor.shape) == 2
        return entry.tensor.transposed() if is_linear else entry.tensor


class GptNeoX(Family):
    model_type = "gpt_neox"
    names: ClassVar[Names] = {
        "token_embd": "embed_in",
        "output_norm": "final_layer_norm",
        "output": "embed_out",
        "attn_norm": "input_layernorm",
        "attn_qkv": "attention.query_key_value",
        "attn_output": "attention.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }

    def fields(self) -> Fields:
        return {
            "intermediate_size": self.size("feed_forward_length"),
            "layer_norm_eps": self.settings.positive("attention.layer_norm_epsilon"),
            "use_parallel_residual": self.settings.get("use_parallel_residual", bool),
            "attention_bias": self.has_in_layers("attn_output.bias"),
            "rope_parameters": self.rotary(may_be_partial=True),
        }

    def restore(self, entry: FileTensor) -> Stored:
        """A file has all the queries first. transformers has each beside its key and its value."""
        if entry.module != "attn_qkv":
            return entry.tensor
        self.check_size(entry, 3 * self.heads * self.head_width)
        return entry.tensor.take(swapped(3, self.heads, self.head_width))
