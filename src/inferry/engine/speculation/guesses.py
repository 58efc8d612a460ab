"""A guess at a token, and how often such guesses have been right for one sequence."""

from dataclasses import dataclass
from typing import NamedTuple

_PRIOR_WEIGHT = 3  # how many outcomes a kind's usual chance counts for
_MEMORY = 0.98  # what is left of an outcome's weight after a step


@dataclass(frozen=True, eq=False)
class Kind:
    """Guesses that are made in the same way, and so are about equally good."""

    usual_chance: float
    within: "Kind | None" = None  # a wider kind, which its outcomes count for too


class Guess(NamedTuple):
    token: int
    kind: Kind


class Acceptance:
    """Outcomes fade, so a kind that was given up gets tried again."""

    def __init__(self) -> None:
        self._outcomes: dict[Kind, tuple[float, float]] = {}  # hits, and tries

    def chance(self, kind: Kind) -> float:
        """That such a guess is right, given that those before it were."""
        hits, tries = self._outcomes.get(kind, (0, 0))
        return (hits + _PRIOR_WEIGHT * kind.usual_chance) / (tries + _PRIOR_WEIGHT)

    def record(self, kind: Kind, *, is_hit: bool) -> None:
        hits, tries = self._outcomes.get(kind, (0, 0))
        self._outcomes[kind] = hits + is_hit, tries + 1
        if kind.within:
            self.record(kind.within, is_hit=is_hit)

    def fade(self) -> None:
        for kind, (hits, tries) in self._outcomes.items():
            self._outcomes[kind] = _MEMORY * hits, _MEMORY * tries
