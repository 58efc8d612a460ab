"""What is asked of a model that takes and gives tensors, and what it answers."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferry.core import limits
from inferry.core.errors import InferryError, InvalidRequestError, QueueFullError, quote
from inferry.core.model import Capability
from inferry.core.statistics import Statistics
from inferry.core.tensors import Tensors, TensorSpec, size_in_bytes


@dataclass(slots=True)
class Request:
    inputs: Tensors
    outputs: Sequence[str] = ()  # naming none asks for all
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    priority: int = 0  # 1 is the highest, and 0 takes the model's default
    timeout_us: int = 0  # for its time in the queue
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    prefers_pieces: bool = False  # of a model that can answer either whole or bit by bit


class Response(NamedTuple):
    outputs: Tensors
    parameters: Mapping[str, Any] = {}
    error: InferryError | None = None  # one that doesn't end its stream
    is_last: bool = True


# The end of a stream whose responses have all been given already.
NO_MORE = Response({})

Sink = Callable[[Response], None]
Answer = asyncio.Future[Response]


class TensorModel(Capability):
    """Its methods are called on the server's event loop."""

    action = "take tensors"

    name: str
    version: str
    platform: str
    backend: str
    signature_name: str | None  # the one that was loaded, of a file that has several
    inputs: Mapping[str, TensorSpec]  # their shapes include the batch dimension
    outputs: Mapping[str, TensorSpec]
    scalar_outputs: Collection[str]  # these have no axis, and were given one of size 1
    max_batch_size: int  # 0 if it has no batch dimension
    is_decoupled: bool  # it gives a request any number of responses
    statistics: Statistics

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Its completed configuration, as Triton spells it in JSON. It is for KServe's routes."""

    @abstractmethod
    def labels_of(self, output: str) -> Sequence[str]:
        """The names of its classes, if it has any."""

    @abstractmethod
    def submit(self, request: Request, sink: Sink | None = None) -> Answer:
        """The last response. Any before it go to `sink`. Cancelling withdraws the request."""

    def other_signatures(self) -> Mapping[str, "TensorModel"]:
        """Those of its file that weren't the one loaded, by name."""
        return {}

    def input_named(self, name: str) -> TensorSpec:
        return self.inputs.get(name) or _refuse_name(self.name, "input", name, self.inputs)

    def output_named(self, name: str) -> TensorSpec:
        return self.outputs.get(name) or _refuse_name(self.name, "output", name, self.outputs)

    def stream(self, request: Request) -> "Stream":
        return Stream(self, request)

    async def sole_response(self, request: Request) -> Response:
        """For a protocol that has no streams. A decoupled model may give one too."""
        responses = []
        with self.stream(request) as stream:
            async for response in stream:
                if response.error:
                    raise response.error
                responses += [] if response is NO_MORE else [response]
                if len(responses) > 1:
                    break
        if len(responses) != 1:
            count = "several responses" if responses else "no response"
            raise InvalidRequestError(
                f"The model {quote(self.name)} gave {count}. Use generate_stream, under /v2."
            )
        return responses[0]


class Stream:
    """A request's responses. Leaving its `with` block withdraws what is unfinished."""

    _RESPONSE_BYTES = 1024  # what a response costs to hold, besides its tensors

    def __init__(self, model: TensorModel, request: Request) -> None:
        self._unread: deque[tuple[Response, int]] = deque()
        self._unread_bytes = 0
        self._failure: BaseException | None = None
        self._news = asyncio.Event()
        self._answer = model.submit(request, self._put)
        self._answer.add_done_callback(lambda _: self._news.set())

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self._answer.cancel()

    def fail(self, error: BaseException) -> None:
        """Withdraws the request, and makes the reader raise."""
        if self._answer.cancel():
            self._failure = error

    async def __aiter__(self) -> AsyncGenerator[Response, None]:
        """The last one may be `NO_MORE`."""
        while self._unread or not self._answer.done():
            if self._unread:
                response, size = self._unread.popleft()
                self._unread_bytes -= size
                yield response
            else:
                self._news.clear()
                await self._news.wait()
        if self._failure:
            raise self._failure
        yield self._answer.result()

    def _put(self, response: Response) -> None:
        if self._unread_bytes > limits.UNREAD_BYTES:
            self._unread.clear()
            self.fail(QueueFullError(f"Over {limits.UNREAD_BYTES} bytes of responses lay unread."))
        elif not self._failure:
            size = size_in_bytes(response.outputs) + self._RESPONSE_BYTES
            self._unread.append((response, size))
            self._unread_bytes += size
            self._news.set()


def _refuse_name(model: str, role: str, name: str, known: Mapping[str, TensorSpec]) -> TensorSpec:
    raise InvalidRequestError(
        f"The model {quote(model)} has no {role} {quote(name)}. It has: {', '.join(known)}.",
        param=name,
    )
