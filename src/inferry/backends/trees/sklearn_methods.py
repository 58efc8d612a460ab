"""Calling an estimator's methods, without repeating the work that they share."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.pipeline import Pipeline

_CLASSIFIERS = (RandomForestClassifier, ExtraTreesClassifier)
_REGRESSORS = (RandomForestRegressor, ExtraTreesRegressor)


def offered_methods(estimator: Any) -> list[str]:
    """The one for its answer, and the one for its scores if it has any."""
    groups = [("predict", "transform"), ("predict_proba", "decision_function")]
    found = ([name for name in group if hasattr(estimator, name)] for group in groups)
    return [names[0] for names in found if names]


def call_methods(estimator: Any, rows: Any, methods: Sequence[str]) -> dict[str, Any]:
    """Types are matched exactly, since a subclass may answer in a way of its own."""
    kind = type(estimator)
    if kind is Pipeline and "transform" not in methods:
        for _, step in estimator.steps[:-1]:
            rows = rows if step in (None, "passthrough") else step.transform(rows)
        return call_methods(estimator[-1], rows, methods)
    if kind in _CLASSIFIERS + _REGRESSORS and (estimator.n_jobs, estimator.n_outputs_) == (1, 1):
        if kind in _REGRESSORS:
            return {"predict": _mean_of_trees(estimator, "predict", rows)}
        scores = _mean_of_trees(estimator, "predict_proba", rows)
        results = {"predict": estimator.classes_[scores.argmax(1)], "predict_proba": scores}
        return {method: results[method] for method in methods}
    # A method may change its rows in place.
    return {method: getattr(estimator, method)(copy(rows)) for method in methods}


def _mean_of_trees(forest: Any, method: str, rows: Any) -> Any:
    """The forest's own sum, in its order. There each tree is a joblib task, which costs more."""
    rows = forest._validate_X_predict(rows)
    total = sum(getattr(tree, method)(rows, check_input=False) for tree in forest.estimators_)
    return total / len(forest.estimators_)
