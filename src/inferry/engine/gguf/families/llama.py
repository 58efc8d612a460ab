"""Llama, and the decoders that differ little from it."""

from inferry.engine.gguf.families.base import Family, Fields, FileTensor
from inferry.engine.gguf.tensors import swapped, with_axis
from inferry.engine.stored import Stored

DENSE = {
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
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}
EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}


class Decoder(Family):
    """One with Llama's names for its settings and its modules."""

    names = DENSE
    rotates_partly = False
    pairs_rows = False  # the two that rotate together are side by side, not half a head apart

    def fields(self) -> Fields:
        fields = {
            "intermediate_size": self.inner(),
            "head_dim": self.head_width,
            "num_key_value_heads": self.key_heads,
            "rms_norm_eps": self.settings.positive("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self.rotary(may_be_partial=self.rotates_partly),
            "attention_bias": self.has_in_layers("attn_output.bias"),
            "mlp_bias": self.has_in_layers("ffn_down.bias"),
        }
        if self.has_experts:
            if self.settings.get("expert_group_count", int, 0) > 1:
                self.settings.refuse("expert_group_count")
            self.settings.expect(expert_weights_norm=True)
            fields |= {
                "num_experts": self.settings.size("expert_count"),
                "num_experts_per_tok": self.size("expert_used_count"),
                "moe_intermediate_size": self.size("expert_feed_forward_length", self.inner()),
                "norm_topk_prob": True,
            }
        return fields

    @property
    def has_experts(self) -> bool:
        return self.settings.get("expert_count", int, 0) != 0

    def inner(self) -> int:
        """The width of a feed-forward layer."""
        is_sparse = self.has_experts and "feed_forward_length" not in self.settings.fields
        return self.size("expert_feed_forward_length" if is_sparse else "feed_forward_length")

    def restore(self, entry: FileTensor) -> Stored:
        if not self.pairs_rows or entry.module not in ("attn_q", "attn_k"):
            return entry.tensor
        heads = self.heads if entry.module == "attn_q" else self.key_heads
        self.check_size(entry, heads * self.head_width)
        return entry.tensor.take(swapped(self.head_width // 2, 2, repeats=heads))


class Llama(Decoder):
    """And Mistral and Mixtral."""

    model_type = "llama"
    names = DENSE | EXPERTS
    pairs_rows = True

    def fields(self) -> Fields:
        return super().fields() | ({"model_type": "mixtral"} if self.has_experts else {})


class Granite(Decoder):
    model_type = "granite"
    pairs_rows = True

    def fields(self) -> Fields:
        self.settings.expect(**{"rope.scaling.finetuned": True})  # false means no rotary at all
        multipliers = {
            "embedding_multiplier": "embedding_scale",
            "attention_multiplier": "attention.scale",
            "residual_multiplier": "residual_scale",
            "logits_scaling": "logit_scale",
        }
        return super().fields() | self.renamed(multipliers)


class SmolLm3(Decoder):
    model_type = "smollm3"
    pairs_rows = True

    def fields(self) -> Fields:
        key = "attention.rope_pattern"
        rotates = self.by_layer(key) if key in self.settings.fields else None
        return super().fields() | {"no_rope_layers": rotates}


class Qwen2(Decoder):
    model_type = "qwen2"


class Qwen3(Decoder):
    model_type = "qwen3"


class Qwen3Moe(Decoder):
    model_type = "qwen3_moe"
    names = DENSE | EXPERTS


class Olmo2(Decoder):
    model_type = "olmo2"

    def fields(self) -> Fields:
        self.settings.expect(**{"attention.sliding_window": 0})  # which OLMo 3 has
        return super().fields()


class Phi3(Decoder):
    model_type = "phi3"
    names = DENSE | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    rotates_partly = True

    def fields(self) -> Fields:
        return super().fields() | {"sliding_window": self.window}


class GptOss(Decoder):
    model_type = "gpt_oss"
    names = (
        DENSE
        | EXPERTS
        | {
            "ffn_gate_inp": "mlp.router",
            "attn_sinks.weight": "self_attn.sinks",
        }
    )

    def fields(self) -> Fields:
        fields = super().fields()
        rotary = {"truncate": False, **fields["rope_parameters"]}  # which older files leave out
        self.settings.expect(**{"rope.freq_base_swa": rotary["rope_theta"]})
        return fields | {
            "rope_parameters": rotary,
            "sliding_window": self.settings.size("attention.sliding_window"),
            "layer_types": self.layer_types(period=2),
        }


class Lfm2(Decoder):
    model_type = "lfm2"
    names = DENSE | {
        "token_embd_norm": "embedding_norm",  # which comes after the last layer
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    }

    @property
    def key_heads(self) -> int:
        return max(1, *self.by_layer("attention.head_count_kv"))

    def fields(self) -> Fields:
        self.settings.expect(**{"attention.sliding_window": 0})
        fields, key_heads = super().fields(), self.by_layer("attention.head_count_kv")
        return fields | {
            "layer_types": ["full_attention" if count else "conv" for count in key_heads],
            "norm_eps": fields["rms_norm_eps"],
            "conv_L_cache": self.settings.size("shortconv.l_cache"),
            "conv_bias": self.has_in_layers("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,
        }

    def restore(self, entry: FileTensor) -> Stored:
        is_filter = (entry.module, entry.suffix) == ("shortconv.conv", ".weight")
        return with_axis(entry.tensor, 1) if is_filter else entry.tensor
