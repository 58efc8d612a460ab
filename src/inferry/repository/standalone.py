"""A model that stands in no repository, with the config that it would have had there."""

import logging

from inferry.backends.runtime import Runtime, largest_batch, tuned_batch_size
from inferry.core.model import Capability
from inferry.core.statistics import Statistics
from inferry.engine.loading import Settings
from inferry.repository.batch_axis import choose_batch_size
from inferry.repository.config import completion
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Kind, ModelConfig
from inferry.repository.model import ConfiguredModel
from inferry.repository.runtime_instance import RuntimeInstance
from inferry.repository.runtimes import note_signature
from inferry.repository.scheduling.batcher import BatchSettings, DynamicBatcher
from inferry.repository.text import text_capabilities

log = logging.getLogger("inferry")


def serve_runtime(
    name: str, runtime: Runtime, batch_size: int | None = None, report: Report | None = None
) -> ConfiguredModel:
    """A `batch_size` above 0 says that the first axis is a batch. With None, that is tried out.

    What is worth knowing goes into the report, or else into the log.
    """
    config, statistics = ModelConfig(name=name, backend=runtime.backend), Statistics()
    notes = report or Report(name)
    completion.choose_format(config, None, notes)
    size = Settings.max_batch_size if batch_size is None else batch_size
    for bound in (tuned_batch_size(runtime), largest_batch(runtime)):
        size = min(size, bound or size)
    note_signature(config, runtime)
    choose_batch_size(config, runtime, size, notes, is_asked=batch_size is not None)
    for finding in () if report else notes.findings:
        log.info("%s", finding)
    completion.complete(config, runtime.inputs, runtime.outputs)
    completion.add_defaults(config)
    kind = Kind.KIND_GPU if runtime.device.startswith("cuda") else Kind.KIND_CPU
    config.instance_group.add(name=name, count=1, kind=kind)
    policy = BatchSettings.read(config, retries=True)
    batcher = DynamicBatcher([RuntimeInstance(runtime, config)], policy, statistics)
    return ConfiguredModel(config, "1", batcher, statistics)


def serve_task(name: str, task: Capability) -> list[Capability]:
    config = ModelConfig(name=name, backend="inferry")
    return text_capabilities(task, config, "1", Statistics(), Report(name))
