"""A sequence's tokens as the penalties need them, kept up at a constant cost for each."""

from array import array

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class History:
    """The arrays that it gives out are views. Let go of them before the next `follow`."""

    def __init__(self) -> None:
        self._tokens, self._distinct, self._counts = array("q"), array("q"), array("q")
        self._places: dict[int, int] = {}  # of each token in `_distinct`

    def follow(self, tokens: list[int], num_prompt_tokens: int) -> None:
        """Takes in those that have been appended since the last call."""
        known, new = len(self._tokens), tokens[len(self._tokens) :]
        self._tokens.extend(new)
        for token in dict.fromkeys(new):
            if token not in self._places:
                self._places[token] = len(self._distinct)
                self._distinct.append(token)
                self._counts.append(0)
        for token in tokens[max(known, num_prompt_tokens) :]:
            self._counts[self._places[token]] += 1

    def distinct(self) -> tuple[Ints, Ints]:
        """Each token once, and how often it is in the answer."""
        return np.frombuffer(self._distinct, np.int64), np.frombuffer(self._counts, np.int64)

    def repeating(self, size: int) -> Ints:
        """The tokens that would end a run of `size` which the sequence already holds."""
        tokens = np.frombuffer(self._tokens, np.int64)
        if size == 1:
            return self.distinct()[0]
        ends = np.flatnonzero(tokens[size - 2 : -1] == tokens[-1]) + (size - 1)
        for back in range(2, size):
            if not len(ends):
                break
            ends = ends[tokens[ends - back] == tokens[-back]]
        return tokens[ends]
