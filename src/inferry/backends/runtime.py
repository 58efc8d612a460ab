"""`inferry.Runtime`: a model file, run by the library that suits it."""

import logging
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from inferry.backends import catalog, cells, store
from inferry.backends.base import UNSTATED, Backend, Options, ShapeRange, gist
from inferry.backends.formats import Format, ModelFile, parts
from inferry.backends.identification import identify
from inferry.backends.identification import is_model_file as is_model_file
from inferry.backends.naming import by_index
from inferry.core.errors import InferryError, InvalidRequestError, LoadError, ModelError, quote
from inferry.core.files import first_changed, stamps
from inferry.core.memory import current_account
from inferry.core.paths import user_path
from inferry.core.tensors import (
    DTYPES,
    Array,
    ColumnSpec,
    Tensors,
    TensorSpec,
    datatype_of,
    tensor_error,
)

PathLike: TypeAlias = str | os.PathLike[str]
Declared: TypeAlias = TensorSpec | tuple[str, str, Sequence[int]]

log = logging.getLogger("inferry")


class PickleError(LoadError):
    """A pickle wasn't allowed to load."""


class Runtime:
    """Runs a model as its framework saved it. Several threads may call it at once.

    - `model` is a file, or a folder that holds one model. `weights` is Paddle's or OpenVINO's
      second file, if it isn't beside the first under the same stem.
    - `backend` is by default the format's own library. `auto` is what `inferry tune` found.
    - `device` is `cpu`, `cuda:N` or `ascend:N`. `threads` caps the threads of one call.
    - `precision` lets the backend compute in `fp16` or `bf16`. Otherwise it lowers nothing.
    - `shapes` gives inputs their least, best and greatest shapes. Any outside them is refused.
    - `cache` is the folder for converted models, engines and tuning results.
    - `settings` are the backend's own.
    - `inputs` and `outputs` describe a model whose file doesn't, as (name, datatype, shape).
    - `allow_pickle=False` refuses a pickle, which runs code as it loads.

    The attributes `backend` and `device` say where it runs. `inputs` and `outputs` list the model's
    tensors, each with a `name`, a `datatype` and a `shape` in which -1 is free.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        weights: PathLike | None = None,
        backend: str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        precision: str | None = None,
        shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
        cache: PathLike | None = None,
        settings: Mapping[str, object] | None = None,
        inputs: Iterable[Declared] = (),
        outputs: Iterable[Declared] = (),
        allow_pickle: bool = True,
    ) -> None:
        inputs, outputs = list(inputs), list(outputs)
        options = Options(
            device,
            threads,
            precision,
            {name: _shape_range(name, three) for name, three in (shapes or {}).items()},
            _path(cache) if cache else None,
            {name: str(value) for name, value in (settings or {}).items()},
            list(map(_declared, inputs)),
            list(map(_declared, outputs)),
        )
        file = identify(_path(model), _path(weights) if weights else None)
        if file.format is Format.PICKLE and not allow_pickle:
            raise PickleError(f"{file.path} is a pickle, and loading one runs its code.")
        self._tuning = _tuning(file, options) if backend == "auto" else None
        if self._tuning:
            backend = self._tuning.backend
            options = replace(options, threads=threads or self._tuning.threads)
        self._entry = catalog.choose(None if backend == "auto" else backend, file, options)
        options = replace(options, threads=options.threads or self._entry.threads)
        if options.kind == "cpu":
            current_account().charge("weights", sum(part.stat().st_size for part in parts(file)))
        self._backend = _load(self._entry, file, options)
        self.backend, self.device = self._entry.name, device
        self._name, self._options = os.fspath(model), options
        self.inputs, self.outputs = self._backend.inputs, self._backend.outputs
        self._inputs = {spec.name: spec for spec in self.inputs}
        self._required = {spec.name for spec in self.inputs if not spec.optional}
        self._outputs = [spec.name for spec in self.outputs]
        self._ranges = options.shapes
        _check_ranges(self._ranges, self._inputs)
        if options.kind == "ascend" and not precision:
            log.warning("On Ascend, operators that have no fp32 kernel run %s in fp16.", self._name)
        _warn_if_overruled(self._name, inputs, self.inputs)
        _warn_if_overruled(self._name, outputs, self.outputs)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        precision = self._options.lowered or "its own precision"
        return f"<Runtime {self._name!r}: {self.backend} on {self.device}, in {precision}>"

    def infer(
        self, inputs: Mapping[str, npt.ArrayLike], outputs: Sequence[str] | None = None
    ) -> Tensors:
        """An array for each output, or for those named. Only a table's cells are converted."""
        if not (isinstance(inputs, Mapping) and self._suffices(inputs)):
            inputs = self._renamed(inputs)
        if outputs and self._outputs and not set(outputs) <= set(self._outputs):
            raise InvalidRequestError(f"The outputs are {self._outputs}, not {quote(outputs)}.")
        arrays = {name: _prepare(self._inputs[name], value) for name, value in inputs.items()}
        for name, span in self._ranges.items():
            if name in arrays and not span.admits(shape := arrays[name].shape):
                raise tensor_error(
                    name, f"has the shape {[*shape]}, outside {[*span.least]} to {[*span.most]}"
                )
        try:
            return self._backend.run(arrays, outputs or self._outputs)
        except InferryError:
            raise
        except Exception as error:
            raise ModelError(f"The model failed: {gist(error)}") from error

    def close(self) -> None:
        """Ends its worker process, if it has one. Another call would start it again."""
        self._backend.close()

    def _suffices(self, inputs: Mapping[str, object]) -> bool:
        return self._required <= inputs.keys() <= self._inputs.keys()

    def _renamed(self, inputs: Any) -> Mapping[str, npt.ArrayLike]:
        """PyTorch's arguments also answer to INPUT__0 and the like."""
        is_mapping = isinstance(inputs, Mapping)
        if is_mapping and self.backend == "torch":
            names = by_index(inputs, list(self._inputs)) or {}
            if names and self._suffices(renamed := {names[old]: inputs[old] for old in names}):
                return renamed
        given = list(inputs) if is_mapping else type(inputs).__name__
        raise InvalidRequestError(
            f"The model takes a dict of the inputs {list(self._inputs)}, not {quote(given)}."
        )


def takes_turns(runtime: Runtime) -> bool:
    """Whether it runs one call at a time, so that only another copy would run two."""
    return runtime._entry.is_isolated


def largest_batch(runtime: Runtime) -> int | None:
    """The longest first axis that its file and its `shapes` allow, if they bound it."""
    bounds = [span.most[0] for span in runtime._ranges.values() if span.most]
    return min(filter(None, [runtime._backend.max_batch_size, *bounds]), default=None)


def best_shape(runtime: Runtime, name: str) -> tuple[int, ...] | None:
    return span.best if (span := runtime._ranges.get(name)) else None


def is_lowered(runtime: Runtime) -> bool:
    """Whether it may compute in less than fp32."""
    return bool(runtime._options.lowered) or runtime._options.kind == "ascend"


def thread_count(runtime: Runtime) -> int:
    return runtime._options.num_threads


def loaded_signature(runtime: Runtime) -> str | None:
    return runtime._backend.signature


def takes_table(runtime: Runtime) -> bool:
    return any(isinstance(spec, ColumnSpec) for spec in runtime.inputs)


def batching_doubt(runtime: Runtime) -> str | None:
    """Of a model that takes a table: why its rows may affect each other's answers."""
    return runtime._backend.batching_doubt


def tuned_batch_size(runtime: Runtime) -> int | None:
    return runtime._tuning.batch_size if runtime._tuning else None


def _tuning(file: ModelFile, options: Options) -> store.Tuning | None:
    tuning = store.recall(file, options)
    if tuning and tuning.backend in catalog.ready(file, options):
        return tuning
    log.warning("%s isn't tuned here, so its usual backend runs it. Run: inferry tune", file.path)
    return None


def _load(entry: catalog.Entry, file: ModelFile, options: Options) -> Backend:
    try:
        if entry.is_isolated:
            from inferry.backends.isolation import Isolated

            return Isolated(entry, file, options)
        before = stamps(parts(file))
        backend = catalog.load(entry, file, options)
        if changed := first_changed(before):
            raise LoadError(f"{changed} was changed while it was being loaded.")
        return backend
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(
            f"The backend {entry.name} can't load {file.path} as {file.format.value}: "
            f"{gist(error).rstrip('.')}. If it is cut off or damaged, copy or export it again."
        ) from error


def _path(given: PathLike) -> Path:
    try:
        return user_path(given)
    except TypeError:
        raise LoadError(f"A path is needed, not {quote(given)}.") from None


def _declared(given: Declared) -> TensorSpec:
    if isinstance(given, TensorSpec):
        return given
    try:
        name, datatype, shape = given
        if datatype in DTYPES:
            return TensorSpec(name, datatype, tuple(map(operator.index, shape)))
    except (TypeError, ValueError):
        pass
    raise LoadError(f"Describe a tensor as in ('x', 'FP32', [-1, 3]), not as {quote(given)}.")


def _shape_range(name: str, three: Sequence[Sequence[int]]) -> ShapeRange:
    try:
        span = ShapeRange(*(tuple(map(operator.index, shape)) for shape in three))
        if span.admits(span.best) and min(span.least, default=0) >= 0:
            return span
    except (TypeError, ValueError):
        pass
    raise LoadError(
        f"The shapes of {quote(name)} must be its least, its best and its greatest, not "
        f"{quote(three)}."
    )


def _check_ranges(ranges: Mapping[str, ShapeRange], inputs: Mapping[str, TensorSpec]) -> None:
    for name, span in ranges.items():
        if name not in inputs:
            raise LoadError(f"shapes names {quote(name)}, and the inputs are {list(inputs)}.")
        if inputs[name].shape and not all(map(inputs[name].fits, span)):
            raise LoadError(f"The shapes of {quote(name)} must fit {list(inputs[name].shape)}.")


def _warn_if_overruled(model: str, given: Iterable[Declared], own: list[TensorSpec]) -> None:
    """A `TensorSpec` comes from a config or a tool, which has its own words for a mistake."""
    for spec in (_declared(each) for each in given if not isinstance(each, TensorSpec)):
        if not any(_agree(spec, each) for each in own):
            log.warning(
                "%s describes its own tensors, so %s as %s %s is ignored. They are: %s",
                *(model, quote(spec.name), spec.datatype, list(spec.shape)),
                ", ".join(f"{quote(each.name)} {each.datatype} {[*each.shape]}" for each in own),
            )


def _agree(given: TensorSpec, own: TensorSpec) -> bool:
    if given.name != own.name or len({given.datatype, own.datatype} - {UNSTATED}) > 1:
        return False
    if not (given.shape and own.shape):
        return True
    pairs = zip(given.shape, own.shape, strict=False)
    return len(given.shape) == len(own.shape) and all(a == b or -1 in (a, b) for a, b in pairs)


def _prepare(spec: TensorSpec, value: npt.ArrayLike) -> Array:
    if isinstance(spec, ColumnSpec):
        return cells.prepare(spec, value)
    array = _as_array(spec, value)
    datatype = datatype_of(array)
    if spec.datatype != UNSTATED:
        spec.check(datatype, array.shape if spec.shape else ())
    return np.asarray(array, object if datatype == "BYTES" else None, order="C")


def _as_array(spec: TensorSpec, value: npt.ArrayLike) -> Array:
    """Python's own numbers have no width, so they take the model's, if they fit it."""
    if hasattr(value, "dtype"):
        return np.asarray(value)
    dtype = DTYPES.get(spec.datatype)
    try:
        typed = np.asarray(value, dtype)
        if dtype is None:  # as PyTorch would take them
            return typed.astype(np.float32) if typed.dtype.kind == "f" else typed
        if dtype.kind in "biu" and not np.array_equal(typed, value):
            raise ValueError("its values would change")
    except (OverflowError, TypeError, ValueError) as error:
        raise tensor_error(spec.name, f"can't be made an array of {dtype}: {error}") from None
    return typed
