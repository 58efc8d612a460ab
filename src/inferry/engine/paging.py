"""Which pages each sequence has: finding its prefix in the cache, growing, and publishing."""

from collections import Counter, abc
from copy import copy
from typing import Generic, NamedTuple

from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache import NO_PAGE, PagePool
from inferry.engine.executors.base import ByGroup, Feed
from inferry.engine.page_groups import FullGroup, WindowGroup
from inferry.engine.sequence import S
from inferry.engine.states import States


class CacheLayout(NamedTuple):
    pages: ByGroup
    window: int | None = None  # in tokens, if some layers slide
    snapshots: int = 0  # how many of the states may be kept for no running sequence
    page_tokens: int = PAGE_TOKENS
    shares_prefixes: bool = True


class Pager(Generic[S]):
    """A page is published only when a step has filled it with tokens that are there to stay."""

    def __init__(self, layout: CacheLayout, step_tokens: int) -> None:
        pages, window, snapshots, size, self._shares = layout
        self.pool = PagePool(pages.full)  # sources are in it too
        self.groups = [FullGroup(self.pool, size)]
        if window:
            self.groups.append(WindowGroup(PagePool(pages.window), size, window, step_tokens))
        self.states = States(PagePool(pages.state, snapshots), size) if pages.state else None
        self._parts: list[FullGroup | States] = [*self.groups, *filter(None, [self.states])]
        self.num_cached_tokens = 0
        self._size = size

    @property
    def usage(self) -> float:
        """The share of its pages that are held, in the fullest group."""
        return max(1 - each.pool.num_free / each.pool.num_pages for each in self.groups)

    def reset(self) -> None:
        for part in self._parts:
            part.pool.clear()

    def is_being_computed(self, sequence: S, by: abc.Iterable[S]) -> bool:
        """Whether one of the others is about to publish the first page that it lacks."""
        if not self._shares:
            return False
        if sequence.source and not self._cached_source(sequence):
            return any(x.needs_encoding and x.source_key == sequence.source_key for x in by)
        index = self._count_reusable(sequence)
        end = (index + 1) * self._size
        return end <= sequence.next_wanted and any(
            other.num_computed < end <= len(other.tokens)
            and other.key(index, self._size) == sequence.key(index, self._size)
            for other in by
        )

    def could_hold(self, sequences: abc.Sequence[S]) -> bool:
        """Whether their tokens so far would fit an empty cache."""
        return all(count <= pool.num_pages for pool, count in self._count_pages(sequences).items())

    def count_lacking(self, beams: abc.Sequence[S]) -> Counter[PagePool]:
        """How many more pages must be free before they can start."""
        found = [(self.pool, page) for page in self._cached_source(beams[0])]
        for beam in beams:
            blocks = self._count_reusable(beam)
            found += [(x.pool, page) for x in self.groups for page in x.find(beam, blocks) or ()]
        lacking = self._count_pages(beams)
        lacking.subtract(pool for pool, _ in found)
        lacking.update(pool for pool, page in set(found) if not pool.count_holders(page))  # idle
        return lacking - Counter({group.pool: group.pool.num_free for group in self.groups})

    def held(self, sequence: S) -> list[tuple[PagePool, int]]:
        """Its pages of keys and values."""
        own = [(group.pool, page) for group in self.groups for page in group.held(sequence)]
        return own + [(self.pool, page) for page in sequence.source_pages]

    def start(self, beams: abc.Sequence[S]) -> None:
        """Gives them what the cache has of their tokens, and new pages. None may be lacking."""
        pool, first = self.pool, beams[0]
        pool.hold(source := self._cached_source(first))
        for beam in beams:
            beam.branch_point = self._count_matching(beam) * self._size
            beam.num_computed = self._count_reusable(beam) * self._size
            for part in self._parts:
                part.start(beam)
        needs_encoding = bool(first.source) and not source
        source += [pool.allocate() for _ in range(self._count(len(first.source)) - len(source))]
        pool.hold(source * (len(beams) - 1))
        for beam in beams:
            self.grow(beam, [])
            beam.source_pages, beam.needs_encoding = list(source), needs_encoding
        if first.num_cached_tokens is None:
            cached = 0 if needs_encoding else len(first.source) or first.num_computed
            first.num_cached_tokens = cached
            self.num_cached_tokens += cached

    def grow(self, sequence: S, copies: list[tuple[int, int, int]]) -> bool:
        """Gives it pages of its own for its next step. Returns whether there were enough."""
        return all(group.grow(sequence, copies) for group in self.groups)

    def reserve(self, sequence: S, tokens: int) -> bool:
        """Gives it pages for that many tokens in all. Returns whether there were enough."""
        return all(group.reserve(sequence, tokens) for group in self.groups)

    def add_saves(self, feeds: dict[S, Feed]) -> None:
        if self.states:
            self.states.add_saves(feeds)

    def advance(self, sequence: S, count: int) -> None:
        """A step has computed that many more of its tokens."""
        start, end = sequence.num_computed, sequence.num_computed + count
        for group in self.groups:
            group.advance(sequence, start, end)
        if self.states:
            self.states.advance(sequence, start)
        sequence.num_computed, sequence.next_wanted = end, max(end, sequence.next_wanted)

    def accept_draft(self, sequence: S) -> None:
        """Its next draft has proved right. With recurrent layers, it will be fed again."""
        if self.states:
            sequence.next_wanted += 1
        else:
            self.advance(sequence, 1)

    def publish_source(self, beams: abc.Sequence[S]) -> None:
        keys = beams[0].source_keys(self._size)
        for page, key in zip(beams[0].source_pages, keys, strict=True):
            self.pool.publish(page, key)
        for beam in beams:
            beam.needs_encoding = False

    def branch(self, beams: abc.Sequence[S], parents: abc.Sequence[int]) -> None:
        """Makes each beam a copy of its parent. They share their pages until one is written to."""
        before = [copy(beam) for beam in beams]
        for beam, parent in zip(beams, parents, strict=True):
            beam.copy_from(before[parent])
            self.pool.hold(beam.source_pages)
            for part in self._parts:
                part.pool.hold(part.held(beam))
        for beam in before:
            self.release(beam)

    def release(self, sequence: S) -> None:
        for part in self._parts:
            part.pool.release(part.held(sequence))
        self.pool.release(sequence.source_pages)
        sequence.pages, sequence.window_pages, sequence.source_pages = [], [], []
        sequence.state, sequence.saves = NO_PAGE, []

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _count_pages(self, sequences: abc.Sequence[S]) -> Counter[PagePool]:
        """If they share nothing but their sources."""
        counts = Counter({x.pool: sum(map(x.count_pages, sequences)) for x in self.groups})
        sources = {each.source_key: len(each.source) for each in sequences}
        counts[self.pool] += sum(map(self._count, sources.values()))
        return counts

    def _count_matching(self, sequence: S) -> int:
        """How many of its first pages the full group has."""
        # A token has to run to give logits.
        count = sequence.next_wanted // self._size if self._shares else 0
        return len(self.pool.find(sequence.key(index, self._size) for index in range(count)))

    def _count_reusable(self, sequence: S) -> int:
        """The most of those after which the other layers can go on too."""
        return next(
            blocks
            for blocks in range(self._count_matching(sequence), -1, -1)
            if all(part.find(sequence, blocks) is not None for part in self._parts[1:])
        )

    def _cached_source(self, sequence: S) -> list[int]:
        """All of its pages, or none."""
        keys = sequence.source_keys(self._size)
        pages = self.pool.find(keys)
        return pages if self._shares and len(pages) == len(keys) else []
