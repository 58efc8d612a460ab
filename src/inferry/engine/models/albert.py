"""ALBERT, which is BERT with a narrow embedding, and layers that share their weights."""

from functools import partial

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import bert
from inferry.engine.models.encoder_layers import (
    ClassifierHead,
    LayerNames,
    LayerSizes,
    add_head,
    add_layer,
)
from inferry.engine.weights import Weights

_NAMES = LayerNames(
    ("attention.query", "attention.key", "attention.value"),
    "attention.dense",
    "attention.LayerNorm",
    "ffn",
    "ffn_output",
    "full_layer_layer_norm",
)


def record(config: Config, weights: Weights) -> Graph:
    config.expect(position_embedding_type="absolute")
    config = config.with_defaults(hidden_act="gelu_new", vocab_size=30000)
    sizes, narrow = LayerSizes.of(config), config.size("embedding_size", 128)
    turns, groups = config.size("num_hidden_layers", 12), config.size("num_hidden_groups", 1)
    encoder = weights.under("encoder")

    g, h = bert.embed(config, weights.under("embeddings"), narrow)
    h = g.layer_norm(h, weights.affine("embeddings.LayerNorm", narrow, bias=True), sizes.epsilon)
    h = g.linear(h, encoder.affine("embedding_hidden_mapping_in", sizes.hidden, narrow, bias=True))
    attend = partial(g.attention, head_width=sizes.head_width, causal=False)
    for turn in range(turns):
        group = encoder.under(f"albert_layer_groups.{turn * groups // turns}.albert_layers")
        for i in range(config.size("inner_group_num", 1)):
            h = add_layer(g, h, group.under(str(i)), _NAMES, sizes, attend)
    return add_head(g, config, weights, ClassifierHead("pooler"))
