"""A language model with its tokenizer: what `Generator` and the protocols both call."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from inferry.core import limits
from inferry.core.errors import ContextLengthError, InvalidRequestError, LoadError, quote
from inferry.core.generation import Sampling
from inferry.core.model import Capability, Reading, State
from inferry.engine.config import read_json
from inferry.engine.executors.base import Floats
from inferry.engine.hub import locate
from inferry.engine.loading import Settings, load, read_config
from inferry.engine.loop import Request
from inferry.tasks.chat_template import ChatTemplate, Message
from inferry.tasks.job import Job
from inferry.tasks.requests import Choice, Logits
from inferry.tasks.tokenizer import Tokenizer
from inferry.tasks.tokenizer_files import read_tokenizer

_SUGGESTED_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class TextGeneration(Capability):
    action = "generate text"

    def __init__(self, model: str | os.PathLike[str], settings: Settings) -> None:
        folder = locate(model, vet=read_config)
        config = read_config(folder)
        self.tokenizer = read_tokenizer(folder, config.get("model_type", str))
        self._template = ChatTemplate.load(folder, self.tokenizer.specials)
        own = read_json(folder / "generation_config.json", optional=True)
        suggested = {**config.fields, **{k: v for k, v in own.items() if v is not None}}
        self._defaults = _suggested_options(suggested, folder)
        self._end_tokens = _end_tokens(suggested, self.tokenizer, folder)
        self._loaded = load(folder, settings)
        self._engine = self._loaded.engine
        self.context = self._loaded.context
        self.capacity = self._engine.capacity  # the most choices that can be in flight
        self.can_chat = self._template is not None

    @property
    def state(self) -> State:
        return State.READY if self._engine.is_open else State.STOPPED

    def describe(self) -> dict[str, str | int]:
        executor = self._loaded.executor
        return {
            "precision": executor.precision,
            "instruction_set": executor.isa,
            "threads": executor.threads,
            "context_tokens": self.context,
            "cache_tokens": self._loaded.cache_tokens,
            "weight_bytes": executor.weight_bytes,
        }

    def readings(self) -> list[Reading]:
        return self._engine.readings()

    def close(self) -> None:
        self._engine.close()

    def sampling(self, options: Mapping[str, object]) -> Sampling:
        """Checks a caller's options. The checkpoint's suggestions fill the gaps."""
        defaults = {key: value for key, value in self._defaults.items() if options.get(key) is None}
        sampling = Sampling.parse({**options, **defaults})
        self._check_ids(list(sampling.logit_bias), "logit_bias")
        return sampling

    def encode(self, prompt: object, sampling: Sampling, name: str = "prompt") -> list[int]:
        """The token ids of a text, or those given, once they are known to fit."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, str):
            tokens = self._tokenize(prompt, name, add_specials=True)
        elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            tokens = list(prompt)
        else:
            raise InvalidRequestError(
                f"{name} must be text or a list of token ids, not {quote(prompt)}.", param=name
            )
        return self._check_prompt(tokens, sampling, name)

    def encode_chat(self, messages: Sequence[Message], sampling: Sampling) -> list[int]:
        if self._template is None:
            raise InvalidRequestError(
                "This model's files have no chat template. Send it a plain prompt: "
                "/v1/completions, or `generate` in Python. If it should have one, its download "
                "is incomplete: run `hf download` with its name.",
                param="messages",
            )
        tokens = self._tokenize(self._template.render(messages), "messages", add_specials=False)
        return self._check_prompt(tokens, sampling, "messages")

    def start(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        *,
        streams: bool = False,
        is_chat: bool = False,
        scores_prompt: bool = False,
    ) -> Job:
        """Queues `n` choices for each encoded prompt.

        With `scores_prompt`, a choice's logprobs begin with those of its prompt's second token.
        """
        size = len(prompts) * sampling.n
        self.check_size(size)
        job, requests = self._new_job(size, streams=streams)
        for index in range(size):
            prompt = prompts[index // sampling.n]
            room = self.context - len(prompt)
            requests.append(
                Choice(
                    job,
                    index,
                    prompt,
                    sampling,
                    max_tokens=room if sampling.max_tokens is None else sampling.max_tokens,
                    end_tokens=self._end_tokens,
                    tokenizer=self.tokenizer,
                    opens_text=is_chat,
                    scores_prompt=scores_prompt,
                )
            )
        self._engine.submit(requests)
        return job

    def check_size(self, choices: int) -> None:
        if choices > self.capacity:
            raise InvalidRequestError(
                f"The request asks for {choices} choices, and the queue holds {self.capacity}."
            )

    def logits(self, token_ids: object) -> Floats:
        prompt = self.encode(token_ids, Sampling(max_tokens=0), "token_ids")
        job, requests = self._new_job(1, streams=False)
        request = Logits(job, prompt, self._loaded.vocabulary_size)
        requests.append(request)
        self._engine.submit(requests)
        with job:
            job.result()
        return request.rows

    def _new_job(self, size: int, *, streams: bool) -> tuple[Job, list[Request]]:
        """A job, and the list of the requests that cancelling it ends."""
        requests: list[Request] = []

        def cancel() -> None:
            self._engine.cancel(requests)
            requests.clear()  # they point back at the job, and would wait for the cycle collector

        return Job(size, streams=streams, on_cancel=cancel), requests

    def _tokenize(self, text: str, name: str, *, add_specials: bool) -> list[int]:
        limit = max(limits.PROMPT_CHARACTERS, limits.CHARACTERS_PER_CONTEXT_TOKEN * self.context)
        if len(text) > limit:
            raise ContextLengthError(
                f"{name} has {len(text)} characters, and the limit is {limit}: the model's "
                f"context is {self.context} tokens.",
                param=name,
            )
        return self.tokenizer.encode(text, add_specials=add_specials)

    def _check_prompt(self, tokens: list[int], sampling: Sampling, name: str) -> list[int]:
        if not tokens:
            raise InvalidRequestError(f"{name} is empty.", param=name)
        asked = 1 if sampling.max_tokens is None else sampling.max_tokens
        if len(tokens) + asked > self.context:
            more = f" and max_tokens is {quote(asked)}" if sampling.max_tokens else ""
            limited = self.context == self._loaded.cache_tokens
            raise ContextLengthError(
                f"{name} has {len(tokens)} tokens{more}, but the context holds {self.context} "
                f"tokens, prompt and answer together{' (see cache_tokens)' if limited else ''}.",
                param=name,
            )
        return self._check_ids(tokens, name)

    def _check_ids(self, tokens: list[int], name: str) -> list[int]:
        size = self._loaded.vocabulary_size
        for token in tokens:
            if not (type(token) is int or isinstance(token, np.integer)) or not 0 <= token < size:
                raise InvalidRequestError(
                    f"{name} holds {quote(token)}, but token ids run from 0 to {size - 1}.",
                    param=name,
                )
        return list(map(int, tokens))


def _suggested_options(fields: Mapping[str, object], folder: Path) -> dict[str, object]:
    options = {name: fields[name] for name in _SUGGESTED_OPTIONS if name in fields}
    try:
        Sampling.parse(options)
    except InvalidRequestError as error:
        raise LoadError(f"In the generation config of {folder}, {error}") from error
    return options


def _end_tokens(fields: Mapping[str, object], tokenizer: Tokenizer, folder: Path) -> frozenset[int]:
    named = fields.get("eos_token_id")
    tokens: list[Any] = [*named] if isinstance(named, list) else [named]
    tokens.append(tokenizer.id_of("eos_token"))
    if not all(token is None or type(token) is int for token in tokens):
        raise LoadError(f"{folder} has eos_token_id = {quote(named)}, which is no token id.")
    return frozenset(token for token in tokens if token is not None)
