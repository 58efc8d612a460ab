"""Fields that are accepted, and change nothing here."""

from collections.abc import Collection, Iterator

from inferry.repository.config import schema
from inferry.repository.config.extensions import PREFIX
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_IGNORED = {
    "cc_model_filenames",
    "ensemble_scheduling.max_inflight_requests",
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "input.is_shape_tensor",
    "instance_group.host_policy",
    "instance_group.passive",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "model_metrics",
    "model_operations",
    "model_repository_agents",
    "optimization.cuda",
    "optimization.eager_batching",
    "optimization.execution_accelerators",
    "optimization.gather_kernel_buffer_threshold",
    "optimization.input_pinned_memory",
    "optimization.output_pinned_memory",
    "optimization.priority",
    "output.is_non_linear_format_io",
    "output.is_shape_tensor",
    "runtime",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
}


def note_ignored_fields(config: Message, report: Report) -> None:
    first = dict(reversed(list(_ignored(config, "", ""))))
    if config.backend not in ("python", "inferry"):  # a runtime says which of these it can't use
        first.pop("optimization.execution_accelerators", None)
    for name, field in reversed(first.items()):
        report.note(field, f"{name} is accepted, and has no effect.")


def note_ignored_parameters(config: Message, used: Collection[str], report: Report) -> None:
    for name in schema.parameters(config):
        if name not in used and not name.startswith(PREFIX):
            report.note("parameters", f"The parameter {name!r} is accepted, and has no effect.")


def _ignored(message: Message, prefix: str, place: str) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        name = prefix + field.name
        if name in _IGNORED:
            yield name, place + field.name
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, each in enumerate([value] if hasattr(value, "ListFields") else value):
                yield from _ignored(each, f"{name}.", f"{place}{field.name}[{index}].")
