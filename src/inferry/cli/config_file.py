"""`inferry serve --config`: a TOML file that has flags, and a table for each model."""

import difflib
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

import click

from inferry.core import limits
from inferry.core.errors import InferryError, quote
from inferry.core.generation import Sampling
from inferry.core.paths import user_path
from inferry.engine.loading import Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MODEL_KEYS = [*(each.name for each in fields(Settings)), "source", "on_demand", "keep_alive"]


@dataclass(frozen=True)
class ConfigFile:
    """What it says of each model, by name. Its flags have become the command's defaults."""

    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def read_config_file(context: click.Context, _: click.Parameter, path: Path | None) -> ConfigFile:
    if path is None:
        return ConfigFile()
    reader = _Reader(path, context)
    given = reader.table(
        reader.document, [*reader.options.keys() - {"config", "help"}, "models"], ()
    )
    models = reader.models(given.pop("models", {}))
    defaults = {
        reader.options[key].name or key: reader.flag(key, value) for key, value in given.items()
    }
    sources = [
        f"{name}={own.pop('source')}" if "source" in own else name for name, own in models.items()
    ]
    context.default_map = {**defaults, "models": sources}
    return ConfigFile(models)


class _Reader:
    def __init__(self, path: Path, context: click.Context) -> None:
        self._path, self._context = path, context
        options = (each for each in context.command.params if isinstance(each, click.Option))
        self.options = {_plain(each.opts[0].removeprefix("--")): each for each in options}
        try:
            if path.stat().st_size > limits.CONFIG_BYTES:
                self._fail(f"It is over the limit of {limits.CONFIG_BYTES} bytes.")
            self._text = path.read_text("utf-8-sig")
            self.document = tomllib.loads(self._text)
        except OSError as error:
            self._fail(f"{error.strerror}.")
        except UnicodeError:
            self._fail("It isn't UTF-8. Save it as that.")
        except (ValueError, RecursionError) as error:
            self._fail(f"It isn't TOML: {error}.")

    def table(
        self, given: object, known: Collection[str], place: tuple[str, ...]
    ) -> dict[str, Any]:
        """With its keys spelled as Python's names are."""
        if not isinstance(given, dict):
            self._fail(f"{'.'.join(place)} must be a table, not {quote(given)}.", *place)
        plain: dict[str, Any] = {}
        for key, value in given.items():
            if _plain(key) not in known:
                self._fail(
                    f"There is no key {quote(key)}.{self._advice(key, known, place)}", *place, key
                )
            if _plain(key) in plain:
                self._fail(f"{key} is given twice.", *place, key)
            plain[_plain(key)] = value
        return plain

    def flag(self, key: str, value: object, *place: str) -> Any:
        """As it would be typed, once it is known to be right."""
        option = self.options[key]
        values = value if option.multiple and isinstance(value, list) else [value]
        if any(isinstance(each, list | dict) for each in values):
            self._fail(f"{key} takes one value, not {quote(value)}.", *place, key)
        words = [str(each).lower() if isinstance(each, bool) else str(each) for each in values]
        if isinstance(option.type, click.Path):
            words = [
                each if "://" in each else str(self._path.parent / user_path(each))
                for each in words
            ]
        if key == "lora":
            words = list(map(self._with_folder_beside, words))
        typed = words if option.multiple else words[0]
        try:
            option.process_value(self._context, typed)
        except click.BadParameter as error:
            self._fail(f"{key}: {error.message}", *place, key)
        return typed

    def models(self, given: object) -> dict[str, dict[str, Any]]:
        if isinstance(given, list) and all(isinstance(each, str) for each in given):
            named = (each.partition("=") for each in given)
            given = {name: {"source": source} if source else {} for name, _, source in named}
        if not isinstance(given, dict):
            self._fail(
                "models must be a list of names, or have a table for each: [models.NAME].", "models"
            )
        return {name: self._model(name, own) for name, own in given.items()}

    def _model(self, name: str, given: object) -> dict[str, Any]:
        place = "models", name
        own = self.table(given, _MODEL_KEYS, place)
        for key in own.keys() & self.options.keys():
            own[key] = self.options[key].type_cast_value(
                self._context, self.flag(key, own[key], *place)
            )
        if "sampling" in own:
            own["sampling"] = self.table(
                own["sampling"], Sampling.__struct_fields__, (*place, "sampling")
            )
            try:
                Sampling.from_arguments(own["sampling"])
            except InferryError as error:
                self._fail(str(error), *place, "sampling", error.param or "")
        source = str(own.get("source", name))
        beside = self._path.parent / source
        if beside.exists() or beside.with_name(beside.name.partition(":")[0]).exists():
            own["source"] = beside
        return own

    def _with_folder_beside(self, adapter: str) -> str:
        name, _, folder = adapter.partition("=")
        beside = self._path.parent / folder
        return f"{name}={beside}" if folder and beside.exists() else adapter

    def _advice(self, key: str, known: Collection[str], place: tuple[str, ...]) -> str:
        if place and _plain(key) in self.options:
            return " It is for the whole server, so it goes above the first table."
        if len(place) < 3 and _plain(key) in Sampling.__struct_fields__:
            return " It goes in a model's table [models.NAME.sampling]."
        nearest = difflib.get_close_matches(_plain(key), known, 1, cutoff=0)
        return f" The nearest is {nearest[0].replace('_', '-')}."

    def _fail(self, fault: str, *keys: str) -> NoReturn:
        """The line is that of the last key, each being looked for after the one before."""
        position = 0
        for key in filter(None, keys):
            spelling = re.escape(_plain(key)).replace("_", "[-_]")
            pattern = re.compile(rf"(?im)^[^#\n]*?(?<![\w-])({spelling})[\"']?\s*[=.\]]")
            found = pattern.search(self._text, self._text.rfind("\n", 0, position) + 1)
            position = found.start(1) if found else position
        line = f":{self._text.count(chr(10), 0, position) + 1}" if keys else ""
        raise click.UsageError(f"{self._path}{line}: {fault}")


def _plain(key: str) -> str:
    return key.lower().replace("-", "_")
