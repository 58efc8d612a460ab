"""Turning one choice's tokens into events, and in the end into a `Completion`."""

import codecs
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from inferry.core.conversation import CallArguments, CallEnd, CallStart, Event, Reasoning, Text
from inferry.core.generation import Completion, FinishReason
from inferry.tasks.chat.forms import Form
from inferry.tasks.chat.parser import AnswerParser
from inferry.tasks.text_stream import TextStream
from inferry.tasks.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class AnswerReader:
    """Stop strings end only free text. They would break a call or a typed answer."""

    def __init__(
        self, tokenizer: Tokenizer, form: Form, stop: Sequence[str], end_tokens: Collection[int]
    ) -> None:
        self.completion = Completion()
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._opens_text, self._spelled = form.opens_text, form.spelled
        self._decoder = _Utf8Decoder("replace")
        self._parser = AnswerParser(form.markup) if form.markup else None
        closes_gaps = tokenizer.closes_gaps and not form.is_typed
        self._stream = TextStream(() if form.is_typed else stop, closes_gaps=closes_gaps)
        self._events: list[Event] = []

    @property
    def has_stopped(self) -> bool:
        return self._stream.stop_string is not None

    def read(self, tokens: list[int], ending: FinishReason | None = None) -> list[Event]:
        """Returns what is now certain."""
        self.completion.token_ids += tokens
        events = [event for token in tokens for event in self._on_token(token)]
        if ending:
            events += self._on_piece(b"", last=True)
        events = list(_joined(events))
        self._events += events
        if ending:
            self._complete(ending)
        return events

    def _on_token(self, token: int) -> Iterable[Event]:
        tokenizer = self._tokenizer
        if tokenizer.is_special(token) and token not in self._spelled:
            return self._on_text("", special=tokenizer.piece(token).decode())
        if token in self._end_tokens:
            return ()
        opens, self._opens_text = self._opens_text, False
        return self._on_piece(tokenizer.opening_piece(token) if opens else tokenizer.piece(token))

    def _on_piece(self, piece: bytes, *, last: bool = False) -> Iterable[Event]:
        text = self._decoder.decode(piece, last)
        if self._parser is None:
            return self._on_text(text, last=last)
        events: list[Event] = []
        was_reasoning = self._parser.is_reasoning
        for event in self._parser.push(text, last=last):
            if isinstance(event, Text):
                events += self._on_text(event.text)
                continue
            if isinstance(event, CallStart):
                events += self._on_text("", last=True)
            if not self.has_stopped:
                events.append(event)
        if not last and (was_reasoning or self._parser.is_reasoning):
            self.completion.reasoning_tokens += 1
        return [*events, *self._on_text("", last=True)] if last else events

    def _on_text(self, text: str, *, special: str = "", last: bool = False) -> Iterable[Event]:
        text = "" if self.has_stopped else self._stream.push(text, special=special, last=last)
        return [Text(text)] if text else ()

    def _complete(self, ending: FinishReason) -> None:
        completion, events = self.completion, self._events
        completion.text = "".join(each.text for each in events if isinstance(each, Text))
        completion.reasoning = "".join(each.text for each in events if isinstance(each, Reasoning))
        completion.tool_calls = [each.call for each in events if isinstance(each, CallEnd)]
        completion.stop_string = self._stream.stop_string
        ending = "stop" if self.has_stopped else ending
        completion.finish_reason = (
            "tool_calls" if ending == "stop" and completion.tool_calls else ending
        )
        self._events = []


def events_of(completion: Completion) -> Iterator[Event]:
    """Those of a whole answer."""
    yield from [Reasoning(completion.reasoning)] if completion.reasoning else ()
    yield from [Text(completion.text)] if completion.text else ()
    for index, call in enumerate(completion.tool_calls):
        yield CallStart(index, call.id, call.name)
        yield CallArguments(index, call.arguments_json)
        yield CallEnd(call)


def _joined(events: list[Event]) -> Iterator[Event]:
    """With one event for each run of pieces."""
    for _, run in groupby(events, type):
        first, *rest = run
        if rest and isinstance(first, Text | Reasoning | CallArguments):
            yield replace(first, text="".join(vars(each)["text"] for each in (first, *rest)))
        else:
            yield from (first, *rest)
