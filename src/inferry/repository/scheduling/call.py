"""A request on its way through a model, and the two kinds of thing that it is handed to."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextvars import copy_context
from time import monotonic
from typing import Any

from inferry.batching.queue import Ticket
from inferry.core.errors import InferryError, UnavailableError
from inferry.core.inference import NO_MORE, Answer, Request, Response, Sink, TensorModel
from inferry.core.model import State
from inferry.core.records import current_record
from inferry.core.tensors import Tensors
from inferry.repository.signature import InputLayout, Signature

log = logging.getLogger("inferry")


class TensorCall(Ticket):
    """It is settled once. The defaults live in the class, and cost a request nothing."""

    # Set by whoever holds it, and called if it ends by any way but `settle`.
    withdraw: "Callable[[TensorCall], object] | None" = None
    on_end: "Callable[[TensorCall], object] | None" = None
    # Sees the model's outputs first, and may return others.
    adjust: Callable[[Tensors], Tensors] | None = None
    cache_key: bytes | None = None
    level = 0  # of priority
    has_run = False
    first_emit_time: float | None = None

    def __init__(
        self, request: Request, signature: Signature, layout: InputLayout, sink: Sink | None = None
    ) -> None:
        self.request, self.signature, self.sink = request, signature, sink
        self.rows, self.key, self.size = layout
        self.inputs = signature.for_model(request.inputs)
        self.outputs: Sequence[str] = request.outputs or signature.output_names
        self.began = monotonic()
        self.answer: Answer = asyncio.get_running_loop().create_future()
        self.record = current_record.get()
        self.context = copy_context()  # in which the log knows the request's id
        self.answer.add_done_callback(self._end, context=self.context)

    def emit(self, response: Response) -> None:
        """Passes on a response of the model's that isn't the last."""
        if self.sink and not self.answer.done():
            self.first_emit_time = self.first_emit_time or monotonic()
            try:
                self.sink(self._present(response))
            except InferryError as error:
                self.sink(Response({}, error=error, is_last=False))

    def settle(self, result: Response | InferryError) -> None:
        if self.answer.done():
            return
        self.withdraw = None
        if isinstance(result, InferryError):
            self.answer.set_exception(result)
            return
        try:
            self.answer.set_result(result if result is NO_MORE else self._present(result))
        except InferryError as error:
            self.answer.set_exception(error)

    def abort(self, error: InferryError) -> None:
        """Ends it behind the back of whoever holds it."""
        if not self.answer.done():
            self.answer.set_exception(error)

    def follow(self, work: Coroutine[Any, Any, Response]) -> None:
        """Settles with the outcome of the work, which is cancelled if the call ends first."""

        def finish(_: object) -> None:
            if task.cancelled():
                self.answer.cancel()
            elif (error := task.exception()) is None:
                self.settle(task.result())
            else:
                self.settle(as_answer(error, self.signature.name))

        task = asyncio.create_task(work)
        task.add_done_callback(finish)
        self.withdraw = lambda _: task.cancel()

    def _present(self, response: Response) -> Response:
        outputs = self.adjust(response.outputs) if self.adjust else response.outputs
        names = self.request.outputs or self.signature.output_names
        shown = self.signature.for_client(outputs, names)
        return response if shown is response.outputs else Response(shown, *response[1:])

    def _end(self, _: object) -> None:
        if not self.answer.cancelled():
            self.answer.exception()  # or asyncio would log one whose caller has gone
        if self.withdraw:
            self.withdraw(self)
        if self.on_end:
            self.on_end(self)


def as_answer(error: BaseException, model: str) -> InferryError:
    """Logs a failure that its client alone shouldn't know of."""
    if isinstance(error, InferryError):
        if error.status == 500 and error.__cause__:
            log.error("The model %r failed: %s", model, error.__cause__)
            error.__cause__ = None  # an ensemble may pass it on
        return error
    log.error("The model %r failed", model, exc_info=error)
    return InferryError(f"{type(error).__name__}: {error}")


class Instance(ABC):
    """One copy of a model, which runs one batch at a time."""

    state = State.READY
    threads: int | None = None  # for one batch, if that is known

    def __init__(self) -> None:
        self.watchers: list[Callable[[], object]] = []  # told when the state changes

    @property
    def is_well(self) -> bool:
        """In the model's own opinion, which health checks pass on."""
        return True

    @abstractmethod
    async def run(self, calls: list[TensorCall]) -> tuple[float, float]:
        """Settles the calls, now or later. Returns when the model began and ended.

        If it raises, the batch has failed, and the calls that aren't settled are left alone.
        """

    @abstractmethod
    async def stop(self) -> None: ...


class TensorExecutor(ABC):
    """All that stands behind one version of a model."""

    @property
    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def submit(self, call: TensorCall) -> None:
        """Raises if the call is refused, and otherwise sees that it is settled."""

    @abstractmethod
    async def stop(self) -> None: ...

    def sequences(self) -> Collection[int | str]:
        """The ids of those that are live."""
        return ()

    def longest_run(self) -> float:
        """For how many seconds the oldest batch in hand has been running."""
        return 0

    def describe(self) -> dict[str, str | int]:
        return {}

    def members(self) -> Sequence[TensorModel]:
        """The models that answer for it at present."""
        return ()

    def labels_of(self, output: str) -> Sequence[str]:
        """Those that the output has from a member."""
        return ()


class Stopped(TensorExecutor):
    """Stands in for one that has stopped, so that its memory is freed."""

    state = State.STOPPED

    def submit(self, call: TensorCall) -> None:
        raise UnavailableError("The model was stopped.")

    async def stop(self) -> None:
        """It has."""
