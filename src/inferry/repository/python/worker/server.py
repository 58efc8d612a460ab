"""The server, seen from a worker. Any of the model's threads may speak to it."""

import itertools
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from inferry.core.frames import BlockingLink
from inferry.repository.python import wire

_CANCELS_KEPT = 1 << 16  # a cancellation can come before its request, or after its answer


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class Server:
    def __init__(self) -> None:
        self.version_folder = ""
        self.is_decoupled = False
        self._cancelled: dict[int, None] = {}
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[wire.Reply], object]] = {}
        self._later: SimpleQueue[wire.FromWorker] = SimpleQueue()

    def connect(self, orders: socket.socket, news: socket.socket) -> None:
        link, self._news = BlockingLink(wire.Order, orders), BlockingLink(wire.News, news)
        self.next_order: Callable[[], wire.Order | None] = link.receive
        self.send: Callable[[wire.FromWorker], None] = link.send
        for work in (self._hear_news, self._send_deferred):
            threading.Thread(target=work, daemon=True).start()

    def send_later(self, message: wire.FromWorker) -> None:
        """For finalizers, which may run in the middle of another `send`."""
        self._later.put(message)

    def is_cancelled(self, number: int) -> bool:
        return number in self._cancelled

    def listen(self, listener: Callable[[wire.Reply], object]) -> int:
        """Returns the number whose replies go to the listener, on another thread."""
        number = next(self._numbers)
        self._listeners[number] = listener
        return number

    def stop_listening(self, number: int) -> None:
        if self._listeners.pop(number, None):
            self.send_later(wire.Cancel(number))

    def tell(self, service: str, *arguments: Any) -> None:
        self.send(wire.Ask(0, service, list(arguments)))

    def ask(self, service: str, *arguments: Any) -> Any:
        replies: SimpleQueue[wire.Reply] = SimpleQueue()
        self.send(wire.Ask(self.listen(replies.put), service, list(arguments)))
        reply = replies.get()
        if reply.error:
            raise TritonModelException(reply.error[0])
        return reply.parameters["value"]

    def _hear_news(self) -> None:
        while message := self._news.receive():
            if isinstance(message, wire.Cancel):
                self._cancelled[message.number] = None
                if len(self._cancelled) > _CANCELS_KEPT:
                    del self._cancelled[next(iter(self._cancelled))]
            else:
                find = self._listeners.pop if message.is_last else self._listeners.get
                if listener := find(message.number, None):
                    listener(message)

    def _send_deferred(self) -> None:
        while True:
            self.send(self._later.get())


server = Server()
