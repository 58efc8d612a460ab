"""`POST /v2/models/NAME/infer`. It works by callbacks, so that it needs no task of its own."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.inference import Answer, Response, TensorModel
from inferry.core.memory import ledger
from inferry.core.records import note_error
from inferry.protocols.kserve import bodies
from inferry.protocols.kserve.service import Service
from inferry.transport.asgi import INLINE_BYTES, Cancel, HttpReply, as_refusal, by_size
from inferry.transport.compression import accepted_encoding, compress

_LENGTH_HEADER = b"inference-header-content-length"
# A smaller body fits in one packet as it is.
_COMPRESSED_BYTES = 1024

OnReply = Callable[[HttpReply], object]


def refusal(error: InferryError) -> HttpReply:
    """As Triton does, this gives 503 for a full queue and for a timeout."""
    status = 503 if error.status in (429, 504) else error.status
    return HttpReply.json({"error": str(error)}, status)


class Inference:
    """Answers the requests that have this path and these headers."""

    def __init__(
        self,
        service: Service,
        name: str,
        version: str,
        headers: Mapping[bytes, bytes],
        *,
        is_counted: bool = False,
    ) -> None:
        """`is_counted` says that the ledger has their bodies already."""
        self._is_counted = is_counted
        self._service, self._name, self._version = service, name, version
        self._length = headers.get(_LENGTH_HEADER)
        self._encoding = accepted_encoding(headers.get(b"accept-encoding", b""))

    def __call__(self, body: bytes, on_reply: OnReply) -> Cancel | None:
        try:
            is_at_hand = self._service.models.is_at_hand(self._name)
            json_bytes = None if self._length is None else _read_length(self._length)
            if not is_at_hand or (len(body) if json_bytes is None else json_bytes) > INLINE_BYTES:
                work = asyncio.create_task(self._answer_slowly(body, json_bytes))
                work.add_done_callback(partial(_pass_on, on_reply))
                return work.cancel
            model = self._service.model(self._name, self._version)
            parsed = bodies.parse(model, body, json_bytes, self._service.memory)
            answer = model.submit(parsed.request)
        except Exception as error:
            on_reply(_failure(error))
            return None
        answer.add_done_callback(partial(self._reply, parsed, on_reply))
        return answer.cancel

    async def _answer_slowly(self, body: bytes, json_bytes: int | None) -> HttpReply:
        """For a large body, or a model that has to be loaded."""
        with ledger().holding(0 if self._is_counted else len(body)):
            async with self._service.models.lease(self._name, self._version) as leased:
                model, memory = leased.require(TensorModel), self._service.memory
                parsed = await by_size(len(body), bodies.parse, model, body, json_bytes, memory)
                response = await model.submit(parsed.request)
        return await asyncio.to_thread(self._finished, parsed, response)

    def _reply(self, parsed: bodies.ParsedBody, on_reply: OnReply, answer: Answer) -> None:
        if answer.cancelled():
            return
        try:
            response = answer.result()
            if bodies.is_slow_to_render(parsed, response):
                _in_thread(on_reply, partial(self._finished, parsed, response))
                return
            reply = _rendered(parsed, response)
        except Exception as error:
            on_reply(_failure(error))
            return
        if self._encoding and len(reply.body) >= _COMPRESSED_BYTES:
            _in_thread(on_reply, partial(self._compressed, reply))
        else:
            on_reply(reply)

    def _finished(self, parsed: bodies.ParsedBody, response: Response) -> HttpReply:
        return self._compressed(_rendered(parsed, response))

    def _compressed(self, reply: HttpReply) -> HttpReply:
        if not self._encoding or len(reply.body) < _COMPRESSED_BYTES:
            return reply
        headers = [*reply.headers, (b"content-encoding", self._encoding)]
        return reply._replace(body=compress(reply.body, self._encoding), headers=headers)


def _read_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18:
        raise InvalidRequestError(
            f"Inference-Header-Content-Length is {quote(header)[1:]}, which is no length."
        )
    return int(header)


def _failure(error: Exception) -> HttpReply:
    note_error(told := as_refusal(error))
    return refusal(told)


def _rendered(parsed: bodies.ParsedBody, response: Response) -> HttpReply:
    body, json_bytes = bodies.render(parsed, response)
    if json_bytes is None:
        return HttpReply(200, body, "application/json", [])
    return HttpReply(200, body, "application/octet-stream", [(_LENGTH_HEADER, b"%d" % json_bytes)])


def _in_thread(on_reply: OnReply, make: Callable[[], HttpReply]) -> None:
    work = asyncio.get_running_loop().run_in_executor(None, make)
    work.add_done_callback(partial(_pass_on, on_reply))


def _pass_on(on_reply: OnReply, work: asyncio.Future[HttpReply]) -> None:
    if not work.cancelled():
        error = work.exception()
        on_reply(_failure(error) if isinstance(error, Exception) else work.result())
