"""What a model of each kind is asked about a row, and the fields of its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from inferry.core.bodies import Json
from inferry.core.conversation import Conversation, Message, OutputFormat
from inferry.core.errors import InvalidRequestError
from inferry.core.generation import Completion, Sampling
from inferry.core.model import Capability
from inferry.engine.executors.base import Floats
from inferry.engine.loop import EngineRequest
from inferry.tasks.chat.history import with_instructions
from inferry.tasks.chat.openai_shapes import Chat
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
from inferry.tasks.text_task import TextTask
from inferry.tasks.tokenizer import check_unicode
from inferry.tasks.vision import ImageClassification, ImageEmbedding, Images, ImageTask
from inferry.tasks.zero_shot import ZeroShotTask
from inferry.tools.files.columns import distinct
from inferry.tools.files.row import Row
from inferry.tools.files.schema import read_record, record_columns
from inferry.tools.files.template import with_plain_cells

_ENCODED_TOGETHER = 64
_OPEN_RECORDINGS = 16
_IMAGE_LABELS = 5  # the best, of what may be a thousand


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


_TEXT, _NUMBER, _INTEGER = ({"type": each} for each in ("string", "number", "integer"))
_VECTOR = {"embedding": _list({**_NUMBER, "format": "float"})}
_LABELS: Json = {"label": _TEXT, "score": _NUMBER}
_LABELS["scores"] = {"type": "object", "additionalProperties": _NUMBER}
_SPAN = _object(label=_TEXT, score=_NUMBER, start=_INTEGER, end=_INTEGER, text=_TEXT)
_SEGMENT = _object(start=_NUMBER, end=_NUMBER, text=_TEXT)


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
    schema: Json | None = None

    def __post_init__(self) -> None:
        for name, value in self.terms().items():
            for text in value if isinstance(value, list) else [value]:
                check_unicode(str(text), f"--{name}")  # as one in another locale's bytes isn't

    def terms(self) -> dict[str, object]:
        """Each option, by the name of its flag."""
        own = {name: value for name, value in vars(self).items() if name != "sampling"}
        return {**own, **self.sampling}

    def allow(self, model: Capability, *names: str) -> None:
        self.refuse_others(f"when asked to {model.action}", *names)

    def refuse_others(self, occasion: str, *names: str) -> None:
        """Refuses an option that would have no effect."""
        for name, value in self.terms().items():
            if value is not None and value is not False and name not in names:
                flag = name.replace("_", "-")
                raise InvalidRequestError(f"--{flag} is of no use {occasion}.")

    def encode(self, model: TextGeneration, prompt: str) -> tuple[Prompt, Sampling]:
        self.allow(model, "raw", "system", "schema", *self.sampling)
        if self.system is None and (self.raw or not model.can_chat):
            sampling = model.sampling(self.sampling, has_grammar=bool(self.schema))
            return model.encode(prompt, sampling, wanted=self._format()), sampling
        return self.encode_chat(model, Conversation([Message("user", prompt)]))

    def encode_chat(self, model: TextGeneration, chat: Conversation) -> tuple[Prompt, Sampling]:
        if self.raw:
            raise InvalidRequestError("It holds a chat, which --raw turns off.")
        messages = list(chat.messages)
        if self.system and messages:
            messages = with_instructions(messages, self.system)
        chat = replace(chat, messages=messages, format=self._format())
        return model.encode_chat(chat, self.sampling)

    def _format(self) -> OutputFormat | None:
        return OutputFormat("json", self.schema, "--schema") if self.schema else None


class RowTask(NamedTuple):
    schema: Json  # of an answer, each of whose properties is a column
    answer: Callable[[list[Row]], Awaitable[list[Json]]]
    rows_per_call: int = 1


def task_for(model: Capability, question: TaskOptions, *, has_chats: bool = False) -> RowTask:
    """Options that would fail every row fail here, once."""
    if isinstance(model, TextGeneration):
        return _generation(model, question, has_chats=has_chats)
    if isinstance(model, SpeechRecognition):
        return _speech(model, question)
    if isinstance(model, ImageTask):
        return _vision(model, question)
    assert isinstance(model, QueuedTask)
    columns, prepare = _encoding(model, question)
    prepare(["a"])

    async def answer(rows: list[Row]) -> list[Json]:
        work = prepare([_text(row, model) for row in rows])
        answers = zip(rows, await model.arun(work), work.truncated, strict=True)
        return [{**_in_cell(row, fields), "truncated": is_cut} for row, fields, is_cut in answers]

    return RowTask(_object(**columns, truncated={"type": "boolean"}), answer, _ENCODED_TOGETHER)


def _in_cell(row: Row, fields: Json) -> Json:
    """Spans count from the start of the cell, though the model saw its text without the indent."""
    for span in fields.get("spans", ()):
        span["start"] += len(row.indent)
        span["end"] += len(row.indent)
    return fields


def _text(row: Row, model: Capability) -> str:
    if row.request is not None:
        raise InvalidRequestError(f"It holds a chat, and this model is made to {model.action}.")
    # A path must stay as it is, and so must a tagger's text, whose characters its answer counts.
    if isinstance(model, TextTask) and not isinstance(
        model, Tagging | ImageTask | SpeechRecognition
    ):
        return with_plain_cells(row.text, row.cells, model.tokenizer)
    return row.text


def _generation(model: TextGeneration, question: TaskOptions, *, has_chats: bool) -> RowTask:
    trial, usual = question.encode(model, "a")
    if trial.form.grammar:
        trial.form.grammar.compile()
    places = asyncio.Semaphore(max(1, model.capacity // usual.width))
    request = EngineRequest()  # one for the whole file, so that its rows start in order
    schema = question.schema
    columns = record_columns(schema) if schema else _object(output=_TEXT, finish_reason=_TEXT)
    names = [*columns["properties"]]
    [calls_name] = distinct(["tool_calls"], names)
    if has_chats:
        columns["properties"][calls_name] = {}

    def encode(row: Row) -> tuple[Prompt, Sampling]:
        if row.request is None:
            return question.encode(model, _text(row, model))
        if row.request["tools"] and not has_chats:  # so its calls would have no column
            raise InvalidRequestError("It has tools, so the first row must hold a chat too.")
        return question.encode_chat(model, Chat.read(row.request).conversation())

    def fields(completion: Completion) -> Json:
        calls = {calls_name: completion.message["tool_calls"]} if completion.tool_calls else {}
        if not schema:
            return {"output": completion.text, "finish_reason": completion.finish_reason, **calls}
        return calls or dict(zip(names, read_record(completion, schema), strict=True))

    async def answer(rows: list[Row]) -> list[Json]:
        [row] = rows
        async with places:
            prompt, sampling = encode(row)
            with model.start([prompt], sampling, request=request) as job:
                return list(map(fields, await job.aresult()))

    return RowTask(columns, answer)


def _speech(model: SpeechRecognition, question: TaskOptions) -> RowTask:
    """A row's text is the path of a recording."""
    question.allow(model, "language", "temperature")
    temperature = question.sampling.get("temperature")
    options = SpeechOptions.read({"language": question.language, "temperature": temperature})
    model.language_of(options)
    places = asyncio.Semaphore(_OPEN_RECORDINGS)

    async def answer(rows: list[Row]) -> list[Json]:
        [path], transcript = [_text(row, model) for row in rows], Transcript()
        async with places:
            segments = model.ahear(Recording(path, path), options, transcript)
            timed = [{"start": x.start, "end": x.end, "text": x.text} async for x in segments]
        return [{"output": transcript.text, "language": transcript.language, "segments": timed}]

    return RowTask(_object(output=_TEXT, language=_TEXT, segments=_list(_SEGMENT)), answer)


def _vision(model: ImageTask, question: TaskOptions) -> RowTask:
    """A row's text is the path of a picture."""
    chooses = isinstance(model, ImageTextEmbedding) and bool(question.labels)
    question.allow(model, *(("labels", "multi_label") if chooses else ()))

    def prepare(paths: list[str]) -> Work[list[Json]]:
        images = Images([*map(Path, paths)], "".join(paths), is_lone=True)
        if isinstance(model, ImageTextEmbedding) and chooses:
            apart = question.multi_label or None
            return model.choose(images, question.labels, multi_label=apart).then(_labels)
        if isinstance(model, ImageEmbedding):
            return model.embed(images).then(_vectors)
        assert isinstance(model, ImageClassification)
        return model.classify(images).then(lambda own: _labels([x[:_IMAGE_LABELS] for x in own]))

    async def answer(rows: list[Row]) -> list[Json]:
        paths = [_text(row, model) for row in rows]
        return await model.arun(await asyncio.to_thread(prepare, paths))

    prepare([])
    embeds = isinstance(model, ImageEmbedding) and not chooses
    return RowTask(_object(**_VECTOR if embeds else _LABELS), answer)


def _encoding(
    model: QueuedTask, question: TaskOptions
) -> tuple[Json, Callable[[list[str]], Work[list[Json]]]]:
    truncate = question.truncate or None
    if isinstance(model, Embedding):
        question.allow(model, "truncate")
        embed = partial(model.embed, truncate=truncate)
        return _VECTOR, lambda texts: embed(_inputs(texts)).then(_vectors)
    if isinstance(model, Reranking):
        question.allow(model, "truncate", "query")
        if not question.query:
            raise InvalidRequestError("This model scores each text against a --query. Give one.")
        rank = partial(model.rank, question.query, truncate=truncate)
        return {"score": _NUMBER}, lambda texts: rank(Inputs.of(texts, "texts")).then(_scores)
    if isinstance(model, Tagging):
        question.allow(model)
        return {"spans": _list(_SPAN)}, lambda texts: model.tag(_inputs(texts)).then(_spans)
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
    return _LABELS, lambda texts: label(_inputs(texts)).then(_labels)


def _inputs(texts: list[str]) -> Inputs:
    """Only the error about a lone text is ever shown."""
    return Inputs.of(texts[0], "The text") if len(texts) == 1 else Inputs.of(texts, "texts")


def _vectors(vectors: Floats) -> list[Json]:
    return [{"embedding": vector} for vector in vectors.tolist()]


def _scores(ranking: list[Ranked]) -> list[Json]:
    return [{"score": each.score} for each in sorted(ranking)]


def _spans(answers: list[list[Span]]) -> list[Json]:
    return [{"spans": [each._asdict() for each in spans]} for spans in answers]


def _labels(answers: list[list[Label]]) -> list[Json]:
    return [{**labels[0]._asdict(), "scores": dict(labels)} for labels in answers]
