"""Writing the grammars of an answer, in llguidance's dialect of Lark."""

from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from inferry.core import limits
from inferry.core.conversation import OutputFormat, Tool
from inferry.core.errors import InvalidRequestError
from inferry.tasks.chat import harmony
from inferry.tasks.chat.markup import PARAMETER_END, CallFormat, Markup, ValueKind
from inferry.tasks.chat.rules import (
    GrammarRules,
    GrammarSource,
    Member,
    literal,
    one_of,
    pattern,
    without,
)
from inferry.tasks.chat.schemas import Parameter, arguments_of, enforced
from inferry.tasks.chat.value_rules import ValueRules

_LINE = literal("\n")


def text_grammar(markup: Markup) -> GrammarSource:
    """Any text in which no call begins."""
    rules, starts = GrammarRules("tools"), markup.call_starts
    before = _reasoning(rules, markup)
    if markup.has_channels:
        starts = [harmony.END]
        before += "" if markup.continues else f" {_asides(rules, markup)} {one_of(harmony.FINALS)}"
    lead = "" if markup.calls_lead and not markup.has_channels else "TEXT "
    banned = f" & ~({lead}{one_of(starts)} TEXT)" if starts else ""
    return rules.source(f"{before} {rules.add(f'TEXT{banned}', is_lexeme=True)}")


def typed_grammar(markup: Markup, wanted: OutputFormat) -> GrammarSource:
    rules, definition = GrammarRules(wanted.param), wanted.definition
    before = _reasoning(rules, markup)
    if markup.has_channels:
        before += f" {one_of(harmony.FINALS)}"
    if wanted.kind == "json":
        return rules.source(f"{before} {rules.add_json(enforced(definition))}")
    if wanted.kind == "choice":
        return rules.source(f"{before} {rules.add(one_of(definition), is_lexeme=True)}")
    rules.count(definition, limits.RULE_CHARACTERS if wanted.kind == "grammar" else None)
    try:
        lark = any_to_lark(definition) if wanted.kind == "grammar" else _regex_rule(definition)
    except Exception as error:  # its converter raises all kinds
        raise InvalidRequestError(
            f"{wanted.param} is neither Lark with a start rule, nor GBNF: {str(error)[:200]}",
            param=wanted.param,
        ) from None
    return rules.source(f"{before} @answer", {"name": "answer", "lark_grammar": lark})


class CallGrammar:
    """Calls of the tools given, each held to its schema."""

    def __init__(self, form: CallFormat, tools: Sequence[Tool]) -> None:
        self._form, self._rules = form, GrammarRules("tools")
        self.parameters: dict[str, dict[str, ValueKind]] = {tool.name: {} for tool in tools}
        self._call = self._rules.add(" | ".join(map(self._add_tool, tools)))

    def source(self, markup: Markup, *, parallel: bool, must_call: bool) -> GrammarSource:
        form, rules = self._form, self._rules
        start = one_of(form.triggers)
        if markup.has_channels and markup.continues:
            rest = literal(harmony.END) if must_call else rules.add_until(harmony.END)
            start = f"{rest} {literal(harmony.START)} {start}"
        elif markup.has_channels and markup.has_free_text and not must_call:
            start = f"{_asides(rules, markup)} {start}"
        elif not (must_call or markup.calls_lead):
            start = rules.add(f"TEXT {start}", is_lazy=True)
        more = ""
        if parallel and form.separator:
            more = f"({literal(form.separator)} {self._call}){{0,{limits.TOOL_CALLS - 1}}}"
        # A line may end before the answer does. Without this, that would force another call.
        ending = f"{literal(form.closing)} {_LINE}?" if more else literal(form.closing)
        calls = f"{start} {literal(form.opening)} {self._call} {more} {ending}"
        return rules.source(f"{_reasoning(rules, markup)} {calls}")

    def _add_tool(self, tool: Tool) -> str:
        form, rules = self._form, self._rules
        rules.owner = tool.name
        schema = enforced(arguments_of(tool), None if tool.strict else rules.passed_over)
        if form.syntax == "json":
            arguments = rules.add_json(schema)
        elif form.syntax == "gemma":
            arguments = ValueRules(rules, "gemma", schema).add(schema)
        else:
            values = ValueRules(rules, "python", schema)
            members = [self._member(tool, x, values) for x in Parameter.all_of(tool, schema)]
            arguments = rules.add_members(members, "/, ?/" if form.syntax == "python" else "")
        head = f"{literal(tool.name)} {pattern(form.after_name)} {literal(form.before_arguments)}"
        tail = f"{pattern(form.extra)} {literal(form.after_arguments)}".strip()
        head, tail = (each and rules.add(each, is_lexeme=True) for each in (head, tail))
        return rules.add(f"{head} {arguments} {tail}")

    def _member(self, tool: Tool, parameter: Parameter, values: ValueRules) -> Member:
        kind: ValueKind = "json"
        if self._form.syntax == "xml":
            kind, value = self._xml_value(parameter)
            value += f" {_LINE}?"
        else:
            value = values.add(parameter.node)
        self.parameters[tool.name][parameter.key] = kind
        start = literal(self._form.parameter_start(parameter.key))
        return Member(self._rules.add(f"{start} {value}"), parameter.is_required)

    def _xml_value(self, parameter: Parameter) -> tuple[ValueKind, str]:
        """With its closing tag."""
        rules = self._rules
        words = ["None"] if parameter.takes("null") else []
        if others := parameter.types_beside_text:
            return others, rules.add_until(PARAMETER_END)
        if lengths := parameter.lengths:
            return "text", self._xml_text(f"/(?s:.{{{lengths}}})/ & {without(PARAMETER_END)}")
        if parameter.is_text:
            kind: ValueKind = "text_or_null" if words else "text"
            if parameter.takes("string"):
                return kind, rules.add_until(PARAMETER_END)
            return kind, self._xml_text(one_of([*parameter.choices, *words, *(words and ["null"])]))
        words += ["True", "False"] if parameter.takes("boolean") else []
        ways = " | ".join([rules.add_json(parameter.schema), *map(literal, words)])
        end = one_of([PARAMETER_END, f"\n{PARAMETER_END}"])
        return "json", f"{_LINE}? ({ways}) {end}"

    def _xml_text(self, value: str) -> str:
        """The new line on each side may be left out, unless the value has one of its own there."""
        value = self._rules.add(value, is_lexeme=True)
        opened = self._rules.add(f"{_LINE} {value} | ({value} & ~({_LINE} TEXT))", is_lexeme=True)
        closed = f"{opened} {_LINE} | ({opened} & ~(TEXT {_LINE}))"
        return self._rules.add(f"({closed}) {literal(PARAMETER_END)}", is_lazy=True)


def _reasoning(rules: GrammarRules, markup: Markup) -> str:
    """What may come before any answer."""
    if not (tags := markup.reasoning):
        return ""
    # Families differ in the gap, which matters only where an answer's first character does.
    gap = literal(tags.gap) if markup.calls_lead or markup.has_channels else f"{_LINE}{{0,2}}"
    rest = f"{rules.add_until(tags.closing)} {gap}"
    if markup.is_reasoning:
        return rest
    openings = [tags.opening] if markup.has_channels else tags.openings
    return f"({rules.add(one_of(openings), is_lazy=True)} {rest})?"


def _asides(rules: GrammarRules, markup: Markup) -> str:
    """Harmony's messages that count as text, and that another message must follow."""
    headers = [harmony.PREAMBLE] if markup.reasoning else [harmony.ANALYSIS, harmony.PREAMBLE]
    rest = f"{rules.add_until(harmony.END)} {literal(harmony.START)}"
    return " ".join(f"({literal(header)} {rest})?" for header in headers)


def _regex_rule(regex: str) -> str:
    return f"start: /{regex_to_lark(regex, 'dw')}/"
