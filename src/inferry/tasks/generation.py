"""A language model with its tokenizer: what `Generator` and the protocols both call."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from inferry.core.conversation import Conversation, OutputFormat
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.generation import Sampling
from inferry.core.model import Reading
from inferry.engine._native import PAGE_TOKENS
from inferry.engine.cache_size import pages_for, pages_per_beam
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.decoding import EngineSequence
from inferry.engine.executors.base import Floats
from inferry.engine.loading import Recorded, Settings, load
from inferry.engine.loop import Beams, EngineRequest
from inferry.engine.models.outputs import Output
from inferry.engine.sampling import Bounds
from inferry.engine.tiles import PlacedTile, Tile
from inferry.fallback.graph import record
from inferry.tasks.adapters import record_adapted
from inferry.tasks.answers import AnswerReader
from inferry.tasks.chat.forms import Form, Forms
from inferry.tasks.chat.pictures import PictureReader
from inferry.tasks.chat.prompting import Prompter
from inferry.tasks.chat.template import ChatTemplate
from inferry.tasks.draft_checkpoint import record_draft
from inferry.tasks.generation_config import read_suggestions
from inferry.tasks.job import Job
from inferry.tasks.quota import Quota
from inferry.tasks.requests import AnswerSequence, Beam, Logits
from inferry.tasks.scheduled import ScheduledTask
from inferry.tasks.text_task import TextTask
from inferry.tasks.tokenizer import check_ids
from inferry.tasks.tokenizer_files import read_tokenizer


class Prompt(NamedTuple):
    """Tokens that are known to fit, and the form of their answer."""

    tokens: list[int]
    form: Form
    tiles: Sequence[PlacedTile] = ()

    @property
    def held_bytes(self) -> int:
        return sum(each.tile.num_bytes for each in self.tiles)


class TextGeneration(ScheduledTask, TextTask):
    """An encoder-decoder's prompt goes to its encoder, and its answer starts afresh."""

    action = "generate text"
    _adapter = 0

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        graph = (
            record_adapted(checkpoint, settings.lora)
            if settings.lora
            else record(checkpoint, settings, Output.TOKENS)
        )
        self.tokenizer = read_tokenizer(checkpoint)
        self.family = checkpoint.config.get("model_type", str)
        template = ChatTemplate.load(checkpoint, self.tokenizer.specials)
        self.prompter = Prompter(template, self.tokenizer.has_token) if template else None
        self.has_encoder = graph.encoder is not None
        self.vocabulary = graph.output.width
        self._forms = Forms(self.tokenizer, self.vocabulary, self.prompter)
        start = graph.start_token if self.has_encoder else None
        self._suggested = read_suggestions(checkpoint, self.vocabulary, start)
        self._suggested.options.update(settings.sampling)
        listed = (*self._suggested.end_tokens, self.tokenizer.id_of("eos_token"))
        ends = self._forms.end_tokens(t for t in listed if t is not None)
        self._end_tokens = frozenset(t for t in ends if 0 <= t < self.vocabulary)
        self._pictures = PictureReader(checkpoint, graph, self.tokenizer)
        model, draft = Recorded(checkpoint.path, graph, self._pictures.vision), None
        if settings.draft_model:
            draft = record_draft(settings.draft_model, model, self.tokenizer)
        if settings.precision == "int4":
            for each in filter(None, (model, draft)):
                each.graph.sample = self.tokenizer.sample()
        self._loaded, self._settings = load(model, settings, draft), settings
        self._engine = self._loaded.engine
        self.context = self._loaded.context
        self.capacity = self._engine.capacity  # the most choices of one request
        # A server holds a place while it encodes a request's prompts.
        self.quota = Quota(self.capacity, "requests", self._engine.count_requests)
        self.can_chat = self.prompter is not None
        self.reads_pictures = self._pictures.vision is not None

    def adapted(self) -> dict[str, "TextGeneration"]:
        """The same model with each of its adapters, by their names. All share one engine."""
        views = {name: copy(self) for name in self._settings.lora}
        for number, view in enumerate(views.values(), 1):
            view._adapter = number
        return views

    def describe(self) -> dict[str, str | int]:
        settings = self._settings
        return {
            **self._loaded.executor.describe(),
            **({"cache_precision": settings.cache_precision} if settings.cache_precision else {}),
            "speculate": settings.speculate if self._loaded.speculates else "off",
            **({"images": "yes"} if self.reads_pictures else {}),
            "context_tokens": self.context,
            "cache_tokens": self._loaded.cache_tokens,
            **({} if self._adapter else {"weight_bytes": self._loaded.weight_bytes}),
        }

    def readings(self) -> list[Reading]:
        """The engine's are told once, by the base."""
        return [] if self._adapter else super().readings()

    def prepare_grammars(self) -> None:
        """Does now what would else pause all streams when the first grammar comes."""
        self._forms.compiler.vocabulary()

    def sampling(self, options: Mapping[str, object], *, has_grammar: bool = False) -> Sampling:
        """Checks a caller's options. The checkpoint's suggestions fill the gaps."""
        suggested = self._suggested.options.items()
        defaults = {key: value for key, value in suggested if options.get(key) is None}
        asked = Sampling.from_arguments(options)
        draws = asked.temperature > 0 and options.get("temperature") is not None
        if draws or has_grammar:
            defaults.pop("num_beams", None)
        sampling = Sampling.from_arguments({**options, **defaults}) if defaults else asked
        check_ids(list(sampling.logit_bias), self.vocabulary, "logit_bias")
        check_ids(sampling.stop_token_ids, self.vocabulary, "stop_token_ids")
        if sampling.num_beams > 1:
            self._check_search(sampling, draws)
        for name, is_set in (
            ("num_beams", sampling.num_beams > 1),
            ("ignore_eos", sampling.ignore_eos),
        ):
            if is_set and has_grammar:
                raise InvalidRequestError(
                    f"{name} can't be used with tools or typed output.", param=name
                )
        return sampling

    def encode(
        self,
        prompt: object,
        sampling: Sampling,
        name: str = "prompt",
        *,
        wanted: OutputFormat | None = None,
        add_specials: bool = True,
    ) -> Prompt:
        """From a text, or from token ids."""
        if isinstance(prompt, np.ndarray):
            prompt = prompt.tolist()
        if isinstance(prompt, str):
            tokens = self._tokenize_prompt(prompt, name, add_specials=add_specials)
        elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            tokens = list(prompt)
        else:
            raise InvalidRequestError(
                f"{name} must be text or a list of token ids, not {quote(prompt)}.", param=name
            )
        tokens = self._check_prompt(tokens, sampling, name)
        return Prompt(tokens, self._forms.typed(wanted) if wanted else Form(self.has_encoder))

    def encode_chat(
        self,
        conversation: Conversation,
        options: Mapping[str, object],
        *,
        fits_max_tokens: bool = False,
        earlier: Sequence[int] = (),
    ) -> tuple[Prompt, Sampling]:
        """`fits_max_tokens` lowers one that is too large for the context, rather than refusing it.

        `earlier` are tokens that go before the conversation.
        """
        sampling = self.sampling(
            options, has_grammar=bool(conversation.tools or conversation.format)
        )
        if len(conversation.messages) > self.context:
            raise self._too_long("messages", f"{len(conversation.messages)} turns")
        self._pictures.check_earlier(earlier)
        text, tiles = self._render(conversation)
        tokens = [*earlier, *self._tokenize_prompt(text, "messages", add_specials=False)]
        if fits_max_tokens:
            sampling = self.fitted(sampling, len(tokens))
        tokens = self._check_prompt(tokens, sampling, "messages")
        placed = self._pictures.place(tokens, tiles) if tiles else ()
        return Prompt(tokens, self._forms.for_chat(conversation, text), placed), sampling

    def render(self, conversation: Conversation) -> str:
        return self._render(conversation)[0]

    def _render(self, conversation: Conversation) -> tuple[str, list[Tile]]:
        if self.prompter is None:
            raise InvalidRequestError(
                "This model's files have no chat template. Send it a plain prompt: "
                "/v1/completions, or `generate` in Python. If it should have one, its download "
                "is incomplete: run `hf download` with its name.",
                param="messages",
            )
        self._pictures.check(pictures := conversation.pictures)
        return self._pictures.expand(self.prompter.render(conversation), pictures, self.context)

    def fitted(self, sampling: Sampling, prompt_tokens: int) -> Sampling:
        """Without a `max_tokens` that the context has no room for."""
        fits = (sampling.max_tokens or 0) <= self._room(prompt_tokens, sampling)
        return sampling if fits else replace(sampling, max_tokens=None)

    def start(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        *,
        streams: bool = False,
        scores_prompt: bool = False,
        request: EngineRequest | None = None,
    ) -> Job:
        """Queues `n` choices for each prompt. A grammar that isn't compiled yet is compiled here.

        With `scores_prompt`, a choice's logprobs begin with those of its prompt's second token.
        Jobs that name one `request` share its part of the model, in order, and have its priority.
        """
        if scores_prompt and self.has_encoder:
            raise InvalidRequestError(
                "An encoder-decoder gives no log-probabilities for its prompt.", param="echo"
            )
        self.check_size(len(prompts) * sampling.width)
        stop, ends = sampling.stop_strings, self._ends(sampling)
        answer = partial(AnswerReader, self.tokenizer, stop=stop, end_tokens=ends)
        answers = [answer(form) for _, form, _ in prompts for _ in range(sampling.n)]
        job, sequences = self._new_job(answers, streams=streams)
        parts: list[Beams] = []
        start = self._suggested.start_token
        for number, (tokens, form, tiles) in enumerate(prompts):
            bounds = self._bounds(tokens, sampling)
            choices = [
                AnswerSequence(
                    job,
                    number * sampling.n + index,
                    tokens if start is None else [start],
                    sampling,
                    source=None if start is None else tokens,
                    bounds=bounds,
                    constraint=form.grammar.constraint(ends) if form.grammar else None,
                    copy=answer(form) if stop else None,
                    scores_prompt=scores_prompt,
                    tiles=tiles,
                    adapter=self._adapter,
                )
                for index in range(sampling.n)
            ]
            if sampling.num_beams > 1 and bounds.max_tokens > 0:
                parts.append(Beam.search_for(choices, sampling, bounds))
            else:
                parts += [[choice] for choice in choices]
        sequences += chain.from_iterable(parts)
        self._engine.submit(request or EngineRequest(sampling.priority), parts)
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
        prompt = self.encode(token_ids, Sampling(max_tokens=0), "token_ids").tokens
        read = None
        if self.has_encoder:
            read = self.encode(source, Sampling(max_tokens=len(prompt) - 1), "source").tokens
        sequence = Logits(prompt, read, self.vocabulary, self._adapter)
        self._engine.submit(EngineRequest(), [[sequence]])
        try:
            return sequence.outcome.result()
        finally:
            self._engine.cancel([sequence])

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
        layout, beams = self._loaded.layout, sampling.num_beams
        if self.has_encoder:
            pages, prompt_tokens = (layout.pages.full - pages_for(prompt_tokens)) // beams, 1
        else:
            pages = pages_per_beam(layout, beams, self._loaded.step_tokens)
        return min(self.context, pages * PAGE_TOKENS) - prompt_tokens

    def _bounds(self, prompt: list[int], sampling: Sampling) -> Bounds:
        suggested, max_tokens = self._suggested, sampling.max_tokens
        if max_tokens is None:
            max_tokens = min(
                self._room(len(prompt), sampling), suggested.max_tokens or self.context
            )
        last_tokens = () if sampling.ignore_eos else suggested.last_tokens
        return Bounds(
            max_tokens, self._ends(sampling), suggested.first_token, last_tokens, suggested.bans
        )

    def _ends(self, sampling: Sampling) -> frozenset[int]:
        return frozenset(sampling.stop_token_ids).union(
            () if sampling.ignore_eos else self._end_tokens
        )

    def _new_job(
        self, answers: list[AnswerReader], *, streams: bool
    ) -> tuple[Job, list[EngineSequence]]:
        """A job, and the list of the sequences that cancelling it ends."""
        sequences: list[EngineSequence] = []

        def cancel() -> None:
            self._engine.cancel(sequences)
            sequences.clear()  # they point back at the job, and would wait for the cycle collector

        return Job(answers, streams=streams, on_cancel=cancel), sequences

    def _tokenize_prompt(self, text: str, name: str, *, add_specials: bool) -> list[int]:
        self.check_characters(len(text), name)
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
        return check_ids(tokens, self.vocabulary, name)
