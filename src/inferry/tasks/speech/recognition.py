"""A recording of any length, heard a window at a time, with Whisper's guards."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from inferry.core import limits
from inferry.core.background import in_pool
from inferry.core.bodies import Body
from inferry.core.errors import InvalidRequestError, LoadError, quote
from inferry.core.generation import Priority, Share
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache_size import pages_for
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Recorded, Settings, load
from inferry.engine.loop import EngineRequest
from inferry.engine.recording import record
from inferry.tasks.quota import Quota
from inferry.tasks.requests import Logits
from inferry.tasks.scheduled import ScheduledTask
from inferry.tasks.scores import softmax
from inferry.tasks.speech.audio import Recording, samples_to_skip
from inferry.tasks.speech.decoding import SpecialTokens, TimestampSampler, WindowSequence, source_of
from inferry.tasks.speech.spectrogram import RATE, encoder_rows
from inferry.tasks.speech.transcript import Segment, Transcript
from inferry.tasks.tokenizer import check_unicode
from inferry.tasks.tokenizer_files import read_tokenizer

_TIMESTAMP_SAMPLES = RATE // 50
# A try that is too repetitive or too unsure is made again, at the next temperature.
_TEMPERATURES, _MOST_COMPRESSION, _LEAST_LOGPROB = (0.2, 0.4, 0.6, 0.8, 1.0), 2.4, -1.0
_NO_SPEECH = 0.6  # with a higher chance of that, an unsure window is passed over
_MOST_TRUSTED_TEMPERATURE = 0.5  # hotter words aren't shown to the next window

_Run = Logits | WindowSequence  # what the engine must finish before the next step


class SpeechOptions(Body, kw_only=True):
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: Annotated[str, Meta(max_length=limits.SPEECH_PROMPT_CHARACTERS)] = ""
    temperature: Share = 0.0
    priority: Priority = 0


class _Attempt(NamedTuple):
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_no_speech(self) -> bool:
        return self.no_speech_prob > _NO_SPEECH and self.avg_logprob < _LEAST_LOGPROB

    @property
    def loops(self) -> bool:
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_sound(self) -> bool:
        return not self.loops and self.avg_logprob >= _LEAST_LOGPROB


class SpeechRecognition(ScheduledTask):
    """The windows of all recordings are batched step by step, as a language model's prompts are."""

    action = "transcribe speech"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        graph, self._tokenizer = record(checkpoint), read_tokenizer(checkpoint)
        self._vocabulary = graph.output.width
        self._specials = SpecialTokens.of(checkpoint, self._vocabulary)
        self._bins = checkpoint.config.size("num_mel_bins", 80)
        self._length = checkpoint.config.size("max_target_positions", 448)
        if settings.precision == "int4":
            graph.sample = self._tokenizer.sample()
        self._loaded = load(Recorded(checkpoint.path, graph), replace(settings, speculate="off"))
        self._engine = self._loaded.engine
        least = (pages_for(graph.context) + pages_for(self._length)) * PAGE_TOKENS
        if (held := self._loaded.cache_tokens) < least:
            self.close()
            raise LoadError(
                f"A window needs a cache of {least} tokens, and cache_tokens is {held}."
            )
        self.quota = Quota(self._engine.capacity, "recordings")

    def describe(self) -> dict[str, str | int]:
        languages, loaded = len(self._specials.languages) or 1, self._loaded
        return {
            **loaded.executor.describe(),
            "languages": languages,
            "weight_bytes": loaded.weight_bytes,
        }

    def hear(
        self, recording: Recording, options: SpeechOptions, transcript: Transcript
    ) -> Iterator[Segment]:
        """Fills in the transcript, and yields each segment once it is there."""
        with self.quota:
            for step in self._steps(recording, options, transcript):
                if isinstance(step, Segment):
                    yield step
                    continue
                self._engine.submit(EngineRequest(options.priority), [[step]])
                try:
                    step.outcome.result()
                finally:
                    self._engine.cancel([step])

    async def ahear(
        self, recording: Recording, options: SpeechOptions, transcript: Transcript
    ) -> AsyncGenerator[Segment, None]:
        """The same, with the decoding of sound off the event loop."""
        with self.quota:
            steps = self._steps(recording, options, transcript)
            while step := await in_pool(lambda: next(steps, None)):
                if isinstance(step, Segment):
                    yield step
                    continue
                self._engine.submit(EngineRequest(options.priority), [[step]])
                try:
                    outcome: Future[Any] = step.outcome
                    await asyncio.wrap_future(outcome)
                finally:
                    self._engine.cancel([step])

    def _steps(
        self, recording: Recording, options: SpeechOptions, transcript: Transcript
    ) -> Iterator[_Run | Segment]:
        transcript.language = self.language_of(options)
        hint = check_unicode(options.prompt, "prompt").strip()
        said = self._text_tokens(self._tokenizer.encode(hint and f" {hint}", add_specials=False))
        while len(samples := recording.window()):
            if not (heard := samples_to_skip(samples)):
                heard = len(samples)
                attempt = yield from self._decode(samples, said, options, transcript)
                if not attempt.is_no_speech:
                    segments, heard = self._segments(attempt, recording.position, len(samples))
                    for segment in segments:
                        transcript.segments.append(segment)
                        said += segment.tokens
                        yield segment
                if attempt.loops or attempt.temperature > _MOST_TRUSTED_TEMPERATURE:
                    said = []
            said = said[-self._length :]
            recording.advance(heard)
            transcript.duration = recording.position / RATE

    def language_of(self, options: SpeechOptions) -> str | None:
        """None if it is to be detected."""
        known, given = self._specials.languages, options.language
        code = given.strip().lower().replace("_", "-").partition("-")[0] if given else "auto"
        if options.task not in self._specials.tasks and (known or options.task == "translate"):
            raise InvalidRequestError(f"This model can't {options.task}.", param="task")
        if code == "auto":
            return None if known else "en"
        if code not in (known or ["en"]):
            raise InvalidRequestError(
                f"language must be one of {', '.join(known or ['en'])}, not {quote(given)}.",
                param="language",
            )
        return code

    def _decode(
        self, samples: Floats, said: list[int], options: SpeechOptions, transcript: Transcript
    ) -> Generator[_Run, None, _Attempt]:
        """The window is encoded once: every later run finds it in the cache."""
        specials, rows = self._specials, encoder_rows(samples, self._bins)
        opening = Logits([specials.start], source := source_of(rows), self._vocabulary)
        opening.source_inputs = rows
        yield opening
        [logits] = opening.outcome.result()
        no_speech = float(softmax(logits)[specials.no_speech])
        language = transcript.language or max(
            specials.languages, key=lambda code: logits[specials.languages[code]]
        )

        room = self._length // 2
        prompt = (
            [specials.previous, *said[1 - room :], specials.start] if said else [specials.start]
        )
        if specials.languages:
            prompt += specials.languages[language], specials.tasks[options.task]
        attempts = []
        hotter = (each for each in _TEMPERATURES if each > options.temperature)
        for temperature in (options.temperature, *hotter):
            sampler = TimestampSampler(specials, temperature)
            run = WindowSequence(prompt, source, sampler, min(self._length, len(prompt) + room))
            run.source_inputs = rows
            yield run
            text = self._text(tokens := run.outcome.result()).encode()
            ratio = len(text) / len(zlib.compress(text))
            attempt = _Attempt(tokens, temperature, run.mean_logprob, ratio, no_speech)
            if attempt.is_sound or attempt.is_no_speech:
                break
            attempts.append(attempt)
        else:  # the surest of those that don't loop
            attempt = max(attempts, key=lambda each: (not each.loops, each.avg_logprob))
        if not attempt.is_no_speech:
            transcript.language = language
        return attempt

    def _segments(self, attempt: _Attempt, offset: int, length: int) -> tuple[list[Segment], int]:
        """Also how many samples they cover. The next window starts with one that was cut off."""
        tokens, first = attempt.tokens, self._specials.first_timestamp

        def sample_of(timestamp: int) -> int:
            return min(length, (timestamp - first) * _TIMESTAMP_SAMPLES)

        cuts = [i for i in range(1, len(tokens)) if min(tokens[i - 1 : i + 1]) >= first]
        runs = [tokens[a:b] for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]
        heard, is_closed = length, len(runs[-1]) > 1 and tokens[-1] >= first
        if cuts and not is_closed:
            runs.pop()
            heard = sample_of(runs[-1][-1])
        segments, seek = [], offset * 100 // RATE
        for run in runs:
            start, end = sample_of(run[0]), sample_of(run[-1]) if run[-1] >= first else length
            if start < end and (text := self._text(run)).strip():
                times = (offset + start) / RATE, (offset + end) / RATE
                segments.append(Segment(*times, text, run, seek, *attempt[1:]))
        return segments, heard

    def _text_tokens(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self._specials.end]

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self._text_tokens(tokens))
