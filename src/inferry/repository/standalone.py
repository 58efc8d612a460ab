"""A model that stands in no repository, and so describes itself."""

import logging
from dataclasses import replace

from inferry.backends.runtime import Runtime, largest_batch, loaded_signature, tuned_batch_size
from inferry.backends.signatures import other_signatures
from inferry.core.model import Capability
from inferry.core.statistics import Statistics
from inferry.engine.loading import Settings
from inferry.repository.batch_axis import can_batch
from inferry.repository.config.completion import FORMATS
from inferry.repository.config.report import Report
from inferry.repository.description import describe_tensors
from inferry.repository.model import ConfiguredModel
from inferry.repository.runtime_instance import RuntimeInstance
from inferry.repository.runtimes import usual_batch_size
from inferry.repository.scheduling.batcher import BatchSettings, DynamicBatcher
from inferry.repository.text import text_capabilities

log = logging.getLogger("inferry")


def serve_runtime(
    name: str, runtime: Runtime, batch_size: int | None = None, report: Report | None = None
) -> ConfiguredModel:
    """A `batch_size` above 0 says that the first axis is a batch. With None, that is tried out.

    What is worth knowing goes into the report, or else into the log.
    """
    notes = report or Report(name)
    size = usual_batch_size(runtime, Settings.max_batch_size) if batch_size is None else batch_size
    for bound in (tuned_batch_size(runtime), largest_batch(runtime)):
        size = min(size, bound or size)
    if size and not can_batch(runtime, notes, is_asked=batch_size is not None):
        size = 0
    for finding in () if report else notes.findings:
        log.info("%s", finding)
    return _serve(name, "1", runtime, size, Statistics())


def serve_other_signatures(
    name: str, version: str, runtime: Runtime, statistics: Statistics
) -> dict[str, ConfiguredModel]:
    """They aren't batched. To try that out would run them, and one may change the variables."""
    others = other_signatures(runtime).items()
    return {key: _serve(name, version, other, 0, statistics) for key, other in others}


def serve_task(name: str, task: Capability) -> list[Capability]:
    return text_capabilities(task, name, "1", Statistics())


def _serve(
    name: str, version: str, runtime: Runtime, size: int, statistics: Statistics
) -> ConfiguredModel:
    description = replace(
        describe_tensors(runtime.inputs, runtime.outputs, size),
        name=name,
        backend=runtime.backend,
        platform=next((each.platform for each in FORMATS if each.backend == runtime.backend), ""),
        device=runtime.device,
        signature_name=loaded_signature(runtime),
    )
    policy = BatchSettings(size, retries=True)
    batcher = DynamicBatcher([RuntimeInstance(runtime, description)], policy, statistics)
    others = serve_other_signatures(name, version, runtime, statistics)
    return ConfiguredModel(description, version, batcher, statistics, others=others)
