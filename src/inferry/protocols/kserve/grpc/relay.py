"""The relay process."""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from typing import Any, TypeAlias

import grpc
import uvloop

from inferry.core import limits
from inferry.core.child import join_parent
from inferry.core.frames import Link
from inferry.protocols.kserve.grpc import wire

_OPTIONS = [
    ("grpc.max_receive_message_length", limits.GRPC_MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.GRPC_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would quietly share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
]
_MESSAGE_BYTES = 256  # what a message costs to hold, besides its content

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"


class Relay(grpc.GenericRpcHandler):
    def __init__(self) -> None:
        self._link = Link(wire.ToRelay, self._receive)
        self._orders: asyncio.Queue[Any] = asyncio.Queue()
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[Any], object]] = {}
        self._handler = lru_cache(64)(self._new_handler)

    async def run(self) -> None:
        await self._link.open(*join_parent())
        server = grpc.aio.server(handlers=[self], options=_OPTIONS)
        listen: wire.Listen = await self._orders.get()
        host = f"[{listen.host}]" if ":" in listen.host else listen.host
        try:
            server.add_insecure_port(f"{host}:{listen.port}")
        except RuntimeError:
            self._link.send(wire.Listening(succeeded=False))
        else:
            await server.start()
            self._link.send(wire.Listening(succeeded=True))
        drain: wire.Drain = await self._orders.get()
        await server.stop(drain.seconds)
        os._exit(0)

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        return self._handler(details.method)

    def _new_handler(self, method: str) -> Any:
        if method == wire.STREAM:
            return grpc.stream_stream_rpc_method_handler(self._stream)

        async def call(content: bytes, context: Context) -> bytes:
            ending: asyncio.Future[wire.End] = asyncio.get_running_loop().create_future()
            number = next(self._numbers)
            self._listeners[number] = lambda end: None if ending.done() else ending.set_result(end)
            self._link.send(wire.Call(number, method, content))
            try:
                return await _conclude(await ending, context)
            finally:
                self._forget(number)

        return grpc.unary_unary_rpc_method_handler(call)

    async def _stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        number, unread = next(self._numbers), 0
        messages: asyncio.Queue[wire.Data | wire.End] = asyncio.Queue()

        def hold(message: wire.Data | wire.End) -> None:
            nonlocal unread
            if unread > limits.UNREAD_BYTES and isinstance(message, wire.Data):
                self._forget(number)
                details = f"Over {limits.UNREAD_BYTES} bytes of responses lay unread."
                message = wire.End(number, code="RESOURCE_EXHAUSTED", details=details)
            unread += len(message.content) + _MESSAGE_BYTES
            messages.put_nowait(message)

        async def pass_on_requests() -> None:
            async for content in requests:
                self._link.send(wire.Data(number, content))
                await self._link.drain()
            self._link.send(wire.HalfClose(number))

        self._listeners[number] = hold
        stops = dict(context.invocation_metadata() or ()).get("triton_grpc_error") == "true"
        self._link.send(wire.Call(number, wire.STREAM, b"", stops))
        reading = asyncio.create_task(pass_on_requests())
        try:
            while isinstance(message := await messages.get(), wire.Data):
                await context.write(message.content)
                unread -= len(message.content) + _MESSAGE_BYTES
            await _conclude(message, context)
        finally:
            reading.cancel()
            self._forget(number)

    def _forget(self, number: int) -> None:
        if self._listeners.pop(number, None):
            self._link.send(wire.Cancel(number))

    def _receive(self, message: wire.ToRelay) -> None:
        if isinstance(message, wire.Listen | wire.Drain):
            self._orders.put_nowait(message)
            return
        find = self._listeners.pop if isinstance(message, wire.End) else self._listeners.get
        if listener := find(message.number, None):
            listener(message)


async def _conclude(end: wire.End, context: Context) -> bytes:
    if end.code != "OK":
        await context.abort(grpc.StatusCode[end.code], end.details)
    return end.content


async def main() -> None:
    await Relay().run()


if __name__ == "__main__":
    uvloop.run(main())
