"""Converting a model to ONNX, and keeping the result only if it gives the same answers."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.text_format import MessageToString

from inferry.backends import exporters
from inferry.backends.formats import PADDLES, Format, ModelFile
from inferry.backends.identification import identify
from inferry.backends.isolation import LibraryError, in_worker
from inferry.backends.runtime import Runtime
from inferry.core.errors import InferryError, LoadError, WorkerError
from inferry.core.tensors import Tensors, TensorSpec
from inferry.repository.batch_axis import choose_batch_size
from inferry.repository.config import completion
from inferry.repository.config.report import Report
from inferry.repository.config.schema import ModelConfig
from inferry.tools.samples import Samples, distance

# What each format's exporter imports, and the extra that has it.
_NEEDS = {
    Format.ONNX: (["onnx"], "convert"),
    Format.TORCHSCRIPT: (["torch", "onnx"], "torch,convert"),
    Format.PT2: (["torch", "onnxscript"], "torch,convert"),
    Format.SAVED_MODEL: (["tensorflow", "tf2onnx"], "tensorflow"),
    **dict.fromkeys(PADDLES, (["paddle", "paddle2onnx"], "paddle")),
}
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.1
_BATCH_SIZE = 8  # in a repository entry
_CALIBRATION_ROWS = 256


@dataclass(frozen=True)
class ConversionJob:
    """The command's help documents the fields."""

    source: Path
    target: Path
    opset: int | None = None
    inputs: Sequence[TensorSpec] = ()
    sample: Path | None = None
    int8: bool = False
    tolerance: float | None = None


class ConversionResult(NamedTuple):
    file: Path
    opset: int
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    distance: float


def convert(job: ConversionJob) -> ConversionResult:
    """A target that doesn't end in .onnx is a model's folder in a repository."""
    file, is_entry = identify(job.source), job.target.suffix != ".onnx"
    _check(job, file)
    with Runtime(job.source, inputs=job.inputs) as original:
        samples = Samples(original.inputs, job.inputs, job.sample)
        # Sizes other than the export's own show up any that it has frozen.
        trials = [samples.make(1), samples.make(3, 64)]
        references = list(map(original.infer, trials))
    try:
        job.target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=job.target.parent, prefix=".") as drafts:
            made = Path(drafts, job.target.name)
            draft = made / "1" / "model.onnx" if is_entry else made
            draft.parent.mkdir(parents=True, exist_ok=True)
            opset = _export(job, file, original, samples, draft)
            converted = Runtime(draft)
            gap = _compare(job, converted, trials, references)
            if is_entry:
                (made / "config.pbtxt").write_text(_config(converted), "utf-8")
            for part in Path(drafts).iterdir():
                part.rename(job.target.with_name(part.name))
    except OSError as error:
        raise LoadError(f"Can't write {job.target}: {error.strerror}.") from None
    written = job.target.parent / draft.relative_to(drafts)
    return ConversionResult(written, opset, converted.inputs, converted.outputs, gap)


def _check(job: ConversionJob, file: ModelFile) -> None:
    if job.target.exists():
        raise LoadError(f"{job.target} is there already. Remove it, or name another.")
    if file.format not in _NEEDS:
        formats = ", ".join(each.value for each in _NEEDS)
        raise LoadError(f"The format of {file.path} is {file.format.value}. Give one of {formats}.")
    modules, extra = _NEEDS[file.format]
    if not all(map(find_spec, [*modules, "onnx"])):
        raise LoadError(f"Converting this needs more packages. Run: pip install 'inferry[{extra}]'")


def _export(
    job: ConversionJob, file: ModelFile, original: Runtime, samples: Samples, draft: Path
) -> int:
    """Returns the opset."""
    opset = job.opset or exporters.OPSET
    try:
        with tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            plain = Path(scratch, draft.name) if job.int8 else draft
            if file.format is Format.ONNX:
                in_worker(_rewrite, file.path, job.opset, plain)
            elif file.format is Format.SAVED_MODEL:
                in_worker(exporters.from_saved_model, file, opset, plain)
            elif file.format in PADDLES:
                in_worker(exporters.from_paddle, file, opset, plain)
            else:
                tensors = samples.specs, original.outputs, samples.make(2)
                in_worker(exporters.from_torch, file, opset, plain, *tensors)
            if job.int8:
                in_worker(_quantise, plain, draft, _calibration(samples))
    except (LibraryError, WorkerError) as error:
        raise LoadError(f"Can't convert {file.path}: {error}") from error
    if (actual := _opset_of(draft)) != (job.opset or actual):
        raise LoadError(
            f"The exporter can't write opset {job.opset}. It gave {actual}: ask for that."
        )
    return actual


def _compare(
    job: ConversionJob, model: Runtime, trials: list[Tensors], wanted: list[Tensors]
) -> float:
    taken = {spec.name for spec in model.inputs}  # an exporter drops the inputs that nothing reads
    try:
        given = [model.infer({x: each[x] for x in each.keys() & taken}) for each in trials]
    except InferryError as error:
        raise LoadError(
            f"The converted model can't run, so nothing was written. {error}"
        ) from error
    gap = max(map(distance, given, wanted))
    usual = _INT8_TOLERANCE if job.int8 else _TOLERANCE
    if gap > (tolerance := usual if job.tolerance is None else job.tolerance):
        raise LoadError(
            f"The outputs differ by {gap:.2g} of their greatest value, and the tolerance is "
            f"{tolerance:g}, so nothing was written. Give real inputs with --sample, or raise "
            "--tolerance."
        )
    return gap


def _config(model: Runtime) -> str:
    """It has no name, so that its folder can be renamed."""
    config = ModelConfig(backend="onnxruntime")
    choose_batch_size(config, model, _BATCH_SIZE, Report(""))
    completion.complete(config, model.inputs, model.outputs)
    return MessageToString(config, use_short_repeated_primitives=True)


def _calibration(samples: Samples) -> list[Tensors]:
    if not (samples.arrays and samples.can_batch):
        return [samples.arrays] if samples.arrays else []
    rows = min(_CALIBRATION_ROWS, *map(len, samples.arrays.values()))
    return [{x: array[i : i + 1] for x, array in samples.arrays.items()} for i in range(rows)]


def _opset_of(file: Path) -> int:
    import onnx

    imports = onnx.load(file, load_external_data=False).opset_import
    return int(next(each.version for each in imports if each.domain in ("", "ai.onnx")))


# The rest runs in a worker, where the libraries may print or crash as they please.


def _rewrite(source: Path, opset: int | None, target: Path) -> None:
    import onnx.version_converter

    model = onnx.load(source)
    model = onnx.version_converter.convert_version(model, opset) if opset else model
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > 1 << 30
    onnx.save(model, target, save_as_external_data=is_large, location=f"{target.name}.data")


def _hoist_constants(file: Path) -> None:
    """Paddle's exporter writes weights as nodes, which the quantiser takes for activations."""
    import onnx

    model = onnx.load(file, load_external_data=False)
    graph = model.graph
    for i, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[i]
    onnx.save(model, file)


def _quantise(source: Path, target: Path, calibration: list[Tensors]) -> None:
    """With real inputs to go by, activations get fixed scales, which convolutions need."""
    import onnx
    from onnxruntime import quantization

    class Reader:
        def get_next(self) -> Any:
            return calibration.pop() if calibration else None

    _hoist_constants(source)
    options = {"per_channel": True, "use_external_data_format": Path(f"{source}.data").exists()}
    # On an x86 without VNNI, sums of products with full 8-bit signed weights saturate.
    options["reduce_range"] = True
    if calibration:
        quantization.quantize_static(source, target, Reader(), **options)
    else:
        quantization.quantize_dynamic(source, target, ["MatMul", "Gather"], **options)
    graph = onnx.load(target, load_external_data=False).graph
    if not any("QuantizeLinear" in node.op_type.replace("Deq", "Q") for node in graph.node):
        raise LoadError("Without --sample, only matrix products become int8, and it has none.")
