"""What the engine's results become: text that knows when to stop, or plain logits."""

import time

import numpy as np

from inferry.core.errors import InferryError
from inferry.core.generation import FinishReason, Sampling, TokenLogprob
from inferry.engine.beams import BeamSearch
from inferry.engine.executors.base import Floats
from inferry.engine.loop import Beams, Request
from inferry.engine.sampling import Bounds, Sampler, logprob_of
from inferry.tasks.job import Delta, Job
from inferry.tasks.text_stream import TextStream
from inferry.tasks.tokenizer import Tokenizer


class Choice(Request):
    """One answer to a prompt, posted to a job as it grows."""

    def __init__(
        self,
        job: Job,
        index: int,
        prompt: list[int],
        options: Sampling,
        *,
        source: list[int] | None,
        bounds: Bounds,
        tokenizer: Tokenizer,
        opens_text: bool,
        scores_prompt: bool,
    ) -> None:
        super().__init__(prompt, source=source, wants_prompt_logits=scores_prompt)
        self.sampler = Sampler(options, index % options.n, bounds) if bounds.max_tokens else None
        self._job, self._index = job, index
        self._alternatives = options.logprobs
        self._last_position = len(prompt) + bounds.max_tokens
        self._bounds = bounds
        self._tokenizer = tokenizer
        self._opens_text = opens_text
        self._stream = TextStream(options.stop, closes_gaps=tokenizer.closes_gaps)
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._num_posted_texts = self._num_posted_logprobs = 0
        self._due = 0.0
        self._finish_reason: FinishReason = "length"

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        for token, row in zip(self.tokens[position + 1 :], logits, strict=False):
            self._score(token, row)

    def on_token(self, token: int, logits: Floats) -> bool:
        self._score(token, logits)
        ends = token in self._bounds.end_tokens
        is_full = len(self.tokens) == self._last_position
        last = ends or is_full
        if self._tokenizer.is_special(token):
            text = self._stream.push(b"", special=self._tokenizer.piece(token).decode(), last=last)
        else:
            text = self._stream.push(b"" if ends else self._piece(token), last=last)
        self._texts.append(text)
        was_forced = is_full and token in self._bounds.last_tokens  # so the length is the reason
        if (ends and not was_forced) or self._stream.stopped:
            self._finish_reason = "stop"
            return False
        if self._job.streams and self._texts[-1] and not last and time.monotonic() >= self._due:
            self._due = time.monotonic() + self._job.pace
            self._post(None)
        return not last

    def on_end(self, error: Exception | None) -> None:
        if error:
            self._job.fail(error)
            return
        completion = self._job.completions[self._index]
        completion.text = "".join(self._texts)
        completion.token_ids = self.tokens[self.num_prompt_tokens :]
        completion.finish_reason = self._finish_reason
        completion.logprobs = None if self._alternatives is None else self._logprobs
        completion.prompt_tokens = self.num_input_tokens
        completion.cached_tokens = self.num_cached_tokens or 0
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

    def _piece(self, token: int) -> bytes:
        opens, self._opens_text = self._opens_text, False
        return self._tokenizer.opening_piece(token) if opens else self._tokenizer.piece(token)

    def _post(self, finish_reason: FinishReason | None) -> None:
        text = "".join(self._texts[self._num_posted_texts :])
        logprobs = self._logprobs[self._num_posted_logprobs :]
        self._num_posted_texts, self._num_posted_logprobs = len(self._texts), len(self._logprobs)
        self._job.post(Delta(self._index, text, logprobs, finish_reason))


class Beam(Request):
    """One of a search's sequences. The first hands the best answers to the prompt's choices."""

    def __init__(self, choices: list[Choice], sampler: Sampler, search: BeamSearch) -> None:
        super().__init__(choices[0].tokens, source=choices[0].source)
        self.sampler, self._search, self._choices = sampler, search, choices

    @classmethod
    def search_for(cls, choices: list[Choice], options: Sampling, bounds: Bounds) -> list[Request]:
        search, sampler = BeamSearch(options, bounds), Sampler(options, 0, bounds)
        beams = Beams(search, [cls(choices, sampler, search) for _ in range(search.width)])
        for beam in beams.requests:
            beam.beams = beams
        return beams.requests

    def on_end(self, error: Exception | None) -> None:
        is_first = self.beams and self.beams.requests[0] is self
        self.beams = None  # it points back here, and would wait for the cycle collector
        answers = self._search.answers
        if not error and len(answers) < len(self._choices):
            error = InferryError(f"The options ban all but {len(answers)} of the beams' answers.")
        if error:
            self._choices[0].on_end(error)
        elif is_first:
            for choice, answer in zip(self._choices, answers, strict=False):
                choice.adopt(answer, self.num_cached_tokens)


class Logits(Request):
    """The logits at every position of a prompt."""

    def __init__(
        self, job: Job, prompt: list[int], source: list[int] | None, vocabulary_size: int
    ) -> None:
        super().__init__(prompt, source=source, wants_prompt_logits=True)
        self._job = job
        self.rows = np.empty((len(prompt), vocabulary_size), np.float32)

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        self.rows[position : position + len(logits)] = logits

    def on_end(self, error: Exception | None) -> None:
        if error:
            self._job.fail(error)
        else:
            self._job.post(Delta(0, "", [], "length"))
