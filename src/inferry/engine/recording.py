"""From a checkpoint's files to its graph. No weights are read."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from inferry.core.errors import LoadError, UnimplementedError, missing_extra
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.config import Config
from inferry.engine.gguf.checkpoint import GgufCheckpoint
from inferry.engine.gguf.container import is_gguf
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing, takes_images
from inferry.engine.models import architecture_of
from inferry.engine.models.outputs import WAYS_ROUND, Output, output_of_any
from inferry.engine.weights import Weights

_TASKS = {
    Output.TOKENS: "inferry.Generator",
    Output.STATES: "inferry.Embedder",
    Output.CLASSES: "inferry.Classifier, Reranker or ZeroShot",
    Output.TAGS: "inferry.Tagger",
    Output.SPEECH: "inferry.Transcriber",
}


def open_checkpoint(path: Path, output: Output | None = None) -> Checkpoint:
    """A folder or a GGUF file, if there is a way to run its model and that has `output`."""
    checkpoint = GgufCheckpoint(path) if is_gguf(path) else FolderCheckpoint(path)
    own = output_of_checkpoint(checkpoint)
    if output and output not in (own, output_of_class(checkpoint)):
        raise wrong_output(checkpoint, output)
    return checkpoint


def wrong_output(checkpoint: Checkpoint, wanted: Output) -> LoadError:
    own = output_of_checkpoint(checkpoint)
    return LoadError(
        f"{checkpoint.path} holds {own.value}, not {wanted.value}. "
        f"In Python, load it with {_TASKS[own]}."
    )


def output_of_class(checkpoint: Checkpoint) -> Output:
    try:
        return architecture_of(checkpoint.config)[1]
    except UnimplementedError as lack:
        return check_fallback(checkpoint, lack)


def check_fallback(checkpoint: Checkpoint, lack: UnimplementedError) -> Output:
    """What transformers would output for a model that the engine lacks, if it can be tried."""
    if not checkpoint.path.is_dir():
        raise lack
    if not (output := output_of_any(checkpoint.config)):
        raise UnimplementedError(f"{lack} {WAYS_ROUND}") from None
    if not (find_spec("transformers") and find_spec("torch")):
        extra = missing_extra(
            "Running it on transformers instead, which is slower,", "transformers"
        )
        raise UnimplementedError(f"{lack} {extra}") from None
    return output


def output_of_checkpoint(checkpoint: Checkpoint) -> Output:
    """A decoder that sentence-transformers has saved is an encoder, whatever its class."""
    output, modules = output_of_class(checkpoint), dict(checkpoint.modules())
    if output is not Output.TOKENS or checkpoint.config.get("is_encoder_decoder", bool, False):
        return output
    if "LogitScore" in modules:
        return Output.CLASSES
    is_pooled = isinstance(checkpoint, GgufCheckpoint) and checkpoint.pooling is not None
    return Output.STATES if modules or is_pooled else output


def record(
    checkpoint: Checkpoint,
    output: Output | None = None,
    tokens: Sequence[int] = (),
    weights: Weights | None = None,
    tower: Literal["vision", "text"] = "vision",
) -> Graph:
    """The model's forward pass, by default for what its class outputs.

    With `tokens`, a language model's classes are their logits at the end of each sequence.
    `tower` is for a model that has one for pictures and one for texts.
    """
    config = checkpoint.config
    architecture, own = architecture_of(config)
    if takes_images(config):
        size = list(ImageProcessing.of(checkpoint).size)
        config = Config({**config.fields, "input_size": size, "tower": tower}, config.name)
    weights = weights or Weights(checkpoint)
    if (output or own) in (Output.TOKENS, Output.SPEECH):
        graph = architecture(config, weights)
        graph.select()
    else:
        # A decoder that is used as an encoder may have been saved without its output layer.
        tied = Config({**config.fields, "tie_word_embeddings": True}, config.name)
        graph = architecture(config if tokens else tied, weights)
        if graph.has_head:
            _make_encoder(graph, config, weights, own, tokens)
    weights.check_all_used()
    graph.checkpoint = checkpoint.path
    return graph


def _make_encoder(
    decoder: Graph, config: Config, weights: Weights, output: Output, tokens: Sequence[int]
) -> None:
    head = decoder.remove_head()
    decoder.remove_cache()
    if tokens:
        decoder.some_logits(decoder.pool("last"), head, tokens)
    elif output in (Output.CLASSES, Output.TAGS):
        x = decoder.pool("last") if output is Output.CLASSES else decoder.output
        name = "classifier" if weights.has("classifier.weight") else "score"
        has_bias = weights.has(f"{name}.bias")
        decoder.linear(x, weights.affine(name, len(config.labels()), x.width, bias=has_bias))
