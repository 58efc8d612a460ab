"""OLMo 2, which norms what each block adds, and its queries and keys across their heads."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_width = config.size("head_dim", hidden // heads)
    q_width, kv_width = heads * head_width, config.size("num_key_value_heads", heads) * head_width
    epsilon = config.positive("rms_norm_eps", 1e-5)
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    bias, tied = (
        config.get("attention_bias", bool, False),
        config.get("tie_word_embeddings", bool, False),
    )
    rotary = read_rotary(config, head_width)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i in range(config.size("num_hidden_layers")):
        layer = weights.under(f"layers.{i}")
        projections = llama.read_projections(config, layer, q_width, kv_width)
        q, k, v = g.linear(h, *projections).split(q_width, kv_width, kv_width)
        q = g.rms_norm(q, layer.affine("self_attn.q_norm", q_width), epsilon)
        k = g.rms_norm(k, layer.affine("self_attn.k_norm", kv_width), epsilon)
        q, k = g.rotary(q, angles, head_width), g.rotary(k, angles, head_width)
        x = g.attention(q, k, v, head_width)
        x = g.linear(x, layer.affine("self_attn.o_proj", hidden, q_width, bias=bias))
        h = g.add(h, g.rms_norm(x, layer.affine("post_attention_layernorm", hidden), epsilon))

        gate, up, down = llama.read_feed_forward(config, layer)
        x = g.linear(g.linear(h, up, gate=gate, activation=activation), down)
        h = g.add(h, g.rms_norm(x, layer.affine("post_feedforward_layernorm", hidden), epsilon))

    x = g.rms_norm(h, weights.affine("norm", hidden), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g
