"""From a graph to an engine that is ready to run."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import mul
from pathlib import Path
from typing import NamedTuple

from inferry.core.errors import LoadError, missing_extra, quote
from inferry.core.machine import thread_budget
from inferry.core.memory import charging, current_account
from inferry.core.units import show_size
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache_size import MAX_CACHE_TOKENS, lay_out_cache
from inferry.engine.decoding import EngineSequence
from inferry.engine.executors.base import ByGroup, Executor, Feed, Step
from inferry.engine.executors.formats import Formats
from inferry.engine.executors.native import NativeExecutor
from inferry.engine.graph import Graph
from inferry.engine.loop import Engine
from inferry.engine.paging import CacheLayout
from inferry.engine.scheduler import Scheduler
from inferry.engine.speculation import draft_model
from inferry.engine.speculation.speculator import Speculator
from inferry.engine.tiles import TileEncoder, Vision
from inferry.engine.timing import Prices, StepTimer

_CPU_PRECISIONS = ("bf16", "int8", "int4", "fp32")
_GPU_PRECISIONS = ("bf16", "fp16", "fp32")
_CACHE_PRECISIONS = ("bf16", "int8", "fp32")
# The rows of a step are divided among its experts, so it needs more to use their weights well.
_STEP_TOKENS, _SPARSE_STEP_TOKENS = 256, 1024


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
    truncate: bool = False  # whether an encoder cuts a long text, unless its request says not to
    speculate: str = "lookup"
    cache_precision: str | None = None
    trust_remote_code: bool = False
    sampling: Mapping[str, object] = field(default_factory=dict)  # for requests that don't say
    lora: Mapping[str, str] = field(default_factory=dict)  # adapters' folders, by their names

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in ("lookup", "off") else self.speculate

    def __post_init__(self) -> None:
        if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", str(self.device)):
            raise LoadError(f"device must be cpu, cuda or cuda:N, not {quote(self.device)}.")
        precisions = _CPU_PRECISIONS if self.device == "cpu" else _GPU_PRECISIONS
        if self.precision not in precisions:
            raise LoadError(
                f"precision must be one of {', '.join(precisions)} on the device {self.device}, "
                f"not {quote(self.precision)}."
            )
        if self.cache_precision not in (None, *(_CACHE_PRECISIONS if self.device == "cpu" else ())):
            raise LoadError(
                f"cache_precision must be one of {', '.join(_CACHE_PRECISIONS)}, and is for the "
                f"device cpu alone. It is {quote(self.cache_precision)}, on {self.device}."
            )
        if not isinstance(self.speculate, str) or not self.speculate:
            raise LoadError(
                f"speculate must be lookup, off or a model, not {quote(self.speculate)}."
            )
        if self.draft_model and self.device != "cpu":
            raise LoadError(
                f"speculate is {quote(self.speculate)}, but a draft model needs the device cpu: on "
                "a GPU, drafts could change an answer."
            )
        for name in ("truncate", "trust_remote_code"):
            if not isinstance(value := getattr(self, name), bool):
                raise LoadError(f"{name} must be true or false, not {quote(value)}.")
        for name, least, greatest in (
            ("threads", 1, 2**16),
            ("cache_tokens", 1, MAX_CACHE_TOKENS),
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


class ForeignGraph(Graph, ABC):
    """Its first operation is a whole model, which another library runs and keeps the cache of."""

    sparsity = 1

    @abstractmethod
    def new_executor(self, settings: Settings, threads: int) -> Executor: ...


class Recorded(NamedTuple):
    path: Path  # of its checkpoint
    graph: Graph
    vision: Vision | None = None


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    executor: Executor
    context: int  # the model's, or the cache's size if that is less
    cache_tokens: int
    layout: CacheLayout
    step_tokens: int
    max_running: int
    weight_bytes: int  # with a draft model's
    speculates: bool


def load(model: Recorded, settings: Settings, draft: Recorded | None = None) -> Loaded:
    """Loads a language model, and the smaller one that drafts for it."""
    with charging():
        return _load(model, settings, draft)


def _load(model: Recorded, settings: Settings, draft: Recorded | None) -> Loaded:
    graph, batch_size = model.graph, settings.max_batch_size
    is_foreign = isinstance(graph, ForeignGraph)
    usual_step = _SPARSE_STEP_TOKENS if graph.sparsity > 1 else _STEP_TOKENS
    step_tokens = settings.step_tokens or max(usual_step, batch_size)
    vision = model.vision
    overrun = vision.projector.context if vision and not vision.is_causal else 0
    room = step_tokens + overrun
    with loading(model.path):
        executors = [executor := new_executor(graph, settings, room)]
        tile_encoder = _new_tile_encoder(vision, settings) if vision else None
    if draft:
        with loading(draft.path):
            executors.append(new_executor(draft.graph, settings, draft_model.STEP_TOKENS))
    # A draft model has a page of each of its groups for each of the larger model's full pages.
    drafts = executors[1:]
    full_bytes = executor.page_bytes.full + sum(sum(each.page_bytes) for each in drafts)
    page_bytes, memory = executor.page_bytes._replace(full=full_bytes), executor.memory()
    layout = lay_out_cache(graph, page_bytes, memory, settings.cache_tokens, batch_size, room)
    memory.charge("cache", sum(map(mul, layout.pages, page_bytes)))
    layout = layout._replace(shares_prefixes=not is_foreign)
    _start(model, executor, layout.pages)
    pages, timer = layout.pages.full, None if is_foreign else _timer(model, executor)

    scheduler = Scheduler[EngineSequence](layout, batch_size, step_tokens, timer, overrun)
    smaller = None
    if draft:
        vocabulary = min(graph.output.width, draft.graph.output.width)
        _start(draft, executors[1], ByGroup(pages, pages))
        own_timer = _timer(draft, executors[1])
        smaller = draft_model.DraftModel(executors[1], own_timer, draft.graph.context, vocabulary)
    speculates = settings.speculate != "off" and executor.is_batch_invariant
    speculator = Speculator(scheduler, smaller) if speculates else None
    cache_tokens = pages * PAGE_TOKENS
    return Loaded(
        Engine(executor, scheduler, speculator, batch_size + settings.max_queue, tile_encoder),
        executor,
        context=min(graph.context, cache_tokens),
        cache_tokens=cache_tokens,
        layout=layout,
        step_tokens=room,
        max_running=scheduler.max_running,
        weight_bytes=sum(each.weight_bytes for each in (*executors, tile_encoder) if each),
        speculates=speculates,
    )


def _start(model: Recorded, executor: Executor, pages: ByGroup) -> None:
    """Reserves the cache, and touches the scratch memory before a request has to."""
    with loading(model.path):
        executor.reserve_cache(pages)
    source = Feed([0], 0, [pages.full - 1], 0)
    executor.run(Step([Feed([0], 0, [0], 1, (), source.pages, 1, window_pages=[0])], [source]))


def _timer(model: Recorded, executor: Executor) -> StepTimer:
    encoder = model.vision.tower if model.vision else model.graph.encoder
    return StepTimer(Prices.guess(model.graph, executor, encoder), model.graph.sparsity)


def _new_tile_encoder(vision: Vision, settings: Settings) -> TileEncoder:
    """Four bits would gain a tower no speed, since it always has many rows."""
    settings = replace(settings, precision=settings.precision.replace("int4", "int8"))
    parts = [new_executor(x, settings, x.context) for x in (vision.tower, vision.projector)]
    for executor in parts:
        executor.reserve_cache(ByGroup(0))
    return TileEncoder(vision, *parts)


def new_executor(graph: Graph, settings: Settings, step_tokens: int) -> Executor:
    """Reads the weights onto the device. The cache is still to be reserved."""
    budget = thread_budget()
    threads = min(settings.threads or budget, budget)
    if isinstance(graph, ForeignGraph):
        return graph.new_executor(settings, threads)
    if settings.device == "cpu":
        _charge_weights(graph, settings.precision)
        return NativeExecutor(
            graph, settings.precision, settings.cache_precision, threads, step_tokens
        )
    try:
        from inferry.engine.executors.pytorch import TorchExecutor
    except ImportError as error:
        raise missing_extra(f"The device {settings.device}", "torch") from error
    return TorchExecutor(graph, settings.precision, threads, settings.device)


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turns an executor's complaints into ones that name the model."""
    try:
        yield
    except MemoryError as error:
        raise LoadError(f"There is not enough memory to load {folder}.") from error
    except ValueError as error:
        config = folder / "config.json" if folder.is_dir() else folder
        raise LoadError(f"The sizes in {config} don't agree: {error}.") from error


def _charge_weights(graph: Graph, precision: str) -> None:
    """Refuses what the system would only kill, part-way and without a word."""
    account, needed = current_account(), Formats(graph, precision).count_bytes()
    if needed > (available := account.available()):
        sizes = {smaller: Formats(graph, smaller).count_bytes() for smaller in ("int8", "int4")}
        fits = next((smaller for smaller, size in sizes.items() if size < available), None)
        advice = f" In {fits} they need {show_size(sizes[fits])}." if fits else ""
        need = f"The weights need {show_size(needed)} in {precision}"
        raise LoadError(f"{need}, and {account.shortage()}.{advice}")
    account.charge("weights", needed)
