"""From a checkpoint, or from a task that a program has loaded, to what a server needs of it."""

from inferry.core.model import Capability
from inferry.engine.loading import Settings
from inferry.tasks import generator
from inferry.tasks.generation import TextGeneration


def load_task(source: str, settings: Settings) -> Capability:
    """`source` is a folder, or a name on the hub."""
    return TextGeneration(source, settings)


def capability_of(task: object) -> Capability | None:
    return generator.capability_of(task) if isinstance(task, generator.Generator) else None
