"""From an answer's events to a message's blocks."""

import secrets
from collections.abc import Iterator

from inferry.core.bodies import Json
from inferry.core.conversation import CallArguments, CallStart, Reasoning, Text
from inferry.core.errors import InferryError
from inferry.core.generation import Completion
from inferry.protocols.anthropic.request import CountRequest, MessageRequest
from inferry.protocols.endpoints import Api, Endpoint, Translator
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job import Delta, Job

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_json(error: InferryError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessageTranslator(Translator):
    def __init__(self, request: MessageRequest, model: TextGeneration, name: str) -> None:
        # Clients must send max_tokens, and their defaults suit contexts far longer than most.
        conversation, options = request.conversation(), request.options()
        prompt, sampling = model.encode_chat(conversation, options, fits_max_tokens=True)
        super().__init__([prompt], sampling, streams=request.stream)
        message_id = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": name}
        self._index = -1  # of the last block
        self._kind = ""

    def whole(self, job: Job) -> Json:
        [completion] = job.completions
        blocks = [_thinking(completion.reasoning)] if completion.reasoning else []
        blocks += [{"type": "text", "text": completion.text}] if completion.text else []
        blocks += (_tool_use(each.id, each.name, each.arguments) for each in completion.tool_calls)
        return {**self._head, "content": blocks, **_ending(completion), "usage": _usage(completion)}

    def opening(self) -> Iterator[Json]:
        start = Completion(prompt_tokens=len(self.prompts[0].tokens))
        message = {**self._head, "content": [], **_ending(start), "usage": _usage(start)}
        yield {"type": "message_start", "message": message}

    def update(self, delta: Delta) -> Iterator[Json]:
        for event in delta.events:
            match event:
                case Reasoning(text):
                    if self._kind != "thinking":
                        yield from self._start(_thinking(""))
                    yield self._delta("thinking_delta", thinking=text)
                case Text(text):
                    if self._kind != "text":
                        yield from self._start({"type": "text", "text": ""})
                    yield self._delta("text_delta", text=text)
                case CallStart(_, call_id, name):
                    yield from self._start(_tool_use(call_id, name, {}))
                case CallArguments(_, text):
                    yield self._delta("input_json_delta", partial_json=text)

    def closing(self, job: Job) -> Iterator[Json]:
        [completion] = job.completions
        yield from self._stop()
        yield {"type": "message_delta", "delta": _ending(completion), "usage": _usage(completion)}
        yield {"type": "message_stop"}

    def failure(self, error: InferryError) -> Json:
        return error_json(error)

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._stop()
        self._index, self._kind = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **content: str) -> Json:
        delta = {"type": kind, **content}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> Iterator[Json]:
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _ending(completion: Completion) -> Json:
    reason = _STOP_REASONS.get(completion.finish_reason or "")
    stop = completion.stop_string
    return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}


def _usage(completion: Completion) -> Json:
    return {
        "input_tokens": completion.prompt_tokens - completion.cached_tokens,
        "cache_read_input_tokens": completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(completion.token_ids),
    }


def _count(request: CountRequest, model: TextGeneration, _: str) -> Json:
    text = model.render(request.conversation())
    return {"input_tokens": len(model.tokenize(text, "messages", add_specials=False))}


API = Api(
    "Anthropic",
    [
        Endpoint(
            "/v1/messages", "Reply to messages", MessageRequest, TextGeneration, MessageTranslator
        ),
        Endpoint(
            "/v1/messages/count_tokens", "Count their tokens", CountRequest, TextGeneration, _count
        ),
    ],
    error_json,
)
