"""A model in a worker process, seen from its parent."""

import fcntl
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from inferry.batching.channel import WORKER_CHANNEL, Channel, HangUpError, new_memory_file
from inferry.batching.options import Options
from inferry.batching.pickling import Classes, Codec
from inferry.batching.runner import CrashError
from inferry.batching.target import Recipe
from inferry.batching.threads import unpatched
from inferry.core.child import describe_exit, kill_group
from inferry.core.errors import ChangedFileError, LoadError, WorkerError
from inferry.core.files import digest

_posix_spawn, _wait = unpatched("os", "posix_spawn"), unpatched("os", "waitpid")
_new_poll = unpatched("select", "poll")


class RemoteTraceback(Exception):
    """The cause of an error from a worker, so that printing the error shows where it arose."""


class ProcessRunner:
    check_seconds = 0.1

    def __init__(self, name: str, recipe: Recipe, options: Options) -> None:
        self._name, self._recipe, self._options = name, recipe, options
        self._codec = Codec(is_parent=True)
        self._pid: int | None = None
        self._channel: Channel | None = None
        self._ending = "ended"
        self._code: dict[str, int | None] = {}  # the user's modules, as the first worker found them
        # Pickled now, on the caller's thread. That imports the model's module, and the caller may
        # be in the middle of importing it.
        self._factory: tuple[bytes, Classes] | Exception
        try:
            self._factory = self._pickle_factory()
        except Exception as error:
            self._factory = error

    def start(self, is_wanted: Callable[[], bool]) -> None:
        if isinstance(self._factory, Exception):
            raise LoadError(
                f"it can't be sent to a worker process ({self._factory}). Define it in a module "
                "that can be imported, and open files, locks and connections in its __init__."
            )
        for file, before in self._code.items():
            if digest(Path(file)) != before:
                raise ChangedFileError(file)
        self._spawn()
        factory, classes = self._factory
        main = sys.modules["__main__"].__file__ if self._codec.shares_main else None
        self._codec.numbers.clear()
        order = (self._name, sys.path, sys.argv, main, factory)
        modules, failure = self._ask(order, "load_timeout", is_wanted)
        if failure:
            _, summary, traceback = failure
            raise LoadError(summary) from RemoteTraceback(traceback)
        self._codec.confirm(classes)
        self._code = self._code or {file: digest(Path(file)) for file in modules}

    def is_alive(self) -> bool:
        if self._pid is not None:
            self._reap(self._pid, os.WNOHANG)
        return self._pid is not None

    def run(self, items: list[Any], is_wanted: Callable[[], bool]) -> list[Any]:
        results, failure = self._ask(items, "worker_timeout", is_wanted)
        if failure is None:
            return list(results)
        pickled, summary, traceback = failure
        try:
            error = self._codec.loads(pickled)
        except Exception:
            error = WorkerError(summary)
        raise error from RemoteTraceback(traceback)

    def stop(self) -> None:
        if self._pid is not None:
            kill_group(self._pid)
            self._reap(self._pid, 0)
        self.disown()

    def disown(self) -> None:
        """Lets go of the worker without ending it, as a forked child must."""
        channel, self._channel, self._pid = self._channel, None, None
        if channel:
            channel.close()

    def _pickle_factory(self) -> tuple[bytes, Classes]:
        try:
            return self._codec.dumps(self._recipe.factory)
        except Exception:
            if not (self._recipe.may_run_main and hasattr(sys.modules["__main__"], "__file__")):
                raise
        self._codec.shares_main = True
        return self._codec.dumps(self._recipe.factory)

    def _spawn(self) -> None:
        (from_parent, to_worker), (from_worker, to_parent) = os.pipe(), os.pipe()
        self._channel = Channel(from_worker, to_worker, new_memory_file())
        # Copied to high numbers first, so that moving one into place can't overwrite another.
        ends = (from_parent, to_parent, self._channel.memory)
        copies = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 10) for end in ends]
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        actions += [
            (os.POSIX_SPAWN_DUP2, *move) for move in zip(copies, WORKER_CHANNEL, strict=True)
        ]
        command = [sys.executable, "-m", "inferry.batching.worker_main", str(os.getpid())]
        try:
            # A group of its own keeps Ctrl-C from it, and lets its children be ended with it.
            self._pid = _posix_spawn(
                sys.executable,
                command,
                {**os.environ, **self._recipe.environment},
                file_actions=actions,
                setpgroup=0,
            )
        finally:
            for descriptor in (from_parent, to_parent, *copies):
                os.close(descriptor)

    def _ask(self, message: object, limit: str, is_wanted: Callable[[], bool]) -> tuple[Any, Any]:
        """The worker's answer, and its failure if it has one instead."""
        assert self._channel
        try:
            classes = self._channel.send(message, self._codec)
            self._await_answer(self._channel, limit, is_wanted)
            value, failure = self._channel.receive(self._codec)
        except (BrokenPipeError, HangUpError):
            self.stop()
            raise CrashError(self._ending) from None
        if failure is None:
            self._codec.confirm(classes)
        return value, failure

    def _await_answer(self, channel: Channel, limit: str, is_wanted: Callable[[], bool]) -> None:
        seconds = getattr(self._options, limit)
        deadline = monotonic() + seconds
        poll = _new_poll()
        poll.register(channel.reading, select.POLLIN)
        while not poll.poll(1000 * max(0, min(self.check_seconds, deadline - monotonic()))):
            # A dead worker's pipe stays open if a child of its own holds it.
            if not (self.is_alive() and is_wanted()):
                raise HangUpError
            if monotonic() >= deadline:
                self.stop()
                raise CrashError(f"gave no answer in {seconds} s ({limit})")

    def _reap(self, pid: int, flags: int) -> None:
        with suppress(ChildProcessError):  # a handler of SIGCHLD got there first
            reaped, status = _wait(pid, flags)
            if not reaped:
                return
            self._ending = describe_exit(os.waitstatus_to_exitcode(status))
        self._pid = None
        kill_group(pid)
