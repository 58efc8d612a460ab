"""Messages, tools and formats as OpenAI writes them. Python's calls take the same shapes.

Clients send answers back with whatever fields they have added, so inside a message or a tool an
unknown field is passed over.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.conversation import (
    Conversation,
    Message,
    OutputFormat,
    Part,
    Picture,
    Tool,
    ToolCall,
    ToolChoice,
    thinking_variables,
)
from inferry.core.data_urls import content_of
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.generation import Sampling

Nothing = Annotated[list[Any], Meta(max_length=0)] | None
_Choices = Annotated[list[str], Meta(min_length=1)]


class ImageAddress(Struct):
    url: str


class ContentPart(Struct):
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageAddress | str | None = None

    def __post_init__(self) -> None:
        if self.type == "image_url" and self.image_url is None:
            raise ValueError("has no image_url")
        if self.type != "image_url" and self.text is None and self.refusal is None:
            raise ValueError("has no text")

    def part(self, name: str) -> Part:
        if self.type != "image_url":
            return self.text or self.refusal or ""
        address = self.image_url.url if isinstance(self.image_url, ImageAddress) else self.image_url
        return Picture(content_of(address or "", name, name), name)


class FunctionCall(Struct):
    name: str
    arguments: str | Json | None = None

    def call(self, call_id: str) -> ToolCall:
        arguments = self.arguments or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return ToolCall(call_id, self.name, written)


class PastCall(Struct):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    images: Nothing = None
    audio: None = None
    function_call: None = None

    def message(self, index: int) -> Message:
        content, calls = self.content, self.tool_calls or ()
        reasoning = self.reasoning_content or self.reasoning or ""
        where = f"messages[{index}]"
        if content is None and not (calls or reasoning):
            raise InvalidRequestError(f"{where} needs text as its content.", param=where)
        parts: list[Part] = (
            [content or ""]
            if not isinstance(content, list)
            else [each.part(f"{where}.content[{i}]") for i, each in enumerate(content)]
        )
        return Message(
            "system" if self.role == "developer" else self.role,
            name=self.name or "",
            reasoning=reasoning,
            calls=[each.function.call(each.id or "") for each in calls],
            call_id=self.tool_call_id or "",
        ).with_content(parts)


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters, bool(self.strict))


class FunctionTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedTool(Struct, tag="function"):
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class NamedSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None  # where the Responses API, Anthropic and llama.cpp put it

    def format(self, param: str) -> OutputFormat | None:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError(
                f"{param} has the type json_schema, and no schema.", param=param
            )
        if self.type == "text":
            return None
        return OutputFormat("json", {"type": "object"} if schema is None else schema, param)


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's."""

    json: Json | str | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Generate(Sampling, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older names, and then llama.cpp's.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None
    grammar: str = ""
    json_schema: Json | None = None

    def format(self) -> OutputFormat | None:
        own = self.structured_outputs or StructuredOutputs()
        named = [
            OutputFormat("json", own.json, "structured_outputs.json"),
            OutputFormat(
                "json",
                {"type": "object"} if own.json_object else None,
                "structured_outputs.json_object",
            ),
            OutputFormat("regex", own.regex, "structured_outputs.regex"),
            OutputFormat("choice", own.choice, "structured_outputs.choice"),
            OutputFormat("grammar", own.grammar, "structured_outputs.grammar"),
            OutputFormat("json", self.guided_json, "guided_json"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
            OutputFormat("grammar", self.guided_grammar, "guided_grammar"),
            OutputFormat("grammar", self.grammar or None, "grammar"),
            OutputFormat("json", self.json_schema, "json_schema"),
            self.response_format and self.response_format.format("response_format"),
        ]
        given = [each for each in named if each and each.definition is not None]
        if len(given) > 1:
            first, second = (each.param for each in given[:2])
            raise InvalidRequestError(f"Send {first} or {second}, but not both.", param=first)
        return _with_decoded_schema(given[0]) if given else None


class Chat(Generate, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(max_length=limits.MESSAGES)]
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    chat_template_kwargs: Json = {}
    documents: list[Json] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        choice, allowed = self._choice()
        return Conversation(
            [each.message(index) for index, each in enumerate(self.messages)],
            tools=[each.function.tool() for each in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_calls=self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool),
            format=self.format(),
            variables={
                **self.given(["documents", "add_generation_prompt"]),
                **thinking_variables(self.reasoning_effort),
                **self.chat_template_kwargs,
            },
            continues=self.continue_final_message,
            separates_reasoning=self.reasoning_format != "none",
        )

    def _choice(self) -> tuple[ToolChoice, Sequence[str] | None]:
        match self.tool_choice:
            case NamedTool(function):
                return "required", [function.name]
            case SomeTools(allowed):
                return allowed.mode, [each.function.name for each in allowed.tools]
        return self.tool_choice, None


def _with_decoded_schema(wanted: OutputFormat) -> OutputFormat:
    """vLLM takes a schema as text too."""
    if wanted.kind != "json" or not isinstance(wanted.definition, str):
        return wanted
    try:
        return OutputFormat("json", msgspec.json.decode(wanted.definition, type=Json), wanted.param)
    except (ValueError, RecursionError):
        raise InvalidRequestError(
            f"{wanted.param} must be a JSON schema, not {quote(wanted.definition)}.",
            param=wanted.param,
        ) from None
