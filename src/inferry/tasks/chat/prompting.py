"""A conversation as the text that its model was trained on."""

import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import Literal, NamedTuple, get_args

from inferry.core.bodies import Json
from inferry.core.conversation import Conversation, Message, Tool, ToolCall
from inferry.core.errors import InferryError, InvalidRequestError
from inferry.tasks.chat import harmony, history
from inferry.tasks.chat.markup import (
    CALL_FORMATS,
    GENERAL,
    HARMONY,
    HARMONY_TAGS,
    REASONING_TAGS,
    CallFormat,
)
from inferry.tasks.chat.notation import to_json
from inferry.tasks.chat.template import ChatTemplate

log = logging.getLogger("inferry")

# Small models follow this wording.
_GENERAL_PROMPT = """\
You have access to the following tools:
<tools>[{tools}]</tools>

To use tools, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>

If no tool is needed, or you already have the results, answer in plain words."""
_BEFORE_TOOLS = "You can call these tools."

# A conversation in which each thing that a template may write has a word of its own.
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TRIAL_TOOL = Tool("listed_tool", "A tool", {**_PARAMETERS, "required": ["key"]})
_TRIAL_CALL = ToolCall("1", "called_tool", '{"key": "value"}')
_QUESTION = Message("user", "A question")

# Where a template looks for tools: in the usual variable, in SmolLM3's, or as Phi-4-mini does in a
# field of the system message.
ToolPlace = Literal["tools", "xml_tools", "system"]


class ToolSupport(NamedTuple):
    """The format of a model's calls, and which of the work its template does."""

    format: CallFormat
    place: ToolPlace | None  # None if it doesn't list tools
    writes_calls: bool


class Prompter:
    """Finds out what a template can do by trying it, and does the rest itself."""

    def __init__(self, template: ChatTemplate, has_token: Callable[[str], bool]) -> None:
        self.template = template
        self._has_token = has_token
        self._has_told = self._needs_parts = False
        if _QUESTION.text not in self._trial([_QUESTION]):  # as in some templates for pictures
            self._needs_parts = True
            self._needs_parts = _QUESTION.text in self._trial([_QUESTION])
        self.tools = self._find_tool_support()
        self.has_channels = self.tools.format is HARMONY
        tags = (each for each in REASONING_TAGS if each.closing in template.source)
        self.reasoning = HARMONY_TAGS if self.has_channels else next(tags, None)

    def _find_tool_support(self) -> ToolSupport:
        places = (x for x in get_args(ToolPlace) if _TRIAL_TOOL.name in self._trial([_QUESTION], x))
        if place := next(places, None):
            call, result = (
                Message("assistant", "", calls=[_TRIAL_CALL]),
                Message("tool", "", call_id="1"),
            )
            text = self._trial([_QUESTION, call, result], place)
            for each in CALL_FORMATS:
                if each.is_in(text, _TRIAL_CALL.name):
                    return ToolSupport(each, place, writes_calls=True)
            # Some templates leave calls to the caller. Then only the vocabulary shows their format.
            for each in CALL_FORMATS if _TRIAL_CALL.name not in text else ():
                if all(map(self._has_token, each.markers)):
                    return ToolSupport(each, place, writes_calls=False)
        return ToolSupport(GENERAL, None, writes_calls=False)

    def render(self, conversation: Conversation) -> str:
        """A picture's mark follows whatever the template writes for it."""
        messages, tools = list(conversation.messages), conversation.tools
        render = partial(self._render, marks=[each.mark for each in conversation.pictures])
        if not messages:
            raise InvalidRequestError("messages is empty.", param="messages")
        if tools or any(each.calls or each.role == "tool" for each in messages):
            messages = self._with_calls(messages, tools)
        if messages[0].role == "system" and not self._takes_system:
            messages = history.without_system(messages)
        variables, place = dict(conversation.variables), self.tools.place
        if self.has_channels:  # its template drops any later system message
            messages = history.with_one_system(messages)
            variables = harmony.with_known_effort(variables)
        if not conversation.continues:
            text = render(messages, tools, place, variables)
            is_off = variables.get("enable_thinking") is False
            return text + harmony.NO_ANALYSIS if is_off and text.endswith(harmony.START) else text
        end = secrets.token_hex(8)
        messages[-1] = replace(messages[-1], text=messages[-1].text + end)
        text = render(messages, tools, place, {**variables, "add_generation_prompt": False})
        if end not in text:
            raise InvalidRequestError(
                "The model's chat template drops the last message.", param="messages"
            )
        return text.partition(end)[0]

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        place: ToolPlace | None,
        variables: Json,
        marks: Sequence[str] = (),
    ) -> str:
        shaped, described = list(_shaped(messages)), list(map(_described, tools))
        functions = [each["function"] for each in described]
        if tools and place == "xml_tools":
            variables = {"xml_tools": functions, **variables}
        elif tools and place == "system":
            if shaped[0]["role"] != "system":
                shaped.insert(0, {"role": "system", "content": _BEFORE_TOOLS})
            shaped[0]["tools"] = to_json(functions)
        for message in shaped if marks or self._needs_parts else ():
            if self._needs_parts or any(mark in message["content"] for mark in marks):
                message["content"] = list(_parts(message["content"], marks))
        return self.template.render(shaped, described if place else None, variables)

    def _trial(self, messages: Sequence[Message], place: ToolPlace | None = None) -> str:
        try:
            return self._render(messages, [_TRIAL_TOOL], place, {})
        except InferryError:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        with_rule = self._trial([Message("system", "a_rule"), _QUESTION])
        return "a_rule" in with_rule or _QUESTION.text not in self._trial([_QUESTION])

    def _with_calls(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        form, place, writes_calls = self.tools
        history.check_calls(messages)
        messages = history.with_named_results(messages)
        if not form.takes_text:
            messages = list(map(history.with_text_as_reasoning, messages))
        if not form.separator:
            messages = list(history.with_single_calls(messages))
        if not writes_calls:
            messages = [history.with_written_calls(each, form) for each in messages]
        if not place:
            messages = list(history.with_results_as_user(messages))
        return self._with_general_prompt(messages, tools) if tools and not place else messages

    def _with_general_prompt(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if not self._has_told:
            self._has_told = True
            log.warning(
                "The model's chat template has no format for tools that Inferry knows, so they are "
                "described in a general prompt. Calls will be well-formed, but may be badly chosen."
            )
        prompt = _GENERAL_PROMPT.format(
            tools=", ".join(to_json(_described(x)["function"]) for x in tools)
        )
        return history.with_instructions(messages, prompt)


def _described(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _shaped(messages: Sequence[Message]) -> Iterator[Json]:
    """As transformers gives them to a template."""
    for message in messages:
        shaped: Json = {"role": message.role, "content": message.text}
        if message.name:
            shaped["name"] = message.name
        if message.reasoning:
            shaped["reasoning_content"] = shaped["thinking"] = message.reasoning
        if message.role == "tool":
            shaped["tool_call_id"] = _short_id(message.call_id)
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": _short_id(call.id), "type": "function", "function": function}
            shaped.setdefault("tool_calls", []).append(entry)
        yield shaped


def _parts(text: str, marks: Sequence[str]) -> Iterator[Json]:
    for piece in filter(None, re.split(f"({'|'.join(marks)})", text)) if marks and text else [text]:
        if piece in marks:
            yield {"type": "image"}
        yield {"type": "text", "text": piece}


def _short_id(given: str) -> str:
    """Mistral's templates insist on nine letters or digits, and no other template minds."""
    is_short = re.fullmatch("[a-zA-Z0-9]{9}", given)
    return given if is_short else blake2b(given.encode(errors="replace")).hexdigest()[:9]
