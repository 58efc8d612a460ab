"""What the engine asks of an executor."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Feed(NamedTuple):
    """What one sequence brings to a step."""

    tokens: list[int]
    position: int  # of the first token
    pages: list[int]
    wanted: int  # for how many of the last tokens to return logits


class Draw(NamedTuple):
    """How to pick a token from one row of logits."""

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


class Executor(Protocol):
    def run(self, feeds: Sequence[Feed]) -> Floats:
        """The wanted logits, in the order fed. They are valid until the next call.

        A feed may attend to pages that an earlier feed of the same call fills.
        """

    def close(self) -> None:
        """Frees the weights and the cache."""

    def draw(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        """A token for each draw, or -1 where the logits aren't numbers."""
