"""What a model of each kind is asked about a row, and the fields of its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from inferry.core.conversation import Conversation, Message
from inferry.core.errors import InvalidRequestError
from inferry.core.generation import Sampling
from inferry.core.model import Capability
from inferry.engine.executors.base import Floats
from inferry.engine.loop import EngineRequest
from inferry.tasks.classification import Classification
from inferry.tasks.embedding import Embedding
from inferry.tasks.encoding import QueuedTask
from inferry.tasks.generation import Prompt, TextGeneration
from inferry.tasks.image_text import ImageTextEmbedding
from inferry.tasks.inputs import Inputs
from inferry.tasks.queueing import Work
from inferry.tasks.reranking import Reranking
from inferry.tasks.scores import Label, Ranked
from inferry.tasks.spans import Span
from inferry.tasks.speech.audio import Recording
from inferry.tasks.speech.recognition import SpeechOptions, SpeechRecognition
from inferry.tasks.speech.transcript import Transcript
from inferry.tasks.tagging import Tagging
from inferry.tasks.tokenizer import check_unicode
from inferry.tasks.vision import ImageClassification, ImageEmbedding, Images, ImageTask
from inferry.tasks.zero_shot import ZeroShotTask

Fields = dict[str, Any]

_ENCODED_TOGETHER = 64
_OPEN_RECORDINGS = 16
_IMAGE_LABELS = 5  # the best, of what may be a thousand


@dataclass(frozen=True)
class TaskOptions:
    """A command's options. Each is `None` or false unless it was given."""

    sampling: Mapping[str, object] = field(default_factory=dict)
    raw: bool = False
    system: str | None = None
    labels: list[str] | None = None
    multi_label: bool = False
    query: str | None = None
    truncate: bool = False
    language: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.terms().items():
            for text in value if isinstance(value, list) else [value]:
                check_unicode(str(text), f"--{name}")  # as one in another locale's bytes isn't

    def terms(self) -> dict[str, object]:
        """Each option, by the name of its flag."""
        own = {name: value for name, value in vars(self).items() if name != "sampling"}
        return {**own, **self.sampling}

    def allow(self, model: Capability, *names: str) -> None:
        """Refuses an option that would have no effect."""
        for name, value in self.terms().items():
            if value is not None and value is not False and name not in names:
                flag = name.replace("_", "-")
                raise InvalidRequestError(f"--{flag} is of no use when asked to {model.action}.")

    def encode(self, model: TextGeneration, prompt: str) -> tuple[Prompt, Sampling]:
        self.allow(model, "raw", "system", *self.sampling)
        if self.system is None and (self.raw or not model.can_chat):
            sampling = model.sampling(self.sampling)
            return model.encode(prompt, sampling), sampling
        turns = Message("system", self.system or ""), Message("user", prompt)
        return model.encode_chat(Conversation([each for each in turns if each.text]), self.sampling)


class RowTask(NamedTuple):
    columns: tuple[str, ...]
    answer: Callable[[list[str]], Awaitable[list[Fields]]]
    texts_per_call: int = 1


def task_for(model: Capability, question: TaskOptions) -> RowTask:
    """Options that would fail every row fail here, once."""
    if isinstance(model, TextGeneration):
        return _generation(model, question)
    if isinstance(model, SpeechRecognition):
        return _speech(model, question)
    if isinstance(model, ImageTask):
        return _vision(model, question)
    assert isinstance(model, QueuedTask)
    columns, prepare = _encoding(model, question)
    prepare(["a"])

    async def answer(texts: list[str]) -> list[Fields]:
        work = prepare(texts)
        answers = zip(await model.arun(work), work.truncated, strict=True)
        return [{**fields, "truncated": is_cut} for fields, is_cut in answers]

    return RowTask((*columns, "truncated"), answer, _ENCODED_TOGETHER)


def _generation(model: TextGeneration, question: TaskOptions) -> RowTask:
    _, sampling = question.encode(model, "a")
    places = asyncio.Semaphore(max(1, model.capacity // sampling.width))
    request = EngineRequest()  # one for the whole file, so that its rows start in order

    async def answer(texts: list[str]) -> list[Fields]:
        async with places:
            prompts = [question.encode(model, text)[0] for text in texts]
            with model.start(prompts, sampling, request=request) as job:
                completions = await job.aresult()
        return [{"output": each.text, "finish_reason": each.finish_reason} for each in completions]

    return RowTask(("output", "finish_reason"), answer)


def _speech(model: SpeechRecognition, question: TaskOptions) -> RowTask:
    """A row's text is the path of a recording."""
    question.allow(model, "language", "temperature")
    temperature = question.sampling.get("temperature")
    options = SpeechOptions.read({"language": question.language, "temperature": temperature})
    model.language_of(options)
    places = asyncio.Semaphore(_OPEN_RECORDINGS)

    async def answer(paths: list[str]) -> list[Fields]:
        [path], transcript = paths, Transcript()
        async with places:
            segments = model.ahear(Recording(path, path), options, transcript)
            timed = [{"start": x.start, "end": x.end, "text": x.text} async for x in segments]
        return [{"output": transcript.text, "language": transcript.language, "segments": timed}]

    return RowTask(("output", "language", "segments"), answer)


def _vision(model: ImageTask, question: TaskOptions) -> RowTask:
    """A row's text is the path of a picture."""
    chooses = isinstance(model, ImageTextEmbedding) and bool(question.labels)
    question.allow(model, *(("labels", "multi_label") if chooses else ()))

    def prepare(paths: list[str]) -> Work[list[Fields]]:
        images = Images([*map(Path, paths)], "".join(paths), is_lone=True)
        if isinstance(model, ImageTextEmbedding) and chooses:
            apart = question.multi_label or None
            return model.choose(images, question.labels, multi_label=apart).then(_labels)
        if isinstance(model, ImageEmbedding):
            return model.embed(images).then(_vectors)
        assert isinstance(model, ImageClassification)
        return model.classify(images).then(lambda own: _labels([x[:_IMAGE_LABELS] for x in own]))

    async def answer(paths: list[str]) -> list[Fields]:
        return await model.arun(await asyncio.to_thread(prepare, paths))

    prepare([])
    embeds = isinstance(model, ImageEmbedding) and not chooses
    return RowTask(("embedding",) if embeds else ("label", "score", "scores"), answer)


def _encoding(
    model: QueuedTask, question: TaskOptions
) -> tuple[tuple[str, ...], Callable[[list[str]], Work[list[Fields]]]]:
    truncate = question.truncate or None
    if isinstance(model, Embedding):
        question.allow(model, "truncate")
        embed = partial(model.embed, truncate=truncate)
        return ("embedding",), lambda texts: embed(_inputs(texts)).then(_vectors)
    if isinstance(model, Reranking):
        question.allow(model, "truncate", "query")
        if not question.query:
            raise InvalidRequestError("This model scores each text against a --query. Give one.")
        rank = partial(model.rank, question.query, truncate=truncate)
        return ("score",), lambda texts: rank(Inputs.of(texts, "texts")).then(_scores)
    if isinstance(model, Tagging):
        question.allow(model)
        return ("spans",), lambda texts: model.tag(_inputs(texts)).then(_spans)
    label: Callable[[Inputs], Work[list[list[Label]]]]
    if isinstance(model, ZeroShotTask):
        question.allow(model, "truncate", "labels", "multi_label")
        if not question.labels:
            raise InvalidRequestError("This model chooses among --labels. Give some: a,b,c.")
        apart = question.multi_label or None
        label = partial(model.choose, labels=question.labels, multi_label=apart, truncate=truncate)
    else:
        assert isinstance(model, Classification)
        question.allow(model, "truncate")
        label = partial(model.classify, truncate=truncate)
    return ("label", "score", "scores"), lambda texts: label(_inputs(texts)).then(_labels)


def _inputs(texts: list[str]) -> Inputs:
    """Only the error about a lone text is ever shown."""
    return Inputs.of(texts[0], "The text") if len(texts) == 1 else Inputs.of(texts, "texts")


def _vectors(vectors: Floats) -> list[Fields]:
    return [{"embedding": vector} for vector in vectors.tolist()]


def _scores(ranking: list[Ranked]) -> list[Fields]:
    return [{"score": each.score} for each in sorted(ranking)]


def _spans(answers: list[list[Span]]) -> list[Fields]:
    return [{"spans": [each._asdict() for each in spans]} for spans in answers]


def _labels(answers: list[list[Label]]) -> list[Fields]:
    return [{**labels[0]._asdict(), "scores": dict(labels)} for labels in answers]
