"""What becomes of the engine's results: the tokens of an answer, or plain logits."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from inferry.core.errors import InferryError
from inferry.core.generation import FinishReason, Sampling, TokenLogprob
from inferry.engine.beams import BeamSearch
from inferry.engine.constraints import Constraint
from inferry.engine.decoding import SAMPLING, Counts, EngineSequence, SampledSequence, Searching
from inferry.engine.executors.base import Floats
from inferry.engine.sampling import Bounds, Sampler, logprob_of
from inferry.engine.tiles import PlacedTile
from inferry.tasks.answers import AnswerReader
from inferry.tasks.job import Job, Progress


class AnswerSequence(SampledSequence):
    """One answer to a prompt, posted to a job as it grows.

    A stop string must end it at once, so with any it reads a `copy` of the answer itself.
    """

    def __init__(
        self,
        job: Job,
        index: int,
        prompt: list[int],
        options: Sampling,
        *,
        source: list[int] | None,
        bounds: Bounds,
        constraint: Constraint | None,
        copy: AnswerReader | None,
        scores_prompt: bool,
        tiles: Sequence[PlacedTile] = (),
        adapter: int = 0,
    ) -> None:
        super().__init__(
            prompt, source=source, wants_prompt_logits=scores_prompt, tiles=tiles, adapter=adapter
        )
        self.sampler = Sampler(options, index % options.n, bounds)
        self.constraint, self.counts = constraint, Counts()
        self.max_length = len(prompt) + bounds.max_tokens
        if bounds.max_tokens:
            self.strategy = SAMPLING
        self._job, self._index = job, index
        self._alternatives = options.logprobs
        self._bounds = bounds
        self._copy = copy
        self._logprobs: list[TokenLogprob] = []
        self._num_posted_tokens, self._num_posted_logprobs = len(prompt), 0
        self._due = 0.0
        self._finish_reason: FinishReason = "length"

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        for token, row in zip(self.tokens[position + 1 :], logits, strict=False):
            self._score(token, row)

    def on_token(self, token: int, logits: Floats) -> bool:
        job, now = self._job, time.monotonic()
        job.first_token_time = job.first_token_time or now
        self._score(token, logits)
        is_full = len(self.tokens) == self.max_length
        was_forced = is_full and token in self._bounds.last_tokens  # so the length is the reason
        if self._copy:
            self._copy.read([token])
        if (
            (token in self._bounds.end_tokens and not was_forced)
            or (self._copy and self._copy.has_stopped)
            or (self.constraint and self.constraint.is_complete)
        ):
            self._finish_reason = "stop"
            return False
        if job.streams and not is_full and now >= self._due:
            self._due = now + job.pace
            self._post(None)
        return not is_full

    def on_end(self, error: Exception | None) -> None:
        if error:
            self._job.fail(error)
            return
        completion = self._job.completions[self._index]
        completion.logprobs = None if self._alternatives is None else self._logprobs
        completion.prompt_tokens = self.num_input_tokens
        completion.cached_tokens = self.num_cached_tokens or 0
        completion.accepted_drafts = self.counts.accepted_drafts
        completion.rejected_drafts = self.counts.rejected_drafts
        self._post(self._finish_reason)

    def adopt(self, answer: list[int], cached_tokens: int | None) -> None:
        """Ends with an answer that a search has found. It has no logits to score."""
        self.num_cached_tokens = cached_tokens
        for token in answer:
            self.tokens.append(token)
            if not self.on_token(token, np.empty(0, np.float32)):
                break
        self.on_end(None)

    def _score(self, token: int, logits: Floats) -> None:
        if self._alternatives is not None:
            self._logprobs.append(logprob_of(token, logits, self._alternatives))

    def _post(self, finish_reason: FinishReason | None) -> None:
        tokens = self.tokens[self._num_posted_tokens :]
        logprobs = self._logprobs[self._num_posted_logprobs :]
        self._num_posted_tokens, self._num_posted_logprobs = len(self.tokens), len(self._logprobs)
        self._job.post(Progress(self._index, tokens, logprobs, finish_reason))


class Beam(EngineSequence):
    """One of a search's sequences. The first hands the best answers to the prompt's choices.

    The others are empty until the first has read the prompt.
    """

    strategy: Searching

    def __init__(self, searching: Searching, choices: list[AnswerSequence]) -> None:
        if choices:
            first = choices[0]
            super().__init__(
                first.tokens, source=first.source, tiles=first.tiles, adapter=first.adapter
            )
        else:
            super().__init__([])
        self.strategy, self._choices = searching, choices

    @classmethod
    def search_for(
        cls, choices: list[AnswerSequence], options: Sampling, bounds: Bounds
    ) -> list[EngineSequence]:
        searching = Searching(BeamSearch(options, bounds), Sampler(options, 0, bounds))
        return [cls(searching, [] if i else choices) for i in range(options.num_beams)]

    def on_end(self, error: Exception | None) -> None:
        answers = self.strategy.search.answers
        if not error and len(answers) < len(self._choices):
            error = InferryError(f"The options ban all but {len(answers)} of the beams' answers.")
        if not error:
            for choice, answer in zip(self._choices, answers, strict=False):
                choice.adopt(answer, self.num_cached_tokens)
        elif self._choices:
            self._choices[0].on_end(error)


class Logits(EngineSequence):
    """The logits at every position of a prompt."""

    def __init__(
        self, prompt: list[int], source: list[int] | None, vocabulary_size: int, adapter: int = 0
    ) -> None:
        super().__init__(prompt, source=source, wants_prompt_logits=True, adapter=adapter)
        self._rows = np.empty((len(prompt), vocabulary_size), np.float32)
        self.outcome: Future[Floats] = Future()
        self.outcome.set_running_or_notify_cancel()  # only the engine may end it

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        self._rows[position : position + len(logits)] = logits

    def on_end(self, error: Exception | None) -> None:
        if error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(self._rows)
