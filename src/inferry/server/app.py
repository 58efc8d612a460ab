"""The ASGI application: models, the protocols that reach them, and what happens on an error."""

from collections.abc import Callable, Mapping

from inferry.core.errors import InferryError, NotFoundError, WrongMethodError, quote
from inferry.core.manager import ModelManager
from inferry.core.model import Control, Model
from inferry.core.records import CLIENT_LEFT, RequestRecord, current_record, note_error
from inferry.core.statistics import Duration
from inferry.protocols import tei, tokens
from inferry.protocols.anthropic import routes as anthropic
from inferry.protocols.console.routes import ConsoleProtocol
from inferry.protocols.endpoints import EndpointRunner
from inferry.protocols.kserve import routes as kserve
from inferry.protocols.kserve.service import Service, ServiceOptions
from inferry.protocols.monitoring import Monitoring, MonitoringOptions
from inferry.protocols.ollama import routes as ollama
from inferry.protocols.openai import audio
from inferry.protocols.openai import routes as openai
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openapi import OpenApiProtocol
from inferry.protocols.predict import PredictProtocol
from inferry.protocols.tfserving import TFServingProtocol
from inferry.protocols.torchserve import TorchServeProtocol
from inferry.server.sources import capabilities_of
from inferry.transport.asgi import (
    Cancel,
    ClientLeftError,
    Event,
    Exchange,
    FastHandler,
    HttpReply,
    Receive,
    Send,
    as_refusal,
)
from inferry.transport.request_log import RequestLog
from inferry.transport.routing import Route, Router


class Server:
    """Serves models that a program has loaded, under the names given.

    `asgi` runs on any ASGI server, or can be mounted in another application.
    """

    def __init__(self, models: Mapping[str, object]) -> None:
        registry = ModelManager(
            Model(name, *capabilities_of(name, m)) for name, m in models.items()
        )
        self.asgi = App(registry, owners=list(models.values()))


class App:
    """A request that comes in by the `metrics_port` reaches the monitoring routes alone."""

    def __init__(
        self,
        models: ModelManager,
        control: Control | None = None,
        options: ServiceOptions | None = None,
        *,
        metrics_port: int | None = None,
        monitoring: MonitoringOptions | None = None,
        owners: object = None,
    ) -> None:
        self._owners = owners  # a generator closes when it is collected
        self.metrics_port = metrics_port
        self.service = Service(models, control, options or ServiceOptions())
        self.monitoring = Monitoring(models, control, monitoring or MonitoringOptions())
        self._kserve = kserve.KServeProtocol(self.service)
        apis = openai.api(models), anthropic.API, ollama.api(models), tei.api(models), tokens.API
        runner = EndpointRunner(models)
        self._text_paths = {each.path for api in apis for each in api.endpoints} - {"/"}
        self._text_paths.update(audio.PATHS.values())
        routes = [route for api in apis for route in runner.routes_of(api)] + self._kserve.routes
        self._refusal_router = Router(routes)  # these refuse a wrong key in their own shapes
        routes += [
            *PredictProtocol(models).routes,
            *TFServingProtocol(self.service).routes,
            *TorchServeProtocol(self.service).routes,
            *self.monitoring.routes,
            *OpenApiProtocol(apis).routes,
            *ConsoleProtocol(models, control, self._text_requests).routes,
        ]
        self._router, self._metrics_router = Router(routes), Router(self.monitoring.routes)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            monitors = self.metrics_port and scope["server"][1] == self.metrics_port
            router = self._metrics_router if monitors else self._router
            await self._serve(Exchange(scope, receive, send), router)
        elif scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})

    def fast_handler(self, path: str, headers: Mapping[bytes, bytes]) -> FastHandler | None:
        """What answers a POST without ASGI, for a server that can make use of that."""
        if (answer := self._kserve.fast_handler(path, headers)) is None:
            return None
        watch, route = self.monitoring.watch, self.monitoring.requests.routes[kserve.LABEL]

        def counted(body: bytes, on_reply: Callable[[HttpReply], object]) -> Cancel | None:
            def finish(reply: HttpReply) -> None:
                route.note(reply.status, record.end())
                on_reply(reply)

            def leave() -> None:
                if cancel and cancel():
                    record.note_left()
                    route.note(CLIENT_LEFT, record.end())

            record = RequestRecord()
            watch(record, "http", "POST", path, headers)
            cancel = record.run(answer, body, finish)
            return leave

        return counted

    def refusal(self, path: str, error: InferryError) -> HttpReply:
        """For a request that is turned away before it reaches its route."""
        note_error(error)
        return _refusal(self._refusal_router.find("POST", path)[0], error)

    def _text_requests(self) -> Duration:
        """Those that are counted by their routes. A model of tensors keeps its own count."""
        total = self.monitoring.requests.time_spent_on([*self._text_paths, "/predict/"])
        total.add(self.service.item_requests.seconds, self.service.item_requests.count)
        return total

    async def _serve(self, exchange: Exchange, router: Router) -> None:
        route, parameters = router.find(exchange.method, exchange.path)
        entry = current_record.get()  # from the middleware, which a mounted app lacks
        record = entry if isinstance(entry, RequestLog) else RequestRecord()
        if route and exchange.method in ("POST", "PUT"):
            protocol = "spool" if exchange.is_background else "http"
            self.monitoring.watch(
                record, protocol, exchange.method, exchange.path, exchange.headers
            )
        token = current_record.set(record)
        try:
            try:
                if route is None:
                    raise _no_route(exchange.path, router)
                if not route.allows(exchange.method):
                    raise WrongMethodError(exchange.path, route.methods)
                await route.handler(exchange, **parameters)
                status = exchange.status or 200
            except ClientLeftError:
                raise
            except Exception as error:
                status = await _refuse(exchange, route, as_refusal(error))
        except ClientLeftError:
            status = CLIENT_LEFT
            record.note_left()
        except BaseException as error:  # as when Ray cancels the task of a client that has left
            record.note_error(error)
            raise
        finally:
            current_record.reset(token)
            exchange.close()
            seconds = record.end()
        self.monitoring.requests.routes[route.label if route else "other"].note(status, seconds)


def _no_route(path: str, router: Router) -> NotFoundError:
    labels = dict.fromkeys(route.label for route in router.routes)
    known = (f"{each}..." if each.endswith("/") and each != "/" else each for each in labels)
    return NotFoundError(f"There is no route {quote(path)}. Try {', '.join(known)}.")


def _refusal(route: Route | None, error: InferryError) -> HttpReply:
    own = route and route.refusal
    return own(error) if own else HttpReply.json(error_json(error), error.status)


async def _refuse(exchange: Exchange, route: Route | None, error: InferryError) -> int:
    note_error(error)
    reply = _refusal(route, error)
    if exchange.status is not None:  # too late for a status: a stream ends with an error event
        event = exchange.failure_event
        await exchange.write(event(error) if event else b"data: %b\n\n" % reply.body, last=True)
        return reply.status
    if reply.status in (429, 503):
        reply.headers.append((b"retry-after", b"1"))
    elif isinstance(error, WrongMethodError):
        reply.headers.append((b"allow", error.allowed.encode()))
    await exchange.respond(*reply)
    return reply.status
