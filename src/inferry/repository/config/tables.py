"""What a config says of a model that takes a table: which file it is, and how inputs are read."""

from collections.abc import Iterable
from pathlib import Path

from inferry.backends.formats import Format
from inferry.backends.identification import is_pickle, tree_format
from inferry.core.errors import quote
from inferry.core.tensors import ColumnSpec, TensorSpec
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

# The parameter that marks a table's model whose backend doesn't, such as one from skl2onnx.
MARK = "tabular"

_XGBOOST = ("model.ubj", "model.json", "model.bst", "xgboost.ubj", "xgboost.json", "xgboost.model")
_FILES_OF = {
    "xgboost": _XGBOOST,
    "lightgbm": ("model.txt", "model.bst"),
    "sklearn": ("model.joblib", "model.pkl", "model.pickle"),
    "fil": (*_XGBOOST, "model.txt"),
}
_FIL_FILES = {
    "xgboost_ubj": "xgboost.ubj",
    "xgboost_json": "xgboost.json",
    "xgboost": "xgboost.model",
    "lightgbm": "model.txt",
}
_BACKEND_OF = {Format.XGBOOST: "xgboost", Format.LIGHTGBM: "lightgbm", None: ""}

BACKENDS = tuple(_FILES_OF)
FILES = tuple(dict.fromkeys(name for names in _FILES_OF.values() for name in names))


def choose_file(
    config: Message, folder: Path | None, report: Report, others: Iterable[str]
) -> bool:
    """Fills in the backend and the file's name, if this is such a model.

    Where the config names neither, the files of `others` come first.
    """
    if config.platform == "fil":
        config.backend = config.backend or "fil"
    given = [config.default_model_filename] if config.default_model_filename else []
    if config.backend in BACKENDS:
        names = given or [*_fil_file(config, report), *_FILES_OF[config.backend]]
        present = [name for name in names if folder and (folder / name).exists()]
        config.default_model_filename = (present or names)[0]
        return True
    if folder is None or config.platform or config.backend not in ("", "auto"):
        return False
    first = next((x for x in given or [*others, *FILES] if (folder / x).exists()), None)
    if first is None or not (backend := _backend_of(folder / first)):
        return False
    config.backend, config.default_model_filename = config.backend or backend, first
    return True


def own_parameters(config: Message) -> list[str]:
    """Those that are heeded here."""
    return [MARK, "model_type"] if config.backend == "fil" else [MARK]


def input_spec(config: Message, tensor: Message) -> TensorSpec:
    """As clients see it. An ONNX model has no missing values but NaN."""
    spec = schema.client_spec(config, tensor)
    is_marked = MARK in config.parameters and config.parameters[MARK].string_value == "true"
    has_cells = config.backend in BACKENDS or (
        is_marked and (config.backend != "onnxruntime" or spec.datatype.startswith("FP"))
    )
    return ColumnSpec(*spec) if has_cells and not tensor.HasField("reshape") else spec


def _backend_of(file: Path) -> str:
    return "sklearn" if is_pickle(file) else _BACKEND_OF[tree_format(file)]


def _fil_file(config: Message, report: Report) -> list[str]:
    kind = schema.parameters(config).get("model_type") if config.backend == "fil" else None
    if kind == "treelite_checkpoint":
        report.error(
            "parameters",
            "A Treelite checkpoint can't be run. Serve the XGBoost, LightGBM or scikit-learn model "
            "that it was made from.",
        )
    elif kind is not None and kind not in _FIL_FILES:
        report.error(
            "parameters", f"model_type is {quote(kind)}. Write one of {', '.join(_FIL_FILES)}."
        )
    return [_FIL_FILES[kind]] if kind in _FIL_FILES else []
