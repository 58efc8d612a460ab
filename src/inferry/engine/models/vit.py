"""ViT and DINOv2. A picture is a class token, whose input is zeros, and a token for each patch."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from inferry.core.errors import LoadError
from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import Output, output_of
from inferry.engine.operations import ACTIVATIONS, Activation, Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

OUTPUTS = {"Model": Output.STATES, "ForImageClassification": Output.CLASSES}


def record_vit(config: Config, weights: Weights) -> Graph:
    g, h = _embed(config, weights)
    hidden, inner = h.width, config.size("intermediate_size", 3072)
    epsilon = config.positive("layer_norm_eps", 1e-12)
    part = partial(weights.affine, bias=True)

    for i in range(config.size("num_hidden_layers", 12)):
        layer = weights.under(f"encoder.layer.{i}")
        own = partial(layer.affine, bias=True)
        x = _attend(g, g.layer_norm(h, own("layernorm_before", hidden), epsilon), config, layer)
        h = g.linear(x, own("attention.output.dense", hidden, hidden), residual=h)

        x = g.layer_norm(h, own("layernorm_after", hidden), epsilon)
        x = g.linear(x, own("intermediate.dense", inner, hidden), activation=_activation(config))
        h = g.linear(x, own("output.dense", hidden, inner), residual=h)

    g.layer_norm(h, part("layernorm", hidden), epsilon)
    weights.ignore("pooler.")
    if config.get("keeps_patches", bool, False):
        weights.ignore("classifier.")
        return g
    x = g.pool("first")
    if output_of(config, OUTPUTS) is Output.CLASSES:
        g.linear(x, part("classifier", len(config.labels()), hidden), is_sensitive=True)
    return g


def record_dinov2(config: Config, weights: Weights) -> Graph:
    g, h = _embed(config.with_defaults(patch_size=14), weights)
    hidden, epsilon = h.width, config.positive("layer_norm_eps", 1e-6)
    inner = int(hidden * config.positive("mlp_ratio", 4))
    if is_gated := config.get("use_swiglu_ffn", bool, False):
        inner = (int(inner * 2 / 3) + 7) // 8 * 8

    for i in range(config.size("num_hidden_layers", 12)):
        layer = weights.under(f"encoder.layer.{i}")
        own = partial(layer.affine, bias=True)
        first, second = (layer.tensor(f"layer_scale{n}.lambda1", hidden) for n in (1, 2))
        x = _attend(g, g.layer_norm(h, own("norm1", hidden), epsilon), config, layer)
        h = g.linear(x, _scaled(own("attention.output.dense", hidden, hidden), first), residual=h)

        x = g.layer_norm(h, own("norm2", hidden), epsilon)
        if is_gated:
            gate, up = own("mlp.weights_in", 2 * inner, hidden).split(inner, inner)
            x = g.linear(x, up, gate=gate, activation="silu")
        else:
            x = g.linear(x, own("mlp.fc1", inner, hidden), activation=_activation(config))
        down = own("mlp.weights_out" if is_gated else "mlp.fc2", hidden, inner)
        h = g.linear(x, _scaled(down, second), residual=h)

    g.layer_norm(h, weights.affine("layernorm", hidden, bias=True), epsilon)
    if output_of(config, OUTPUTS) is Output.CLASSES:
        head = weights.affine("classifier", len(config.labels()), 2 * hidden, bias=True)
        weight = head.weight.derived(partial(_for_mean_of_all, g.context - 1))
        g.linear(g.pool("first", "mean"), Affine(weight, head.bias), is_sensitive=True)
    else:
        g.pool("first")
    return g


def _embed(config: Config, weights: Weights) -> tuple[Graph, Value]:
    """`input_size` is the width and the height that the checkpoint's processor gives."""
    config.expect(num_channels=3)
    hidden, side = config.size("hidden_size", 768), config.size("patch_size", 16)
    trained = config.size("image_size", 224) // side
    across, down = (each // side for each in config.get("input_size", list))
    if not (across and down and trained):
        raise LoadError(f"{config.name} has patch_size = {side}, which no picture would hold.")
    part = weights.under("embeddings")
    part.ignore("mask_token")
    projection = part.affine("patch_embeddings.projection", hidden, 3, side, side, bias=True)
    token = part.tensor("cls_token", 1, 1, hidden)

    def with_constants(saved: NDArray[np.float32]) -> NDArray[np.float32]:
        """The class token and the projection's bias are added with the positions."""
        assert projection.bias
        grid = saved[0, 1:].reshape(trained, trained, hidden)
        grid = _bicubic(trained, across) @ np.tensordot(_bicubic(trained, down), grid, 1)
        patches = grid.reshape(-1, hidden) + widen(projection.bias.read())
        return np.concatenate([saved[0, :1] + widen(token.read())[0], patches])

    g = Graph(context=1 + across * down)
    positions = part.tensor("position_embeddings", 1, 1 + trained**2, hidden)
    h = g.embed_patches(Affine(projection.weight))
    return g, g.embed(positions.derived(with_constants, g.context, hidden), by="position", added=h)


def _attend(g: Graph, x: Value, config: Config, layer: Weights) -> Value:
    part: Callable[..., Affine] = partial(
        layer.under("attention.attention").affine, bias=config.get("qkv_bias", bool, True)
    )
    q, k, v = g.project(x, *(part(name, x.width, x.width) for name in ("query", "key", "value")))
    return g.attention(q, k, v, config.share(x.width, "num_attention_heads", 12), causal=False)


def _activation(config: Config) -> Activation:
    return config.choice("hidden_act", ACTIVATIONS, "gelu")


def _scaled(layer: Affine, gains: Stored) -> Affine:
    """LayerScale, folded into the layer before it."""
    weight = layer.weight.derived(lambda rows: rows * widen(gains.read())[:, None])
    return Affine(weight, layer.bias and layer.bias.derived(lambda x: x * widen(gains.read())))


def _for_mean_of_all(patches: int, weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """The head reads the class token and the patches' mean, but pooling's mean has both in it."""
    of_token, of_mean = np.split(weight, 2, axis=1)
    return np.hstack([of_token - of_mean / patches, of_mean * (1 + 1 / patches)])


def _bicubic(old: int, new: int) -> NDArray[np.float32]:
    """The matrix that resamples one axis, by Keys' kernel with a = -0.75, as PyTorch does."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    gaps, a = np.abs(taps - centres[:, None]), -0.75
    near, far = ((a + 2) * gaps - (a + 3)) * gaps**2 + 1, a * (gaps - 1) * (gaps - 2) ** 2
    matrix = np.zeros((new, old), np.float32)
    np.add.at(
        matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), np.where(gaps < 1, near, far)
    )
    return matrix
