"""Fields that Inferry doesn't act on. A hint is accepted, and what changes answers is refused."""

from collections.abc import Collection, Iterator

from inferry.repository.config import schema
from inferry.repository.config.extensions import PREFIX
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_IGNORED = {
    "cc_model_filenames",
    "ensemble_scheduling.max_inflight_requests",
    "ensemble_scheduling.step.model_namespace",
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
    "runtime",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
}
_LAYOUT = "Build the plan with linear formats for its inputs and outputs."
_SHAPES = "Build the plan with those sizes as an input's own dynamic axes."
# With the way round each.
_REFUSED = {
    "input.is_non_linear_format_io": _LAYOUT,
    "output.is_non_linear_format_io": _LAYOUT,
    "input.is_shape_tensor": _SHAPES,
    "output.is_shape_tensor": _SHAPES,
}
_REFUSED_PARAMETERS = {
    "TF_INIT_OPS_FILE": "Export the graph as a SavedModel, which sets itself up."
}


def note_ignored_fields(config: Message, report: Report) -> None:
    first = dict(reversed(list(_ignored(config, "", ""))))
    if config.backend not in ("python", "inferry"):  # a runtime uses these, or says that it can't
        first.pop("optimization.execution_accelerators", None)
        first.pop("model_operations", None)
    refused = _REFUSED | _refused_values(config)
    for name, field in reversed(first.items()):
        if name in refused:
            report.error(
                field, f"{name} would change the answers, and isn't built. {refused[name]}"
            )
        else:
            report.ignore(field, name)


def note_ignored_parameters(config: Message, used: Collection[str], report: Report) -> None:
    for name in schema.parameters(config):
        if advice := _REFUSED_PARAMETERS.get(name):
            report.error(
                "parameters", f"{name} would change the answers, and isn't built. {advice}"
            )
        elif name not in used and not name.startswith(PREFIX):
            report.ignore("parameters", f"The parameter {name!r}")


def _refused_values(config: Message) -> dict[str, str]:
    """Fields that are mere hints with some values, and not with these."""
    refused = {}
    if any(agent.name != "checksum" for agent in config.model_repository_agents.agents):
        refused["model_repository_agents"] = "Run the agent on the model's files beforehand."
    if config.runtime.endswith(".py") and config.backend != "python":
        refused["runtime"] = 'Call the model from a model.py, with backend: "python".'
    if config.backend == "tensorrt":  # on a CPU, Triton doesn't heed it either
        refused["cc_model_filenames"] = "Name this GPU's plan in default_model_filename."
    return refused


def _ignored(message: Message, prefix: str, place: str) -> Iterator[tuple[str, str]]:
    for field, value in message.ListFields():
        name = prefix + field.name
        if name in _IGNORED or name in _REFUSED:
            yield name, place + field.name
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, each in enumerate([value] if hasattr(value, "ListFields") else value):
                yield from _ignored(each, f"{name}.", f"{place}{field.name}[{index}].")
