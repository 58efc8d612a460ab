"""Mixtral, which is Mistral with experts."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.models.layers import Mixture
from inferry.engine.operations import ACTIVATIONS
from inferry.engine.weights import Weights


def record(config: Config, weights: Weights) -> Graph:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    mixture = Mixture.of(config, config.choice("hidden_act", ACTIVATIONS, "silu"))
    variant = llama.Variant(mixture=mixture, windows=llama.one_window(config))
    return llama.record(config, weights, variant)
