"""Gemma 2, 3 and 4, and EmbeddingGemma. A file has only the text part of a multimodal one."""

from functools import cached_property
from typing import ClassVar

from inferry.engine.gguf.families.base import Fields, FileTensor
from inferry.engine.gguf.families.llama import DENSE, Decoder
from inferry.engine.gguf.tensors import less_one
from inferry.engine.stored import Stored


class _Gemma(Decoder):
    names = DENSE | {"ffn_norm": "pre_feedforward_layernorm"}
    period = 6  # of its full layers

    def fields(self) -> Fields:
        return super().fields() | {
            "layer_types": self.layer_types(self.period),
            "sliding_window": self.window,
            **self.renamed({"final_logit_softcapping": "final_logit_softcapping"}),
        }


class _OffsetGemma(_Gemma):
    """Those before Gemma 4, whose norms multiply by one plus their weights."""

    layers_of_27b: ClassVar[int]

    def fields(self) -> Fields:
        # The 27B models scale their queries in a way of their own, which no file records.
        is_27b = self.layers == self.layers_of_27b
        scalar = self.hidden // self.heads if is_27b else self.head_width
        cap = self.renamed({"attn_logit_softcapping": "attn_logit_softcapping"})
        return super().fields() | cap | {"query_pre_attn_scalar": scalar}

    def restore(self, entry: FileTensor) -> Stored:
        return less_one(entry.tensor) if entry.module.endswith("norm") else entry.tensor


class Gemma2(_OffsetGemma):
    model_type = "gemma2"
    period, layers_of_27b = 2, 46

    def fields(self) -> Fields:
        fields = super().fields()
        self.settings.expect(**{"rope.freq_base_swa": fields["rope_parameters"]["rope_theta"]})
        return fields | {"sliding_window": self.settings.size("attention.sliding_window")}


class Gemma3(_OffsetGemma):
    model_type = "gemma3_text"
    layers_of_27b = 62

    def fields(self) -> Fields:
        return super().fields() | {"rope_parameters": self.rotary_by_layer_type()}


class EmbeddingGemma(Gemma3):
    is_causal = False
    dense_layers = "dense_2.weight", "dense_3.weight"

    def fields(self) -> Fields:
        return super().fields() | {"use_bidirectional_attention": True}


class Gemma4(_Gemma):
    model_type = "gemma4_text"
    names = _Gemma.names | {
        "layer_output_scale.weight": "layer_scalar",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_exps": "experts.{}.gate_proj",
        "ffn_up_exps": "experts.{}.up_proj",
        "ffn_down_exps": "experts.{}.down_proj",
    }

    @property
    def key_heads(self) -> int:
        return self._attention[0]["num_key_value_heads"]

    def inner(self) -> int:
        return self.by_layer("feed_forward_length")[0]

    def fields(self) -> Fields:
        settings, fields = self.settings, super().fields()
        kinds = fields["layer_types"]
        if kinds[-1] != "full_attention":
            self.damaged("its last layer has a sliding window")
        full = f"blk.{kinds.index('full_attention')}"
        width = settings.get("embedding_length_per_layer_input", int, 0)
        return fields | {
            "rope_parameters": self.rotary_by_layer_type(),
            "per_layer_config": {str(i): own for i, own in enumerate(self._attention)},
            "num_kv_shared_layers": settings.get("attention.shared_kv_layers", int, 0),
            "attention_k_eq_v": not any(self.has(f"{full}.attn_{x}.weight") for x in ("v", "qkv")),
            "use_double_wide_mlp": self.by_layer("feed_forward_length")[-1] != self.inner(),
            "enable_moe_block": self.has_experts,
            "hidden_size_per_layer_input": width,
            "vocab_size_per_layer_input": width and self.rows("per_layer_token_embd.weight"),
        }

    def projection_widths(self, layer: int) -> dict[str, int]:
        own = self._attention[layer]
        keys = own["num_key_value_heads"] * own["head_dim"]
        return {"attn_q": self.heads * own["head_dim"], "attn_k": keys, "attn_v": keys}

    @cached_property
    def _attention(self) -> list[dict[str, int]]:
        """Each layer's sizes."""
        width = self.settings.size("attention.key_length_swa")
        self.settings.expect(
            **{"attention.value_length_swa": width, "rope.dimension_count_swa": width}
        )
        widths = {"full_attention": self.head_width, "sliding_attention": width}
        counts = self.by_layer("attention.head_count_kv", self.heads)
        return [
            {"head_dim": widths[kind], "num_key_value_heads": count}
            for kind, count in zip(self.layer_types(self.period), counts, strict=True)
        ]
