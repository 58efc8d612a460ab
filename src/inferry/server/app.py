"""The ASGI application: models, the protocols that reach them, and what happens on an error."""

import logging
import time
from collections.abc import Mapping

from inferry.batching.capability import ItemBatching
from inferry.batching.decorator import Batched
from inferry.core.errors import InferryError, LoadError, NotFoundError, WrongMethodError, quote
from inferry.core.model import Capability, Model, Registry
from inferry.protocols.http import ClientLeftError, Event, Exchange, Receive, Route, Send
from inferry.protocols.monitoring import Monitoring
from inferry.protocols.openai.replies import error_json
from inferry.protocols.openai.routes import OpenAIProtocol, server_sent
from inferry.protocols.predict import PredictProtocol
from inferry.tasks.loading import capability_of

log = logging.getLogger("inferry")

_CLIENT_LEFT = 499  # the status that nginx logs for it


class Server:
    """Serves models that a program has loaded, under the names given.

    `asgi` runs on any ASGI server, or can be mounted in another application.
    """

    def __init__(self, models: Mapping[str, object]) -> None:
        registry = Registry(Model(name, _capability(name, each)) for name, each in models.items())
        self.asgi = App(registry, owners=list(models.values()))


def _capability(name: str, model: object) -> Capability:
    if task := capability_of(model):
        return task
    if isinstance(model, Batched):
        return ItemBatching(model)
    raise LoadError(
        f"Can't serve {quote(name)}: {quote(model)} is neither a Generator nor a batched function."
    )


class App:
    def __init__(self, models: Registry, owners: object = None) -> None:
        self._owners = owners  # a generator closes when it is collected
        self._monitoring = Monitoring(models)
        openai = OpenAIProtocol(models, self._monitoring.note_first_token)
        self._routes = [*openai.routes, *PredictProtocol(models).routes, *self._monitoring.routes]

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(Exchange(scope, receive, send))
        elif scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})

    async def _serve(self, exchange: Exchange) -> None:
        started = time.perf_counter()
        route = next((route for route in self._routes if route.matches(exchange.path)), None)
        try:
            status = await self._answer(exchange, route)
        except ClientLeftError:
            status = _CLIENT_LEFT
        seconds = time.perf_counter() - started
        self._monitoring.note_request(route.path if route else "other", status, seconds)

    async def _answer(self, exchange: Exchange, route: Route | None) -> int:
        try:
            if route is None:
                known = ", ".join(
                    each.path + "NAME" * (each.path[-1] == "/") for each in self._routes
                )
                raise NotFoundError(f"There is no route {quote(exchange.path)}. Try {known}.")
            if exchange.method.replace("HEAD", "GET") != route.method:
                raise WrongMethodError(f"{route.path} takes {route.method} requests.")
            await route.handler(exchange)
        except InferryError as error:
            return await _refuse(exchange, route, error)
        except ClientLeftError:
            raise
        except Exception as error:
            log.exception("Failed to answer %r", exchange.path)
            failure = InferryError(f"{type(error).__name__} in the server. Its log has the rest.")
            return await _refuse(exchange, route, failure)
        return exchange.status or 200


async def _refuse(exchange: Exchange, route: Route | None, error: InferryError) -> int:
    if exchange.status is not None:  # too late for a status: a stream ends with an error event
        await exchange.write(server_sent([error_json(error)]), last=True)
        return error.status
    headers = []
    if error.status in (429, 503):
        headers.append((b"retry-after", b"1"))
    elif route and error.status == 405:
        headers.append((b"allow", route.method.encode()))
    await exchange.respond_json(error_json(error), error.status, headers)
    return error.status
