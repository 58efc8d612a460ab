"""`ModelStreamInfer`: many requests, to any models, over one stream."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from inferry.core import limits
from inferry.core.errors import InferryError, QueueFullError
from inferry.core.inference import NO_MORE, Answer, Response
from inferry.core.records import RequestRecord
from inferry.core.tensors import Buffer
from inferry.protocols.kserve.grpc import messages
from inferry.protocols.kserve.grpc.decoding import field_head
from inferry.protocols.kserve.service import Service
from inferry.repository import protos
from inferry.transport.asgi import as_refusal
from inferry.transport.grpc import CANCELLED, end_record, status_of

_INFER_RESPONSE = 2  # its number in a ModelStreamInferResponse


class _PendingRequest:
    """One request of the stream."""

    id = ""
    parsed: messages.ParsedMessage
    answer: Answer | None = None
    last: Response | None = None
    status = 0  # gRPC's

    def __init__(self, record: RequestRecord) -> None:
        self.record = record

    def note_error(self, error: InferryError) -> None:
        self.record.note_error(error)
        self.status = self.status or status_of(error)

    def end(self) -> None:
        end_record(self.record, self.status)


class InferenceStream:
    """Requests that get one response or one error get it in their order.

    tritonclient doesn't show which request an error is for, so its users count.
    """

    def __init__(
        self,
        service: Service,
        write: Callable[[list[Buffer]], object],
        end: Callable[[InferryError | None], object],
        *,
        stops_on_error: bool,
    ) -> None:
        self._service, self._write, self._end = service, write, end
        self._stops_on_error = stops_on_error
        self._in_order: OrderedDict[_PendingRequest, None] = OrderedDict()
        self._streaming: set[_PendingRequest] = set()
        self._expects_more = True

    def receive(self, content: Buffer, record: RequestRecord) -> None:
        pending, count = _PendingRequest(record), len(self._in_order)
        self._in_order[pending] = None
        if count >= limits.GRPC_STREAM_REQUESTS:
            full = QueueFullError(f"{count} requests of the stream are unanswered.")
            pending.note_error(full)
            self._stop(full)
            return
        try:
            message, raw = messages.decode_request(content, self._service)
            pending.id = message.id
            submit = partial(self._submit, pending, message, raw)
            pending.answer = self._service.when_loaded(message.model_name, len(content), submit)
        except Exception as error:
            self._finish(pending, Response({}, error=as_refusal(error)))
            return
        pending.answer.add_done_callback(partial(self._on_answer, pending))

    def _submit(self, pending: _PendingRequest, message: Any, raw: Sequence[Buffer]) -> Answer:
        pending.parsed = parsed = messages.parse(message, raw, self._service)
        answer = parsed.model.submit(parsed.request, partial(self._on_part, pending))
        if parsed.model.is_decoupled:
            self._start_streaming(pending)
        return answer

    def half_close(self) -> None:
        self._expects_more = False
        self._advance()

    def cancel(self) -> None:
        for pending in (*self._in_order, *self._streaming):
            if pending.answer:
                pending.answer.cancel()
            pending.status = pending.status or CANCELLED
            pending.end()
        self._in_order.clear()
        self._streaming.clear()

    def _start_streaming(self, pending: _PendingRequest) -> None:
        if pending in self._in_order:
            del self._in_order[pending]
            self._streaming.add(pending)
            self._advance()

    def _on_part(self, pending: _PendingRequest, response: Response) -> None:
        self._start_streaming(pending)
        self._send(pending, response)

    def _on_answer(self, pending: _PendingRequest, answer: Answer) -> None:
        if not answer.cancelled():
            try:
                self._finish(pending, answer.result())
            except InferryError as error:
                self._finish(pending, Response({}, error=as_refusal(error)))

    def _finish(self, pending: _PendingRequest, last: Response) -> None:
        pending.last, pending.answer = last, None
        if pending in self._streaming:
            self._streaming.remove(pending)
            self._send(pending, last)
            pending.end()
        self._advance()

    def _advance(self) -> None:
        while self._in_order and (last := next(iter(self._in_order)).last):
            pending, _ = self._in_order.popitem(last=False)
            self._send(pending, last)
            pending.end()
        if not (self._expects_more or self._in_order or self._streaming):
            self._end(None)

    def _send(self, pending: _PendingRequest, response: Response) -> None:
        if response is NO_MORE and not pending.parsed.wants_empty_final:
            return
        error, head = response.error, b""
        try:
            if error is None:
                parts = messages.encode(pending.parsed, response)
        except Exception as failure:
            error = as_refusal(failure)
        if error:
            pending.note_error(error)
            if self._stops_on_error:
                self._stop(error)
                return
            message = protos.ModelStreamInferResponse(error_message=str(error) or "It failed.")
            head = message.SerializeToString()
            parts = [protos.ModelInferResponse(id=pending.id).SerializeToString()]
        finality = _finality(response.is_last)
        head += field_head(_INFER_RESPONSE, sum(map(len, parts)) + len(finality))
        self._write([b"".join((head, parts[0], finality)), *parts[1:]])

    def _stop(self, error: InferryError) -> None:
        self.cancel()
        self._end(error)


@cache
def _finality(is_last: bool) -> bytes:
    message = protos.ModelInferResponse()
    message.parameters["triton_final_response"].bool_param = is_last
    return bytes(message.SerializeToString())
