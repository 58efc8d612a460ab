"""gpt-oss: experts with biases and a clamped gate, and a sink in each head of attention."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.models.layers import Mixture
from inferry.engine.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def record(config: Config, weights: Weights) -> Graph:
    config.expect(swiglu_limit=7, swiglu_alpha=1.702)
    config = config.with_defaults(
        head_dim=64,
        attention_bias=True,
        rms_norm_eps=1e-5,
        rope_theta=1.5e5,
        rope_parameters={**_YARN, "truncate": False},
    )
    window = config.size("sliding_window", 128)
    kinds = config.layer_types(i % 2 == 0 for i in range(config.size("num_hidden_layers")))
    variant = llama.Variant(
        mixture=Mixture.of(config, "clamped_swiglu")._replace(has_bias=True, router="router"),
        windows=[window if kind == "sliding_attention" else None for kind in kinds],
        has_sinks=True,
    )
    return llama.record(config, weights, variant)
