"""XGBoost's and LightGBM's models behind the tensors and parameters of Triton's FIL backend."""

from collections.abc import Sequence

from inferry.backends.base import Options
from inferry.backends.formats import Format, ModelFile
from inferry.backends.trees import lightgbm, xgboost
from inferry.backends.trees.boosting import Booster, for_each_class
from inferry.backends.trees.table import Column, Table, TableBackend
from inferry.core.errors import LoadError, quote
from inferry.core.tensors import Array, Shape, Tensors, TensorSpec

_INPUT, _OUTPUT, _SHAP = "input__0", "output__0", "treeshap_output"


class Fil(TableBackend):
    """As there, everything is FP32, a category is given by its code, and all the trees count."""

    def __init__(self, file: ModelFile, options: Options) -> None:
        self._booster = booster = _read(file, options)
        self._threshold = _threshold(options)
        self._gives_probabilities = options.switch("predict_proba")
        is_classifier = options.switch("is_classifier", options.switch("output_class"))
        self._gives_class = is_classifier and not self._gives_probabilities
        declared = {spec.name: spec.shape for spec in options.outputs}
        # Configs ask for both probabilities of two classes, or for the second's alone.
        self._gives_both = self._gives_probabilities and declared.get(_OUTPUT, ())[1:] != (1,)
        width = 1 if self._gives_class else max(booster.num_scores, 2 if self._gives_both else 1)
        is_flat = width == 1 and declared.get(_OUTPUT) == (-1,)
        self._shapes: dict[str, Shape] = {_OUTPUT: (-1,) if is_flat else (-1, width)}
        if _SHAP in declared:
            classes = [booster.num_scores] if booster.num_scores > 1 else []
            self._shapes[_SHAP] = (-1, *classes, booster.num_features + 1)
        rows = options.inputs or [TensorSpec(_INPUT, "FP32", ())]
        outputs = [TensorSpec(name, "FP32", shape) for name, shape in self._shapes.items()]
        super().__init__(Table([Column()] * booster.num_features, rows, _INPUT), outputs, options)

    def predict(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        matrix = self.table.matrix(inputs, encodes=False)
        ways = {_OUTPUT: self._answers, _SHAP: self._booster.contributions}
        return {name: ways[name](matrix).reshape(self._shapes[name]) for name in outputs}

    def _answers(self, matrix: Array) -> Array:
        scores = self._booster.scores(matrix)
        if self._gives_class:
            return scores > self._threshold if scores.shape[1] == 1 else scores.argmax(1)
        return for_each_class(scores) if self._gives_both else scores


def _read(file: ModelFile, options: Options) -> Booster:
    if file.format is Format.LIGHTGBM:
        return lightgbm.LightBooster(lightgbm.read_model(file.path), options)
    return xgboost.XGBooster(xgboost.read_model(file.path), options, uses_all_trees=True)


def _threshold(options: Options) -> float:
    text = options.settings.get("threshold", "0.5")
    try:
        return float(text)
    except ValueError:
        raise LoadError(f"The setting threshold is a number, not {quote(text)}.") from None
