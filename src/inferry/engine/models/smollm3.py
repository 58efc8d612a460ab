"""SmolLM3, which is Llama with no rotary positions in every fourth layer."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    config = config.with_defaults(rope_theta=2e6, tie_word_embeddings=True)
    config.expect(use_sliding_window=False)
    layers, interval = config.size("num_hidden_layers"), config.size("no_rope_layer_interval", 4)
    rotates = config.get("no_rope_layers", list, [(i + 1) % interval for i in range(layers)])
    if len(rotates) < layers:
        config.refuse("no_rope_layers")
    unrotated = {i for i, is_rotated in enumerate(rotates) if not is_rotated}
    return llama.record(config, weights, llama.Variant(unrotated_layers=unrotated))
