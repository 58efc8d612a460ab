"""From an answer's events to a response's items, and to the events that tell of them."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

import msgspec

from inferry.core.bodies import Json
from inferry.core.conversation import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from inferry.core.errors import InferryError
from inferry.protocols.endpoints import Translator
from inferry.protocols.openai.errors import error_json
from inferry.protocols.openai.responses.request import (
    Item,
    ItemReference,
    MessageItem,
    ResponseRequest,
)
from inferry.protocols.openai.responses.store import ResponseStore
from inferry.protocols.text_fields import logprobs_json
from inferry.tasks.answers import events_of
from inferry.tasks.generation import TextGeneration
from inferry.tasks.job import Delta, Job

_ECHOED = (
    *("instructions", "previous_response_id", "store", "tools", "tool_choice", "reasoning"),
    *("parallel_tool_calls", "max_output_tokens", "top_logprobs", "metadata"),
)


class _Kind(NamedTuple):
    """The names that one kind of item goes by."""

    item: str
    id_prefix: str
    content: str


_REASONING = _Kind("reasoning", "rs", "reasoning_text")
_MESSAGE = _Kind("message", "msg", "output_text")
_CALL = _Kind("function_call", "fc", "function_call_arguments")


class ResponseTranslator(Translator):
    def __init__(
        self, store: ResponseStore, request: ResponseRequest, model: TextGeneration, name: str
    ) -> None:
        self._history = _history(store, request)
        conversation = request.conversation(self._history)
        prompt, sampling = model.encode_chat(conversation, request.options(), fits_max_tokens=True)
        super().__init__([prompt], sampling, streams=request.stream)
        self._store = store if request.store else None
        self._tokenizer = model.tokenizer
        self._digits = store.new_digits()
        self._numbers = count()
        self._items: list[Json] = []
        self._open: _Kind | None = None  # the kind of the last item, until it is done
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._num_sent = 0  # of those. A token that adds no text yet waits for the next that does
        wanted = msgspec.to_builtins(request.text and request.text.format) or {"type": "text"}
        self._head = {
            "id": f"resp_{self._digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            **{field: msgspec.to_builtins(getattr(request, field)) for field in _ECHOED},
            "text": {"format": {key: x for key, x in wanted.items() if x is not None}},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            "background": False,
            **dict.fromkeys(["error", "incomplete_details", "usage", "completed_at"]),
        }

    def whole(self, job: Job) -> Json:
        [completion] = job.completions
        delta = Delta(0, list(events_of(completion)), completion.logprobs or [], None)
        *_, last = *self.update(delta), *self.closing(job)
        response: Json = last["response"]
        return response

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response={**self._head, "status": "in_progress", "output": []})

    def update(self, delta: Delta) -> Iterator[Json]:
        self._logprobs += logprobs_json(self._tokenizer, delta.logprobs)
        for event in delta.events:
            yield from self._translate(event)

    def closing(self, job: Job) -> Iterator[Json]:
        [completion] = job.completions
        status = "incomplete" if completion.finish_reason == "length" else "completed"
        if not self._items:
            yield from self._begin(_MESSAGE, role="assistant", content=[])
        yield from self._end(status)
        used, written = completion.prompt_tokens, len(completion.token_ids)
        usage = {
            "input_tokens": used,
            "input_tokens_details": {
                "cached_tokens": completion.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": written,
            "output_tokens_details": {
                "reasoning_tokens": completion.reasoning_tokens,
                "accepted_prediction_tokens": completion.accepted_drafts,
                "rejected_prediction_tokens": completion.rejected_drafts,
            },
            "total_tokens": used + written,
        }
        response = {**self._head, "status": status, "output": self._items, "usage": usage}
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._store:
            self._store.add(self._history, response)
        yield self._event(status, response=response)

    def failure(self, error: InferryError) -> Json:
        """OpenAI's client raises on the nested form, and its documents give the flat one."""
        nested = error_json(error)
        return {
            **nested["error"],
            **nested,
            "type": "error",
            "sequence_number": next(self._numbers),
        }

    def _translate(self, event: Event) -> Iterator[Json]:
        match event:
            case CallStart(_, call_id, name):
                yield from self._begin(_CALL, call_id=call_id, name=name, arguments="")
            case CallEnd():
                yield from self._end("completed")
            case CallArguments(_, text):
                yield self._piece(_CALL, text)
            case Reasoning(text):
                if self._open is not _REASONING:
                    yield from self._begin(_REASONING, summary=[], content=[])
                yield self._piece(_REASONING, text, content_index=0)
            case Text(text):
                if self._open is not _MESSAGE:
                    yield from self._begin(_MESSAGE, role="assistant", content=[])
                logprobs, self._num_sent = self._logprobs[self._num_sent :], len(self._logprobs)
                yield self._piece(_MESSAGE, text, content_index=0, logprobs=logprobs)

    def _begin(self, kind: _Kind, **fields: object) -> Iterator[Json]:
        yield from self._end("completed")
        index = len(self._items)
        item_id = f"{kind.id_prefix}_{self._digits}_{index}"
        item = {"id": item_id, "type": kind.item, "status": "in_progress", **fields}
        self._open, self._pieces = kind, []
        self._items.append(item)
        yield self._event("output_item.added", output_index=index, item=item)
        if kind is not _CALL:
            yield self._item_event("content_part.added", content_index=0, part=self._part(kind, ""))

    def _piece(self, kind: _Kind, text: str, **fields: object) -> Json:
        self._pieces.append(text)
        return self._item_event(f"{kind.content}.delta", delta=text, **fields)

    def _end(self, status: str) -> Iterable[Json]:
        kind, self._open = self._open, None
        if kind is None:
            return
        item, text = {**self._items[-1], "status": status}, "".join(self._pieces)
        if kind is _CALL:
            item["arguments"] = text
            yield self._item_event(f"{kind.content}.done", name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(kind, text)]
            scores = {"logprobs": self._logprobs} if kind is _MESSAGE else {}
            yield self._item_event(f"{kind.content}.done", content_index=0, text=text, **scores)
            yield self._item_event("content_part.done", content_index=0, part=part)
        self._items[-1] = item
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self, kind: _Kind, text: str) -> Json:
        own = {"annotations": [], "logprobs": [*self._logprobs]} if kind is _MESSAGE else {}
        return {"type": kind.content, "text": text, **own}

    def _item_event(self, kind: str, /, **fields: object) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _history(store: ResponseStore, request: ResponseRequest) -> list[Item]:
    earlier = store.items(request.previous_response_id) if request.previous_response_id else []
    if isinstance(request.input, str):
        return [*earlier, MessageItem("user", request.input)]
    return earlier + [
        store.item(x.id) if isinstance(x, ItemReference) else x for x in request.input
    ]
