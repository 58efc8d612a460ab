"""The requests that a model gets and makes, and their responses."""

import asyncio
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from queue import SimpleQueue
from typing import Any, TypeAlias

from inferry.repository.python import wire
from inferry.repository.python.worker.server import TritonModelException, plain_text, server
from inferry.repository.python.worker.tensors import Tensor

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1

Parameters: TypeAlias = Mapping[str, Any] | str | None  # the string is JSON

_Code = Enum(
    "_Code",
    "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED",
)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = list(_Code)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = list(_Code)[4:]

    def __init__(self, message: object, code: _Code = _Code.INTERNAL) -> None:
        self._message, self._code = str(message).encode(errors="replace").decode(), code

    def message(self) -> str:
        return self._message

    def code(self) -> _Code:
        return self._code


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | str | None = None,
        parameters: Parameters = None,
    ) -> None:
        self._tensors = _tensors(output_tensors or (), "output_tensors")
        is_plain = error is not None and not isinstance(error, TritonError)
        self._error: Any = TritonError(error) if is_plain else error
        self._parameters = _parameters(parameters) if parameters else {}

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error  # type: ignore[no-any-return]

    def parameters(self) -> dict[str, Any]:
        return self._parameters


class ResponseSender:
    """If the model lets go of one that is unfinished, the request is ended for it."""

    def __init__(self, number: int, outputs: list[str]) -> None:
        self._number, self._outputs = number, outputs
        self.is_finished = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_last = bool(flags & TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if self.is_finished:
            if response is None and not server.is_decoupled:
                return
            raise TritonModelException("This request's last response has been sent already.")
        if response is None and not (is_last and server.is_decoupled):
            raise TritonModelException("send needs a response, unless it ends a decoupled request.")
        if response is None:
            reply = wire.PackedReply(self._number)
        else:
            reply = _reply(self._number, response, self._outputs)
            reply = reply._replace(is_last=is_last or not server.is_decoupled)
        self.is_finished = reply.is_last
        server.send(reply)

    def is_cancelled(self) -> bool:
        return server.is_cancelled(self._number)

    def fail(self, message: str) -> None:
        if not self.is_finished:
            self.send(InferenceResponse(error=message), TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def __del__(self) -> None:
        if not self.is_finished:
            lapse = "The model let go of a request without sending its final response."
            error = None if server.is_decoupled else (lapse, "INTERNAL")
            server.send_later(wire.PackedReply(self._number, error=error))
            if not self.is_cancelled():
                server.send_later(wire.Ask(0, "log", [logging.DEBUG, lapse]))


class InferenceRequest:
    _sender: ResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: object = None,
        trace: object = None,
        parameters: Parameters = None,
    ) -> None:
        self._inputs = _tensors(inputs, "inputs")
        self._model = str(model_name), str(model_version) if int(model_version) >= 0 else ""
        self._wire = wire.PackedRequest(
            0,
            [],
            list(map(str, requested_output_names)),
            str(request_id),
            _parameters(parameters),
            plain_text(correlation_id) if isinstance(correlation_id, str) else int(correlation_id),
            int(flags),
            int(timeout),
        )

    @classmethod
    def received(cls, sent: wire.PackedRequest) -> "InferenceRequest":
        request = cls.__new__(cls)
        request._inputs = list(map(Tensor.received, sent.inputs))
        request._wire = sent
        if server.is_decoupled:
            request.get_response_sender()
        return request

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._wire.id

    def correlation_id(self) -> int | str:
        return self._wire.sequence_id

    def flags(self) -> int:
        return self._wire.flags

    def set_flags(self, flags: int) -> None:
        self._wire = self._wire._replace(flags=int(flags))

    def set_release_flags(self, flags: int) -> None:
        if flags != 1:
            raise TritonModelException("Requests can't be rescheduled. Make the model decoupled.")

    def timeout(self) -> int:
        return self._wire.timeout_us

    def requested_output_names(self) -> list[str]:
        return list(self._wire.outputs)

    def parameters(self) -> str:
        return json.dumps(self._wire.parameters, separators=(",", ":"), ensure_ascii=False)

    def trace(self) -> "_Trace":
        return _Trace()

    def is_cancelled(self) -> bool:
        return server.is_cancelled(self._wire.number)

    def get_response_sender(self) -> ResponseSender:
        self._sender = self._sender or ResponseSender(self._wire.number, self._wire.outputs)
        return self._sender

    @property
    def has_sender(self) -> bool:
        return self._sender is not None

    def conclude(self, response: InferenceResponse) -> wire.PackedReply:
        reply = _reply(self._wire.number, response, self._wire.outputs)
        if self._sender:
            self._sender.is_finished = True
        return reply

    def exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        responses = self._send(decoupled)
        return responses if decoupled else next(responses)

    async def async_exec(self, decoupled: bool = False) -> "InferenceResponse | ResponseIterator":
        if decoupled:
            return self._send(streams=True)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[wire.PackedReply] = loop.create_future()

        def resolve(reply: wire.PackedReply) -> None:
            if not answer.done():
                answer.set_result(reply)

        number = server.listen(lambda reply: loop.call_soon_threadsafe(resolve, reply))
        try:
            server.send(self._call(number, streams=False))
            return _response(await answer)
        finally:
            server.stop_listening(number)

    def _send(self, streams: bool) -> "ResponseIterator":
        responses = ResponseIterator()
        server.send(self._call(responses.number, streams=streams))
        return responses

    def _call(self, number: int, *, streams: bool) -> wire.Infer:
        inputs = [each.packed() for each in self._inputs]
        request = self._wire._replace(number=number, inputs=inputs)
        return wire.Infer(*self._model, bool(streams), request)


class ResponseIterator(Iterator[InferenceResponse]):
    """As in Triton, a stream that is ended by a flag alone ends with an empty response."""

    def __init__(self) -> None:
        self._replies: SimpleQueue[wire.PackedReply] = SimpleQueue()
        self._has_ended = False
        self.number = server.listen(self._replies.put)

    def __next__(self) -> InferenceResponse:
        if self._has_ended:
            raise StopIteration
        reply = self._replies.get()
        self._has_ended = reply.is_last
        return _response(reply)

    def cancel(self) -> None:
        server.stop_listening(self.number)
        self._replies.put(wire.PackedReply(self.number, error=("It was cancelled.", "CANCELLED")))

    def __del__(self) -> None:
        server.stop_listening(self.number)


class _Trace:
    def get_context(self, mode: str = "") -> None:
        """Tracing is off."""


def _tensors(tensors: Iterable[Tensor], role: str) -> list[Tensor]:
    tensors = list(tensors)
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TritonModelException(f"{role} must hold Tensors, not {type(each).__name__}.")
    return tensors


def _parameters(given: Parameters) -> dict[str, Any]:
    parameters = dict(json.loads(given or "{}") if isinstance(given, str) else given or {})
    for name, value in parameters.items():
        fits = type(value) in (str, bool, float) or (type(value) is int and abs(value) < 2**63)
        if not (fits and isinstance(name, str)):
            raise TritonModelException(f"The parameter {name!r} must be a str, bool, int or float.")
    return {plain_text(k): plain_text(v) if type(v) is str else v for k, v in parameters.items()}


def _reply(number: int, response: InferenceResponse, wanted: list[str]) -> wire.PackedReply:
    if error := response.error():
        return wire.PackedReply(number, error=(error.message(), error.code().name))
    outputs = [each.packed() for each in response.output_tensors() if each.name() in wanted]
    parameters = response.parameters()  # which the model may have changed since
    return wire.PackedReply(number, outputs, parameters and _parameters(parameters))


def _response(reply: wire.PackedReply) -> InferenceResponse:
    tensors = list(map(Tensor.received, reply.outputs or ()))
    error = TritonError(reply.error[0], _Code[reply.error[1]]) if reply.error else None
    return InferenceResponse(tensors, error, reply.parameters)
