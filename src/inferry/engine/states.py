"""The pages that hold the state of a model's recurrent layers.

A state can't be cut back to an earlier token, as keys and values can. So a prefix can be reused
only where a snapshot was saved, which is a state that is published under the key of a full page.
"""

from collections.abc import MutableMapping

from inferry.engine.cache import NO_PAGE, PagePool
from inferry.engine.executors.base import Feed
from inferry.engine.sequence import S, Sequence

PAGES_PER_SEQUENCE = 2  # the one that a step reads, and the one that it writes
# A chat's next prompt repeats this one but for the last few tokens, which open the answer.
_OPENING_TOKENS = 8


class States:
    """The pool has room for all the running sequences. Snapshots take what is left."""

    def __init__(self, pool: PagePool, page_tokens: int) -> None:
        self.pool, self._size = pool, page_tokens

    def find(self, sequence: Sequence, blocks: int) -> list[int] | None:
        """The snapshot after so many full pages, if there is one. At the start, none is needed."""
        return self.pool.find([sequence.key(blocks - 1, self._size)]) or None if blocks else []

    def held(self, sequence: Sequence) -> list[int]:
        pages = sequence.state, *(page for _, page in sequence.saves)
        return [page for page in pages if page != NO_PAGE]

    def start(self, sequence: Sequence) -> None:
        found = self.find(sequence, sequence.num_computed // self._size) or []
        self.pool.hold(found)
        [sequence.state] = found or [NO_PAGE]

    def add_saves(self, feeds: MutableMapping[S, Feed]) -> None:
        """Tells each feed where to keep the state at its end, and on the way."""
        pool = self.pool
        for sequence, feed in feeds.items():
            page = sequence.state
            if page != NO_PAGE and pool.is_private(page):
                pool.hold([page])
            else:
                page = pool.allocate()
            sequence.saves = [(len(feed.tokens), page)]
        for sequence, feed in feeds.items():
            ends = self._snapshot_ends(sequence, feed.position, feed.position + len(feed.tokens))
            snapshots = [(end - feed.position, pool.allocate()) for end in ends if pool.num_free]
            sequence.saves = snapshots + sequence.saves
            feeds[sequence] = feed._replace(state=sequence.state, saves=sequence.saves)

    def advance(self, sequence: Sequence, start: int) -> None:
        for count, page in sequence.saves:
            blocks, rest = divmod(start + count, self._size)
            if rest:
                continue
            self.pool.publish(page, sequence.key(blocks - 1, self._size))
            if (blocks - 1) * self._size > sequence.num_prompt_tokens:  # an answer keeps only one
                self.pool.withdraw(sequence.key(blocks - 2, self._size))
        *earlier, sequence.state = self.held(sequence)
        sequence.saves = []
        self.pool.release(earlier)

    def _snapshot_ends(self, sequence: Sequence, start: int, end: int) -> list[int]:
        """Where a later sequence is likely to part from this one, or this one to be resumed."""
        likely = sequence.branch_point, sequence.num_prompt_tokens - _OPENING_TOKENS, end
        ends = {each - each % self._size for each in likely}
        return sorted(
            x for x in ends if start < x < end and not self.find(sequence, x // self._size)
        )
