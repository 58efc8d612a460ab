"""Writing the grammars of an answer, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.conversation import OutputFormat, Tool
from inferry.core.errors import InvalidRequestError
from inferry.tasks.chat.markup import PARAMETER_END, CallFormat, Markup, ValueKind
from inferry.tasks.chat.schemas import Parameter, arguments_of, enforced

# The model chooses how fixed text is cut into tokens, so a mask allows all that can be accepted.
_HEAD = ['%llguidance {"no_forcing": true}', "TEXT: /(?s:.*)/"]


class Source(NamedTuple):
    """A grammar, with what its errors need to say where they lie."""

    text: str
    param: str
    owners: tuple[str, ...] = ()  # for each line, the tool that it is about
    passed_over: tuple[str, ...] = ()  # what tools ask for and it doesn't enforce


def text_grammar(markup: Markup) -> Source:
    """Any text in which no call begins."""
    rules = _Rules("tools")
    starts = markup.call_starts
    lead = "" if markup.calls_lead else "TEXT "
    banned = f" & ~({lead}{_one_of(starts)} TEXT)" if starts else ""
    return rules.source(markup, rules.add(f"TEXT{banned}", is_lexeme=True))


def typed_grammar(markup: Markup, wanted: OutputFormat) -> Source:
    rules, definition = _Rules(wanted.param), wanted.definition
    if wanted.kind == "json":
        return rules.source(markup, rules.add_json(enforced(definition)))
    if wanted.kind == "choice":
        return rules.source(markup, rules.add(_one_of(definition), is_lexeme=True))
    rules.count(definition, limits.RULE_CHARACTERS if wanted.kind == "grammar" else None)
    try:
        lark = any_to_lark(definition) if wanted.kind == "grammar" else _regex_rule(definition)
    except Exception as error:  # its converter raises all kinds
        raise InvalidRequestError(
            f"{wanted.param} is neither Lark with a start rule, nor GBNF: {str(error)[:200]}",
            param=wanted.param,
        ) from None
    return rules.source(markup, "@answer", {"name": "answer", "lark_grammar": lark})


class CallGrammar:
    """Calls of the tools given, each held to its schema."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self._form, self._rules = form, _Rules("tools")
        self.parameters: dict[str, dict[str, ValueKind]] = {tool.name: {} for tool in tools}
        self._call = self._rules.add(" | ".join(map(self._add_tool, tools)))

    def source(self, markup: Markup, *, parallel: bool, follows_text: bool) -> Source:
        form, rules = self._form, self._rules
        trigger = _one_of(form.triggers)
        start = rules.add(f"TEXT {trigger}", is_lazy=True) if follows_text else trigger
        more = ""
        if parallel and form.separator:
            more = f"({_literal(form.separator)} {self._call}){{0,{limits.TOOL_CALLS - 1}}}"
        # A line may end before the answer does. Without this, that would force another call.
        ending = f'{_literal(form.closing)} "\\n"?' if more else _literal(form.closing)
        return rules.source(
            markup, f"{start} {_literal(form.opening)} {self._call} {more} {ending}"
        )

    def _add_tool(self, tool: Tool) -> str:
        form, rules = self._form, self._rules
        rules.owner = tool.name
        schema = enforced(arguments_of(tool), None if tool.strict else rules.passed_over)
        if form.syntax == "json":
            arguments = rules.add_json(schema)
        else:
            arguments = self._add_parameters(tool, Parameter.all_of(tool, schema))
        head = _literal(tool.name + form.before_arguments)
        return rules.add(f"{head} {arguments} {_literal(form.after_arguments)}")

    def _add_parameters(self, tool: Tool, parameters: list[Parameter]) -> str:
        """In their order, with commas between those that are there if the format has any."""
        comma = _literal(", " if self._form.syntax == "python" else "")
        firsts: list[str] = []  # a way to go on for each that can be the first
        rest: list[str] = []
        for each in reversed(parameters):
            self.parameters[tool.name][each.key], value = self._value(each)
            own = self._rules.add(f"{_literal(self._form.parameter_start(each.key))} {value}")
            firsts = [" ".join([own, *rest]), *([] if each.is_required else firsts)]
            rest.insert(0, f"({comma} {own})" if each.is_required else f"({comma} {own})?")
        may_be_none = not any(each.is_required for each in parameters)
        return f"({' | '.join(firsts)}){'?' if may_be_none else ''}" if firsts else ""

    def _value(self, parameter: Parameter) -> tuple[ValueKind, str]:
        words = ["None"] if parameter.takes("null") else []
        end = _literal(PARAMETER_END) if self._form.syntax == "xml" else ""
        if end and (others := parameter.types_beside_text):
            return others, self._rules.add(f"TEXT {end}", is_lazy=True)
        if end and (lengths := parameter.lengths):
            body = f"/(?s:.{{{lengths}}})/ & ~(TEXT {_literal(PARAMETER_END.strip())} TEXT)"
            return "text", self._rules.add(f"({body}) {end}", is_lazy=True)
        if end and parameter.is_text:
            texts = _one_of([*parameter.choices, *words, *(["null"] if words else [])])
            body = "TEXT" if parameter.takes("string") else texts
            return "text_or_null" if words else "text", self._rules.add(
                f"{body} {end}", is_lazy=True
            )
        words += ["True", "False"] if parameter.takes("boolean") else []
        ways = [self._rules.add_json(parameter.schema), *map(_literal, words)]
        return "json", f"({' | '.join(ways)}) {end}"


class _Rules:
    def __init__(self, param: str) -> None:
        self._param = param
        self._lines = list(_HEAD)
        self._owners = [""] * len(_HEAD)
        self._size = 0
        self.owner = ""  # of the rules that are added next
        self.passed_over: list[str] = []

    def add(self, body: str, *, is_lexeme: bool = False, is_lazy: bool = False) -> str:
        """Returns its name. A lazy one is a lexeme that ends at its first match."""
        name = f"{'R' if is_lexeme else 'r'}{len(self._lines)}"
        self.count(body)
        self._lines.append(f"{name}{'[lazy]' if is_lazy else ''}: {body}")
        self._owners.append(self.owner)
        return name

    def add_json(self, schema: Json) -> str:
        return self.add(f"%json {json.dumps(schema)}")

    def count(self, text: str, limit: int | None = None) -> None:
        self._size += len(text)
        if self._size > (limit := limit or limits.GRAMMAR_CHARACTERS):
            raise InvalidRequestError(
                f"The grammar of {self._param} has over {limit} characters.", param=self._param
            )

    def source(self, markup: Markup, answer: str, *others: Json) -> Source:
        """Any reasoning comes before the answer."""
        if tags := markup.reasoning:
            reasoning = self.add(f"TEXT {_literal(tags.closing)}", is_lazy=True)
            reasoning += f" {_literal(tags.gap)}"
            if not markup.is_reasoning:
                reasoning = f"({self.add(_one_of(tags.openings), is_lazy=True)} {reasoning})?"
            answer = f"{reasoning} {answer}"
        own = {"name": "main", "lark_grammar": "\n".join([*self._lines, f"start: {answer}"])}
        text = json.dumps({"grammars": [own, *others]})
        return Source(text, self._param, tuple(self._owners), tuple(self.passed_over))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _one_of(texts: Iterable[str]) -> str:
    return "({})".format(" | ".join(_literal(each) or '""' for each in texts))


def _regex_rule(pattern: str) -> str:
    return f"start: /{regex_to_lark(pattern, 'dw')}/"
