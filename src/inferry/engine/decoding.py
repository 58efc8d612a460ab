"""What becomes of a step's logits. A sequence's strategy is sampling, a beam search, or none."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inferry.core.errors import InferryError
from inferry.engine.beams import BeamSearch
from inferry.engine.constraints import Constraint
from inferry.engine.executors.base import Draw, Floats
from inferry.engine.sampling import Sampler, log_softmax
from inferry.engine.scheduler import Scheduler
from inferry.engine.sequence import Sequence

_NO_TOKEN = (
    "No token can come next: the model's logits are NaN or infinite (check its weights), or the "
    "options ban every token."
)


@dataclass
class Counts:
    tokens: int = 0
    drafts: int = 0
    accepted_drafts: int = 0

    @property
    def rejected_drafts(self) -> int:
        return self.drafts - self.accepted_drafts


class Due(NamedTuple):
    """A sequence whose next token is to be chosen."""

    sequence: "EngineSequence"
    row: int  # of the logits. A row follows for each draft
    drafts: abc.Sequence[int]


class Context(NamedTuple):
    """What a strategy may use of its engine."""

    draw: abc.Callable[[Floats, abc.Sequence[Draw]], list[int]]
    scheduler: Scheduler["EngineSequence"]
    end: abc.Callable[["EngineSequence", Exception | None], None]
    counts: Counts


class Strategy(ABC):
    @abstractmethod
    def advance(self, dues: list[Due], logits: Floats, engine: Context) -> None:
        """Extends or ends each of the sequences of a step that have this strategy."""


class PromptOnly(Strategy):
    def advance(self, dues: list[Due], logits: Floats, engine: Context) -> None:
        for due in dues:
            engine.end(due.sequence, None)


class EngineSequence(Sequence, ABC):
    """A sequence, and what becomes of its results. The engine's thread makes the calls.

    Logits are valid only during a call.
    """

    strategy: Strategy = PromptOnly()

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        """The rows of logits from `position` on, if the sequence wants its prompt's."""

    @abstractmethod
    def on_end(self, error: Exception | None) -> None:
        """Called exactly once, unless the sequence is cancelled. It must not raise."""


class SampledSequence(EngineSequence):
    """One whose tokens are drawn, one after another."""

    sampler: Sampler
    constraint: Constraint | None
    max_length: int  # with its prompt
    counts: Counts

    @abstractmethod
    def on_token(self, token: int, logits: Floats) -> bool:
        """A token has been added to `tokens`. Returns whether to go on."""


class SamplingStrategy(Strategy):
    """Draws a token for each sequence. Where that was its draft, the next row is good too.

    A draw depends on the logits and the position alone, so drafts never change a token.
    """

    def advance(self, dues: list[Due], logits: Floats, engine: Context) -> None:
        for sequence, _, drafts in dues:
            for counts in (engine.counts, _sampled(sequence).counts):
                counts.drafts += len(drafts)
        while dues:
            raws, draws = zip(*(self._prepare(due, logits) for due in dues), strict=True)
            drawn = zip(dues, raws, engine.draw(logits, draws), strict=True)
            dues = [
                Due(due.sequence, due.row + 1, due.drafts[1:])
                for due, raw, token in drawn
                if self._record(due, token, raw, logits[due.row], engine)
            ]

    def _prepare(self, due: Due, logits: Floats) -> tuple[Floats, Draw]:
        """Adjusts its row in place. Returns the row as it was, and how to draw from it."""
        sequence, raw = _sampled(due.sequence), logits[due.row]
        if sequence.sampler.adjusts:
            raw = raw.copy()
            sequence.sampler.adjust(logits[due.row], sequence.tokens, sequence.num_prompt_tokens)
        return raw, sequence.sampler.plan_draw(due.row, len(sequence.tokens))

    def _record(self, due: Due, token: int, raw: Floats, adjusted: Floats, engine: Context) -> bool:
        """Returns whether the sequence goes on with the next row."""
        sequence = _sampled(due.sequence)
        try:
            if sequence.constraint and (token < 0 or not sequence.constraint.accept(token)):
                token = self._draw_again(sequence, sequence.constraint, raw, adjusted, engine)
            if token < 0:
                raise InferryError(_NO_TOKEN)
            sequence.tokens.append(token)
            was_drafted = token in due.drafts[:1]
            for counts in (engine.counts, sequence.counts):
                counts.tokens += 1
                counts.accepted_drafts += was_drafted
            if sequence.on_token(token, raw):
                if was_drafted:
                    engine.scheduler.pager.accept_draft(sequence)
                return was_drafted
        except Exception as error:
            engine.end(sequence, error)
        else:
            engine.end(sequence, None)
        return False

    def _draw_again(
        self,
        sequence: SampledSequence,
        constraint: Constraint,
        raw: Floats,
        adjusted: Floats,
        engine: Context,
    ) -> int:
        """Among the tokens that its grammar allows, even if the options have banned them all.

        The two draws together give each token the chance that one masked draw would.
        """
        allowed = constraint.mask()
        masked = np.where(allowed, adjusted, np.float32(-np.inf))
        if masked.max() == -np.inf:
            masked[allowed] = raw[allowed]
        draw = sequence.sampler.plan_draw(0, len(sequence.tokens), is_second=True)
        [token] = engine.draw(masked[None], [draw])
        return token if token >= 0 and constraint.accept(token) else -1


SAMPLING = SamplingStrategy()  # one for all, so that a step's draws are made together


class Searching(Strategy):
    """One beam search. A beam waits until every beam has logits, and then all advance together.

    When the beams end, the search has the answers.
    """

    def __init__(self, search: BeamSearch, sampler: Sampler) -> None:
        self.search, self._sampler = search, sampler

    def advance(self, dues: list[Due], logits: Floats, engine: Context) -> None:
        beams = engine.scheduler.beams_of(dues[0].sequence)
        if not all(np.isfinite(logits[due.row].max()) for due in dues):
            for beam in beams:
                engine.end(beam, InferryError(_NO_TOKEN))
            return
        for beam, row, _ in dues:
            logprobs = log_softmax(logits[row])
            self._sampler.adjust(logprobs, beam.tokens, beams[0].num_prompt_tokens)
            self.search.offer(beams.index(beam), logprobs)
        if not self.search.has_all_offers:
            return
        engine.counts.tokens += 1
        if moves := self.search.advance():
            engine.scheduler.pager.branch(beams, [move.parent for move in moves])
            for beam, move in zip(beams, moves, strict=True):
                beam.tokens.append(move.token)
        else:
            for beam in beams:
                engine.end(beam, None)


def _sampled(sequence: EngineSequence) -> SampledSequence:
    assert isinstance(sequence, SampledSequence)
    return sequence
