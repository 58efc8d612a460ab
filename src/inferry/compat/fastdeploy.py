"""FastDeploy 1.x's runtime API. Write `import inferry.compat.fastdeploy as fd`."""

import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from inferry.backends import runtime
from inferry.backends.formats import PADDLES, Format
from inferry.backends.identification import identify
from inferry.compat._fastdeploy_arguments import arguments_for
from inferry.compat._fastdeploy_options import (
    Choices,
    LitePowerMode,
    ModelFormat,
    RuntimeOption,
    choices_of,
)
from inferry.core.errors import InvalidRequestError, LoadError
from inferry.core.paths import user_path
from inferry.core.tensors import DTYPES, Array, TensorSpec

__all__ = ["LitePowerMode", "ModelFormat", "Runtime", "RuntimeOption"]

_FORMATS = {
    ModelFormat.PADDLE: (*PADDLES, Format.LITE),
    ModelFormat.ONNX: (Format.ONNX,),
    ModelFormat.TORCHSCRIPT: (Format.TORCHSCRIPT,),
}


class TensorInfo(NamedTuple):
    name: str
    shape: list[int]
    dtype: np.dtype[Any] | None


class Runtime:
    def __init__(self, runtime_option: RuntimeOption) -> None:
        choices = choices_of(runtime_option)
        if (stated := choices.model_format) not in _FORMATS:
            raise LoadError(f"{stated} needs its chip's own runtime. Give the ONNX.")
        model, weights = (
            self._unpack(stated, *choices.buffers) if choices.buffers else _paths(choices)
        )
        found = (file := identify(model, weights)).format
        if found not in _FORMATS[stated]:
            right = next((name for name, kinds in _FORMATS.items() if found in kinds), None)
            raise LoadError(
                f"The format of {model} is {found.value}, and not {stated}. "
                + (f"Pass model_format={right}." if right else "Use inferry.Runtime.")
            )
        self._runtime = runtime.Runtime(
            model, weights=weights, **arguments_for(runtime_option, file)
        )
        self._profiling, self._profile_seconds = choices.profiling, 0.0

    def infer(self, data: Mapping[str, npt.ArrayLike]) -> list[Array]:
        if self._profiling:
            self._profile(data, *self._profiling)
        return list(self._runtime.infer(data).values())

    def forward(self, *inputs: npt.ArrayLike) -> list[Array]:
        if len(inputs) > self.num_inputs():
            raise InvalidRequestError(
                f"The model takes {self.num_inputs()} inputs, not {len(inputs)}."
            )
        return self.infer(
            {x.name: each for x, each in zip(self._runtime.inputs, inputs, strict=False)}
        )

    def compile(self, warm_datas: Sequence[Sequence[npt.ArrayLike]]) -> bool:
        """TorchScript optimises itself during its first calls."""
        for inputs in warm_datas:
            self.forward(*inputs)
        return True

    def num_inputs(self) -> int:
        return len(self._runtime.inputs)

    def num_outputs(self) -> int:
        return len(self._runtime.outputs)

    def get_input_info(self, index: int) -> TensorInfo:
        return _info(self._runtime.inputs, index)

    def get_output_info(self, index: int) -> TensorInfo:
        return _info(self._runtime.outputs, index)

    def get_profile_time(self) -> float:
        """The mean seconds of a call, after `enable_profiling` and `infer`."""
        return self._profile_seconds

    def _profile(self, data: Mapping[str, npt.ArrayLike], repeat: int, warmup: int) -> None:
        for _ in range(warmup):
            self._runtime.infer(data)
        began = time.perf_counter()
        for _ in range(repeat):
            self._runtime.infer(data)
        self._profile_seconds = (time.perf_counter() - began) / max(repeat, 1)

    def _unpack(self, kind: ModelFormat, model: bytes, weights: bytes) -> tuple[Path, Path | None]:
        """The files are kept, since a worker that crashes reads them again."""
        folder = Path(tempfile.mkdtemp(prefix="inferry-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        is_paddle = kind is ModelFormat.PADDLE
        suffix = (".json" if model.startswith(b"{") else ".pdmodel") if is_paddle else ""
        (file := folder / f"model{suffix}").write_bytes(model)
        if weights:
            (folder / "model.pdiparams").write_bytes(weights)
        return file, None


def _paths(choices: Choices) -> tuple[Path, Path | None]:
    if not choices.model_file:
        raise LoadError("The option names no model. Call its set_model_path first.")
    model = user_path(choices.model_file)
    weights = user_path(choices.params_file) if choices.params_file else None
    if folder := next((each for each in (model, weights) if each and each.is_dir()), None):
        meant = identify(folder)
        files = ", ".join(repr(str(each)) for each in (meant.path, meant.weights) if each)
        raise LoadError(
            f"{folder} is a folder, and files are needed. Call set_model_path({files})."
        )
    return model, weights


def _info(specs: list[TensorSpec], index: int) -> TensorInfo:
    if not 0 <= index < len(specs):
        raise InvalidRequestError(f"The index must be from 0 to {len(specs) - 1}, not {index}.")
    return TensorInfo(
        specs[index].name, list(specs[index].shape), DTYPES.get(specs[index].datatype)
    )
