"""What the APIs for text have in common: reading a request, running it, and streaming the answer.

Each API declares its requests as Structs, and translates to and from the one form inside.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from inferry.core.background import in_pool
from inferry.core.bodies import Body, Json
from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.generation import Sampling
from inferry.core.manager import ModelManager
from inferry.core.memory import ledger
from inferry.core.model import Capability, Model
from inferry.core.records import RequestRecord, current_record
from inferry.core.registry import Registry
from inferry.engine.loop import EngineRequest
from inferry.protocols.json_documents import read_json
from inferry.tasks.embedding import Embedding
from inferry.tasks.generation import Prompt, TextGeneration
from inferry.tasks.job import Delta, Job
from inferry.tasks.job_record import recording_job
from inferry.tasks.queueing import BatchedTask, Work
from inferry.tasks.quota import Task
from inferry.transport.asgi import EVENT_STREAM, STREAM_HEADERS, Exchange, HttpReply
from inferry.transport.routing import Route

B = TypeVar("B", bound=Body)
T = TypeVar("T", bound=Task)

# Tokenizing a body this small takes less time than handing it to a thread.
_INLINE_BYTES = 2048
# An event costs the server, and a client beside it, time that the kernels could use. So with many
# streams open, tokens share events: about 500 a second in all, or 25 for each stream.
_SECONDS_PER_EVENT, _SLOWEST_PACE = 0.002, 0.04


class Translator(ABC):
    """One request to a language model, and its answer in one API's shapes."""

    content_type: ClassVar[str] = EVENT_STREAM
    scores_prompt = False

    def __init__(self, prompts: Sequence[Prompt], sampling: Sampling, *, streams: bool) -> None:
        self.prompts, self.sampling, self.streams = prompts, sampling, streams

    @abstractmethod
    def whole(self, job: Job) -> Json:
        """The answer, unless it is streamed."""

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def update(self, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self, job: Job) -> Iterable[Json]: ...

    @abstractmethod
    def failure(self, error: InferryError) -> Json:
        """The last event of a stream that fails."""

    def encode(self, events: Iterable[Json], *, last: bool = False) -> bytes:
        """As server-sent events, named by their types."""
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (each["type"].encode(), msgspec.json.encode(each))
            for each in events
        )


@dataclass(frozen=True)
class Endpoint(Generic[B, T]):
    """One kind of request that can be posted to a path. A path may take several."""

    path: str
    summary: str
    request: type[B]
    task: type[T]  # what its model must be able to do
    # Given the model's name too, returns a `Translator`, an encoder's `Work`, or else the answer.
    prepare: Callable[[B, T, str], Any]
    example: Json | None = None
    is_light: bool = True  # a small body means little work

    def read(self, body: Json, task: T, name: str) -> Any:
        return self.prepare(self.request.read(body), task, name)


@dataclass(frozen=True)
class Api:
    name: str
    endpoints: Sequence[Endpoint[Any, Any]]
    error_json: Callable[[InferryError], Json]
    routes: Sequence[Route] = ()  # those that run no model
    find: Callable[[Registry, str], Model] = Registry.find
    keep_alive: Callable[[Json], float | None] = lambda _: None  # what a request asks, in seconds

    def refusal(self, error: InferryError) -> HttpReply:
        return HttpReply.json(self.error_json(error), error.status)


class EndpointRunner:
    def __init__(self, models: ModelManager) -> None:
        self._models = models
        self._num_streams = 0
        # One at a time, so that compiling takes one core at most, and no thread of other requests.
        self._compiler = ThreadPoolExecutor(1, "inferry-grammars")

    def routes_of(self, api: Api) -> list[Route]:
        by_path = groupby(api.endpoints, lambda each: each.path)
        posts = [Route("POST", path, partial(self._answer, api, [*own])) for path, own in by_path]
        return [replace(route, refusal=api.refusal) for route in (*posts, *api.routes)]

    async def _answer(self, api: Api, kinds: list[Endpoint[Any, Any]], exchange: Exchange) -> None:
        body = await read_object(exchange)
        names = ["model", *(x for x, own in kinds[0].request.aliases.items() if own == "model")]
        name = next((body[x] for x in names if body.get(x) is not None), None)
        name = exchange.query.get("model") if name is None else name
        kinds = [each for each in kinds if each.request.required() <= body.keys()] or kinds
        name = self._choose(api, kinds, name).name
        keep_alive = api.keep_alive(body)
        async with self._models.lease(
            name, keep_alive=keep_alive, wait=exchange.unless_left
        ) as model:
            endpoint = next((each for each in kinds if model.offer(each.task)), kinds[0])
            await self._run(endpoint, model, body, exchange)

    async def _run(
        self, endpoint: Endpoint[Any, Any], model: Model, body: Json, exchange: Exchange
    ) -> None:
        task: Task = model.require(endpoint.task)
        record = current_record.get() or RequestRecord()
        with task.quota:
            read = partial(endpoint.read, body, task, model.name)
            may_decode = isinstance(task, TextGeneration) and task.reads_pictures
            is_quick = endpoint.is_light and not may_decode and exchange.body_bytes <= _INLINE_BYTES
            answer = read() if is_quick else await exchange.unless_left(in_pool(read))
            if isinstance(answer, Work):
                assert isinstance(task, BatchedTask)
                record.input_tokens = answer.num_tokens
                record.operation = "embeddings" if isinstance(task, Embedding) else ""
                priority = _priority(exchange, body.get("priority") or 0)  # `read` has checked it
                with ledger().holding(answer.held_bytes):
                    answer = await exchange.unless_left(task.arun_admitted(answer, priority))
            elif isinstance(answer, Translator):
                record.operation = "text_completion" if "prompt" in body else "chat"
                await self._compile(exchange, answer.prompts[0])
        if isinstance(answer, Translator):
            with ledger().holding(sum(prompt.held_bytes for prompt in answer.prompts)):
                await self._generate(exchange, model, answer, record)
        else:
            await exchange.respond_json(answer)

    def _choose(self, api: Api, kinds: list[Endpoint[Any, Any]], name: object) -> Model:
        if isinstance(name, str):
            return api.find(self._models, name)
        able = (each for each in kinds if any(model.offer(each.task) for model in self._models))
        return model_named(self._models, name, next(able, kinds[0]).task)

    async def _compile(self, exchange: Exchange, prompt: Prompt) -> None:
        if (grammar := prompt.form.grammar) and not grammar.is_compiled:
            await exchange.unless_left(asyncio.wrap_future(self._compiler.submit(grammar.compile)))

    async def _generate(
        self, exchange: Exchange, model: Model, translator: Translator, record: RequestRecord
    ) -> None:
        generation = model.require(TextGeneration)
        prompts, sampling = translator.prompts, translator.sampling
        request = EngineRequest(_priority(exchange, sampling.priority))
        job = generation.start(
            prompts,
            sampling,
            streams=translator.streams,
            scores_prompt=translator.scores_prompt,
            request=request,
        )
        recording = recording_job(job, request, generation, prompts, sampling)
        with job, recording, exchange.on_leaving(job.fail):
            if translator.streams:
                await self._stream(exchange, job, translator, record)
                return
            await job.aresult()
            if sampling.logprobs is None:
                answer = translator.whole(job)
            else:  # that is a lot of JSON to build
                answer = await asyncio.to_thread(translator.whole, job)
            record.response_id = _response_id(answer)
            await exchange.respond_json(answer)

    async def _stream(
        self, exchange: Exchange, job: Job, translator: Translator, record: RequestRecord
    ) -> None:
        def noting_id(events: Iterable[Json]) -> Iterator[Json]:
            for event in events:  # one at a time, since a translator may change what it has given
                record.response_id = record.response_id or _response_id(event)
                yield event

        async def send(events: Iterable[Json], *, last: bool = False) -> None:
            await exchange.write(translator.encode(noting_id(events), last=last), last=last)

        exchange.failure_event = lambda error: translator.encode([translator.failure(error)])
        await exchange.begin(200, translator.content_type, STREAM_HEADERS)
        await send(translator.opening())
        self._num_streams += 1
        try:
            async for deltas in job:
                job.pace = min((self._num_streams - 1) * _SECONDS_PER_EVENT, _SLOWEST_PACE)
                await send(x for each in deltas for x in translator.update(each))
        finally:
            self._num_streams -= 1
        await send(translator.closing(job), last=True)


def _response_id(event: Json) -> str:
    """Anthropic's and the Responses' first events have the answer inside them. Ollama has no id."""
    answers = (event, event.get("message"), event.get("response"))
    return next((each["id"] for each in answers if isinstance(each, dict) and "id" in each), "")


def _priority(exchange: Exchange, asked: int) -> int:
    """A request that came as a file yields to those that someone is waiting for."""
    return asked + 1 if exchange.is_background else asked


def model_named(models: Registry, name: object, task: type[Capability] = Capability) -> Model:
    """The only model that can do the task needn't be named."""
    if isinstance(name, str):
        return models.find(name)
    # One that is still loading may turn out to be able.
    able = [model for model in models if model.offer(task) or not model.capabilities]
    candidates = able or list(models)
    if name is None and sum(not each.parent for each in candidates) == 1:
        return candidates[0]
    if not able and candidates:
        raise InvalidRequestError(f"No model here can {task.action}.", param="model")
    names = ", ".join(model.name for model in candidates)
    raise InvalidRequestError(f"model must be one of {names}, not {quote(name)}.", param="model")


async def read_object(exchange: Exchange) -> Json:
    body = await read_json(exchange)
    if not isinstance(body, dict):
        raise InvalidRequestError(f"The body must be a JSON object, not {quote(body)}.")
    return body
