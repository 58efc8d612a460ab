"""BART."""

from functools import partial

from inferry.engine.config import Config
from inferry.engine.graph import Graph
from inferry.engine.models.outputs import Output, output_of
from inferry.engine.operations import ACTIVATIONS, Value
from inferry.engine.stored import Stored
from inferry.engine.weights import Affine, Weights

OUTPUTS = {
    "ForConditionalGeneration": Output.TOKENS,
    "Model": Output.TOKENS,
    "ForSequenceClassification": Output.CLASSES,
}
_EPSILON = 1e-5
_UNUSED_POSITIONS = 2  # rows at the start of the table


def record(config: Config, weights: Weights) -> Graph:
    config.expect(normalize_before=False, add_final_layer_norm=False)
    vocabulary, hidden = config.size("vocab_size", 50265), config.size("d_model", 1024)
    context = config.size("max_position_embeddings", 1024)
    source_table, table = weights.shared_embeddings(vocabulary, hidden)

    encoder = Graph(context)
    source = _stack(encoder, config, weights, source_table, None)
    g = Graph(context, encoder, config.token("decoder_start_token_id", vocabulary, 2))
    h = _stack(g, config, weights, table, source)

    if output_of(config, OUTPUTS) is Output.CLASSES:
        part = partial(weights.under("classification_head").affine, bias=True)
        x = g.linear(g.select(), part("dense", hidden, hidden), activation="tanh")
        g.linear(x, part("out_proj", len(config.labels()), hidden))
        return g
    head = weights.head(table, tied=config.get("tie_word_embeddings", bool, True))
    if weights.has("final_logits_bias"):
        bias = weights.tensor("final_logits_bias", 1, vocabulary)
        head = Affine(head.weight, bias.derived(lambda rows: rows[0], vocabulary))
    g.head(h, head)
    return g


def _stack(
    g: Graph, config: Config, weights: Weights, table: Stored, source: Value | None
) -> Value:
    """The encoder, or the decoder if given the encoder's output."""
    side = "decoder" if source else "encoder"
    weights = weights.under(side)
    hidden, inner = table.shape[1], config.size(f"{side}_ffn_dim", 4096)
    head_width = config.share(hidden, f"{side}_attention_heads", 16)
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")
    scale = hidden**0.5 if config.get("scale_embedding", bool, False) else 1
    positions = weights.tensor("embed_positions.weight", _UNUSED_POSITIONS + g.context, hidden)
    positions = positions.derived(lambda rows: rows[_UNUSED_POSITIONS:], g.context, hidden)

    h = g.embed(positions, by="position", added=g.embed(table, scale=scale))
    h = g.layer_norm(h, weights.affine("layernorm_embedding", hidden, bias=True), _EPSILON)

    for i in range(config.size(f"{side}_layers", 12)):
        part = partial(weights.under(f"layers.{i}").affine, bias=True)
        projections = (part(f"self_attn.{each}_proj", hidden, hidden) for each in "qkv")
        q, k, v = g.linear(h, *projections).split(*[hidden] * 3)
        x = g.attention(q, k, v, head_width, causal=source is not None)
        h = g.linear(x, part("self_attn.out_proj", hidden, hidden), residual=h)
        h = g.layer_norm(h, part("self_attn_layer_norm", hidden), _EPSILON)

        if g.encoder and source:
            projections = (part(f"encoder_attn.{each}_proj", hidden, hidden) for each in "kv")
            k, v = g.encoder.linear(source, *projections).split(hidden, hidden)
            q = g.linear(h, part("encoder_attn.q_proj", hidden, hidden))
            x = g.cross_attention(q, k, v, head_width)
            h = g.linear(x, part("encoder_attn.out_proj", hidden, hidden), residual=h)
            h = g.layer_norm(h, part("encoder_attn_layer_norm", hidden), _EPSILON)

        x = g.linear(h, part("fc1", inner, hidden), activation=activation)
        h = g.linear(x, part("fc2", hidden, inner), residual=h)
        h = g.layer_norm(h, part("final_layer_norm", hidden), _EPSILON)
    return h
