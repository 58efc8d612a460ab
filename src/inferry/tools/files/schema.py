"""`--schema`: the JSON schema of an answer, whose fields become columns."""

import json
import re
from collections import Counter
from typing import Any

import msgspec

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.generation import Completion
from inferry.protocols.json_outline import check_outline
from inferry.tasks.chat.schemas import resolved
from inferry.tools.files.columns import distinct

_EXAMPLE = '{"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}'
_FENCE = re.compile(r"^```\w*(?=\s)|^```\Z", re.MULTILINE)  # as a chat or a page has it
_RESERVED = ("row", "input", "error")  # by every line of JSON that a run writes


def read_schema(text: str) -> Json:
    """The schema may stand alone, or inside OpenAI's `response_format`."""
    if len(text) > limits.GRAMMAR_CHARACTERS:
        raise InvalidRequestError(
            f"It is over the limit of {limits.GRAMMAR_CHARACTERS} characters."
        )
    text = _FENCE.sub("", text)
    check_outline(text.encode())
    try:
        document = json.loads(text, object_pairs_hook=_object)
        msgspec.json.decode(text)  # which, unlike that, takes no NaN and no half of a character
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            f"Line {error.lineno} isn't JSON, at column {error.colno}: {error.msg}. JSON has "
            "double quotation marks, no comments, and no comma before a closing bracket."
        ) from None
    except msgspec.DecodeError as error:
        raise InvalidRequestError(
            f"It holds NaN or another value that isn't JSON: {error}."
        ) from None
    except InvalidRequestError:
        raise
    except ValueError:  # Python's own limit
        raise InvalidRequestError("It holds a number of thousands of digits.") from None
    for key in ("response_format", "json_schema", "schema"):
        if isinstance(document, dict) and "properties" not in document:
            document = document.get(key, document)
    return _closed(document)


def record_columns(schema: Json) -> Json:
    """The schema of a row's answer, in which each field has the name of its column."""
    fields = schema["properties"]
    named = dict(zip(distinct([*fields], _RESERVED), fields.values(), strict=True))
    return {**schema, "properties": named, "required": []}


def read_record(completion: Completion, schema: Json) -> list[Any]:
    """Its fields, in the schema's order. One that the model left out is None."""
    try:
        record = msgspec.json.decode(completion.text)
    except (ValueError, RecursionError) as error:
        fault = f"can't be read: {error}"
        if completion.finish_reason == "length":
            fault = (
                f"was cut off after {len(completion.token_ids)} tokens. Raise --max-tokens, or "
                "bound the schema's fields with maxLength and maxItems"
            )
        raise InvalidRequestError(f"The answer {quote(completion.text)} {fault}.") from None
    return [record.get(name) for name in schema["properties"]]


def _object(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InvalidRequestError(f"An object has the key {quote(key)} {count} times.")
    return dict(pairs)


def _closed(document: object) -> Json:
    """Allows no field that would have no column."""
    root = document if isinstance(document, dict) else {}
    top = resolved(root, root)
    schema = root if top is root else {x: root[x] for x in root if x != "$ref"} | top
    fields, required = schema.get("properties"), schema.get("required", [])
    if (kind := schema.get("type", "object")) != "object":
        raise InvalidRequestError(f"Its type must be 'object', for columns, not {quote(kind)}.")
    if not fields or not isinstance(fields, dict):
        raise InvalidRequestError(
            f"It must be the JSON schema of an object that lists its properties, as in {_EXAMPLE}."
        )
    if len(fields) > limits.COLUMNS:
        raise InvalidRequestError(f"It has {len(fields)} fields. The limit is {limits.COLUMNS}.")
    if "patternProperties" in schema:
        raise InvalidRequestError(
            "Columns need names, so list its patternProperties as properties."
        )
    for name, field in fields.items():
        if not isinstance(field, dict | bool):
            raise InvalidRequestError(
                f'The field {quote(name)} needs a schema, as in {{"type": "string"}}, '
                f"not {quote(field)}."
            )
    if not isinstance(required, list):
        raise InvalidRequestError(f"required must be a list of names, not {quote(required)}.")
    if unknown := [name for name in required if name not in [*fields]]:
        raise InvalidRequestError(f"It requires {quote(unknown[0])}, which is not in properties.")
    return {**schema, "type": "object", "additionalProperties": False}
