"""A vector for each text."""

from functools import partial
from numbers import Integral

import numpy as np

from inferry.core.checks import check_number
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.fallback.graph import record
from inferry.tasks.encoding import EngineTask
from inferry.tasks.inputs import Inputs
from inferry.tasks.queueing import Work
from inferry.tasks.sentence_modules import add_modules


class Embedding(EngineTask):
    action = "embed text"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        graph = record(checkpoint, settings, Output.STATES)
        self._recipe = add_modules(checkpoint, graph)
        self._width, self.dimensions = graph.output.width, self._recipe.dimensions
        self.pooling, self.truncates = self._recipe.pooling, self._recipe.truncates
        self._load(checkpoint, graph, settings, self._recipe.max_tokens)

    def describe(self) -> dict[str, str | int]:
        return {**super().describe(), "dimensions": self.dimensions}

    def embed(
        self,
        inputs: Inputs,
        *,
        dimensions: object = None,
        truncate: object = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
    ) -> Work[Floats]:
        """What is left out is as the checkpoint says."""
        width = self.dimensions if dimensions is None else dimensions
        width = check_number("dimensions", width, Integral, 1, self._width)
        truncate = self._truncates(truncate)
        sequences, cuts = self._reader.read(inputs, truncate, self._recipe.editor(prompt_name))
        normalizes = self._recipe.normalizes if normalize is None else normalize
        return Work(sequences, cuts, partial(as_vectors, width, normalizes))


def as_vectors(width: int, normalizes: bool, rows: list[Floats]) -> Floats:
    vectors = np.array([row[:width] for row in rows], np.float32).reshape(-1, width)
    if normalizes:
        vectors /= np.sqrt(np.square(vectors).sum(axis=1, keepdims=True) + 1e-24)
    return vectors
