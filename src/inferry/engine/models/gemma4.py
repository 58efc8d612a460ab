"""Gemma 4's text part. Each layer may have an embedding of its own, experts, or borrowed keys."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.layers import Heads, Mixture, read_feed_forward
from inferry.engine.operations import ACTIVATIONS, Value
from inferry.engine.rotary import read_layer_rotary
from inferry.engine.weights import Affine, Weights

_ROTARY = {
    "sliding_attention": {},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_BASES = {"sliding_attention": 1e4, "full_attention": 1e6}


def record(config: Config, weights: Weights) -> Graph:
    weights.ignore("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.")
    config = config.text_part().with_defaults(head_dim=256, rope_parameters=_ROTARY)
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    epsilon = config.positive("rms_norm_eps", 1e-6)
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    tied = config.get("tie_word_embeddings", bool, True)
    causal = config.fields.get("use_bidirectional_attention") != "all"
    window = config.size("sliding_window", 512) // (1 if causal else 2) + (not causal)
    kinds = config.layer_types((i + 1) % 6 for i in range(config.size("num_hidden_layers")))
    kinds[-1] = "full_attention"
    first_borrower = len(kinds) - config.get("num_kv_shared_layers", int, 0)
    if {*kinds[: max(0, first_borrower)]} != {*kinds}:
        config.refuse("num_kv_shared_layers")
    has_experts = config.get("enable_moe_block", bool, False)
    mixture = Mixture.of(config, activation)._replace(router="router.proj") if has_experts else None

    def norm(x: Value, owner: Weights, name: str, width: int = hidden) -> Value:
        return g.rms_norm(x, owner.affine(name, width), epsilon)

    g = Graph(config.size("max_position_embeddings"))
    embedding = weights.embedding("embed_tokens", config.size("vocab_size"), hidden, tied=tied)
    h = g.embed(embedding, scale=hidden**0.5)
    own_inputs = _embed_for_layers(g, h, config, weights, epsilon)
    angles: dict[str, Value] = {}
    lent: dict[str, tuple[Value, Value]] = {}  # the last keys and values of each kind of layer

    for i, kind in enumerate(kinds):
        layer, heads = weights.under(f"layers.{i}"), _heads(config, i, kind)
        if kind not in angles:
            rotary = read_layer_rotary(config, heads.width, kind, _BASES[kind])
            angles[kind] = g.angles(rotary.frequencies, rotary.scale)
        x = norm(h, layer, "input_layernorm")
        if i < first_borrower:
            keys_are_values = kind == "full_attention" and config.get(
                "attention_k_eq_v", bool, False
            )
            q, k, *v = g.project(x, *heads.projections(layer, "qk" if keys_are_values else "qkv"))
            values = g.rms_norm(v[0] if v else k, Affine.constant(heads.width), epsilon)
            k = norm(k, layer, "self_attn.k_norm", heads.width)
            lent[kind] = g.rotary(k, angles[kind], heads.width), values
        else:
            layer.ignore("self_attn.k_", "self_attn.v_")
            [q] = g.project(x, *heads.projections(layer, "q"))
        q = g.rotary(norm(q, layer, "self_attn.q_norm", heads.width), angles[kind], heads.width)
        reach = window if kind == "sliding_attention" else None
        x = g.attention(q, *lent[kind], heads.width, scale=1, causal=causal, window=reach)
        h = g.add(h, norm(g.linear(x, heads.output(layer)), layer, "post_attention_layernorm"))

        is_wide = i >= first_borrower and config.get("use_double_wide_mlp", bool, False)
        dense = read_feed_forward(layer.under("mlp"), hidden, 2 * inner if is_wide else inner)
        x = g.feed_forward(norm(h, layer, "pre_feedforward_layernorm"), dense, activation)
        if mixture:
            gain = layer.tensor("router.scale", hidden).derived(lambda x: x * hidden**-0.5)
            scores = mixture.route(g, g.rms_norm(h, Affine(gain), epsilon), layer)
            scales = layer.tensor("router.per_expert_scale", mixture.experts)
            y = norm(h, layer, "pre_feedforward_layernorm_2")
            y = mixture.add(g, y, layer, scores=scores, scales=scales)
            x = norm(x, layer, "post_feedforward_layernorm_1")
            x = g.add(x, norm(y, layer, "post_feedforward_layernorm_2"))
        x = norm(x, layer, "post_feedforward_layernorm")

        if own_inputs:
            h, own = g.add(h, x), own_inputs[i]
            gate = g.linear(h, layer.affine("per_layer_input_gate", own.width, hidden))
            x = g.multiply(gate, own, activation)
            x = g.linear(x, layer.affine("per_layer_projection", hidden, own.width))
            x = norm(x, layer, "post_per_layer_input_norm")
        h = g.add(h, x, scale=layer.tensor("layer_scalar", 1))

    cap = config.limit("final_logit_softcapping")
    g.head(norm(h, weights, "norm"), weights.head(embedding, tied=tied), cap)
    return g


def _heads(config: Config, index: int, kind: str) -> Heads:
    """Newer checkpoints list how each layer differs. Older ones describe all the full layers."""
    own: dict[str, object] = {}
    if "per_layer_config" in config.fields:
        listed = config.get("per_layer_config", dict, {})
        by_number = {name.lstrip("0") or "0": fields for name, fields in listed.items()}
        own = Config(by_number, config.name).get(str(index), dict, {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config")
    elif kind == "full_attention":
        own["head_dim"] = config.size("global_head_dim", 512)
        if config.fields.get("attention_k_eq_v") and config.fields.get(
            "num_global_key_value_heads"
        ):
            own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    has_bias = config.get("attention_bias", bool, False)
    return Heads.of(Config({**config.fields, **own}, config.name), has_bias=has_bias)


def _embed_for_layers(
    g: Graph, h: Value, config: Config, weights: Weights, epsilon: float
) -> list[Value]:
    """(norm(projection / root of hidden) + root of width * embedding) / root of 2"""
    if not (width := config.get("hidden_size_per_layer_input", int, 256)):
        return []
    layers, rows = (
        config.size("num_hidden_layers"),
        config.size("vocab_size_per_layer_input", 2**18),
    )
    x = g.linear(h, weights.affine("per_layer_model_projection", layers * width, h.width))
    gain = weights.tensor("per_layer_projection_norm.weight", width).derived(lambda x: x * 0.5**0.5)
    x = g.rms_norm(x, Affine(gain), epsilon * h.width)
    table = weights.tensor("embed_tokens_per_layer.weight", rows, layers * width)
    return g.embed(table, added=x, scale=(width / 2) ** 0.5).split(*[width] * layers)
