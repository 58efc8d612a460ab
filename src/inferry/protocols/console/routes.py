"""The console's files, the state that its page asks for each second, and its load buttons."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from inferry.core.errors import InvalidRequestError, NotFoundError, quote
from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.core.statistics import Duration
from inferry.protocols.console.state import snapshot
from inferry.transport.asgi import Exchange
from inferry.transport.routing import Route

LOAD_PREFIX, UNLOAD_PREFIX = "/console/load/", "/console/unload/"

_LABEL = "/console/"
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".svg"] = "image/svg+xml"
# Were a model's words ever taken for markup, they still could run nothing and reach no one.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    b"img-src 'self' data:; media-src data:; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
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
            Route("POST", LOAD_PREFIX + "{name:segments}", self._load, label=_LABEL),
            Route("POST", UNLOAD_PREFIX + "{name:segments}", self._unload, label=_LABEL),
            Route("GET", "/console/{name:path}", _send_file),
        ]

    async def _send_state(self, exchange: Exchange) -> None:
        state = await snapshot(self._models, self._control, self._text_requests())
        await exchange.respond_json(state, headers=_HEADERS)

    async def _load(self, exchange: Exchange, name: str) -> None:
        """Does what any request does to a model that loads on demand, and calls off an unload."""
        if (slot := self._models.slot_named(name)) and slot.asked_keep_alive == 0:
            slot.asked_keep_alive = None
        async with self._models.lease(name, wait=exchange.unless_left):
            await exchange.respond_json({})

    async def _unload(self, exchange: Exchange, name: str) -> None:
        """The model goes as soon as it is idle."""
        slot = self._models.slot_named(name)
        if not (slot and slot.unload):
            raise InvalidRequestError(
                f"The model {quote(name)} can't be unloaded here: only those that --on-demand "
                "loads can, and no function."
            )
        if self._models.is_at_hand(name):  # or else a lease would load it
            async with self._models.lease(name, keep_alive=0):
                pass
        await exchange.respond_json({})


@cache
def page_files() -> dict[str, Path]:
    """By their paths. They are the same on every server, so they need no key."""
    files = {f"/console/{file.name}": file for file in _STATIC.iterdir() if file.suffix in _TYPES}
    files["/"] = files.pop("/console/index.html")  # its links are relative to the root
    return files


async def _send_file(exchange: Exchange, **_: str) -> None:
    if not (file := page_files().get(exchange.path)):
        raise NotFoundError(f"The console has no file {quote(exchange.path)}.")
    await exchange.respond(
        200, file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8", _HEADERS
    )
