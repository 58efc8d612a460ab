"""The console's files, and the state that its page asks for each second."""

from collections.abc import Callable
from pathlib import Path

from inferry.core.errors import NotFoundError, quote
from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.core.statistics import Duration
from inferry.protocols.console.state import snapshot
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
# Were a model's words ever taken for markup, they still could run nothing and reach no one.
_POLICY = b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"content-security-policy", _POLICY + b"; require-trusted-types-for 'script'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]


class ConsoleProtocol:
    def __init__(
        self, models: ModelManager, control: Control | None, text_requests: Callable[[], Duration]
    ) -> None:
        self._models, self._control, self._text_requests = models, control, text_requests
        self.routes = [
            Route("GET", "/", _send_file),
            Route("GET", "/console/state", self._send_state),
            Route("GET", "/console/{name:path}", _send_file),
        ]

    async def _send_state(self, exchange: Exchange) -> None:
        listings = await self._control.index() if self._control else []
        state = snapshot(self._models, listings, self._text_requests())
        await exchange.respond_json(state, headers=_HEADERS)


async def _send_file(exchange: Exchange, name: str | None = None) -> None:
    files: dict[str | None, Path] = {file.name: file for file in _STATIC.iterdir()}
    files[None] = files.pop("index.html")  # its links are relative to the root
    if not (file := files.get(name)) or file.suffix not in _TYPES:
        raise NotFoundError(f"The console has no file {quote(exchange.path)}.")
    await exchange.respond(
        200, file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8", _HEADERS
    )
