"""T5, and its version 1.1, which Flan-T5 is."""

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import Output, output_of
from inferry.engine.operations import Activation, Value
from inferry.engine.relative_bias import bias_by_distance
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

OUTPUTS = {
    "ForConditionalGeneration": Output.TOKENS,
    "EncoderModel": Output.STATES,
    "Model": Output.TOKENS,
}
# Positions are relative, so the weights set no limit. This is the most that Flan-T5 was tuned on.
_CONTEXT = 2048
_FEED_FORWARDS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-relu": "relu",
    "gated-gelu": "gelu_tanh",
    "gated-silu": "silu",
}


def record(config: Config, weights: Weights) -> Graph:
    config.expect(pruned_heads={})
    vocabulary, hidden = config.size("vocab_size", 32128), config.size("d_model", 512)
    context = max(_CONTEXT, config.size("n_positions", _CONTEXT))
    source_table, table = weights.shared_embeddings(vocabulary, hidden)

    encoder = Graph(context)
    source = _stack(encoder, config, weights.under("encoder"), source_table, None)
    if output_of(config, OUTPUTS) is Output.STATES:
        return encoder
    g = Graph(context, encoder, config.token("decoder_start_token_id", vocabulary, 0))
    h = _stack(g, config, weights.under("decoder"), table, source)
    # Some checkpoints have this, but no version of the model reads it.
    weights.ignore("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias")

    # The first version ties its output layer to the embedding, and scales it down.
    head = weights.head(table, tied=True).weight
    if config.get("scale_decoder_outputs", bool, config.get("tie_word_embeddings", bool, True)):
        head = head.derived(lambda rows: rows * hidden**-0.5)
    g.head(h, Affine(head))
    return g


def _stack(
    g: Graph, config: Config, weights: Weights, table: Stored, source: Value | None
) -> Value:
    """The encoder, or the decoder if given the encoder's output."""
    hidden, inner, head_width = table.shape[1], config.size("d_ff", 2048), config.size("d_kv", 64)
    width = config.size("num_heads", 8) * head_width
    epsilon = config.positive("layer_norm_epsilon", 1e-6)
    activation = config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
    gated = config.get("feed_forward_proj", str, "").startswith("gated")
    layers = config.size("num_layers", 6)
    causal = source is not None
    bias = _relative_bias(config, weights, causal)

    h = g.embed(table)
    for i in range(config.size("num_decoder_layers", layers) if causal else layers):
        part = weights.under(f"block.{i}.layer.0").affine
        x = g.rms_norm(h, part("layer_norm", hidden), epsilon)
        projections = (part(f"SelfAttention.{each}", width, hidden) for each in "qkv")
        q, k, v = g.linear(x, *projections).split(*[width] * 3)
        x = g.attention(q, k, v, head_width, scale=1.0, causal=causal, bias=bias)
        h = g.linear(x, part("SelfAttention.o", hidden, width), residual=h)

        if g.encoder and source:
            part = weights.under(f"block.{i}.layer.1").affine
            projections = (part(f"EncDecAttention.{each}", width, hidden) for each in "kv")
            k, v = g.encoder.linear(source, *projections).split(width, width)
            x = g.rms_norm(h, part("layer_norm", hidden), epsilon)
            q = g.linear(x, part("EncDecAttention.q", width, hidden))
            x = g.cross_attention(q, k, v, head_width, scale=1.0)
            h = g.linear(x, part("EncDecAttention.o", hidden, width), residual=h)

        part = weights.under(f"block.{i}.layer.{2 if causal else 1}").affine
        x = g.rms_norm(h, part("layer_norm", hidden), epsilon)
        gate = part("DenseReluDense.wi_0", inner, hidden) if gated else None
        up = part("DenseReluDense.wi_1" if gated else "DenseReluDense.wi", inner, hidden)
        x = g.linear(x, up, gate=gate, activation=activation)
        h = g.linear(x, part("DenseReluDense.wo", hidden, inner), residual=h)
    return g.rms_norm(h, weights.affine("final_layer_norm", hidden), epsilon)


def _relative_bias(config: Config, weights: Weights, causal: bool) -> Stored:
    heads, buckets = config.size("num_heads", 8), config.size("relative_attention_num_buckets", 32)
    reach = config.size("relative_attention_max_distance", 128)
    if not 1 <= buckets // (2 if causal else 4) < reach:
        config.refuse("relative_attention_num_buckets", "It must suit the greatest distance.")
    table = weights.tensor(
        "block.0.layer.0.SelfAttention.relative_attention_bias.weight", buckets, heads
    )
    return bias_by_distance(table, reach, causal=causal)
