"""OLMo 2, which norms what each block adds, and its queries and keys across their heads."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.layers import Heads, read_feed_forward
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = Heads.of(config, has_bias=config.get("attention_bias", bool, False))
    epsilon = config.positive("rms_norm_eps", 1e-5)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    tied = config.get("tie_word_embeddings", bool, False)
    rotary = read_rotary(config, heads.width)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i in range(config.size("num_hidden_layers")):
        layer = weights.under(f"layers.{i}")
        q, k, v = g.project(h, *heads.projections(layer))
        q = g.rms_norm(q, layer.affine("self_attn.q_norm", q.width), epsilon)
        k = g.rms_norm(k, layer.affine("self_attn.k_norm", k.width), epsilon)
        q, k = g.rotary(q, angles, heads.width), g.rotary(k, angles, heads.width)
        x = g.linear(g.attention(q, k, v, heads.width), heads.output(layer))
        h = g.add(h, g.rms_norm(x, layer.affine("post_attention_layernorm", hidden), epsilon))

        x = g.feed_forward(h, read_feed_forward(layer.under("mlp"), hidden, inner), activation)
        h = g.add(h, g.rms_norm(x, layer.affine("post_feedforward_layernorm", hidden), epsilon))

    x = g.rms_norm(h, weights.affine("norm", hidden), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g
