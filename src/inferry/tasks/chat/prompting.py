"""A conversation as the text that its model was trained on."""

import logging
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple

from inferry.core.bodies import Json
from inferry.core.conversation import Conversation, Message, Tool, ToolCall
from inferry.core.errors import InferryError, InvalidRequestError, quote
from inferry.tasks.chat.markup import CALL_FORMATS, GENERAL, REASONING_TAGS, CallFormat, to_json
from inferry.tasks.chat.template import ChatTemplate

log = logging.getLogger("inferry")

# Small models follow this wording. Given results in tags, they tend to repeat the tags.
_GENERAL_PROMPT = """\
You have access to the following tools:
<tools>[{tools}]</tools>

To use tools, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"parameter": "value"}}}}]</tool_call>

If no tool is needed, or you already have the results, answer in plain words."""
_GENERAL_RESULT = "The tool {name} returned: {text}\n"
_AFTER_RESULTS = "Now answer my request in plain words, or call another tool if you need more."

# A conversation in which each thing that a template may write has a word of its own.
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TRIAL_TOOL = Tool("listed_tool", "A tool", {**_PARAMETERS, "required": ["key"]})
_TRIAL_CALL = ToolCall("1", "called_tool", '{"key": "value"}')
_QUESTION = Message("user", "A question")


class ToolSupport(NamedTuple):
    """The format of a model's calls, and which of the work its template does."""

    format: CallFormat
    lists_tools: bool
    writes_calls: bool


class Prompter:
    """Finds out what a template can do by trying it, and does the rest itself."""

    def __init__(self, template: ChatTemplate, has_token: Callable[[str], bool]) -> None:
        self.template = template
        self._has_token = has_token
        self._has_told = False
        self.reasoning = next((x for x in REASONING_TAGS if x.closing in template.source), None)

    @cached_property
    def tools(self) -> ToolSupport:
        if _TRIAL_TOOL.name in self._trial([_QUESTION]):
            call, result = (
                Message("assistant", "", calls=[_TRIAL_CALL]),
                Message("tool", "", call_id="1"),
            )
            text = self._trial([_QUESTION, call, result])
            for each in CALL_FORMATS:
                if each.is_in(text, _TRIAL_CALL.name):
                    return ToolSupport(each, lists_tools=True, writes_calls=True)
            # Some templates leave calls to the caller. Then only the vocabulary shows their format.
            for each in CALL_FORMATS if _TRIAL_CALL.name not in text else ():
                if self._has_token(each.triggers[0]):
                    return ToolSupport(each, lists_tools=True, writes_calls=False)
        return ToolSupport(GENERAL, lists_tools=False, writes_calls=False)

    def render(self, conversation: Conversation) -> str:
        messages, tools = list(conversation.messages), conversation.tools
        if not messages:
            raise InvalidRequestError("messages is empty.", param="messages")
        if tools or any(each.calls or each.role == "tool" for each in messages):
            _check_calls(messages)
            messages = _with_named_results(messages)
            if not self.tools.writes_calls:
                messages = [_with_written_calls(each, self.tools.format) for each in messages]
            if not self.tools.lists_tools:
                messages, tools = self._with_general_prompt(messages, tools), ()
        variables = conversation.variables
        if not conversation.continues:
            return self._render(messages, tools, dict(variables))
        end = secrets.token_hex(8)
        messages[-1] = replace(messages[-1], text=messages[-1].text + end)
        text = self._render(messages, tools, {**variables, "add_generation_prompt": False})
        if end not in text:
            raise InvalidRequestError(
                "The model's chat template drops the last message.", param="messages"
            )
        return text.partition(end)[0]

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Json) -> str:
        return self.template.render(
            list(_shaped(messages)), list(map(_described, tools)), variables
        )

    def _trial(self, messages: Sequence[Message]) -> str:
        try:
            return self._render(messages, [_TRIAL_TOOL], {})
        except InferryError:
            return ""

    @cached_property
    def _takes_system(self) -> bool:
        return "a_rule" in self._trial([Message("system", "a_rule"), _QUESTION])

    def _with_general_prompt(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        turns: list[Message] = []
        for are_results, run in groupby(messages, lambda each: each.role == "tool"):
            if are_results:
                results = (_GENERAL_RESULT.format(name=x.name, text=x.text) for x in run)
                turns.append(Message("user", "".join(results) + _AFTER_RESULTS))
            else:
                turns += run
        if not tools:
            return turns
        if not self._has_told:
            self._has_told = True
            log.warning(
                "The model's chat template has no format for tools that Inferry knows, so they are "
                "described in a general prompt. Calls will be well-formed, but may be badly chosen."
            )
        prompt = _GENERAL_PROMPT.format(
            tools=", ".join(to_json(_described(x)["function"]) for x in tools)
        )
        first, *rest = turns
        if first.role == "system":
            return [replace(first, text=f"{first.text}\n\n{prompt}"), *rest]
        if self._takes_system:
            return [Message("system", prompt), *turns]
        return [replace(first, text=f"{prompt}\n\n{first.text}"), *rest]


def _check_calls(messages: Sequence[Message]) -> None:
    for call in (call for message in messages for call in message.calls):
        try:
            is_object = isinstance(call.arguments, dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise InvalidRequestError(
                f"In the messages, a call of {quote(call.name)} has the arguments "
                f"{quote(call.arguments_json)}, which are not a JSON object.",
                param="messages",
            )


def _with_named_results(messages: list[Message]) -> list[Message]:
    names = {call.id: call.name for message in messages for call in message.calls if call.id}
    return [replace(each, name=each.name or names.get(each.call_id, "")) for each in messages]


def _with_written_calls(message: Message, form: CallFormat) -> Message:
    if not message.calls:
        return message
    return replace(message, text=f"{message.text}\n{form.write(message.calls)}".lstrip(), calls=())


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
            shaped["reasoning_content"] = message.reasoning
        if message.role == "tool":
            shaped["tool_call_id"] = _short_id(message.call_id)
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": _short_id(call.id), "type": "function", "function": function}
            shaped.setdefault("tool_calls", []).append(entry)
        yield shaped


def _short_id(given: str) -> str:
    """Mistral's templates insist on nine letters or digits, and no other template minds."""
    is_short = re.fullmatch("[a-zA-Z0-9]{9}", given)
    return given if is_short else blake2b(given.encode(errors="replace")).hexdigest()[:9]
