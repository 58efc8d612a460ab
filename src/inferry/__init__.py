"""Inferry: an inference server and library that runs transformers fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferry.backends.runtime import Runtime as Runtime
    from inferry.batching.decorator import Batched as Batched
    from inferry.batching.decorator import batched as batched
    from inferry.core.conversation import ToolCall as ToolCall
    from inferry.core.errors import DeadlineError as DeadlineError
    from inferry.core.errors import InferryError as InferryError
    from inferry.core.errors import InvalidRequestError as InvalidRequestError
    from inferry.core.errors import LoadError as LoadError
    from inferry.core.errors import QueueFullError as QueueFullError
    from inferry.core.errors import WorkerError as WorkerError
    from inferry.core.generation import Completion as Completion
    from inferry.server.app import Server as Server
    from inferry.tasks.encoders import Classifier as Classifier
    from inferry.tasks.encoders import Embedder as Embedder
    from inferry.tasks.encoders import Reranker as Reranker
    from inferry.tasks.encoders import Tagger as Tagger
    from inferry.tasks.encoders import ZeroShot as ZeroShot
    from inferry.tasks.generator import Generator as Generator
    from inferry.tasks.scores import Label as Label
    from inferry.tasks.spans import Span as Span
    from inferry.tasks.speech.transcriber import Transcriber as Transcriber
    from inferry.tasks.speech.transcript import Transcript as Transcript

# Each name is imported on first use, so that `import inferry` costs next to nothing.
_HOMES = {
    "Batched": "batching.decorator",
    "Classifier": "tasks.encoders",
    "Completion": "core.generation",
    "DeadlineError": "core.errors",
    "Embedder": "tasks.encoders",
    "Generator": "tasks.generator",
    "InferryError": "core.errors",
    "InvalidRequestError": "core.errors",
    "Label": "tasks.scores",
    "LoadError": "core.errors",
    "QueueFullError": "core.errors",
    "Reranker": "tasks.encoders",
    "Runtime": "backends.runtime",
    "Server": "server.app",
    "Span": "tasks.spans",
    "Tagger": "tasks.encoders",
    "ToolCall": "core.conversation",
    "Transcriber": "tasks.speech.transcriber",
    "Transcript": "tasks.speech.transcript",
    "WorkerError": "core.errors",
    "ZeroShot": "tasks.encoders",
    "batched": "batching.decorator",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
