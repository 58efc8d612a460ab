"""Gemma 2, Gemma 3, and EmbeddingGemma, in which a token sees later ones too."""

from math import isqrt

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing
from inferry.engine.models import clip
from inferry.engine.models.layers import Heads, read_feed_forward
from inferry.engine.operations import ACTIVATIONS, Value
from inferry.engine.rotary import RotarySettings, read_layer_rotary, read_rotary
from inferry.engine.tiles import Vision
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
    is_second = config.get("model_type", str) == "gemma2"
    config = config.text_part().with_defaults(**_DEFAULTS)
    config.expect(
        **{"use_bidirectional_attention": False} if is_second else {"attn_logit_softcapping": None}
    )
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    heads = Heads.of(config, has_bias=config.get("attention_bias", bool, False))
    epsilon = config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    scale = config.positive("query_pre_attn_scalar") ** -0.5
    cap = config.limit("attn_logit_softcapping", 50.0 if is_second else None)
    tied = config.get("tie_word_embeddings", bool, True)
    causal = not config.get("use_bidirectional_attention", bool, False)
    window = config.size("sliding_window") if causal else config.size("sliding_window") // 2 + 1
    period = 2 if is_second else config.size("sliding_window_pattern", 6)
    kinds = config.layer_types((i + 1) % period for i in range(config.size("num_hidden_layers")))
    rotaries = {
        kind: read_rotary(config, heads.width) if is_second else _rotary(config, heads.width, kind)
        for kind in ("full_attention", "sliding_attention")
    }

    def norm(x: Value, owner: Weights, name: str, width: int = hidden) -> Value:
        return g.rms_norm(x, owner.offset_gain(name, width), epsilon)

    g = Graph(rotaries["full_attention"].context)
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding, scale=hidden**0.5)
    angles = {kind: g.angles(own.frequencies, own.scale) for kind, own in rotaries.items()}

    for i, kind in enumerate(kinds):
        layer = weights.under(f"layers.{i}")
        q, k, v = g.project(norm(h, layer, "input_layernorm"), *heads.projections(layer))
        if not is_second:
            q = norm(q, layer, "self_attn.q_norm", heads.width)
            k = norm(k, layer, "self_attn.k_norm", heads.width)
        q, k = g.rotary(q, angles[kind], heads.width), g.rotary(k, angles[kind], heads.width)
        reach = window if kind == "sliding_attention" else None
        x = g.attention(q, k, v, heads.width, scale=scale, causal=causal, window=reach, cap=cap)
        h = g.add(h, norm(g.linear(x, heads.output(layer)), layer, "post_attention_layernorm"))

        x = norm(h, layer, "pre_feedforward_layernorm")
        x = g.feed_forward(x, read_feed_forward(layer.under("mlp"), hidden, inner), activation)
        h = g.add(h, norm(x, layer, "post_feedforward_layernorm"))

    cap = config.limit("final_logit_softcapping", 30.0 if is_second else None)
    g.head(norm(h, weights, "norm"), weights.head(embedding, tied=tied), cap)
    return g


def record_vision(config: Config, weights: Weights, processing: ImageProcessing) -> Vision:
    own = Config(config.get("vision_config", dict, {}), config.name)
    tower = clip.record_patch_states(own, weights.under("vision_tower"), processing.size)

    g, part = Graph(config.size("mm_tokens_per_image", 256)), weights.under("multi_modal_projector")
    if isqrt(g.context) ** 2 != g.context or tower.context % g.context:
        config.refuse("mm_tokens_per_image")
    x = g.input(tower.output.width)
    gain = part.offset_gain("mm_soft_emb_norm", x.width)
    x = g.rms_norm(x, gain, own.positive("layer_norm_eps", 1e-6))
    hidden = config.text_part().with_defaults(**_DEFAULTS).size("hidden_size")
    projection = part.tensor("mm_input_projection_weight", x.width, hidden).transposed()
    g.linear(x, Affine(projection), is_sensitive=True)
    return Vision(tower, lambda x: x.mean(axis=1), g, processing, is_causal=False)


def _rotary(config: Config, width: int, kind: str) -> RotarySettings:
    """Gemma 3's. A scaling in an older checkpoint is for the full layers alone."""
    if kind == "full_attention":
        return read_layer_rotary(config, width, kind, config.positive("rope_theta", 1e6))
    unscaled = Config({**config.fields, "rope_scaling": None}, config.name)
    return read_layer_rotary(unscaled, width, kind, config.positive("rope_local_base_freq", 1e4))
