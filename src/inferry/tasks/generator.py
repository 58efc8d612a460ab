"""`inferry.Generator`: a language model for Python programs."""

from __future__ import annotations

import asyncio
import os
import time
from collections import abc, deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from inferry.core.errors import InvalidRequestError, QueueFullError, quote
from inferry.core.generation import ChatOptions, Completion, Sampling, SamplingOptions
from inferry.engine.executors.base import Floats
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Settings
from inferry.engine.loop import EngineRequest
from inferry.engine.models.outputs import Output
from inferry.tasks.calls import GenerationCall, Message
from inferry.tasks.generation import Prompt as Encoded
from inferry.tasks.generation import TextGeneration
from inferry.tasks.handle import ModelHandle
from inferry.tasks.job import Job

if TYPE_CHECKING:
    from typing_extensions import Unpack

Prompt = str | list[int]
Prompts = list[str] | list[list[int]] | list[Prompt]

_ROOM_SECONDS = 0.02  # how often a list that is part-way through asks a full queue for room


class Generator(ModelHandle[TextGeneration]):
    """A language model, or an encoder-decoder such as BART or T5.

    Any number of threads and event loops may call it at once, and their requests are batched.

    Args:
        model: A folder, a GGUF file, or a name on the Hugging Face hub: `org/name`,
            `org/name@revision`, or `org/name:Q4_K_M` for one of its GGUF files.
        precision: "bf16", "int8", "int4" or "fp32". On a GPU, "bf16", "fp16" or "fp32".
        threads: The most threads for a step. By default, and at most, all that the process may use.
        device: "cpu", "cuda" or "cuda:N".
        cache_tokens: The size of the key-value cache. By default it suits the model and the memory.
        max_batch_size: How many sequences may run together.
        max_queue: How many more may wait. Beyond that, a call raises `QueueFullError`, unless it
            is within an equal share of the queue.
        step_tokens: The most tokens in a step. Longer prompts are cut into chunks.
        speculate: How to guess the next tokens, so that a step can give several: "lookup", "off",
            or a smaller model with the same tokenizer. It never changes an answer.
        cache_precision: "int8" halves the key-value cache. By default it is "bf16", or "fp32" if
            that is the `precision`. It is for the CPU alone.
        trust_remote_code: Lets transformers run the code that comes with a checkpoint, if the
            engine lacks its model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        precision: str = Settings.precision,
        threads: int | None = None,
        device: str = Settings.device,
        cache_tokens: int | None = None,
        max_batch_size: int = Settings.max_batch_size,
        max_queue: int = Settings.max_queue,
        step_tokens: int | None = None,
        speculate: str | os.PathLike[str] = Settings.speculate,
        cache_precision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        settings = Settings(
            precision,
            threads,
            device,
            cache_tokens,
            max_batch_size,
            max_queue,
            step_tokens,
            speculate=os.fspath(speculate) if isinstance(speculate, os.PathLike) else speculate,
            cache_precision=cache_precision,
            trust_remote_code=trust_remote_code,
        )
        checkpoint = find_checkpoint(model, Output.TOKENS)
        super().__init__(os.fspath(model), TextGeneration(checkpoint, settings))
        self._slice = max_batch_size

    @overload
    def generate(
        self, prompts: Prompt, *, n: None = None, **options: Unpack[SamplingOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompts: Prompt, *, n: int, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: Prompts, *, n: int | None = None, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    def generate(self, prompts: Any, *, n: int | None = None, **options: Any) -> Any:
        """Continues a prompt, or each of a list. A prompt is text, or token ids used as given.

        One prompt gives one `Completion`. A list of prompts, or any `n`, gives a list: the `n`
        choices of the first prompt, then those of the second, and so on.
        """
        call = GenerationCall.of_prompts(self._model, _named(prompts), {**options, "n": n})
        completions = []
        with closing(self._jobs(call.prompts, call.sampling)) as jobs:
            for job in jobs:
                if job:
                    completions += job.result()
                else:
                    time.sleep(_ROOM_SECONDS)
        return call.result(completions, is_lone=n is None and _is_one_prompt(prompts))

    @overload
    async def agenerate(
        self, prompts: Prompt, *, n: None = None, **options: Unpack[SamplingOptions]
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompts: Prompt, *, n: int, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    @overload
    async def agenerate(
        self, prompts: Prompts, *, n: int | None = None, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    async def agenerate(self, prompts: Any, *, n: int | None = None, **options: Any) -> Any:
        """`generate`, for asyncio. Cancelling the task ends its requests."""
        call = await asyncio.to_thread(
            GenerationCall.of_prompts, self._model, _named(prompts), {**options, "n": n}
        )
        completions = []
        with closing(self._jobs(call.prompts, call.sampling)) as jobs:
            for job in jobs:
                if job:
                    completions += await job.aresult()
                else:
                    await asyncio.sleep(_ROOM_SECONDS)
        return call.result(completions, is_lone=n is None and _is_one_prompt(prompts))

    @overload
    def chat(
        self, messages: Sequence[Message], *, n: None = None, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[Message], *, n: int, **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...
    def chat(self, messages: Sequence[Message], *, n: int | None = None, **options: Any) -> Any:
        """Answers a conversation, through the model's chat template. Any `n` gives a list.

        The messages, `tools`, `tool_choice` and `response_format` have OpenAI's shapes. The last
        may also be a class, of which the answer's `parsed` is then an instance.
        """
        call = GenerationCall.of_chat(self._model, messages, {**options, "n": n})
        with self._model.start(call.prompts, call.sampling) as job:
            return call.result(job.result(), is_lone=n is None)

    @overload
    async def achat(
        self, messages: Sequence[Message], *, n: None = None, **options: Unpack[ChatOptions]
    ) -> Completion: ...
    @overload
    async def achat(
        self, messages: Sequence[Message], *, n: int, **options: Unpack[ChatOptions]
    ) -> list[Completion]: ...
    async def achat(
        self, messages: Sequence[Message], *, n: int | None = None, **options: Any
    ) -> Any:
        """`chat`, for asyncio."""
        call = await asyncio.to_thread(
            GenerationCall.of_chat, self._model, messages, {**options, "n": n}
        )
        with self._model.start(call.prompts, call.sampling) as job:
            return call.result(await job.aresult(), is_lone=n is None)

    def stream(
        self, prompt: Prompt | Sequence[Message], **options: Unpack[ChatOptions]
    ) -> Iterator[str]:
        """Yields the answer to a prompt or a conversation, piece by piece.

        Closing or dropping the iterator ends the request.
        """
        call = self._prepare_stream(prompt, options)
        with self._model.start(call.prompts, call.sampling, streams=True) as job:
            for deltas in job:
                yield from (delta.text for delta in deltas if delta.text)

    async def astream(
        self, prompt: Prompt | Sequence[Message], **options: Unpack[ChatOptions]
    ) -> AsyncIterator[str]:
        """`stream`, for asyncio."""
        call = await asyncio.to_thread(self._prepare_stream, prompt, options)
        with self._model.start(call.prompts, call.sampling, streams=True) as job:
            async for deltas in job:
                for delta in deltas:
                    if delta.text:
                        yield delta.text

    def logits(self, token_ids: Prompt, *, source: Prompt | None = None) -> Floats:
        """The logits after each token, as float32 of shape [tokens, vocabulary].

        In an encoder-decoder, `source` goes to the encoder and `token_ids` to the decoder.
        """
        return self._model.logits(token_ids, source)

    def _jobs(
        self, prompts: list[Encoded], sampling: Sampling
    ) -> abc.Generator[Job | None, None, None]:
        """Feeds a long list to the queue in slices, a few ahead, so that the batch stays full.

        Yields the job to wait for next, or None to wait for room. Only the first slice can be
        refused, so no finished work is ever thrown away.
        """
        size = max(1, self._slice // sampling.width)
        request, begun = EngineRequest(sampling.priority), 0
        started: deque[Job] = deque()
        with ExitStack() as stack:
            while begun < len(prompts) or started:
                try:
                    while begun < len(prompts) and len(started) < 3:
                        job = self._model.start(
                            prompts[begun : begun + size], sampling, request=request
                        )
                        started.append(stack.enter_context(job))
                        begun += size
                except QueueFullError:
                    if not begun:
                        raise
                yield started.popleft() if started else None

    def _prepare_stream(self, prompt: Any, options: Mapping[str, Any]) -> GenerationCall:
        if (
            options.get("n") not in (None, 1)
            or options.get("logprobs") is not None
            or options.get("tools")
        ):
            raise InvalidRequestError(
                "A stream is plain text: n, logprobs and tools need `generate` or `chat`."
            )
        if _is_chat(prompt):
            return GenerationCall.of_chat(self._model, prompt, options)
        return GenerationCall.of_prompts(self._model, {"prompt": prompt}, options)


def _named(prompts: Any) -> dict[str, object]:
    """By the names that their errors give them."""
    if _is_one_prompt(prompts):
        return {"prompt": prompts}
    return {f"prompts[{index}]": prompt for index, prompt in enumerate(prompts)}


def _is_one_prompt(prompts: object) -> bool:
    if isinstance(prompts, str):
        return True
    if isinstance(prompts, bytes) or not isinstance(prompts, Sequence | np.ndarray):
        raise InvalidRequestError(f"Expected a prompt or a list of them, not {quote(prompts)}.")
    return len(prompts) > 0 and isinstance(prompts[0], Integral)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
