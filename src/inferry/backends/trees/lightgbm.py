"""LightGBM."""

import logging
import re
from pathlib import Path
from typing import Any

import lightgbm

from inferry.backends.base import Options
from inferry.backends.formats import ModelFile
from inferry.backends.trees.boosting import BoostedTrees, Booster
from inferry.backends.trees.soundness import check_lightgbm
from inferry.backends.trees.table import Column
from inferry.core.tensors import Array

log = logging.getLogger("inferry")

_CLASSIFYING = ("binary", "multiclass", "multiclassova")


def load(file: ModelFile, options: Options) -> BoostedTrees:
    return BoostedTrees(LightBooster(read_model(file.path), options), options)


def read_model(path: Path) -> Any:
    """LightGBM finds each tree by `tree_sizes`, and aborts if an editor or Git has changed one."""
    text = path.read_text("utf-8-sig").strip() + "\n"
    check_lightgbm(path, text)
    return lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))


class LightBooster(Booster):
    datatype = "FP64"

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self.num_features, self.num_scores = model.num_feature(), model.num_model_per_iteration()
        self.is_classifier = _entry(_summary(model), "objective=").partition(" ")[0] in _CLASSIFYING

    def columns(self) -> list[Column]:
        return read_columns(self._model, self._options)

    def scores(self, matrix: Array) -> Array:
        scores: Array = self._model.predict(matrix, num_threads=self._options.num_threads)
        return scores.reshape(len(matrix), self.num_scores)

    def contributions(self, matrix: Array) -> Array:
        threads = self._options.num_threads
        values: Array = self._model.predict(matrix, pred_contrib=True, num_threads=threads)
        return values


def read_columns(model: Any, options: Options) -> list[Column]:
    """A model keeps the categories of a data frame's columns, but not which columns those were."""
    names = model.feature_name()
    are_made_up = names == [f"Column_{index}" for index in range(len(names))]
    columns = [Column("" if are_made_up else name) for name in names]
    if not (categories := model.pandas_categorical):
        return columns
    texts = {spec.name for spec in options.inputs if spec.datatype == "BYTES"}
    declared = {index for index, name in enumerate(names) if name in texts}
    marked = _categorical_features(_summary(model))
    for places in (declared | marked, declared):
        if len(places) == len(categories):
            for index, own in zip(sorted(places), categories, strict=True):
                columns[index] = columns[index].with_categories(own)
            return columns
    log.warning(
        "The LightGBM model has categories for %d columns, and doesn't tell which, so every column "
        "takes numbers, and a category is given by its code. To send the categories themselves, "
        "declare those columns, as in --input NAME:BYTES:-1,1.",
        len(categories),
    )
    return columns


def _summary(model: Any) -> str:
    """Its text with only the first tree."""
    return str(model.model_to_string(num_iteration=1))


def _entry(summary: str, key: str) -> str:
    return summary.partition(f"\n{key}")[2].partition("\n")[0]


def _categorical_features(summary: str) -> set[int]:
    """A numeric feature's info is a range in brackets. A constant one's tells nothing."""
    infos = _entry(summary, "feature_infos=").split()
    listed = _entry(summary, "[categorical_feature: ").removesuffix("]").split(",")
    return {
        index
        for index, info in enumerate(infos)
        if (str(index) in listed if info == "none" else not info.startswith("["))
    }
