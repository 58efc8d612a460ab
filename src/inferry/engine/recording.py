"""From a checkpoint's files to its graph. No weights are read."""

from pathlib import Path

from inferry.core.errors import LoadError
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.config import Config
from inferry.engine.gguf.checkpoint import GgufCheckpoint
from inferry.engine.gguf.container import is_gguf
from inferry.engine.graph import Graph
from inferry.engine.models import architecture_of
from inferry.engine.models.outputs import Output
from inferry.engine.weights import Weights

_TASKS = {
    Output.TOKENS: "inferry.Generator",
    Output.STATES: "inferry.Embedder",
    Output.CLASSES: "inferry.Classifier, Reranker or ZeroShot",
    Output.TAGS: "inferry.Tagger",
}


def open_checkpoint(path: Path, output: Output | None = None) -> Checkpoint:
    """A folder or a GGUF file, if the engine implements its model and that has `output`."""
    checkpoint = GgufCheckpoint(path) if is_gguf(path) else FolderCheckpoint(path)
    own = output_of_checkpoint(checkpoint)
    if output and output not in (own, architecture_of(checkpoint.config)[1]):
        raise LoadError(
            f"{path} holds {own.value}, not {output.value}. In Python, load it with {_TASKS[own]}."
        )
    return checkpoint


def output_of_checkpoint(checkpoint: Checkpoint) -> Output:
    """A decoder that sentence-transformers has saved is an embedding model, whatever its class."""
    config = checkpoint.config
    _, output = architecture_of(config)
    is_decoder = output is Output.TOKENS and not config.get("is_encoder_decoder", bool, False)
    is_pooled = isinstance(checkpoint, GgufCheckpoint) and checkpoint.pooling is not None
    has_modules = (checkpoint.path / "modules.json").exists()
    return Output.STATES if is_decoder and (is_pooled or has_modules) else output


def record(checkpoint: Checkpoint, output: Output | None = None) -> Graph:
    """The model's forward pass, by default for what its class outputs."""
    config, weights = checkpoint.config, Weights(checkpoint)
    architecture, own = architecture_of(config)
    if (output or own) is Output.TOKENS:
        graph = architecture(config, weights)
        graph.select()
    else:
        # A decoder that is used as an encoder may have been saved without its output layer.
        graph = architecture(Config({**config.fields, "tie_word_embeddings": True}), weights)
        if graph.has_head:
            graph.remove_head()
            graph.remove_cache()
            if own is Output.CLASSES:
                x = graph.pool("last")
                graph.linear(x, weights.affine("score", len(config.labels()), x.width))
            elif own is Output.TAGS:
                name = "classifier" if weights.has("classifier.weight") else "score"
                shape, bias = (
                    (len(config.labels()), graph.output.width),
                    weights.has(f"{name}.bias"),
                )
                graph.linear(graph.output, weights.affine(name, *shape, bias=bias))
    weights.check_all_used()
    return graph
