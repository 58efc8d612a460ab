"""The one form of a chat, and of its answer, that every API is translated to and from."""

import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

from inferry.core.bodies import Json

Role = Literal["system", "user", "assistant", "tool"]
ToolChoice = Literal["auto", "required", "none"]


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a function."""

    id: str
    name: str
    arguments_json: str  # as the model wrote them

    @cached_property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(self.arguments_json)
        return arguments


@dataclass(frozen=True)
class Picture:
    content: bytes  # its file
    name: str  # for errors
    # Stands for it in a message's text, however that is rewritten. No client can know it.
    mark: str = field(default_factory=lambda: secrets.token_hex(16))


Part = str | Picture


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    name: str = ""  # of the speaker, or of the tool whose result it is
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""  # of the call whose result it is
    pictures: Sequence[Picture] = ()

    def with_content(self, parts: Iterable[Part]) -> "Message":
        """Texts that follow one another are put on lines of their own."""
        texts, pictures = [], []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            own = list(run)
            pictures += [each for each in own if isinstance(each, Picture)]
            pieces = (each if isinstance(each, str) else each.mark for each in own)
            texts.append(("\n" if is_text else "").join(pieces))
        return replace(self, text="".join(texts), pictures=pictures)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None  # a JSON schema
    strict: bool = False  # refuses a keyword that can't be enforced, rather than passing over it


@dataclass(frozen=True)
class OutputFormat:
    """What the whole of an answer's text must match."""

    kind: Literal["json", "regex", "choice", "grammar"]
    definition: Any
    param: str  # the request's field, for errors to name


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    allowed_tools: Sequence[str] | None = None  # by default, all may be called
    parallel_calls: bool = True
    format: OutputFormat | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    continues: bool = False  # the answer goes on with the last message
    separates_reasoning: bool = True

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.pictures]


def thinking_variables(effort: str | bool | None) -> Json:
    """What templates are told of how hard to think. Each reads one of these, or none."""
    if effort is None:
        return {}
    named = {"reasoning_effort": effort} if isinstance(effort, str) else {}
    return {"enable_thinking": effort not in (False, "none"), **named}


# An answer is a stream of these events: first its reasoning, then its text, then its calls.


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of their JSON."""

    index: int
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call that `max_tokens` cuts off has none."""

    call: ToolCall


Event = Reasoning | Text | CallStart | CallArguments | CallEnd
