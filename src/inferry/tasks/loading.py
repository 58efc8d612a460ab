"""From a checkpoint, or from a task that a program has loaded, to what a server needs of it."""

from pathlib import Path

from inferry.core.model import Capability
from inferry.engine.hub import locate
from inferry.engine.loading import Settings, read_config
from inferry.engine.models import architecture_of
from inferry.engine.models.outputs import Output
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoders import classifier_kind
from inferry.tasks.front import Front
from inferry.tasks.generation import TextGeneration
from inferry.tasks.utc import Utc, find_export


def load_task(source: str, settings: Settings) -> Capability:
    """`source` is a folder, or a name on the hub. Its files say what the task is."""
    if graph := find_export(Path(source).expanduser()):
        return Utc(graph, settings)
    folder = locate(source, vet=read_config)
    config = read_config(folder)
    _, output = architecture_of(config)
    if output is Output.TOKENS:
        return TextGeneration(folder, settings)
    kind = Embedding if output is Output.STATES else classifier_kind(config)
    return kind(folder, config, settings)


def capability_of(task: object) -> Capability | None:
    return task._model if isinstance(task, Front) else None
