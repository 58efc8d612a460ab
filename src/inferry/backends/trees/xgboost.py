"""XGBoost."""

import codecs
import json
import logging
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xgboost

from inferry.backends.base import Options
from inferry.backends.formats import ModelFile, damaged
from inferry.backends.trees.boosting import BoostedTrees, Booster
from inferry.backends.trees.soundness import check_xgboost
from inferry.backends.trees.table import Column
from inferry.core.errors import LoadError, quote
from inferry.core.tensors import Array

log = logging.getLogger("inferry")

_CLASSIFYING = ("binary:logistic", "binary:hinge", "multi:softprob", "multi:softmax")
_INTEGERS = {9: "int8", 10: "uint8", 11: "int16", 13: "int32"}  # by its numbers for their types
_LAST_TO_GARBLE = [3, 2]  # the categories that aren't ASCII, by counting characters as bytes


def load(file: ModelFile, options: Options) -> BoostedTrees:
    return BoostedTrees(XGBooster(read_model(file.path), options), options)


def read_model(path: Path) -> Any:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    if not content:  # which would abort the process
        raise damaged(path, "an XGBoost model")
    if content.startswith(b"{"):
        check_xgboost(path, content)
    try:
        return xgboost.Booster(model_file=bytearray(content))
    except ValueError as error:
        if content.startswith(b"{"):
            raise damaged(path, "an XGBoost model") from error
        raise LoadError(
            f"{path} is neither JSON nor UBJSON. If it is in XGBoost's old binary format, load it "
            "with XGBoost 3.0 or earlier, and call save_model('model.ubj')."
        ) from error


class XGBooster(Booster):
    """As in XGBoost, only a model of its scikit-learn classes stops at its best iteration."""

    datatype = "FP32"

    def __init__(self, model: Any, options: Options, *, uses_all_trees: bool = False) -> None:
        self._model, self._threads = model, options.num_threads
        model.set_param({"nthread": self._threads, "device": "cpu"})
        learner = json.loads(model.save_config())["learner"]
        objective = learner["objective"]["name"]
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        self._gives_class = objective == "multi:softmax"
        estimator = json.loads(model.attr("scikit_learn") or "{}")
        best = None if uses_all_trees or self._is_linear else model.attr("best_iteration")
        self._iterations = (0, int(best) + 1 if estimator and best else 0)
        self.num_features = model.num_features()
        self.num_scores = self.scores(np.zeros((1, self.num_features))).shape[1]
        self.is_classifier = objective in _CLASSIFYING
        if kind := estimator.get("_estimator_type"):
            self.is_classifier = kind == "classifier"
        self.is_multilabel = self.num_scores > 1 and not objective.startswith("multi:")

    def columns(self) -> list[Column]:
        return read_columns(self._model)

    def scores(self, matrix: Array) -> Array:
        scores: Array
        if self._is_linear:
            scores = self._predict_copy(matrix, output_margin=self._gives_class)
        else:
            scores = self._model.inplace_predict(
                matrix,
                iteration_range=self._iterations,
                predict_type="margin" if self._gives_class else "value",
                validate_features=False,
                strict_shape=True,
            )
        if self._gives_class:
            scores = np.exp(scores - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        return scores

    def contributions(self, matrix: Array) -> Array:
        return self._predict_copy(matrix, pred_contribs=True)

    def _predict_copy(self, matrix: Array, **kind: bool) -> Array:
        rows = xgboost.DMatrix(matrix, nthread=self._threads)
        results: Array = self._model.predict(
            rows, validate_features=False, strict_shape=True, **kind
        )
        return results


def read_columns(model: Any) -> list[Column]:
    """Since 3.1, a model that was trained on a data frame keeps its categories."""
    columns = [Column(name) for name in model.feature_names or [""] * model.num_features()]
    if "c" not in (model.feature_types or ()):
        return columns
    saved = msgspec.json.decode(model.save_raw("json"))
    booster = saved["learner"]["gradient_booster"]
    encodings = booster.get("gbtree", booster).get("model", {}).get("cats", {}).get("enc", [])
    for index, encoding in enumerate(encodings):
        if categories := _categories(columns[index].name, encoding, saved["version"]):
            columns[index] = replace(
                columns[index].with_categories(categories),
                takes_unknown=False,
                category_dtype=_INTEGERS.get(encoding.get("type", 0)),
            )
    return columns


def _categories(name: str, encoding: dict[str, Any], version: list[int]) -> list[Any]:
    if "offsets" not in encoding:
        return list(encoding["values"])
    content = bytes(value & 0xFF for value in encoding["values"])
    if content.isascii() or version[:2] > _LAST_TO_GARBLE:
        try:
            return [content[start:end].decode() for start, end in pairwise(encoding["offsets"])]
        except UnicodeDecodeError:
            pass
    log.warning(
        "XGBoost garbles categories that aren't ASCII, so the column %s takes their codes: 0, 1 "
        "and so on, in the order of the training data's categories.",
        quote(name),
    )
    return []
