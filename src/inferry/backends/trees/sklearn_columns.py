"""What a fitted estimator's columns hold. It doesn't record that, but its encoders show it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.preprocessing import FunctionTransformer

from inferry.backends.base import Options
from inferry.backends.trees.table import Column
from inferry.core.tensors import Array

# Where an estimator keeps another, to which it passes its input as it came.
_WRAPPED = ("best_estimator_", "regressor_", "estimator_", "_preprocessor")
_ONE_FOR_EACH = (MultiOutputClassifier, MultiOutputRegressor, OneVsRestClassifier)
_COMPUTED = -1  # the place of any column that a step has made


def read_columns(estimator: Any, options: Options) -> list[Column]:
    """Empty if it doesn't tell how many there are."""
    if takes_text(estimator):
        return [Column("text", "BYTES", missing="")]
    names = getattr(estimator, "feature_names_in_", [""] * getattr(estimator, "n_features_in_", 0))
    columns = [*(Column(str(name)) for name in names), Column()]
    _visit(estimator, range(len(names)), columns, options)
    del columns[_COMPUTED]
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
    if hasattr(estimator, "get_booster") and estimator.__sklearn_is_fitted__():
        from inferry.backends.trees import xgboost

        return xgboost.read_columns(estimator.get_booster())
    if hasattr(estimator, "booster_"):
        from inferry.backends.trees import lightgbm

        return lightgbm.read_columns(estimator.booster_, options)
    return None


def _visit(step: Any, places: Sequence[int], columns: list[Column], options: Options) -> None:
    """Notes what a step shows of the columns that it is given, which are at these places."""
    if not _takes(step, places):
        return
    if steps := getattr(step, "steps", None):
        _visit_pipeline([each for _, each in steps], places, columns, options)
    elif hasattr(step, "transformers_"):
        for transformer, indices in _branches(step):
            _visit(transformer, [places[index] for index in indices], columns, options)
    elif hasattr(step, "build_analyzer"):
        for place in places:
            columns[place] = replace(columns[place], datatype="BYTES", missing="")
    elif len(categories := getattr(step, "categories_", ())) == len(places):
        for place, own in zip(places, categories, strict=True):
            columns[place] = _encoded(columns[place], own)
    elif len(boosted := booster_columns(step, options) or ()) == len(places):
        for place, own in zip(places, boosted, strict=True):
            if own.codes:
                columns[place] = replace(own, name=columns[place].name, is_categorical=True)
    else:
        for inner in _wrapped(step):
            _visit(inner, places, columns, options)


def _visit_pipeline(
    steps: list[Any], places: Sequence[int], columns: list[Column], options: Options
) -> None:
    """An imputer leaves each column in its place, so the step after it still tells of them."""
    first, *rest = steps
    if not _takes(first, places):
        return
    is_imputer = hasattr(first, "statistics_")
    if rest and (is_imputer or first in (None, "passthrough")):
        _visit_pipeline(rest, places, columns, options)
    elif rest and hasattr(first, "transformers_"):
        _visit_pipeline(rest, _passed_on(first, places), columns, options)
    if not is_imputer:
        _visit(first, places, columns, options)
        return
    for place, fill in zip(places, first.statistics_.tolist(), strict=True):
        datatype = "BYTES" if isinstance(fill, str) else columns[place].datatype
        columns[place] = replace(columns[place], datatype=datatype, missing=first.missing_values)


def _takes(step: Any, places: Sequence[int]) -> bool:
    """It doesn't if an earlier step has added or dropped columns, as an imputer may."""
    return getattr(step, "n_features_in_", len(places)) == len(places)


def _passed_on(step: Any, places: Sequence[int]) -> list[int]:
    """For each column that a ColumnTransformer gives, where it was if it is unchanged."""
    spans = step.output_indices_
    passed = [_COMPUTED] * max(span.stop for span in spans.values())
    for name, transformer, _ in step.transformers_:
        is_identity = type(transformer) is FunctionTransformer and transformer.func is None
        if is_identity or transformer == "passthrough":
            passed[spans[name]] = [places[x] for x in step._transformer_to_input_indices[name]]
    return passed


def _encoded(column: Column, categories: Array) -> Column:
    """An encoder tells None from NaN, and can't compare floats with the objects that it knows."""
    if column.is_categorical:
        return column
    known = categories.tolist()
    column = replace(column.with_categories(known), takes_objects=categories.dtype.hasobject)
    return replace(column, missing=None) if None in known else column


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
    if isinstance(step, _ONE_FOR_EACH):
        yield from getattr(step, "estimators_", ())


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
