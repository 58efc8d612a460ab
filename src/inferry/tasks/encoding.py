"""What the tasks that read whole texts share: their context, and cutting texts to it."""

import logging
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TypeVar

from inferry.core.errors import InvalidRequestError, quote
from inferry.core.model import Reading
from inferry.core.throttle import Throttle
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import read_json
from inferry.engine.direct import Encoder, Tokens
from inferry.engine.executors.base import Floats
from inferry.engine.graph import Graph
from inferry.engine.loading import Settings
from inferry.tasks.inputs import Reader
from inferry.tasks.queueing import BatchedTask, Work
from inferry.tasks.text_task import TextTask
from inferry.tasks.tokenizer_files import read_tokenizer

T = TypeVar("T")

log = logging.getLogger("inferry")


class QueuedTask(BatchedTask, TextTask):
    action = "encode text"

    truncates = False  # unless a call says otherwise
    _num_truncated = 0

    def readings(self) -> list[Reading]:
        cut = Reading("truncated_inputs_total", "Inputs that were cut to fit.", self._num_truncated)
        return [*super().readings(), cut]

    async def arun_admitted(self, work: Work[T], priority: int = 0) -> T:
        self._note_truncation(work.truncated)
        return await super().arun_admitted(work, priority)

    def _truncates(self, asked: object, by_default: bool = False) -> bool:
        return check_flag("truncate", asked, by_default or self.truncates or self.settings.truncate)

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
        stated = stated_length(checkpoint.file("tokenizer_config.json").parent)
        graph.context = min(graph.context, limit or stated or graph.context)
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
