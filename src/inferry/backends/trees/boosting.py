"""What XGBoost's and LightGBM's models have in common, and the backend that runs either."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from inferry.backends.base import Options
from inferry.backends.trees.table import Column, Table, TableBackend
from inferry.core.tensors import Array, Tensors, TensorSpec


class Booster(ABC):
    num_features: int
    num_scores: int  # for each row. A classifier of two classes has one
    datatype: str  # of the scores
    is_classifier: bool
    is_multilabel = False  # each score is a classifier of two classes

    @abstractmethod
    def columns(self) -> list[Column]: ...

    @abstractmethod
    def scores(self, matrix: Array) -> Array:
        """`[rows, num_scores]`. A classifier's are probabilities."""

    @abstractmethod
    def contributions(self, matrix: Array) -> Array:
        """SHAP values, as `[rows, num_scores, num_features + 1]` in any shape of that order."""


class BoostedTrees(TableBackend):
    """Its outputs are those of the library's scikit-learn classes."""

    def __init__(self, booster: Booster, options: Options) -> None:
        self._booster, width = booster, booster.num_scores
        has_one_answer = width == 1 or (booster.is_classifier and not booster.is_multilabel)
        shape = (-1,) if has_one_answer else (-1, width)
        outputs = [TensorSpec("predict", booster.datatype, shape)]
        if booster.is_classifier:
            outputs = [
                TensorSpec("predict", "INT64", shape),
                TensorSpec("predict_proba", booster.datatype, (-1, max(width, 2))),
            ]
        super().__init__(Table(booster.columns(), options.inputs), outputs, options)

    def predict(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        scores = self._booster.scores(self.table.matrix(inputs, encodes=True))
        if not self._booster.is_classifier:
            return {"predict": scores[:, 0] if self._booster.num_scores == 1 else scores}
        if self._booster.is_multilabel:
            return {"predict": scores > 0.5, "predict_proba": scores}
        probabilities = for_each_class(scores)
        return {"predict": probabilities.argmax(1), "predict_proba": probabilities}


def for_each_class(probabilities: Array) -> Array:
    """A model of two classes gives only the second's."""
    if probabilities.shape[1] > 1:
        return probabilities
    return np.hstack([1 - probabilities, probabilities])
