"""Qwen3.5's text part, with experts or without. Most of its layers have the gated delta rule."""

import numpy as np

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.layers import Heads, Mixture, read_feed_forward
from inferry.engine.operations import ACTIVATIONS, Activation, Value
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Affine, Weights

_L2_EPSILON = 1e-6


def record(config: Config, weights: Weights) -> Graph:
    weights.ignore("visual.", "mtp.")  # the second guesses tokens ahead
    has_experts = "moe" in config.get("model_type", str)
    config = config.text_part().with_defaults(head_dim=256)
    hidden, epsilon = config.size("hidden_size"), config.positive("rms_norm_eps", 1e-6)
    heads = Heads.of(config, has_bias=config.get("attention_bias", bool, False))
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    mixture = Mixture.of(config, activation) if has_experts else None
    inner = config.size("shared_expert_intermediate_size" if mixture else "intermediate_size")
    tied = config.get("tie_word_embeddings", bool, False)
    layers, period = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
    kinds = config.layer_types(((i + 1) % period for i in range(layers)), "linear_attention")
    rotary = read_rotary(config, heads.width, 0.25)

    def norm(x: Value, owner: Weights, name: str, width: int = hidden) -> Value:
        return g.rms_norm(x, owner.offset_gain(name, width), epsilon)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i, kind in enumerate(kinds):
        layer = weights.under(f"layers.{i}")
        x = norm(h, layer, "input_layernorm")
        if kind == "linear_attention":
            x = _delta_net(g, x, config, layer.under("linear_attn"), activation, epsilon)
            h = g.linear(x, layer.affine("linear_attn.out_proj", hidden, x.width), residual=h)
        else:
            gated, *others = heads._replace(queries=2 * heads.queries).projections(layer)
            q, gate, k, v = g.project(x, *gated.split_heads(heads.width, 2), *others)
            q = g.rotary(norm(q, layer, "self_attn.q_norm", heads.width), angles, heads.width)
            k = g.rotary(norm(k, layer, "self_attn.k_norm", heads.width), angles, heads.width)
            x = g.multiply(gate, g.attention(q, k, v, heads.width), "sigmoid")
            h = g.linear(x, heads.output(layer), residual=h)

        x, mlp = norm(h, layer, "post_attention_layernorm"), layer.under("mlp")
        if mixture:
            shared = read_feed_forward(mlp.under("shared_expert"), hidden, inner)
            gate = g.linear(x, mlp.affine("shared_expert_gate", 1, hidden), is_sensitive=True)
            h = g.add(h, g.multiply(gate, g.feed_forward(x, shared, activation), "sigmoid"))
            h = mixture.add(g, x, mlp, residual=h)
        else:
            h = g.feed_forward(x, read_feed_forward(mlp, hidden, inner), activation, residual=h)

    g.head(norm(h, weights, "norm"), weights.head(embedding, tied=tied))
    return g


def _delta_net(
    g: Graph, x: Value, config: Config, module: Weights, activation: Activation, epsilon: float
) -> Value:
    width, value_width = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    heads, taps = config.size("linear_num_value_heads"), config.size("linear_conv_kernel_dim", 4)
    keys, values = config.size("linear_num_key_heads") * width, heads * value_width

    decaying = Affine(
        module.tensor("in_proj_a.weight", heads, x.width), module.tensor("dt_bias", heads)
    )
    decays, rates = g.project(
        x, decaying, module.affine("in_proj_b", heads, x.width), is_sensitive=True
    )
    together = module.affine("in_proj_qkv", 2 * keys + values, x.width)
    x, gate = g.project(x, together, module.affine("in_proj_z", values, x.width))
    x = g.convolve(x, module.convolution("conv1d", x.width, taps), activation)
    q, k, v = x.split(keys, keys, values)
    # Each key gets a length of 1, and each query that over the root of its width.
    q = g.rms_norm(q, Affine.constant(width, 1 / width), _L2_EPSILON / width)
    k = g.rms_norm(k, Affine.constant(width, width**-0.5), _L2_EPSILON / width)
    speeds = module.tensor("A_log", heads).derived(np.exp)
    x = g.delta_rule(q, k, v, width, decays=decays, rates=rates, speeds=speeds)
    return g.multiply(gate, g.rms_norm(x, module.affine("norm", value_width), epsilon), "silu")
