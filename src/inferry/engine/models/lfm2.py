"""LFM2, most of whose layers have a short, gated convolution in place of attention."""

import math

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.layers import Heads
from inferry.engine.operations import FeedForward
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    config = config.renamed(tie_embedding="tie_word_embeddings").with_defaults(rope_theta=1e6)
    hidden, inner, heads = config.size("hidden_size"), _inner_width(config), Heads.of(config)
    taps, bias = config.size("conv_L_cache", 3), config.get("conv_bias", bool, False)
    epsilon, tied = config.positive("norm_eps", 1e-5), config.get("tie_embedding", bool, True)
    layers = range(config.size("num_hidden_layers"))
    attending = config.get("full_attn_idxs", list, list(layers))
    rotary = read_rotary(config, heads.width)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i, kind in enumerate(config.layer_types((i not in attending for i in layers), "conv")):
        layer = weights.under(f"layers.{i}")
        x = g.rms_norm(h, layer.affine("operator_norm", hidden), epsilon)
        if kind == "conv":
            together = g.linear(x, layer.affine("conv.in_proj", 3 * hidden, hidden, bias=bias))
            before, after, x = together.split(hidden, hidden, hidden)
            x = g.convolve(
                g.multiply(before, x), layer.convolution("conv.conv", hidden, taps, bias=bias)
            )
            x, out = g.multiply(after, x), layer.affine("conv.out_proj", hidden, hidden, bias=bias)
        else:
            q, k, v = g.project(x, *heads.projections(layer))
            q = g.rms_norm(q, layer.affine("self_attn.q_layernorm", heads.width), epsilon)
            k = g.rms_norm(k, layer.affine("self_attn.k_layernorm", heads.width), epsilon)
            q, k = g.rotary(q, angles, heads.width), g.rotary(k, angles, heads.width)
            x, out = g.attention(q, k, v, heads.width), heads.output(layer, "out_proj")
        h = g.linear(x, out, residual=h)

        x = g.rms_norm(h, layer.affine("ffn_norm", hidden), epsilon)
        gate, up = (layer.affine(f"feed_forward.{name}", inner, hidden) for name in ("w1", "w3"))
        down = layer.affine("feed_forward.w2", hidden, inner)
        h = g.feed_forward(x, FeedForward(gate, up, down), "silu", residual=h)

    x = g.rms_norm(h, weights.affine("embedding_norm", hidden), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g


def _inner_width(config: Config) -> int:
    width = config.renamed(block_ff_dim="intermediate_size").size("block_ff_dim")
    if not config.get("block_auto_adjust_ff_dim", bool, True):
        return width
    width, unit = 2 * width // 3, config.size("block_multiple_of", 256)
    factor = config.limit("block_ffn_dim_multiplier", 1.0)
    return unit * math.ceil(int(factor * width) / unit) if factor else width
