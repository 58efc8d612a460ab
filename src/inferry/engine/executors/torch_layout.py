"""A step's feeds as tensors, and the padded batches that attention needs of them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache import NO_PAGE
from inferry.engine.executors.base import Feed


class Group(NamedTuple):
    """Feeds of about one length, a row each."""

    # Its number in the step, first row, tokens, position, source tokens, state, and causality.
    facts: Tensor
    pages: Tensor
    window_pages: Tensor
    source_pages: Tensor
    saves: Tensor  # for each token, the page that the state after it goes to, or `NO_PAGE`


class StepLayout(NamedTuple):
    """All that a pass reads of a step. Nothing else crosses to the device."""

    tokens: Tensor  # [5, rows]: ids, positions, types, adapters, and whether it has inputs
    wanted: Tensor  # rows
    groups: list[Group]
    inputs: Tensor | None = None  # [rows, width]

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> "StepLayout":
        starts = list(accumulate((len(feed.tokens) for feed in feeds), initial=0))
        tokens: tuple[list[int], ...] = [], [], [], [], []
        wanted: list[int] = []
        by_size = defaultdict(list)  # within a factor of two, so that padding at most doubles them
        for number, feed in enumerate(feeds):
            count, end = len(feed.tokens), starts[number + 1]
            tokens[0].extend(feed.tokens)
            tokens[1].extend(range(feed.position, feed.position + count))
            tokens[2].extend(feed.types or [0] * count)
            tokens[3].extend([feed.adapter] * count)
            tokens[4].extend([int(feed.inputs is not None)] * count)
            wanted += range(end - feed.wanted, end)
            by_size[_power_of_two(count)].append(number)

        def group(numbers: list[int]) -> Group:
            own = {i: feeds[i] for i in numbers}
            facts = [
                [i, starts[i], len(f.tokens), f.position, f.source_tokens, f.state, f.is_causal]
                for i, f in own.items()
            ]
            saves = torch.full((len(own), max(len(f.tokens) for f in own.values())), NO_PAGE)
            for row, feed in enumerate(own.values()):
                for count, page in feed.saves:
                    saves[row, count - 1] = page
            return Group(
                torch.tensor(facts),
                _page_table([feed.pages for feed in own.values()]),
                _page_table([feed.window_pages for feed in own.values()]),
                _page_table([feed.source_pages for feed in own.values()]),
                saves,
            )

        groups = list(map(group, by_size.values()))
        rows = torch.tensor(wanted, dtype=torch.long)
        return cls(torch.tensor(tokens), rows, groups, _inputs(feeds))

    @classmethod
    def padded(cls, feeds: Sequence[Feed]) -> "StepLayout":
        """Repeats the last feed up to a power of two. Its copies write what it writes."""
        return cls.of([*feeds, *[feeds[-1]] * (_power_of_two(len(feeds)) - len(feeds))])

    @property
    def shape(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self._tensors())

    def to(self, device: torch.device) -> "StepLayout":
        groups = [Group(*(each.to(device) for each in group)) for group in self.groups]
        inputs = None if self.inputs is None else self.inputs.to(device)
        return StepLayout(self.tokens.to(device), self.wanted.to(device), groups, inputs)

    def fill_from(self, other: "StepLayout") -> None:
        for own, new in zip(self._tensors(), other._tensors(), strict=True):
            own.copy_(new)

    def _tensors(self) -> list[Tensor]:
        return [self.tokens, self.wanted, *(each for group in self.groups for each in group)]


class Places(NamedTuple):
    """Where in the cache each sequence's keys are, and which of them are real: [batch, keys]."""

    pages: Tensor
    slots: Tensor
    positions: Tensor
    real: Tensor


class Batch:
    """A group, padded to a rectangle by repeating each sequence's last token or key.

    So padding reads nothing that is unwritten, and may be written back over what it repeats. With a
    `window`, places are among the pages of the sliding layers.
    """

    def __init__(self, group: Group) -> None:
        numbers, starts, counts, positions, source_tokens, states, causal = group.facts.T[
            :, :, None
        ]
        offsets, self.real = _count_up(group.saves.shape[1], counts)
        self.numbers, self.states, self.saves = numbers[:, 0], states[:, 0], group.saves
        self.rows, self.positions = starts + offsets, positions + offsets
        self.ahead = (counts * (1 - causal))[:, :, None]  # how many later keys a token sees
        self._group, self._lengths, self._source_tokens = group, positions + counts, source_tokens

    def new_places(self, window: int | None) -> Places:
        """Of the tokens fed."""
        return _places(self._pages(window), self.positions, self.real)

    def places(self, window: int | None) -> Places:
        """Of the tokens so far that those can see."""
        pages = self._pages(window)
        width = pages.shape[1] * PAGE_TOKENS
        if not window:
            return _places(pages, *_count_up(width, self._lengths))
        first = (self.positions[:, :1] + 1 - window).clamp(min=0)
        offsets, real = _count_up(min(width, window + self.rows.shape[1]), self._lengths - first)
        return _places(pages, first + offsets, real)

    def source_places(self) -> Places:
        pages = self._group.source_pages
        return _places(pages, *_count_up(pages.shape[1] * PAGE_TOKENS, self._source_tokens))

    def _pages(self, window: int | None) -> Tensor:
        return self._group.window_pages if window else self._group.pages


def _inputs(feeds: Sequence[Feed]) -> Tensor | None:
    width = next((feed.inputs.shape[1] for feed in feeds if feed.inputs is not None), None)
    if width is None:
        return None
    return torch.cat(
        [
            torch.zeros(len(feed.tokens), width)
            if feed.inputs is None
            else torch.tensor(feed.inputs)
            for feed in feeds
        ]
    )


def _places(pages: Tensor, positions: Tensor, real: Tensor) -> Places:
    own = pages.gather(1, positions // PAGE_TOKENS)
    return Places(own, positions % PAGE_TOKENS, positions, real)


def _count_up(width: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Rows that count from 0 and stop short of their lengths, and where they haven't stopped."""
    numbers = torch.arange(width, device=lengths.device)
    return torch.minimum(numbers, lengths - 1), numbers < lengths


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _page_table(rows: list[Sequence[int]]) -> Tensor:
    width = _power_of_two(max(map(len, rows)))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows])
