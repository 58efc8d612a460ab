"""Running a model on the caller's thread, for callers that form their own batches."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inferry.engine.cache_size import pages_for
from inferry.engine.executors.base import ByGroup, Executor, Feed, Floats, Step
from inferry.engine.graph import Graph
from inferry.engine.loading import Settings, loading, new_executor
from inferry.engine.paging import CacheLayout
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequence import Sequence as Row
from inferry.engine.sequence import SequenceGroup
from inferry.engine.states import PAGES_PER_SEQUENCE
from inferry.engine.turns import Turn

# On a CPU, a step this long already uses each weight well, and its activations stay in the cache.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 512, 16384


def _step_tokens(settings: Settings) -> int:
    default = _CPU_STEP_TOKENS if settings.device == "cpu" else _GPU_STEP_TOKENS
    return settings.step_tokens or default


class Tokens(NamedTuple):
    """One whole sequence."""

    ids: list[int]
    types: Sequence[int] = ()  # one for each id, or none if all are 0
    inputs: Floats | None = None  # a row for each id, if the graph has an `Input`


class Encoder:
    """Runs whole sequences, packed end to end, and keeps nothing of them.

    A step holds `max_batch_size` sequences and `step_tokens` tokens, or one longer sequence.
    """

    def __init__(self, folder: Path, graph: Graph, settings: Settings) -> None:
        self.step_tokens = _step_tokens(settings)
        self._start_token = graph.start_token if graph.encoder else None
        room = max(self.step_tokens, graph.context)
        with loading(folder):
            self.executor = new_executor(graph, settings, room)
            pages = 2 * (pages_for(room) + settings.max_batch_size)
            self.executor.reserve_cache(ByGroup(pages if graph.encoder else 0))
        self.run([Tokens([0])])  # touches the scratch memory before a request has to

    def run(self, sequences: list[Tokens]) -> Floats:
        """The graph's output, which is valid until the next call."""
        if self._start_token is None:
            feeds = [Feed(ids, 0, (), 1, types, inputs=rows) for ids, types, rows in sequences]
            return _run_in_turn(self.executor, Step(feeds))
        # BART classifies by having its decoder read the text again, one token behind.
        pages = count()
        sources = [Feed(ids, 0, _take(pages, len(ids)), 0) for ids, *_ in sequences]
        feeds = [
            Feed([self._start_token, *ids[:-1]], 0, _take(pages, len(ids)), 1, (), held, len(ids))
            for ids, _, held, *_ in sources
        ]
        return _run_in_turn(self.executor, Step(feeds, sources))

    def states(self, sequences: list[Tokens]) -> list[Floats]:
        """Each one's rows, from a graph that has a row for each token. Any number may be given."""
        states: list[Floats] = []
        size = max(1, self.step_tokens // max(len(each.ids) for each in sequences))
        for start in range(0, len(sequences), size):
            states += self.run_by_token(sequences[start : start + size])
        return states

    def run_by_token(self, sequences: list[Tokens]) -> list[Floats]:
        """The same for those that fit one step."""
        ends = np.cumsum([len(each.ids) for each in sequences])
        return np.split(self.run(sequences).copy(), ends[:-1])


def _run_in_turn(executor: Executor, step: Step) -> Floats:
    with Turn(executor.device):
        return executor.run(step)


def _take(pages: Iterator[int], tokens: int) -> list[int]:
    return list(islice(pages, pages_for(tokens)))


class Stepper:
    """Decodes one batch of rows, whose tokens the caller brings, with the cache kept here."""

    def __init__(self, folder: Path, graph: Graph, settings: Settings) -> None:
        rows = settings.max_batch_size
        step_tokens = max(_step_tokens(settings), rows)
        pages = rows * pages_for(graph.context) * (2 if graph.encoder else 1)
        states = PAGES_PER_SEQUENCE * rows if graph.is_recurrent else 0
        layout = CacheLayout(ByGroup(pages, pages, states), graph.window)
        with loading(folder):
            self.executor = new_executor(graph, settings, step_tokens)
            self.executor.reserve_cache(layout.pages)
        self._scheduler = Scheduler[Row](layout, rows, step_tokens)
        self.rows: list[Row] = []

    def start(self, prompts: list[list[int]], sources: list[list[int]] | None) -> list[Floats]:
        """Drops the last batch. Returns each row's outputs, one for each token."""
        self._scheduler.reset()
        self.rows = [
            Row(prompt, source=sources[i] if sources else None, wants_prompt_logits=True)
            for i, prompt in enumerate(prompts)
        ]
        request = SequenceGroup[Row]()
        for row in self.rows:
            self._scheduler.add(request, [row])
        return self._run()

    def extend(self, tokens: list[list[int]]) -> list[Floats]:
        for row, more in zip(self.rows, tokens, strict=True):
            row.tokens += more
        return self._run()

    def reorder(self, parents: list[int]) -> None:
        """Each row becomes a copy of the one named."""
        self._scheduler.pager.branch(self.rows, parents)

    def _run(self) -> list[Floats]:
        outputs: dict[Row, list[Floats]] = {row: [] for row in self.rows}
        try:
            while any(row.num_pending for row in self.rows):
                plan = self._scheduler.schedule()
                output = _run_in_turn(self.executor, plan.step)
                self._scheduler.commit(plan)
                for row, feed in plan.feeds.items():
                    outputs[row].append(output[: feed.wanted].copy())
                    output = output[feed.wanted :]
        except BaseException:
            self.rows = []  # the cache is part-way through a step
            raise
        return [np.concatenate(parts) for parts in outputs.values()]
