"""A step's feeds as tensors, and the padded batches that attention needs of them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from inferry.engine._native import PAGE_TOKENS
from inferry.engine.executors.base import Feed


class Group(NamedTuple):
    """Feeds of about one length, a row each."""

    facts: Tensor  # its number in the step, first row, tokens, position, and source tokens
    pages: Tensor
    source_pages: Tensor
    longest: int


class Layout(NamedTuple):
    """All that a pass reads of a step. Nothing else crosses to the device."""

    tokens: Tensor  # [3, rows]: ids, positions and types
    wanted: Tensor  # rows
    groups: list[Group]

    @classmethod
    def of(cls, feeds: Sequence[Feed]) -> "Layout":
        starts = list(accumulate((len(feed.tokens) for feed in feeds), initial=0))
        tokens: tuple[list[int], ...] = [], [], []
        wanted: list[int] = []
        by_size = defaultdict(list)  # within a factor of two, so that padding at most doubles them
        for number, feed in enumerate(feeds):
            count, end = len(feed.tokens), starts[number + 1]
            tokens[0].extend(feed.tokens)
            tokens[1].extend(range(feed.position, feed.position + count))
            tokens[2].extend(feed.types or [0] * count)
            wanted += range(end - feed.wanted, end)
            by_size[_power_of_two(count)].append(number)

        def group(numbers: list[int]) -> Group:
            own = {i: feeds[i] for i in numbers}
            facts = [
                [i, starts[i], len(f.tokens), f.position, f.source_tokens] for i, f in own.items()
            ]
            return Group(
                _table(facts, 5),
                _page_table([feed.pages for feed in own.values()]),
                _page_table([feed.source_pages for feed in own.values()]),
                max(len(feed.tokens) for feed in own.values()),
            )

        groups = list(map(group, by_size.values()))
        return cls(torch.tensor(tokens), torch.tensor(wanted, dtype=torch.long), groups)

    @classmethod
    def padded(cls, feeds: Sequence[Feed]) -> "Layout":
        """Repeats the last feed up to a power of two. Its copies write what it writes."""
        return cls.of([*feeds, *[feeds[-1]] * (_power_of_two(len(feeds)) - len(feeds))])

    @property
    def shape(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self._tensors())

    def to(self, device: torch.device) -> "Layout":
        groups = [
            Group(facts.to(device), pages.to(device), source_pages.to(device), longest)
            for facts, pages, source_pages, longest in self.groups
        ]
        return Layout(self.tokens.to(device), self.wanted.to(device), groups)

    def fill_from(self, other: "Layout") -> None:
        for own, new in zip(self._tensors(), other._tensors(), strict=True):
            own.copy_(new)

    def _tensors(self) -> list[Tensor]:
        return [self.tokens, self.wanted, *(each for group in self.groups for each in group[:3])]


class Places(NamedTuple):
    """Where in the cache each sequence's keys are, and which of them are real: [batch, keys]."""

    pages: Tensor
    slots: Tensor
    real: Tensor


class Batch:
    """A group, padded to a rectangle by repeating each sequence's last token or key.

    So padding reads nothing that is unwritten, and may be written back over what it repeats.
    """

    def __init__(self, group: Group) -> None:
        numbers, starts, counts, positions, source_tokens = group.facts.T[:, :, None]
        offsets, self.real = _count_up(group.longest, counts)
        self.numbers = numbers[:, 0]
        self.rows, self.positions = starts + offsets, positions + offsets
        self._group, self._lengths, self._source_tokens = group, positions + counts, source_tokens

    def new_places(self) -> Places:
        """Of the tokens fed."""
        return _places(self._group.pages, self.positions, self.real)

    def places(self) -> Places:
        """Of all the tokens so far."""
        pages = self._group.pages
        return _places(pages, *_count_up(pages.shape[1] * PAGE_TOKENS, self._lengths))

    def source_places(self) -> Places:
        pages = self._group.source_pages
        return _places(pages, *_count_up(pages.shape[1] * PAGE_TOKENS, self._source_tokens))


def _places(pages: Tensor, positions: Tensor, real: Tensor) -> Places:
    return Places(pages.gather(1, positions // PAGE_TOKENS), positions % PAGE_TOKENS, real)


def _count_up(width: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Rows that count from 0 and stop short of their lengths, and where they haven't stopped."""
    numbers = torch.arange(width, device=lengths.device)
    return torch.minimum(numbers, lengths - 1), numbers < lengths


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _page_table(rows: list[Sequence[int]]) -> Tensor:
    return _table(rows, _power_of_two(max(map(len, rows))))


def _table(rows: Sequence[Sequence[int]], width: int) -> Tensor:
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows])
