"""Libraries that can abort a process, kept in a process of their own."""

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from inferry.backends.base import Backend, Options, Specs, gist
from inferry.backends.catalog import Entry, load
from inferry.backends.formats import ModelFile, parts
from inferry.batching.options import BatchOptions
from inferry.batching.process import ProcessRunner
from inferry.batching.target import WorkerRecipe
from inferry.core import limits
from inferry.core.errors import ChangedFileError, InferryError, WorkerError
from inferry.core.files import first_changed, stamps
from inferry.core.supervisor import CrashError, Supervisor
from inferry.core.tensors import Tensors, TensorSpec

T = TypeVar("T")
_Description = tuple[list[TensorSpec], list[TensorSpec], int | None, str | None]

_PATIENCE = BatchOptions(worker_timeout=limits.RUNTIME_SECONDS)
_LAST_WORDS = re.compile(r"(?:what\(\):|^\[?F[ \d].*?\]|\[ERROR\])\s*(.+)", re.MULTILINE)
_TAIL_BYTES = 1 << 14


class LibraryError(Exception):
    """Stands in for a library's own error, which only a process that imports it could unpickle."""


class IsolatedWorker:
    """A process that calls functions for one thread at a time. What they print is kept back."""

    def __init__(self) -> None:
        self._printed, log = tempfile.mkstemp(prefix="inferry-")
        weakref.finalize(self, os.close, self._printed)
        self._runner = ProcessRunner("a runtime", WorkerRecipe(partial(_begin, log)), _PATIENCE)
        # A worker dies with the thread that started it, so that thread is kept.
        self._keeper = ThreadPoolExecutor(1, "inferry-keeper")
        self.stop = weakref.finalize(self, _stop, self._runner, self._keeper)
        try:
            self._keeper.submit(self._runner.start).result()
        finally:
            Path(log).unlink()

    def is_usable(self) -> bool:
        return self._runner.is_alive()

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            result: T = self._runner.run([partial(function, *arguments)])[0]
        except CrashError as crash:
            raise WorkerError(f"Its process {crash}{self._last_words()}.") from None
        except (InferryError, LibraryError):
            raise
        except BaseException:  # after Ctrl-C, this call's answer would go to the next
            self.stop()
            raise
        return result

    @contextmanager
    def stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise

    def _last_words(self) -> str:
        start = max(0, os.fstat(self._printed).st_size - _TAIL_BYTES)
        tail = os.pread(self._printed, _TAIL_BYTES, start).decode(errors="replace")
        found = _LAST_WORDS.findall(tail)
        return f": {gist(found[-1]).rstrip('.')}" if found else ""


def in_worker(function: Callable[..., T], *arguments: object) -> T:
    worker = IsolatedWorker()
    try:
        return worker.call(function, *arguments)
    finally:
        worker.stop()


class Isolated(Backend):
    """Calls take turns. A crash fails its own call, and the next loads the same files anew."""

    def __init__(self, entry: Entry, file: ModelFile, options: Options) -> None:
        self._loading = entry, file, options
        self._turn = threading.Lock()
        self._supervisor = Supervisor(entry.name)
        self._stamps = stamps(parts(file))
        self.inputs, self.outputs, self.max_batch_size, self.signature = self._start()
        self.other_signatures = self._call(_other_signatures)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return self._call(_run, inputs, outputs)

    def run_signature(self, name: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return self._call(_run_signature, name, inputs, outputs)

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        with self._turn:
            if not self._worker.is_usable():
                self._worker.stop()
                self._start()
            return self._worker.call(function, *arguments)

    def close(self) -> None:
        with self._turn:
            self._worker.stop()

    def _start(self) -> _Description:
        self._check_unchanged()
        with self._supervisor.starting():
            self._worker = IsolatedWorker()
            with self._worker.stopping_on_error():
                description = self._worker.call(_load, *self._loading)
                self._check_unchanged()
        return description

    def _check_unchanged(self) -> None:
        if changed := first_changed(self._stamps):
            raise ChangedFileError(changed)


def _stop(runner: ProcessRunner, keeper: ThreadPoolExecutor) -> None:
    runner.stop()
    keeper.shutdown(wait=False)


# The rest runs in the worker.

_backend: Backend


def _begin(log: str) -> Callable[[list[Any]], list[Any]]:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    return _answer


def _answer(calls: list[Callable[[], Any]]) -> list[Any]:
    os.ftruncate(1, 0)
    try:
        return [call() for call in calls]
    except InferryError:
        raise
    except (Exception, SystemExit) as error:
        raise LibraryError(gist(error)) from error


def _load(entry: Entry, file: ModelFile, options: Options) -> _Description:
    global _backend
    _backend = load(entry, file, options)
    return _backend.inputs, _backend.outputs, _backend.max_batch_size, _backend.signature


def _run(inputs: Tensors, outputs: Sequence[str]) -> Tensors:
    return _backend.run(inputs, outputs)


def _other_signatures() -> dict[str, Specs]:
    return _backend.other_signatures


def _run_signature(name: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
    return _backend.run_signature(name, inputs, outputs)
