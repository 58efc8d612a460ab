"""The ways of writing a JSON value that models use beside JSON itself."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

Notation = Literal["python", "gemma"]

GEMMA_QUOTE = '<|"|>'  # it has no escapes
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
PYTHON_ESCAPES = {"\\": "\\", "'": "'", '"': '"', "n": "\n", "r": "\r", "t": "\t"}
DELIMITERS = r"""\s,:<(){}\[\]"'"""  # of a number, a word, or one of Gemma's keys
BARE_KEY = f"[^{DELIMITERS}]+"

_ESCAPED = str.maketrans({x: f"\\{name}" for name, x in PYTHON_ESCAPES.items() if x != '"'})


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def to_gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        keys = in_order("gemma", value)
        members = (f"{key_spellings('gemma', key)[0]}:{to_gemma(value[key])}" for key in keys)
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(to_gemma, value))}]"
    return spellings("gemma", value)[0] if isinstance(value, str) else to_json(value)


def spellings(notation: Notation, text: str) -> list[str]:
    if notation == "python":
        return [to_json(text), f"'{text.translate(_ESCAPED)}'"]
    return [to_json(text) if GEMMA_QUOTE in text else GEMMA_QUOTE + text + GEMMA_QUOTE]


def key_spellings(notation: Notation, key: str) -> list[str]:
    is_bare = notation == "gemma" and re.fullmatch(BARE_KEY, key)
    return [key] if is_bare else spellings(notation, key)


def in_order(notation: Notation, keys: Iterable[str]) -> list[str]:
    """Gemma has only seen them sorted."""
    return sorted(keys, key=str.lower) if notation == "gemma" else list(keys)
