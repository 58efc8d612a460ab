"""BERT, and its close relatives: RoBERTa, XLM-RoBERTa, DistilBERT, ERNIE and MPNet."""

from functools import partial

from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.models.encoder_layers import (
    ClassifierHead,
    LayerNames,
    LayerSizes,
    add_head,
    add_layer,
)
from inferry.engine.operations import Value
from inferry.engine.relative_bias import bias_by_distance
from inferry.engine.weights import Weights

_NAMES = {
    "distilbert": LayerNames(
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.lin2",
        "output_layer_norm",
    ),
    "mpnet": LayerNames(
        ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        "attention.attn.o",
        "attention.LayerNorm",
    ),
}
_ROBERTA = ClassifierHead("classifier.dense", out="classifier.out_proj")
_CLASSIFIERS = {
    "distilbert": ClassifierHead("pre_classifier", "relu"),
    **dict.fromkeys(["mpnet", "roberta", "xlm-roberta"], _ROBERTA),
}
_DISTILBERT_FIELDS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
}


def record(config: Config, weights: Weights) -> Graph:
    config.expect(position_embedding_type="absolute", is_decoder=False, pruned_heads={})
    family, layers = config.get("model_type", str), "encoder.layer"
    if family == "distilbert":
        own = {name: config.fields.get(field) for name, field in _DISTILBERT_FIELDS.items()}
        config = Config({**config.fields, **own, "layer_norm_eps": None}, config.name)
        config, layers = config.with_defaults(num_hidden_layers=6), "layer"
    sizes, names = LayerSizes.of(config), _NAMES.get(family, LayerNames())

    bias = None
    if family == "mpnet":
        config.expect(relative_attention_num_buckets=32)
        heads = sizes.hidden // sizes.head_width
        table = weights.tensor("encoder.relative_attention_bias.weight", 32, heads)
        bias = bias_by_distance(table, 128, causal=False)

    g, h = embed(config, weights.under("embeddings"), sizes.hidden)
    h = g.layer_norm(h, weights.affine("embeddings.LayerNorm", h.width, bias=True), sizes.epsilon)
    attend = partial(g.attention, head_width=sizes.head_width, causal=False, bias=bias)
    for i in range(config.size("num_hidden_layers", 12)):
        h = add_layer(g, h, weights.under(f"{layers}.{i}"), names, sizes, attend)
    return add_head(g, config, weights, _CLASSIFIERS.get(family, ClassifierHead()))


def embed(config: Config, tables: Weights, hidden: int) -> tuple[Graph, Value]:
    """Begins a graph with the sum of each token's embeddings."""
    family, rows = config.get("model_type", str), config.size("max_position_embeddings", 512)
    # RoBERTa counts positions from just after its padding token's id.
    first = config.token("pad_token_id", rows - 1, 1) + 1 if "roberta" in family else 0
    if family == "mpnet":  # whose padding token is always 1
        first = min(2, rows - 1)
    positions = tables.tensor("position_embeddings.weight", rows, hidden)
    positions = positions.derived(lambda table: table[first:], rows - first, hidden)
    if family == "ernie" and config.get("use_task_id", bool, False):
        # Every token has the first task, so that goes in with its position.
        count = config.size("task_type_vocab_size", 3)
        tasks = tables.tensor("task_type_embeddings.weight", count, hidden)
        positions = positions.derived(lambda table: table + widen(tasks.read()[0]))

    g = Graph(context=rows - first)
    h = g.embed(tables.tensor("word_embeddings.weight", config.size("vocab_size", 30522), hidden))
    if family not in ("distilbert", "mpnet"):
        count = config.size("type_vocab_size", 2)
        types = tables.tensor("token_type_embeddings.weight", count, hidden)
        h = g.embed(types, by="type", added=h)
    return g, g.embed(positions, by="position", added=h)
