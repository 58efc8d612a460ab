"""A line in the log for each request: what was called, of which model, and how it ended."""

import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

from inferry.core.records import RequestRecord, current_record

log = logging.getLogger("inferry.requests")
log.setLevel(logging.WARNING)  # until they are asked for

_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE_PARENT = re.compile(rb"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-")


def is_logging_requests() -> bool:
    return log.isEnabledFor(logging.INFO)


class RequestLog(RequestRecord):
    """A client's own id is kept, if it is plain. So is its trace's, even if nothing is traced."""

    def __init__(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> None:
        super().__init__()
        own = headers.get(b"x-request-id", b"")
        self.id = own.decode() if _PLAIN_ID.fullmatch(own) else secrets.token_hex(8)
        if parent := _TRACE_PARENT.match(headers.get(b"traceparent", b"")):
            self.trace_id = parent[1].decode()
        self._method, self._path = method, path[:256]

    @contextmanager
    def current(self) -> Iterator[None]:
        """What is logged in the block, or in a task that it starts, carries the id."""
        token = current_record.set(self)
        try:
            yield
        finally:
            current_record.reset(token)

    def close(self, status: int) -> None:
        """`status` is the one that the client was sent."""
        if not is_logging_requests():
            return
        milliseconds = round((monotonic() - self.began) * 1e3, 2)
        facts = {"method": self._method, "path": self._path, "status": status, "ms": milliseconds}
        details = self._details()
        text = "%(method)s %(path)r %(status)d in %(ms)s ms"
        text += "".join(f" {name}=%({name})r" for name in details)
        facts |= details
        with self.current():
            log.info(text, facts, extra={"facts": facts})

    def _details(self) -> dict[str, Any]:
        waited = self.queue_seconds
        details = {
            "model": self.model,
            "version": self.version,
            "queue_ms": waited and round(waited * 1e3, 2),
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "finish_reason": ",".join(dict.fromkeys(self.finish_reasons)),
            "response_id": self.response_id,
            "trace_id": self.trace_id,
            "error": self.cause,
        }
        return {name: value for name, value in details.items() if value not in (None, "")}
