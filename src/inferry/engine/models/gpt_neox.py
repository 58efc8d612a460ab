"""GPT-NeoX and Pythia."""

from functools import partial

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    head_width = config.share(hidden, "num_attention_heads")
    epsilon = config.positive("layer_norm_eps", 1e-5)
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    bias, tied = (
        config.get("attention_bias", bool, True),
        config.get("tie_word_embeddings", bool, False),
    )
    is_parallel = config.get("use_parallel_residual", bool, True)
    config = config.with_defaults(rope_theta=config.positive("rotary_emb_base", 1e4))
    rotary = read_rotary(config, head_width, config.positive("rotary_pct", 0.25))

    g = Graph(rotary.context)
    g.has_large_keys = True  # with Pythia-70M's in bf16, the KL divergence is 0.07 and not 0.0004
    embedding = weights.embedding("embed_in", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i in range(config.size("num_hidden_layers")):
        part = partial(weights.under(f"layers.{i}").affine, bias=True)
        x = g.layer_norm(h, part("input_layernorm", hidden), epsilon)
        together = part("attention.query_key_value", 3 * hidden, hidden, bias=bias)
        q, k, v = g.project(x, *together.split_heads(head_width, 3))
        q, k = g.rotary(q, angles, head_width), g.rotary(k, angles, head_width)
        x = g.attention(q, k, v, head_width)
        attended = g.linear(x, part("attention.dense", hidden, hidden, bias=bias), residual=h)

        x = h if is_parallel else attended
        x = g.layer_norm(x, part("post_attention_layernorm", hidden), epsilon)
        x = g.linear(x, part("mlp.dense_h_to_4h", inner, hidden), activation=activation)
        h = g.linear(x, part("mlp.dense_4h_to_h", hidden, inner), residual=attended)

    x = g.layer_norm(h, weights.affine("final_layer_norm", hidden, bias=True), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g
