"""One sequence's guesses at its next tokens."""

from copy import copy

from inferry.engine.constraints import Constraint
from inferry.engine.decoding import SampledSequence
from inferry.engine.speculation.guesses import Acceptance, Guess, Kind
from inferry.engine.speculation.lookup import Lookup

_FORCED = Kind(0.9)  # the text is certain, but the model may cut it into other tokens
_MOST_FOLLOWED = 64  # after a longer time without drafts, a fresh lookup is quicker
_LEAST_CHANCE = 0.08  # no row is so cheap as to be worth less


class Drafter:
    """Builds a chain of guesses for each step. Each guess assumes the ones before it."""

    def __init__(self, sequence: SampledSequence) -> None:
        self.acceptance = Acceptance()
        self.guesses: list[Guess] = []
        self.chances: list[float] = []  # for each guess, that it and all before it are right
        self._lookup = self._ahead = Lookup(sequence.source + sequence.tokens)
        self._grammar: Constraint | None = None  # like `_ahead`, it has taken in the guesses
        self._room = 0
        self._num_known = len(sequence.tokens)

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess in self.guesses]

    @property
    def is_open(self) -> bool:
        """Whether the chain may grow."""
        return len(self.guesses) < self._room

    def begin(self, sequence: SampledSequence, room: int) -> None:
        """Starts a chain of at most `room` guesses. It learns from the last, run or not."""
        new, self._num_known = sequence.tokens[self._num_known :], len(sequence.tokens)
        self.acceptance.fade()
        for token, guess in zip(new, self.guesses, strict=False):
            self.acceptance.record(guess.kind, is_hit=token == guess.token)
            if token != guess.token:
                break
        if len(new) > _MOST_FOLLOWED:
            self._lookup = Lookup(sequence.source + sequence.tokens)
        else:
            for token in new:
                self._lookup.append(token)
        self.guesses, self.chances, self._room = [], [], room
        self._ahead = copy(self._lookup)
        self._grammar = sequence.constraint.fork() if sequence.constraint else None

    def chance_with(self, kind: Kind) -> float:
        """That the whole chain would be right, with one more guess of that kind."""
        return (self.chances[-1] if self.chances else 1) * self.acceptance.chance(kind)

    def extend(self, unless_worse_than: Kind | None = None) -> None:
        """With what the grammar forces, and what the text suggests."""
        least = self.acceptance.chance(unless_worse_than) if unless_worse_than else 0
        while self.is_open:
            forced = self._grammar.forced_token() if self._grammar else None
            guess = self._ahead.guess() if forced is None else Guess(forced, _FORCED)
            if not guess or self.acceptance.chance(guess.kind) < least or not self.add(guess):
                return

    def add(self, guess: Guess) -> bool:
        """Returns whether the grammar allows it."""
        if self._grammar and not self._grammar.accept_guess(guess.token):
            return False
        self.chances.append(self.chance_with(guess.kind))
        self.guesses.append(guess)
        self._ahead.append(guess.token)
        if self.chances[-1] < _LEAST_CHANCE:
            self.close()
        return True

    def close(self) -> None:
        self._room = 0
