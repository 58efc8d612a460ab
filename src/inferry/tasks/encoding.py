"""What the tasks that read whole texts share: a batching queue in front of a model."""

import asyncio
import logging
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import batched, batcher_of
from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.model import Reading, State
from inferry.core.throttle import Throttle
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import read_json
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.graph import Graph
from inferry.engine.loading import Settings
from inferry.tasks.inputs import Reader
from inferry.tasks.quota import Quota
from inferry.tasks.text_task import TextTask
from inferry.tasks.tokenizer_files import read_tokenizer

T = TypeVar("T")
U = TypeVar("U")

log = logging.getLogger("inferry")

_INLINE_ROWS = 64  # finishing more would hold up the event loop


class _HasIds(Protocol):
    @property
    def ids(self) -> list[int]: ...


@dataclass(frozen=True)
class Work(Generic[T]):
    """A call that has been checked and tokenized."""

    sequences: list[Any]
    truncated: list[bool]  # for each of the call's inputs
    finish: Callable[[list[Floats]], T]  # makes the answer from a row for each sequence

    @property
    def num_tokens(self) -> int:
        return sum(map(_cost, self.sequences))

    def then(self, convert: Callable[[T], U]) -> "Work[U]":
        return Work(self.sequences, self.truncated, lambda rows: convert(self.finish(rows)))


class QueuedTask(TextTask):
    """Sequences from all callers leave together, up to a budget of tokens."""

    action = "encode text"

    truncates = False  # unless a call says otherwise
    _runs_anywhere = False  # on a caller's thread too
    _num_truncated = 0

    def _start_queue(
        self,
        model: Callable[[list[Any]], Any],
        settings: Settings,
        step_tokens: int,
        key: Callable[[Any], Hashable] | None = None,
    ) -> None:
        def run(sequences: list[Any]) -> Any:
            return model(sequences)

        self.settings, self.step_tokens = settings, step_tokens
        self.truncates |= settings.truncate
        run.__name__ = "the model"  # as the queue's errors speak of it
        self._queue = batched(
            run,
            max_batch_size=settings.max_batch_size,
            cost=_cost,
            max_batch_cost=step_tokens,
            key=key,
            max_queue=sys.maxsize,
        )
        # The limit is on calls, each of which queues a batch at a time. One on sequences
        # would let a handful of long lists shut everyone out, or fail one of them part-way.
        self.quota = Quota(settings.max_batch_size + settings.max_queue, "calls")
        self._queue.start()
        self._status = ItemBatching(self._queue)

    @property
    def state(self) -> State:
        return self._status.state

    @property
    def is_busy(self) -> bool:
        return self.quota.taken > 0

    def readings(self) -> list[Reading]:
        cut = Reading("truncated_inputs_total", "Inputs that were cut to fit.", self._num_truncated)
        return [*self._status.readings(), cut]

    def close(self) -> None:
        self._queue.close()

    def run(self, work: Work[T]) -> T:
        batcher = batcher_of(self._queue)
        with self.quota:
            rows = batcher.map_here(work.sequences) if self._runs_anywhere else None
            rows = rows or batcher.map(work.sequences, None, 0, "asyncio.to_thread")
        return work.finish(_checked(rows))

    async def arun(self, work: Work[T]) -> T:
        with self.quota:
            return await self.arun_admitted(work)

    async def arun_admitted(self, work: Work[T], priority: int = 0) -> T:
        """For a caller that has held a place in `quota` since before it tokenized.

        The lowest `priority` is served first.
        """
        self._note_truncation(work.truncated)
        rows = await self._queue.amap(work.sequences, priority=-priority)
        if len(rows) > _INLINE_ROWS:
            return await asyncio.to_thread(lambda: work.finish(_checked(rows)))
        return work.finish(_checked(rows))

    def _truncates(self, asked: object, by_default: bool = False) -> bool:
        return check_flag("truncate", asked, by_default or self.truncates)

    @cached_property
    def _warnings(self) -> Throttle:
        return Throttle()

    def _note_truncation(self, truncated: list[bool]) -> None:
        """Most clients don't show the field of an answer that tells of it."""
        self._num_truncated += sum(truncated)
        if any(truncated) and self._warnings.allows():
            log.warning(
                "%d of %d inputs were cut, and their ends don't count. The context is %s tokens. "
                "Send shorter chunks. This is said at most once a minute.",
                *(sum(truncated), len(truncated), self.context),
            )


class EngineTask(QueuedTask):
    """A checkpoint on the engine."""

    def _load(
        self,
        checkpoint: Checkpoint,
        graph: Graph,
        settings: Settings,
        limit: int | None = None,
    ) -> None:
        """`limit` is in tokens. By default it is what the tokenizer's settings say."""
        folder, tokenizer = checkpoint.path, read_tokenizer(checkpoint)
        graph.context = min(graph.context, limit or stated_length(folder) or graph.context)
        if settings.precision == "int4":
            graph.sample = tokenizer.sample()
        sizes = graph.table_size("token"), graph.table_size("type"), graph.context
        self._reader = Reader(tokenizer, *sizes)
        self.tokenizer, self.vocabulary, self.context = tokenizer, sizes[0], graph.context
        self.family = checkpoint.config.get("model_type", str)
        self._encoder = Encoder(folder, graph, settings)
        self._runs_anywhere = settings.device == "cpu"  # PyTorch has state for each thread
        self._start_queue(self._run, settings, self._encoder.step_tokens)

    def _run(self, sequences: list[Tokens]) -> Floats | list[Floats]:
        return self._encoder.run(sequences)

    def describe(self) -> dict[str, str | int]:
        executor = self._encoder.executor
        return {
            **executor.describe(),
            "context_tokens": self._reader.limit,
            "weight_bytes": executor.weight_bytes,
        }

    def close(self) -> None:
        super().close()
        self._encoder.executor.close()


def stated_length(folder: Path) -> int | None:
    """The longest sequence that the tokenizer's settings allow. Many say 1e30."""
    length = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return int(length) if isinstance(length, Integral) and 0 < int(length) <= 2**24 else None


def check_flag(name: str, value: object, default: bool) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false, not {quote(value)}.", param=name)
    return default if value is None else value


def _cost(sequence: _HasIds) -> int:
    return len(sequence.ids)


def _checked(rows: list[Floats]) -> list[Floats]:
    if rows and not np.isfinite(np.concatenate(rows)).all():
        raise InferryError("The model's output is NaN or infinite: check its weights.")
    return rows
