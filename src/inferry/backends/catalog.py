"""The backends, what each can do, and choosing among them. No library is imported here."""

import logging
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from inferry.backends.base import Backend, Options
from inferry.backends.formats import PADDLES, Format, ModelFile
from inferry.backends.identification import unknown
from inferry.core.errors import LoadError, quote
from inferry.core.machine import gpu_count

ENTRY_POINTS = "inferry.backends"


@dataclass(frozen=True)
class Entry:
    """One backend. Another package offers one as an entry point in `inferry.backends`."""

    name: str
    target: str  # its `Backend` as module:Class, or a function that makes one
    reads: Collection[Format]
    devices: Mapping[str, Collection[str]]  # and on each, the precisions that it has below fp32
    _: KW_ONLY
    modules: Collection[str] = ()  # that must be installed
    requirement: str = ""  # what to give pip for them
    settings: Collection[str] | None = ()  # None if it checks them itself
    is_isolated: bool = False  # its library can abort a process, so it runs in one of its own
    threads: int | None = None  # for one call, where none are asked for. None is all of them


_HALVES = ("fp16", "bf16")
_NNADAPTER = (
    "nnadapter_device_names",
    "nnadapter_context_properties",
    "nnadapter_model_cache_dir",
    "nnadapter_subgraph_partition_config_path",
    "nnadapter_mixed_precision_quantization_config_path",
)


def _for_trees(
    name: str, target: str, reads: list[Format], modules: list[str], settings: Collection[str] = ()
) -> Entry:
    """A batch takes too little time to share out, and idle OpenMP threads spin on the cores."""
    return Entry(
        name,
        f"inferry.backends.trees.{target}",
        reads,
        {"cpu": ()},
        modules=modules,
        requirement="inferry[trees]",
        settings=settings,
        threads=1,
    )


# In order of preference, after those that read a format without converting it.
BUILT_IN = (
    Entry(
        "onnxruntime",
        "inferry.backends.onnx:OnnxRuntime",
        [Format.ONNX],
        {"cpu": (), "cuda": ["fp16"], "ascend": ["fp16"]},
        modules=["onnxruntime"],
        requirement="onnxruntime",
        settings=None,
    ),
    Entry(
        "torch",
        "inferry.backends.torch:Torch",
        [Format.TORCHSCRIPT, Format.PT2],
        {"cpu": ["bf16"], "cuda": _HALVES},
        modules=["torch"],
        requirement="inferry[torch]",
        settings=["inference_mode", "optimized_execution", "op_libraries"],
    ),
    Entry(
        "tensorflow",
        "inferry.backends.tensorflow:TensorFlow",
        [Format.SAVED_MODEL, Format.GRAPH_DEF],
        {"cpu": (), "cuda": ()},
        modules=["tensorflow"],
        requirement="inferry[tensorflow]",
        settings=["signature", "tag", "inter_op_thread_count", "op_libraries"],
        is_isolated=True,
    ),
    Entry(
        "paddle",
        "inferry.backends.paddle:Paddle",
        PADDLES,
        {"cpu": (), "cuda": _HALVES},
        modules=["paddle"],
        requirement="inferry[paddle]",
        settings=["onednn", "ir_optim", "tensorrt", "workspace_bytes"],
        is_isolated=True,
    ),
    Entry(
        "openvino",
        "inferry.backends.openvino:OpenVino",
        [Format.IR, Format.ONNX, Format.PADDLE, Format.SAVED_MODEL, Format.TFLITE],
        {"cpu": _HALVES},
        modules=["openvino"],
        requirement="inferry[openvino]",
        settings=None,
    ),
    Entry(
        "paddle_lite",
        "inferry.backends.paddle_lite:PaddleLite",
        [Format.LITE, Format.PADDLE],
        {"cpu": ["fp16"], "ascend": ["fp16"]},
        modules=["paddlelite"],
        requirement="inferry[paddle-lite]",
        settings=["power_mode", *_NNADAPTER],
        is_isolated=True,
    ),
    Entry(
        "tensorrt",
        "inferry.backends.tensorrt:TensorRt",
        [Format.PLAN, Format.ONNX],
        {"cuda": _HALVES},
        modules=["tensorrt", "cuda"],
        requirement="inferry[tensorrt]",
        settings=["workspace_bytes", "op_libraries"],
    ),
    _for_trees("xgboost", "xgboost:load", [Format.XGBOOST], ["xgboost"]),
    _for_trees("lightgbm", "lightgbm:load", [Format.LIGHTGBM], ["lightgbm"]),
    _for_trees("sklearn", "sklearn:load", [Format.PICKLE], ["sklearn"]),
    _for_trees(
        "fil",
        "fil:Fil",
        [Format.XGBOOST, Format.LIGHTGBM],
        ["xgboost", "lightgbm"],
        ["is_classifier", "output_class", "predict_proba", "threshold"],
    ),
)
_CONVERTING = ("onnxruntime", "tensorrt")  # they take Paddle's formats too, by way of ONNX


def entries() -> Iterator[Entry]:
    """Other packages are looked into only once the built-in backends have been passed over."""
    yield from BUILT_IN
    yield from _added()


def named(name: str) -> Entry:
    if entry := next((each for each in entries() if each.name == name), None):
        return entry
    known = ", ".join(each.name for each in entries())
    raise LoadError(f"There is no backend {quote(name)}. There are: {known}, and auto.")


def formats(entry: Entry) -> list[Format]:
    return [*entry.reads, *(PADDLES if entry.name in _CONVERTING else ())]


def lack(entry: Entry, kind: Format | None = None) -> str | None:
    """What to install, if anything, to run a model of this format."""
    if not all(map(find_spec, entry.modules)):
        command = f"pip install '{entry.requirement}'"
        is_too_new = entry.name == "paddle_lite" and sys.version_info >= (3, 11)
        return command + ", on Python 3.10: it has no newer wheel" * is_too_new
    is_converted = kind in formats(entry) and kind not in entry.reads
    if is_converted and not (find_spec("paddle") and find_spec("paddle2onnx")):
        return "pip install 'inferry[paddle]'"
    return None


def load(entry: Entry, file: ModelFile, options: Options) -> Backend:
    module, _, name = entry.target.partition(":")
    backend: Backend = getattr(import_module(module), name)(file, options)
    return backend


def ready(file: ModelFile, options: Options) -> list[str]:
    """The names of those that can run this now, the best first."""
    return [each.name for each in _able(file, options) if not lack(each, file.format)]


def choose(name: str | None, file: ModelFile, options: Options) -> Entry:
    entry = named(name) if name else _default(file, options)
    if objection := _objection(entry, file, options):
        others = " or ".join(each.name for each in _able(file, options))
        raise LoadError(f"The backend {entry.name} {objection}. {_advice(others, file, options)}")
    if command := lack(entry, file.format):
        others = " or ".join(ready(file, options))
        raise LoadError(
            f"The backend {entry.name} needs a package that isn't installed. Run: {command}."
            + f" Or use the backend {others}." * bool(others)
        )
    if options.kind == "cuda" and options.index >= gpu_count():
        raise LoadError(f"There is no {options.device}: {gpu_count()} GPUs are visible. Use cpu.")
    if entry.settings is not None and (strange := options.settings.keys() - set(entry.settings)):
        raise LoadError(
            f"The backend {entry.name} has no setting {quote(min(strange))}. It has: "
            f"{', '.join(entry.settings) or 'none'}."
        )
    return entry


def _able(file: ModelFile, options: Options) -> list[Entry]:
    """Those that could run this, if they were installed, the best first."""
    found = [each for each in entries() if not _objection(each, file, options)]
    found.sort(key=lambda each: file.format not in each.reads)
    return sorted(found, key=lambda each: not _reads_as_other(each, file))


def _reads_as_other(entry: Entry, file: ModelFile) -> bool:
    """Another package's backend keeps the files that were `Format.OTHER` when it was written."""
    trees = (Format.XGBOOST, Format.LIGHTGBM, Format.PICKLE)
    return file.format in trees and Format.OTHER in entry.reads


def _default(file: ModelFile, options: Options) -> Entry:
    first = BUILT_IN[0]
    if file.format in first.reads and not _objection(first, file, options):
        return first
    if found := _able(file, options):
        return min(found, key=lambda each: bool(lack(each, file.format)))
    if reader := next((each for each in entries() if file.format in formats(each)), None):
        return reader  # whose objection will be the error
    raise unknown(file.path)


def _objection(entry: Entry, file: ModelFile, options: Options) -> str | None:
    if file.format not in formats(entry) and not _reads_as_other(entry, file):
        own = ", ".join(each.value for each in formats(entry))
        return f"reads {own}, and the format of {file.path} is {file.format.value}"
    if options.kind not in entry.devices:
        return f"runs on {' and '.join(entry.devices)}, and not on {options.kind}"
    if options.lowered and options.lowered not in entry.devices[options.kind]:
        return f"has no {options.lowered} on {options.kind}"
    return None


def _advice(others: str, file: ModelFile, options: Options) -> str:
    if others:
        return f"Use the backend {others}."
    places = {kind for each in entries() if file.format in formats(each) for kind in each.devices}
    if options.kind in places:
        return "Leave the precision out."
    return f"This format runs on {' or '.join(sorted(places)) or 'no backend'}."


@cache
def _added() -> list[Entry]:
    from importlib.metadata import entry_points

    added = []
    for point in entry_points(group=ENTRY_POINTS):
        try:
            if not isinstance(entry := point.load(), Entry):
                raise TypeError(f"{point.value} is not an Entry")
            added.append(entry)
        except Exception as error:  # one broken package must not take the other backends with it
            logging.getLogger("inferry").warning("The backend %r is broken: %r", point.name, error)
    return added
