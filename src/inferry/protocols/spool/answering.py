"""From a request's bytes to its answer's, by way of the server's own HTTP routes."""

import asyncio
from functools import partial
from typing import Any

import msgspec

from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.core.generation import Sampling
from inferry.core.manager import ModelManager
from inferry.core.text import decode, with_line_feeds
from inferry.protocols.endpoints import model_named
from inferry.protocols.json_documents import decode_strictly
from inferry.protocols.openai.encoders import ENDPOINTS
from inferry.protocols.spool.options import SpoolOptions
from inferry.tasks.generation import TextGeneration
from inferry.transport.asgi import AsgiApp, by_size, call_in_background

_LATE_TOKENS = 20  # follow a prompt that has used up the total by itself
_RETRY_SECONDS = 0.05


class Answerer:
    def __init__(self, options: SpoolOptions, models: ModelManager, app: AsgiApp) -> None:
        self._options, self._models, self._app = options, models, app

    async def answer(self, name: str, content: bytes) -> bytes:
        text = decode(content, self._options.encoding)
        if not name.endswith(".json"):
            answer = f"debug-echo: {text}" if self._options.echoes else await self._continue(text)
            return answer.encode()
        try:
            body = await by_size(len(content), decode_strictly, text.encode())
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The request is not a JSON object. {error}") from None
        if not isinstance(body, dict):
            raise InvalidRequestError(f"The request is not a JSON object, but {quote(body)}.")
        if self._options.echoes:
            return msgspec.json.encode({"debug-echo": body})
        if body.get("stream"):
            raise InvalidRequestError("An answer in a file comes whole. Leave out stream.")
        return await self._post(await self._route(body), body)

    async def _continue(self, prompt: str) -> str:
        for model in self._models:
            if model.offer(TextGeneration) or model.facts.get("action") == TextGeneration.action:
                return await self._continue_with(model.name, prompt)
        raise InvalidRequestError("No model here generates text. Send a NAME.request.json.")

    async def _continue_with(self, name: str, prompt: str) -> str:
        async with self._models.lease(name) as model:
            generation = model.require(TextGeneration)
            tokens, *_ = await asyncio.to_thread(
                generation.encode, with_line_feeds(prompt), Sampling()
            )
        used = 1 if generation.has_encoder else len(tokens)
        wanted = self._options.tokens - used if used < self._options.tokens else _LATE_TOKENS
        body = {"model": model.name, "prompt": tokens, "temperature": self._options.temperature}
        body |= {"min_tokens": 1, "max_tokens": min(wanted, generation.context - used)}
        reply = msgspec.json.decode(await self._post("/v1/completions", body))
        gap = "\n" * (generation.has_encoder and not prompt.endswith("\n"))
        return f"{prompt}{gap}{reply['choices'][0]['text']}"

    async def _route(self, body: dict[str, Any]) -> str:
        """Its fields and its model say which it is."""
        if "messages" in body:
            return "/v1/chat/completions"
        if "prompt" in body:
            return "/v1/completions"
        if "inputs" in body:
            return f"/v2/models/{model_named(self._models, body.pop('model', None)).name}/infer"
        if fitting := [each for each in ENDPOINTS if body.keys() >= each.request.required()]:
            model = model_named(self._models, body.get("model"))
            async with self._models.lease(model.name) as model:
                return next((each for each in fitting if model.offer(each.task)), fitting[0]).path
        raise InvalidRequestError(
            "A request needs messages, prompt, input, inputs, or query and documents. This has "
            f"{quote(list(body))}."
        )

    async def _post(self, path: str, body: object) -> bytes:
        """A file can wait, so a full queue is no reason to fail it."""
        post = partial(call_in_background, self._app, "POST", path, msgspec.json.encode(body))
        while (reply := await post()).status == 429:
            await asyncio.sleep(_RETRY_SECONDS)
        if reply.status == 200:
            return reply.body
        cause = msgspec.json.decode(reply.body)["error"]
        error = InferryError(cause if isinstance(cause, str) else cause["message"])
        error.status = reply.status
        raise error
