"""Passing a request on to the replica that holds its prefix, or the response that it names.

Serve's own routers don't fit. HAProxy bypasses a deployment's request router, and would consult an
ingress request router for every request, however small. Session affinity needs a header that these
APIs' clients don't send. So the proxy picks any replica, and that one decides.
"""

import asyncio
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple, Protocol

from inferry.core.bodies import Json
from inferry.core.errors import InferryError, UnavailableError
from inferry.protocols.console.routes import LOAD_PREFIX, UNLOAD_PREFIX
from inferry.protocols.endpoints import read_object
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openai.responses.store import owner_of
from inferry.server.ray.prefixes import Digests, ServedRequests, digests_of
from inferry.transport.access import Access, Need
from inferry.transport.asgi import (
    AsgiApp,
    ClientLeftError,
    Event,
    Exchange,
    Receive,
    Send,
    by_size,
)

_RESPONSES = "/v1/responses"
_OLLAMA = ("/api/chat", "/api/generate")
_PATHS = {"/v1/chat/completions", "/v1/completions", "/v1/messages", _RESPONSES, *_OLLAMA}
_CONSOLE = (LOAD_PREFIX, UNLOAD_PREFIX)
_SCOPE = ("type", "method", "path", "root_path", "query_string", "headers", "server")
_SPARE_LOAD = 4  # a replica with this many requests has room, however idle the others are


class Request(NamedTuple):
    scope: Event
    events: list[Event]  # that have been received
    digests: Digests | None = None


class Bid(NamedTuple):
    match: int
    load: int  # the requests for text that the replica is answering


class Peers(Protocol):
    """The other replicas, by their ids."""

    def ids(self) -> Collection[str]: ...

    async def bids(self, prefixes: Sequence[bytes]) -> Mapping[str, Bid]:
        """Of those that answer in time."""

    def forward(self, replica: str, request: Request) -> AsyncGenerator[list[Event], None]:
        """The response's events. Raises `UnavailableError` if the replica is full or gone."""


def choose(own: Bid, bids: Mapping[str, Bid]) -> str | None:
    """The replica with the longest match, unless it is far busier than this one."""
    better = [
        replica
        for replica, bid in bids.items()
        if bid.match > own.match and bid.load <= 2 * own.load + _SPARE_LOAD
    ]
    return min(better, key=lambda each: (-bids[each].match, bids[each].load), default=None)


class AffinityMiddleware:
    """It wraps the one for access, so that only the replica which answers logs the request."""

    def __init__(self, app: AsgiApp, access: Access, peers: Peers) -> None:
        self._app, self._access, self._peers = app, access, peers
        self._served = ServedRequests()
        self._load = 0

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        events: list[Event] = []

        async def recording() -> Event:
            events.append(await receive())
            return events[-1]

        if scope["type"] != "http" or not self._applies(Exchange(scope, receive, send)):
            return await self._app(scope, receive, send)
        exchange = Exchange(scope, recording, send)
        body, digests = await _read(exchange)
        request = Request({name: scope[name] for name in _SCOPE if name in scope}, events, digests)
        owner = self._owner(exchange.path, body)
        is_empty = not any(map(body.get, ("messages", "prompt", "images")))
        del body  # which the route reads again, and counts against the memory budget
        if owner:
            if not await self._forward(owner, request, send):
                error = UnavailableError("The replica that has this response is full, or gone.")
                await exchange.respond_json(error_json(error), 503, [(b"retry-after", b"1")])
        elif exchange.path.startswith(_CONSOLE) or (
            digests and is_empty and exchange.path in _OLLAMA
        ):
            # These load or unload a model.
            await asyncio.gather(*(self._forward(x, request, _discard) for x in self._peers.ids()))
            await self._answer(request, receive, send)
        else:
            holder = digests and await self._holder(digests.prefixes)
            if not (holder and await self._forward(holder, request, send)):
                await self._answer(request, receive, send)
        return None

    def bid(self, prefixes: Sequence[bytes]) -> Bid:
        return Bid(self._served.match(prefixes), self._load)

    async def answer_peer(self, request: Request) -> AsyncGenerator[list[Event], None]:
        """Events that are ready together travel together. A peer whose client leaves cancels."""
        sent: asyncio.Queue[Event] = asyncio.Queue()
        answering = asyncio.create_task(self._answer(request, asyncio.Future, sent.put))
        answering.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while not (answering.done() and sent.empty()):
                ready = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if events := [event for event in ready if event]:
                    yield events
            answering.result()
        finally:
            answering.cancel()

    def _applies(self, exchange: Exchange) -> bool:
        path = exchange.path
        if path not in _PATHS and not path.startswith((f"{_RESPONSES}/", *_CONSOLE)):
            return False
        try:  # before any work is done for the client
            self._access.check_origin(exchange.headers)
            self._access.check_key(Need.KEY, exchange.headers)
        except InferryError:
            return False
        return True

    def _owner(self, path: str, body: Json) -> str | None:
        """The other replica that stores a response, or an item of one, which the request names."""
        if not path.startswith(_RESPONSES):
            return None
        items = body["input"] if isinstance(body.get("input"), list) else []
        named = [path.removeprefix(_RESPONSES), body.get("previous_response_id")]
        named += [x.get("id") for x in items if isinstance(x, dict) and _is_reference(x)]
        owner = next((owner_of(each) for each in named if each and isinstance(each, str)), None)
        return owner if owner in self._peers.ids() else None

    async def _holder(self, prefixes: Sequence[bytes]) -> str | None:
        if self._served.match(prefixes) == len(prefixes):  # as on a first turn, which has none
            return None
        bids = await self._peers.bids(prefixes)
        return choose(self.bid(prefixes), bids)

    async def _forward(self, replica: str, request: Request, send: Send) -> bool:
        """False if the replica failed before the client had any of its answer."""
        has_begun = False
        try:
            async with aclosing(self._peers.forward(replica, request)) as batches:
                async for events in batches:
                    has_begun = True
                    for event in events:
                        await send(event)
        except UnavailableError:
            if has_begun:
                raise
        return has_begun

    async def _answer(self, request: Request, receive: Receive, send: Send) -> None:
        unread = request.events[::-1]

        async def replaying() -> Event:
            return unread.pop() if unread else await receive()

        if request.digests:
            self._served.add(request.digests)
        self._load += 1
        try:
            await self._app(request.scope, replaying, send)
        finally:
            self._load -= 1


async def _read(exchange: Exchange) -> tuple[Json, Digests | None]:
    """What can't be read is left for the route to refuse, in its own words."""
    try:
        if exchange.method == "POST":
            with suppress(InferryError, ClientLeftError):
                body = await read_object(exchange)
                return body, await by_size(exchange.body_bytes, digests_of, body)
        return {}, None
    finally:
        exchange.close()


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference"


async def _discard(_: Event) -> None:
    pass
