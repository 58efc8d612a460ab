"""nomic and gte: BERT with rotary positions and a gated feed-forward."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.encoder_layers import ClassifierHead, LayerSizes, add_head
from inferry.engine.operations import FeedForward, Value
from inferry.engine.rotary import read_rotary
from inferry.engine.weights import Weights

# What the first checkpoints, which came with code of their own, call their settings.
_NOMIC_FIELDS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}
_NOMIC_LACKS = ["prenorm", "causal", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"]
_NOMIC_LACKS += ["moe_every_n_layers", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"]


def record_nomic(config: Config, weights: Weights) -> Graph:
    config.expect(activation_function="swiglu", rotary_emb_fraction=1, rotary_emb_scale_base=None)
    config.expect(**dict.fromkeys(_NOMIC_LACKS, False))
    config = config.renamed(**_NOMIC_FIELDS).with_defaults(
        hidden_act="silu", rope_theta=1e3, max_position_embeddings=2048, type_vocab_size=2
    )
    sizes = LayerSizes.of(config)
    hidden, inner = sizes.hidden, sizes.inner
    g, h, angles = _embed(config, weights, sizes, "emb_ln")

    for i in range(config.size("num_hidden_layers")):
        layer = weights.under(f"encoder.layers.{i}")
        x = _attend(g, g.linear(h, layer.affine("attn.Wqkv", 3 * hidden, hidden)), angles, sizes)
        h = g.linear(x, layer.affine("attn.out_proj", hidden, hidden), residual=h)
        h = g.layer_norm(h, layer.affine("norm1", hidden, bias=True), sizes.epsilon)

        gate, up = (layer.affine(f"mlp.{name}", inner, hidden) for name in ("fc12", "fc11"))
        down = layer.affine("mlp.fc2", hidden, inner)
        h = g.feed_forward(h, FeedForward(gate, up, down), sizes.activation, residual=h)
        h = g.layer_norm(h, layer.affine("norm2", hidden, bias=True), sizes.epsilon)
    return add_head(g, config, weights, ClassifierHead())


def record_gte(config: Config, weights: Weights) -> Graph:
    config.expect(position_embedding_type="rope", layer_norm_type="layer_norm")
    config.expect(logn_attention_scale=False, pack_qkv=True)
    config = config.with_defaults(rope_theta=1.6e5, type_vocab_size=1)
    sizes = LayerSizes.of(config)
    hidden, inner = sizes.hidden, sizes.inner
    g, h, angles = _embed(config, weights, sizes, "embeddings.LayerNorm")

    for i in range(config.size("num_hidden_layers")):
        layer = weights.under(f"encoder.layer.{i}")
        x = g.linear(h, layer.affine("attention.qkv_proj", 3 * hidden, hidden, bias=True))
        x = _attend(g, x, angles, sizes)
        h = g.linear(x, layer.affine("attention.o_proj", hidden, hidden, bias=True), residual=h)
        h = g.layer_norm(h, layer.affine("attn_ln", hidden, bias=True), sizes.epsilon)

        up, gate = layer.affine("mlp.up_gate_proj", 2 * inner, hidden).split(inner, inner)
        down = layer.affine("mlp.down_proj", hidden, inner, bias=True)
        h = g.feed_forward(h, FeedForward(gate, up, down), sizes.activation, residual=h)
        h = g.layer_norm(h, layer.affine("mlp_ln", hidden, bias=True), sizes.epsilon)
    return add_head(g, config, weights, ClassifierHead())


def _embed(
    config: Config, weights: Weights, sizes: LayerSizes, norm: str
) -> tuple[Graph, Value, Value]:
    """A new graph, its first hidden states, and its angles."""
    config.expect(head_dim=sizes.head_width)
    rotary, tables = read_rotary(config, sizes.head_width), weights.under("embeddings")
    g = Graph(rotary.context)
    angles = g.angles(rotary.frequencies, rotary.scale)
    unit = config.size("pad_vocab_size_multiple", 1)
    rows = -(-config.size("vocab_size") // unit) * unit
    h = g.embed(tables.tensor("word_embeddings.weight", rows, sizes.hidden))
    if count := config.get("type_vocab_size", int):
        types = tables.tensor("token_type_embeddings.weight", count, sizes.hidden)
        h = g.embed(types, by="type", added=h)
    return g, g.layer_norm(h, weights.affine(norm, h.width, bias=True), sizes.epsilon), angles


def _attend(g: Graph, together: Value, angles: Value, sizes: LayerSizes) -> Value:
    q, k, v = together.split(*[sizes.hidden] * 3)
    q, k = g.rotary(q, angles, sizes.head_width), g.rotary(k, angles, sizes.head_width)
    return g.attention(q, k, v, sizes.head_width, causal=False)
