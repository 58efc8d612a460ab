"""Whisper. Each token of the encoder is fed four frames of a spectrogram, two after the last's."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import Output
from inferry.engine.operations import ACTIVATIONS, Value
from inferry.engine.weights import Affine, Weights

OUTPUTS = {"ForConditionalGeneration": Output.SPEECH}
SOURCE_TOKENS = 1500  # for 30 seconds
_EPSILON = 1e-5


def record(config: Config, weights: Weights) -> Graph:
    config.expect(max_source_positions=SOURCE_TOKENS, tie_word_embeddings=True)
    vocabulary, hidden = config.size("vocab_size", 51865), config.size("d_model", 384)
    if (length := config.size("max_target_positions", 448)) > SOURCE_TOKENS:
        config.refuse("max_target_positions")

    encoder, part = Graph(SOURCE_TOKENS), weights.under("encoder")
    h = _convolve(encoder, part, hidden, config.size("num_mel_bins", 80))
    positions = part.tensor("embed_positions.weight", SOURCE_TOKENS, hidden)
    h = encoder.embed(positions, by="position", added=h)
    source = _stack(encoder, h, config, weights, None)

    # A decoder's context must hold its source too, so its table of positions is filled out.
    g, part = Graph(SOURCE_TOKENS, encoder), weights.under("decoder")
    table = part.tensor("embed_tokens.weight", vocabulary, hidden)
    fill = partial(np.pad, pad_width=((0, SOURCE_TOKENS - length), (0, 0)))
    positions = part.tensor("embed_positions.weight", length, hidden)
    h = g.embed(positions.derived(fill, g.context, hidden), by="position", added=g.embed(table))
    g.head(_stack(g, h, config, weights, source), Affine(table))
    weights.ignore("proj_out.")
    return g


def _convolve(g: Graph, weights: Weights, hidden: int, bins: int) -> Value:
    """Two convolutions of width 3, as matrices. The second has a stride of 2.

    So a token computes the first for both of its own frames, and borrows one from the token before.
    """

    def flat(kernel: NDArray[np.float32], before: int = 0, after: int = 0) -> NDArray[np.float32]:
        return np.pad(kernel, ((0, 0), (0, 0), (before, after))).swapaxes(1, 2).reshape(hidden, -1)

    first = weights.affine("conv1", hidden, bins, 3, bias=True)
    second = weights.affine("conv2", hidden, hidden, 3, bias=True)
    even = Affine(first.weight.derived(partial(flat, after=1), hidden, 4 * bins), first.bias)
    odd = Affine(first.weight.derived(partial(flat, before=1), hidden, 4 * bins), first.bias)
    x = g.linear(g.input(4 * bins), even, odd, activation="gelu", is_sensitive=True)
    _, frames = g.unfold(x, 3).split(hidden, 3 * hidden)
    matrix = Affine(second.weight.derived(flat, hidden, 3 * hidden), second.bias)
    return g.linear(frames, matrix, activation="gelu", is_sensitive=True)


def _stack(g: Graph, h: Value, config: Config, weights: Weights, source: Value | None) -> Value:
    """The encoder, or the decoder if given the encoder's output."""
    side = "decoder" if source else "encoder"
    weights, hidden, inner = weights.under(side), h.width, config.size(f"{side}_ffn_dim", 1536)
    head_width = config.share(hidden, f"{side}_attention_heads", 6)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")

    def projection(block: Weights, name: str) -> Affine:
        return block.affine(f"{name}_proj", hidden, hidden, bias=name != "k")

    for i in range(config.size(f"{side}_layers", 4)):
        layer = weights.under(f"layers.{i}")
        part, own = partial(layer.affine, bias=True), partial(projection, layer.under("self_attn"))
        x = g.layer_norm(h, part("self_attn_layer_norm", hidden), _EPSILON)
        q, k, v = g.project(x, *map(own, "qkv"))
        x = g.attention(q, k, v, head_width, causal=source is not None)
        h = g.linear(x, own("out"), residual=h)

        if g.encoder and source:
            cross = partial(projection, layer.under("encoder_attn"))
            k, v = g.encoder.project(source, cross("k"), cross("v"))
            x = g.layer_norm(h, part("encoder_attn_layer_norm", hidden), _EPSILON)
            x = g.cross_attention(g.linear(x, cross("q")), k, v, head_width)
            h = g.linear(x, cross("out"), residual=h)

        x = g.layer_norm(h, part("final_layer_norm", hidden), _EPSILON)
        x = g.linear(x, part("fc1", inner, hidden), activation=activation)
        h = g.linear(x, part("fc2", hidden, inner), residual=h)
    return g.layer_norm(h, weights.affine("layer_norm", hidden, bias=True), _EPSILON)
