"""What makes a row of numbers of each picture: the engine, or else transformers."""

from abc import ABC, abstractmethod

import numpy as np

from inferry.engine.checkpoint import Checkpoint
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.executors.base import Executor, Floats
from inferry.engine.graph import Graph
from inferry.engine.image_processing import ImageProcessing, Pixels
from inferry.engine.loading import Settings, new_executor
from inferry.engine.models.outputs import Output
from inferry.fallback.graph import TransformersGraph, record
from inferry.tasks.images import read_image, read_whole


class ImageModel(ABC):
    graph: Graph
    executor: Executor
    step_tokens: int  # a picture counts as the graph's context

    def describe(self) -> dict[str, str | int]:
        return {**self.executor.describe(), "weight_bytes": self.executor.weight_bytes}

    @abstractmethod
    def read(self, given: object, name: str) -> Pixels: ...

    @abstractmethod
    def run(self, pictures: list[Pixels]) -> Floats:
        """The rows are valid until the next call."""


def load_image_model(checkpoint: Checkpoint, settings: Settings, output: Output) -> ImageModel:
    graph = record(checkpoint, settings, output)
    if isinstance(graph, TransformersGraph):
        return _OnTransformers(graph, settings)
    return _OnEngine(checkpoint, graph, settings)


class _OnEngine(ImageModel):
    def __init__(self, checkpoint: Checkpoint, graph: Graph, settings: Settings) -> None:
        self._processing = ImageProcessing.of(checkpoint)
        self._encoder = encoder = Encoder(checkpoint.path, graph, settings)
        self.graph, self.executor, self.step_tokens = graph, encoder.executor, encoder.step_tokens

    def describe(self) -> dict[str, str | int]:
        return {**super().describe(), "image_size": "{}x{}".format(*self._processing.size)}

    def read(self, given: object, name: str) -> Pixels:
        return read_image(given, name, self._processing)

    def run(self, pictures: list[Pixels]) -> Floats:
        ids = [0] * self.graph.context
        patches = (self._processing.patches(each, self.graph.patch_side) for each in pictures)
        # A class token comes first, and has no pixels.
        rows = (np.pad(each, ((len(ids) - len(each), 0), (0, 0))) for each in patches)
        return self._encoder.run([Tokens(ids, inputs=each) for each in rows])


class _OnTransformers(ImageModel):
    """The checkpoint's own processor resizes the pictures, in the worker."""

    step_tokens = 4

    def __init__(self, graph: TransformersGraph, settings: Settings) -> None:
        self.graph, self._session = graph, graph.session
        self.executor = new_executor(graph, settings, self.step_tokens)

    def read(self, given: object, name: str) -> Pixels:
        return read_whole(given, name)

    def run(self, pictures: list[Pixels]) -> Floats:
        return self._session.run("classify", pictures)
