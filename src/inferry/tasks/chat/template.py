"""A checkpoint's chat template, run in a sandbox."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from inferry.core.bodies import Json
from inferry.core.errors import InferryError, InvalidRequestError, LoadError, quote
from inferry.engine.checkpoint import Checkpoint
from inferry.engine.config import read_json

log = logging.getLogger("inferry")

_RESERVED = {"messages", "tools"}


class ChatTemplate:
    """Some checkpoints have a second source, for conversations with tools."""

    def __init__(self, source: str, specials: Mapping[str, str], for_tools: str = "") -> None:
        self.source = source
        self._for_tools = for_tools or source
        self._specials = specials
        self._compiled = cache(_compile)
        try:
            self._compiled(source)
        except jinja2.TemplateError as error:  # the model can still take plain prompts
            log.warning("The model's chat template is broken, so chat will fail: %s", error)

    @classmethod
    def load(cls, checkpoint: Checkpoint, specials: Mapping[str, str]) -> "ChatTemplate | None":
        """The checkpoint's template, if it has one."""
        for folder in filter(Path.is_dir, checkpoint.folders):
            if (file := folder / "chat_template.jinja").exists():
                try:
                    return cls(file.read_text("utf-8-sig"), specials)
                except (OSError, UnicodeError) as error:
                    raise LoadError(f"Can't read {file}: {error}.") from error
            for name in ("chat_template.json", "tokenizer_config.json"):
                if given := read_json(folder / name, optional=True).get("chat_template"):
                    return cls._of(given, specials)
        return cls._of(checkpoint.settings("tokenizer_config.json").get("chat_template"), specials)

    @classmethod
    def _of(cls, given: Any, specials: Mapping[str, str]) -> "ChatTemplate | None":
        listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
        named = {
            str(each.get("name")): each["template"]
            for each in listed
            if isinstance(each, dict) and isinstance(each.get("template"), str)
        }
        source = named.get("default")
        return None if source is None else cls(source, specials, named.get("tool_use", ""))

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The messages and tools are in transformers' shapes."""
        if taken := _RESERVED & {*(variables or ())}:
            raise InvalidRequestError(
                f"chat_template_kwargs can't set {min(taken)}.", param="chat_template_kwargs"
            )
        context = {"add_generation_prompt": True, **self._specials, **(variables or {})}
        try:
            template = self._compiled(self._for_tools if tools else self.source)
            return template.render({**context, "messages": messages, "tools": tools or None})
        except InferryError:
            raise
        except Exception as error:  # its expressions are Python's, and raise what Python does
            kind = InvalidRequestError if tools or variables else InferryError
            raise kind(f"The model's chat template failed: {error}") from error


def _compile(source: str) -> jinja2.Template:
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
    return environment.from_string(source)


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

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise InvalidRequestError(f"The model's chat template refuses: {reason}", param="messages")
