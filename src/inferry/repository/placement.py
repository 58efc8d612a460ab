"""Where a config's instances run."""

from typing import NamedTuple

from inferry.core.machine import gpu_count
from inferry.repository.config import schema
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Kind, Message


class Place(NamedTuple):
    name: str
    kind: str  # CPU, GPU or MODEL
    gpu: int = 0

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu}" if self.kind == "GPU" else "cpu"


def place_instances(config: Message, report: Report, *, can_use_gpus: bool) -> list[Place]:
    """Also writes the outcome into the config."""
    if not config.instance_group:
        config.instance_group.add(name=config.name)
    places = []
    for index, group in enumerate(config.instance_group):
        group.name, group.count = group.name or f"{config.name}_{index}", group.count or 1
        if group.kind == Kind.KIND_AUTO:
            suits = can_use_gpus and max(group.gpus, default=0) < gpu_count()
            group.kind = Kind.KIND_GPU if suits else Kind.KIND_CPU
        if group.kind != Kind.KIND_GPU:
            del group.gpus[:]
        elif lack := missing_gpu(group):
            report.error(f"instance_group[{index}].kind", lack)
        elif not group.gpus:
            group.gpus.extend(range(gpu_count()))
        kind = schema.enum_name(group, "kind").removeprefix("KIND_")
        for number in range(0 if group.passive else group.count):
            places += [Place(f"{group.name}_{number}", kind, gpu) for gpu in group.gpus or [0]]
    return places


def missing_gpu(group: Message) -> str | None:
    if group.kind != Kind.KIND_GPU or max(group.gpus, default=0) < gpu_count():
        return None
    needed = f"GPU {max(group.gpus)}" if group.gpus else "a GPU"
    return f"This group needs {needed}, and this machine has {gpu_count()}. Write kind: KIND_CPU."
