"""How long a step will take, learned from how long the earlier ones took."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from inferry.engine._native import PAGE_TOKENS
from inferry.engine.executors.base import Executor, Step
from inferry.engine.graph import Graph
from inferry.engine.operations import Attention, Experts, Linear

STEP_SECONDS = 0.2  # the longest that one request should keep the others waiting
# A large model's steps must be longer, or reading its weights would take up most of each.
_LEAST_STEP_IN_LONE_TOKENS = 4

# A row's cost depends on how many others there are: the first few hide behind the wait for memory.
# So the rows after each of these counts have a price of their own.
_BANDS = (1, 2, 4, 8, 16, 32, 64)
_BAND_WIDTHS = [end - start for start, end in pairwise(_BANDS)]

# First guesses, for each thread.
_BYTES_PER_SECOND, _PRODUCTS_PER_SECOND, _ATTENTION_PRODUCTS_PER_SECOND = 1e10, 2e11, 4e10
_CALL_SECONDS = 1e-4

# Variances of logarithms: of one measurement, and of the drift in a step, of the whole machine's
# speed and of one price against the others.
_NOISE, _COMMON_DRIFT, _OWN_DRIFT = 0.1**2, 0.03**2, 0.02**2
_SECONDS_PER_UPDATE = 0.02  # an update after every short step would slow a small model down
_MOST_SURPRISE = math.log(2)  # a step that lost its core says little about the next


class Load(NamedTuple):
    """What a step's time depends on."""

    rows: int = 0
    logits: int = 0  # the rows that go through the output layer
    keys: int = 0  # the cached tokens that attention reads
    scores: int = 0  # the pairs of a row and a key
    source_tokens: int = 0  # or the patches of pictures

    @classmethod
    def of(cls, step: Step) -> "Load":
        load = cls(source_tokens=sum(len(each.tokens) for each in step.sources))
        for feed in step.feeds:
            load = load.plus(len(feed.tokens), feed.position + feed.source_tokens, feed.wanted)
        return load

    def plus(self, count: int, context: int, wanted: int, source_tokens: int = 0) -> "Load":
        """With `count` tokens of one more sequence, which has `context` tokens before them."""
        return Load(
            self.rows + count,
            self.logits + wanted,
            self.keys + context + count,
            self.scores + count * context + count * (count + 1) // 2,
            self.source_tokens + source_tokens,
        )

    def priced(self) -> tuple[int, int, int, int]:
        """The counts after `rows`. A lone token's logits and scores are in the other prices.

        Otherwise plain decoding couldn't tell those prices apart, and they would wander.
        """
        return max(0, self.logits - 1), self.keys, self.scores - self.keys, self.source_tokens

    def plus_draft(self, context: int) -> "Load":
        """With one more row of a sequence that it has already."""
        rows, logits, keys, scores, source_tokens = self
        return Load(rows + 1, logits + 1, keys + 1, scores + context, source_tokens)


class Prices(NamedTuple):
    """In seconds: a step with one row, then each of the other things that a `Load` counts."""

    step: float
    row: float
    logits: float
    key: float
    score: float
    source_token: float

    @classmethod
    def guess(cls, graph: Graph, executor: Executor, encoder: Graph | None) -> "Prices":
        """`encoder` reads its sources, or its pictures."""
        threads = executor.threads
        linears = [op for op in graph.operations if isinstance(op, Linear | Experts)]
        heads = [op for op in linears if isinstance(op, Linear) and op.is_head]

        def products(operations: Iterable[object]) -> float:
            weights = sum(op.num_weights for op in operations if isinstance(op, Linear | Experts))
            return weights / (threads * _PRODUCTS_PER_SECOND)

        widths = sum(op.queries.width for op in graph.operations if isinstance(op, Attention))
        return cls(
            step=_CALL_SECONDS
            + executor.weight_bytes / graph.sparsity / (threads * _BYTES_PER_SECOND),
            row=products(linears) - products(heads),
            logits=products(heads),
            key=(executor.page_bytes.full + executor.page_bytes.window)
            / PAGE_TOKENS
            / (threads * _BYTES_PER_SECOND),
            score=2 * widths / (threads * _ATTENTION_PRODUCTS_PER_SECOND),
            source_token=products(encoder.operations if encoder else ()),
        )


class StepTimer:
    """A step's time is a sum of prices. A Kalman filter follows their logarithms.

    Most of the drift is taken to be common to all of them. So when the machine slows down, the
    prices that aren't being measured keep their ratios to those that are.
    """

    def __init__(self, guess: Prices, sparsity: float = 1) -> None:
        """With experts, a long step reads `sparsity` times the weights that a lone token does."""
        self._least_step = _LEAST_STEP_IN_LONE_TOKENS * sparsity
        step, row, *others = guess
        few, many = [row / 4] * 3, [row] * (len(_BANDS) - 3)  # if dear, drafts would go untried
        self._prices = np.array([step, *few, *many, *others])
        is_arithmetic = np.arange(len(self._prices)) > 0
        self._covariance = (
            1 + np.outer(is_arithmetic, is_arithmetic) + np.eye(len(self._prices))
        ) / 2
        self._unseen_seconds = 0.0
        self._unpack()

    @property
    def budget(self) -> float:
        """The seconds that a step may take."""
        return max(STEP_SECONDS, self._least_step * self._step)

    def seconds(self, load: Load) -> float:
        rows, (logits, keys, scores, source_tokens) = load.rows, load.priced()
        band = max(0, bisect_left(_BANDS, rows) - 1)
        return (
            self._before_band[band]
            + self._row[band] * max(0, rows - _BANDS[band])
            + self._logits * logits
            + self._key * keys
            + self._score * scores
            + self._source_token * source_tokens
        )

    def observe(self, load: Load, seconds: float) -> None:
        self._unseen_seconds += seconds
        if self._unseen_seconds < _SECONDS_PER_UPDATE:
            return
        self._unseen_seconds, rows = 0, load.rows
        in_bands = (max(0, min(rows, end) - start) for start, end in pairwise((*_BANDS, rows)))
        costs = self._prices * (1, *in_bands, *load.priced())
        expected = costs.sum()
        shares = costs / expected
        surprise = math.log(max(seconds, 1e-9) / expected)

        self._covariance += _COMMON_DRIFT + np.diag(_OWN_DRIFT * shares)
        spread = self._covariance @ shares
        gain = spread / (shares @ spread + _NOISE)
        self._covariance -= gain[:, None] * spread
        self._prices *= np.exp(gain * min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE))
        self._unpack()

    def _unpack(self) -> None:
        """Python's floats are several times quicker than numpy's, one at a time."""
        prices: list[float] = self._prices.tolist()
        self._step, *self._row, self._logits, self._key, self._score, self._source_token = prices
        bands = (price * width for price, width in zip(self._row, _BAND_WIDTHS, strict=False))
        self._before_band = list(accumulate(bands, initial=self._step))
