"""A language model with its tokenizer: what `Generator` and the protocols both call."""

from collections.abc import Mapping, Sequence

import numpy as np

from inferry.core import limits
from inferry.core.errors import ContextLengthError, InvalidRequestError, quote
from inferry.core.generation import Sampling
from inferry.core.model import Capability, Reading, State
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Settings, load, pages_for, record
from inferry.engine.loop import Request
from inferry.engine.sampling import Bounds
from inferry.tasks.chat_template import ChatTemplate, Message
from inferry.tasks.generation_config import read_suggestions
from inferry.tasks.job import Job
from inferry.tasks.quota import Quota
from inferry.tasks.requests import Beam, Choice, Logits
from inferry.tasks.tokenizer import check_ids
from inferry.tasks.tokenizer_files import read_tokenizer


class TextGeneration(Capability):
    """An encoder-decoder's prompt goes to its encoder, and its answer starts afresh."""

    action = "generate text"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        graph = record(checkpoint)
        self.tokenizer = read_tokenizer(checkpoint)
        self._template = ChatTemplate.load(checkpoint, self.tokenizer.specials)
        self.has_encoder = graph.encoder is not None
        self._vocabulary = graph.output.width
        start = graph.start_token if self.has_encoder else None
        self._suggested = read_suggestions(checkpoint, self._vocabulary, start)
        ends = (*self._suggested.end_tokens, self.tokenizer.id_of("eos_token"))
        self._end_tokens = frozenset(t for t in ends if t is not None and 0 <= t < self._vocabulary)
        if settings.precision == "int4":
            graph.sample = self.tokenizer.sample()
        self._loaded = load(checkpoint.path, graph, settings)
        self._engine = self._loaded.engine
        self.context = self._loaded.context
        self.capacity = self._engine.capacity  # the most choices that can be in flight
        # A server holds a place while it encodes a request's prompts.
        self.quota = Quota(self.capacity, "sequences", self._engine.count_held)
        self.can_chat = self._template is not None

    @property
    def state(self) -> State:
        return State.READY if self._engine.is_open else State.STOPPED

    @property
    def is_busy(self) -> bool:
        return self.quota.taken > 0

    def describe(self) -> dict[str, str | int]:
        executor = self._loaded.executor
        return {
            **executor.describe(),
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
        suggested = self._suggested.options.items()
        defaults = {key: value for key, value in suggested if options.get(key) is None}
        draws = Sampling.parse(options).temperature > 0 and options.get("temperature") is not None
        if draws:
            defaults.pop("num_beams", None)
        sampling = Sampling.parse({**options, **defaults})
        check_ids(list(sampling.logit_bias), self._vocabulary, "logit_bias")
        if sampling.num_beams > 1:
            self._check_search(sampling, draws)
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
        if isinstance(messages, list) and len(messages) > self.context:
            raise self._too_long("messages", f"{len(messages)} turns")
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
        if scores_prompt and self.has_encoder:
            raise InvalidRequestError(
                "An encoder-decoder gives no log-probabilities for its prompt.", param="echo"
            )
        self.check_size(len(prompts) * sampling.width)
        job, requests = self._new_job(len(prompts) * sampling.n, streams=streams)
        start = self._suggested.start_token
        for number, prompt in enumerate(prompts):
            bounds = self._bounds(prompt, sampling)
            choices = [
                Choice(
                    job,
                    number * sampling.n + index,
                    prompt if start is None else [start],
                    sampling,
                    source=None if start is None else prompt,
                    bounds=bounds,
                    tokenizer=self.tokenizer,
                    opens_text=is_chat or self.has_encoder,
                    scores_prompt=scores_prompt,
                )
                for index in range(sampling.n)
            ]
            searches = sampling.num_beams > 1 and bounds.max_tokens > 0
            requests += Beam.search_for(choices, sampling, bounds) if searches else choices
        self._engine.submit(requests)
        return job

    def check_size(self, choices: int) -> None:
        if choices > self.capacity:
            raise InvalidRequestError(
                f"The request asks for {choices} choices or beams, and the queue holds "
                f"{self.capacity}."
            )

    def logits(self, token_ids: object, source: object = None) -> Floats:
        if (source is not None) != self.has_encoder:
            raise InvalidRequestError(
                "An encoder-decoder's logits need a source, and no other model's take one.",
                param="source",
            )
        prompt = self.encode(token_ids, Sampling(max_tokens=0), "token_ids")
        read = None
        if self.has_encoder:
            read = self.encode(source, Sampling(max_tokens=len(prompt) - 1), "source")
        job, requests = self._new_job(1, streams=False)
        request = Logits(job, prompt, read, self._vocabulary)
        requests.append(request)
        self._engine.submit(requests)
        with job:
            job.result()
        return request.rows

    def _check_search(self, sampling: Sampling, draws: bool) -> None:
        beams, most = sampling.num_beams, self._loaded.max_running
        complaints = {
            "temperature": draws and "a beam search draws nothing, so temperature must be 0",
            "logprobs": sampling.logprobs is not None and "a beam search gives no logprobs",
            "n": sampling.n > beams
            and f"a search has no more answers than that, but n is {sampling.n}",
            "num_beams": beams > most and f"only {most} sequences may run together",
        }
        for name, complaint in complaints.items():
            if complaint:
                raise InvalidRequestError(
                    f"num_beams is {beams}, and {complaint}. num_beams = 1 turns the search off.",
                    param=name,
                )

    def _room(self, prompt_tokens: int, sampling: Sampling) -> int:
        """The most tokens that can follow a prompt. Its beams must all fit the cache at once."""
        pages = pages_for(self._loaded.cache_tokens)
        if self.has_encoder:
            pages, prompt_tokens = pages - pages_for(prompt_tokens), 1
        return min(self.context, pages // sampling.num_beams * PAGE_TOKENS) - prompt_tokens

    def _bounds(self, prompt: list[int], sampling: Sampling) -> Bounds:
        suggested, max_tokens = self._suggested, sampling.max_tokens
        if max_tokens is None:
            max_tokens = min(
                self._room(len(prompt), sampling), suggested.max_tokens or self.context
            )
        bounds = Bounds(max_tokens, first_token=suggested.first_token, bans=suggested.bans)
        if sampling.ignore_eos:
            return bounds
        return bounds._replace(end_tokens=self._end_tokens, last_tokens=suggested.last_tokens)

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
            raise self._too_long(
                name, f"{len(text)} characters, which is over the limit of {limit}"
            )
        if self.tokenizer.has_far_more_tokens(text, self.context):
            raise self._too_long(name, f"over {2 * self.context} tokens")
        return self.tokenizer.encode(text, add_specials=add_specials)

    def _check_prompt(self, tokens: list[int], sampling: Sampling, name: str) -> list[int]:
        if not tokens:
            raise InvalidRequestError(f"{name} is empty.", param=name)
        asked = 1 if sampling.max_tokens is None else sampling.max_tokens
        room = self._room(len(tokens), sampling)
        if len(tokens) > self.context or asked > room:
            more = f" and max_tokens is {quote(asked)}" if sampling.max_tokens else ""
            how = (
                "for each of prompt and answer"
                if self.has_encoder
                else "prompt and answer together"
            )
            bound = f", {how}"
            if self.context == self._loaded.cache_tokens and not self.has_encoder:
                bound += " (see cache_tokens)"
            if room < self.context - (1 if self.has_encoder else len(tokens)):
                bound += f", and cache_tokens leaves {max(0, room)} for each answer or beam"
            raise self._too_long(name, f"{len(tokens)} tokens{more}", bound)
        return check_ids(tokens, self._vocabulary, name)

    def _too_long(self, name: str, size: str, remark: str = "") -> ContextLengthError:
        """LiteLLM knows the error by OpenAI's words for the limit."""
        limit = f"this model's maximum context length is {self.context} tokens{remark}"
        return ContextLengthError(f"{name} has {size}, but {limit}.", param=name)
