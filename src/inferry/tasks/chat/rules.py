"""Building a grammar rule by rule, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError

# The model chooses how fixed text is cut into tokens, so a mask allows all that can be accepted.
_HEAD = ['%llguidance {"no_forcing": true}', "TEXT: /(?s:.*)/"]


class GrammarSource(NamedTuple):
    """A grammar, with what its errors need to say where they lie."""

    text: str
    param: str
    owners: tuple[str, ...] = ()  # for each line, the tool that it is about
    passed_over: tuple[str, ...] = ()  # what tools ask for and it doesn't enforce


class Member(NamedTuple):
    rule: str
    is_required: bool


class GrammarRules:
    def __init__(self, param: str) -> None:
        self._param = param
        self._lines = list(_HEAD)
        self._owners = [""] * len(_HEAD)
        self._names: dict[tuple[str, bool, bool], str] = {}
        self._size = self._num_declared = 0
        self.owner = ""  # of the rules that are added next
        self.passed_over: list[str] = []

    def add(self, body: str, *, is_lexeme: bool = False, is_lazy: bool = False) -> str:
        """Returns its name. A lazy one is a lexeme that ends at its first match."""
        key = body, is_lexeme, is_lazy
        if key not in self._names:
            name = self._names[key] = f"{'R' if is_lexeme else 'r'}{len(self._lines)}"
            self.define(f"{name}[lazy]" if is_lazy else name, body)
        return self._names[key]

    def declare(self) -> str:
        """A name that rules can use before it is defined."""
        self._num_declared += 1
        return f"d{self._num_declared}"

    def define(self, name: str, body: str) -> None:
        self.count(body)
        self._lines.append(f"{name}: {body}")
        self._owners.append(self.owner)

    def add_json(self, schema: Json) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def add_until(self, marker: str) -> str:
        """Any text, up to and with the marker."""
        return self.add(f"TEXT {literal(marker)}", is_lazy=True)

    def add_members(self, members: Sequence[Member], comma: str, other: str = "") -> str:
        """In their order and then any number of `other`, with commas between those there are."""
        rest = f"({comma} {other})*" if other else ""
        firsts = [f"{other} {rest}"] if other else []  # a way to go on from each that can be first
        for rule, is_required in reversed(members):
            firsts = [f"{rule} {rest}", *([] if is_required else firsts)]
            rest = self.add(f"({comma} {rule}){'' if is_required else '?'} {rest}")
        may_be_none = not any(each.is_required for each in members)
        return f"({' | '.join(firsts)}){'?' if may_be_none else ''}" if firsts else ""

    def count(self, text: str, limit: int | None = None) -> None:
        self._size += len(text)
        if self._size > (limit := limit or limits.GRAMMAR_CHARACTERS):
            raise InvalidRequestError(
                f"The grammar of {self._param} has over {limit} characters.", param=self._param
            )

    def source(self, start: str, *others: Json) -> GrammarSource:
        own = {"name": "main", "lark_grammar": "\n".join([*self._lines, f"start: {start}"])}
        text = json.dumps({"grammars": [own, *others]})
        return GrammarSource(text, self._param, tuple(self._owners), tuple(self.passed_over))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def pattern(regex: str) -> str:
    return f"/{regex}/" if regex else ""


def one_of(texts: Iterable[str]) -> str:
    return "({})".format(" | ".join(literal(each) or '""' for each in texts))


def without(*markers: str) -> str:
    """Any text that holds none of them."""
    return f"~(TEXT {one_of(markers)} TEXT)"
