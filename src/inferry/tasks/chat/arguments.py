"""Turning a call's arguments into JSON as they arrive, whatever syntax they are written in."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from inferry.tasks.chat.markup import PARAMETER_END, CallFormat, ValueKind
from inferry.tasks.chat.notation import (
    DELIMITERS,
    GEMMA_QUOTE,
    PYTHON_ESCAPES,
    PYTHON_WORDS,
    to_json,
)
from inferry.tasks.chat.scanner import Reading, Scanner

_DELIMITER = re.compile(f"[{DELIMITERS}]")
_XML_ENDS = (f"\n{PARAMETER_END}", PARAMETER_END)
_XML_NULLS = [word + end for word in ("null", "None") for end in _XML_ENDS]


class ArgumentReader:
    def __init__(self, scanner: Scanner, write: Callable[[str], object]) -> None:
        self._scanner, self._write = scanner, write

    def read(self, form: CallFormat, kinds: Mapping[str, ValueKind]) -> Reading[None]:
        if form.syntax in ("json", "gemma"):
            yield from self._value()
            return
        keys = {form.parameter_start(key): key for key in kinds}
        self._write("{")
        comma = ""
        while (found := (yield from self._scanner.until([*keys, form.after_arguments]))) in keys:
            self._write(f"{comma}{to_json(keys[found])}: ")
            comma = ", "
            yield from self._parameter(kinds[keys[found]])
        self._write("}")

    def _parameter(self, kind: ValueKind) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip("\n")
        if kind == "json" or (kind == "text_or_null" and (yield from scanner.peek(_XML_NULLS))):
            yield from self._value()
        elif isinstance(kind, frozenset):
            self._write(to_json(_typed((yield from scanner.before(_XML_ENDS)), kind)))
        else:
            yield from self._plain_string(*_XML_ENDS)

    def _value(self) -> Reading[None]:
        """In JSON, which stays as it was written, or in any notation."""
        scanner, depth = self._scanner, 0
        yield from scanner.skip_spaces()
        while True:
            character = yield from scanner.next_character()
            if character == '"':
                yield from self._json_string()
            elif character == "'":
                yield from self._python_string()
            elif (yield from scanner.skip(GEMMA_QUOTE)):
                yield from self._plain_string(GEMMA_QUOTE)
            elif _DELIMITER.match(character):
                depth += (character in "{[") - (character in "]}")
                self._write(scanner.take(1))
            else:
                word = yield from scanner.word(_DELIMITER)
                is_key = scanner.text.startswith(":")
                self._write(to_json(word) if is_key else PYTHON_WORDS.get(word, word))
            if not depth:
                return

    def _json_string(self) -> Reading[None]:
        scanner = self._scanner
        self._write(scanner.take(1))
        while (yield from scanner.until(['"', "\\"], self._write)) == "\\":
            yield from scanner.next_character()
            self._write(f"\\{scanner.take(1)}")
        self._write('"')

    def _python_string(self) -> Reading[None]:
        scanner = self._scanner
        scanner.take(1)
        self._write('"')
        while (yield from scanner.until(["'", "\\"], self._write_text)) == "\\":
            yield from scanner.next_character()
            escaped = scanner.take(1)
            self._write_text(PYTHON_ESCAPES.get(escaped, f"\\{escaped}"))
        self._write('"')

    def _plain_string(self, *ends: str) -> Reading[None]:
        self._write('"')
        yield from self._scanner.until(ends, self._write_text)
        self._write('"')

    def _write_text(self, text: str) -> None:
        self._write(to_json(text)[1:-1])


def _typed(text: str, types: frozenset[type]) -> object:
    with suppress(ValueError, RecursionError):
        if type(value := msgspec.json.decode(PYTHON_WORDS.get(text, text))) in types:
            return value
    return text
