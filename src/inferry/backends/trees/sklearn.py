"""scikit-learn's estimators and pipelines, from pickles."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from threadpoolctl import ThreadpoolController

from inferry.backends.base import Backend, Options, gist
from inferry.backends.formats import ModelFile
from inferry.backends.trees.boosting import BoostedTrees
from inferry.backends.trees.sklearn_columns import booster_columns, read_columns, takes_text
from inferry.backends.trees.sklearn_methods import call_methods, offered_methods
from inferry.backends.trees.table import Column, Table, TableBackend, encoded
from inferry.core.errors import LoadError, missing_extra
from inferry.core.tensors import Array, Tensors, TensorSpec, datatype_of

log = logging.getLogger("inferry")

_TRIAL_NUMBERS = (1, 3, 8, 2)  # in the rows that a model is tried on
_TRIAL_WORDS = ("good", "bad", "new", "time")

# It is given its columns in their order, as an array, which is much quicker than a data frame.
warnings.filterwarnings("ignore", "X does not have valid feature names, but LGBM")


def load(file: ModelFile, options: Options) -> Backend:
    """XGBoost's and LightGBM's own boosters get pickled too."""
    model = _unpickle(file.path)
    library = type(model).__module__.partition(".")[0] if type(model).__name__ == "Booster" else ""
    if library == "xgboost":
        from inferry.backends.trees.xgboost import XGBooster

        return BoostedTrees(XGBooster(model, options), options)
    if library == "lightgbm":
        from inferry.backends.trees.lightgbm import LightBooster

        return BoostedTrees(LightBooster(model, options), options)
    if not offered_methods(model):
        raise LoadError(
            f"{file.path} holds a {type(model).__name__}, which has no predict or transform. Save "
            "the fitted estimator or pipeline by itself."
        )
    return ScikitLearn(model, options)


class ScikitLearn(TableBackend):
    """Each output is the result of the estimator's method of that name."""

    def __init__(self, estimator: Any, options: Options) -> None:
        self._estimator, self._threads = estimator, options.num_threads
        for part in _parts(estimator, set()):
            if "n_jobs" in vars(part):
                part.set_params(n_jobs=self._threads)
        self._openmp = ThreadpoolController().select(user_api="openmp")
        own = booster_columns(estimator, options)
        self._takes_text = takes_text(estimator)
        self._names = None if own else getattr(estimator, "feature_names_in_", None)
        if self._names is not None and not find_spec("pandas"):
            raise missing_extra("A model that was fitted on a data frame", "trees")
        columns = own or read_columns(estimator, options) or _declared_columns(estimator, options)
        self._encodes = bool(own) or any(each.is_categorical for each in columns)
        self.table = Table(columns, options.inputs)
        super().__init__(self.table, self._try_out(), options)

    def predict(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        with self._openmp.limit(limits=self._threads):
            results = call_methods(self._estimator, self._rows(inputs), outputs)
        return {method: _dense(result) for method, result in results.items()}

    def _rows(self, inputs: Tensors) -> Any:
        """A copy, since a step may change it in place."""
        if self._takes_text:
            return self.table.values(inputs)[0].tolist()
        if self._names is None:
            return self.table.matrix(inputs, encodes=self._encodes).copy()
        import pandas

        if self.table.are_floats:
            matrix = self.table.matrix(inputs, encodes=False)
            return pandas.DataFrame(matrix, columns=self._names, copy=True)
        values = map(_series, self.table.columns, self.table.values(inputs))
        return pandas.DataFrame(dict(zip(self._names, values, strict=True)))

    def _try_out(self) -> list[TensorSpec]:
        """Finds its outputs, and whether a row's answer depends on the rows beside it."""
        methods, name = offered_methods(self._estimator), self.table.inputs[0].name
        whole = np.array([_trial_cells(each) for each in self.table.columns], object).T
        with_gaps = np.vstack([whole, np.full_like(whole[:1], math.nan)])
        for rows in (with_gaps, whole):
            try:
                together = self.predict({name: rows}, methods)
                apart = [self.predict({name: row[None]}, methods) for row in rows]
            except Exception as error:
                self.batching_doubt = f"a trial on made-up rows failed ({gist(error).rstrip('.')})"
                continue
            # A classifier of several targets gives a list of probabilities, which is no tensor.
            kept = {x: array for x, array in together.items() if array.shape[:1] == (len(rows),)}
            agree = all(_agree(kept[x], np.concatenate([each[x] for each in apart])) for x in kept)
            self.batching_doubt = None if agree else "a row's answer depends on the rows beside it"
            return [TensorSpec(x, datatype_of(y), (-1, *y.shape[1:])) for x, y in kept.items()]
        return [_usual_output(self._estimator, method) for method in methods]


def _series(column: Column, values: Array) -> Any:
    """Left to itself, pandas would choose a column's type by the rows that share the batch."""
    import pandas

    if not column.is_categorical:
        return pandas.Series(values, dtype=values.dtype)
    codes = np.nan_to_num(encoded(column, values), nan=-1).astype(np.int32)
    categories = pandas.Index([*column.codes], column.category_dtype)
    return pandas.Series(pandas.Categorical.from_codes(codes, categories))


def _unpickle(path: Path) -> Any:
    log.warning("%s is a pickle, so loading it runs whatever code it holds.", path)
    try:
        return joblib.load(path)
    except (AttributeError, ImportError) as error:
        raise LoadError(
            f"{path} needs code that isn't here: {gist(error)}. Install the packages that it was "
            "saved with, in the same versions. Your own classes and functions must be in a module "
            "on PYTHONPATH, and not in the script that saved it."
        ) from error


def _parts(holder: Any, seen: set[int]) -> Iterator[Any]:
    """All the estimators in it, at any depth."""
    if isinstance(holder, list | tuple):
        for each in holder:
            yield from _parts(each, seen)
    elif hasattr(holder, "set_params") and not isinstance(holder, type) and id(holder) not in seen:
        seen.add(id(holder))
        yield holder
        yield from _parts([*vars(holder).values()], seen)


def _declared_columns(estimator: Any, options: Options) -> list[Column]:
    if len(options.inputs) != 1 or (width := (options.inputs[0].shape or (0,))[-1]) < 1:
        raise LoadError(
            f"The {type(estimator).__name__} doesn't tell how many columns it takes. If it isn't "
            "fitted, fit it. Otherwise give their number, as in --input input:FP64:-1,4."
        )
    return [Column(datatype=options.inputs[0].datatype)] * width


def _trial_cells(column: Column) -> list[Any]:
    known = [each for each in column.codes if each is not None and each == each]
    values = known or (_TRIAL_WORDS if column.datatype == "BYTES" else _TRIAL_NUMBERS)
    return [values[row % len(values)] for row in range(len(_TRIAL_NUMBERS))]


def _dense(result: Any) -> Array:
    """Empty for a list of matrices."""
    if isinstance(result, list) and result and np.ndim(result[0]) > 1:
        return np.empty(0)
    array = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    if array.dtype.hasobject and not any(isinstance(each, str | bytes) for each in array.flat):
        return np.array(array.tolist())
    return array


def _agree(first: Array, second: Array) -> bool:
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _usual_output(estimator: Any, method: str) -> TensorSpec:
    """For a model that couldn't be tried."""
    classes = _dense(getattr(estimator, "classes_", []))
    if method == "predict":
        return TensorSpec(method, datatype_of(classes), (-1,))
    is_one_score = method == "decision_function" and len(classes) <= 2
    return TensorSpec(method, "FP64", (-1,) if is_one_score else (-1, len(classes) or -1))
