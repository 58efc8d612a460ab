"""What a config's backend, parameters and optimization mean to a `Runtime`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferry.backends.runtime import Runtime
from inferry.repository.config import schema
from inferry.repository.config.ignored import note_ignored_parameters
from inferry.repository.config.report import Report
from inferry.repository.config.schema import Message

BACKENDS = ("onnxruntime",)

_THREADS = "intra_op_thread_count"
_SETTINGS = (
    "inter_op_thread_count",
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    "session.intra_op.allow_spinning",
    "session.inter_op.allow_spinning",
)


def can_use_gpus(config: Message) -> bool:
    return False


def loader(
    config: Message, file: Path, device: str, threads: int | None, report: Report
) -> Callable[[], Runtime]:
    parameters = schema.parameters(config)
    note_ignored_parameters(config, (_THREADS, *_SETTINGS), report)
    settings = {name: value for name, value in parameters.items() if name in _SETTINGS}
    settings["graph_level"] = str(config.optimization.graph.level)
    if not (own := parameters.get(_THREADS, "0")).isdecimal():
        report.error("parameters", f"Write a number of threads as {_THREADS}, or 0 for all.")
        report.raise_errors()
    return partial(
        Runtime,
        file,
        backend=config.backend,
        device=device,
        threads=int(own) or threads,
        settings=settings,
    )
