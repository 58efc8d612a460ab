"""A checkpoint's JSON files, read with checks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from inferry.core.errors import LoadError, quote

T = TypeVar("T")


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    try:
        # Given bytes, the parser finds the encoding and skips a byte order mark.
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise LoadError(f"{file} should hold a JSON object, not {quote(content)}.")
    return content


class Config:
    """The fields of `config.json`. A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """The field, which is required unless there is a default."""
        value = self.fields.get(name)
        if value is None:
            if default is None:
                raise LoadError(f"config.json lacks {name}.")
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise LoadError(f"config.json has {name} = {quote(value)}, not a {kind.__name__}.")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, int, default)
        if not 1 <= value <= 2**24:
            raise LoadError(f"config.json has {name} = {quote(value)}, not a size from 1 to 2^24.")
        return value

    def share(self, whole: int, name: str, default: int | None = None) -> int:
        """The size of each part, when the field says how many parts `whole` has."""
        parts = self.size(name, default)
        if whole % parts:
            raise LoadError(f"config.json has {name} = {parts}, which doesn't divide {whole}.")
        return whole // parts

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, float, default)
        if not 0 < value < float("inf"):
            raise LoadError(f"config.json has {name} = {value}, not a positive number.")
        return value

    def choice(self, name: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(name, str, default)
        if value not in choices:
            self.refuse(name, f"It implements {', '.join(choices)}.")
        return choices[value]

    def expect(self, **implemented: object) -> None:
        """Refuses any of these fields that is set to something else."""
        for name, value in implemented.items():
            if self.fields.get(name) not in (None, value):
                self.refuse(name)

    def refuse(self, name: str, advice: str = "") -> NoReturn:
        setting = f"{name} = {quote(self.fields[name])}"
        raise LoadError(f"Inferry doesn't implement {setting} in config.json. {advice}".strip())
