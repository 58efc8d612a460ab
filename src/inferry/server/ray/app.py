"""A replica's routes: a server's, but for those that one replica can't answer alone."""

import re
from collections.abc import Awaitable, Callable, Mapping

from inferry.core.errors import InferryError, UnavailableError, UnsupportedError
from inferry.core.manager import ModelManager
from inferry.core.model import Control
from inferry.protocols.kserve.inference import refusal
from inferry.protocols.kserve.service import ServiceOptions
from inferry.protocols.monitoring import MonitoringOptions
from inferry.server.app import App
from inferry.server.ray.reports import Pages, merger
from inferry.transport.asgi import Event, Exchange, HttpReply, Receive, Send, call_in_background

_REGISTER = re.compile(r"/v2/systemsharedmemory/region/[^/]+/register")
_NO_SHARED_MEMORY = "On Ray, a request may reach another machine, so send its tensors in the body."


class ReplicaApp(App):
    """`ask_all` calls `own_reply` in every replica, and returns their replies by their ids."""

    def __init__(
        self,
        models: ModelManager,
        control: Control | None,
        options: ServiceOptions,
        ask_all: Callable[[str], Awaitable[Mapping[str, HttpReply]]],
        monitoring: MonitoringOptions,
    ) -> None:
        super().__init__(models, control, options, monitoring=monitoring)
        self._ask_all = ask_all

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            exchange = Exchange(scope, receive, send)
            if exchange.method in ("GET", "HEAD") and (merge := merger(exchange.path)):
                return await exchange.respond(*await self._merged(exchange.path, merge))
            if _REGISTER.fullmatch(exchange.path):
                return await exchange.respond(*refusal(UnsupportedError(_NO_SHARED_MEMORY)))
        return await super().__call__(scope, receive, send)

    async def own_reply(self, path: str) -> HttpReply:
        return await call_in_background(super().__call__, "GET", path)

    async def _merged(self, path: str, merge: Callable[[Pages], bytes]) -> HttpReply:
        try:
            replies = await self._ask_all(path)
            if not replies:
                raise UnavailableError("No replica answered.")
        except InferryError as error:
            return refusal(error)
        best = min(replies.values(), key=lambda reply: reply.status)
        if best.status != 200:
            return best
        pages = {name: reply.body for name, reply in replies.items() if reply.status == 200}
        return best._replace(body=merge(dict(sorted(pages.items()))))
