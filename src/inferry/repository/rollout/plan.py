"""`rollout.toml`, which lies in a model's folder and says what each version is for."""

import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferry.core import limits
from inferry.core.errors import InferryError, quote
from inferry.repository.config.report import ConfigError, Finding, Report
from inferry.repository.config.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROLLOUT_FILE = "rollout.toml"

_TABLES = ("weights", "labels", "shadow")
_LABEL = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_MOST_WEIGHT = 10**9


@dataclass(frozen=True)
class Rollout:
    weights: Mapping[int, float] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)
    shadow: int | None = None
    tolerance: float = 1e-4  # up to which the shadow's answers count as the same

    @contextmanager
    def forgiving_the_shadow(self, version: int, report: Report) -> Iterator[None]:
        """For a version's load. The others are served even if the shadow's fails."""
        try:
            yield
        except (InferryError, OSError) as error:
            if version != self.shadow:
                raise
            report.note("", f"The shadow, version {version}, failed to load: {error}")


def read_rollout(folder: Path, present: Collection[int]) -> Rollout:
    """`present` are the versions that have folders."""
    if not (file := folder / ROLLOUT_FILE).exists():
        return Rollout()
    text = read_text(file, limits.CONFIG_BYTES)
    try:
        return _rollout(tomllib.loads(text), present)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fault = f"It isn't TOML: {error}."
        if found := re.search(r"at line (\d+)", fault):  # where the cause may be invisible
            fault += " That line is " + quote(text.split("\n")[int(found[1]) - 1]) + "."
    except ValueError as error:
        fault = str(error)
    raise ConfigError([Finding(True, str(file), fault)])


def _rollout(document: dict[str, Any], present: Collection[int]) -> Rollout:
    tables = _table("The file", document, _TABLES)
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ValueError(f"{name} must be a table, which begins with the line [{name}].")
    # A file that is being written over is empty for a moment.
    if not any(tables.values()):
        raise ValueError("It says nothing. Give it [weights], [labels] or [shadow], or remove it.")
    labels = {
        check_label(label): _version(f"The label {label}", version, present)
        for label, version in tables.get("labels", {}).items()
    }
    weights: dict[int, float] = {}
    for key, weight in tables.get("weights", {}).items():
        if (version := _version("[weights]", labels.get(key, key), present)) in weights:
            raise ValueError(f"[weights] has version {version} twice. Keep one.")
        weights[version] = _number(f"The weight of {key}", weight, _MOST_WEIGHT)
    if "weights" in tables and not any(weights.values()):
        raise ValueError("[weights] must give some version more than 0.")
    if "shadow" not in tables:
        return Rollout(weights, labels)
    given = _table("[shadow]", tables["shadow"], ("version", "tolerance"))
    if "version" not in given:
        raise ValueError("[shadow] needs a line such as: version = 2")
    shadow = _version("[shadow]", given["version"], present)
    if weights.pop(shadow, 0) or shadow in labels.values():
        raise ValueError(
            f"Version {shadow} is the shadow, which answers nobody. Take away its weight and its "
            "labels, or remove [shadow]."
        )
    tolerance = _number("tolerance", given.get("tolerance", Rollout.tolerance), 1)
    return Rollout(weights, labels, shadow, tolerance)


def check_label(label: str) -> str:
    if label.lower() in _TABLES:
        raise ValueError(f"{label} can't be a label. It is a table: [{label.lower()}].")
    if not _LABEL.fullmatch(label):
        raise ValueError(
            f"{quote(label)} can't be a label. Write up to 64 letters, digits, _ and -, with a "
            "letter or _ first, as in: stable = 1"
        )
    return label


def _table(what: str, given: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """With its keys in lower case."""
    table: dict[str, Any] = {}
    for key, value in given.items():
        if key.lower() not in known or key.lower() in table:
            raise ValueError(f"{what} takes {', '.join(known)}, once each, and not {quote(key)}.")
        table[key.lower()] = value
    return table


def _version(what: str, given: object, present: Collection[int]) -> int:
    if not (str(given).isdecimal() and int(str(given)) in present):
        known = ", ".join(map(str, sorted(present))) or "none"
        raise ValueError(
            f"{what} names {quote(given)}, and the versions with folders are: {known}."
        )
    return int(str(given))


def _number(what: str, given: object, most: float) -> float:
    try:
        number = float(str(given))
    except ValueError:
        number = math.nan
    if not 0 <= number <= most:
        raise ValueError(f"{what} must be a plain number from 0 to {most:,}, not {quote(given)}.")
    return number
