"""The server's log."""

import logging
from collections.abc import Collection
from pathlib import Path

from inferry.core.errors import LoadError, printable


class _Formatter(logging.Formatter):
    """Only the first line of an entry starts at the margin, so that no text can forge one."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record)).replace("\n", "\n    ")


def start_logging(levels: Collection[int], file: Path | None) -> None:
    try:
        handler = logging.FileHandler(file, encoding="utf-8") if file else logging.StreamHandler()
    except OSError as error:
        raise LoadError(f"Can't write the log to {file}: {error.strerror}.") from None
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda record: record.levelno in levels)
    log = logging.getLogger("inferry")
    log.addHandler(handler)
    log.setLevel(min(levels, default=logging.CRITICAL))
    log.propagate = False
