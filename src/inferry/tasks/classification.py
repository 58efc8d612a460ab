"""A classifier's labels for each text."""

from collections.abc import Callable

import numpy as np

from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import Config
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings
from inferry.engine.models.outputs import Output
from inferry.fallback.graph import record
from inferry.tasks.encoding import EngineTask
from inferry.tasks.inputs import Inputs
from inferry.tasks.queueing import Work
from inferry.tasks.scores import Label, Scores, best_first, sigmoid, softmax

_SCORINGS: dict[str, Callable[[Floats], Scores]] = {
    "single_label_classification": softmax,
    "multi_label_classification": sigmoid,
    "regression": lambda outputs: outputs.astype(np.float64),
}


def scoring_of(config: Config) -> Callable[[Floats], Scores]:
    scoring = config.choice("problem_type", _SCORINGS, "single_label_classification")
    return sigmoid if scoring is softmax and len(config.labels()) == 1 else scoring


class Classification(EngineTask):
    action = "classify text"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.labels, self._score = checkpoint.config.labels(), scoring_of(checkpoint.config)
        self._load(checkpoint, record(checkpoint, settings, Output.CLASSES), settings)

    def classify(
        self, inputs: Inputs, *, truncate: object = None, raw_scores: bool = False
    ) -> Work[list[list[Label]]]:
        sequences, cuts = self._reader.read(inputs, self._truncates(truncate))
        score = _SCORINGS["regression"] if raw_scores else self._score
        return Work(sequences, cuts, lambda rows: [best_first(self.labels, score(x)) for x in rows])
