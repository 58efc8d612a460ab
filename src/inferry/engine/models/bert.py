"""BERT, and its close relatives: RoBERTa, XLM-RoBERTa, DistilBERT, ERNIE and MPNet."""

from functools import partial
from typing import NamedTuple

from inferry.engine.config import Config
from inferry.engine.floats import widen
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import Output, output_of
from inferry.engine.operations import ACTIVATIONS, Activation, Value
from inferry.engine.relative_bias import bias_by_distance
from inferry.engine.weights import Weights

OUTPUTS = {
    "Model": Output.STATES,
    "ForMaskedLM": Output.STATES,
    "ForPreTraining": Output.STATES,
    "ForSequenceClassification": Output.CLASSES,
}


class _LayerNames(NamedTuple):
    layers: str
    projections: tuple[str, str, str]
    attention_out: str
    attention_norm: str
    up: str
    down: str
    norm: str


_BERT = _LayerNames(
    "encoder.layer",
    ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT = _LayerNames(
    "layer",
    ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)
_MPNET = _BERT._replace(
    projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# A classifier's hidden layer, its activation, and its output layer.
_CLASSIFIERS: dict[str, tuple[str, Activation, str]] = {
    "bert": ("pooler.dense", "tanh", "classifier"),
    "ernie": ("pooler.dense", "tanh", "classifier"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
    "mpnet": ("classifier.dense", "tanh", "classifier.out_proj"),
    "roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
}


def record(config: Config, weights: Weights) -> Graph:
    config.expect(position_embedding_type="absolute", is_decoder=False, pruned_heads={})
    family = config.get("model_type", str)
    distilled = family == "distilbert"
    names = {"distilbert": _DISTILBERT, "mpnet": _MPNET}.get(family, _BERT)
    hidden = config.size("dim" if distilled else "hidden_size", 768)
    inner = config.size("hidden_dim" if distilled else "intermediate_size", 3072)
    head_width = config.share(hidden, "n_heads" if distilled else "num_attention_heads", 12)
    layers = config.size("n_layers", 6) if distilled else config.size("num_hidden_layers", 12)
    activation = config.choice("activation" if distilled else "hidden_act", ACTIVATIONS, "gelu")
    epsilon = 1e-12 if distilled else config.positive("layer_norm_eps", 1e-12)

    bias = None
    if family == "mpnet":
        config.expect(relative_attention_num_buckets=32)
        table = weights.tensor("encoder.relative_attention_bias.weight", 32, hidden // head_width)
        bias = bias_by_distance(table, 128, causal=False)

    g, h = _embed(config, weights.under("embeddings"), family, hidden)
    h = g.layer_norm(h, weights.affine("embeddings.LayerNorm", hidden, bias=True), epsilon)

    for i in range(layers):
        part = partial(weights.under(f"{names.layers}.{i}").affine, bias=True)
        projections = (part(name, hidden, hidden) for name in names.projections)
        q, k, v = g.linear(h, *projections).split(*[hidden] * 3)
        x = g.attention(q, k, v, head_width, causal=False, bias=bias)
        h = g.linear(x, part(names.attention_out, hidden, hidden), residual=h)
        h = g.layer_norm(h, part(names.attention_norm, hidden), epsilon)

        x = g.linear(h, part(names.up, inner, hidden), activation=activation)
        h = g.linear(x, part(names.down, hidden, inner), residual=h)
        h = g.layer_norm(h, part(names.norm, hidden), epsilon)

    if output_of(config, OUTPUTS) is Output.CLASSES:
        dense, squash, out = _CLASSIFIERS[family]
        part = partial(weights.affine, bias=True)
        x = g.linear(g.pool("first"), part(dense, hidden, hidden), activation=squash)
        g.linear(x, part(out, len(config.labels()), hidden))
    weights.ignore("pooler.", "cls.", "lm_head.", "vocab_")  # the heads of pre-training
    return g


def _embed(config: Config, tables: Weights, family: str, hidden: int) -> tuple[Graph, Value]:
    rows = config.size("max_position_embeddings", 512)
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
