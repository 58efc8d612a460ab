"""`inferry.Runtime`: a model file, run by the library that suits it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from inferry.backends.base import Backend, Options
from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.tensors import DTYPES, Array, Tensors, TensorSpec, datatype_of, tensor_error


class Runtime:
    """Runs an ONNX model. Several threads may call it at once.

    `threads` caps the threads of one call. `inputs` and `outputs` list the model's tensors, each
    with a `name`, a `datatype` and a `shape` in which -1 is free.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        self.backend = backend or "onnxruntime"
        self.device = device
        options = Options(device, threads, settings or {})
        self._backend = _load(Path(model).expanduser(), self.backend, options)
        self.inputs, self.outputs = self._backend.inputs, self._backend.outputs
        self._inputs = {spec.name: spec for spec in self.inputs}
        self._required = {spec.name for spec in self.inputs if not spec.optional}
        self._outputs = [spec.name for spec in self.outputs]

    def infer(
        self, inputs: Mapping[str, npt.ArrayLike], outputs: Sequence[str] | None = None
    ) -> Tensors:
        """An array for each output, or for those named. An array's type is never changed."""
        if not isinstance(inputs, Mapping) or not (
            self._required <= inputs.keys() <= self._inputs.keys()
        ):
            given = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise InvalidRequestError(
                f"The model takes a dict of the inputs {list(self._inputs)}, not {quote(given)}."
            )
        if outputs and not set(outputs) <= set(self._outputs):
            raise InvalidRequestError(f"The outputs are {self._outputs}, not {quote(outputs)}.")
        arrays = {name: _prepare(self._inputs[name], value) for name, value in inputs.items()}
        return self._backend.run(arrays, outputs or self._outputs)


def is_model_file(path: Path) -> bool:
    """Whether a `Runtime` is what it is meant for, even if it is missing or broken."""
    return path.suffix == ".onnx" or path.is_file()


def _load(path: Path, backend: str, options: Options) -> Backend:
    if backend != "onnxruntime":
        raise LoadError(f"There is no backend {quote(backend)}. There is onnxruntime.")
    if path.is_dir():
        path /= "model.onnx"
    if not path.is_file():
        raise LoadError(f"There is no file {quote(str(path))}.")
    from inferry.backends.onnx import OnnxRuntime

    return OnnxRuntime(path, options)


def _prepare(spec: TensorSpec, value: npt.ArrayLike) -> Array:
    array = _as_array(spec, value)
    if spec.shape:
        spec.check(datatype_of(array), array.shape)
    else:
        spec.check(datatype_of(array), ())
    if spec.datatype != "BYTES":
        return np.asarray(array, order="C")
    try:
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeDecodeError:
        raise tensor_error(spec.name, "holds bytes that aren't UTF-8") from None
    return np.array(texts, dtype=object).reshape(array.shape)


def _as_array(spec: TensorSpec, value: npt.ArrayLike) -> Array:
    """Python's own numbers have no width, so they take the model's, if they fit it."""
    if hasattr(value, "dtype"):
        return np.asarray(value)
    dtype = DTYPES[spec.datatype]
    try:
        typed = np.asarray(value, dtype)
        if dtype.kind in "biu" and not np.array_equal(typed, value):
            raise ValueError("its values would change")
    except (OverflowError, TypeError, ValueError) as error:
        raise tensor_error(spec.name, f"can't be made an array of {dtype}: {error}") from None
    return typed
