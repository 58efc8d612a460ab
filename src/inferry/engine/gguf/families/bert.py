"""BERT, nomic and ModernBERT, as embedding models."""

from typing import ClassVar

from inferry.engine.gguf.families.base import Family, Fields, FileTensor, Names
from inferry.engine.gguf.tensors import as_matrix
from inferry.engine.stored import Stored

_EMBEDDINGS = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
}


class _Encoder(Family):
    is_causal = False

    def fields(self) -> Fields:
        return {
            "intermediate_size": self.size("feed_forward_length"),
            "layer_norm_eps": self.settings.positive("attention.layer_norm_epsilon"),
        }

    def restore(self, entry: FileTensor) -> Stored:
        return as_matrix(entry.tensor) if entry.module == "token_types" else entry.tensor


class Bert(_Encoder):
    model_type = "bert"
    layer_name = "encoder.layer"
    names = _EMBEDDINGS | {
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def fields(self) -> Fields:
        return super().fields() | {"type_vocab_size": self.rows("token_types.weight")}


class NomicBert(_Encoder):
    model_type = "nomic_bert"
    layer_name = "encoder.layers"
    names = _EMBEDDINGS | {
        "token_embd_norm": "emb_ln",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        "ffn_up": "mlp.fc11",
        "ffn_gate": "mlp.fc12",
        "ffn_down": "mlp.fc2",
        "layer_output_norm": "norm2",
    }

    def fields(self) -> Fields:
        types = self.rows("token_types.weight")
        return super().fields() | {"type_vocab_size": types, "rope_parameters": self.rotary()}


class ModernBert(_Encoder):
    model_type = "modernbert"
    names: ClassVar[Names] = {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    }

    def fields(self) -> Fields:
        fields = super().fields()
        return fields | {
            "norm_eps": fields["layer_norm_eps"],
            "hidden_activation": self.settings.get("hidden_activation", str, "gelu"),
            "layer_types": self.layer_types(period=3, full=0),
            "local_attention": self.window,
            "rope_parameters": self.rotary_by_layer_type(),
        }
