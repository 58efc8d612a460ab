"""The workers of one function: loading them, feeding them, and what follows a failure."""

import logging
import math
import traceback
from _thread import LockType
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from inferry.batching.calls import ItemCall
from inferry.batching.dispatcher import BatchDispatcher
from inferry.batching.options import BatchOptions
from inferry.batching.process import ProcessRunner
from inferry.batching.runner import LocalRunner
from inferry.batching.target import WorkerRecipe
from inferry.core.errors import LoadError, ResultError, WorkerError
from inferry.core.model import State
from inferry.core.supervisor import CrashError, Supervisor
from inferry.core.threads import Condition, new_lock, start_thread, thread_id

log = logging.getLogger("inferry")


class _Worker(NamedTuple):
    runner: LocalRunner | ProcessRunner
    supervisor: Supervisor
    turn: LockType  # held while it runs a batch, which `run_here` may bring from another thread


class WorkerPool:
    """Gives each worker a thread, which runs its model or speaks to its process."""

    def __init__(self, name: str, recipes: list[WorkerRecipe], options: BatchOptions) -> None:
        self._name, self.dispatcher = name, BatchDispatcher(name, options)
        self._changed = Condition(self.dispatcher.lock)
        self._orphan_seconds = min((each.orphan_seconds for each in recipes), default=math.inf)
        self._workers: list[_Worker] = []
        for each in recipes:
            runner = (
                ProcessRunner(name, each, options)
                if options.workers
                else LocalRunner(name, each.factory)
            )
            self._workers.append(_Worker(runner, Supervisor(name, self._on_change), new_lock()))
        for worker in self._workers:
            start_thread(f"inferry-{name}", partial(self._work, worker))

    @property
    def state(self) -> State:
        """That of the best-placed worker."""
        states = self._states() if self.dispatcher.is_open else ()
        ranked = (State.READY, State.LOADING, State.FAILED)
        return next((state for state in ranked if state in states), State.STOPPED)

    def wait_until_loaded(self) -> None:
        """Waits for every worker to load or fail. Raises if none has loaded."""
        with self.dispatcher.lock:
            while State.LOADING in self._states():
                self._changed.wait(math.inf)
            self.dispatcher.check_accepting()

    def run_here(self, items: list[Any]) -> list[Any] | None:
        """Runs one batch on the caller's thread, unless a worker is busy or others are in line."""
        (runner, supervisor, turn), dispatcher = self._workers[0], self.dispatcher
        if supervisor.state is not State.READY or not dispatcher.is_idle() or turn.locked():
            return None
        outcome = "failed"
        try:
            with turn:
                dispatcher.check_accepting()
                results = runner.run(items)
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
            while self._states() - {State.STOPPED} and monotonic() < deadline:
                self._changed.wait(deadline - monotonic())

    def _states(self) -> set[State]:
        return {worker.supervisor.state for worker in self._workers}

    def _on_change(self) -> None:
        with self.dispatcher.lock:
            self._changed.notify_all()
            if self.state is State.READY:
                self.dispatcher.refusal = None

    def _work(self, worker: _Worker) -> None:
        (runner, supervisor, turn), dispatcher = worker, self.dispatcher
        dispatcher.thread_ids.add(thread_id())
        try:
            while self._pause(supervisor):
                try:
                    runner.start(is_wanted=lambda: dispatcher.is_open)
                except BaseException as cause:
                    runner.stop()
                    self._fail_start(supervisor, cause)
                    continue
                with dispatcher.lock:
                    supervisor.started()
                while dispatcher.is_open and runner.is_alive():
                    self._run(worker, dispatcher.take(runner.check_seconds))
                if dispatcher.is_open:
                    dispatcher.count_restart()
                    runner.stop()
                    supervisor.lost(runner.ending)
        finally:
            with turn:
                runner.stop()
            dispatcher.thread_ids.discard(thread_id())
            supervisor.stopped()

    def _pause(self, supervisor: Supervisor) -> bool:
        """Waits until the worker's next start. Returns whether the function is still open."""
        with self.dispatcher.lock:
            while self.dispatcher.is_open and (seconds := supervisor.delay()):
                self._changed.wait(seconds)
            return self.dispatcher.is_open

    def _fail_start(self, supervisor: Supervisor, cause: BaseException) -> None:
        """While no worker has loaded or is loading, every call gets the error."""
        dispatcher = self.dispatcher
        _clear_frames(cause)
        error = LoadError(f"{self._name} failed to load: {_describe(cause)}")
        error.__cause__ = cause
        with dispatcher.lock:
            supervisor.failed_to_start(error)
            stranded = dispatcher.refuse(error) if self.state is State.FAILED else None
        if stranded is not None:
            dispatcher.fail(stranded, error)
        elif dispatcher.is_open:  # no caller will hear of it
            log.warning("One worker of %s", error)

    def _run(self, worker: _Worker, batch: list[ItemCall]) -> None:
        (runner, supervisor, turn), dispatcher = worker, self.dispatcher
        if not batch:
            return
        if not runner.is_alive():  # it died while idle, through no fault of these items
            dispatcher.put_back(batch)
            return
        supervisor.has_run = True
        orphaned_at = monotonic() + self._orphan_seconds

        def is_wanted() -> bool:
            return dispatcher.is_open and (monotonic() < orphaned_at or dispatcher.holds_any(batch))

        try:
            with turn:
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
