"""GPT-J, whose attention and feed-forward blocks work side by side on the same input."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.rotary import plain_frequencies
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    config.expect(is_causal=True)
    hidden = config.size("n_embd", 4096)
    inner = config.size("n_inner", 4 * hidden)
    head_width = config.share(hidden, "n_head", 16)
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    tied = config.get("tie_word_embeddings", bool, False)
    rotated = config.size("rotary_dim", 64)
    if rotated % 2 or rotated > head_width:
        config.refuse("rotary_dim", f"It must be even, and at most a head's {head_width} values.")

    g = Graph(context=config.size("n_positions", 2048))
    embedding = weights.embedding("wte", config.size("vocab_size", 50400), hidden, tied=tied)
    h = g.embed(embedding)
    angles = g.angles(plain_frequencies(rotated).tolist())

    for i in range(config.size("n_layer", 28)):
        layer = weights.under(f"h.{i}")
        x = g.layer_norm(h, layer.affine("ln_1", hidden, bias=True), epsilon)

        projections = (layer.affine(f"attn.{part}_proj", hidden, hidden) for part in "qkv")
        q, k, v = g.linear(x, *projections).split(*[hidden] * 3)
        q = g.rotary(q, angles, head_width, interleaved=True)
        k = g.rotary(k, angles, head_width, interleaved=True)
        y = g.attention(q, k, v, head_width)
        h = g.linear(y, layer.affine("attn.out_proj", hidden, hidden), residual=h)

        y = g.linear(x, layer.affine("mlp.fc_in", inner, hidden, bias=True), activation=activation)
        h = g.linear(y, layer.affine("mlp.fc_out", hidden, inner, bias=True), residual=h)

    x = g.layer_norm(h, weights.affine("ln_f", hidden, bias=True), epsilon)
    g.head(x, weights.head(embedding, tied=tied, bias=True))
    return g
