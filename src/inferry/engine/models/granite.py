"""Granite's dense models, which are Llama with four multipliers."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.weights import Affine, Weights


def record(config: Config, weights: Weights) -> Graph:
    multipliers = llama.Multipliers(
        embedding=config.positive("embedding_multiplier", 1.0),
        attention=config.positive("attention_multiplier", 1.0),
        residual=config.positive("residual_multiplier", 1.0),
        logits=1 / config.positive("logits_scaling", 1.0),
    )
    if config.get("model_type", str) == "granite":
        return llama.record(config, weights, multipliers)

    # Granite 4 has the class of a hybrid with experts, even where it has neither.
    defaults = {"num_local_experts": 8, "position_embedding_type": "nope", "layer_types": ["mamba"]}
    config = Config(defaults | {k: v for k, v in config.fields.items() if v is not None})
    config.expect(num_local_experts=0, position_embedding_type="rope")
    return llama.record(config, weights, multipliers, _shared_feed_forward)


def _shared_feed_forward(config: Config, layer: Weights) -> llama.FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("shared_intermediate_size", 1024)
    both = layer.tensor("shared_mlp.input_linear.weight", 2 * inner, hidden)
    down = layer.affine("shared_mlp.output_linear", hidden, inner)
    return llama.FeedForward(Affine(both.rows(0, inner)), Affine(both.rows(inner, inner)), down)
