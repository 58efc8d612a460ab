"""Telling an answer's reasoning, text and calls apart as it arrives."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from inferry.core.conversation import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Reasoning,
    Text,
    ToolCall,
)
from inferry.tasks.chat import harmony
from inferry.tasks.chat.arguments import ArgumentReader
from inferry.tasks.chat.markup import NAME_CHARACTERS, CallFormat, Markup
from inferry.tasks.chat.scanner import EndOfTextError, Reading, Scanner

_AFTER_NAME = re.compile(f"[^{NAME_CHARACTERS}]")


class AnswerParser:
    """Gives the same events, but for where they are cut, however the text is cut into pieces.

    A grammar has already held each call to its format, so this only finds the parts.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._num_calls = 0
        self._has_text = False
        self._reading = self._channels() if markup.has_channels else self._answer()
        self.is_reasoning = markup.is_reasoning

    def push(self, text: str, *, last: bool = False) -> list[Event]:
        self._scanner.text += text
        self._scanner.is_whole = last
        with suppress(EndOfTextError):
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _answer(self) -> Reading[None]:
        markup, scanner, starts = self._markup, self._scanner, self._markup.call_starts
        tags = markup.reasoning
        if tags and (markup.is_reasoning or (yield from scanner.skip(*tags.openings))):
            yield from self._reasoning(tags.closing)
            yield from scanner.skip(tags.gap)
            is_padded = True
        else:
            is_padded = markup.calls is not None and not markup.continues
        if not (markup.calls_lead and (yield from scanner.peek(starts))):
            if is_padded and markup.has_free_text:
                yield from scanner.skip_spaces()
            ends = () if markup.calls_lead else starts
            start = yield from scanner.until(ends, self._write_text, trims=True)
            scanner.text = start + scanner.text
        assert markup.calls
        yield from self._calls(markup.calls)

    def _channels(self) -> Reading[None]:
        """Harmony's messages, up to the final one or a call."""
        markup, scanner = self._markup, self._scanner
        if markup.continues or not (yield from scanner.peek([harmony.CHANNEL, harmony.RECIPIENT])):
            yield from scanner.until([harmony.END], self._write_text)
            yield from scanner.skip(harmony.START)
        while not (markup.calls and (yield from scanner.peek(markup.calls.triggers))):
            header = (yield from scanner.before([harmony.MESSAGE])) + harmony.MESSAGE
            is_final = harmony.FINAL_CHANNEL in header
            if is_final or header == harmony.PREAMBLE:
                self._write_text("\n\n" if self._has_text else "")
                yield from scanner.until(
                    [harmony.END] if markup.has_free_text else [], self._write_text
                )
            elif not markup.reasoning:
                self._write_text(header)
                self._write_text((yield from scanner.until([harmony.END], self._write_text)))
            elif self._has_text:  # no API has a place for reasoning after text
                yield from scanner.until([harmony.END])
            else:
                yield from self._reasoning(harmony.END)
            if is_final:
                yield from scanner.until([])
            yield from scanner.skip(harmony.START)
        yield from self._calls(markup.calls)

    def _reasoning(self, closing: str) -> Reading[None]:
        self.is_reasoning = True
        yield from self._scanner.skip_spaces()
        yield from self._scanner.until([closing], partial(self._emit, Reasoning), trims=True)
        self.is_reasoning = False

    def _calls(self, form: CallFormat) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.until([trigger + form.opening for trigger in form.triggers])
        while True:
            name = yield from scanner.word(_AFTER_NAME)
            yield from scanner.until([form.before_arguments])
            yield from self._call(form, name)
            yield from scanner.until([form.separator] if form.separator else [])

    def _call(self, form: CallFormat, name: str) -> Reading[None]:
        def write(piece: str) -> None:
            pieces.append(piece)
            self._emit(partial(CallArguments, start.index), piece)

        pieces: list[str] = []
        start = CallStart(self._num_calls, f"call_{secrets.token_hex(12)}", name)
        self._events.append(start)
        kinds = (self._markup.tools or {}).get(name, {})
        yield from ArgumentReader(self._scanner, write).read(form, kinds)
        self._events.append(CallEnd(ToolCall(start.id, name, "".join(pieces))))
        self._num_calls += 1

    def _write_text(self, text: str) -> None:
        self._has_text |= bool(text)
        self._emit(Text, text)

    def _emit(self, kind: Callable[[str], Event], text: str) -> None:
        if text:
            self._events.append(kind(text))
