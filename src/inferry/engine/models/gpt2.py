"""GPT-2."""

from functools import partial

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    config.expect(add_cross_attention=False, is_causal=True, pruned_heads={})
    hidden = config.size("n_embd", 768)
    inner = config.size("n_inner", 4 * hidden)
    head_width = config.share(hidden, "n_head", 12)
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    scale = head_width**-0.5 if config.get("scale_attn_weights", bool, True) else 1.0
    scales_by_layer = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    tied = config.get("tie_word_embeddings", bool, True)

    g = Graph(context=config.size("n_positions", 1024))
    embedding = weights.embedding("wte", config.size("vocab_size", 50257), hidden, tied=tied)
    h = g.embed(embedding)
    h = g.embed(weights.tensor("wpe.weight", g.context, hidden), by="position", added=h)

    for i in range(config.size("n_layer", 12)):
        layer = weights.under(f"h.{i}")
        dense = partial(layer.affine, bias=True, transposed=True)
        x = g.layer_norm(h, layer.affine("ln_1", hidden, bias=True), epsilon)
        q, k, v = g.linear(x, dense("attn.c_attn", 3 * hidden, hidden)).split(*[hidden] * 3)
        x = g.attention(q, k, v, head_width, scale=scale / (i + 1) if scales_by_layer else scale)
        h = g.linear(x, dense("attn.c_proj", hidden, hidden), residual=h)

        x = g.layer_norm(h, layer.affine("ln_2", hidden, bias=True), epsilon)
        x = g.linear(x, dense("mlp.c_fc", inner, hidden), activation=activation)
        h = g.linear(x, dense("mlp.c_proj", hidden, inner), residual=h)

    x = g.layer_norm(h, weights.affine("ln_f", hidden, bias=True), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g
