"""`POST /v2/models/NAME/infer`. It works by callbacks, so that it needs no task of its own."""

import asyncio
import gzip
import re
import zlib
from collections.abc import Callable, Mapping
from functools import partial

from inferry.core.errors import (
    InferryError,
    InvalidRequestError,
    TooLargeError,
    UnsupportedError,
    quote,
)
from inferry.core.inference import Answer
from inferry.protocols.http import Cancel, Reply, as_refusal
from inferry.protocols.kserve import bodies
from inferry.protocols.kserve.service import Service

_LENGTH_HEADER = b"inference-header-content-length"
_ACCEPTED = re.compile(rb"\b(gzip|deflate)\b(?!\s*;\s*q=0(?![.0]*[1-9]))")
# A smaller body fits in one packet as it is.
_COMPRESSED_BYTES = 1024


def refusal(error: InferryError) -> Reply:
    """As Triton does, this gives 503 for a full queue and for a timeout."""
    status = 503 if error.status in (429, 504) else error.status
    return Reply.json({"error": str(error)}, status)


class Inference:
    """Answers the requests that have this path and these headers."""

    def __init__(
        self, service: Service, name: str, version: str, headers: Mapping[bytes, bytes]
    ) -> None:
        self._service, self._name, self._version = service, name, version
        self._length = headers.get(_LENGTH_HEADER)
        accepted = _ACCEPTED.search(headers.get(b"accept-encoding", b"").lower())
        self._encoding = accepted[1] if accepted else None

    def __call__(self, body: bytes, on_reply: Callable[[Reply], object]) -> Cancel | None:
        try:
            model = self._service.model(self._name, self._version)
            asked = bodies.parse(model, body, self._json_bytes(), self._service.memory)
            answer = model.submit(asked.request)
        except Exception as error:
            on_reply(refusal(as_refusal(error)))
            return None
        answer.add_done_callback(partial(self._reply, asked, on_reply))
        return answer.cancel

    def _json_bytes(self) -> int | None:
        if self._length is None:
            return None
        if not self._length.isdigit() or len(self._length) > 18:
            raise InvalidRequestError(
                f"Inference-Header-Content-Length is {quote(self._length)[1:]}, which is no length."
            )
        return int(self._length)

    def _reply(
        self, asked: bodies.Asked, on_reply: Callable[[Reply], object], answer: Answer
    ) -> None:
        if answer.cancelled():
            return
        try:
            body, json_bytes = bodies.render(asked, answer.result())
        except Exception as error:
            on_reply(refusal(as_refusal(error)))
            return
        if json_bytes is None:
            reply = Reply(200, body, "application/json", [])
        else:
            headers = [(_LENGTH_HEADER, b"%d" % json_bytes)]
            reply = Reply(200, body, "application/octet-stream", headers)
        if self._encoding and len(body) >= _COMPRESSED_BYTES:
            work = asyncio.get_running_loop().run_in_executor(
                None, _compress, reply, self._encoding
            )
            work.add_done_callback(lambda _: on_reply(work.result()))
        else:
            on_reply(reply)


def _compress(reply: Reply, encoding: bytes) -> Reply:
    body = gzip.compress(reply.body, 1) if encoding == b"gzip" else zlib.compress(reply.body, 1)
    return reply._replace(body=body, headers=[*reply.headers, (b"content-encoding", encoding)])


def inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"deflate"):
        raise UnsupportedError(f"The encoding is {quote(encoding)[1:]}. Use gzip or deflate.")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which reads either header
    try:
        inflated = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequestError(f"The body isn't {encoding.decode()} data: {error}.") from None
    if len(inflated) > limit:
        raise TooLargeError(f"The body inflates to more than the limit of {limit} bytes.")
    if not stream.eof or stream.unused_data:
        raise InvalidRequestError(f"The body isn't one whole {encoding.decode()} stream.")
    return inflated
