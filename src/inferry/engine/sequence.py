"""What the scheduler schedules: requests, and the sequences of tokens that they consist of."""

from collections import abc, deque
from itertools import pairwise
from typing import Generic, TypeVar

from inferry.engine.cache import NO_PAGE, page_key
from inferry.engine.executors.base import Feed, Floats
from inferry.engine.tiles import PlacedTile

S = TypeVar("S", bound="Sequence")


class SequenceGroup(Generic[S]):
    """One caller's sequences. Time and room are shared out between requests, whatever their sizes.

    The lowest `priority` is served first. All else is the scheduler's to set.
    """

    def __init__(self, priority: int = 0) -> None:
        self.priority = priority
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.arrival = 0  # counted in requests
        self.last_step = 0  # in which it ran or arrived
        self.has_run = False
        self.start_time: float | None = None  # when it first had a place, by `time.monotonic`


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
        tiles: abc.Sequence[PlacedTile] = (),
        adapter: int = 0,
    ) -> None:
        self.tokens = list(prompt)
        self.tiles, self.adapter = tiles, adapter
        self.source = source or []
        # For an encoder that reads floats. `source` must then be a digest of them.
        self.source_inputs: Floats | None = None
        self.num_prompt_tokens = len(prompt)
        self.wants_prompt_logits = wants_prompt_logits
        self.num_computed = 0  # tokens whose keys and values are in `pages`
        self.num_cached_tokens: int | None = None  # prompt tokens that were found at first entry
        self.next_wanted = 0 if wants_prompt_logits else len(prompt) - 1  # whose logits are due
        self.pages: list[int] = []
        self.window_pages: list[int] = []  # `NO_PAGE` for those that have slid out
        self.state = NO_PAGE  # holds the recurrent layers' state after `num_computed` tokens
        self.saves: list[tuple[int, int]] = []  # as in its `Feed`, until the step is committed
        self.branch_point = 0  # how many of its tokens the cache had keys and values for
        self.source_pages: list[int] = []
        self.needs_encoding = False  # whether its source's pages are still to be filled
        # Every key and value depends on these two, so every page's key starts from this.
        self.source_key = page_key(b"", [adapter, *self.source]) if source or adapter else b""
        self._keys: list[bytes] = []

    @property
    def num_input_tokens(self) -> int:
        """What the caller sent."""
        return len(self.source) or self.num_prompt_tokens

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_pending == 1 and len(self.tokens) > self.num_prompt_tokens

    def key(self, index: int, page_tokens: int) -> bytes:
        """The key of a full page."""
        for start in range(len(self._keys) * page_tokens, index * page_tokens + 1, page_tokens):
            previous = self._keys[-1] if self._keys else self.source_key
            end = start + page_tokens
            previous += b"".join(each.tile.digest for each in self.tiles_within(start, end))
            self._keys.append(page_key(previous, self.tokens[start:end]))
        return self._keys[index]

    def tiles_within(self, start: int, end: int) -> list[PlacedTile]:
        """Those that have a token there."""
        return [each for each in self.tiles if each.start < end and start < each.end]

    def source_keys(self, page_tokens: int) -> list[bytes]:
        starts = range(0, len(self.source), page_tokens)
        return [b"%b%d" % (self.source_key, start) for start in starts]

    def feed(self, tokens: list[int], position: int, wanted: int) -> Feed:
        rest = self.source_pages, len(self.source), self.window_pages
        return Feed(tokens, position, self.pages, wanted, (), *rest, adapter=self.adapter)

    def split_at_tiles(self, feed: Feed) -> abc.Iterator[Feed]:
        """Makes a feed of each tile, with its embeddings, and of the text between them."""
        first, last = feed.position, feed.position + len(feed.tokens)
        tiles = {max(first, each.start): each for each in self.tiles_within(first, last)}
        cuts = {first, last, *tiles, *(min(last, each.end) for each in tiles.values())}
        for start, end in pairwise(sorted(cuts)):
            wanted = max(0, end - max(start, last - feed.wanted))
            tokens = feed.tokens[start - first : end - first]
            part = feed._replace(tokens=tokens, position=start, wanted=wanted)
            if start in tiles:
                offset, tile = tiles[start]
                assert tile.embeddings is not None
                rows = tile.embeddings[start - offset : end - offset]
                part = part._replace(inputs=rows, is_causal=tile.is_causal)
            yield part

    def source_feed(self) -> Feed:
        inputs, adapter = self.source_inputs, self.adapter
        return Feed(self.source, 0, self.source_pages, 0, inputs=inputs, adapter=adapter)

    def copy_from(self, other: "Sequence") -> None:
        """Takes on the tokens and the pages of one that has nothing pending."""
        self.tokens, self.pages, self._keys = [*other.tokens], [*other.pages], [*other._keys]
        self.window_pages, self.state = [*other.window_pages], other.state
        self.source, self.source_pages = other.source, [*other.source_pages]
        self.source_key, self.tiles, self.adapter = other.source_key, other.tiles, other.adapter
        self.num_computed, self.next_wanted = other.num_computed, other.next_wanted
