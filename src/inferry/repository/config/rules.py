"""The faults that a config can have by itself, whatever its model's files hold."""

import math
from collections.abc import Iterator
from pathlib import PurePosixPath

from inferry.core import limits
from inferry.core.errors import quote
from inferry.core.tensors import DTYPES
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.scheduling_rules import check_scheduling
from inferry.repository.config.schema import Message


def check_config(config: Message, report: Report) -> None:
    if config.max_batch_size < 0:
        report.error("max_batch_size", "max_batch_size is negative. Write 0 for no batching.")
    for role in ("input", "output"):
        names: set[str] = set()
        for index, tensor in enumerate(getattr(config, role)):
            field = f"{role}[{index}]"
            if not tensor.name:
                report.error(field, f'This {role} has no name. Add name: "...".')
            elif tensor.name in names:
                report.error(field, f"Two {role}s are named {quote(tensor.name)}. Remove one.")
            names.add(tensor.name)
            _check_tensor(config, tensor, field, report)
    check_instances(config, report)
    _check_batch_tensors(config, report)
    _check_warmup(config, report)
    check_scheduling(config, report)
    check_file_names(config, report)
    if config.response_cache.enable and (
        config.HasField("sequence_batching") or config.model_transaction_policy.decoupled
    ):
        report.error(
            "response_cache", "Sequences and decoupled models can't be cached. Remove the cache."
        )


def check_file_names(config: Message, report: Report) -> None:
    for field, name in file_names(config):
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\0" in name:
            report.error(field, f"{quote(name)} leads out of the model's folder. Move the file in.")


def file_names(config: Message) -> Iterator[tuple[str, str]]:
    """Each field that names a file, and that name."""
    yield "default_model_filename", config.default_model_filename
    for index, output in enumerate(config.output):
        yield f"output[{index}].label_filename", output.label_filename
    for index, warmup in enumerate(config.model_warmup):
        for sample in warmup.inputs.values():
            yield f"model_warmup[{index}]", sample.input_data_file
    for index, state in enumerate(config.sequence_batching.state):
        for initial in state.initial_state:
            yield f"sequence_batching.state[{index}].initial_state", initial.data_file


def _check_tensor(config: Message, tensor: Message, field: str, report: Report) -> None:
    name, dims = quote(tensor.name), list(tensor.dims)
    if schema.datatype(tensor) not in DTYPES:
        report.error(field, f"{name} has no data_type. Add one, such as data_type: TYPE_FP32.")
    if not dims:
        report.error(
            field,
            f"{name} has no dims. Add its shape. For one value"
            + (
                " a row, write dims: [1] and reshape: { shape: [] }."
                if config.max_batch_size
                else ", write dims: [1]."
            ),
        )
    elif any(size < 1 and size != -1 for size in dims):
        report.error(
            f"{field}.dims", f"{name} has dims {dims}. Write sizes above 0, or -1 for any."
        )
    elif tensor.HasField("reshape"):
        _check_reshape(config, tensor, f"{field}.reshape", report)
    if getattr(tensor, "format", 0) and len(dims) != 3:
        report.error(
            f"{field}.format",
            f"{schema.enum_name(tensor, 'format')} is for 3 dims, and {name} has {dims}. Remove "
            "the format, or write 3 dims and a reshape to the model's shape.",
        )


def _check_reshape(config: Message, tensor: Message, field: str, report: Report) -> None:
    name, dims, shape = quote(tensor.name), list(tensor.dims), list(tensor.reshape.shape)
    if not shape and not config.max_batch_size:
        report.error(field, f"An empty reshape needs batching. Remove the reshape of {name}.")
    elif any(size < 1 and size != -1 for size in shape) or _runs(dims) != _runs(shape):
        report.error(
            field,
            f"{name} can't be reshaped from {dims} to {shape}. Give both the same number of "
            "elements, before and after each -1.",
        )


def _runs(dims: list[int]) -> list[int]:
    """The products of the fixed sizes that lie between the free ones."""
    runs = [1]
    for size in dims:
        runs = [*runs, 1] if size == -1 else [*runs[:-1], runs[-1] * size]
    return runs


def check_instances(config: Message, report: Report) -> None:
    for index, group in enumerate(config.instance_group):
        field = f"instance_group[{index}]"
        if not 0 <= group.count <= limits.INSTANCES:
            report.error(f"{field}.count", f"Write a count from 1 to {limits.INSTANCES}.")
        if group.gpus and group.kind in (schema.Kind.KIND_CPU, schema.Kind.KIND_MODEL):
            report.error(f"{field}.gpus", "This group lists gpus. Write KIND_GPU, or remove them.")
    if config.instance_group and all(group.passive for group in config.instance_group):
        report.error("instance_group", "Every instance is passive. Remove `passive` from one.")


def _check_batch_tensors(config: Message, report: Report) -> None:
    inputs = {each.name for each in config.input}
    for role in ("batch_input", "batch_output"):
        for index, tensor in enumerate(getattr(config, role)):
            if len(tensor.source_input) != 1 or tensor.source_input[0] not in inputs:
                report.error(f"{role}[{index}]", "Name one of the inputs as its source_input.")
            if role == "batch_input" and schema.datatype(tensor) not in ("INT32", "FP32"):
                report.error(f"{role}[{index}]", "Write TYPE_INT32 or TYPE_FP32 as its data_type.")


def _check_warmup(config: Message, report: Report) -> None:
    for index, warmup in enumerate(config.model_warmup):
        field = f"model_warmup[{index}]"
        if warmup.batch_size > (most := max(config.max_batch_size, 1)):
            report.error(f"{field}.batch_size", f"Write a batch_size from 1 to {most}.")
        for tensor in config.input:
            if not tensor.optional and tensor.name not in warmup.inputs:
                report.error(field, f"This warm-up lacks the input {quote(tensor.name)}. Add it.")
        for name, sample in warmup.inputs.items():
            size = math.prod(sample.dims) * max(warmup.batch_size, 1)
            if (
                schema.datatype(sample) not in DTYPES
                or not sample.WhichOneof("input_data_type")
                or min(sample.dims, default=1) < 1
                or size > limits.TENSOR_ELEMENTS
            ):
                report.error(
                    f"{field}.inputs",
                    f"Give the warm-up's {quote(name)} a data_type, dims without -1, and one of "
                    "zero_data, random_data and input_data_file.",
                )
