"""What a fitted estimator's columns hold. It doesn't record that, but its encoders show it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from inferry.backends.base import Options
from inferry.backends.trees.table import Column

# Where an estimator keeps another, to which it passes its input as it came.
_WRAPPED = ("best_estimator_", "regressor_", "estimator_", "_preprocessor")


def read_columns(estimator: Any) -> list[Column]:
    """Empty if it doesn't tell how many there are."""
    if takes_text(estimator):
        return [Column("text", "BYTES", missing="")]
    names = getattr(estimator, "feature_names_in_", [""] * getattr(estimator, "n_features_in_", 0))
    columns = [Column(str(name)) for name in names]
    _visit(estimator, range(len(columns)), columns)
    for place in _dropped(estimator):
        columns[place] = replace(columns[place], datatype="BYTES", is_used=False)
    return columns


def takes_text(estimator: Any) -> bool:
    """Whether it starts with a vectorizer, which takes a list of strings and not a table."""
    if steps := getattr(estimator, "steps", None):
        return takes_text(steps[0][1])
    return hasattr(estimator, "build_analyzer") or any(map(takes_text, _wrapped(estimator)))


def booster_columns(estimator: Any, options: Options) -> list[Column] | None:
    """Those of XGBoost's or LightGBM's own scikit-learn classes, which take categories' codes."""
    if hasattr(estimator, "get_booster"):
        from inferry.backends.trees import xgboost

        return xgboost.read_columns(estimator.get_booster())
    if hasattr(estimator, "booster_"):
        from inferry.backends.trees import lightgbm

        return lightgbm.read_columns(estimator.booster_, options)
    return None


def _visit(step: Any, places: Sequence[int], columns: list[Column]) -> None:
    """Notes what a step shows of the columns that it is given, which are at these places."""
    if steps := getattr(step, "steps", None):
        _visit_pipeline([each for _, each in steps], places, columns)
    elif hasattr(step, "transformers_"):
        for transformer, indices in _branches(step):
            _visit(transformer, [places[index] for index in indices], columns)
    elif hasattr(step, "build_analyzer"):
        for place in places:
            columns[place] = replace(columns[place], datatype="BYTES", missing="")
    elif len(categories := getattr(step, "categories_", ())) == len(places):
        for place, own in zip(places, categories, strict=True):
            columns[place] = _encoded(columns[place], own.tolist())
    else:
        for inner in _wrapped(step):
            _visit(inner, places, columns)


def _visit_pipeline(steps: list[Any], places: Sequence[int], columns: list[Column]) -> None:
    """An imputer leaves each column in its place, so the step after it still tells of them."""
    first, *rest = steps
    is_imputer = hasattr(first, "statistics_")
    if rest and (is_imputer or first in (None, "passthrough")):
        _visit_pipeline(rest, places, columns)
    if not is_imputer:
        _visit(first, places, columns)
        return
    for place, fill in zip(places, first.statistics_.tolist(), strict=True):
        datatype = "BYTES" if isinstance(fill, str) else columns[place].datatype
        columns[place] = replace(columns[place], datatype=datatype, missing=first.missing_values)


def _encoded(column: Column, categories: list[Any]) -> Column:
    """An encoder tells None from NaN."""
    column = column.with_categories(categories)
    return replace(column, missing=None) if None in categories else column


def _branches(step: Any) -> list[tuple[Any, list[int]]]:
    """A ColumnTransformer's transformers, each with the columns that it reads."""
    indices = step._transformer_to_input_indices
    found = [(transformer, indices[name]) for name, transformer, _ in step.transformers_]
    return [(transformer, own) for transformer, own in found if own and transformer != "drop"]


def _wrapped(step: Any) -> Iterator[Any]:
    yield from (inner for name in _WRAPPED if (inner := getattr(step, name, None)) is not None)
    yield from (inner for _, inner in getattr(step, "transformer_list", ()))
    yield from getattr(step, "named_estimators_", {}).values()
    yield from (each.estimator for each in getattr(step, "calibrated_classifiers_", ()))


def _dropped(estimator: Any) -> set[int]:
    """The columns that a ColumnTransformer at its very start reads nothing of."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if steps := getattr(estimator, "steps", None):
        return _dropped(steps[0][1])
    if not hasattr(estimator, "transformers_"):
        return set()
    return set(range(estimator.n_features_in_)).difference(
        *(own for _, own in _branches(estimator))
    )
