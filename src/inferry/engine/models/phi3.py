"""Phi-3 and Phi-4: Llama with its matrices saved together, and rotary on a part of each head."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.weights import Affine, Weights


def record(config: Config, weights: Weights) -> Graph:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    for name in ("rope_scaling", "rope_parameters"):  # early checkpoints called longrope yarn
        rope = Config(config.get(name, dict, {}), config.name)
        if "yarn" in (rope.fields.get("type"), rope.fields.get("rope_type")):
            config = Config({**config.fields, name: {**rope.fields, "rope_type": "longrope"}})
    window = config.size("sliding_window") if config.fields.get("sliding_window") else None
    variant = llama.Variant(
        projections=_projections,
        feed_forward=_feed_forward,
        windows=[window] * config.size("num_hidden_layers"),
        rotated_share=1.0,
    )
    return llama.record(config, weights, variant)


def _projections(config: Config, layer: Weights, q_width: int, kv_width: int) -> list[Affine]:
    together = layer.affine(
        "self_attn.qkv_proj", q_width + 2 * kv_width, config.size("hidden_size")
    )
    return together.split(q_width, kv_width, kv_width)


def _feed_forward(config: Config, layer: Weights) -> llama.FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    gate, up = layer.affine("mlp.gate_up_proj", 2 * inner, hidden).split(inner, inner)
    return llama.FeedForward(gate, up, layer.affine("mlp.down_proj", hidden, inner))
