"""Whether a checkpoint will run, how, and in how much memory, from its config alone."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn

from inferry.core.errors import LoadError, UnimplementedError, quote
from inferry.core.paths import is_gguf, user_path
from inferry.engine import hub
from inferry.engine import operations as ops
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.executors.formats import Formats
from inferry.engine.graph import Graph
from inferry.engine.image_processing import has_text_tower, takes_images
from inferry.engine.models.outputs import Output
from inferry.engine.quantized import MXFP4, Coding, Quantized
from inferry.engine.recording import (
    check_fallback,
    open_checkpoint,
    output_of_checkpoint,
    output_of_class,
    record,
    record_vision,
)
from inferry.engine.stored import SCALED_FP8, Stored
from inferry.engine.weights import Weights
from inferry.fallback.executor import Session
from inferry.fallback.graph import first_sentence
from inferry.fallback.messages import LoadRequest
from inferry.tasks.loading import task_kind


@dataclass(frozen=True)
class Forecast:
    family: str
    action: str
    context: int
    weight_bytes: dict[str, int]  # by precision
    cache_bytes: dict[str, int] = field(default_factory=dict)  # in bf16, by what they are for
    lack: str = ""  # why it takes the slow path, if it does


def forecast(model: str, *, trust_remote_code: bool) -> Forecast:
    """Raises `LoadError` if it won't run."""
    if ":" in model and not is_gguf(user_path(model)):
        raise LoadError(
            f"{quote(model)} can't be checked without its whole file. Name one on disk."
        )
    path, adapter = hub.locate_with_adapter(model, lambda *_: hub.ENOUGH)
    checkpoint = open_checkpoint(path, adapter=adapter)
    output = output_of_checkpoint(checkpoint)
    if output is Output.CLASSES and output_of_class(checkpoint) is Output.TOKENS:
        output = Output.STATES  # two rows of its head are nothing beside the rest
    about = checkpoint.config.get("model_type", str), task_kind(checkpoint).action
    try:
        graph = record(
            checkpoint, output, weights=_Shapes(checkpoint) if checkpoint.path.is_dir() else None
        )
    except UnimplementedError as lack:
        check_fallback(checkpoint, lack)
        order = LoadRequest(
            checkpoint.path, output, (), trust_remote_code, takes_images(checkpoint.config)
        )
        with closing(Session(order, first_sentence(lack))) as session:
            count = session.prepare("count_weights")
        sizes = {"bf16": 2 * count, "fp32": 4 * count}
        return Forecast(*about, session.sizes.context, sizes, lack=session.lack)
    graphs = [graph]
    if has_text_tower(checkpoint.config):
        graphs.append(graph := record(checkpoint, weights=_Shapes(checkpoint), tower="text"))
    if vision := record_vision(checkpoint, _Shapes(checkpoint)):
        graphs += vision.tower, vision.projector
    precisions = "int4", "int8", "bf16", "fp32"
    sizes = {each: sum(Formats(x, each).count_bytes() for x in graphs) for each in precisions}
    context = graph.context
    if output is Output.SPEECH:  # whose graph's context also holds the sound
        context = checkpoint.config.size("max_target_positions", 448)
    return Forecast(*about, context, sizes, _cache_bytes(graph) if output is Output.TOKENS else {})


def _cache_bytes(graph: Graph) -> dict[str, int]:
    layers = {op.keys: op.window for op in graph.operations if isinstance(op, ops.Attention)}
    token_bytes = 8 if graph.has_large_keys else 4  # a key and a value
    per_token = per_sequence = 0
    for keys, window in layers.items():
        if window and window < graph.context:
            per_sequence += window * keys.width * token_bytes
        else:
            per_token += keys.width * token_bytes
    for op in graph.operations:
        if isinstance(op, ops.DeltaRule):
            per_sequence += 2 * 4 * op.key_width * op.values.width  # two states, of float32
    return {"1,000 tokens": 1000 * per_token, "sequence": per_sequence}


class _Shapes(Weights):
    """Has whatever tensor an architecture asks for, with nothing to read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._quantization = Config(checkpoint.config.get("quantization_config", dict, {}))

    def _read(self, checkpoint: Checkpoint) -> dict[str, Stored]:
        return {}

    def tensor(self, name: str, *shape: int) -> Stored:
        name = self._prefix + name
        if name not in self._tensors:
            is_layer = len(shape) == 2 and any(map(str.isdecimal, name.split(".")))
            dtype, coding = self._saved_as(name) if is_layer else ("BF16", None)
            quantized = Quantized(coding, _unread) if coding else None
            self._tensors[name] = Stored.by_rows(shape, dtype, _unread, quantized)
        return self._tensors[name]

    def _saved_as(self, name: str) -> tuple[str, Coding | None]:
        settings = self._quantization
        method = settings.get("quant_method", str, "")
        if not method or (method == "mxfp4" and ".experts." not in name):
            return "BF16", None
        if method == "mxfp4":
            return "MXFP4", MXFP4
        is_packed = method in ("gptq", "awq") or settings.fields.get("format") == "pack-quantized"
        if not is_packed:
            return SCALED_FP8, None
        return "int", Coding(max(4, settings.size("bits", 4)), 32, "float16")


def _unread(*_: int) -> NoReturn:
    raise AssertionError("a forecast reads no weights")
