"""Taking OpenAI's requests to a model, and its answers back."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import msgspec

from inferry.core.child import in_pool
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.model import Model, Registry
from inferry.protocols.http import EVENT_STREAM, STREAM_HEADERS, Exchange, Route
from inferry.protocols.openai.encoders import ENDPOINTS, Endpoint, answer
from inferry.protocols.openai.parsing import Call, parse_chat, parse_completion
from inferry.protocols.openai.replies import ChatReply, CompletionReply, Json, Reply
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job import Job

T = TypeVar("T")

# Tokenizing a body this small takes less time than handing it to a thread.
_INLINE_BYTES = 2048
# An event costs the server, and a client beside it, time that the kernels could use. So with many
# streams open, tokens share events: about 500 a second in all, or 25 for each stream.
_SECONDS_PER_EVENT, _SLOWEST_PACE = 0.002, 0.04


def server_sent(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


class OpenAIProtocol:
    def __init__(self, models: Registry, note_first_token: Callable[[str, float], None]) -> None:
        self._models = models
        self._note_first_token = note_first_token
        self._num_streams = 0
        self.routes = [
            Route("POST", "/v1/chat/completions", partial(self._generate, parse_chat, ChatReply)),
            Route(
                "POST",
                "/v1/completions",
                partial(self._generate, parse_completion, CompletionReply),
            ),
            *(Route("POST", each.path, partial(self._encode, each)) for each in ENDPOINTS),
            Route("GET", "/v1/models", self._list_models),
        ]

    @staticmethod
    def example(model: Model) -> tuple[str, Json] | None:
        """A route that the model answers, and what to send there."""
        task = model.capabilities[0]
        for endpoint in ENDPOINTS:
            if isinstance(task, endpoint.task):
                return endpoint.path, {"model": model.name, **endpoint.example}
        if not isinstance(task, TextGeneration):
            return None
        request = {"model": model.name, "max_tokens": 40, "temperature": 0}
        if task.can_chat:
            question = {"role": "user", "content": "What is a ferry?"}
            return "/v1/chat/completions", {**request, "messages": [question]}
        return "/v1/completions", {**request, "prompt": "A ferry is"}

    async def _list_models(self, exchange: Exchange) -> None:
        await exchange.respond_json({"object": "list", "data": list(map(model_card, self._models))})

    async def _encode(self, endpoint: Endpoint, exchange: Exchange) -> None:
        body = await _read_object(exchange)
        model = model_named(self._models, body.get("model"))
        task = model.require(endpoint.task)
        with task.quota:
            work = await _parsed(exchange, partial(endpoint.read, body, task))
            result = await exchange.unless_left(task.arun_admitted(work))
        await answer(exchange, result, work, model.name)

    async def _generate(
        self,
        parse: Callable[[dict[str, Any], TextGeneration], Call],
        reply_type: type[Reply],
        exchange: Exchange,
    ) -> None:
        body = await _read_object(exchange)
        arrived = time.perf_counter()
        model = model_named(self._models, body.get("model"))
        generation = model.require(TextGeneration)
        with generation.quota:
            call = await _parsed(exchange, partial(parse, body, generation))
        reply = reply_type(model.name, call, generation.tokenizer)
        scores = call.sampling.logprobs is not None
        job = generation.start(
            call.prompts,
            call.sampling,
            streams=call.streams,
            is_chat=reply_type is ChatReply,
            scores_prompt=scores and call.echoes is not None,
        )
        with job, exchange.on_leaving(job.fail):
            if call.streams:
                await self._stream(exchange, job, reply, model, arrived)
            elif scores:  # that is a lot of JSON to build
                completions = await job.aresult()
                await exchange.respond_json(await asyncio.to_thread(reply.whole, completions))
            else:
                await exchange.respond_json(reply.whole(await job.aresult()))

    async def _stream(
        self, exchange: Exchange, job: Job, reply: Reply, model: Model, arrived: float
    ) -> None:
        await exchange.begin(200, EVENT_STREAM, STREAM_HEADERS)
        await exchange.write(server_sent(reply.opening_chunks()))
        first = True
        self._num_streams += 1
        try:
            async for deltas in job:
                job.pace = min((self._num_streams - 1) * _SECONDS_PER_EVENT, _SLOWEST_PACE)
                await exchange.write(server_sent(map(reply.chunk, deltas)))
                if first:
                    first = False
                    self._note_first_token(model.name, time.perf_counter() - arrived)
        finally:
            self._num_streams -= 1
        closing = server_sent(reply.closing_chunks(job.completions))
        await exchange.write(closing + b"data: [DONE]\n\n", last=True)


def model_named(models: Registry, name: object) -> Model:
    """A server's only model needn't be named."""
    if isinstance(name, str):
        return models.find(name)
    served = list(models)
    if name is None and len(served) == 1:
        return served[0]
    names = ", ".join(model.name for model in served)
    raise InvalidRequestError(f"model must be one of {names}, not {quote(name)}.", param="model")


async def _read_object(exchange: Exchange) -> Json:
    body = await exchange.read_json()
    if not isinstance(body, dict):
        raise InvalidRequestError(f"The body must be a JSON object, not {quote(body)}.")
    return body


async def _parsed(exchange: Exchange, parse: Callable[[], T]) -> T:
    if exchange.body_bytes <= _INLINE_BYTES:
        return parse()
    return await exchange.unless_left(in_pool(parse))


def model_card(model: Model) -> Json:
    card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "inferry"}
    return {**card, "state": model.state, **model.describe()}
