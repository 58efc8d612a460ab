"""Llama, and its close relatives: Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.operations import ACTIVATIONS, FeedForward
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Affine, Weights


class Multipliers(NamedTuple):
    embedding: float = 1
    attention: float | None = None  # by default, one over the root of a head's width
    residual: float = 1  # on what each block adds to the hidden state
    logits: float = 1


def read_feed_forward(config: Config, layer: Weights) -> FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    may_have_bias = config.get("model_type", str) in ("llama", "granite", "smollm3")
    bias = may_have_bias and config.get("mlp_bias", bool, False)
    return FeedForward(
        layer.affine("mlp.gate_proj", inner, hidden, bias=bias),
        layer.affine("mlp.up_proj", inner, hidden, bias=bias),
        layer.affine("mlp.down_proj", hidden, inner, bias=bias),
    )


def read_projections(config: Config, layer: Weights, q_width: int, kv_width: int) -> list[Affine]:
    """Of the queries, keys and values."""
    hidden = config.size("hidden_size")
    bias = _has_attention_bias(config) or config.get("model_type", str) == "qwen2"
    widths = {"q": q_width, "k": kv_width, "v": kv_width}
    return [layer.affine(f"self_attn.{x}_proj", widths[x], hidden, bias=bias) for x in widths]


class Variant(NamedTuple):
    """How a family differs from Llama."""

    multipliers: Multipliers = Multipliers()
    projections: Callable[[Config, Weights, int, int], list[Affine]] = read_projections
    feed_forward: Callable[[Config, Weights], FeedForward] = read_feed_forward
    windows: Sequence[int | None] = ()  # of each layer
    rotated_share: float | None = None  # as `read_rotary` takes it
    unrotated_layers: Container[int] = ()


def record(config: Config, weights: Weights, variant: Variant = Variant()) -> Graph:  # noqa: B008
    config.expect(rope_interleaved=False, is_causal=True)
    multipliers = variant.multipliers
    family = config.get("model_type", str)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_width = config.size("head_dim", 128 if family == "qwen3" else hidden // heads)
    if head_width % 2:
        config.refuse("head_dim" if "head_dim" in config.fields else "num_attention_heads")
    q_width, kv_width = heads * head_width, config.size("num_key_value_heads", heads) * head_width
    # The hidden state is kept divided by the residual multiplier, which only an epsilon can tell.
    epsilon = config.positive("rms_norm_eps", 1e-6) / multipliers.residual**2
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    out_bias = _has_attention_bias(config)
    tied = config.get("tie_word_embeddings", bool, False)
    rotary = read_rotary(config, head_width, variant.rotated_share)

    g = Graph(rotary.context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding, scale=multipliers.embedding / multipliers.residual)
    angles = g.angles(rotary.frequencies, rotary.scale)

    for i, window in enumerate(variant.windows or _windows(config, family)):
        layer = weights.under(f"layers.{i}")
        x = g.rms_norm(h, layer.affine("input_layernorm", hidden), epsilon)
        projections = variant.projections(config, layer, q_width, kv_width)
        q, k, v = g.linear(x, *projections).split(q_width, kv_width, kv_width)
        if family == "qwen3":
            q = g.rms_norm(q, layer.affine("self_attn.q_norm", head_width), epsilon)
            k = g.rms_norm(k, layer.affine("self_attn.k_norm", head_width), epsilon)
        if i not in variant.unrotated_layers:
            q, k = g.rotary(q, angles, head_width), g.rotary(k, angles, head_width)
        x = g.attention(q, k, v, head_width, scale=multipliers.attention, window=window)
        h = g.linear(
            x, layer.affine("self_attn.o_proj", hidden, q_width, bias=out_bias), residual=h
        )

        x = g.rms_norm(h, layer.affine("post_attention_layernorm", hidden), epsilon)
        gate, up, down = variant.feed_forward(config, layer)
        h = g.linear(g.linear(x, up, gate=gate, activation=activation), down, residual=h)

    gain = weights.tensor("norm.weight", hidden).derived(lambda x: x * multipliers.logits)
    x = g.rms_norm(h, Affine(gain), epsilon)
    g.head(x, weights.head(embedding, tied=tied))
    return g


def _has_attention_bias(config: Config) -> bool:
    may_have = config.get("model_type", str) not in ("mistral", "qwen2", "phi3")
    return may_have and config.get("attention_bias", bool, False)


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
