"""Reading `config.pbtxt` and label files, as any editor may have saved them."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from inferry.core import limits
from inferry.core.errors import quote
from inferry.core.text import EncodingError, decode, with_line_feeds
from inferry.repository.config.report import ConfigError, Finding, Report
from inferry.repository.config.schema import Message, ModelConfig

_TOKEN = re.compile(r"""#.*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""")
_UNKNOWN_FIELD = re.compile(r'Message type "([\w.]+)" has no field named "(.*)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "([\w.]+)" has no value named (.*)\.')


def read_text(file: Path, limit: int) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise _refusal(file, f"It can't be read: {error.strerror}.") from None
    if len(content) > limit:
        raise _refusal(file, f"It is larger than the limit of {limit} bytes.")
    try:
        return with_line_feeds(decode(content))
    except EncodingError as error:
        advice = f"This {error.cause}. Save the file as UTF-8."
        raise _refusal(f"{file}:{error.line}", advice) from None


def read_labels(file: Path) -> list[str]:
    return [line.rstrip() for line in read_text(file, limits.LABEL_BYTES).rstrip().split("\n")]


def read_config(file: Path, report: Report) -> Message:
    """Also tells the report where each field stands."""
    text = read_text(file, limits.CONFIG_BYTES)
    try:
        config = text_format.Parse(text, ModelConfig())
    except text_format.ParseError as error:
        raise _explain(error, file, text) from None
    report.locate(_field_lines(text))
    return config


def _refusal(place: object, text: str) -> ConfigError:
    return ConfigError([Finding(True, str(place), text)])


def _explain(error: text_format.ParseError, file: Path, text: str) -> ConfigError:
    lines = text.rstrip().split("\n")
    number = min(error.GetLine() or len(lines), len(lines))
    line = lines[number - 1]
    cause = re.sub(r"^\d+:\d+ : (['\"].*?['\"]: )?", "", str(error), flags=re.DOTALL)[:300]
    pool: Any = ModelConfig.DESCRIPTOR.file.pool
    if placeholder := re.search(r"\$\{\w*\}|\{\{ *\w+ *\}\}", line.partition("#")[0]):
        advice = f"{placeholder[0]} is a template's placeholder. Put a value in its place."
    elif re.search("[\u2018\u2019\u201c\u201d]", line.partition("#")[0]):
        advice = 'This line has curly quotation marks. Write straight ones: ".'
    elif unknown := _UNKNOWN_FIELD.search(cause):
        names = list(pool.FindMessageTypeByName(unknown[1]).fields_by_name)
        advice = f"There is no field {quote(unknown[2])} here. {_suggest(unknown[2], names)}"
    elif unknown := _UNKNOWN_VALUE.search(cause):
        names = list(pool.FindEnumTypeByName(unknown[1]).values_by_name)
        word = unknown[2].strip("\"'").upper().replace("FLOAT", "FP").replace("BYTES", "STRING")
        advice = f"{quote(unknown[2])} is no value of this field. {_suggest(word, names)}"
    elif "multiple" in cause or "oneof" in cause:
        advice = f"{cause} Keep one."
    else:
        advice = (
            f"{cause.rstrip('.')}, at {quote(line.strip())}. Check the brackets, commas and "
            "quotation marks on this line and the one before."
        )
    return _refusal(f"{file}:{number}", advice)


def _suggest(word: str, names: list[str]) -> str:
    near = [name for name in names if name.endswith(f"_{word}")] or get_close_matches(
        word, names, 1
    )
    return f"Write {near[0]}." if near else f"Write one of: {', '.join(names)}."


def _field_lines(text: str) -> dict[str, int]:
    """The line of each field of a text that is known to parse. Protobuf doesn't keep them."""
    tokens = deque(
        (token, number)
        for number, line in enumerate(text.split("\n"), 1)
        for token in _TOKEN.findall(line)
        if token[0] != "#" and token not in ",;:"
    )
    return dict(_fields(tokens, ""))


def _fields(tokens: deque[tuple[str, int]], prefix: str) -> Iterator[tuple[str, int]]:
    seen: Counter[str] = Counter()
    while tokens:
        name, line = tokens.popleft()
        if name in "}>":
            return
        if name[0] in "\"'":  # the rest of a string that was written in parts
            continue
        is_list = tokens[0][0] == "["
        if is_list:
            tokens.popleft()
        while (value := tokens.popleft())[0] != "]":
            path = f"{prefix}{name}[{seen[name]}]"
            seen[name] += 1
            yield path, value[1] if is_list else line
            if value[0] in "{<":
                yield from _fields(tokens, f"{path}.")
            if not is_list:
                break
        if not seen[name]:
            yield prefix + name, line
