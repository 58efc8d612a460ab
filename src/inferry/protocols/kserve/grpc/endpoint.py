"""The server's end of the relay."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from inferry.core.child import Child, in_thread
from inferry.core.errors import LoadError, kind_of
from inferry.core.frames import Link
from inferry.core.inference import Response
from inferry.protocols.http import as_refusal
from inferry.protocols.kserve.grpc import messages, methods, wire
from inferry.protocols.kserve.grpc.streams import InferenceStream
from inferry.protocols.kserve.service import Service

log = logging.getLogger("inferry")

_INFER = wire.SERVICE + "ModelInfer"
_CODES = {"INVALID_ARG": "INVALID_ARGUMENT", "UNSUPPORTED": "UNIMPLEMENTED"}
_DETAILS_BYTES = 2000  # they go in a header, percent-encoded, and a client takes 8 KiB of those


class Endpoint:
    """Its relay is started again if it dies."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._is_draining = False
        self._running: asyncio.Task[None] | None = None

    async def listen(self, host: str, port: int) -> None:
        self._address = wire.Listen(host, port)
        await self._start()
        self._running = asyncio.create_task(self._supervise())

    async def drain(self, seconds: float) -> None:
        """Takes no new calls, and returns when those in flight have ended."""
        self._is_draining = True
        if self._running:
            self._session.link.send(wire.Drain(seconds))
            await self._running

    async def _start(self) -> None:
        relay = Child("inferry.protocols.kserve.grpc.relay", 1, {"GRPC_VERBOSITY": "NONE"})
        self._ended = in_thread(relay.wait, "inferry-relay-watch")
        self._session = session = _Session(self._service)
        await session.link.open(*relay.sockets)
        session.link.send(self._address)
        news: list[asyncio.Future[Any]] = [session.is_listening, self._ended]
        await asyncio.wait(news, return_when=asyncio.FIRST_COMPLETED)
        if not (session.is_listening.done() and session.is_listening.result()):
            relay.kill()
            raise LoadError(f"gRPC can't listen on port {self._address.port}. Try another.")
        if self._is_draining:
            relay.kill()

    async def _supervise(self) -> None:
        while True:
            ending = await self._ended
            self._session.cancel_all()
            if self._is_draining:
                return
            log.error("The gRPC relay %s. Starting another.", ending)
            try:
                await self._start()
            except (LoadError, OSError) as error:
                log.error("%s", error)
                await asyncio.sleep(1)


class _Session:
    """The calls of one relay."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.link = Link(wire.FromRelay, self._receive)
        self.is_listening: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._calls: dict[int, asyncio.Future[Any] | InferenceStream] = {}

    def cancel_all(self) -> None:
        while self._calls:
            self._calls.popitem()[1].cancel()

    def _receive(self, message: wire.FromRelay) -> None:
        if isinstance(message, wire.Call):
            self._open(message)
        elif isinstance(message, wire.Listening):
            self.is_listening.set_result(message.succeeded)
        elif isinstance(message, wire.Cancel):
            if call := self._calls.pop(message.number, None):
                call.cancel()
        elif isinstance(stream := self._calls.get(message.number), InferenceStream):
            if isinstance(message, wire.Data):
                stream.receive(message.content)
            else:
                stream.half_close()

    def _open(self, call: wire.Call) -> None:
        number = call.number
        if call.method == wire.STREAM:
            self._calls[number] = InferenceStream(
                self._service,
                lambda content: self.link.send(wire.Data(number, content)),
                partial(self._end, number),
                stops_on_error=call.stops_on_error,
            )
        elif call.method == _INFER:
            try:
                message = messages.decode(service_pb2.ModelInferRequest, call.content)
                asked = messages.parse(message, self._service)
                self._await(number, asked.model.submit(asked.request), partial(_encode, asked))
            except Exception as error:
                self._end(number, error)
        else:
            work = methods.answer(self._service, call.method, call.content)
            self._await(number, asyncio.create_task(work), bytes)

    def _await(
        self, number: int, outcome: "asyncio.Future[Any]", encode: Callable[[Any], bytes]
    ) -> None:
        def finish(_: object) -> None:
            if outcome.cancelled():
                return
            try:
                content = encode(outcome.result())
            except Exception as error:
                self._end(number, error)
            else:
                self._end(number, None, content)

        self._calls[number] = outcome
        outcome.add_done_callback(finish)

    def _end(self, number: int, error: Exception | None, content: bytes = b"") -> None:
        self._calls.pop(number, None)
        if error is None:
            self.link.send(wire.End(number, content))
            return
        refusal = as_refusal(error)
        kind = kind_of(refusal)
        details = str(refusal).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
        self.link.send(wire.End(number, b"", _CODES.get(kind, kind), details))


def _encode(asked: messages.Asked, response: Response) -> bytes:
    return bytes(messages.render(asked, response).SerializeToString())
