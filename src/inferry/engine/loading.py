"""From a folder to an engine that is ready to run."""

import math
from dataclasses import dataclass
from pathlib import Path

from inferry.core.errors import LoadError, quote
from inferry.core.machine import memory_budget, thread_budget
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache import PagePool
from inferry.engine.config import Config, read_json
from inferry.engine.executors.base import Feed
from inferry.engine.executors.native import NativeExecutor
from inferry.engine.graph import Graph, Linear
from inferry.engine.loop import Engine, Request
from inferry.engine.models import architecture_of
from inferry.engine.scheduler import Scheduler
from inferry.engine.weights import Weights

_WEIGHT_BYTES = {"bf16": 2, "int8": 1, "fp32": 4}
_MAX_CACHE_TOKENS = 2**28


@dataclass(frozen=True)
class Settings:
    """How to run a model. `Generator` documents the fields."""

    precision: str = "bf16"
    threads: int | None = None
    device: str = "cpu"
    cache_tokens: int | None = None
    max_batch_size: int = 64
    max_queue: int = 1024
    step_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in _WEIGHT_BYTES:
            raise LoadError(f"precision must be bf16, int8 or fp32, not {quote(self.precision)}.")
        if self.device != "cpu":
            raise LoadError(f"device is {quote(self.device)}, but the engine runs only on 'cpu'.")
        for name, least, greatest in (
            ("threads", 1, 2**16),
            ("cache_tokens", 1, _MAX_CACHE_TOKENS),
            ("max_batch_size", 1, 2**16),
            ("max_queue", 0, 2**24),
            ("step_tokens", 1, 2**16),
        ):
            value = getattr(self, name)
            optional = value is None and getattr(Settings, name) is None
            if not optional and not (type(value) is int and least <= value <= greatest):
                raise LoadError(
                    f"{name} must be an integer from {least} to {greatest}, not {quote(value)}."
                )


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    executor: NativeExecutor
    vocabulary_size: int
    context: int  # the model's, or the cache's size if that is less
    cache_tokens: int


def read_config(folder: Path) -> Config:
    """The folder's config, if it is that of a model which the engine implements."""
    config = Config(read_json(folder / "config.json"))
    architecture_of(config)
    return config


def record(folder: Path) -> Graph:
    """The model's forward pass. No weights are read yet."""
    config, weights = read_config(folder), Weights(folder)
    graph = architecture_of(config)(config, weights)
    weights.check_all_used()
    return graph


def load(folder: Path, settings: Settings) -> Loaded:
    graph = record(folder)
    _check_fits(graph, settings.precision)

    budget = thread_budget()
    threads = min(settings.threads or budget, budget)
    step_tokens = settings.step_tokens or max(256, settings.max_batch_size)
    try:
        executor = NativeExecutor(graph, settings.precision, threads, step_tokens)
        pages = _count_pages(settings, executor, graph.context)
        executor.reserve_cache(pages)
    except MemoryError as error:
        raise LoadError(f"There is not enough memory to load {folder}.") from error
    except ValueError as error:
        raise LoadError(f"The sizes in {folder}/config.json don't agree: {error}.") from error
    executor.run([Feed([0], 0, [0], 1)])  # touches the scratch memory before a request has to

    pool = PagePool(pages, PAGE_TOKENS)
    scheduler = Scheduler[Request](pool, settings.max_batch_size, step_tokens)
    engine = Engine(executor, scheduler, settings.max_batch_size + settings.max_queue)
    cache_tokens = pages * PAGE_TOKENS
    context = min(graph.context, cache_tokens)
    return Loaded(engine, executor, graph.output.width, context, cache_tokens)


def _check_fits(graph: Graph, precision: str) -> None:
    """Refuses what the system would only kill, part-way and without a word."""
    count = sum(op.num_weights for op in graph.operations if isinstance(op, Linear))
    needed, memory = count * _WEIGHT_BYTES[precision], memory_budget()
    if needed > memory:
        advice = f" In int8 they need {count / 1e9:.1f} GB." if count < memory else ""
        raise LoadError(
            f"The weights need {needed / 1e9:.1f} GB in {precision}, and this process may use "
            f"{memory / 1e9:.1f} GB.{advice}"
        )


def _count_pages(settings: Settings, executor: NativeExecutor, context: int) -> int:
    spare_pages = (memory_budget() - executor.weight_bytes) // executor.page_bytes
    if settings.cache_tokens:
        pages = math.ceil(settings.cache_tokens / PAGE_TOKENS)
        if pages > spare_pages:
            raise LoadError(
                f"cache_tokens is {settings.cache_tokens}, but the memory left beside the weights "
                f"holds {max(0, spare_pages) * PAGE_TOKENS}."
            )
        return pages
    per_context = math.ceil(context / PAGE_TOKENS)
    wanted = max(4 * per_context, 2**30 // executor.page_bytes)
    usable = min(settings.max_batch_size * per_context, _MAX_CACHE_TOKENS // PAGE_TOKENS)
    return max(1, min(wanted, usable, spare_pages // 2))
