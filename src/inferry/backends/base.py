"""What every backend is given, and what it offers."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, quote
from inferry.core.machine import thread_budget
from inferry.core.tensors import Array, Shape, Tensors, TensorSpec, strings, tensor_error

UNSTATED = ""  # the datatype of a tensor that neither its file nor the user describes

Specs = tuple[list[TensorSpec], list[TensorSpec]]  # inputs and outputs

_GIST_CHARACTERS = 600


class ShapeRange(NamedTuple):
    least: Shape
    best: Shape
    most: Shape

    def admits(self, shape: Shape) -> bool:
        return len(shape) == len(self.least) and all(
            low <= size <= high
            for low, size, high in zip(self.least, shape, self.most, strict=True)
        )


@dataclass(frozen=True)
class Options:
    """How to run a model. `Runtime` documents the fields."""

    device: str = "cpu"
    threads: int | None = None
    precision: str | None = None
    shapes: Mapping[str, ShapeRange] = field(default_factory=dict)
    cache: Path | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|(cuda|ascend)(:[0-9]{1,3})?", str(self.device)):
            raise LoadError(f"device must be cpu, cuda:N or ascend:N, not {quote(self.device)}.")
        if self.threads is not None and not (type(self.threads) is int and self.threads > 0):
            raise LoadError(f"threads must be a positive integer, not {quote(self.threads)}.")
        if self.precision not in (None, "fp32", "fp16", "bf16"):
            raise LoadError(
                f"A model file's precision is fp32, fp16 or bf16, not {quote(self.precision)}. "
                "For int8, run: inferry convert --int8"
            )

    @property
    def kind(self) -> str:
        """Of the device: cpu, cuda or ascend."""
        return self.device.partition(":")[0]

    @property
    def index(self) -> int:
        """Of the device, among its kind."""
        return int(self.device.partition(":")[2] or 0)

    @property
    def num_threads(self) -> int:
        return self.threads or thread_budget()

    @property
    def lowered(self) -> str | None:
        """The precision, if the user has asked for less than fp32."""
        return None if self.precision == "fp32" else self.precision

    def switch(self, name: str, default: bool = False) -> bool:
        value = self.settings.get(name, str(default)).lower()
        if value not in ("1", "true", "on", "0", "false", "off"):
            raise LoadError(f"The setting {name} is true or false, not {quote(value)}.")
        return value in ("1", "true", "on")

    def number(self, name: str, default: int) -> int:
        if not (value := self.settings.get(name, str(default))).isdecimal():
            raise LoadError(f"The setting {name} is a whole number, not {quote(value)}.")
        return int(value)


class Backend(ABC):
    """A loaded model, made from a `ModelFile` and `Options`.

    An empty shape is that of a scalar, or of a tensor of any rank.
    """

    batching_doubt: str | None = None  # why a table's rows may affect each other's answers
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch_size: int | None = None  # the longest first axis that its file allows
    signature: str | None = None  # the name of the one that was loaded, of a file that has several
    other_signatures: dict[str, Specs] = {}  # noqa: RUF012

    @abstractmethod
    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs are contiguous, fit their specs, and must not be changed.

        The results are the caller's to keep. Several threads may call at once, unless the backend
        is isolated.
        """

    def run_signature(self, name: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """As `run`, for one of `other_signatures`."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Gives back what collecting the object wouldn't at once. It may be run again."""


def wants_tensorrt(options: Options) -> bool:
    """For the backends that can hand parts of a model to it."""
    if options.switch("tensorrt") and options.kind != "cuda":
        raise LoadError(f"TensorRT runs on cuda:N, and not on {options.device}.")
    return options.switch("tensorrt")


def load_op_libraries(options: Options, load: Callable[[str], object]) -> None:
    """Those of the setting `op_libraries`, which hold operators that the runtime lacks."""
    for library in filter(None, options.settings.get("op_libraries", "").split(os.pathsep)):
        try:
            load(library)
        except Exception as error:
            raise LoadError(f"Can't load the op library {quote(library)}: {gist(error)}") from error


def workspace_bytes(options: Options) -> int:
    return options.number("workspace_bytes", 1 << 30)


def ascend_precision_mode(options: Options) -> str:
    """CANN's default is fp16 throughout. The Ascend 310 has no fp32 matrix unit at all."""
    modes = {"fp16": "force_fp16", "fp32": "must_keep_origin_dtype"}
    return modes.get(options.precision or "", "allow_fp32_to_fp16")


def as_text(name: str, array: Array) -> Array:
    """Strings, for a library that takes no bytes."""
    try:
        texts = [each.decode() if isinstance(each, bytes) else str(each) for each in array.flat]
    except UnicodeDecodeError:
        raise tensor_error(name, "holds bytes that aren't UTF-8") from None
    return strings(texts, array.shape)


def unservable(name: str, kind: object, advice: str = "") -> LoadError:
    return LoadError(
        f"The model's {quote(name)} is of the type {kind}, which this backend can't pass.{advice}"
    )


def gist(error: object) -> str:
    """A library's message on one line, without its account of its own source code."""
    text = str(error).rpartition("Error Message Summary:\n")[2]
    text = re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:|\(at \S+:\d+\)|-{8,}", "", text)
    text = re.sub(r"^\[[\d:]+\] \S+:\d+: ", "", text.partition("Stack trace:")[0])  # XGBoost's
    if "Traceback of TorchScript" in text:
        text = text.strip().rpartition("\n")[2]
    if "bad_alloc" in text or isinstance(error, MemoryError):
        return "it asked for more memory than there is, which a damaged file can cause"
    return " ".join(text.split())[:_GIST_CHARACTERS] or type(error).__name__
