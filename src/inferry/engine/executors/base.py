"""What the engine asks of an executor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferry.core.memory import Account, current_account
from inferry.engine import _native

Floats = NDArray[np.float32]


class ByGroup(NamedTuple):
    """A number for each group of the cache's pages."""

    full: int  # keys and values that are kept for the whole sequence
    window: int = 0  # those that are kept while they are within a sliding window
    state: int = 0  # a page is the state of all the recurrent layers


class Feed(NamedTuple):
    """What one sequence brings to a step."""

    tokens: list[int]
    position: int  # of the first token
    pages: Sequence[int]
    wanted: int  # for how many of the last tokens to return logits
    types: Sequence[int] = ()  # one for each token, or none if all are 0
    # Where the encoder left the keys and values of the sequence's source.
    source_pages: Sequence[int] = ()
    source_tokens: int = 0
    window_pages: Sequence[int] = ()  # negative where they have slid out
    state: int = 0  # the page that recurrent layers go on from, unless the position is 0
    saves: Sequence[tuple[int, int]] = ()  # after so many of the tokens, their state goes to a page
    inputs: Floats | None = None  # a row for each token, for `Input`
    is_causal: bool = True  # if not, its tokens all see one another, as those of a picture may
    adapter: int = 0  # counted from 1


class Step(NamedTuple):
    """First the pages are copied, in order. Then the encoder runs, and then the feeds."""

    feeds: Sequence[Feed]
    sources: Sequence[Feed] = ()
    copies: Sequence[tuple[int, int, int]] = ()  # the index of a group, from, to


class Draw(NamedTuple):
    """How to pick a token from one row of logits."""

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Executor(ABC):
    """Runs one graph, with its encoder if it has one. One thread at a time may use it."""

    weight_bytes: int
    page_bytes: ByGroup
    device = "cpu"
    is_batch_invariant = False  # whether a token's logits are the same in any step, to the bit

    def __init__(self, precision: str, threads: int, isa: str) -> None:
        self.precision = precision
        self.threads = min(threads, _native.MAX_THREADS)
        self.isa = isa

    def describe(self) -> dict[str, str | int]:
        return {"precision": self.precision, "instruction_set": self.isa, "threads": self.threads}

    def memory(self) -> Account:
        """What its cache is charged to."""
        return current_account()

    @abstractmethod
    def reserve_cache(self, pages: ByGroup) -> None:
        """Call once, before the first step."""

    @abstractmethod
    def run(self, step: Step) -> Floats:
        """The graph's output, in the order fed. It is valid until the next call.

        A feed may attend to pages that an earlier feed of the same step fills.
        """

    @abstractmethod
    def close(self) -> None:
        """Frees the weights and the cache."""

    def draw(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, or -1 where the logits aren't numbers."""
        return _native.draw(self.isa, self.threads, logits, draws)
