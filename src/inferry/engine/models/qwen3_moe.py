"""Qwen3 with experts, in all of its layers or in some."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.models.layers import Mixture
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    mixture = Mixture.of(config, config.choice("hidden_act", ACTIVATIONS, "silu"))
    layers, period = config.size("num_hidden_layers"), config.size("decoder_sparse_step", 1)
    listed = config.get("mlp_only_layers", list, [])
    slides = config.get("use_sliding_window", bool, False)
    variant = llama.Variant(
        mixture=mixture._replace(normalized=config.get("norm_topk_prob", bool, False)),
        dense_layers={i for i in range(layers) if i in listed or (i + 1) % period},
        windows=llama.one_window(config) if slides else [None] * layers,
    )
    return llama.record(config, weights, variant)
