"""CLIP and SigLIP. Each has a tower for pictures and one for texts, which share a space of vectors.

The config's `tower` says which of them to record.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.models.encoder_layers import LayerSizes
from inferry.engine.models.outputs import Output
from inferry.engine.operations import Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

OUTPUTS = {"CLIPModel": Output.STATES, "SiglipModel": Output.STATES}

_QUICK_GELU = 1.702  # which is silu(1.702 x) / 1.702
_CLIP = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_CLIP_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_DEFAULTS: dict[tuple[str, str], dict[str, object]] = {
    ("clip", "vision"): {**_CLIP, "patch_size": 32},
    ("clip", "text"): {**_CLIP, **_CLIP_TEXT, "vocab_size": 49408, "max_position_embeddings": 77},
    ("siglip", "vision"): {**_SIGLIP, "patch_size": 16},
    ("siglip", "text"): {**_SIGLIP, "vocab_size": 32000, "max_position_embeddings": 64},
}


def record(config: Config, weights: Weights) -> Graph:
    kind, tower = config.get("model_type", str), config.get("tower", str, "vision")
    fields = config.get(f"{tower}_config", dict, {}) | config.get(f"{tower}_config_dict", dict, {})
    own = Config(fields, config.name).with_defaults(**_DEFAULTS[kind, tower])
    part, is_clip = weights.under(f"{tower}_model"), kind == "clip"
    if tower == "text":
        g = _text_tower(own, part, is_clip=is_clip)
        weights.ignore("vision_model.", "visual_projection.", "logit_")
    else:
        g = _vision_tower(own, part, config.get("input_size", list), is_clip=is_clip)
        weights.ignore("text_model.", "text_projection.", "logit_")
    if is_clip:
        name = "text_projection" if tower == "text" else "visual_projection"
        projection = weights.affine(name, config.size("projection_dim", 512), g.output.width)
        g.linear(g.output, projection, is_sensitive=True)
    return g


def logit_terms(config: Config, weights: Weights) -> tuple[float, float | None]:
    """The scale and the bias that make a logit of a cosine. CLIP has no bias."""

    def read(name: str) -> float:
        return float(widen(weights.tensor(name, 1).read()).item())

    has_bias = config.get("model_type", str) == "siglip"
    return math.exp(read("logit_scale")), read("logit_bias") if has_bias else None


def _text_tower(config: Config, weights: Weights, *, is_clip: bool) -> Graph:
    g, hidden = Graph(config.size("max_position_embeddings")), config.size("hidden_size", 768)
    tokens = weights.tensor("embeddings.token_embedding.weight", config.size("vocab_size"), hidden)
    positions = weights.tensor("embeddings.position_embedding.weight", g.context, hidden)
    h = g.embed(positions, by="position", added=g.embed(tokens))
    _layers(g, h, config, weights, causal=is_clip)
    x = _norm(g, g.pool("last"), config, weights, "final_layer_norm")
    if not is_clip:
        head = weights.affine("head", config.size("projection_size", hidden), hidden, bias=True)
        g.linear(x, head, is_sensitive=True)
    return g


def record_patch_states(config: Config, weights: Weights, size: Sequence[int]) -> Graph:
    """SigLIP's tower for pictures without its pooling, as language models have it."""
    config = config.with_defaults(**_DEFAULTS["siglip", "vision"])
    g, h = _embed_picture(config, weights, size, is_clip=False)
    _norm(g, _layers(g, h, config, weights, causal=False), config, weights, "post_layernorm")
    return g


def _vision_tower(config: Config, weights: Weights, size: list[int], *, is_clip: bool) -> Graph:
    config.expect(vision_use_head=True)
    if is_clip:
        g, h = _embed_picture(config, weights, size, is_clip=True)
        _layers(g, _norm(g, h, config, weights, "pre_layrnorm"), config, weights, causal=False)
        _norm(g, g.output, config, weights, "post_layernorm")
    else:
        g = record_patch_states(config, weights, size)
        _probe(g, g.output, config, weights.under("head"))
    g.pool("first")
    return g


def _embed_picture(
    config: Config, weights: Weights, size: Sequence[int], *, is_clip: bool
) -> tuple[Graph, Value]:
    config.expect(num_channels=3)
    config = config.with_defaults(image_size=224)
    hidden, side = config.size("hidden_size", 768), config.size("patch_size")
    across = config.size("image_size") // side
    if not across or [each // side for each in size] != [across, across]:
        config.refuse("image_size", "Its processor gives pictures of another size.")
    g, part = Graph(across**2 + is_clip), weights.under("embeddings")
    positions = part.tensor("position_embedding.weight", g.context, hidden)
    if is_clip:  # whose class token, with an input of zeros, is added with its position
        token, first = part.tensor("class_embedding", hidden), np.eye(g.context, 1, dtype="f")
        positions = positions.derived(lambda rows: rows + first * widen(token.read()))
    projection = part.affine("patch_embedding", hidden, 3, side, side, bias=not is_clip)
    return g, g.embed(positions, by="position", added=g.embed_patches(projection))


def _probe(g: Graph, h: Value, config: Config, weights: Weights) -> None:
    """SigLIP's pooling. A learned query attends to all the patches, here from each one's row."""
    hidden = h.width
    matrix = weights.tensor("attention.in_proj_weight", 3 * hidden, hidden)
    bias = weights.tensor("attention.in_proj_bias", 3 * hidden)
    query, key, value = Affine(matrix, bias).split(hidden, hidden, hidden)
    probe = weights.tensor("probe", 1, 1, hidden).derived(lambda x: x[0], 1, hidden)
    q = g.linear(g.embed(probe, by="type"), query)
    k, v = g.project(h, key, value)
    x = g.attention(q, k, v, _sizes(config).head_width, causal=False)
    h = g.linear(x, weights.affine("attention.out_proj", hidden, hidden, bias=True))
    _feed_forward(g, h, config, weights, "layernorm")


def _layers(g: Graph, h: Value, config: Config, weights: Weights, *, causal: bool) -> Value:
    for i in range(config.size("num_hidden_layers", 12)):
        layer = weights.under(f"encoder.layers.{i}")
        part = partial(layer.under("self_attn").affine, bias=True)
        x = _norm(g, h, config, layer, "layer_norm1")
        q, k, v = g.project(x, *(part(f"{each}_proj", h.width, h.width) for each in "qkv"))
        x = g.attention(q, k, v, _sizes(config).head_width, causal=causal)
        h = g.linear(x, part("out_proj", h.width, h.width), residual=h)
        h = _feed_forward(g, h, config, layer, "layer_norm2")
    g.remove_cache()
    return h


def _feed_forward(g: Graph, h: Value, config: Config, weights: Weights, norm: str) -> Value:
    sizes = _sizes(config)
    up = weights.affine("mlp.fc1", sizes.inner, h.width, bias=True)
    down = weights.affine("mlp.fc2", h.width, sizes.inner, bias=True)
    if config.fields["hidden_act"] == "quick_gelu":
        up = Affine(_times(up.weight, _QUICK_GELU), up.bias and _times(up.bias, _QUICK_GELU))
        down = Affine(_times(down.weight, 1 / _QUICK_GELU), down.bias)
    x = g.linear(_norm(g, h, config, weights, norm), up, activation=sizes.activation)
    return g.linear(x, down, residual=h)


def _norm(g: Graph, x: Value, config: Config, weights: Weights, name: str) -> Value:
    return g.layer_norm(x, weights.affine(name, x.width, bias=True), _sizes(config).epsilon)


def _sizes(config: Config) -> LayerSizes:
    quick = {"hidden_act": "silu"} if config.fields["hidden_act"] == "quick_gelu" else {}
    return LayerSizes.of(Config({**config.fields, **quick}, config.name))


def _times(tensor: Stored, factor: float) -> Stored:
    return tensor.derived(lambda values: values * factor)
