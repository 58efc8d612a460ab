"""A classifier's labels for each text, and a cross-encoder's order for some documents."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral

import numpy as np

from inferry.core.checks import check_number
from inferry.core.errors import InvalidRequestError
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings, record
from inferry.tasks.encoding import EngineTask, Work, check_flag
from inferry.tasks.inputs import Inputs, check_text
from inferry.tasks.scores import Label, Ranked, Scores, best_first, sigmoid, softmax

_SCORINGS: dict[str, Callable[[Floats], Scores]] = {
    "single_label_classification": softmax,
    "multi_label_classification": sigmoid,
    "regression": lambda outputs: outputs.astype(np.float64),
}


class Classification(EngineTask):
    action = "classify text"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        config = checkpoint.config
        self.labels = config.labels()
        scoring = config.choice("problem_type", _SCORINGS, "single_label_classification")
        self._score = sigmoid if scoring is softmax and len(self.labels) == 1 else scoring
        self._load(checkpoint, record(checkpoint), settings)

    def classify(self, inputs: Inputs, *, truncate: object = None) -> Work[list[list[Label]]]:
        sequences, cuts = self._reader.read(inputs, check_flag("truncate", truncate, False))
        return Work(sequences, cuts, self._labelled)

    def _labelled(self, rows: list[Floats]) -> list[list[Label]]:
        return [best_first(self.labels, self._score(row)) for row in rows]


class Reranking(Classification):
    """A classifier with one output, which says how well a document answers a query."""

    action = "rerank documents"

    def rank(
        self, query: object, documents: Inputs, *, top_n: object = None, truncate: object = None
    ) -> Work[list[Ranked]]:
        reader, truncate = self._reader, check_flag("truncate", truncate, False)
        count = None if top_n is None else check_number("top_n", top_n, Integral, 1, math.inf)
        if documents.is_lone or any(isinstance(each, tuple) for each in documents.items):
            raise InvalidRequestError("documents must be a list of texts.", param="documents")
        [[asked]] = reader.split(Inputs([check_text(query, "query")], "query", is_lone=True))
        sequences, cuts = [], []
        for index, [document] in enumerate(reader.split(documents)):
            sequence, length = reader.join([asked, document], reader.limit)
            if length > reader.limit and not truncate:
                raise documents.too_long(index, length, reader.limit, " with the query")
            sequences.append(sequence)
            cuts.append(length > reader.limit)
        return Work(sequences, cuts, partial(_ranking, count))


def _ranking(count: int | None, rows: list[Floats]) -> list[Ranked]:
    logits = [float(row[0]) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: -logits[index])
    scores = sigmoid(logits).tolist()
    return [Ranked(index, scores[index]) for index in order[:count]]
