"""The little that the protocols need over bare ASGI: reading a request, and answering it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl

import msgspec

from inferry.core import limits
from inferry.core.errors import InferryError, TooLargeError, TooSlowError
from inferry.core.memory import ledger

T = TypeVar("T")
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
AsgiApp = Callable[[Event, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

_BACKGROUND = "inferry.background"  # in the scope of a request that no client is waiting for
EVENT_STREAM = "text/event-stream; charset=utf-8"
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
# JSON of more than this would hold up the event loop for some milliseconds.
INLINE_BYTES = 1 << 18

log = logging.getLogger("inferry")


class ClientLeftError(Exception):
    """There is no one left to answer."""


class HttpReply(NamedTuple):
    status: int
    body: bytes
    content_type: str
    headers: Headers

    @classmethod
    def json(cls, content: object, status: int) -> "HttpReply":
        return cls(status, msgspec.json.encode(content), "application/json", [])


Cancel = Callable[[], object]
# Takes a request's body, and calls back with its reply, now or later, unless it is cancelled.
FastHandler = Callable[[bytes, Callable[[HttpReply], object]], Cancel | None]


def as_refusal(error: Exception) -> InferryError:
    """What a client may be told."""
    if isinstance(error, InferryError):
        return error.with_traceback(None)  # whose frames hold the request, in a cycle
    log.error("Failed to answer a request", exc_info=error)
    return InferryError(f"{type(error).__name__} in the server. Its log has the rest.")


async def by_size(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Does work on that many bytes: at once if they are few, and else on a thread."""
    return work(*arguments) if size <= INLINE_BYTES else await asyncio.to_thread(work, *arguments)


async def call_in_background(app: AsgiApp, method: str, path: str, body: bytes = b"") -> HttpReply:
    """Makes a request of an application in this process."""
    incoming: asyncio.Queue[Event] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Event] = []

    async def send(event: Event) -> None:
        sent.append(event)

    scope = {"type": "http", "method": method, "path": path, "headers": [], "server": ("", 0)}
    await app({**scope, _BACKGROUND: True}, incoming.get, send)
    start, *parts = sent
    headers = dict(start["headers"])
    headers.pop(b"content-length", None)
    content_type = headers.pop(b"content-type").decode()
    content = b"".join(part["body"] for part in parts)
    return HttpReply(start["status"], content, content_type, list(headers.items()))


class Exchange:
    """One request, and its response."""

    def __init__(self, scope: Event, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self.method: str = scope["method"]
        # An app that is mounted in another is told the whole path, and where it was mounted.
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.is_background: bool = scope.get(_BACKGROUND, False)
        self.status: int | None = None  # once the response has begun
        self.body_bytes = 0  # once the body has been read
        self._held = ExitStack()
        # What ends a stream that fails, if not a plain server-sent event.
        self.failure_event: Callable[[InferryError], bytes] | None = None

    @cached_property
    def headers(self) -> dict[bytes, bytes]:
        return dict(self._scope["headers"])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._scope.get("query_string", b"").decode("latin-1")))

    async def read_body(self, limit: int = limits.BODY_BYTES, growth: int = 1) -> bytes:
        """The ledger counts `growth` times its size, until `close`."""
        try:
            body = await asyncio.wait_for(self._read_body(limit), limits.CLIENT_SECONDS)
        except asyncio.TimeoutError:
            raise TooSlowError(f"The body took over {limits.CLIENT_SECONDS} s to arrive.") from None
        self.body_bytes = len(body)
        self._held.enter_context(ledger().holding(growth * len(body)))
        return body

    def close(self) -> None:
        self._held.close()

    async def respond(
        self, status: int, body: bytes, content_type: str, headers: Headers | None = None
    ) -> None:
        length = (b"content-length", b"%d" % len(body))
        await self.begin(status, content_type, [length, *(headers or ())])
        await self.write(body, last=True)

    async def respond_json(
        self, content: object, status: int = 200, headers: Headers | None = None
    ) -> None:
        await self.respond(status, msgspec.json.encode(content), "application/json", headers)

    async def respond_through(self, handler: FastHandler, body: bytes) -> None:
        outcomes: asyncio.Queue[HttpReply | ClientLeftError] = asyncio.Queue()
        cancel = handler(body, outcomes.put_nowait)
        try:
            with self.on_leaving(outcomes.put_nowait):
                outcome = await outcomes.get()
        finally:
            if cancel:
                cancel()
        if isinstance(outcome, ClientLeftError):
            raise outcome
        await self.respond(*outcome)

    async def begin(self, status: int, content_type: str, headers: Headers) -> None:
        self.status = status
        headers = [(b"content-type", content_type.encode()), *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body: bytes, *, last: bool = False) -> None:
        try:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        except OSError as error:
            raise ClientLeftError from error

    @contextmanager
    def on_leaving(self, callback: Callable[[ClientLeftError], object]) -> Iterator[None]:
        """Calls back if the client leaves during the block. The body must have been read."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            callback(ClientLeftError())

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    async def unless_left(self, work: Awaitable[T]) -> T:
        """Cancels the work if the client leaves first. The body must have been read."""
        running = asyncio.ensure_future(work)
        try:
            with self.on_leaving(lambda _: running.cancel()):
                await asyncio.wait([running])
        finally:
            running.cancel()
        if running.cancelled():
            raise ClientLeftError
        return running.result()

    async def _read_body(self, limit: int) -> bytes:
        declared = self.headers.get(b"content-length", b"").lstrip(b"0")[:20]
        parts, size = [], 0
        while max(size, int(declared) if declared.isdigit() else 0) <= limit:
            event = await self._receive()
            if event["type"] == "http.disconnect":
                raise ClientLeftError
            parts.append(event.get("body", b""))
            size += len(parts[-1])
            if not event.get("more_body") and size <= limit:
                return b"".join(parts)
        raise TooLargeError(f"The body is larger than the limit of {limit} bytes.")
