"""ModernBERT, most of whose layers see only the tokens nearby."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import ENCODER_OUTPUTS, Output, output_of
from inferry.engine.operations import ACTIVATIONS, Pooling, Value
from inferry.engine.rotary import read_layer_rotary
from inferry.engine.weights import Weights

_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean"}


def record(config: Config, weights: Weights) -> Graph:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    head_width = config.share(hidden, "num_attention_heads")
    epsilon = config.positive("norm_eps", 1e-5)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
    bias = {
        x: config.get(f"{x}_bias", bool, False) for x in ("norm", "attention", "mlp", "classifier")
    }
    window = config.size("local_attention", 128) // 2 + 1
    rotaries = {
        kind: read_layer_rotary(config, head_width, kind, config.positive(name, base))
        for kind, name, base in (
            ("full_attention", "global_rope_theta", 1.6e5),
            ("sliding_attention", "local_rope_theta", 1e4),
        )
    }

    def norm(x: Value, owner: Weights, name: str) -> Value:
        return g.layer_norm(x, owner.affine(name, hidden, bias=bias["norm"]), epsilon)

    g = Graph(rotaries["full_attention"].context)
    angles = {kind: g.angles(own.frequencies, own.scale) for kind, own in rotaries.items()}
    table = weights.tensor("embeddings.tok_embeddings.weight", config.size("vocab_size"), hidden)
    h = norm(g.embed(table), weights, "embeddings.norm")

    for i, kind in enumerate(_layer_types(config)):
        layer = weights.under(f"layers.{i}")
        x = norm(h, layer, "attn_norm") if i else h
        together = layer.affine("attn.Wqkv", 3 * hidden, hidden, bias=bias["attention"])
        q, k, v = g.project(x, *together.split(*[hidden] * 3))
        q, k = g.rotary(q, angles[kind], head_width), g.rotary(k, angles[kind], head_width)
        own_window = window if kind == "sliding_attention" else None
        x = g.attention(q, k, v, head_width, causal=False, window=own_window)
        h = g.linear(x, layer.affine("attn.Wo", hidden, hidden, bias=bias["attention"]), residual=h)

        gate, up = layer.affine("mlp.Wi", 2 * inner, hidden, bias=bias["mlp"]).split(inner, inner)
        x = g.linear(norm(h, layer, "mlp_norm"), up, gate=gate, activation=activation)
        h = g.linear(x, layer.affine("mlp.Wo", hidden, inner, bias=bias["mlp"]), residual=h)
    norm(h, weights, "final_norm")

    if (output := output_of(config, ENCODER_OUTPUTS)) is not Output.STATES:
        pooling = config.choice("classifier_pooling", _POOLINGS, "cls")
        x = g.pool(pooling) if output is Output.CLASSES else g.output
        dense = weights.affine("head.dense", hidden, hidden, bias=bias["classifier"])
        x = g.linear(
            x, dense, activation=config.choice("classifier_activation", ACTIVATIONS, "gelu")
        )
        x = norm(x, weights, "head.norm")
        g.linear(x, weights.affine("classifier", len(config.labels()), hidden, bias=True))
    weights.ignore("head.", "decoder.")  # the head of pre-training
    return g


def _layer_types(config: Config) -> list[str]:
    layers, period = config.size("num_hidden_layers"), config.size("global_attn_every_n_layers", 3)
    return config.layer_types(i % period for i in range(layers))
