"""The pages of keys and values that one group of layers keeps for each sequence."""

from inferry.engine.cache import NO_PAGE, PagePool
from inferry.engine.sequence import Sequence


class FullGroup:
    """Layers that keep every token. A sequence has pages for all of its tokens so far."""

    index = 0  # in a `ByGroup`

    def __init__(self, pool: PagePool, page_tokens: int) -> None:
        self.pool, self._size = pool, page_tokens

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.pages

    def held(self, sequence: Sequence) -> list[int]:
        return self.table(sequence)[self._first_seen(sequence.num_computed) :]

    def count_pages(self, sequence: Sequence) -> int:
        """The most that it holds at a time, for its tokens so far."""
        return -(-len(sequence.tokens) // self._size)

    def find(self, sequence: Sequence, blocks: int) -> list[int] | None:
        """The pages that it needs to go on after so many full ones, if the cache has them all."""
        needed = range(self._first_seen(blocks * self._size), blocks)
        found = self.pool.find(sequence.key(index, self._size) for index in needed)
        return found if len(found) == len(needed) else None

    def start(self, sequence: Sequence) -> None:
        """Takes the cached pages of the tokens that count as computed."""
        blocks = sequence.num_computed // self._size
        found = self.find(sequence, blocks) or []
        self.pool.hold(found)
        self.table(sequence)[:] = [NO_PAGE] * (blocks - len(found)) + found

    def grow(self, sequence: Sequence, copies: list[tuple[int, int, int]]) -> bool:
        """Gives it pages of its own for its pending tokens. Returns whether there were enough.

        A page that it shared with another beam must be copied, which is added to `copies`.
        """
        pool, pages, last = self.pool, self.table(sequence), sequence.num_computed // self._size
        if not self.reserve(sequence, self._next_end(sequence)):
            return False
        if sequence.num_pending and pool.count_holders(pages[last]) > 1:
            if not pool.num_free:
                return False
            shared, pages[last] = pages[last], pool.allocate()
            copies.append((self.index, shared, pages[last]))
            pool.release([shared])
        return True

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        pages = self.table(sequence)
        while len(pages) * self._size < tokens:
            if not self.pool.num_free:
                return False
            pages.append(self.pool.allocate())
        return True

    def advance(self, sequence: Sequence, start: int, end: int) -> None:
        pages = self.table(sequence)
        for index in range(start // self._size, end // self._size):
            self.pool.publish(pages[index], sequence.key(index, self._size))
        for index in range(self._first_seen(start), self._first_seen(end)):
            self.pool.release([pages[index]])
            pages[index] = NO_PAGE

    def _first_seen(self, position: int) -> int:
        """The index of the first page that a token attends to."""
        return 0

    def _next_end(self, sequence: Sequence) -> int:
        return len(sequence.tokens)


class WindowGroup(FullGroup):
    """Sliding layers. A sequence has pages for its window, and for as much as one step can add."""

    index = 1

    def __init__(self, pool: PagePool, page_tokens: int, window: int, step_tokens: int) -> None:
        super().__init__(pool, page_tokens)
        self._window, self._step_tokens = window, step_tokens
        self._most = most_window_pages(window, step_tokens, page_tokens)

    def table(self, sequence: Sequence) -> list[int]:
        return sequence.window_pages

    def count_pages(self, sequence: Sequence) -> int:
        return min(super().count_pages(sequence), self._most)

    def _first_seen(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._size

    def _next_end(self, sequence: Sequence) -> int:
        return min(len(sequence.tokens), sequence.num_computed + self._step_tokens)


def most_window_pages(window: int, step_tokens: int, page_tokens: int) -> int:
    """That one sequence needs at a time."""
    return -(-(window + step_tokens) // page_tokens) + 1
