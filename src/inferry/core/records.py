"""What is learned of a request as it is answered, for its metrics, its trace and its log line.

The server makes a record as a request arrives, and the layers below find it in `current_record`.
A library's own callers have none. All times are by `time.monotonic`.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any, Protocol, TypeVar

from inferry.core.errors import InferryError

T = TypeVar("T")
Attributes = Mapping[str, Any]

CLIENT_LEFT = 499  # the status that nginx logs for it

_CAUSE_CHARACTERS = 1000


class Span(Protocol):
    """One of OpenTelemetry's, for the layers that must work without it."""

    takes_content: bool  # whether users' text may go into it

    def set(self, attributes: Attributes) -> None: ...

    def add_child(
        self, name: str, began: float, ended: float, attributes: Attributes | None = None
    ) -> None: ...

    def open_child(self, name: str) -> "Span": ...

    def close(self, record: "RequestRecord") -> None: ...


class RequestRecord:
    """The defaults live in the class, and cost a request nothing."""

    id = trace_id = protocol = ""
    model = version = ""  # as the server knows them, since they become labels
    operation = ""  # in OpenTelemetry's words for generative models, if it is one of those
    status = 200  # HTTP's, whatever the protocol
    error_type = cause = ""
    queue_seconds: float | None = None
    first_token_seconds: float | None = None  # of a stream
    token_seconds: float | None = None  # for each token after the first
    input_tokens: int | None = None
    output_tokens: int | None = None
    finish_reasons: tuple[str, ...] = ()
    response_id = ""
    span: Span | None = None
    on_end: "Callable[[RequestRecord, float], None] | None" = None  # told how long it took

    def __init__(self) -> None:
        self.began = monotonic()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """It is the current record in the call, and in the tasks and callbacks that this starts."""
        token = current_record.set(self)
        try:
            return work(*arguments)
        finally:
            current_record.reset(token)

    def step(self, model: str, version: str) -> "RequestRecord":
        """The record of what an ensemble asks of a member."""
        step = RequestRecord()
        step.id, step.trace_id, step.on_end = self.id, self.trace_id, self.on_end
        step.model, step.version, step.protocol = model, version, "ensemble"
        if self.span:
            step.span = self.span.open_child(f"step {model}")
        return step

    def note_wait(self, began: float, ended: float) -> None:
        """Of a request that is split up, or tried again, only the first wait counts."""
        if self.queue_seconds is None:
            self.queue_seconds = ended - began
            if self.span:
                self.span.add_child("queue", began, ended)

    def note_error(self, error: BaseException) -> None:
        """The error isn't kept, since its frames hold the request."""
        if isinstance(error, asyncio.CancelledError):
            self.note_left()
        elif self.status == 200:
            self.status = error.status if isinstance(error, InferryError) else 500
            self.error_type, self.cause = type(error).__name__, str(error)[:_CAUSE_CHARACTERS]

    def note_left(self) -> None:
        if self.status == 200:
            self.status, self.error_type = CLIENT_LEFT, "Cancelled"
            self.cause = "The request was withdrawn before its answer was complete."

    def end(self) -> float:
        """Returns how long it took. A second call counts nothing."""
        seconds = monotonic() - self.began
        if on_end := self.on_end:
            self.on_end = None
            on_end(self, seconds)
        if span := self.span:
            self.span = None
            span.close(self)
        return seconds


current_record = ContextVar[RequestRecord | None]("current_record", default=None)


def note_model(name: str, version: str = "") -> None:
    """Says which of the server's models the current request is for."""
    if record := current_record.get():
        record.model, record.version = name, version


def note_error(error: InferryError) -> None:
    if record := current_record.get():
        record.note_error(error)
