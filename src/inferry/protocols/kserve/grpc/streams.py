"""`ModelStreamInfer`: many requests, to any models, over one stream."""

from collections import deque
from collections.abc import Callable
from functools import partial

from tritonclient.grpc import service_pb2

from inferry.core.errors import InferryError
from inferry.core.inference import NO_MORE, Answer, Response
from inferry.protocols.http import as_refusal
from inferry.protocols.kserve.grpc import messages
from inferry.protocols.kserve.service import Service


class InferenceStream:
    """A model that isn't decoupled answers in the order of its requests."""

    def __init__(
        self,
        service: Service,
        write: Callable[[bytes], object],
        end: Callable[[InferryError | None], object],
        *,
        stops_on_error: bool,
    ) -> None:
        self._service, self._write, self._end = service, write, end
        self._stops_on_error = stops_on_error
        self._open: dict[Answer, messages.Asked] = {}
        self._orders: dict[str, deque[Answer]] = {}  # by model
        self._expects_more = True

    def receive(self, content: bytes) -> None:
        identity = ""
        try:
            message = messages.decode(service_pb2.ModelInferRequest, content)
            identity = message.id
            asked = messages.parse(message, self._service)
            answer = asked.model.submit(asked.request, partial(self._send, asked))
        except Exception as error:
            self._send_error(identity, as_refusal(error), is_last=True)
            return
        self._open[answer] = asked
        if not asked.model.is_decoupled:
            self._orders.setdefault(asked.model.name, deque()).append(answer)
        answer.add_done_callback(self._on_answer)

    def half_close(self) -> None:
        self._expects_more = False
        self._end_if_finished()

    def cancel(self) -> None:
        answers, self._open = self._open, {}
        for answer in answers:
            answer.cancel()

    def _on_answer(self, answer: Answer) -> None:
        if (asked := self._open.get(answer)) is None:
            return
        line = deque([answer]) if asked.model.is_decoupled else self._orders[asked.model.name]
        while line and line[0].done() and line[0] in self._open:
            first = line.popleft()
            try:
                response = first.result()
            except InferryError as error:
                response = Response({}, error=error)
            self._send(self._open.pop(first), response)
        self._end_if_finished()

    def _end_if_finished(self) -> None:
        if not (self._expects_more or self._open):
            self._end(None)

    def _send(self, asked: messages.Asked, response: Response) -> None:
        if response is NO_MORE and not asked.wants_empty_final:
            return
        message = service_pb2.ModelStreamInferResponse()
        try:
            if response.error:
                raise response.error
            messages.render(asked, response, message.infer_response)
            message.infer_response.parameters["triton_final_response"].bool_param = response.is_last
            content = message.SerializeToString()
        except Exception as error:
            self._send_error(asked.request.id, as_refusal(error), is_last=response.is_last)
        else:
            self._write(content)

    def _send_error(self, identity: str, error: InferryError, *, is_last: bool) -> None:
        if self._stops_on_error:
            self.cancel()
            self._end(error)
            return
        message = service_pb2.ModelStreamInferResponse(error_message=str(error) or "It failed.")
        message.infer_response.id = identity
        message.infer_response.parameters["triton_final_response"].bool_param = is_last
        self._write(message.SerializeToString())
