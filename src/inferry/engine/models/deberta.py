"""DeBERTa-v2 and v3. A score also matches the query and the key with the distance between them."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.graph import Graph, RelativeScores
from inferry.engine.models.encoder_layers import (
    ClassifierHead,
    LayerNames,
    LayerSizes,
    add_head,
    add_layer,
)
from inferry.engine.operations import ACTIVATIONS, Activation, Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

_NAMES = LayerNames(tuple(f"attention.self.{x}_proj" for x in ("query", "key", "value")))
_ACTIVATIONS: dict[str, Activation] = {**ACTIVATIONS, "tanh": "tanh"}


def record(config: Config, weights: Weights) -> Graph:
    config = config.with_defaults(layer_norm_eps=1e-7, relative_attention=False, pos_att_type="")
    sizes = LayerSizes.of(config)
    hidden, _, head_width, _, epsilon = sizes
    config.expect(relative_attention=True, embedding_size=hidden, attention_head_size=head_width)
    terms = str(config.fields["pos_att_type"]).lower()
    if "c2p" not in terms or "p2c" not in terms:
        config.refuse("pos_att_type")

    g = Graph(config.size("max_position_embeddings", 512))
    tables, encoder = weights.under("embeddings"), weights.under("encoder")
    h = g.embed(tables.tensor("word_embeddings.weight", config.size("vocab_size"), hidden))
    if config.get("position_biased_input", bool, True):
        positions = tables.tensor("position_embeddings.weight", g.context, hidden)
        h = g.embed(positions, by="position", added=h)
    if types := config.get("type_vocab_size", int, 0):
        h = g.embed(
            tables.tensor("token_type_embeddings.weight", types, hidden), by="type", added=h
        )
    tables.ignore("position_embeddings.", "word_embeddings._weight")  # left from pre-training
    h = embedded = g.layer_norm(h, tables.affine("LayerNorm", hidden, bias=True), epsilon)
    count, buckets = _buckets(config, g.context)
    distances = _embed_distances(config, encoder, count, sizes)
    prefix = (
        "attention.self." if config.get("share_att_key", bool, False) else "attention.self.pos_"
    )

    def attend(layer: Weights, q: Value, k: Value, v: Value) -> Value:
        names = f"{prefix}key_proj", f"{prefix}query_proj"
        keys, queries = (layer.affine(name, hidden, hidden, bias=True) for name in names)
        by_query = g.linear_by_head(q, _project_by_head(distances, keys, head_width))
        by_key = g.linear_by_head(k, _project_by_head(distances, queries, head_width))
        relative, scale = RelativeScores(by_query, by_key, buckets), (3 * head_width) ** -0.5
        return g.attention(q, k, v, head_width, scale=scale, causal=False, relative=relative)

    for i in range(config.size("num_hidden_layers")):
        layer = encoder.under(f"layer.{i}")
        h = add_layer(g, h, layer, _NAMES, sizes, partial(attend, layer))
        if i == 0 and (taps := config.get("conv_kernel_size", int, 0)):
            config.expect(conv_groups=1)
            saved = encoder.affine("conv.conv", hidden, hidden, taps, bias=True)
            flat = saved.weight.derived(
                lambda x: np.hstack(list(x.transpose(2, 0, 1))), hidden, taps * hidden
            )
            squash = config.choice("conv_act", _ACTIVATIONS, "tanh")
            x = g.unfold(embedded, taps)
            h = g.linear(x, Affine(flat, saved.bias), activation=squash, residual=h)
            h = g.layer_norm(h, encoder.affine("conv.LayerNorm", hidden, bias=True), epsilon)
    squash = config.choice("pooler_hidden_act", _ACTIVATIONS, "gelu")
    return add_head(g, config, weights, ClassifierHead(activation=squash))


def _buckets(config: Config, context: int) -> tuple[int, list[int]]:
    """How many there are, and that of each distance. Far distances share ever wider ones."""
    stated = config.get("max_relative_positions", int, 0)
    farthest, each_way = stated if stated > 0 else context, config.get("position_buckets", int, 0)
    behind = np.arange(context - 1, -context, -1)
    if each_way <= 0:
        each_way = farthest
    elif not 2 <= (exact := each_way // 2) < farthest - 1:
        config.refuse("position_buckets")
    else:
        # In float32, as in training: the last distance falls exactly on a bucket's edge.
        ratios = np.maximum(np.abs(behind), exact).astype(np.float32) / np.float32(exact)
        logarithms = np.log(ratios, dtype=np.float64).astype(np.float32)
        growth = logarithms / np.float32(math.log(np.float32((farthest - 1) / exact)))
        shared = (np.ceil(growth * np.float32(exact - 1)).astype(int) + exact) * np.sign(behind)
        behind = np.where(np.abs(behind) <= exact, behind, shared)
    return 2 * each_way, np.clip(behind + each_way, 0, 2 * each_way - 1).tolist()


def _embed_distances(config: Config, encoder: Weights, count: int, sizes: LayerSizes) -> Stored:
    table = encoder.tensor("rel_embeddings.weight", count, sizes.hidden)
    if "layer_norm" not in config.get("norm_rel_ebd", str, "none").lower():
        return table
    gain, bias = (encoder.tensor(f"LayerNorm.{x}", sizes.hidden) for x in ("weight", "bias"))

    def normalize(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        rows -= rows.mean(1, keepdims=True)
        rows /= np.sqrt(rows.var(1, keepdims=True) + sizes.epsilon)
        return rows * widen(gain.read()) + widen(bias.read())

    return table.derived(normalize)


def _project_by_head(distances: Stored, layer: Affine, head_width: int) -> list[Affine]:
    """Each head's key or query for each distance. They never change, so they become weights."""

    def project(head: Affine, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        assert head.bias
        return rows @ widen(head.weight.read()).T + widen(head.bias.read())

    heads = layer.split(*[head_width] * (layer.weight.shape[0] // head_width))
    shape = distances.shape[0], head_width
    return [Affine(distances.derived(partial(project, head), *shape)) for head in heads]
