"""The arguments of one of `Generator`'s calls, checked, tokenized and compiled."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from inferry.core.bodies import Json
from inferry.core.conversation import OutputFormat
from inferry.core.data_urls import data_address
from inferry.core.errors import InvalidRequestError, ResultError, missing_extra, quote
from inferry.core.generation import Completion, Sampling
from inferry.tasks.chat.openai_shapes import Chat, Generate
from inferry.tasks.generation import Prompt, TextGeneration

Message = Mapping[str, Any]
_Parse = Callable[[str], Any]


class GenerationCall(NamedTuple):
    prompts: list[Prompt]
    sampling: Sampling
    parse: _Parse | None  # for an answer that is JSON

    @classmethod
    def of_prompts(
        cls, model: TextGeneration, prompts: Mapping[str, object], options: Mapping[str, Any]
    ) -> "GenerationCall":
        options, parse = _with_schema(options)
        request = Generate.from_arguments(options)
        wanted = request.format()
        sampling = model.sampling(request.options(), has_grammar=wanted is not None)
        encoded = [model.encode(x, sampling, name, wanted=wanted) for name, x in prompts.items()]
        return cls._compiled(encoded, sampling, wanted, parse)

    @classmethod
    def of_chat(
        cls, model: TextGeneration, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> "GenerationCall":
        options, parse = _with_schema(options)
        request = Chat.from_arguments({**options, "messages": _with_addresses(messages)})
        conversation = request.conversation()
        prompt, sampling = model.encode_chat(conversation, request.options())
        return cls._compiled([prompt], sampling, conversation.format, parse)

    @classmethod
    def _compiled(
        cls, prompts: list[Prompt], sampling: Sampling, wanted: OutputFormat | None, parse: _Parse
    ) -> "GenerationCall":
        if prompts and (grammar := prompts[0].form.grammar):
            grammar.compile()
        return cls(prompts, sampling, parse if wanted and wanted.kind == "json" else None)

    def result(self, completions: list[Completion], *, is_lone: bool) -> Any:
        for completion in completions:
            if self.parse and completion.finish_reason == "stop":
                try:
                    completion.parsed = self.parse(completion.text)
                except ValueError as error:
                    raise ResultError(
                        f"The answer fits the schema, but its class refuses it. {error}\n"
                        f"The answer was: {completion.text}"
                    ) from error
        return completions[0] if is_lone else completions


def _with_addresses(messages: Any) -> Any:
    """A part may be `{"type": "image", "image": picture}`, as in transformers."""

    def addressed(part: Any, name: str) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") == "image"):
            return part
        try:
            from inferry.tasks.images import file_of
        except ImportError as error:
            raise missing_extra("A picture", "images") from error
        return {"type": "image_url", "image_url": data_address(file_of(part.get("image"), name))}

    def with_parts(message: Any, name: str) -> Any:
        if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
            return message
        parts = enumerate(message["content"])
        return {**message, "content": [addressed(x, f"{name}.content[{i}]") for i, x in parts]}

    if not isinstance(messages, list | tuple):
        return messages
    return [with_parts(each, f"messages[{i}]") for i, each in enumerate(messages)]


def _with_schema(options: Mapping[str, Any]) -> tuple[Json, _Parse]:
    """Puts the schema of a class in its place. Returns what reads an answer, too."""
    kind = options.get("response_format")
    if kind is None or isinstance(kind, Mapping | str):
        return dict(options), json.loads
    if hasattr(kind, "model_json_schema"):
        schema, parse = kind.model_json_schema(), kind.model_validate_json
    else:
        try:
            schema, parse = msgspec.json.schema(kind), msgspec.json.Decoder(kind).decode
        except TypeError as error:
            raise InvalidRequestError(
                f"response_format is {quote(kind)}, which has no JSON schema: {error}",
                param="response_format",
            ) from None
    return {**options, "response_format": {"type": "json_schema", "schema": schema}}, parse
