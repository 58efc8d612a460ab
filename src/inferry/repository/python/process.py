"""One worker process, seen from the server."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import count, starmap
from typing import Any

from inferry.core.background import detached, in_thread
from inferry.core.errors import ModelError, WorkerError, quote
from inferry.core.frames import Link
from inferry.core.inference import NO_MORE, Response
from inferry.core.process import Interpreter, RemoteTraceback, WorkerProcess, socket_pair
from inferry.core.supervisor import CrashError
from inferry.repository.python import wire
from inferry.repository.python.services import Services
from inferry.repository.scheduling.call import TensorCall

_WATCH_SECONDS = 0.5


class RaisedError(ModelError):
    """The model's code raised an exception."""

    def __init__(self, failure: wire.Failed) -> None:
        super().__init__(failure.summary)
        self.place = failure.place
        self.__cause__ = RemoteTraceback(f"in a worker process\n{failure.traceback}")


class ModelWorker:
    def __init__(self, name: str, services: Services, interpreter: Interpreter | None) -> None:
        self._name, self._services = name, services
        (orders, their_orders), (news, their_news) = socket_pair(), socket_pair()
        self._orders = Link(wire.FORM, orders, self._receive)
        self._news = Link(wire.FORM, news, lambda _: None)  # nothing comes back on it
        self.process = WorkerProcess(
            "inferry.repository.python.worker", [their_orders, their_news], interpreter=interpreter
        )
        self._numbers = count(1)
        self._open: dict[int, TensorCall] = {}
        self._errands: dict[int, asyncio.Task[None]] = {}  # for the model, by its own numbers
        self._outcome: asyncio.Future[wire.Done] | None = None
        self._batch: list[int] = []
        self.is_well = True
        self.on_end: Callable[[str], object] | None = None
        self._loop = asyncio.get_running_loop()
        # One that has closed its socket is of no more use, if it isn't ending anyway.
        self._orders.lost.add_done_callback(lambda _: self._loop.call_later(1, self.process.kill))
        self.ended = detached(self._await_end())

    @property
    def is_idle(self) -> bool:
        return self._outcome is None or self._outcome.done()

    async def connect(self) -> None:
        await detached(self._orders.open())
        await self._news.open()

    async def order(self, order: wire.Order, seconds: float) -> wire.Done:
        """Raises `RaisedError` or `CrashError`."""
        if self.ended.done():
            raise CrashError(self.process.ending)
        self._outcome = self._loop.create_future()
        self._orders.send(order)
        self.process.expect_answer(seconds)
        return await self._outcome

    async def execute(self, calls: list[TensorCall], seconds: float) -> wire.Done:
        requests = [self._register(call) for call in calls]
        self._batch = [request.number for request in requests]
        try:
            return await self.order(wire.Execute(requests), seconds)
        except Exception:
            self._forget_batch()
            raise

    def _register(self, call: TensorCall) -> wire.PackedRequest:
        number, request = next(self._numbers), call.request
        self._open[number] = call
        call.withdraw = partial(self._cancel, number)
        return wire.PackedRequest(
            number,
            list(starmap(wire.pack, call.inputs.items())),
            list(call.outputs),
            request.id,
            request.parameters,
            request.sequence_id,
            request.sequence_start * wire.SEQUENCE_START | request.sequence_end * wire.SEQUENCE_END,
            request.timeout_us,
        )

    def _forget_batch(self) -> None:
        """Its calls are the batcher's again."""
        for number in self._batch:
            self._open.pop(number, None)
        self._batch = []

    def _cancel(self, number: int, _: TensorCall) -> None:
        if self._open.pop(number, None):
            self._news.send(wire.Cancel(number))

    def _receive(self, message: wire.FromWorker) -> None:
        match message:
            case wire.Done():
                # First, so that the next batch leaves before these answers are written.
                self._conclude(message)
                self._batch = []
                for reply in message.replies:
                    self._deliver(reply)
            case wire.PackedReply():
                self._deliver(message)
            case wire.Failed():
                self._forget_batch()
                self._conclude(RaisedError(message))
            case wire.Infer():
                self._run_errand(message.request.number, self._services.infer(message, self._news))
            case wire.Ask(number=0):
                self._services.do(message)
            case wire.Ask():
                self._run_errand(message.number, self._services.answer(message, self._news))
            case wire.Cancel() if message.number in self._errands:
                self._errands[message.number].cancel()
            case wire.Health():
                self.is_well = message.is_well

    def _conclude(self, outcome: wire.Done | Exception) -> None:
        if self._outcome and not self._outcome.done():
            if isinstance(outcome, Exception):
                self._outcome.set_exception(outcome)
            else:
                self._outcome.set_result(outcome)

    def _deliver(self, reply: wire.PackedReply) -> None:
        find = self._open.pop if reply.is_last else self._open.get
        if not (call := find(reply.number, None)):
            return
        error = ModelError(*reply.error) if reply.error else None
        response = Response(
            wire.unpack(reply.outputs or []), reply.parameters, error, reply.is_last
        )
        if not reply.is_last:
            call.emit(response)
        else:
            call.settle(error or (NO_MORE if reply.outputs is None else response))

    def _run_errand(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        self._errands[number] = task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._errands.pop(number))

    async def _await_end(self) -> None:
        exited = in_thread(self.process.wait, "inferry-worker-watch")
        while not exited.done():
            await asyncio.wait([exited], timeout=_WATCH_SECONDS)
            if not self.is_idle:
                self.process.kill_if_late()
        await asyncio.wait([self._orders.lost], timeout=1)  # what it said last still counts
        self._orders.close()
        self._news.close()
        if self.on_end:
            self.on_end(self.process.ending)
        self._forget_batch()
        self._conclude(CrashError(self.process.ending))
        for call in self._open.values():
            call.settle(WorkerError(f"The worker of {quote(self._name)} {self.process.ending}."))
        for errand in self._errands.values():
            errand.cancel()
