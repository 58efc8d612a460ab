"""From a checkpoint, or from a task that a program has loaded, to what a server needs of it."""

from inferry.core.model import Capability
from inferry.core.paths import user_path
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.hub import find_checkpoint
from inferry.engine.image_processing import takes_images
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.engine.recording import output_of_checkpoint
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoders import classifier_kind, embedder_kind
from inferry.tasks.generation import TextGeneration
from inferry.tasks.handle import ModelHandle
from inferry.tasks.speech.recognition import SpeechRecognition
from inferry.tasks.tagging import Tagging
from inferry.tasks.utc import Utc, find_export
from inferry.tasks.vision import ImageClassification, ImageTask


def load_task(source: str, settings: Settings) -> Capability:
    """`source` is a folder, a GGUF file, or a name on the hub. Its files say what the task is."""
    if graph := find_export(user_path(source)):
        return Utc(graph, settings)
    checkpoint = find_checkpoint(source)
    return task_kind(checkpoint)(checkpoint, settings)


def task_kind(
    checkpoint: Checkpoint,
) -> type[TextGeneration | Embedding | Classification | Tagging | ImageTask | SpeechRecognition]:
    match output_of_checkpoint(checkpoint):
        case Output.CLASSES if takes_images(checkpoint.config):
            return ImageClassification
        case Output.TOKENS:
            return TextGeneration
        case Output.STATES:
            return embedder_kind(checkpoint)
        case Output.TAGS:
            return Tagging
        case Output.SPEECH:
            return SpeechRecognition
    return classifier_kind(checkpoint)


def capability_of(task: object) -> Capability | None:
    return task._model if isinstance(task, ModelHandle) else None
