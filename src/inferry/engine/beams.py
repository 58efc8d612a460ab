"""Beam search, with the scores and the stopping rules of transformers. No pages or threads."""

from typing import NamedTuple

import numpy as np

from inferry.core.generation import Sampling
from inferry.engine.executors.base import Floats
from inferry.engine.sampling import Bounds


class Move(NamedTuple):
    """A beam of the next round: one of this round's, and one more token."""

    score: float  # the sum of its log-probabilities
    parent: int
    token: int


class BeamSearch:
    """In each round every beam `offer`s its next tokens. Then the search can `advance`."""

    def __init__(self, options: Sampling, bounds: Bounds) -> None:
        self._options, self._max_tokens, self._end_tokens = (
            options,
            bounds.max_tokens,
            bounds.end_tokens,
        )
        self.width = options.num_beams
        # Enough that a full set goes on, however many of the best have ended.
        self._num_candidates = (1 + max(1, len(bounds.end_tokens))) * self.width
        self._answers: list[list[int]] = [[]]
        self._scores = [0.0]
        self._offers: dict[int, list[Move]] = {}
        self._finished: list[tuple[float, list[int]]] = []  # best first

    @property
    def answers(self) -> list[list[int]]:
        """The new tokens of the finished beams, best first."""
        return [tokens for _, tokens in self._finished]

    @property
    def has_all_offers(self) -> bool:
        """In the first round the beams are alike, and only the first runs."""
        return len(self._offers) == (self.width if self._answers[0] else 1)

    def offer(self, beam: int, logprobs: Floats) -> None:
        tokens = _best(logprobs, self._num_candidates)
        scores = logprobs[tokens] + np.float32(self._scores[beam])
        self._offers[beam] = [
            Move(score, beam, token) for score, token in zip(scores.tolist(), tokens, strict=True)
        ]

    def advance(self) -> list[Move]:
        """What each beam becomes, or nothing if the search is over."""
        offers, self._offers = self._offers, {}
        moves = [move for beam in sorted(offers) for move in offers[beam]]
        moves.sort(key=lambda move: -move.score)
        length = len(self._answers[0]) + 1
        going = []
        for rank, move in enumerate(moves[: self._num_candidates]):
            if move.token not in self._end_tokens and length < self._max_tokens:
                going.append(move)
            elif rank < self.width and move.score > -np.inf:
                answer = [*self._answers[move.parent], move.token]
                self._finished.append((self._normalized(move.score, length), answer))
        self._finished.sort(key=lambda finished: -finished[0])
        del self._finished[self.width :]
        if not going or not self._can_improve(going[0].score, length):
            return []
        going = [*going, *[going[0]._replace(score=-np.inf)] * self.width][: self.width]
        self._answers = [[*self._answers[move.parent], move.token] for move in going]
        self._scores = [move.score for move in going]
        return going

    def _normalized(self, score: float, length: int) -> float:
        return score / float(length**self._options.length_penalty)

    def _can_improve(self, best_going: float, length: int) -> bool:
        if len(self._finished) < self.width:
            return best_going > -np.inf
        if self._options.early_stopping is True:
            return False
        if self._options.early_stopping == "never" and self._options.length_penalty > 0:
            length = self._max_tokens
        return self._normalized(best_going, length) > self._finished[-1][0]


def _best(scores: Floats, count: int) -> list[int]:
    """The places of the highest finite scores, best first. Ties go to the first."""
    # The least of the maxima of `count` parts is a floor that few pass, and is quick to find.
    count = min(count, len(scores))
    floor = scores[: len(scores) // count * count].reshape(count, -1).max(axis=1).min()
    contenders = np.flatnonzero(scores >= max(floor, np.finfo(np.float32).min))
    best: list[int] = contenders[np.argsort(-scores[contenders], kind="stable")[:count]].tolist()
    return best
