"""From a checkpoint, or from a task that a program has loaded, to what a server needs of it."""

from pathlib import Path

from inferry.core.model import Capability
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import output_of_checkpoint
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoders import classifier_kind
from inferry.tasks.front import Front
from inferry.tasks.generation import TextGeneration
from inferry.tasks.utc import Utc, find_export


def load_task(source: str, settings: Settings) -> Capability:
    """`source` is a folder, a GGUF file, or a name on the hub. Its files say what the task is."""
    if graph := find_export(Path(source).expanduser()):
        return Utc(graph, settings)
    checkpoint = find_checkpoint(source)
    config = checkpoint.config
    output = output_of_checkpoint(checkpoint)
    if output is Output.TOKENS:
        return TextGeneration(checkpoint, settings)
    kind = Embedding if output is Output.STATES else classifier_kind(config)
    return kind(checkpoint, settings)


def capability_of(task: object) -> Capability | None:
    return task._model if isinstance(task, Front) else None
