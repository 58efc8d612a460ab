"""Which pages each sequence has: finding its prefix in the cache, growing, and publishing."""

from collections import abc
from copy import copy
from typing import Generic

from inferry.engine.cache import PagePool
from inferry.engine.sequence import S


class Pager(Generic[S]):
    """A page is published only when a step has filled it with tokens that are there to stay."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.num_cached_tokens = 0
        self._size = pool.page_tokens

    def reset(self) -> None:
        self.pool = PagePool(self.pool.num_pages, self._size)

    def is_being_computed(self, sequence: S, by: abc.Iterable[S]) -> bool:
        """Whether one of the others is about to publish the first page that it lacks."""
        if sequence.source and not self._cached_source(sequence):
            return any(x.needs_encoding and x.source_key == sequence.source_key for x in by)
        index = len(self._cached_prefix(sequence))
        end = (index + 1) * self._size
        return end <= sequence.next_wanted and any(
            other.num_computed < end <= len(other.tokens)
            and other.key(index, self._size) == sequence.key(index, self._size)
            for other in by
        )

    def count_pages(self, sequences: abc.Sequence[S]) -> int:
        """How many their tokens so far take, if they share nothing but their sources."""
        sources = {each.source_key: len(each.source) for each in sequences}
        return sum(map(self._count, [*sources.values(), *(len(x.tokens) for x in sequences)]))

    def count_lacking(self, beams: abc.Sequence[S]) -> int:
        """How many more pages must be free before they can start."""
        found = self._cached_source(beams[0]) + [x for b in beams for x in self._cached_prefix(b)]
        idle = sum(not self.pool.count_holders(page) for page in set(found))  # which count as free
        return self.count_pages(beams) - len(found) + idle - self.pool.num_free

    def start(self, beams: abc.Sequence[S]) -> None:
        """Gives them pages for all of their tokens so far. None may be lacking."""
        pool, first = self.pool, beams[0]
        source = self._cached_source(first)
        prefixes = [self._cached_prefix(beam) for beam in beams]
        pool.hold(source + [page for prefix in prefixes for page in prefix])
        needs_encoding = bool(first.source) and not source
        source = self._filled_up(source, len(first.source))
        pool.hold(source * (len(beams) - 1))
        for beam, prefix in zip(beams, prefixes, strict=True):
            beam.num_computed = len(prefix) * self._size
            beam.pages = self._filled_up(prefix, len(beam.tokens))
            beam.source_pages, beam.needs_encoding = list(source), needs_encoding
        if first.num_cached_tokens is None:
            cached = 0 if needs_encoding else len(first.source) or first.num_computed
            first.num_cached_tokens = cached
            self.num_cached_tokens += cached

    def grow(self, sequence: S, copies: list[tuple[int, int]]) -> bool:
        """Gives it pages of its own for its pending tokens. Returns whether there were enough.

        A page that it shared with another beam must be copied, which is added to `copies`.
        """
        pool, pages, last = self.pool, sequence.pages, sequence.num_computed // self._size
        if not self.reserve(sequence, len(sequence.tokens)):
            return False
        if sequence.num_pending and pool.count_holders(pages[last]) > 1:
            if not pool.num_free:
                return False
            shared, pages[last] = pages[last], pool.allocate()
            copies.append((shared, pages[last]))
            pool.release([shared])
        return True

    def reserve(self, sequence: S, tokens: int) -> bool:
        """Gives it pages for that many tokens in all. Returns whether there were enough."""
        while len(sequence.pages) * self._size < tokens:
            if not self.pool.num_free:
                return False
            sequence.pages.append(self.pool.allocate())
        return True

    def advance(self, sequence: S, count: int) -> None:
        """A step has computed that many more of its tokens, or drafts that have proved right."""
        start, end = sequence.num_computed, sequence.num_computed + count
        for index in range(start // self._size, end // self._size):
            self.pool.publish(sequence.pages[index], sequence.key(index, self._size))
        sequence.num_computed, sequence.next_wanted = end, max(end, sequence.next_wanted)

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
            self.pool.hold(beam.source_pages + beam.pages)
        for beam in before:
            self.release(beam)

    def release(self, sequence: S) -> None:
        self.pool.release(sequence.source_pages + sequence.pages)
        sequence.pages, sequence.source_pages = [], []

    def _count(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _filled_up(self, pages: list[int], tokens: int) -> list[int]:
        return pages + [self.pool.allocate() for _ in range(self._count(tokens) - len(pages))]

    def _cached_prefix(self, sequence: S) -> list[int]:
        count = sequence.next_wanted // self._size  # a token has to run to give logits
        return self.pool.find(sequence.key(index, self._size) for index in range(count))

    def _cached_source(self, sequence: S) -> list[int]:
        """All of its pages, or none."""
        keys = sequence.source_keys(self._size)
        pages = self.pool.find(keys)
        return pages if len(pages) == len(keys) else []
