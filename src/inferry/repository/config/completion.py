"""Filling a config's gaps from its model's files, and checking it against them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import quote
from inferry.core.tensors import TensorSpec
from inferry.repository.config import schema, tables
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message
from inferry.repository.description import Description, describe_tensors


class BackendFormat(NamedTuple):
    backend: str
    platform: str
    file: str


# In the order in which a version's folder is searched.
FORMATS = (
    BackendFormat("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    BackendFormat("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    BackendFormat("tensorrt", "tensorrt_plan", "model.plan"),
    BackendFormat("onnxruntime", "onnxruntime_onnx", "model.onnx"),
    BackendFormat("openvino", "", "model.xml"),
    BackendFormat("pytorch", "pytorch_libtorch", "model.pt"),
    BackendFormat("pytorch", "torch_aoti", "model.pt2"),
    BackendFormat("python", "", "model.py"),
    BackendFormat("inferry", "", "config.json"),
    BackendFormat("inferry", "", "model.gguf"),
    BackendFormat("paddle", "", "model.pdmodel"),
    BackendFormat("paddle", "", "model.json"),
    BackendFormat("paddle_lite", "", "model.nb"),
    BackendFormat("openvino", "", "model.tflite"),
)
SAVED_MODEL = "saved_model.pb"  # which TF Serving keeps in the version's folder itself
_OTHER_SUFFIXES = {".pb": ".graphdef", ".pth": ".pt", ".torchscript": ".pt", ".engine": ".plan"}
_NOT_RUNTIMES = ("python", "inferry")


def choose_format(config: Message, folder: Path | None, report: Report) -> None:
    """Fills in whichever of the backend, the platform and the file's name are missing."""
    if config.platform == "ensemble" or config.HasField("ensemble_scheduling"):
        return
    if tables.choose_file(config, folder, report, [each.file for each in FORMATS]):
        return
    formats = [each for each in FORMATS if config.backend in ("", each.backend)]
    if config.platform and config.platform != config.backend:
        known = [each for each in FORMATS if each.platform == config.platform]
        if not config.backend and not known:
            names = ", ".join(each.platform for each in FORMATS if each.platform)
            report.error(
                "platform", f"This platform is unknown. Write a backend, or one of {names}."
            )
        elif formats and known and known[0] not in formats:
            report.error(
                "platform", f"This platform is the backend {known[0].backend}'s. Remove one."
            )
        formats = known or formats
    if folder and _is_bare_saved_model(folder) and config.backend not in _NOT_RUNTIMES:
        config.default_model_filename = config.default_model_filename or SAVED_MODEL
    named = Path(config.default_model_filename).suffix
    named = _OTHER_SUFFIXES.get(named, named)
    if config.default_model_filename == SAVED_MODEL:
        named = ".savedmodel"
    found = [
        each
        for each in formats
        if (Path(each.file).suffix == named if named else folder and (folder / each.file).exists())
    ]
    if not (found or named) and folder and config.backend not in ("", *_NOT_RUNTIMES):
        # A runtime may read another's format. If it doesn't, it will say which one does.
        graphs = (each.file for each in FORMATS if each.backend not in _NOT_RUNTIMES)
        config.default_model_filename = next((x for x in graphs if (folder / x).exists()), "")
    if found or (formats and (config.backend or config.platform)):
        chosen = (found or formats)[0]
        config.backend = config.backend or chosen.backend
        config.platform = config.platform or chosen.platform
        config.default_model_filename = config.default_model_filename or chosen.file


def add_defaults(config: Message) -> None:
    if not config.HasField("version_policy"):
        config.version_policy.latest.num_versions = 1
    for holder, field in ((config, "dynamic_batching"), (config.sequence_batching, "oldest")):
        sizes = getattr(holder, field).preferred_batch_size
        if holder.HasField(field) and config.max_batch_size and not sizes:
            sizes.append(config.max_batch_size)
    if config.HasField("sequence_batching"):
        batching = config.sequence_batching
        batching.max_sequence_idle_microseconds = batching.max_sequence_idle_microseconds or 10**6


def complete(config: Message, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
    """Lists the model's tensors, once `max_batch_size` is settled."""
    if not (config.input and config.output):
        list_tensors(config, describe_tensors(inputs, outputs, config.max_batch_size))


def list_tensors(config: Message, model: Description) -> None:
    """The inputs, if the config lists none, and likewise the outputs."""
    config.max_batch_size = model.max_batch_size
    if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
        config.dynamic_batching.SetInParent()
    supplied = {name for names in supplied_by_server(config) for name in names}
    for tensors, specs, reshapes in (
        (config.input, model.inputs, model.input_reshapes),
        (config.output, model.outputs, model.output_reshapes),
    ):
        for spec in () if tensors else (each for each in specs if each.name not in supplied):
            dims = spec.shape[1:] if config.max_batch_size else spec.shape
            tensor = tensors.add(
                name=spec.name, data_type=schema.data_type(spec.datatype), dims=dims
            )
            if spec.optional:
                tensor.optional = True
            if spec.name in reshapes:  # a scalar
                tensor.reshape.SetInParent()


def check_fit(
    config: Message, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], report: Report
) -> None:
    for role, specs in (("input", inputs), ("output", outputs)):
        by_name = {spec.name: spec for spec in specs}
        for index, tensor in enumerate(getattr(config, role)):
            field = f"{role}[{index}]"
            if tensor.name in by_name:
                _check_tensor_fit(config, tensor, by_name[tensor.name], field, report)
            else:
                report.error(
                    f"{field}.name",
                    f"The model has no {role} {quote(tensor.name)}. Write one of: "
                    f"{', '.join(by_name)}.",
                )
    declared = {each.name for each in config.input}.union(supplied_by_server(config)[0])
    for spec in inputs:
        if spec.name not in declared and not spec.optional:
            report.error(
                "input",
                f"The model also takes {quote(spec.name)}, {spec.datatype} {list(spec.shape)}. "
                "Add it to the inputs.",
            )


def note_doubtful_dims(config: Message, report: Report) -> None:
    """For where no model file can tell whether a leading -1 was meant as the batch."""
    for role in ("input", "output"):
        for index, tensor in enumerate(getattr(config, role)):
            dims = list(tensor.dims)
            if config.max_batch_size and len(dims) > 1 and dims[0] == -1 and -1 not in dims[1:]:
                report.note(
                    f"{role}[{index}].dims",
                    f"With batching on, dims leave out the batch, so {quote(tensor.name)} is "
                    f"{[-1, *dims]}. If its -1 was meant as the batch, write dims: {dims[1:]}.",
                )


def supplied_by_server(config: Message) -> tuple[list[str], list[str]]:
    """The inputs that no client sends, and the outputs that are kept as state."""
    sequences = config.sequence_batching
    inputs = [
        *(name for each in config.batch_input for name in each.target_name),
        *(each.name for each in sequences.control_input),
        *(each.input_name for each in sequences.state),
    ]
    return inputs, [each.output_name for each in sequences.state]


def _is_bare_saved_model(folder: Path) -> bool:
    return (folder / SAVED_MODEL).exists() and not any((folder / x.file).exists() for x in FORMATS)


def _check_tensor_fit(
    config: Message, tensor: Message, spec: TensorSpec, field: str, report: Report
) -> None:
    name, actual = quote(tensor.name), list(spec.shape)
    if schema.datatype(tensor) != spec.datatype:
        report.error(
            f"{field}.data_type",
            f"In the model, {name} is {spec.datatype}. Write {schema.data_type(spec.datatype)}.",
        )
    scattered = any(tensor.name in each.target_name for each in config.batch_output)
    if not actual or scattered or getattr(tensor, "allow_ragged_batch", False):
        return
    shape = list(schema.batched(config, schema.model_dims(tensor)))
    if config.max_batch_size and actual[0] != -1 and (actual[0], config.max_batch_size) != (1, 1):
        report.error(
            "max_batch_size",
            f"The model can't batch, since {name} is {actual}. Write max_batch_size: 0 and whole "
            "shapes as dims, or export the model with a dynamic first axis.",
        )
    elif len(shape) != len(actual) or any(
        -1 not in pair and pair[0] != pair[1] for pair in zip(shape, actual, strict=True)
    ):
        right = actual[1:] if config.max_batch_size else actual
        if tensor.HasField("reshape"):
            field, mend = f"{field}.reshape", f"reshape: {{ shape: {right} }}"
        else:
            field = f"{field}.dims"
            mend = f"dims: {right}" if right else "dims: [1] and reshape: { shape: [] }"
        cause = "With batching on, dims leave out the batch, so " if config.max_batch_size else ""
        report.error(
            field, f"{cause}{name} would be {shape}, and in the model it is {actual}. Write {mend}."
        )
