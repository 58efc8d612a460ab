"""Gemma 3's text part, and EmbeddingGemma, in which a token sees later ones too."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models import llama
from inferry.engine.operations import ACTIVATIONS, Value
from inferry.engine.rotary import read_layer_rotary
from inferry.engine.weights import Affine, Weights

# A checkpoint with a vision part leaves out whichever of these it doesn't change.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def record(config: Config, weights: Weights) -> Graph:
    weights.ignore("vision_tower.", "multi_modal_projector.")
    text = config.get("text_config", dict, {})
    config = Config({**config.fields, **text}, config.name).with_defaults(**_DEFAULTS)
    config.expect(attn_logit_softcapping=None, final_logit_softcapping=None)
    hidden, head_width = config.size("hidden_size"), config.size("head_dim")
    q_width = config.size("num_attention_heads") * head_width
    kv_width = config.size("num_key_value_heads") * head_width
    epsilon = config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    bias, tied = (
        config.get("attention_bias", bool, False),
        config.get("tie_word_embeddings", bool, True),
    )
    causal = not config.get("use_bidirectional_attention", bool, False)
    window = config.size("sliding_window") if causal else config.size("sliding_window") // 2 + 1
    unscaled = Config({**config.fields, "rope_scaling": None}, config.name)
    rotaries = {
        kind: read_layer_rotary(own, head_width, kind, config.positive(name, base))
        for kind, own, name, base in (
            ("full_attention", config, "rope_theta", 1e6),
            ("sliding_attention", unscaled, "rope_local_base_freq", 1e4),
        )
    }

    def norm(x: Value, owner: Weights, name: str, width: int = hidden) -> Value:
        gain = owner.tensor(f"{name}.weight", width).derived(lambda offsets: 1 + offsets)
        return g.rms_norm(x, Affine(gain), epsilon)

    g = Graph(rotaries["full_attention"].context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding, scale=hidden**0.5)
    angles = {kind: g.angles(own.frequencies, own.scale) for kind, own in rotaries.items()}

    for i, kind in enumerate(_layer_types(config)):
        layer = weights.under(f"layers.{i}")
        projections = llama.read_projections(config, layer, q_width, kv_width)
        x = norm(h, layer, "input_layernorm")
        q, k, v = g.linear(x, *projections).split(q_width, kv_width, kv_width)
        q = g.rotary(norm(q, layer, "self_attn.q_norm", head_width), angles[kind], head_width)
        k = g.rotary(norm(k, layer, "self_attn.k_norm", head_width), angles[kind], head_width)
        own_window = window if kind == "sliding_attention" else None
        x = g.attention(q, k, v, head_width, scale=scale, causal=causal, window=own_window)
        x = g.linear(x, layer.affine("self_attn.o_proj", hidden, q_width, bias=bias))
        h = g.add(h, norm(x, layer, "post_attention_layernorm"))

        gate, up, down = llama.read_feed_forward(config, layer)
        x = norm(h, layer, "pre_feedforward_layernorm")
        x = g.linear(g.linear(x, up, gate=gate, activation=activation), down)
        h = g.add(h, norm(x, layer, "post_feedforward_layernorm"))

    g.head(norm(h, weights, "norm"), weights.head(embedding, tied=tied))
    return g


def _layer_types(config: Config) -> list[str]:
    layers, period = config.size("num_hidden_layers"), config.size("sliding_window_pattern", 6)
    return config.layer_types((i + 1) % period for i in range(layers))
