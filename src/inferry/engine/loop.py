"""The thread that runs a model: schedule, run, record, for as long as there is work."""

import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from inferry.core.errors import InferryError, QueueFullError, UnavailableError
from inferry.core.model import Reading
from inferry.engine.beams import BeamSearch
from inferry.engine.constraints import Constraint
from inferry.engine.executors.base import Executor, Feed, Floats
from inferry.engine.sampling import Sampler, log_softmax
from inferry.engine.scheduler import Scheduler, Sequence

log = logging.getLogger("inferry")

_NO_TOKEN = (
    "No token can come next: the model's logits are NaN or infinite (check its weights), or the "
    "options ban every token."
)


class Request(Sequence, ABC):
    """A sequence, and what becomes of its results. The engine's thread makes the calls.

    Without a sampler, a request ends with its prompt. Logits are valid only during a call.
    """

    sampler: Sampler | None = None
    constraint: Constraint | None = None
    beams: "Beams | None" = None  # if it is one of them

    def on_prompt_logits(self, position: int, logits: Floats) -> None:
        """The rows of logits from `position` on, if the request wants its prompt's."""

    def on_token(self, token: int, logits: Floats) -> bool:
        """A token has been added to `tokens`. Returns whether to go on."""
        return False

    @abstractmethod
    def on_end(self, error: Exception | None) -> None:
        """Called exactly once, unless the request is cancelled. It must not raise."""


class Beams(NamedTuple):
    """The requests of one search, which are submitted together.

    They hear of no token. When they end, the search has the answers.
    """

    search: BeamSearch
    requests: list[Request]


class Engine:
    """Takes requests from any thread. Its own thread exists only while it has work."""

    def __init__(self, executor: Executor, scheduler: Scheduler[Request], capacity: int) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self.capacity = capacity
        self.is_open = True
        self._num_steps = self._num_prompt_tokens = self._num_new_tokens = 0
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer may cancel or close while it is held
        self._thread: threading.Thread | None = None
        self._live: set[Request] = set()
        self._arrived: list[Request] = []
        self._cancelled: list[Request] = []

    def submit(self, requests: list[Request]) -> None:
        """Accepts all of the requests, or none."""
        if self._pid != os.getpid():  # forked: the parent's thread and requests stayed with it
            self._start_afresh()
            self._scheduler.reset()
        with self._lock:
            if not self.is_open:
                raise UnavailableError("The model has been closed.")
            if (held := self.count_held()) + len(requests) > self.capacity:
                raise QueueFullError(
                    f"The queue is full: it holds {held} of {self.capacity} sequences, "
                    f"and this request has {len(requests)}. Try again shortly."
                )
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="inferry-engine", daemon=True)
                thread.start()
                self._thread = thread
            self._live.update(requests)
            self._arrived += requests

    def count_held(self) -> int:
        """The requests that count against its capacity."""
        with self._lock:
            return len(self._live) - len(self._live.intersection(self._cancelled))

    def cancel(self, requests: Iterable[Request]) -> None:
        """Drops those that haven't ended, before the next step."""
        with self._lock:
            self._cancelled += self._live.intersection(requests)

    def close(self) -> None:
        """Fails what is in flight, waits for the step under way, and frees the model."""
        self.is_open = False
        if self._pid == os.getpid():
            with self._lock:
                thread = self._thread
            if thread and thread is not threading.current_thread():
                thread.join()
        self._executor.close()

    def readings(self) -> list[Reading]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len(scheduler.running)
        return [
            Reading("sequences_running", "Sequences in the batch.", running),
            Reading("sequences_waiting", "Sequences in line.", max(0, len(self._live) - running)),
            Reading("cache_usage_ratio", "Cache pages held.", 1 - pool.num_free / pool.num_pages),
            Reading("steps_total", "Forward passes.", self._num_steps),
            Reading("prompt_tokens_total", "Prompt tokens accepted.", self._num_prompt_tokens),
            Reading("cached_tokens_total", "Prompt tokens reused.", scheduler.num_cached_tokens),
            Reading("generated_tokens_total", "Tokens generated.", self._num_new_tokens),
            Reading("preemptions_total", "Sequences paused for room.", scheduler.num_preemptions),
        ]

    def _work(self) -> None:
        while self._take_in():
            if not self.is_open:
                held = [*self._scheduler.running, *self._scheduler.waiting]
                self._fail(held, UnavailableError("The model was closed before it finished."))
                continue
            try:
                self._step()
            except Exception as error:
                log.exception("A step failed")
                self._fail(self._scheduler.running, error)
                waiting = list(self._scheduler.waiting)
                self._scheduler.reset()  # it has published pages that the step never filled
                self._scheduler.waiting += waiting

    def _take_in(self) -> bool:
        """Hands the scheduler what other threads have left. Returns whether there is work."""
        with self._lock:
            while self._arrived or self._cancelled:
                arrived, cancelled = self._arrived, self._cancelled
                self._arrived, self._cancelled = [], []
                for request in arrived:
                    self._scheduler.add(request)
                    self._num_prompt_tokens += request.num_input_tokens
                for request in cancelled:
                    if request in self._live:
                        self._remove(request)
            if not self._live:
                self._thread = None
            return bool(self._live)

    def _step(self) -> None:
        requests, step = self._scheduler.schedule()
        logits = self._executor.run(step)
        self._num_steps += 1

        drawing, draws = [], []
        row = 0
        for request, feed in zip(requests, step.feeds, strict=True):
            row += feed.wanted
            if not feed.wanted or not self._report_prompt(request, feed, logits[:row]):
                continue
            if request.num_pending or request not in self._live:  # a beam fails with the others
                continue
            if request.sampler is None:
                self._end(request)
                continue
            raw = logits[row - 1]
            if request.beams:
                self._extend(request.beams, request, request.sampler, raw)
                continue
            if request.sampler.adjusts:
                raw = raw.copy()
                request.sampler.adjust(logits[row - 1], request.tokens, request.num_prompt_tokens)
            drawing.append((request, raw, logits[row - 1]))
            draws.append(request.sampler.plan_draw(row - 1, len(request.tokens)))

        for drawn, token in zip(drawing, self._executor.draw(logits, draws), strict=True):
            self._record(token, *drawn)

    def _report_prompt(self, request: Request, feed: Feed, logits: Floats) -> bool:
        """Passes on the last rows, if they are the prompt's. Returns whether all went well."""
        position = request.num_computed - feed.wanted
        if request.wants_prompt_logits and position < request.num_prompt_tokens:
            try:
                request.on_prompt_logits(position, logits[-feed.wanted :])
            except Exception as error:
                self._end(request, error)
                return False
        return True

    def _record(self, token: int, request: Request, logits: Floats, adjusted: Floats) -> None:
        try:
            if request.constraint and (token < 0 or not request.constraint.accept(token)):
                token = self._draw_again(request, logits, adjusted)
            if token < 0:
                raise InferryError(_NO_TOKEN)
            request.tokens.append(token)
            self._num_new_tokens += 1
            if request.on_token(token, logits):
                return
        except Exception as error:
            self._end(request, error)
        else:
            self._end(request)

    def _draw_again(self, request: Request, logits: Floats, adjusted: Floats) -> int:
        """Among the tokens that its grammar allows, even if the options have banned them all.

        The two draws together give each token the chance that one masked draw would.
        """
        assert request.sampler
        assert request.constraint
        allowed = request.constraint.mask()
        masked = np.where(allowed, adjusted, np.float32(-np.inf))
        if masked.max() == -np.inf:
            masked[allowed] = logits[allowed]
        draw = request.sampler.plan_draw(0, len(request.tokens), is_second=True)
        [token] = self._executor.draw(masked[None], [draw])
        return token if token >= 0 and request.constraint.accept(token) else -1

    def _extend(self, beams: Beams, request: Request, sampler: Sampler, logits: Floats) -> None:
        """Offers one beam's next tokens. After the last beam's, all move on or all end."""
        search, requests = beams
        if not np.isfinite(logits.max()):
            self._fail(requests, InferryError(_NO_TOKEN))
            return
        logprobs = log_softmax(logits)
        sampler.adjust(logprobs, request.tokens, request.num_prompt_tokens)
        if not search.offer(requests.index(request), logprobs):
            return
        self._num_new_tokens += 1
        if moves := search.advance():
            self._scheduler.branch(requests, [move.parent for move in moves])
            for beam, move in zip(requests, moves, strict=True):
                beam.tokens.append(move.token)
        else:
            for beam in list(requests):
                self._end(beam)

    def _remove(self, request: Request) -> None:
        self._scheduler.remove(request)
        with self._lock:
            self._live.remove(request)

    def _end(self, request: Request, error: Exception | None = None) -> None:
        self._remove(request)
        request.on_end(error)

    def _fail(self, requests: Iterable[Request], error: Exception) -> None:
        for request in list(requests):
            self._end(request, error)
