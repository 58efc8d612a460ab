"""From a checkpoint's files to its graph. No weights are read."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from inferry.core.errors import LoadError, UnimplementedError, missing_extra
from inferry.core.paths import is_gguf
from inferry.engine.adapters import Adapter, MergedCheckpoint
from inferry.engine.checkpoint import Checkpoint, FolderCheckpoint
from inferry.engine.config import Config
from inferry.engine.gguf.checkpoint import GgufCheckpoint
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing, processor_config, takes_images
from inferry.engine.models import VISION_PARTS, architecture_of
from inferry.engine.models.outputs import WAYS_ROUND, Output, output_of_any
from inferry.engine.tiles import Vision
from inferry.engine.weights import Weights

_TASKS = {
    Output.TOKENS: "inferry.Generator",
    Output.STATES: "inferry.Embedder",
    Output.CLASSES: "inferry.Classifier, Reranker or ZeroShot",
    Output.TAGS: "inferry.Tagger",
    Output.SPEECH: "inferry.Transcriber",
}


def open_checkpoint(
    path: Path, output: Output | None = None, adapter: Adapter | None = None
) -> Checkpoint:
    """A folder or a GGUF file, if there is a way to run its model and that has `output`."""
    checkpoint = GgufCheckpoint(path) if is_gguf(path) else FolderCheckpoint(path)
    if adapter:
        if is_gguf(path):
            raise LoadError(f"An adapter can't be merged into {path}. Give it with --lora.")
        checkpoint = MergedCheckpoint(path, adapter)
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
    if isinstance(checkpoint, MergedCheckpoint):
        raise LoadError(f"{lack} An adapter needs a base that the engine implements.") from None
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
    **choices: object,
) -> Graph:
    """The model's forward pass, by default for what its class outputs.

    With `tokens`, a language model's classes are their logits at the end of each sequence.
    An architecture finds the `choices` in its config, as CLIP does its `tower`.
    """
    config = checkpoint.config
    architecture, own = architecture_of(config)
    if takes_images(config) and "input_size" not in choices:
        choices["input_size"] = list(ImageProcessing.of(checkpoint).size)
    config = Config({**config.fields, **choices}, config.name)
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
    graph.checkpoint = checkpoint.origin
    return graph


def record_vision(checkpoint: Checkpoint, weights: Weights | None = None) -> Vision | None:
    """Of a language model that has one, and was saved with its processor."""
    config = checkpoint.config
    architecture = VISION_PARTS.get(config.get("model_type", str))
    if not (architecture and processor_config(checkpoint).fields):
        return None
    vision = architecture(config, weights or Weights(checkpoint), ImageProcessing.of(checkpoint))
    vision.tower.checkpoint = checkpoint.origin
    return vision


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
