"""Which tokens run in the next step. Plain policy: no threads, tensors or weights."""

from collections import deque
from typing import Generic, TypeVar

from inferry.engine.cache import PagePool, page_key
from inferry.engine.executors.base import Feed


class Sequence:
    """A growing list of tokens, and its place in the cache."""

    def __init__(self, prompt: list[int], *, wants_prompt_logits: bool = False) -> None:
        self.tokens = list(prompt)
        self.num_prompt_tokens = len(prompt)
        self.wants_prompt_logits = wants_prompt_logits
        self.num_computed = 0  # tokens whose keys and values are in `pages`
        self.num_cached_tokens: int | None = None  # prompt tokens that were found at first entry
        self.next_wanted = 0 if wants_prompt_logits else len(prompt) - 1  # whose logits are due
        self.pages: list[int] = []
        self._keys: list[bytes] = []

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    def key(self, index: int, page_tokens: int) -> bytes:
        """The key of a full page."""
        for start in range(len(self._keys) * page_tokens, index * page_tokens + 1, page_tokens):
            previous = self._keys[-1] if self._keys else b""
            self._keys.append(page_key(previous, self.tokens[start : start + page_tokens]))
        return self._keys[index]


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served, a step at a time.

    When pages run out, the youngest sequence gives up its own and waits to be resumed. The oldest
    therefore always advances, provided that no sequence alone needs more pages than there are.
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

    def schedule(self) -> list[tuple[S, Feed]]:
        """Plans a step, and counts it as done. If it then fails, `reset`."""
        self._grow()
        step: list[tuple[S, Feed]] = []
        budget = self.step_tokens
        # Only the youngest can be part-way through its prompt, so streams in flight come first.
        while budget and (len(step) < len(self.running) or self._admit()):
            sequence = self.running[len(step)]
            feed = self._advance(sequence, min(sequence.num_pending, budget))
            budget -= len(feed.tokens)
            step.append((sequence, feed))
        return step

    def _missing_pages(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self.pool.page_tokens) - len(sequence.pages)

    def _grow(self) -> None:
        for sequence in self.running:  # pre-emption shortens the list from its end
            while sequence.pages and self._missing_pages(sequence):
                if self.pool.num_free:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self._preempt()

    def _preempt(self) -> None:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.num_preemptions += 1

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []

    def _admit(self) -> bool:
        """Starts the first sequence in line, if there are pages for all of its tokens so far."""
        if not self.waiting or len(self.running) == self.max_running:
            return False
        sequence = self.waiting[0]
        found = self._cached_prefix(sequence)
        missing = self._missing_pages(sequence) - len(found)
        if not self.pool.can_allocate(missing, beside=found):
            return False
        self.pool.hold(found)
        sequence.pages = found + [self.pool.allocate() for _ in range(missing)]
        sequence.num_computed = len(found) * self.pool.page_tokens
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
            self.num_cached_tokens += sequence.num_computed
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
        return Feed(sequence.tokens[start:end], start, sequence.pages, wanted)
