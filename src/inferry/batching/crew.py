"""The workers of one function: loading them, feeding them, and what follows a failure."""

import logging
import math
import traceback
from functools import partial
from time import monotonic
from typing import Any

from inferry.batching.calls import Call
from inferry.batching.dispatcher import Dispatcher
from inferry.batching.options import Options
from inferry.batching.process import ProcessRunner
from inferry.batching.runner import CrashError, LocalRunner, Runner
from inferry.batching.target import Recipe
from inferry.batching.threads import Condition, new_lock, start_thread, thread_id
from inferry.core.errors import LoadError, ResultError, WorkerError
from inferry.core.model import State

log = logging.getLogger("inferry")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0  # seconds between attempts to load


class Crew:
    """Gives each worker a thread, which runs its model or supervises its process."""

    def __init__(self, name: str, recipes: list[Recipe], options: Options) -> None:
        self.dispatcher = dispatcher = Dispatcher(name, options)
        self._name = name
        self._runners: list[Runner] = [
            ProcessRunner(name, each, options)
            if options.workers
            else LocalRunner(name, each.factory)
            for each in recipes
        ]
        self._states = dict.fromkeys(self._runners, State.LOADING)
        self._turns = {runner: new_lock() for runner in self._runners}  # see `run_here`
        self._changed = Condition(dispatcher.lock)
        self._orphan_seconds = min((each.orphan_seconds for each in recipes), default=math.inf)
        for runner in self._runners:
            start_thread(f"inferry-{name}", partial(self._work, runner))

    @property
    def state(self) -> State:
        """That of the best-placed worker."""
        states = self._states.values() if self.dispatcher.is_open else ()
        ranked = (State.READY, State.LOADING, State.FAILED)
        return next((state for state in ranked if state in states), State.STOPPED)

    def wait_until_loaded(self) -> None:
        """Waits for every worker to load or fail. Raises if none has loaded."""
        with self.dispatcher.lock:
            while State.LOADING in self._states.values():
                self._changed.wait(math.inf)
            self.dispatcher.check_accepting()

    def run_here(self, items: list[Any]) -> list[Any] | None:
        """Runs one batch on the caller's thread, unless a worker is busy or others are in line."""
        runner, dispatcher = self._runners[0], self.dispatcher
        turn = self._turns[runner]
        if self._states[runner] is not State.READY or not dispatcher.is_idle() or turn.locked():
            return None
        outcome = "failed"
        try:
            with turn:
                dispatcher.check_accepting()
                results = runner.run(items, bool)
            outcome = "completed"
            return results
        finally:
            dispatcher.count_unqueued(len(items), outcome)

    def close(self, patience: float) -> None:
        """Fails the calls in flight, and waits at most so long for the workers to end."""
        self.dispatcher.close()
        deadline = monotonic() + (0 if thread_id() in self.dispatcher.thread_ids else patience)
        with self.dispatcher.lock:
            self._changed.notify_all()
            while {*self._states.values()} != {State.STOPPED} and monotonic() < deadline:
                self._changed.wait(deadline - monotonic())

    def disown(self) -> None:
        """In a forked child, where the threads are gone and the processes are the parent's."""
        for runner in self._runners:
            if isinstance(runner, ProcessRunner):
                runner.disown()

    def _work(self, runner: Runner) -> None:
        self.dispatcher.thread_ids.add(thread_id())
        try:
            while self._load(runner):
                while self.dispatcher.is_open and runner.is_alive():
                    self._run(runner, self.dispatcher.take(runner.check_seconds))
                if self.dispatcher.is_open:
                    log.warning("A worker of %s is lost. Starting another.", self._name)
                    self.dispatcher.count_restart()
                    self._set_state(runner, State.LOADING)
                runner.stop()
        finally:
            with self._turns[runner]:
                runner.stop()
            self.dispatcher.thread_ids.discard(thread_id())
            self._set_state(runner, State.STOPPED)

    def _load(self, runner: Runner) -> bool:
        """Tries until it succeeds, or the function is closed."""
        pause = _FIRST_PAUSE
        while self.dispatcher.is_open:
            try:
                runner.start(lambda: self.dispatcher.is_open)
            except BaseException as cause:
                runner.stop()
                _clear_frames(cause)
                self._set_state(runner, State.FAILED, cause)
            else:
                self._set_state(runner, State.READY)
                return True
            resume = monotonic() + pause
            with self.dispatcher.lock:
                while self.dispatcher.is_open and monotonic() < resume:
                    self._changed.wait(resume - monotonic())
            pause = min(2 * pause, _LONGEST_PAUSE)
        return False

    def _set_state(self, runner: Runner, state: State, cause: BaseException | None = None) -> None:
        dispatcher = self.dispatcher
        error = None
        if cause and dispatcher.is_open:
            error = LoadError(f"{self._name} failed to load: {_describe(cause)}")
            error.__cause__ = cause
        with dispatcher.lock:
            self._states[runner] = state
            self._changed.notify_all()
            if self.state is State.READY:
                dispatcher.refusal = None
            stranded = dispatcher.refuse(error) if error and self.state is State.FAILED else None
        if error and stranded:
            dispatcher.fail(stranded, error)
        elif error and stranded is None:  # no caller will hear of it
            log.warning("One worker of %s", error)

    def _run(self, runner: Runner, batch: list[Call]) -> None:
        dispatcher = self.dispatcher
        if not batch:
            return
        if not runner.is_alive():  # it died while idle, through no fault of these items
            dispatcher.put_back(batch)
            return
        orphaned_at = monotonic() + self._orphan_seconds

        def is_wanted() -> bool:
            return dispatcher.is_open and (monotonic() < orphaned_at or dispatcher.holds_any(batch))

        try:
            with self._turns[runner]:
                results = runner.run([call.item for call in batch], is_wanted)
        except CrashError as crash:
            lost = WorkerError(f"The worker of {self._name} {crash}.")
            dispatcher.recover(batch, lost, crashed=True)
        except ResultError as error:  # the function's fault, which batches of one would only hide
            dispatcher.fail(batch, error)
        except Exception as error:
            dispatcher.recover(batch, error, crashed=False)
        except BaseException as cause:  # such as SystemExit, which must not end a caller
            failure = WorkerError(f"{self._name} raised {_describe(cause)}")
            failure.__cause__ = cause
            dispatcher.fail(batch, failure)
        else:
            dispatcher.complete(batch, results)


def _clear_frames(error: BaseException | None) -> None:
    """A traceback holds the half-built model, whose memory the next attempt may need."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _describe(error: BaseException) -> str:
    if isinstance(error, CrashError):
        return f"its worker {error}."
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
