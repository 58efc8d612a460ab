"""ASGI middleware for an HTTP port: it checks keys and origins, and logs each request."""

import re
from collections.abc import Mapping

from inferry.core.errors import InferryError, UnauthorizedError
from inferry.protocols.console.routes import UNLOAD_PREFIX, page_files
from inferry.server.app import App
from inferry.transport.access import Access, Need
from inferry.transport.asgi import Event, Exchange, FastHandler, Headers, HttpReply, Receive, Send
from inferry.transport.request_log import RequestLog, is_logging_requests

_HEALTH = re.compile(r"/health|/ping|/v2/health/(live|ready)|/v2/models/.+/ready")
_ADMIN_PREFIXES = ("/v2/repository/models/", UNLOAD_PREFIX)
_BASIC = b'Basic realm="Inferry: any name, and the key as password"'


class AccessMiddleware:
    def __init__(self, app: App, access: Access, *, tells_id: bool = True) -> None:
        self._app, self._access, self._tells_id = app, access, tells_id
        self.metrics_port = app.metrics_port

    def fast_handler(self, path: str, headers: Mapping[bytes, bytes]) -> FastHandler | None:
        """Only for a request about which there is nothing more to say."""
        if b"origin" in headers or is_logging_requests():
            return None
        try:
            self._access.check_key(_need("POST", path), headers)
        except InferryError:
            return None
        return self._app.fast_handler(path, headers)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        added: Headers = []
        status = 499  # if the client leaves before it has one

        async def send_with_headers(event: Event) -> None:
            nonlocal status
            if "status" in event:
                status, event["headers"] = event["status"], [*event["headers"], *added]
            await send(event)

        exchange = Exchange(scope, receive, send_with_headers)
        entry = RequestLog(exchange.method, exchange.path, exchange.headers)
        if self._tells_id and is_logging_requests():
            added.append((b"x-request-id", entry.id.encode()))
        try:
            with entry.current():
                if reply := self._screen(exchange, added):
                    await exchange.respond(*reply)
                else:
                    await self._app(scope, receive, send_with_headers)
        finally:
            entry.close(status)

    def _screen(self, exchange: Exchange, added: Headers) -> HttpReply | None:
        """The reply to a request that goes no further."""
        headers = exchange.headers
        try:
            if origin := self._access.check_origin(headers):
                added += [(b"access-control-allow-origin", origin), (b"vary", b"origin")]
                added.append((b"access-control-expose-headers", b"*"))
                if exchange.method == "OPTIONS":  # a browser's question, which carries no key
                    asked = headers.get(b"access-control-request-headers", b"")
                    return HttpReply(
                        200, b"", "text/plain", [(b"access-control-allow-headers", asked)]
                    )
            self._access.check_key(_need(exchange.method, exchange.path), headers)
        except InferryError as error:
            if isinstance(error, UnauthorizedError):
                added.append((b"www-authenticate", _challenge(headers)))
            return self._app.refusal(exchange.path, error)
        return None


def _challenge(headers: Mapping[bytes, bytes]) -> bytes:
    """Some clients send a password only once Basic has asked for it. But to Basic a browser shows
    a box of its own, and the console asks for the key itself."""
    return b"Bearer" if headers.get(b"x-requested-with") == b"inferry-console" else _BASIC


def _need(method: str, path: str) -> Need:
    if method in ("GET", "HEAD") and (_HEALTH.fullmatch(path) or path in page_files()):
        return Need.NOTHING
    return Need.ADMIN_KEY if path.startswith(_ADMIN_PREFIXES) else Need.KEY
