"""Telling an answer's reasoning, text and calls apart as it arrives."""

import re
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from inferry.core.conversation import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Reasoning,
    Text,
    ToolCall,
)
from inferry.tasks.chat.markup import (
    PARAMETER_END,
    CallFormat,
    Markup,
    ReasoningTags,
    ValueKind,
    to_json,
)

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_AFTER_WORD = re.compile(r"[^\w.+-]")


class _EndOfTextError(Exception):
    pass


class AnswerParser:
    """Gives the same events, but for where they are cut, however the text is cut into pieces.

    A grammar has already held each call to its format, so this only finds the parts.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = ""  # that is still to be read
        self._is_whole = False
        self._events: list[Event] = []
        self._arguments: list[str] = []
        self._num_calls = 0
        self._reading = self._answer()
        self.is_reasoning = markup.is_reasoning

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        self._text += text
        self._is_whole = last
        with suppress(_EndOfTextError):
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _answer(self) -> Reading[None]:
        markup, starts = self._markup, self._markup.call_starts
        tags = markup.reasoning
        if tags and (markup.is_reasoning or (yield from self._skip(*tags.openings))):
            yield from self._reasoning(tags)
            is_padded = True
        else:
            is_padded = markup.calls is not None and not markup.continues
        if not (markup.calls_lead and (yield from self._peek(starts))):
            if is_padded and markup.has_free_text:
                yield from self._skip_spaces()
            ends = () if markup.calls_lead else starts
            self._text = (
                yield from self._until(ends, partial(self._emit, Text), trims=True)
            ) + self._text
        assert markup.calls
        yield from self._calls(markup.calls)

    def _reasoning(self, tags: ReasoningTags) -> Reading[None]:
        self.is_reasoning = True
        yield from self._skip_spaces()
        yield from self._until([tags.closing], partial(self._emit, Reasoning), trims=True)
        self.is_reasoning = False
        yield from self._skip(tags.gap)

    def _calls(self, form: CallFormat) -> Reading[None]:
        yield from self._until([trigger + form.opening for trigger in form.triggers])
        while True:
            pieces: list[str] = []
            yield from self._until([form.before_arguments], pieces.append)
            yield from self._call(form, "".join(pieces))
            yield from self._until([form.separator] if form.separator else [])

    def _call(self, form: CallFormat, name: str) -> Reading[None]:
        start = CallStart(self._num_calls, f"call_{secrets.token_hex(12)}", name)
        self._events.append(start)
        self._arguments = []
        if form.syntax == "json":
            yield from self._json()
        else:
            yield from self._parameters(form, (self._markup.tools or {}).get(name, {}))
        self._events.append(CallEnd(ToolCall(start.id, name, "".join(self._arguments))))
        self._num_calls += 1

    def _parameters(self, form: CallFormat, kinds: Mapping[str, ValueKind]) -> Reading[None]:
        """Turns them into a JSON object."""
        keys = {form.parameter_start(key): key for key in kinds}
        self._write("{")
        comma = ""
        while (found := (yield from self._until([*keys, form.after_arguments]))) in keys:
            self._write(f"{comma}{to_json(keys[found])}: ")
            comma, kind = ", ", kinds[keys[found]]
            nulls = [word + PARAMETER_END for word in ("null", "None")]
            if kind == "json" or (kind == "text_or_null" and (yield from self._peek(nulls))):
                yield from self._json()
            elif isinstance(kind, frozenset):
                pieces: list[str] = []
                yield from self._until([PARAMETER_END], pieces.append)
                self._write(to_json(_typed("".join(pieces), kind)))
            else:
                self._write('"')
                yield from self._until([PARAMETER_END], lambda x: self._write(to_json(x)[1:-1]))
                self._write('"')
        self._write("}")

    def _json(self) -> Reading[None]:
        """One value, which may also be Python's True, False or None."""
        yield from self._skip_spaces()
        if self._text[0] not in '{["':
            while not (after := _AFTER_WORD.search(self._text)):
                yield from self._more()
            word = self._take(after.start())
            self._write(_PYTHON_WORDS.get(word, word))
            return
        depth, in_string, is_escaped = 0, False, False
        while True:
            for count, character in enumerate(self._text, 1):
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    in_string = not in_string
                elif in_string:
                    is_escaped = character == "\\"
                else:
                    depth += (character in "{[") - (character in "]}")
                if not depth and not in_string:
                    self._write(self._take(count))
                    return
            self._write(self._take(len(self._text)))
            yield from self._more()

    def _until(
        self, markers: Sequence[str], use: Callable[[str], object] = len, *, trims: bool = False
    ) -> Reading[str]:
        """Passes on the text before the first marker, and reads and returns the marker.

        `trims` drops the white space before it.
        """
        while not (found := [(at, x) for x in markers if (at := self._text.find(x)) >= 0]):
            certain = self._text if self._is_whole else _without_start_of(markers, self._text)
            holds_spaces = trims and markers and not self._is_whole
            use(self._take(len(certain.rstrip() if holds_spaces else certain)))
            yield from self._more()
        at, marker = min(found)
        before = self._take(at)
        use(before.rstrip() if trims else before)
        return self._take(len(marker))

    def _peek(self, starts: Sequence[str]) -> Reading[bool]:
        """Whether the text goes on with one of these."""
        while not self._text.startswith(tuple(starts)):
            if self._is_whole or not any(start.startswith(self._text) for start in starts):
                return False
            yield
        return True

    def _skip(self, *starts: str) -> Reading[bool]:
        if is_there := (yield from self._peek(starts)):
            self._take(len(next(filter(self._text.startswith, starts))))
        return is_there

    def _skip_spaces(self) -> Reading[None]:
        while not (text := self._text.lstrip()):
            yield from self._more()
        self._text = text

    def _more(self) -> Reading[None]:
        if self._is_whole:
            raise _EndOfTextError
        yield

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _emit(self, kind: Callable[[str], Event], text: str) -> None:
        if text:
            self._events.append(kind(text))

    def _write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        self._emit(partial(CallArguments, self._num_calls), arguments)


def _typed(text: str, types: frozenset[type]) -> object:
    with suppress(ValueError, RecursionError):
        if type(value := msgspec.json.decode(_PYTHON_WORDS.get(text, text))) in types:
            return value
    return text


def _without_start_of(markers: Sequence[str], text: str) -> str:
    """Without an ending that may turn out to be one of the markers."""
    first = max(0, len(text) - max(map(len, markers), default=0))
    starts = (i for i in range(first, len(text)) if any(x.startswith(text[i:]) for x in markers))
    return text[: next(starts, len(text))]
