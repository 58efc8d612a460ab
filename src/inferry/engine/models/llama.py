"""Llama, and its close relatives: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.layers import Heads, Mixture, read_feed_forward
from inferry.engine.operations import ACTIVATIONS, FeedForward
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Affine, Weights


class Multipliers(NamedTuple):
    embedding: float = 1
    attention: float | None = None  # by default, one over the root of a head's width
    residual: float = 1  # on what each block adds to the hidden state
    logits: float = 1


def _feed_forward(config: Config, layer: Weights) -> FeedForward:
    may_have_bias = config.get("model_type", str) in ("llama", "granite", "smollm3")
    sizes = config.size("hidden_size"), config.size("intermediate_size")
    bias = may_have_bias and config.get("mlp_bias", bool, False)
    return read_feed_forward(layer.under("mlp"), *sizes, bias)


class Variant(NamedTuple):
    """How a family differs from Llama."""

    multipliers: Multipliers = Multipliers()
    projections: Callable[[Heads, Weights], list[Affine]] = Heads.projections
    feed_forward: Callable[[Config, Weights], FeedForward] = _feed_forward
    mixture: Mixture | None = None
    dense_layers: Container[int] = ()  # which have no experts even so
    windows: Sequence[int | None] = ()  # of each layer
    rotated_share: float | None = None  # as `read_rotary` takes it
    unrotated_layers: Container[int] = ()
    has_sinks: bool = False


def record(config: Config, weights: Weights, variant: Variant = Variant()) -> Graph:  # noqa: B008
    config.expect(rope_interleaved=False, is_causal=True)
    multipliers = variant.multipliers
    family, hidden = config.get("model_type", str), config.size("hidden_size")
    if family == "qwen3":
        config = config.with_defaults(head_dim=128)
    may_have_bias = family not in ("mistral", "mixtral", "qwen2", "phi3")
    heads = Heads.of(config, has_bias=may_have_bias and config.get("attention_bias", bool, False))
    inputs = heads._replace(has_bias=True) if family == "qwen2" else heads
    # The hidden state is kept divided by the residual multiplier, which only an epsilon can tell.
    epsilon = config.positive("rms_norm_eps", 1e-6) / multipliers.residual**2
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    tied = config.get("tie_word_embeddings", bool, False)
    rotary = read_rotary(config, heads.width, variant.rotated_share)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding, scale=multipliers.embedding / multipliers.residual)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i, window in enumerate(variant.windows or _windows(config, family)):
        layer = weights.under(f"layers.{i}")
        x = g.rms_norm(h, layer.affine("input_layernorm", hidden), epsilon)
        q, k, v = g.project(x, *variant.projections(inputs, layer))
        if family.startswith("qwen3"):
            q = g.rms_norm(q, layer.affine("self_attn.q_norm", heads.width), epsilon)
            k = g.rms_norm(k, layer.affine("self_attn.k_norm", heads.width), epsilon)
        if i not in variant.unrotated_layers:
            q, k = g.rotary(q, angles, heads.width), g.rotary(k, angles, heads.width)
        sinks = layer.tensor("self_attn.sinks", heads.queries) if variant.has_sinks else None
        x = g.attention(
            q, k, v, heads.width, scale=multipliers.attention, window=window, sinks=sinks
        )
        h = g.linear(x, heads.output(layer), residual=h)

        x = g.rms_norm(h, layer.affine("post_attention_layernorm", hidden), epsilon)
        if variant.mixture and i not in variant.dense_layers:
            h = variant.mixture.add(g, x, layer.under("mlp"), residual=h)
        else:
            h = g.feed_forward(x, variant.feed_forward(config, layer), activation, residual=h)

    gain = weights.tensor("norm.weight", hidden).derived(lambda x: x * multipliers.logits)
    x = g.rms_norm(h, Affine(gain), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g


def one_window(config: Config) -> list[int | None]:
    """For a family in which all the layers slide, or none."""
    window = config.size("sliding_window") if config.fields.get("sliding_window") else None
    return [window] * config.size("num_hidden_layers")


def _windows(config: Config, family: str) -> list[int | None]:
    """Each layer's sliding window."""
    layers = config.size("num_hidden_layers")
    is_asked = family.startswith("qwen") and config.get("use_sliding_window", bool, False)
    slides = is_asked or family == "mistral"
    # Here null means no window, while a missing field means the default one.
    has_window = slides and config.fields.get("sliding_window", True) is not None
    window = config.size("sliding_window", 4096) if has_window else None

    first = 0 if family == "mistral" else config.get("max_window_layers", int, 28)
    kinds = config.layer_types(i >= first for i in range(layers))
    return [window if kind == "sliding_attention" else None for kind in kinds]
