"""From a request's blocks to a conversation."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from msgspec import Struct

from inferry.core.bodies import Json
from inferry.core.conversation import (
    Conversation,
    Message,
    Part,
    Picture,
    Tool,
    ToolCall,
    ToolChoice,
    thinking_variables,
)
from inferry.core.data_urls import content_of, from_base64
from inferry.core.generation import Count, Share, Stops, Temperature, TopK
from inferry.protocols.text_fields import ModelRequest
from inferry.tasks.chat.openai_shapes import ResponseFormat

_CHOICES: dict[str, ToolChoice] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


class TextBlock(Struct, tag="text"):
    text: str


class ImageSource(Struct):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: ImageSource

    def picture(self, name: str) -> Picture:
        if self.source.type == "url":
            return Picture(content_of(self.source.url, name, name), name)
        return Picture(from_base64(self.source.data, name, name), name)


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedBlock(Struct, tag="redacted_thinking"):
    """Only the model that wrote it could read it."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock] | None = None
    is_error: bool | None = None

    def message(self, name: str) -> Message:
        blocks = self.content if isinstance(self.content, list) else [TextBlock(self.content or "")]
        message = Message("tool", call_id=self.tool_use_id).with_content(
            each.text if isinstance(each, TextBlock) else each.picture(f"{name}.content[{i}]")
            for i, each in enumerate(blocks)
        )
        return replace(message, text=f"Error: {message.text}") if self.is_error else message


Block = TextBlock | ImageBlock | ThinkingBlock | RedactedBlock | ToolUseBlock | ToolResultBlock


class MessageParam(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    def messages(self, name: str) -> Iterator[Message]:
        """Each result is a message of its own."""
        parts: list[Part] = []
        thoughts, calls, has_results = [], [], False
        blocks = [TextBlock(self.content)] if isinstance(self.content, str) else self.content
        for index, block in enumerate(blocks):
            match block:
                case TextBlock(text):
                    parts.append(text)
                case ImageBlock():
                    parts.append(block.picture(f"{name}.content[{index}]"))
                case ThinkingBlock(text):
                    thoughts.append(text)
                case ToolUseBlock(call_id, tool, arguments):
                    calls.append(ToolCall(call_id, tool, json.dumps(arguments)))
                case ToolResultBlock():
                    has_results = True
                    yield block.message(f"{name}.content[{index}]")
        if parts or calls or not has_results:
            yield Message(self.role, reasoning="\n".join(thoughts), calls=calls).with_content(parts)


class ClientTool(Struct):
    name: str
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None  # a hint: only max_tokens ends the reasoning


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class CountRequest(ModelRequest, kw_only=True):
    hints = (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo"),
        *("user_profile_id", "workspace_id"),
    )

    messages: list[MessageParam]
    system: str | list[TextBlock] = ""
    tools: list[ClientTool] = []
    tool_choice: ToolChoiceParam | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        messages = [Message("system", _text(self.system))] if self.system else []
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}]")
        choice, output = self.tool_choice or ToolChoiceParam(), self.output_config or OutputConfig()
        wanted = output.format or self.output_format
        is_named = choice.type == "tool"
        thinks = None if self.thinking is None else self.thinking.type != "disabled"
        return Conversation(
            messages,
            tools=[
                Tool(x.name, x.description or "", x.input_schema, bool(x.strict))
                for x in self.tools
            ],
            tool_choice=_CHOICES[choice.type],
            allowed_tools=[choice.name or ""] if is_named else None,
            parallel_calls=not (choice.disable_parallel_tool_use or is_named),
            format=wanted.format("output_config.format") if wanted else None,
            variables={
                **thinking_variables(output.effort),
                **thinking_variables(thinks),
                **self.chat_template_kwargs,
            },
            continues=bool(messages) and messages[-1].role == "assistant",
        )


class MessageRequest(CountRequest, kw_only=True):
    max_tokens: Count | None = None
    stop_sequences: Stops = ()
    stream: bool = False
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None

    def options(self) -> Json:
        options = self.given(["max_tokens", "temperature", "top_k", "top_p"])
        return {**options, "stop": self.stop_sequences or None}


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
