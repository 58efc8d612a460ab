"""The answers to one call, on their way from the engine's thread to a thread or an event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from inferry.core.conversation import Event, Text
from inferry.core.generation import Completion, FinishReason, TokenLogprob
from inferry.tasks.answers import AnswerReader

_INLINE_TOKENS = 2048  # reading more would hold up an event loop


class Progress(NamedTuple):
    """What the engine has added to one choice. Its last has a finish reason."""

    choice: int
    tokens: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None


class Delta(NamedTuple):
    """The same, once it has been read."""

    choice: int
    events: list[Event]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None

    @property
    def text(self) -> str:
        return "".join(each.text for each in self.events if isinstance(each, Text))


class Job:
    """The engine's thread posts tokens to it. One caller reads it, in a `with` block, and it is
    that caller's thread that turns the tokens into text.

    Leaving the block cancels what is unfinished. A job that doesn't stream wakes its caller only
    at the end.
    """

    def __init__(
        self, answers: list[AnswerReader], *, streams: bool, on_cancel: Callable[[], None]
    ) -> None:
        self.completions = [each.completion for each in answers]
        self.streams = streams
        self.pace = 0.0  # seconds after a choice's delta in which its next tokens gather
        self.submit_time = monotonic()
        self.first_token_time: float | None = None
        self.end_time: float | None = None  # of its last choice, if all have finished
        self._answers = answers
        self._on_cancel = on_cancel
        self._lock = threading.RLock()  # a finalizer may cancel while it is held
        self._unfinished = len(answers)
        self._error: BaseException | None = None
        self._posted: list[Progress] = []
        self._wake: Callable[[], object] | None = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self._on_cancel()

    def post(self, progress: Progress) -> None:
        with self._lock:
            self._posted.append(progress)
            if progress.finish_reason:
                self._unfinished -= 1
                self.end_time = None if self._unfinished else monotonic()
            self._notify()

    def fail(self, error: BaseException) -> None:
        """Ends all the choices, and makes the reader raise."""
        self._on_cancel()
        with self._lock:
            self._error = self._error or error
            self._notify()

    def __iter__(self) -> Iterator[list[Delta]]:
        """Yields all that has arrived since the last time, until the end."""
        while True:
            news = threading.Event()
            self._call_on_news(news.set)
            news.wait()
            if not (posted := self._take()):
                return
            if deltas := self._read(posted):
                yield deltas

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        loop = asyncio.get_running_loop()
        while True:
            news = loop.create_future()
            self._call_on_news(partial(_resolve_from_any_thread, loop, news))
            await news
            if not (posted := self._take()):
                return
            is_short = sum(len(each.tokens) for each in posted) <= _INLINE_TOKENS
            if (
                deltas := self._read(posted)
                if is_short
                else await asyncio.to_thread(self._read, posted)
            ):
                yield deltas

    def result(self) -> list[Completion]:
        for _ in self:
            pass
        return self.completions

    async def aresult(self) -> list[Completion]:
        async for _ in self:
            pass
        return self.completions

    def _call_on_news(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._wake = wake
            self._notify()

    def _notify(self) -> None:
        if self._wake and ((self.streams and self._posted) or self._error or not self._unfinished):
            wake, self._wake = self._wake, None
            wake()

    def _take(self) -> list[Progress]:
        with self._lock:
            posted, self._posted = self._posted, []
            if self._error and not (posted and self.streams):
                raise self._error
            return posted

    def _read(self, posted: list[Progress]) -> list[Delta]:
        deltas = []
        for choice, tokens, logprobs, ending in posted:
            events = self._answers[choice].read(tokens, ending)
            if events or logprobs or ending:
                deltas.append(
                    Delta(
                        choice, events, logprobs, ending and self.completions[choice].finish_reason
                    )
                )
        return deltas


def _resolve_from_any_thread(loop: asyncio.AbstractEventLoop, news: asyncio.Future[None]) -> None:
    with suppress(RuntimeError):  # the loop has closed, so no one is waiting
        loop.call_soon_threadsafe(lambda: None if news.done() else news.set_result(None))
