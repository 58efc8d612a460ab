"""A conversation as the text that its model was trained on."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from inferry.core.errors import InferryError, InvalidRequestError, LoadError, quote
from inferry.engine.checkpoint import Checkpoint

log = logging.getLogger("inferry")

Message = Mapping[str, Any]

# Templates tend to skip a role that they don't know, and the text would be lost without a word.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ChatTemplate:
    def __init__(self, source: str, specials: Mapping[str, str]) -> None:
        self._source = source
        self._specials = specials
        try:
            _ = self._template
        except jinja2.TemplateError as error:  # the model can still take plain prompts
            log.warning("The model's chat template is broken, so chat will fail: %s", error)

    @classmethod
    def load(cls, checkpoint: Checkpoint, specials: Mapping[str, str]) -> "ChatTemplate | None":
        """The checkpoint's template, if it has one."""
        if (file := checkpoint.path / "chat_template.jinja").exists():
            try:
                return cls(file.read_text("utf-8-sig"), specials)
            except (OSError, UnicodeError) as error:
                raise LoadError(f"Can't read {file}: {error}.") from error
        source = checkpoint.settings("tokenizer_config.json").get("chat_template")
        if isinstance(source, list):  # several, by name
            usual = (x for x in source if isinstance(x, dict) and x.get("name") == "default")
            source = next(usual, {}).get("template")
        return cls(source, specials) if isinstance(source, str) else None

    def render(self, messages: Sequence[Message]) -> str:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InvalidRequestError(
                "messages must be a list of at least one {role, content}.", param="messages"
            )
        plain = [_plain(message, f"messages[{i}]") for i, message in enumerate(messages)]
        try:
            return self._template.render(
                messages=plain, add_generation_prompt=True, tools=None, **self._specials
            )
        except InferryError:
            raise
        except Exception as error:  # its expressions are Python's, and raise what Python does
            raise InferryError(f"The model's chat template failed: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        # A template is a stranger's code, hence the sandbox. The rest is what templates assume.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        # The classes themselves, and names like Python's own, would lead out of the sandbox.
        environment.globals["dict"] = _DictMaker()
        environment.globals["namespace"] = lambda *given, **named: _Namespace(*given, **named)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._source)


class _DictMaker:
    """Offers what templates use of `dict`, and is no class."""

    def __call__(self, /, *given: Any, **named: Any) -> dict[Any, Any]:
        return dict(*given, **named)

    def fromkeys(self, *given: Any) -> dict[Any, Any]:
        return dict.fromkeys(*given)


class _Namespace(Namespace):
    """Jinja's answers for any attribute that it was given, `__class__` or `__html__` included."""

    def __init__(self, /, *given: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace can't hold {quote(name)}")
        Namespace.__setitem__(self, name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise InvalidRequestError(f"The model's chat template refuses: {reason}", param="messages")


def _plain(message: object, where: str) -> dict[str, str]:
    """A message whose content is one string."""
    if not isinstance(message, Mapping):
        raise InvalidRequestError(f"{where} must have a role and content.", param=where)
    for key, value in message.items():
        # Clients send an answer back with its empty fields, such as `tool_calls` and `refusal`.
        if value and key not in ("role", "content", "name"):
            raise InvalidRequestError(f"{where} has {quote(key)}: not supported.", param=where)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequestError(
            f"{where} has the role {quote(role)}, not one of {', '.join(_ROLES)}.", param=where
        )
    if isinstance(content, list):
        content = "\n".join(_text_of(part, where) for part in content)
    if not isinstance(content, str):
        raise InvalidRequestError(f"{where} needs text as its content.", param=where)
    named = {"name": str(message["name"])} if message.get("name") else {}
    return {"role": _ROLES[role], "content": content, **named}


def _text_of(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InvalidRequestError(f"{where} has a part that isn't text: {quote(part)}.", param=where)
