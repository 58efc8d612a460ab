"""From a request's items to a conversation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from inferry.core.bodies import Json
from inferry.core.conversation import (
    Conversation,
    Message,
    Part,
    Picture,
    ToolCall,
    ToolChoice,
    thinking_variables,
)
from inferry.core.data_urls import content_of
from inferry.core.generation import Alternatives, Count, Priority, Share, Temperature
from inferry.protocols.openai.fields import LABELS
from inferry.protocols.text_fields import ModelRequest
from inferry.tasks.chat.openai_shapes import Function, ResponseFormat

_LOGPROBS = "message.output_text.logprobs"


class InputPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image"]
    text: str | None = None
    image_url: str | None = None

    def __post_init__(self) -> None:
        needed = "image_url" if self.type == "input_image" else "text"
        if getattr(self, needed) is None:
            raise ValueError(f"has no {needed}")

    def part(self, name: str) -> Part:
        if self.type == "input_image":
            return Picture(content_of(self.image_url or "", name, "input"), name)
        return self.text or ""


class MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputPart]


class ReasoningItem(Struct, tag="reasoning"):
    content: list[InputPart] | None = None
    summary: list[InputPart] | None = None


class CallItem(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    status: str | None = None


class ResultItem(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[InputPart]


class ItemReference(Struct, tag="item_reference"):
    id: str


Item = MessageItem | ReasoningItem | CallItem | ResultItem


class FlatFunction(Function, kw_only=True):
    type: Literal["function"]


class NamedFunction(Struct, tag="function"):
    name: str


class SomeFunctions(Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


class TextOptions(Struct, omit_defaults=True):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    """The reasoning is given whole, so how to sum it up is only a hint."""

    effort: str | None = None
    summary: str | None = None


class ResponseRequest(ModelRequest, kw_only=True):
    hints = (*LABELS, "stream_options", "max_tool_calls")  # that limit is on OpenAI's own tools
    unsupported = {"background": (False,), "truncation": ("disabled",)}

    input: str | list[Item | ItemReference]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    tools: list[FlatFunction] = []
    tool_choice: ToolChoice | NamedFunction | SomeFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: Json = {}
    max_output_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    seed: int | None = None
    priority: Priority = 0
    top_logprobs: Alternatives = 0
    include: list[str] = []
    metadata: Json = {}

    @classmethod
    def adapt(cls, fields: Json) -> Json:
        """A message, or a reference, may leave out its type."""
        if isinstance(items := fields.get("input"), list):
            fields["input"] = [
                {**x, "type": "message" if "role" in x else "item_reference"}
                if isinstance(x, dict) and x.get("type") is None
                else x
                for x in items
            ]
        return fields

    def options(self) -> Json:
        scores = self.top_logprobs or _LOGPROBS in self.include
        return {
            **self.given(["temperature", "top_p", "seed", "priority"]),
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if scores else None,
        }

    def conversation(self, items: Sequence[Item]) -> Conversation:
        messages = [Message("system", self.instructions)] if self.instructions else []
        for index, item in enumerate(items):
            _add(messages, item, f"input[{index}]")
        choice, allowed = self._choice()
        wanted = self.text and self.text.format
        effort = self.reasoning.effort if self.reasoning else None
        return Conversation(
            messages,
            tools=[each.tool() for each in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls
            and not isinstance(self.tool_choice, NamedFunction),
            format=wanted.format("text.format") if wanted else None,
            variables={**thinking_variables(effort), **self.chat_template_kwargs},
        )

    def _choice(self) -> tuple[ToolChoice, Sequence[str] | None]:
        match self.tool_choice:
            case NamedFunction(name):
                return "required", [name]
            case SomeFunctions(mode, tools):
                return mode, [each.name for each in tools]
        return self.tool_choice, None


def _add(messages: list[Message], item: Item, where: str) -> None:
    """An assistant's reasoning, text and calls are items each, and one message together."""
    is_open = messages and messages[-1].role == "assistant"
    match item:
        case ResultItem(call_id, output):
            messages.append(Message("tool", call_id=call_id).with_content(_parts(output, where)))
        case ReasoningItem(content, summary):
            reasoning = "\n".join(part.text or "" for part in content or summary or ())
            messages.append(Message("assistant", reasoning=reasoning))
        case CallItem(status="incomplete"):
            pass  # it was cut off, and so never made
        case CallItem(call_id, name, arguments):
            own = messages.pop() if is_open else Message("assistant", "")
            call = ToolCall(call_id, name, arguments or "{}")
            messages.append(replace(own, calls=[*own.calls, call]))
        case MessageItem("assistant", content) if is_open and not messages[-1].text:
            messages[-1] = messages[-1].with_content(_parts(content, where))
        case MessageItem(role, content):
            message = Message("system" if role == "developer" else role)
            messages.append(message.with_content(_parts(content, where)))


def _parts(content: str | list[InputPart], where: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [each.part(f"{where}.content[{i}]") for i, each in enumerate(content)]
