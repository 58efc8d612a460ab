"""A step while it is being filled, up to a number of tokens and an estimated time."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import Generic

from inferry.engine.executors.base import Feed, Step
from inferry.engine.sequence import S, Sequence
from inferry.engine.tiles import Tile
from inferry.engine.timing import Load, StepTimer

_KERNEL_ROWS = 16  # the kernels take as long for fewer rows as for so many


class Plan(Generic[S]):
    """It changes no sequence: `Scheduler.commit` does, once the step has run."""

    def __init__(self, timer: StepTimer | None, most_tokens: int) -> None:
        self._timer, self.most_tokens = timer, most_tokens
        self.budget = timer.budget if timer else 0.0  # seconds. With no timer, all takes none
        self.load = Load()
        self.feeds: dict[S, Feed] = {}
        self.drafts: dict[S, list[int]] = {}  # the tokens that end a feed, and are only guesses
        self.sources: dict[int, S] = {}  # to encode, by their first pages
        self.tiles: dict[Tile, None] = {}  # to encode, before `step` is read
        self.copies: list[tuple[int, int, int]] = []
        self.is_full = False  # whether some tokens had to be left for later

    @property
    def step(self) -> Step:
        sources = [each.source_feed() for each in self.sources.values()]
        feeds = [
            part
            for sequence, feed in self.feeds.items()
            for part in (sequence.split_at_tiles(feed) if sequence.tiles else [feed])
        ]
        return Step(feeds, sources, self.copies)

    def seconds(self, load: Load) -> float:
        return self._timer.seconds(load) if self._timer else 0.0

    def fits(self, load: Load, share: float = 1) -> bool:
        """Within that share of the step."""
        tokens = load.rows + load.source_tokens
        return tokens <= share * self.most_tokens and self.seconds(load) <= share * self.budget

    def limit_to_double(self) -> None:
        """What is added from now on may take as long as what is there, at most."""
        self.budget = min(self.budget, 2 * self.seconds(self.load))

    def allow_double(self) -> None:
        """The same, at least."""
        self.budget = max(self.budget, 2 * self.seconds(self.load))

    def load_with(self, sequences: Iterable[S]) -> Load:
        """If all their pending tokens were added."""
        load = self.load
        for sequence in sequences:
            load = self._with(load, sequence, sequence.num_pending)
        return load

    def add(self, sequence: S, count: int) -> None:
        """Its next tokens, whether or not they fit."""
        self.load = self._with(self.load, sequence, count)
        if sequence.needs_encoding:
            self.sources.setdefault(sequence.source_pages[0], sequence)
        self.tiles |= self._new_tiles(sequence, count)
        start, end = sequence.num_computed, sequence.num_computed + count
        wanted = max(0, end - sequence.next_wanted)
        self.feeds[sequence] = sequence.feed(sequence.tokens[start:end], start, wanted)

    def add_what_fits(self, sequence: S, *, must_advance: bool) -> bool:
        """Returns whether that was all of its pending tokens.

        With `must_advance`, one of them is added even if it takes too long. So is its source or
        its tile, which can't be cut, and may overrun the most tokens too.
        """
        pending = count = sequence.num_pending
        if not self.fits(self._with(self.load, sequence, pending)):
            self.is_full = True

            def overruns(count: int) -> bool:
                return not self.fits(self._with(self.load, sequence, count))

            count = bisect_right(range(1, pending), False, key=overruns)
            if count > _KERNEL_ROWS:
                count -= (self.load.rows + count) % _KERNEL_ROWS
            has_room = self.load.rows + self.load.source_tokens < self.most_tokens
            count = _at_a_cut(sequence, count, least=int(must_advance and has_room))
        if count:
            self.add(sequence, count)
        return count == pending

    def group_by_adapter(self) -> None:
        """Neighbouring rows read their adapter's weights once between them."""
        if any(sequence.adapter for sequence in self.feeds):
            self.feeds = dict(sorted(self.feeds.items(), key=lambda each: each[0].adapter))

    def add_drafts(self, sequence: S, drafts: list[int]) -> None:
        """After its last token. It must have pages for them."""
        feed = self.feeds[sequence]
        for _ in drafts:
            self.load = self.load.plus_draft(feed.position + feed.source_tokens)
        wanted = feed.wanted + len(drafts)
        self.feeds[sequence] = feed._replace(tokens=feed.tokens + drafts, wanted=wanted)
        self.drafts[sequence] = drafts

    def _with(self, load: Load, sequence: S, count: int) -> Load:
        start, source = sequence.num_computed, len(sequence.source)
        encodes = sequence.needs_encoding and sequence.source_pages[0] not in self.sources
        wanted = max(0, start + count - sequence.next_wanted)
        encoded = source if encodes else 0
        if sequence.tiles:
            encoded += sum(tile.num_patches for tile in self._new_tiles(sequence, count))
        return load.plus(count, start + source, wanted, encoded)

    def _new_tiles(self, sequence: S, count: int) -> dict[Tile, None]:
        placed = sequence.tiles_within(sequence.num_computed, sequence.num_computed + count)
        tiles = (each.tile for each in placed if each.tile.embeddings is None)
        return {tile: None for tile in tiles if tile not in self.tiles}


def _at_a_cut(sequence: Sequence, count: int, least: int) -> int:
    """The nearest count that doesn't end among tokens that must see one another."""
    start = sequence.num_computed
    end = start + max(count, least)
    for each in sequence.tiles_within(end - 1, end):
        if not each.tile.is_causal and end < each.end:
            end = each.end if least and each.start <= start else max(start, each.start)
    return end - start
