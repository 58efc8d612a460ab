"""The routes under `/v2`."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from inferry.core.errors import (
    InvalidRequestError,
    NotFoundError,
    UnsupportedError,
    quote,
)
from inferry.core.inference import TensorModel
from inferry.core.model import Model
from inferry.protocols.json_documents import decode_strictly
from inferry.protocols.kserve.generate import generate, generate_stream
from inferry.protocols.kserve.inference import Inference, refusal
from inferry.protocols.kserve.service import NO_CUDA_MEMORY, NO_SETTINGS, Service
from inferry.transport.asgi import Exchange, FastHandler, by_size
from inferry.transport.compression import inflate
from inferry.transport.routing import Handler, Route

LABEL = "/v2/"  # of all these routes, in metrics
_INFER = re.compile(r"/v2/models/(.+?)(?:/versions/([^/]+))?/infer")

Generate = Callable[[Exchange, TensorModel, bytes], Awaitable[None]]


class _Options(msgspec.Struct):
    """What the bodies of the routes that manage things may hold."""

    parameters: dict[str, Any] = {}
    ready: bool = False
    key: str = ""
    offset: int = 0
    byte_size: int = -1


class KServeProtocol:
    def __init__(self, service: Service) -> None:
        self._service = service
        memory = service.memory
        of_model: list[tuple[str, str, Handler]] = [
            ("POST", "/infer", self._infer),
            ("POST", "/generate", partial(self._generate, generate)),
            ("POST", "/generate_stream", partial(self._generate, generate_stream)),
            ("GET", "/ready", _check(service.is_model_ready)),
            ("GET", "/config", _fetch(service.model_config)),
            ("GET", "/stats", _show(service.statistics)),
            ("*", "/trace/setting", _refuse_settings),
            ("GET", "", _fetch(service.model_metadata)),
        ]
        table: list[tuple[str, str, Handler]] = [
            *(
                (methods, "/models/{name:segments}" + version + action, handler)
                for methods, action, handler in of_model
                for version in ("/versions/{version}", "")
            ),
            ("GET", "/", _show(service.server_metadata)),
            ("GET", "/health/live", _check(lambda: True)),
            ("GET", "/health/ready", _check(service.is_ready)),
            ("GET", "/models/stats", _show(service.statistics)),
            ("*", "/logging", _refuse_settings),
            ("*", "/trace/setting", _refuse_settings),
            ("POST", "/repository/index", self._index),
            ("POST", "/repository/models/{name:segments}/load", self._load),
            ("POST", "/repository/models/{name:segments}/unload", self._unload),
            ("POST", "/systemsharedmemory/region/{name}/register", self._register),
            ("POST", "/cudasharedmemory/region/{name}/register", _refuse_cuda),
        ]
        for region in ("/region/{name}", ""):
            table += [
                ("GET", f"/systemsharedmemory{region}/status", _show(memory.status)),
                ("POST", f"/systemsharedmemory{region}/unregister", self._unregister),
                ("GET", f"/cudasharedmemory{region}/status", _show(lambda **_: [])),
                ("POST", f"/cudasharedmemory{region}/unregister", _check(lambda **_: True)),
            ]
        table.append(("*", "/{rest:path}", _refuse_unknown))
        self.routes = [
            *(Route(methods, f"/v2{path}", act, refusal, LABEL) for methods, path, act in table),
            Route("GET", "/v2", _show(service.server_metadata), refusal),
        ]

    @staticmethod
    def example(model: Model) -> tuple[str, None] | None:
        return (f"/v2/models/{model.name}", None) if model.offer(TensorModel) else None

    def fast_handler(self, path: str, headers: Mapping[bytes, bytes]) -> FastHandler | None:
        """What answers a POST, if nothing but its body is needed."""
        found = _INFER.fullmatch(path)
        size = int(headers[b"content-length"])
        if (
            found
            and b"content-encoding" not in headers
            and size <= self._service.options.max_body_bytes
        ):
            return Inference(self._service, found[1], found[2] or "", headers)
        return None

    async def _read_body(self, exchange: Exchange) -> bytes:
        limit = self._service.options.max_body_bytes
        body = await exchange.read_body(limit)
        encoding = exchange.headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        return await asyncio.to_thread(inflate, body, encoding, limit)

    async def _infer(self, exchange: Exchange, name: str, version: str = "") -> None:
        inference = Inference(self._service, name, version, exchange.headers, is_counted=True)
        await exchange.respond_through(inference, await self._read_body(exchange))

    async def _generate(
        self, answer: Generate, exchange: Exchange, name: str, version: str = ""
    ) -> None:
        body = await self._read_body(exchange)
        async with self._service.models.lease(name, version, wait=exchange.unless_left) as model:
            await answer(exchange, model.require(TensorModel), body)

    async def _read_options(self, exchange: Exchange) -> _Options:
        body = await self._read_body(exchange) or b"{}"
        try:
            return msgspec.convert(await by_size(len(body), decode_strictly, body), _Options)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(f"The body is malformed: {error}.") from None

    async def _index(self, exchange: Exchange) -> None:
        options = await self._read_options(exchange)
        await exchange.respond_json(await self._service.index(only_ready=options.ready))

    async def _load(self, exchange: Exchange, name: str) -> None:
        await self._service.load(name, (await self._read_options(exchange)).parameters)
        await _say(exchange, True)

    async def _unload(self, exchange: Exchange, name: str) -> None:
        await self._service.unload(name, (await self._read_options(exchange)).parameters)
        await _say(exchange, True)

    async def _register(self, exchange: Exchange, name: str) -> None:
        options = await self._read_options(exchange)
        self._service.memory.register(name, options.key, options.offset, options.byte_size)
        await _say(exchange, True)

    async def _unregister(self, exchange: Exchange, name: str = "") -> None:
        self._service.memory.unregister(name)
        await _say(exchange, True)


async def _say(exchange: Exchange, verdict: bool) -> None:
    await exchange.respond(200 if verdict else 400, b"", "text/plain")


def _check(ask: Callable[..., bool]) -> Handler:
    return lambda exchange, **names: _say(exchange, ask(**names))


def _show(describe: Callable[..., object]) -> Handler:
    return lambda exchange, **names: exchange.respond_json(describe(**names))


def _fetch(describe: Callable[..., Awaitable[object]]) -> Handler:
    async def handle(exchange: Exchange, **names: str) -> None:
        await exchange.respond_json(await describe(**names))

    return handle


async def _refuse_settings(_: Exchange, **names: str) -> None:
    raise UnsupportedError(NO_SETTINGS)


async def _refuse_unknown(exchange: Exchange, rest: str) -> None:
    raise NotFoundError(f"There is no route {quote(exchange.path)}.")


async def _refuse_cuda(_: Exchange, **names: str) -> None:
    raise UnsupportedError(NO_CUDA_MEMORY)
