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
from inferry.engine.loading import Settings
from inferry.engine.recording import record
from inferry.tasks.encoding import EngineTask, Work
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

    def classify(
        self, inputs: Inputs, *, truncate: object = None, raw_scores: bool = False
    ) -> Work[list[list[Label]]]:
        sequences, cuts = self._reader.read(inputs, self._truncates(truncate))
        score = _SCORINGS["regression"] if raw_scores else self._score
        return Work(sequences, cuts, lambda rows: [best_first(self.labels, score(x)) for x in rows])


class Reranking(Classification):
    """A classifier with one output, which says how well a document answers a query."""

    action = "rerank documents"

    def rank(
        self,
        query: object,
        documents: Inputs,
        *,
        top_n: object = None,
        truncate: object = None,
        document_tokens: int | None = None,
        raw_scores: bool = False,
    ) -> Work[list[Ranked]]:
        """`document_tokens` cuts each document first, and allows the rest of the cutting."""
        reader, limit = self._reader, self._reader.limit_for(documents)
        truncate = self._truncates(truncate, document_tokens is not None)
        count = None if top_n is None else check_number("top_n", top_n, Integral, 1, math.inf)
        if documents.is_lone or any(isinstance(each, tuple) for each in documents.items):
            raise InvalidRequestError("documents must be a list of texts.", param="documents")
        [[asked]] = reader.split(Inputs([check_text(query, "query")], "query", is_lone=True))
        sequences, cuts = [], []
        for index, [document] in enumerate(reader.split(documents)):
            kept = document[:document_tokens]
            sequence, length = reader.join([asked, kept], limit)
            if length > limit and not truncate:
                raise documents.too_long(index, length, limit, " with the query")
            sequences.append(sequence)
            cuts.append(length > limit or len(kept) < len(document))
        return Work(sequences, cuts, partial(_ranking, count, raw_scores))


def _ranking(count: int | None, raw_scores: bool, rows: list[Floats]) -> list[Ranked]:
    logits = [float(row[0]) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: -logits[index])
    scores = logits if raw_scores else sigmoid(logits).tolist()
    return [Ranked(index, scores[index]) for index in order[:count]]
