"""A line in the log for each request: what was called and how it ended, and nothing it held."""

import logging
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("inferry.requests")
log.setLevel(logging.WARNING)  # until they are asked for

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")


def is_logging_requests() -> bool:
    return log.isEnabledFor(logging.INFO)


class RequestLog:
    """A client's own id is kept, if it is plain."""

    def __init__(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        own = headers.get(b"x-request-id", b"")
        self.id = own.decode() if _PLAIN_ID.fullmatch(own) else secrets.token_hex(8)
        self._method, self._path, self._began = method, path[:256], time.perf_counter()

    @contextmanager
    def current(self) -> Iterator[None]:
        """What is logged in the block, or in a task that it starts, carries the id."""
        token = request_id.set(self.id)
        try:
            yield
        finally:
            request_id.reset(token)

    def close(self, status: int) -> None:
        milliseconds = round((time.perf_counter() - self._began) * 1e3, 2)
        facts = {"method": self._method, "path": self._path, "status": status, "ms": milliseconds}
        with self.current():
            log.info("%(method)s %(path)r %(status)d in %(ms)s ms", facts, extra={"facts": facts})
