"""Granite's dense models, which are Llama with four multipliers."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.operations import FeedForward
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    multipliers = llama.Multipliers(
        embedding=config.positive("embedding_multiplier", 1.0),
        attention=config.positive("attention_multiplier", 1.0),
        residual=config.positive("residual_multiplier", 1.0),
        logits=1 / config.positive("logits_scaling", 1.0),
    )
    if config.get("model_type", str) == "granite":
        return llama.record(config, weights, llama.Variant(multipliers))

    # Granite 4 has the class of a hybrid with experts, even where it has neither.
    config = config.with_defaults(
        num_local_experts=8, position_embedding_type="nope", layer_types=["mamba"]
    )
    config.expect(num_local_experts=0, position_embedding_type="rope")
    return llama.record(
        config, weights, llama.Variant(multipliers, feed_forward=_shared_feed_forward)
    )


def _shared_feed_forward(config: Config, layer: Weights) -> FeedForward:
    hidden, inner = config.size("hidden_size"), config.size("shared_intermediate_size", 1024)
    both = layer.affine("shared_mlp.input_linear", 2 * inner, hidden)
    down = layer.affine("shared_mlp.output_linear", hidden, inner)
    gate, up = both.split(inner, inner)
    return FeedForward(gate, up, down)
