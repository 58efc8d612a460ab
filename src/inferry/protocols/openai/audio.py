"""OpenAI's transcriptions and translations."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Literal

import msgspec

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.data_urls import content_of
from inferry.core.errors import InvalidRequestError
from inferry.core.manager import ModelManager
from inferry.protocols.endpoints import model_named
from inferry.protocols.forms import read_fields
from inferry.protocols.json_documents import decode_value
from inferry.tasks.speech.audio import Recording
from inferry.tasks.speech.recognition import SpeechOptions, SpeechRecognition
from inferry.tasks.speech.transcript import Segment, Transcript
from inferry.transport.asgi import EVENT_STREAM, STREAM_HEADERS, Exchange, by_size
from inferry.transport.routing import Route

PATHS = {"transcribe": "/v1/audio/transcriptions", "translate": "/v1/audio/translations"}
_ANY_WHISPER = "whisper-1"  # OpenAI's name, which many clients have built in
_SUBTITLES = {"srt": Transcript.srt, "vtt": Transcript.vtt}
_TYPED_FIELDS = ("temperature", "stream", "priority")  # a form gives them as text


class AudioRequest(SpeechOptions, kw_only=True):
    hints = ("user", "chunking_strategy", "keep_alive")
    unsupported = {"timestamp_granularities": ("segment", ["segment"]), "include": ([],)}

    model: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: bool = False


def routes(models: ModelManager) -> list[Route]:
    return [Route("POST", path, partial(_answer, models, task)) for task, path in PATHS.items()]


async def _answer(models: ModelManager, task: str, exchange: Exchange) -> None:
    body = await exchange.read_body(limits.AUDIO_BYTES, growth=2)
    content_type = exchange.headers.get(b"content-type", b"").decode("latin-1")
    request, file = await by_size(len(body), _read, body, content_type, task)
    is_any = request.model == _ANY_WHISPER and _ANY_WHISPER not in models
    name = model_named(models, None if is_any else request.model, SpeechRecognition).name
    async with models.lease(name, wait=exchange.unless_left) as model:
        recognition, transcript = model.require(SpeechRecognition), Transcript()
        segments = recognition.ahear(Recording(file, "file"), request, transcript)
        finish = _stream if request.stream else _respond
        await exchange.unless_left(finish(exchange, request, segments, transcript))


def _read(body: bytes, content_type: str, task: str) -> tuple[AudioRequest, bytes]:
    """From a form, or from JSON whose `file` is a data: address."""
    form = read_fields(body, content_type)
    fields: Json = {}
    if "body" in form:
        if isinstance(document := decode_value(body), dict):
            fields = document
        address = fields.pop("file", None)
        file = content_of(address, "file", "file") if isinstance(address, str) else None
    else:
        file, _ = form.pop("file", (None, ""))
        for name, (content, _) in form.items():
            fields[name.removesuffix("[]")] = content.decode(errors="replace") or None
        for name in filter(fields.get, _TYPED_FIELDS):
            with suppress(msgspec.DecodeError):  # the request's own check names the field
                fields[name] = msgspec.json.decode(fields[name].lower())
    if file is None:
        raise InvalidRequestError("Send the recording as a form's field named file.", param="file")
    request = AudioRequest.read({"task": task, **fields})
    if request.stream and request.response_format not in ("json", "text"):
        raise InvalidRequestError("Only json and text can be streamed.", param="response_format")
    return request, file


async def _respond(
    exchange: Exchange,
    request: AudioRequest,
    segments: AsyncGenerator[Segment, None],
    transcript: Transcript,
) -> None:
    async for _ in segments:
        pass
    if request.response_format == "json":
        await exchange.respond_json({"text": transcript.text})
    elif request.response_format == "verbose_json":
        listed = [{"id": i, **each._asdict()} for i, each in enumerate(transcript.segments)]
        about = {"task": request.task, "language": transcript.language or ""}
        await exchange.respond_json(
            {**about, "duration": transcript.duration, "text": transcript.text, "segments": listed}
        )
    else:
        form = request.response_format
        content = f"{transcript.text}\n" if form == "text" else _SUBTITLES[form](transcript)
        kind = "text/vtt" if form == "vtt" else "text/plain"
        headers = [(b"x-content-type-options", b"nosniff")]
        await exchange.respond(200, content.encode(), f"{kind}; charset=utf-8", headers)


async def _stream(
    exchange: Exchange,
    _: AudioRequest,
    segments: AsyncGenerator[Segment, None],
    transcript: Transcript,
) -> None:
    async def send(kind: str, *, last: bool = False, **content: str) -> None:
        if exchange.status is None:  # not sooner, so that a bad file gets its status
            await exchange.begin(200, EVENT_STREAM, STREAM_HEADERS)
        event = msgspec.json.encode({"type": f"transcript.text.{kind}", **content})
        await exchange.write(b"data: %b\n\n" % event, last=last)

    async with aclosing(segments):
        async for segment in segments:
            await send("delta", delta=segment.text if exchange.status else segment.text.lstrip())
    await send("done", text=transcript.text, last=True)
