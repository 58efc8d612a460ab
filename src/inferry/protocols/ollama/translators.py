"""From an answer's events to Ollama's lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone

import msgspec

from inferry.core.bodies import Json
from inferry.core.conversation import CallEnd, Reasoning, ToolCall
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.core.generation import Sampling, TokenLogprob
from inferry.protocols.endpoints import Translator
from inferry.protocols.ollama.requests import GeneratingRequest, OllamaChat, OllamaGenerate
from inferry.protocols.text_fields import logprobs_json
from inferry.tasks.generation import Prompt, TextGeneration
from inferry.tasks.job import Delta, Job


def error_json(error: InferryError) -> Json:
    return {"error": str(error)}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, timezone.utc)
    return moment.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


class _OllamaTranslator(Translator):
    content_type = "application/x-ndjson"

    def __init__(
        self,
        request: GeneratingRequest,
        model: TextGeneration,
        name: str,
        encoded: tuple[Prompt, Sampling],
    ) -> None:
        super().__init__([encoded[0]], encoded[1], streams=request.stream)
        self._name, self._tokenizer = request.model or name, model.tokenizer
        self._began = time.monotonic()

    def whole(self, job: Job) -> Json:
        [answer] = job.completions
        content = self._content(answer.text, answer.reasoning, answer.tool_calls)
        return self._line(content, answer.logprobs) | self._ending(job)

    def update(self, delta: Delta) -> Iterator[Json]:
        """A call comes whole."""
        thinking = "".join(each.text for each in delta.events if isinstance(each, Reasoning))
        calls = [each.call for each in delta.events if isinstance(each, CallEnd)]
        if delta.text or thinking or calls or delta.logprobs:
            yield self._line(self._content(delta.text, thinking, calls), delta.logprobs)

    def closing(self, job: Job) -> Iterator[Json]:
        yield self._line(self._content("", "", ()), None) | self._ending(job)

    def failure(self, error: InferryError) -> Json:
        return error_json(error)

    def encode(self, events: Iterable[Json], *, last: bool = False) -> bytes:
        return b"".join(msgspec.json.encode(each) + b"\n" for each in events)

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def _line(self, content: Json, logprobs: list[TokenLogprob] | None) -> Json:
        scores = {"logprobs": logprobs_json(self._tokenizer, logprobs)} if logprobs else {}
        return {"model": self._name, "created_at": timestamp(), **content, **scores, "done": False}

    def _ending(self, job: Job) -> Json:
        [answer], now = job.completions, time.monotonic()
        first_token = job.first_token_time or now
        return {
            "done": True,
            "done_reason": "length" if answer.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(now - self._began),
            "load_duration": 0,
            "prompt_eval_count": answer.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token - self._began),
            "eval_count": len(answer.token_ids),
            "eval_duration": nanoseconds(now - first_token),
        }


class _ChatTranslator(_OllamaTranslator):
    _num_calls = 0

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        message: Json = {"role": "assistant", "content": text}
        message |= {"thinking": thinking} if thinking else {}
        for call in calls:
            function = {"index": self._num_calls, "name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            self._num_calls += 1
        return {"message": message}


class _GenerateTranslator(_OllamaTranslator):
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, **({"thinking": thinking} if thinking else {})}

    def _ending(self, job: Job) -> Json:
        context = self.prompts[0].tokens + job.completions[0].token_ids
        return {**super()._ending(job), "context": context}


def chat(request: OllamaChat, model: TextGeneration, name: str) -> Translator | Json:
    if not request.messages:
        return _loaded(request, name, message={"role": "assistant", "content": ""})
    encoded = model.encode_chat(
        request.conversation(), request.sampling_options(), fits_max_tokens=True
    )
    return _ChatTranslator(request, model, name, encoded)


def generate(request: OllamaGenerate, model: TextGeneration, name: str) -> Translator | Json:
    if not (request.prompt or request.images):
        return _loaded(request, name, response="")
    options, wanted = request.sampling_options(), request.output_format()
    if model.can_chat and not request.raw:
        conversation, earlier = request.conversation(), request.context
        encoded = model.encode_chat(conversation, options, fits_max_tokens=True, earlier=earlier)
        return _GenerateTranslator(request, model, name, encoded)
    if field := "system" if request.system else "images" if request.images else None:
        raise InvalidRequestError(
            f"{field} needs a chat template, and raw to be false.", param=field
        )
    sampling = model.sampling(options, has_grammar=wanted is not None)
    tokens = request.context + model.tokenize(
        request.prompt, "prompt", add_specials=not request.context
    )
    sampling = model.fitted(sampling, len(tokens))
    return _GenerateTranslator(
        request, model, name, (model.encode(tokens, sampling, wanted=wanted), sampling)
    )


def _loaded(request: GeneratingRequest, name: str, **content: object) -> Json:
    """An empty request asks Ollama to load its model, or with no `keep_alive` to unload it."""
    return {
        "model": name,
        "created_at": timestamp(),
        **content,
        "done": True,
        "done_reason": "unload" if request.keep_alive in (0, "0", "0s") else "load",
    }
