"""The faults of a config's dynamic batching, sequence batching or ensemble."""

from collections import Counter

from inferry.core.errors import quote
from inferry.core.tensors import DTYPES
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


def check_scheduling(config: Message, report: Report) -> None:
    if config.HasField("dynamic_batching"):
        _check_dynamic_batching(config, report)
    elif config.HasField("sequence_batching"):
        _check_sequences(config, report)
    elif config.HasField("ensemble_scheduling"):
        _check_ensemble(config, report)
    if (config.platform == "ensemble") != config.HasField("ensemble_scheduling"):
        report.error(
            "ensemble_scheduling" if config.platform != "ensemble" else "platform",
            'platform: "ensemble" and ensemble_scheduling go together. Write both, or neither.',
        )


def false_and_true(control: Message) -> list[tuple[str, list[float]]]:
    """The datatypes in which a control's two values are given. There must be one."""
    given = {
        "INT32": control.int32_false_true,
        "FP32": control.fp32_false_true,
        "BOOL": control.bool_false_true,
    }
    return [(datatype, list(values)) for datatype, values in given.items() if values]


def _check_preferred(config: Message, batching: Message, field: str, report: Report) -> None:
    most = config.max_batch_size
    for size in batching.preferred_batch_size:
        if not 1 <= size <= most:
            report.error(
                f"{field}.preferred_batch_size",
                f"A preferred_batch_size of {size} can't be met with a max_batch_size of {most}. "
                "Remove it, or raise max_batch_size.",
            )


def _check_dynamic_batching(config: Message, report: Report) -> None:
    batching = config.dynamic_batching
    _check_preferred(config, batching, "dynamic_batching", report)
    levels = batching.priority_levels
    if levels and not 1 <= batching.default_priority_level <= levels:
        report.error(
            "dynamic_batching.default_priority_level",
            f"With {levels} priority_levels, write a default_priority_level from 1 to {levels}.",
        )
    for level in batching.priority_queue_policy:
        if not 1 <= level <= levels:
            report.error(
                "dynamic_batching.priority_queue_policy",
                f"Priority {level} has a policy, and priority_levels is {levels}. Raise it.",
            )
    if batching.preserve_ordering and levels > 1:
        report.note(
            "dynamic_batching.preserve_ordering",
            "Triton refuses preserve_ordering beside priorities. Here requests run by priority, "
            "and a stream's responses keep their order.",
        )


def _check_sequences(config: Message, report: Report) -> None:
    batching = config.sequence_batching
    _check_preferred(config, batching.oldest, "sequence_batching.oldest", report)
    if batching.iterative_sequence:
        report.error(
            "sequence_batching.iterative_sequence",
            "Iterative sequences aren't supported. Make the model decoupled instead.",
        )
    kinds: set[str] = set()
    for index, tensor in enumerate(batching.control_input):
        field = f"sequence_batching.control_input[{index}]"
        if not tensor.name or len(tensor.control) != 1:
            report.error(field, "Give each control_input a name, and one control.")
        for control in tensor.control:
            kind, values = schema.enum_name(control, "kind"), false_and_true(control)
            if kind in kinds:
                report.error(field, f"{kind} is given twice. Keep one.")
            kinds.add(kind)
            if kind == "CONTROL_SEQUENCE_CORRID":
                if schema.datatype(control) not in _ID_TYPES:
                    report.error(field, f"Give {kind} a data_type: TYPE_UINT64 or TYPE_STRING.")
            elif len(values) != 1 or len(values[0][1]) != 2:
                report.error(field, f"Give {kind} two values, as in fp32_false_true: [0, 1].")
    for index, state in enumerate(batching.state):
        field = f"sequence_batching.state[{index}]"
        if not (state.input_name and state.output_name and schema.datatype(state) in DTYPES):
            report.error(field, "Give each state an input_name, an output_name and a data_type.")
        for initial in state.initial_state:
            fits = len(initial.dims) == len(state.dims) and all(
                size >= 0 and free in (-1, size)
                for free, size in zip(state.dims, initial.dims, strict=True)
            )
            if not fits or initial.data_type != state.data_type or len(state.initial_state) > 1:
                report.error(
                    f"{field}.initial_state",
                    f"Write one initial_state, of the state's data_type, whose dims fit "
                    f"{list(state.dims)} and have no -1.",
                )


def _check_ensemble(config: Message, report: Report) -> None:
    if config.backend:
        report.error("backend", "An ensemble has no backend. Remove it.")
    for field in ("instance_group", "model_warmup"):
        if getattr(config, field):
            report.error(field, f"An ensemble has no {field}. Move it to the members' configs.")
    steps = dict(enumerate(config.ensemble_scheduling.step))
    if not steps:
        report.error("ensemble_scheduling", "The ensemble has no step. Add one.")
    known = {each.name for each in config.input}
    made = Counter(
        [*known, *(name for step in steps.values() for name in step.output_map.values())]
    )
    used = {name for step in steps.values() for name in step.input_map.values()}
    for index, step in steps.items():
        field = f"ensemble_scheduling.step[{index}]"
        if not step.model_name or not step.output_map:
            report.error(field, "Give each step a model_name and an output_map.")
        for name in step.output_map.values():
            if made[name] > 1:
                report.error(field, f"The tensor {quote(name)} has two sources. Rename one.")
        for name in step.input_map.values():
            if name not in made:
                report.error(
                    field,
                    f"No input or step gives the tensor {quote(name)}. In both maps, the key is "
                    "the member's name for a tensor, and the value is the ensemble's.",
                )
    for index, tensor in enumerate(config.input):
        if tensor.name not in used:
            report.error(
                f"input[{index}]", f"No step takes {quote(tensor.name)}. Map or remove it."
            )
    for index, tensor in enumerate(config.output):
        if tensor.name not in made:
            report.error(
                f"output[{index}]", f"No step gives {quote(tensor.name)}. Map or remove it."
            )
    known |= used - made.keys()  # reported above
    while ready := [i for i, step in steps.items() if known.issuperset(step.input_map.values())]:
        known.update(name for index in ready for name in steps.pop(index).output_map.values())
    if steps:
        names = ", ".join(step.model_name for step in steps.values())
        report.error(
            f"ensemble_scheduling.step[{min(steps)}]",
            f"These steps wait for each other in a circle: {names}. Break it.",
        )
