"""What a model of each kind is asked about a row, and the fields of its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inferry.core.errors import InvalidRequestError
from inferry.core.generation import Sampling
from inferry.core.model import Capability
from inferry.tasks.classification import Classification, Reranking
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoding import QueuedTask, Work
from inferry.tasks.generation import TextGeneration
from inferry.tasks.inputs import Inputs
from inferry.tasks.scores import Label
from inferry.tasks.zero_shot import ZeroShotTask

Fields = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A command's options. Each is `None` or false unless it was given."""

    sampling: Mapping[str, object] = field(default_factory=dict)
    raw: bool = False
    system: str | None = None
    labels: list[str] | None = None
    multi_label: bool = False
    query: str | None = None
    truncate: bool = False

    def allow(self, model: Capability, *names: str) -> None:
        """Refuses an option that would have no effect."""
        own = {name: value or None for name, value in vars(self).items() if name != "sampling"}
        for name, value in {**self.sampling, **own}.items():
            if value is not None and name not in names:
                flag = name.replace("_", "-")
                raise InvalidRequestError(f"--{flag} is of no use when asked to {model.action}.")

    def encode(self, model: TextGeneration, prompt: str, sampling: Sampling) -> list[int]:
        if not self.is_chat(model):
            return model.encode(prompt, sampling)
        turns = {"system": self.system, "user": prompt}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        return model.encode_chat(messages, sampling)

    def is_chat(self, model: TextGeneration) -> bool:
        return self.system is not None or (model.can_chat and not self.raw)

    def sampling_for(self, model: TextGeneration) -> Sampling:
        self.allow(model, "raw", "system", *self.sampling)
        return model.sampling(self.sampling)


class Task(NamedTuple):
    columns: tuple[str, ...]
    answer: Callable[[str], Awaitable[Fields]]


def task_for(model: Capability, question: Question) -> Task:
    """Options that would fail every row fail here, once."""
    if isinstance(model, TextGeneration):
        return _generation(model, question)
    assert isinstance(model, QueuedTask)
    columns, prepare = _encoding(model, question)
    prepare("a")

    async def answer(text: str) -> Fields:
        work = prepare(text)
        return {**await model.arun(work), "truncated": work.truncated[0]}

    return Task((*columns, "truncated"), answer)


def _generation(model: TextGeneration, question: Question) -> Task:
    sampling, is_chat = question.sampling_for(model), question.is_chat(model)
    question.encode(model, "a", sampling)
    places = asyncio.Semaphore(max(1, model.capacity // sampling.width))

    async def answer(text: str) -> Fields:
        async with places:
            tokens = question.encode(model, text, sampling)
            with model.start([tokens], sampling, is_chat=is_chat) as job:
                [completion] = await job.aresult()
        return {"output": completion.text, "finish_reason": completion.finish_reason}

    return Task(("output", "finish_reason"), answer)


def _encoding(
    model: QueuedTask, question: Question
) -> tuple[tuple[str, ...], Callable[[str], Work[Fields]]]:
    truncate = question.truncate or None
    if isinstance(model, Embedding):
        question.allow(model, "truncate")
        return ("embedding",), lambda text: model.embed(_one(text), truncate=truncate).then(
            lambda vectors: {"embedding": vectors[0].tolist()}
        )
    if isinstance(model, Reranking):
        question.allow(model, "truncate", "query")
        if not question.query:
            raise InvalidRequestError("This model scores each text against a --query. Give one.")
        return ("score",), lambda text: model.rank(
            question.query, Inputs.of([text], "texts"), truncate=truncate
        ).then(lambda ranking: {"score": ranking[0].score})
    columns = ("label", "score", "scores")
    if isinstance(model, ZeroShotTask):
        question.allow(model, "truncate", "labels", "multi_label")
        if not question.labels:
            raise InvalidRequestError("This model chooses among --labels. Give some: a,b,c.")
        options = {"multi_label": question.multi_label or None, "truncate": truncate}
        return columns, lambda text: model.choose(_one(text), question.labels, **options).then(
            _best
        )
    assert isinstance(model, Classification)
    question.allow(model, "truncate")
    return columns, lambda text: model.classify(_one(text), truncate=truncate).then(_best)


def _one(text: str) -> Inputs:
    return Inputs.of(text, "The text")


def _best(answers: list[list[Label]]) -> Fields:
    return {**answers[0][0]._asdict(), "scores": dict(answers[0])}
