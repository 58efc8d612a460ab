"""The parts that BERT's relatives share: a layer that norms after each block, and a head."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import ENCODER_OUTPUTS, Output, output_of
from inferry.engine.operations import ACTIVATIONS, Activation, Value
from inferry.engine.weights import Weights

_PRETRAINING_HEADS = ["pooler.", "cls.", "lm_head.", "vocab_", "predictions.", "sop_classifier."]
_PRETRAINING_HEADS += ["lm_predictions.", "mask_predictions."]


class LayerSizes(NamedTuple):
    hidden: int
    inner: int
    head_width: int
    activation: Activation
    epsilon: float

    @classmethod
    def of(cls, config: Config) -> "LayerSizes":
        hidden = config.size("hidden_size", 768)
        return cls(
            hidden,
            config.size("intermediate_size", 3072),
            config.share(hidden, "num_attention_heads", 12),
            config.choice("hidden_act", ACTIVATIONS, "gelu"),
            config.positive("layer_norm_eps", 1e-12),
        )


class LayerNames(NamedTuple):
    """BERT's, by default."""

    projections: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    )
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norm: str = "output.LayerNorm"


class ClassifierHead(NamedTuple):
    """The two layers that a sequence's first token goes through."""

    dense: str = "pooler.dense"
    activation: Activation = "tanh"
    out: str = "classifier"


def add_layer(
    g: Graph,
    h: Value,
    layer: Weights,
    names: LayerNames,
    sizes: LayerSizes,
    attend: Callable[[Value, Value, Value], Value],
) -> Value:
    hidden, inner, _, activation, epsilon = sizes
    part = partial(layer.affine, bias=True)
    x = attend(*g.project(h, *(part(name, hidden, hidden) for name in names.projections)))
    h = g.linear(x, part(names.attention_out, hidden, hidden), residual=h)
    h = g.layer_norm(h, part(names.attention_norm, hidden), epsilon)

    x = g.linear(h, part(names.up, inner, hidden), activation=activation)
    h = g.linear(x, part(names.down, hidden, inner), residual=h)
    return g.layer_norm(h, part(names.norm, hidden), epsilon)


def add_head(g: Graph, config: Config, weights: Weights, classifier: ClassifierHead) -> Graph:
    """The one that the checkpoint's class has, if any."""
    output, hidden = output_of(config, ENCODER_OUTPUTS), g.output.width
    part = partial(weights.affine, bias=True)
    if output is Output.CLASSES:
        dense = part(classifier.dense, hidden, hidden)
        x = g.linear(g.pool("first"), dense, activation=classifier.activation)
        g.linear(x, part(classifier.out, len(config.labels()), hidden))
    elif output is Output.TAGS:
        g.linear(g.output, part("classifier", len(config.labels()), hidden), is_sensitive=True)
    weights.ignore(*_PRETRAINING_HEADS)
    return g
