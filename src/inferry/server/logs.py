"""The server's log."""

import json
import logging
from collections.abc import Collection
from datetime import datetime, timezone
from pathlib import Path

from inferry.core.errors import LoadError, printable
from inferry.protocols.request_log import request_id


class _Formatter(logging.Formatter):
    """Only the first line of an entry starts at the margin, so that no text can forge one."""

    def format(self, record: logging.LogRecord) -> str:
        identity = request_id.get()
        record.request = f"[{identity}] " if identity else ""
        return printable(super().format(record)).replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname.lower(),
            "message": super().format(record),
            "request_id": request_id.get(),
            **getattr(record, "facts", {}),
        }
        return json.dumps({name: value for name, value in entry.items() if value is not None})


def start_logging(
    levels: Collection[int], file: Path | None, *, as_json: bool = False, requests: bool = False
) -> None:
    try:
        handler = logging.FileHandler(file, encoding="utf-8") if file else logging.StreamHandler()
    except OSError as error:
        raise LoadError(f"Can't write the log to {file}: {error.strerror}.") from None
    plain = _Formatter("%(asctime)s %(levelname)s %(request)s%(message)s")
    handler.setFormatter(_JsonFormatter() if as_json else plain)
    handler.addFilter(lambda record: record.levelno in levels)
    log = logging.getLogger("inferry")
    log.addHandler(handler)
    log.setLevel(min(levels, default=logging.CRITICAL))
    log.propagate = False
    if requests:
        logging.getLogger("inferry.requests").setLevel(logging.INFO)
