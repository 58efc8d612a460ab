"""Completing the config of a model that takes a table, whose first axis is known to be its rows."""

from inferry.backends.runtime import (
    Runtime,
    batching_doubt,
    largest_batch,
    takes_table,
    tuned_batch_size,
)
from inferry.repository.config import completion, schema, tables
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

# A row costs far less than a call, so a request of many rows is best left whole.
_BATCH_ROWS = 4096


def describe_table(
    config: Message, runtime: Runtime, report: Report, batch_size: int | None = None
) -> None:
    """Does nothing for any other model. A `batch_size` is one that a flag has given."""
    if not takes_table(runtime):
        return
    if config.backend not in tables.BACKENDS:
        config.parameters[tables.MARK].string_value = "true"
    if any(spec.shape[:1] != (-1,) for spec in (*runtime.inputs, *runtime.outputs)):
        return
    bounds = [size for size in (tuned_batch_size(runtime), largest_batch(runtime)) if size]
    if batch_size is not None:
        config.max_batch_size = min([batch_size, *bounds])
    elif not _settles_batching(config, runtime, report):
        if doubt := batching_doubt(runtime):
            report.note(
                "",
                f"Requests aren't batched, since {doubt}. To batch them all the same, give "
                "max_batch_size in a config.pbtxt, or for a lone file --max-batch-size.",
            )
        else:
            config.max_batch_size = min([_BATCH_ROWS, *bounds])
    # Whole rows and named columns are both optional, and are listed all the same.
    lists_optional = not config.input and all(spec.optional for spec in runtime.inputs)
    inputs = [x._replace(optional=False) if lists_optional else x for x in runtime.inputs]
    completion.complete(config, inputs, runtime.outputs)
    for tensor in config.input if lists_optional else ():
        tensor.optional = True


def _settles_batching(config: Message, runtime: Runtime, report: Report) -> bool:
    ranks = {spec.name: len(spec.shape) for spec in runtime.inputs}
    return bool(
        config.max_batch_size
        or report.has("max_batch_size")
        or (config.input and config.output)
        or any(len(schema.model_dims(tensor)) == ranks.get(tensor.name) for tensor in config.input)
    )
