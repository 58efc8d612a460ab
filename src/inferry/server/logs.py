"""The server's log."""

import json
import logging
import os
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from queue import SimpleQueue

from inferry.core import limits
from inferry.core.errors import LoadError, printable
from inferry.core.process import WORKERS_LOG_HERE
from inferry.core.records import current_record
from inferry.core.statistics import PROCESS_COUNTS

_FLUSH_SECONDS = 1


class _Formatter(logging.Formatter):
    """Only the first line of an entry starts at the margin, so that no text can forge one."""

    def format(self, record: logging.LogRecord) -> str:
        request = current_record.get()
        record.request = f"[{request.id}] " if request and request.id else ""
        return printable(super().format(record)).replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        request = current_record.get()
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname.lower(),
            "message": super().format(record),
            "request_id": (request and request.id) or None,
            "trace_id": (request and request.trace_id) or None,
            **getattr(record, "facts", {}),
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})


class _Handler(logging.Handler):
    """Writes on a thread of its own. When no one reads the log, lines are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines = SimpleQueue[bytes | threading.Event]()
        self._queued_bytes = self._written_bytes = self._num_dropped = 0
        threading.Thread(target=self._write_all, name="inferry-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued_bytes - self._written_bytes > limits.LOG_BYTES:
            self._num_dropped += 1
            PROCESS_COUNTS["log_lines_dropped"] += 1
            return
        if self._num_dropped:
            self._queue(_record(logging.WARNING, f"{self._num_dropped} lines were dropped here."))
            self._num_dropped = 0
        self._queue(record)

    def flush(self) -> None:
        self._lines.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _queue(self, record: logging.LogRecord) -> None:
        try:
            line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        except Exception:
            self.handleError(record)
        else:
            self._queued_bytes += len(line)
            self._lines.put(line)

    def _write_all(self) -> None:
        # Not through `sys.stderr`, whose lock a write that never ends would keep from the exit.
        while True:
            if isinstance(line := self._lines.get(), threading.Event):
                line.set()
                continue
            rest = memoryview(line)
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            self._written_bytes += len(line)


def start_logging(
    levels: Collection[int], file: Path | None, *, as_json: bool = False, requests: bool = False
) -> None:
    try:
        handler = _Handler(
            os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if file else 2
        )
    except OSError as error:
        raise LoadError(f"Can't write the log to {file}: {error.strerror}.") from None
    plain = _Formatter("%(asctime)s %(levelname)s %(request)s%(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    handler.addFilter(lambda record: record.levelno in levels)
    logging.getLogger("inferry").setLevel(min(levels, default=logging.CRITICAL))
    for each in map(logging.getLogger, ("inferry", "uvicorn", "asyncio", "opentelemetry")):
        each.addHandler(handler)
        each.propagate = False
    if as_json:  # then what models and libraries log must be JSON too
        logging.basicConfig(handlers=[handler])
        logging.captureWarnings(True)
        os.environ[WORKERS_LOG_HERE] = "1"
    if requests:
        logging.getLogger("inferry.requests").setLevel(logging.INFO)


def announce(text: str, *, as_json: bool, is_fatal: bool = False) -> None:
    """For what a user is told whatever the log's levels."""
    if as_json:
        text = _JsonFormatter().format(_record(logging.ERROR if is_fatal else logging.INFO, text))
    print(text, file=sys.stderr if is_fatal else sys.stdout, flush=True)


def _record(level: int, message: str) -> logging.LogRecord:
    return logging.LogRecord("inferry", level, "", 0, message, None, None)
