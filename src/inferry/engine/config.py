"""A checkpoint's JSON files, read with checks."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from inferry.core.errors import LoadError, UnimplementedError, quote

T = TypeVar("T")

_MOST_FLOAT32 = 3.4028234663852886e38


def is_number(value: Any) -> bool:
    """Whether it is finite as a float32, in which the engine computes."""
    return type(value) in (int, float) and abs(value) <= _MOST_FLOAT32


def read_json(file: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not file.exists():
        return {}
    if not isinstance(content := _parse(file), dict):
        raise LoadError(f"{file} should hold a JSON object, not {quote(content)}.")
    return content


def read_json_list(file: Path) -> list[dict[str, Any]]:
    content = _parse(file)
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        raise LoadError(f"{file} should hold a list of JSON objects, not {quote(content)}.")
    return content


def _parse(file: Path) -> object:
    try:
        # Given bytes, the parser finds the encoding and skips a byte order mark.
        return json.loads(file.read_bytes())
    except OSError as error:
        raise LoadError(f"Can't read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file} is not valid JSON: {error}.") from error


class Config:
    """The fields of `config.json`, or of a file like it. A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], name: str = "config.json") -> None:
        self.fields, self.name = fields, name

    @classmethod
    def read(cls, file: Path) -> "Config":
        return cls(read_json(file), str(file))

    def with_defaults(self, **defaults: object) -> "Config":
        given = {name: value for name, value in self.fields.items() if value is not None}
        return Config({**self.fields, **defaults, **given}, self.name)

    def text_part(self) -> "Config":
        """Of a model that may have other parts too, such as one for images."""
        tied = {"tie_word_embeddings": True} if self.fields.get("tie_word_embeddings") else {}
        return Config({**self.fields, **self.get("text_config", dict, {}), **tied}, self.name)

    def renamed(self, **older: str) -> "Config":
        """Each of these fields, if it is absent, is read from its older name."""
        return self.with_defaults(**{name: self.fields.get(old) for name, old in older.items()})

    def layer_types(
        self, is_other: Iterable[object], other: str = "sliding_attention"
    ) -> list[str]:
        """For each layer, "full_attention" or the other kind. `is_other` gives the default."""
        implied = [other if each else "full_attention" for each in is_other]
        listed = map(str, self.get("layer_types", list, implied))
        kinds = ["full_attention" if kind == "attention" else kind for kind in listed]
        if len(kinds) != len(implied) or {*kinds} - {"full_attention", other}:
            self.refuse("layer_types")
        return kinds

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """The field, which is required unless there is a default."""
        value = self.fields.get(name)
        if value is None:
            if default is None:
                raise LoadError(f"{self.name} lacks {name}.")
            return default
        if kind is float and type(value) in (int, float):
            if not is_number(value):
                raise LoadError(f"{self.name} has {name} = {quote(value)}, which no float32 holds.")
            value = float(value)
        if type(value) is not kind:
            raise LoadError(f"{self.name} has {name} = {quote(value)}, not a {kind.__name__}.")
        return value

    def size(self, name: str, default: int | None = None) -> int:
        value = self.get(name, int, default)
        if not 1 <= value <= 2**24:
            raise LoadError(f"{self.name} has {name} = {quote(value)}, not a size from 1 to 2^24.")
        return value

    def token(self, name: str, vocabulary: int, default: int | None = None) -> int:
        value = self.get(name, int, default)
        if not 0 <= value < vocabulary:
            raise LoadError(f"{self.name} has {name} = {value}, not from 0 to {vocabulary - 1}.")
        return value

    def labels(self) -> list[str]:
        """The names of a classifier's outputs."""
        unnamed = {str(i): f"LABEL_{i}" for i in range(self.size("num_labels", 2))}
        names = self.get("id2label", dict, unnamed)
        if not names or set(names) != set(map(str, range(len(names)))):
            raise LoadError(f"{self.name} has id2label = {quote(names)}, not labels from 0 on.")
        return [str(names[str(i)]) for i in range(len(names))]

    def share(self, whole: int, name: str, default: int | None = None) -> int:
        """The size of each part, when the field says how many parts `whole` has."""
        parts = self.size(name, default)
        if whole % parts:
            raise LoadError(f"{self.name} has {name} = {parts}, which doesn't divide {whole}.")
        return whole // parts

    def positive(self, name: str, default: float | None = None) -> float:
        value = self.get(name, float, default)
        if value <= 0:
            raise LoadError(f"{self.name} has {name} = {value}, not a positive number.")
        return value

    def limit(self, name: str, default: float | None = None) -> float | None:
        """Here null means that there is none, while a missing field means the default one."""
        return self.positive(name, default) if self.fields.get(name, default) else None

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
        raise UnimplementedError(
            f"Inferry doesn't implement {setting} in {self.name}. {advice}".strip()
        )
