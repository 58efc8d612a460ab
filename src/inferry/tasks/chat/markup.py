"""How each family of models writes its calls and its reasoning."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from inferry.core.conversation import ToolCall

# How a parameter's value is written where the arguments aren't one JSON object. A set means as
# text, unless that text is the JSON of one of its types.
ValueKind = Literal["json", "text", "text_or_null"] | frozenset[type]

PARAMETER_END = "\n</parameter>\n"


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    gap: str  # before the answer

    @property
    def openings(self) -> list[str]:
        return [space + self.opening for space in ("", " ", "\n", "\n\n")]


REASONING_TAGS = (
    ReasoningTags("<think>", "</think>", "\n\n"),
    ReasoningTags("[THINK]", "[/THINK]", ""),
)


@dataclass(frozen=True)
class CallFormat:
    """trigger opening CALL (separator CALL)* closing, where a CALL is

    NAME before_arguments ARGUMENTS after_arguments
    """

    name: str
    triggers: tuple[str, ...]  # each says that calls begin. The first is the usual one
    opening: str
    before_arguments: str
    after_arguments: str
    separator: str | None  # None if an answer can have only one call
    closing: str = ""
    syntax: Literal["json", "xml", "python"] = "json"
    is_bare: bool = False  # ordinary text could hold a trigger, so only an answer's start counts

    @property
    def text(self) -> str:
        """All of its fixed text, for finding the special tokens that it uses."""
        fixed = self.opening, self.before_arguments, self.after_arguments, self.closing
        return " ".join([*self.triggers, *fixed])

    def heads(self, names: Sequence[str]) -> list[str]:
        """Every way in which calls can begin, up to their first arguments."""
        return [
            trigger + self.opening + name + self.before_arguments
            for trigger in self.triggers
            for name in names
        ]

    def parameter_start(self, key: str) -> str:
        return f"<parameter={key}>\n" if self.syntax == "xml" else f"{key}="

    def is_in(self, text: str, name: str) -> bool:
        """Whether the text holds a call of that name. An id may follow the name."""
        start, before = self.triggers[0] + self.opening + name, self.before_arguments
        return bool(re.search(rf"{re.escape(start)}(\[CALL_ID\]\w+)?{re.escape(before)}", text))

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            call.name + self.before_arguments + self._write(call.arguments) + self.after_arguments
            for call in calls
        )
        joined = (self.separator or "\n" + self.triggers[0]).join(written)
        return self.triggers[0] + self.opening + joined + self.closing

    def _write(self, arguments: Mapping[str, Any]) -> str:
        def value(x: Any) -> str:
            if self.syntax == "xml":
                return (x if isinstance(x, str) else to_json(x)) + PARAMETER_END
            return repr(x) if x is None or isinstance(x, bool) else to_json(x)

        if self.syntax == "json":
            return to_json(arguments)
        comma = ", " if self.syntax == "python" else ""
        return comma.join(self.parameter_start(key) + value(x) for key, x in arguments.items())


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_HERMES = CallFormat(
    "Hermes",
    ("<tool_call>",),
    opening='\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator='\n<tool_call>\n{"name": "',
)
_JSON_LIST = replace(
    _HERMES, opening='[{"name": "', after_arguments="}", separator=', {"name": "', closing="]"
)
# For a model whose template has none. SmolLM2 was trained on it.
GENERAL = replace(_JSON_LIST, name="general", closing="]</tool_call>")
_PYTHONIC = CallFormat(
    "pythonic",
    ("[",),
    opening="",
    before_arguments="(",
    after_arguments=")",
    separator=", ",
    closing="]",
    syntax="python",
    is_bare=True,
)
_LLAMA_STARTS = ('{"name": "', '{"type": "function", "name": "')

# A checkpoint has the first that fits it.
CALL_FORMATS = (
    _HERMES,
    CallFormat(
        "Qwen's XML",
        ("<tool_call>",),
        opening="\n<function=",
        before_arguments=">\n",
        after_arguments="</function>\n</tool_call>",
        separator="\n<tool_call>\n<function=",
        syntax="xml",
    ),
    CallFormat(
        "Mistral",
        ("[TOOL_CALLS]",),
        opening="",
        before_arguments="[ARGS]",
        after_arguments="",
        separator="[TOOL_CALLS]",
    ),
    replace(_JSON_LIST, name="Mistral Nemo", triggers=("[TOOL_CALLS]",)),
    replace(_JSON_LIST, name="Mistral 7B", triggers=("[TOOL_CALLS]",), opening=' [{"name": "'),
    replace(_JSON_LIST, name="Granite 3", triggers=("<|tool_call|>",)),
    replace(
        _PYTHONIC,
        name="LFM2",
        triggers=("<|tool_call_start|>",),
        opening="[",
        closing="]<|tool_call_end|>",
        is_bare=False,
    ),
    CallFormat(
        "Llama 3",
        tuple(tag + start for tag in ("", "<|python_tag|>") for start in _LLAMA_STARTS),
        opening="",
        before_arguments='", "parameters": ',
        after_arguments="}",
        separator=None,
        is_bare=True,
    ),
    _PYTHONIC,
)


@dataclass(frozen=True)
class Markup:
    """What to look for in one answer's text. The grammar and the parser both follow it."""

    reasoning: ReasoningTags | None = None
    is_reasoning: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    # The tools that may be called, with their parameters unless the arguments are JSON.
    tools: Mapping[str, Mapping[str, ValueKind]] | None = None
    has_free_text: bool = True
    continues: bool = False  # from the middle of a message

    @property
    def calls_lead(self) -> bool:
        """Whether no text can come before a call."""
        return not self.has_free_text or bool(self.calls and self.calls.is_bare)

    @property
    def call_starts(self) -> Sequence[str]:
        """What tells calls from text. A bracket, or the start of a typed answer, is too little."""
        if self.calls is None:
            return ()
        if self.has_free_text and self.calls is not _PYTHONIC:
            return self.calls.triggers
        return self.calls.heads(list(self.tools or ()))
