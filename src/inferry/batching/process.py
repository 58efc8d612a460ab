"""A model in a worker process, seen from its parent."""

import fcntl
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from inferry.batching.channel import WORKER_CHANNEL, Channel, HangUpError, new_memory_file
from inferry.batching.options import Options
from inferry.batching.pickling import dumps
from inferry.batching.runner import CrashError, Factory
from inferry.batching.threads import unpatched
from inferry.core.errors import LoadError, WorkerError

_spawn, _wait = unpatched("os", "posix_spawn"), unpatched("os", "waitpid")
_new_poll = unpatched("select", "poll")


class RemoteTraceback(Exception):
    """The cause of an error from a worker, so that printing the error shows where it arose."""


class ProcessRunner:
    check_seconds = 0.1

    def __init__(
        self,
        name: str,
        factory: Factory,
        environment: Mapping[str, str],
        options: Options,
        is_wanted: Callable[[], bool],
    ) -> None:
        self._name, self._factory, self._environment = name, factory, environment
        self._options, self._is_wanted = options, is_wanted
        self._pid: int | None = None
        self._channel: Channel | None = None
        self._ending = "ended"

    def start(self) -> None:
        try:
            factory = dumps(self._factory)
        except Exception as error:
            raise LoadError(
                f"it can't be sent to a worker process ({error}). Define it in a module that can "
                "be imported, and open files, locks and connections in its __init__"
            ) from error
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
            self._pid = _spawn(
                sys.executable,
                command,
                {**os.environ, **self._environment},
                file_actions=actions,
                setpgroup=0,
            )
        finally:
            for descriptor in (from_parent, to_parent, *copies):
                os.close(descriptor)
        self._ask((self._name, sys.path, sys.argv, factory), "load_timeout")

    def is_alive(self) -> bool:
        if self._pid is not None:
            self._reap(self._pid, os.WNOHANG)
        return self._pid is not None

    def run(self, items: list[Any]) -> list[Any]:
        results: list[Any] = self._ask(items, "worker_timeout")
        return results

    def stop(self) -> None:
        if self._pid is not None:
            _kill_group(self._pid)
            self._reap(self._pid, 0)
        self.disown()

    def disown(self) -> None:
        """Lets go of the worker without ending it, as a forked child must."""
        channel, self._channel, self._pid = self._channel, None, None
        if channel:
            channel.close()

    def _ask(self, message: object, limit: str) -> Any:
        assert self._channel
        try:
            try:
                self._channel.send(message)
            except BrokenPipeError:
                raise HangUpError from None
            self._await_answer(self._channel, limit)
            value, failure = self._channel.receive()
        except HangUpError:
            self.stop()
            raise CrashError(self._ending) from None
        if failure is None:
            return value
        pickled, summary, traceback = failure
        try:
            error = pickle.loads(pickled)
        except Exception:
            error = WorkerError(summary)
        raise error from RemoteTraceback(f"in a worker process\n{traceback}")

    def _await_answer(self, channel: Channel, limit: str) -> None:
        seconds = getattr(self._options, limit)
        deadline = monotonic() + seconds
        poll = _new_poll()
        poll.register(channel.reading, select.POLLIN)
        while not poll.poll(1000 * max(0, min(self.check_seconds, deadline - monotonic()))):
            # A dead worker's pipe stays open if a child of its own holds it.
            if not (self.is_alive() and self._is_wanted()):
                raise HangUpError
            if monotonic() >= deadline:
                self.stop()
                raise CrashError(f"gave no answer in {seconds} s ({limit})")

    def _reap(self, pid: int, flags: int) -> None:
        with suppress(ChildProcessError):  # a handler of SIGCHLD got there first
            reaped, status = _wait(pid, flags)
            if not reaped:
                return
            code = os.waitstatus_to_exitcode(status)
            signals = {each.value: each.name for each in signal.Signals}
            killed = f"was killed by {signals.get(-code, 'a signal')}"
            self._ending = f"exited with status {code}" if code >= 0 else killed
        self._pid = None
        _kill_group(pid)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
