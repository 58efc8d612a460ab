"""Processes and threads that work for this one, and end with it."""

import asyncio
import contextvars
import ctypes
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

WORKERS_LOG_HERE = "INFERRY_WORKERS_LOG_HERE"  # if set, they send the server what they log

_PR_SET_PDEATHSIG = 1
_SOCKET_BYTES = 4 << 20  # the system grants what it will of this

_cancellation = contextvars.ContextVar[threading.Event | None]("cancellation", default=None)


def in_thread(work: Callable[[], T], name: str = "inferry-loader") -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, for work that may be long, and that no exit should wait for."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name=name, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def in_pool(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`. Once this is cancelled, `stop_if_cancelled` ends the work."""
    token = _cancellation.set(cancelled := threading.Event())
    try:
        return await asyncio.to_thread(work)
    finally:
        cancelled.set()
        _cancellation.reset(token)


def stop_if_cancelled() -> None:
    if (cancelled := _cancellation.get()) and cancelled.is_set():
        raise CancelledError


def detached(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """A task that outlives the request which starts it, and so logs nothing under its id."""
    return contextvars.Context().run(asyncio.create_task, work)


class Child:
    """Runs a module that calls `join_parent`. Start it from a thread that will outlive it."""

    def __init__(self, module: str, sockets: int) -> None:
        pairs = [socket.socketpair() for _ in range(sockets)]
        for end in (end for pair in pairs for end in pair):
            with suppress(OSError):  # where Linux grants less, macOS may refuse
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self.sockets = [ours for ours, _ in pairs]
        theirs = [end.detach() for _, end in pairs]
        try:
            # A session of its own keeps Ctrl-C from it, and lets its children be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, (os.getpid(), *theirs))],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                start_new_session=True,
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    def kill(self) -> None:
        if self._process.returncode is None:
            kill_group(self._process.pid)

    def wait(self) -> str:
        """Says how it ended."""
        code = self._process.wait()
        kill_group(self._process.pid)
        return describe_exit(code)


def join_parent() -> list[socket.socket]:
    """A `Child`'s ends of its sockets."""
    parent, *descriptors = map(int, sys.argv[1:])
    del sys.argv[1:]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    die_with(parent)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


def die_with(parent: int) -> None:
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


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')}"
