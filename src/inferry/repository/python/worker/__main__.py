"""A worker's main thread, which carries out the server's orders."""

import asyncio
import importlib.util
import inspect
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferry.core.process import WORKERS_LOG_HERE, flush_output, join_parent
from inferry.repository.python import wire
from inferry.repository.python.worker import pb_utils
from inferry.repository.python.worker.configs import ModelConfig
from inferry.repository.python.worker.requests import InferenceRequest, InferenceResponse
from inferry.repository.python.worker.server import server

_HEALTH_SECONDS = 0.5


class Host:
    def __init__(self) -> None:
        self._class: Any = None
        self._model: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[object] = set()

    def obey(self, order: wire.Order) -> None:
        # Held until the outcome is sent, since a request that is dropped gets an answer.
        requests = list(map(InferenceRequest.received, getattr(order, "requests", ())))
        try:
            outcome: wire.Done | wire.Failed = self._carry_out(order, requests)
        except Exception as error:
            outcome = _failure(error)
        if not requests:
            flush_output()
        server.send(outcome)

    def _carry_out(self, order: wire.Order, requests: list[InferenceRequest]) -> wire.Done:
        match order:
            case wire.Execute():
                return self._execute(requests)
            case wire.Import():
                return wire.Done(config=self._import(order))
            case wire.Initialize():
                server.is_decoupled = order.is_decoupled
                self._model = self._class()
                if hasattr(self._model, "initialize"):
                    self._model.initialize(order.arguments)
                if hasattr(self._model, "is_ready"):
                    server.send(wire.Health(self._is_well()))
                    threading.Thread(target=self._watch_health, daemon=True).start()
            case wire.Finalize() if hasattr(self._model, "finalize"):
                self._model.finalize()
        return wire.Done()

    def _import(self, order: wire.Import) -> str | None:
        server.version_folder = order.version_folder
        sys.path += [order.version_folder, str(Path(order.version_folder).parent)]
        name = Path(order.file).stem
        name = f"_{name}" if name in sys.modules else name
        spec = importlib.util.spec_from_file_location(name, order.file)
        if spec is None or spec.loader is None:
            raise ImportError("A Python model's file must end in .py.")
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._class = getattr(module, "TritonPythonModel", None)
        if not hasattr(self._class, "execute"):
            raise ImportError("Define a class TritonPythonModel, with execute(self, requests).")
        if order.config is None or not hasattr(self._class, "auto_complete_config"):
            return None
        config = self._class.auto_complete_config(ModelConfig(order.config))
        if not isinstance(config, ModelConfig):
            raise TypeError("auto_complete_config must return the config that it was given.")
        return json.dumps(config.as_dict())

    def _execute(self, requests: list[InferenceRequest]) -> wire.Done:
        began = time.monotonic()
        result = self._model.execute(list(requests))
        if inspect.iscoroutine(result):
            result = self._await(result, requests)
        ended = time.monotonic()
        if server.is_decoupled:
            if result is not None:
                raise TypeError("A decoupled model's execute must return None.")
            return wire.Done(began, ended)
        result = [None] * len(requests) if result is None else result
        if not isinstance(result, list | tuple) or len(result) != len(requests):
            kind = f"{len(result)}" if isinstance(result, list) else f"a {type(result).__name__}"
            raise TypeError(f"execute must return a list of {len(requests)} responses, not {kind}.")
        replies = []
        for request, response in zip(requests, result, strict=True):
            if isinstance(response, InferenceResponse):
                replies.append(request.conclude(response))
            elif response is not None or not request.has_sender:
                kind = type(response).__name__
                raise TypeError(f"execute must give each request an InferenceResponse, not {kind}.")
        return wire.Done(began, ended, replies=replies)

    def _await(self, work: Coroutine[Any, Any, Any], requests: list[InferenceRequest]) -> Any:
        """A decoupled model's coroutines run side by side, on a thread of their own."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                failure = _failure(error)
                pb_utils.Logger.log_error(failure.traceback)
                for request in requests:
                    request.get_response_sender().fail(failure.summary)

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            if server.is_decoupled:
                threading.Thread(target=self._loop.run_forever, daemon=True).start()
        if not server.is_decoupled:
            return self._loop.run_until_complete(work)
        task = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return None

    def _is_well(self) -> bool:
        try:
            return self._model.is_ready() is True
        except Exception:
            return False

    def _watch_health(self) -> None:
        while True:
            time.sleep(_HEALTH_SECONDS)
            server.send(wire.Health(self._is_well()))


class _ToServer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        pb_utils.Logger.log(self.format(record), min(record.levelno, logging.ERROR))


def _failure(error: Exception) -> wire.Failed:
    folder = str(Path(server.version_folder).parent)
    frames = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    places = [f"{file}:{line}" for file, line in frames if file.startswith(folder)]
    texts = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)).rstrip()
    summary, trace = (text.encode(errors="replace").decode() for text in texts)
    return wire.Failed(summary, trace, places[-1] if places else "")


def main() -> None:
    server.connect(*join_parent())
    # A repository is not ours to write in.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    if sys.path[0] == str(Path.cwd()):  # whose files would hide the model's own
        del sys.path[0]
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # By path, which multiprocessing hands on to the processes that it spawns.
    sys.path.insert(0, str(Path(__file__).with_name("aliases")))
    if sys.platform == "linux":
        # On waking, it doesn't take the core from the server, which has more requests to read.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if os.environ.get(WORKERS_LOG_HERE):
        logging.basicConfig(handlers=[_ToServer()], level=logging.INFO, format="%(message)s")
        logging.captureWarnings(True)
    host = Host()
    try:
        while (order := server.next_order()) is not None:
            host.obey(order)
    except SystemExit as ending:  # threads of the model's would hold up an ordinary exit
        os._exit(ending.code if isinstance(ending.code, int) else 1)
    os._exit(0)


if __name__ == "__main__":
    main()
