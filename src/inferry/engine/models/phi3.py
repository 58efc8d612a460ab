"""Phi-3 and Phi-4: Llama with its matrices saved together, and rotary on a part of each head."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.models.layers import Heads
from inferry.engine.operations import FeedForward
from inferry.engine.weights import Affine, Weights


def record(config: Config, weights: Weights) -> Graph:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    for name in ("rope_scaling", "rope_parameters"):  # early checkpoints called longrope yarn
        rope = Config(config.get(name, dict, {}), config.name)
        if "yarn" in (rope.fields.get("type"), rope.fields.get("rope_type")):
            config = Config({**config.fields, name: {**rope.fields, "rope_type": "longrope"}})
    variant = llama.Variant(
        projections=_projections,
        feed_forward=_feed_forward,
        windows=llama.one_window(config),
        rotated_share=1.0,
    )
    return llama.record(config, weights, variant)


def _projections(heads: Heads, layer: Weights) -> list[Affine]:
    return layer.affine("self_attn.qkv_proj", sum(heads.widths), heads.hidden).split(*heads.widths)


def _feed_forward(config: Config, layer: Weights) -> FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    gate, up = layer.affine("mlp.gate_up_proj", 2 * inner, hidden).split(inner, inner)
    return FeedForward(gate, up, layer.affine("mlp.down_proj", hidden, inner))
