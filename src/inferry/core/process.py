"""A worker process: how its parent starts, watches and ends it, and how it ends with its parent."""

import _socket
import ctypes
import fcntl
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from inferry.core.threads import unpatched

WORKERS_LOG_HERE = "INFERRY_WORKERS_LOG_HERE"  # if set, they send the server what they log

_FIRST_DESCRIPTOR = 3  # of those that a worker is handed
_PR_SET_PDEATHSIG = 1
_SOCKET_BYTES = 4 << 20  # the system grants what it will of this

# Under gevent, `subprocess` works only on the main thread.
_posix_spawn, _waitpid = unpatched("os", "posix_spawn"), unpatched("os", "waitpid")


class RemoteTraceback(Exception):
    """The cause of an error from a worker, so that printing the error shows where it arose."""


def socket_pair() -> tuple[int, int]:
    """Two descriptors that block, whatever gevent or a default timeout does to other sockets."""
    ours, theirs = _socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)
        with suppress(OSError):  # where Linux grants less, macOS may refuse
            end.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _SOCKET_BYTES)
    return ours.detach(), theirs.detach()


class Interpreter(NamedTuple):
    """A Python, and all the environment variables that it starts with."""

    program: str
    variables: Mapping[str, str]


class WorkerProcess:
    """Runs a module that calls `join_parent`. Start it from a thread that will outlive it."""

    def __init__(
        self,
        module: str,
        handed: list[int],
        environment: Mapping[str, str] = {},
        interpreter: Interpreter | None = None,
    ) -> None:
        """The descriptors that are `handed` to it are closed here."""
        self.ending = ""  # as in "was killed by SIGKILL"
        self._parent, self._is_reaped, self._deadline = os.getpid(), False, math.inf
        # Copied to high numbers first, so that moving one into place can't overwrite another.
        copies = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 10) for each in handed]
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        for place, copy in enumerate(copies, _FIRST_DESCRIPTOR):
            actions.append((os.POSIX_SPAWN_DUP2, copy, place))
        python, variables = interpreter or (sys.executable, os.environ)
        # Or a `random.py` in the working folder would hide the standard library's.
        flags = ["-P"] if sys.version_info >= (3, 11) and python == sys.executable else []
        command = [python, *flags, "-m", module, str(self._parent), str(len(handed))]
        try:
            # A group of its own keeps Ctrl-C from it, and lets its children be ended with it.
            self._pid = _posix_spawn(
                python, command, {**variables, **environment}, file_actions=actions, setpgroup=0
            )
        finally:
            for descriptor in (*handed, *copies):
                os.close(descriptor)

    def expect_answer(self, seconds: float, setting: str = "") -> None:
        self._deadline, self._limit = time.monotonic() + seconds, (seconds, setting)

    def kill_if_late(self) -> None:
        """Call it now and then while an answer is awaited. That costs less than a timer."""
        if time.monotonic() >= self._deadline and not self.ending:
            seconds, setting = self._limit
            self.ending = f"gave no answer in {seconds:g} s" + (f" ({setting})" if setting else "")
            self.kill()

    def kill(self) -> None:
        """A fork of its parent can't, and sees it as ended."""
        if not self._is_reaped and os.getpid() == self._parent:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    def wait(self) -> str:
        self.has_ended(flags=0)
        return self.ending

    def has_ended(self, flags: int = os.WNOHANG) -> bool:
        if not self._is_reaped:
            ending = "ended"
            with suppress(ChildProcessError):  # a handler of SIGCHLD got there first
                reaped, status = _waitpid(self._pid, flags)
                if not reaped:
                    return False
                ending = _describe_exit(os.waitstatus_to_exitcode(status))
            self.kill()  # what it started
            self.ending, self._is_reaped = self.ending or ending, True
        return True


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')}"


# The rest runs in the worker.


def join_parent() -> range:
    """Returns the descriptors that this process was handed."""
    parent, count = map(int, sys.argv[1:])
    del sys.argv[1:]
    handed = range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + count)
    os.closerange(handed.stop, 4096)  # a web server's listening socket, for one
    for descriptor in handed:
        os.set_inheritable(descriptor, False)
    _die_with(parent)
    return handed


def _die_with(parent: int) -> None:
    """Makes this process and its group end when its parent does, and not before."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    def after_fork() -> None:
        if os.getppid() == own:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        while tripwire:
            os.close(tripwire.pop())

    own = os.getpid()
    tripwire: list[int] = []
    # A service manager may signal every process. The parent drains first, and then ends this one.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=after_fork)
    if sys.platform == "linux":  # the kernel does it, even if a model never lets go of the GIL
        tripwire += _lay_tripwire()
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()


def _lay_tripwire() -> tuple[int, int]:
    """A pipe that kills this process's group when either end closes, as its death makes them."""
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def flush_output() -> None:
    """A worker ends by SIGKILL, which flushes nothing."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
