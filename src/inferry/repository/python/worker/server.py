"""The server, seen from a worker. Any of the model's threads may speak to it."""

import itertools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NoReturn

from inferry.core.frames import BlockingLink
from inferry.repository.python import wire

_FOLDER_VARIABLE = "INFERRY_MODEL_DIR"
_CANCELS_KEPT = 1 << 16  # a cancellation can come before its request, or after its answer


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


def plain_text(text: str) -> str:
    """Fit to be sent: valid Unicode, and not of a class, such as numpy's, that the server lacks."""
    return text.encode().decode()


def _refuse(_: wire.FromWorker) -> NoReturn:
    raise TritonModelException(
        "A process that the model has started can't reach the server. Hand its results to the "
        "model, and make this call there."
    )


class ServerLink:
    def __init__(self) -> None:
        self.is_connected = self.is_decoupled = False
        self.send: Callable[[wire.FromWorker], None] = _refuse
        self._cancelled: dict[int, None] = {}
        self._numbers = itertools.count(1)
        self._listeners: dict[int, Callable[[wire.PackedReply], object]] = {}
        self._later: SimpleQueue[wire.FromWorker] = SimpleQueue()

    def connect(self, orders: int, news: int) -> None:
        self._orders, self._news = BlockingLink(wire.FORM, orders), BlockingLink(wire.FORM, news)
        self.next_order: Callable[[], wire.Order | None] = self._orders.receive
        self.is_connected, self.send = True, self._orders.send
        os.register_at_fork(after_in_child=self._disconnect)
        for work in (self._hear_news, self._send_deferred):
            threading.Thread(target=work, daemon=True).start()

    @property
    def version_folder(self) -> str:
        """Kept in the environment, where the model's own processes find it too."""
        return os.environ.get(_FOLDER_VARIABLE, "")

    @version_folder.setter
    def version_folder(self, folder: str) -> None:
        os.environ[_FOLDER_VARIABLE] = folder

    def send_later(self, message: wire.FromWorker) -> None:
        """For finalizers, which may run in the middle of another `send`."""
        self._later.put(message)

    def is_cancelled(self, number: int) -> bool:
        return number in self._cancelled

    def listen(self, listener: Callable[[wire.PackedReply], object]) -> int:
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
        replies: SimpleQueue[wire.PackedReply] = SimpleQueue()
        self.send(wire.Ask(self.listen(replies.put), service, list(arguments)))
        reply = replies.get()
        if reply.error:
            raise TritonModelException(reply.error[0])
        return reply.parameters["value"]

    def _disconnect(self) -> None:
        self.is_connected, self.send = False, _refuse
        self._orders.close()
        self._news.close()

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


server = ServerLink()
