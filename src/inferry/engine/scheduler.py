"""Which tokens run in the next step. Plain policy: no threads, tensors or weights."""

from collections import abc, deque
from copy import copy
from typing import Generic, TypeVar

from inferry.engine.cache import PagePool, page_key
from inferry.engine.executors.base import Feed, Step


class Sequence:
    """A growing list of tokens, and its place in the cache.

    With a source, which an encoder reads, the prompt is only what the decoder starts from.
    """

    def __init__(
        self,
        prompt: list[int],
        *,
        source: list[int] | None = None,
        wants_prompt_logits: bool = False,
    ) -> None:
        self.tokens = list(prompt)
        self.source = source or []
        self.num_prompt_tokens = len(prompt)
        self.wants_prompt_logits = wants_prompt_logits
        self.num_computed = 0  # tokens whose keys and values are in `pages`
        self.num_cached_tokens: int | None = None  # prompt tokens that were found at first entry
        self.next_wanted = 0 if wants_prompt_logits else len(prompt) - 1  # whose logits are due
        self.pages: list[int] = []
        self.source_pages: list[int] = []
        # Every key and value depends on the whole source, so every page's key starts from this.
        self._root = page_key(b"", source) if source else b""
        self._keys: list[bytes] = []

    @property
    def num_input_tokens(self) -> int:
        """What the caller sent."""
        return len(self.source) or self.num_prompt_tokens

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    def key(self, index: int, page_tokens: int) -> bytes:
        """The key of a full page."""
        for start in range(len(self._keys) * page_tokens, index * page_tokens + 1, page_tokens):
            previous = self._keys[-1] if self._keys else self._root
            self._keys.append(page_key(previous, self.tokens[start : start + page_tokens]))
        return self._keys[index]

    def source_keys(self, page_tokens: int) -> list[bytes]:
        return [b"%b%d" % (self._root, start) for start in range(0, len(self.source), page_tokens)]

    def copy_from(self, other: "Sequence") -> None:
        """Takes on the tokens and the pages of one that has nothing pending."""
        self.tokens, self.pages, self._keys = [*other.tokens], [*other.pages], [*other._keys]
        self.source, self.source_pages, self._root = (
            other.source,
            [*other.source_pages],
            other._root,
        )
        self.num_computed, self.next_wanted = other.num_computed, other.next_wanted


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served, a step at a time.

    When pages run out, the youngest sequence gives up its own and waits to be resumed. The oldest
    therefore always advances, provided that no sequence alone needs more pages than there are.

    A sequence with no token pending keeps its place and waits. Beams do so for each other: added
    together, they are neighbours, so that all of them are running when the last has had its turn.
    They too advance, provided that they fit the pages and `max_running` together.
    """

    def __init__(self, pool: PagePool, max_running: int, step_tokens: int) -> None:
        self.pool = pool
        self.max_running = min(max_running, step_tokens)
        self.step_tokens = step_tokens
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.num_preemptions = 0
        self.num_cached_tokens = 0

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def reset(self) -> None:
        """Drops every sequence and empties the cache."""
        self.waiting.clear()
        self.running.clear()
        self.pool = PagePool(self.pool.num_pages, self.pool.page_tokens)

    def branch(self, beams: abc.Sequence[S], parents: abc.Sequence[int]) -> None:
        """Makes each beam a copy of its parent. They share their pages until one is written to."""
        before = [copy(beam) for beam in beams]
        for beam, parent in zip(beams, parents, strict=True):
            beam.copy_from(before[parent])
            self.pool.hold(beam.source_pages + beam.pages)
        for beam in before:
            self.pool.release(beam.source_pages + beam.pages)

    def schedule(self) -> tuple[list[S], Step]:
        """Plans a step, and counts it as done. If it then fails, `reset`.

        Returns the step, after the sequence of each of its feeds.
        """
        copies = self._grow()
        fed: list[S] = []
        feeds: list[Feed] = []
        sources: list[Feed] = []
        budget, turn = self.step_tokens, 0
        # Only the youngest can be part-way through its prompt, so streams in flight come first.
        while budget > 0 and (turn < len(self.running) or self._admit(sources)):
            sequence, turn = self.running[turn], turn + 1
            if count := min(sequence.num_pending, budget):
                fed.append(sequence)
                feeds.append(self._advance(sequence, count))
            budget -= count
            if sources and sources[-1].pages is sequence.source_pages:
                budget -= len(sequence.source)  # which can't be cut, and so may overrun the step
        return fed, Step(feeds, sources, copies)

    def _missing_pages(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self.pool.page_tokens) - len(sequence.pages)

    def _grow(self) -> list[tuple[int, int]]:
        """Gives each sequence pages of its own to write to. Returns the copies that this needs."""
        pool = self.pool
        copies = []
        for sequence in self.running:  # pre-emption shortens the list from its end
            last = sequence.num_computed // pool.page_tokens
            while (pages := sequence.pages) and sequence.num_pending:
                is_short = self._missing_pages(sequence) > 0
                if not is_short and not pool.is_shared(pages[last]):
                    break
                if not pool.num_free:
                    self._preempt()
                elif is_short:
                    pages.append(pool.allocate())
                else:
                    shared, pages[last] = pages[last], pool.allocate()
                    copies.append((shared, pages[last]))
                    pool.release([shared])
        return copies

    def _preempt(self) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.num_preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.source_pages + sequence.pages)
        sequence.pages, sequence.source_pages = [], []

    def _admit(self, sources: list[Feed]) -> bool:
        """Starts the first sequence in line, if there are pages for all of its tokens so far.

        Its source is added to `sources`, unless all of that is in the cache.
        """
        if not self.waiting or len(self.running) == self.max_running:
            return False
        sequence, pool = self.waiting[0], self.pool
        found = self._cached_prefix(sequence)
        source = {key: pool.find(key) for key in sequence.source_keys(pool.page_tokens)}
        kept = [page for page in source.values() if page is not None]
        missing = self._missing_pages(sequence) - len(found)
        if not pool.can_allocate(missing + len(source) - len(kept), beside=found + kept):
            return False
        pool.hold(found + kept)
        sequence.pages = found + [pool.allocate() for _ in range(missing)]
        sequence.num_computed = len(found) * pool.page_tokens
        for key, page in source.items():
            sequence.source_pages.append(pool.allocate() if page is None else page)
            pool.publish(sequence.source_pages[-1], key)
        if is_new := len(kept) < len(source):
            sources.append(Feed(sequence.source, 0, sequence.source_pages, 0))
        if sequence.num_cached_tokens is None:
            cached = 0 if is_new else len(sequence.source) or sequence.num_computed
            sequence.num_cached_tokens = cached
            self.num_cached_tokens += cached
        self.running.append(self.waiting.popleft())
        return True

    def _cached_prefix(self, sequence: S) -> list[int]:
        size = self.pool.page_tokens
        found = []
        for index in range(sequence.next_wanted // size):  # a token has to run to give logits
            page = self.pool.find(sequence.key(index, size))
            if page is None:
                break
            found.append(page)
        return found

    def _advance(self, sequence: S, count: int) -> Feed:
        size = self.pool.page_tokens
        start, end = sequence.num_computed, sequence.num_computed + count
        # Published at once, so that the choices of one request share their prompt within a step.
        for index in range(start // size, end // size):
            self.pool.publish(sequence.pages[index], sequence.key(index, size))
        wanted = max(0, end - sequence.next_wanted)
        sequence.num_computed = end
        sequence.next_wanted += wanted
        source = sequence.source_pages, len(sequence.source)
        return Feed(sequence.tokens[start:end], start, sequence.pages, wanted, (), *source)
