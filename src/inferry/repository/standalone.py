"""A model that stands in no repository, with the config that it would have had there."""

from inferry.backends.runtime import Runtime, largest_batch, tuned_batch_size
from inferry.core.model import Capability
from inferry.core.statistics import Statistics
from inferry.repository.config import completion
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Kind, ModelConfig
from inferry.repository.model import ConfiguredModel
from inferry.repository.runtime_instance import RuntimeInstance
from inferry.repository.runtimes import note_signature
from inferry.repository.scheduling.batcher import Batcher, Policy
from inferry.repository.text import text_capabilities


def serve_runtime(name: str, runtime: Runtime, batch_size: int) -> ConfiguredModel:
    """With a `batch_size` of 0, a first dimension is never taken for a batch."""
    config, statistics = ModelConfig(name=name, backend=runtime.backend), Statistics()
    completion.choose_format(config, None, Report(name))
    for bound in (tuned_batch_size(runtime), largest_batch(runtime)):
        batch_size = min(batch_size, bound or batch_size)
    note_signature(config, runtime)
    completion.complete(config, runtime.inputs, runtime.outputs, batch_size)
    completion.add_defaults(config)
    kind = Kind.KIND_GPU if runtime.device.startswith("cuda") else Kind.KIND_CPU
    config.instance_group.add(name=name, count=1, kind=kind)
    policy = Policy.read(config, retries=True)
    batcher = Batcher([RuntimeInstance(runtime, config)], policy, statistics)
    return ConfiguredModel(config, "1", batcher, statistics)


def serve_task(name: str, task: Capability) -> list[Capability]:
    config = ModelConfig(name=name, backend="inferry")
    return text_capabilities(task, config, "1", Statistics(), Report(name))
