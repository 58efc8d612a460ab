"""`ModelStreamInfer`: many requests, to any models, over one stream."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from inferry.core import limits
from inferry.core.errors import InferryError, QueueFullError
from inferry.core.inference import NO_MORE, Answer, Response
from inferry.core.tensors import Buffer
from inferry.protocols.kserve.grpc import messages
from inferry.protocols.kserve.grpc.decoding import delimited
from inferry.protocols.kserve.service import Service
from inferry.repository import protos
from inferry.transport.asgi import as_refusal

_INFER_RESPONSE = 2  # its number in a ModelStreamInferResponse


class _Turn:
    """One request of the stream."""

    id = ""
    parsed: messages.ParsedMessage
    answer: Answer | None = None
    last: Response | None = None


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
        self._line: OrderedDict[_Turn, None] = OrderedDict()
        self._streaming: set[_Turn] = set()
        self._expects_more = True

    def receive(self, content: Buffer) -> None:
        if len(self._line) >= limits.GRPC_STREAM_REQUESTS:
            self._stop(QueueFullError(f"{len(self._line)} requests of the stream are unanswered."))
            return
        turn = _Turn()
        self._line[turn] = None
        try:
            message, raw = messages.decode_request(content, self._service)
            turn.id = message.id
            submit = partial(self._submit, turn, message, raw)
            turn.answer = self._service.when_loaded(message.model_name, len(content), submit)
        except Exception as error:
            self._finish(turn, Response({}, error=as_refusal(error)))
            return
        turn.answer.add_done_callback(partial(self._on_answer, turn))

    def _submit(self, turn: _Turn, message: Any, raw: Sequence[Buffer]) -> Answer:
        turn.parsed = parsed = messages.parse(message, raw, self._service)
        answer = parsed.model.submit(parsed.request, partial(self._on_part, turn))
        if parsed.model.is_decoupled:
            self._leave_line(turn)
        return answer

    def half_close(self) -> None:
        self._expects_more = False
        self._advance()

    def cancel(self) -> None:
        for turn in (*self._line, *self._streaming):
            if turn.answer:
                turn.answer.cancel()
        self._line.clear()
        self._streaming.clear()

    def _leave_line(self, turn: _Turn) -> None:
        if turn in self._line:
            del self._line[turn]
            self._streaming.add(turn)
            self._advance()

    def _on_part(self, turn: _Turn, response: Response) -> None:
        self._leave_line(turn)
        self._send(turn, response)

    def _on_answer(self, turn: _Turn, answer: Answer) -> None:
        if not answer.cancelled():
            try:
                self._finish(turn, answer.result())
            except InferryError as error:
                self._finish(turn, Response({}, error=as_refusal(error)))

    def _finish(self, turn: _Turn, last: Response) -> None:
        turn.last, turn.answer = last, None
        if turn in self._streaming:
            self._streaming.remove(turn)
            self._send(turn, last)
        self._advance()

    def _advance(self) -> None:
        while self._line and (last := next(iter(self._line)).last):
            self._send(self._line.popitem(last=False)[0], last)
        if not (self._expects_more or self._line or self._streaming):
            self._end(None)

    def _send(self, turn: _Turn, response: Response) -> None:
        if response is NO_MORE and not turn.parsed.wants_empty_final:
            return
        message, error = protos.ModelStreamInferResponse(), response.error
        tail: list[Buffer] = []
        try:
            if error is None:
                tail = messages.render(turn.parsed, response, message.infer_response)
        except Exception as failure:
            message, error = protos.ModelStreamInferResponse(), as_refusal(failure)
        if error and self._stops_on_error:
            self._stop(error)
            return
        if error:
            message.error_message, message.infer_response.id = str(error) or "It failed.", turn.id
        message.infer_response.parameters["triton_final_response"].bool_param = response.is_last
        # A message field that comes twice is merged, so large outputs can follow by themselves.
        head = message.SerializeToString()
        self._write([head, *delimited(_INFER_RESPONSE, tail)] if tail else [head])

    def _stop(self, error: InferryError) -> None:
        self.cancel()
        self._end(error)
