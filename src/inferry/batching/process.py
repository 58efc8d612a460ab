"""A model in a worker process, seen from its parent."""

import os
import select
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inferry.batching.channel import Channel, new_memory_file
from inferry.batching.options import BatchOptions
from inferry.batching.pickling import Classes, Codec
from inferry.batching.target import WorkerRecipe
from inferry.core.errors import ChangedFileError, LoadError, WorkerError
from inferry.core.files import digest
from inferry.core.process import RemoteTraceback, WorkerProcess, socket_pair
from inferry.core.supervisor import CrashError
from inferry.core.threads import unpatched

_new_poll = unpatched("select", "poll")


class ProcessRunner:
    """Raises `CrashError` if its worker is lost, or is ended because its work isn't wanted."""

    check_seconds = 0.1  # how often the worker is looked at
    ending = ""  # how the last worker ended
    _process: WorkerProcess | None = None
    _channel: Channel | None = None

    def __init__(self, name: str, recipe: WorkerRecipe, options: BatchOptions) -> None:
        self._name, self._recipe, self._options = name, recipe, options
        self._codec = Codec(is_parent=True)
        self._code: dict[str, int | None] = {}  # the user's modules, as the first worker found them
        # Pickled now, on the caller's thread. That imports the model's module, and the caller may
        # be in the middle of importing it.
        self._factory: tuple[bytes, Classes] | Exception
        try:
            self._factory = self._pickle_factory()
        except Exception as error:
            self._factory = error

    def start(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        if isinstance(self._factory, Exception):
            raise LoadError(
                f"it can't be sent to a worker process ({self._factory}). Define it in a module "
                "that can be imported, and open files, locks and connections in its __init__."
            )
        for file, before in self._code.items():
            if digest(Path(file)) != before:
                raise ChangedFileError(file)
        ours, theirs = socket_pair()
        self._channel = channel = Channel(ours, new_memory_file(), self._codec)
        handed, environment = [theirs, os.dup(channel.memory)], self._recipe.environment
        self._process = WorkerProcess("inferry.batching.worker_main", handed, environment)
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
        return self._process is not None and not self._process.has_ended()

    def run(self, items: list[Any], is_wanted: Callable[[], bool] = lambda: True) -> list[Any]:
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
        if self._process:
            self._process.kill()
            self.ending = self._process.wait()
        if self._channel:
            self._channel.close()

    def _pickle_factory(self) -> tuple[bytes, Classes]:
        try:
            return self._codec.dumps(self._recipe.factory)
        except Exception:
            if not (self._recipe.may_run_main and hasattr(sys.modules["__main__"], "__file__")):
                raise
        self._codec.shares_main = True
        return self._codec.dumps(self._recipe.factory)

    def _ask(self, message: object, limit: str, is_wanted: Callable[[], bool]) -> tuple[Any, Any]:
        """The worker's answer, and its failure if it has one instead."""
        process, channel, seconds = self._process, self._channel, getattr(self._options, limit)
        assert process
        assert channel
        poll = _new_poll()
        poll.register(channel.link.end, select.POLLIN)
        try:
            classes = channel.send(message)
            process.expect_answer(seconds, limit)
            while not poll.poll(1000 * min(self.check_seconds, seconds)):
                process.kill_if_late()
                # A dead worker's socket stays open if a child of its own holds it.
                if process.has_ended() or not is_wanted():
                    raise BrokenPipeError
            value, failure = channel.receive()
        except (BrokenPipeError, ConnectionResetError):
            self.stop()
            raise CrashError(self.ending) from None
        if failure is None:
            self._codec.confirm(classes)
        return value, failure
