"""How each family of models writes its calls and its reasoning."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from inferry.core.conversation import ToolCall
from inferry.tasks.chat import harmony
from inferry.tasks.chat.notation import GEMMA_QUOTE, to_gemma, to_json

# How a parameter's value is written where the arguments aren't one JSON object. A set means as
# text, unless that text is the JSON of one of its types.
ValueKind = Literal["json", "text", "text_or_null"] | frozenset[type]

PARAMETER_END = "</parameter>"
NAME_CHARACTERS = r"\w.:/-"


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
    ReasoningTags("<|channel>thought", "<channel|>", ""),
)
HARMONY_TAGS = ReasoningTags(harmony.ANALYSIS, harmony.END, harmony.START)


@dataclass(frozen=True)
class CallFormat:
    """trigger opening CALL (separator CALL)* closing, where a CALL is

    NAME after_name before_arguments ARGUMENTS extra after_arguments
    """

    name: str
    triggers: tuple[str, ...]  # each says that calls begin. The first is the usual one
    opening: str
    before_arguments: str
    after_arguments: str
    separator: str | None  # None if an answer can have only one call
    closing: str = ""
    syntax: Literal["json", "xml", "python", "gemma"] = "json"
    is_bare: bool = False  # ordinary text could hold a trigger, so only an answer's start counts
    # Patterns for what a model may add and the parser passes over, such as an id.
    after_name: str = ""
    extra: str = ""
    ends: tuple[str, ...] = ()  # tokens that end an answer, though a checkpoint may not say so
    takes_text: bool = True  # whether its templates can write a turn that has both text and calls

    @property
    def text(self) -> str:
        """All of its fixed text, for finding the special tokens that it uses."""
        fixed = self.opening, self.before_arguments, self.after_arguments, self.closing
        quote = GEMMA_QUOTE if self.syntax == "gemma" else ""
        return " ".join([*self.triggers, *fixed, self.after_name.replace("\\", ""), quote])

    @property
    def markers(self) -> list[str]:
        """The tokens by which a vocabulary shows that its model has this format."""
        return [self.triggers[0], *filter(None, [self.closing.removeprefix("]")])]

    def heads(self, names: Sequence[str]) -> list[str]:
        """Every way in which calls can begin, up to their first arguments."""
        return [
            trigger + self.opening + name + self.before_arguments
            for trigger in self.triggers
            for name in names
        ]

    def parameter_start(self, key: str) -> str:
        return f"<parameter={key}>" if self.syntax == "xml" else f"{key}="

    def is_in(self, text: str, name: str) -> bool:
        """Whether the text holds a call of that name."""
        starts = (re.escape(trigger + self.opening + name) for trigger in self.triggers)
        call = f"({'|'.join(starts)}){self.after_name}{re.escape(self.before_arguments)}"
        return bool(re.search(f"(?s){call}.*{re.escape(self.closing)}", text))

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
                return f"\n{x if isinstance(x, str) else to_json(x)}\n{PARAMETER_END}\n"
            return repr(x) if x is None or isinstance(x, bool) else to_json(x)

        if self.syntax == "json":
            return to_json(arguments)
        if self.syntax == "gemma":
            return to_gemma(arguments)
        comma = ", " if self.syntax == "python" else ""
        return comma.join(self.parameter_start(key) + value(x) for key, x in arguments.items())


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
_MISTRAL_NEMO = replace(
    _JSON_LIST, name="Mistral Nemo", triggers=("[TOOL_CALLS]",), extra='(, "id": "[a-zA-Z0-9]{9}")?'
)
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
# The recipient may come after the channel, or before it.
_CALL_CHANNELS = (f"{harmony.CHANNEL}commentary", f"{harmony.CHANNEL}analysis", "")
HARMONY = CallFormat(
    "Harmony",
    tuple(f"{channel}{harmony.RECIPIENT}functions." for channel in _CALL_CHANNELS),
    opening="",
    before_arguments=harmony.MESSAGE,
    after_arguments="",
    separator=None,
    is_bare=True,
    after_name=r"(<\|channel\|>(commentary|analysis))?( json| ?<\|constrain\|>json)?",
    ends=("<|call|>", "<|return|>"),
    takes_text=False,
)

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
        after_name=r"(\[CALL_ID\][a-zA-Z0-9]{9})?",
    ),
    _MISTRAL_NEMO,
    replace(_MISTRAL_NEMO, name="Mistral 7B", opening=' [{"name": "'),
    replace(_JSON_LIST, name="Phi-4", triggers=("<|tool_call|>",), closing="]<|/tool_call|>"),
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
        "Gemma 4",
        ("<|tool_call>",),
        opening="call:",
        before_arguments="",
        after_arguments="<tool_call|>",
        separator="<|tool_call>call:",
        syntax="gemma",
        ends=("<|tool_response>", "<turn|>"),
        takes_text=False,
    ),
    HARMONY,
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
    has_channels: bool = False  # it is in Harmony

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
