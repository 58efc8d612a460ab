"""A smaller model that guesses for a larger one."""

import time
from bisect import bisect
from collections.abc import Mapping
from itertools import takewhile
from operator import eq

import numpy as np

from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache import page_key
from inferry.engine.decoding import SampledSequence
from inferry.engine.executors.base import Executor, Feed, Floats, Step
from inferry.engine.speculation.guesses import Guess, Kind
from inferry.engine.timing import Load, StepTimer

STEP_TOKENS = 128  # how much of their past it reads for its sequences at a time
ANY_GUESS = Kind(0.6)
# By the probability that it gave its own token.
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8)
_KINDS = [Kind(chance, within=ANY_GUESS) for chance in (0.25, 0.4, 0.6, 0.75, 0.9)]


class DraftModel:
    """It uses the larger model's page numbers in a cache of its own, so it needs no scheduler.

    It reads a sequence only when it is asked to guess, and so costs nothing in a full batch. Its
    sliding layers use those numbers too, and keep every token.
    """

    def __init__(self, executor: Executor, timer: StepTimer, context: int, vocabulary: int) -> None:
        """`vocabulary` counts the tokens that both models have."""
        self.executor, self.timer, self.context = executor, timer, context
        self._vocabulary = vocabulary
        # What it last wrote to each page: the key of what came before, and the page's tokens.
        self._contents: dict[int, tuple[bytes, list[int]]] = {}

    def guess(self, chains: Mapping[SampledSequence, list[int]]) -> dict[SampledSequence, Guess]:
        """The token after each chain of guesses, except where it hasn't yet read that far."""
        try:
            step, due = self._plan(chains)
            began = time.perf_counter()
            logits = self.executor.run(step)[:, : self._vocabulary]
        except BaseException:
            self._contents.clear()
            raise
        self.timer.observe(Load.of(step), time.perf_counter() - began)
        # With the larger model's own random number, a like distribution gives the same token.
        draws = [
            sequence.sampler.plan_draw(row, len(sequence.tokens) + len(chains[sequence]))
            for row, sequence in enumerate(due)
        ]
        drawn = zip(due, self.executor.draw(logits, draws), logits, strict=True)
        return {each: Guess(token, _kind(token, row)) for each, token, row in drawn if token >= 0}

    def _plan(
        self, chains: Mapping[SampledSequence, list[int]]
    ) -> tuple[Step, list[SampledSequence]]:
        """A step, and the sequences that get logits from it."""
        feeds, sources, due, room = [], [], [], STEP_TOKENS
        for sequence, chain in chains.items():
            if room <= 0:
                break
            tokens = sequence.tokens + chain
            start = min(self._count_known(sequence, tokens), len(tokens) - 1)
            end = min(len(tokens), start + room)
            room -= end - start
            for index in range(start // PAGE_TOKENS, (end - 1) // PAGE_TOKENS + 1):
                self._contents[sequence.pages[index]] = _page(sequence, tokens, index, end)
            keys = zip(sequence.source_pages, sequence.source_keys(PAGE_TOKENS), strict=True)
            source = {page: (key, list[int]()) for page, key in keys}
            if any(self._contents.get(page) != content for page, content in source.items()):
                self._contents |= source
                sources.append(self._known_tokens(sequence.source_feed()))
                room -= len(sequence.source)
            is_due = end == len(tokens)
            feed = sequence.feed(tokens[start:end], start, int(is_due))
            feeds.append(self._known_tokens(feed._replace(window_pages=feed.pages)))
            if is_due:
                due.append(sequence)
        return Step(feeds, sources), due

    def _count_known(self, sequence: SampledSequence, tokens: list[int]) -> int:
        """How many of the tokens, from the first on, its cache holds in the sequence's pages."""
        for index in range(-(-len(tokens) // PAGE_TOKENS)):
            wanted = _page(sequence, tokens, index, len(tokens))
            if (held := self._contents.get(sequence.pages[index])) != wanted:
                alike = map(eq, held[1], wanted[1]) if held and held[0] == wanted[0] else ()
                return index * PAGE_TOKENS + sum(takewhile(bool, alike))
        return len(tokens)

    def _known_tokens(self, feed: Feed) -> Feed:
        """The larger model's vocabulary may be padded further, and the adapters are its own."""
        tokens = [min(token, self._vocabulary - 1) for token in feed.tokens]
        return feed._replace(tokens=tokens, adapter=0)


def _page(
    sequence: SampledSequence, tokens: list[int], index: int, end: int
) -> tuple[bytes, list[int]]:
    """What one of its pages holds, once the tokens before `end` have been computed."""
    start = index * PAGE_TOKENS
    if start > len(sequence.tokens):  # the page before it ends in guesses
        before = page_key(*_page(sequence, tokens, index - 1, end))
    else:
        before = sequence.key(index - 1, PAGE_TOKENS) if index else sequence.source_key
    return before, tokens[start : min(end, start + PAGE_TOKENS)]


def _kind(token: int, logits: Floats) -> Kind:
    with np.errstate(over="ignore"):
        return _KINDS[bisect(_CONFIDENCES, 1 / np.exp(logits - logits[token]).sum())]
