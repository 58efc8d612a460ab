"""From logits to answers, best first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Scores = NDArray[np.float64]


class Label(NamedTuple):
    label: str
    score: float


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # of the document, in the list given
    score: float


def sigmoid(logits: ArrayLike) -> Scores:
    scores: Scores = np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64)))
    return scores


def softmax(logits: ArrayLike) -> Scores:
    wide = np.asarray(logits, np.float64)
    scores: Scores = np.exp(wide - np.logaddexp.reduce(wide))
    return scores


def best_first(labels: Sequence[str], scores: Scores, above: float = -np.inf) -> list[Label]:
    kept = (each for each in map(Label, labels, scores.tolist()) if each.score > above)
    return sorted(kept, key=lambda each: -each.score)
