"""Short words for JSON Schema, and for OpenAPI's operations."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

Schema = dict[str, Any]

ANYTHING: Schema = {}
STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}
NULL: Schema = {"type": "null"}

JSON, EVENTS, BYTES = "application/json", "text/event-stream", "application/octet-stream"


def record(required: Mapping[str, Schema], **optional: Schema) -> Schema:
    return {**OBJECT, "properties": {**required, **optional}, "required": list(required)}


def array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*kinds: Schema) -> Schema:
    return {"anyOf": list(kinds)}


def one_of(*words: str) -> Schema:
    return {**STRING, "enum": list(words)}


def named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


class ApiOperation(NamedTuple):
    method: str
    path: str  # with its parameters in braces
    summary: str
    body: Schema | None = None
    answer: Schema | None = None
    other_bodies: tuple[str, ...] = ()  # media types besides JSON
    other_answers: tuple[str, ...] = ()
    is_a_check: bool = False  # whose "no" is a 400 with no body

    def describe(self, tag: str, error: Schema) -> dict[str, Any]:
        names = re.findall(r"\{(\w+)\}", self.path)
        described: dict[str, Any] = {
            "operationId": "_".join([self.method.lower(), *re.findall(r"\w+", self.path)]),
            "summary": self.summary,
            "tags": [tag],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": STRING} for name in names
            ],
            "responses": {
                "200": {"description": "Success", **_content(self.answer, self.other_answers)},
                "default": {"description": "Failure", **_content(error)},
            },
        }
        if self.is_a_check:
            described["responses"]["400"] = {"description": "Not ready"}
        if self.body is not None:
            described["requestBody"] = {"required": True, **_content(self.body, self.other_bodies)}
        return described


def _content(json: Schema | None, others: tuple[str, ...] = ()) -> dict[str, Any]:
    kinds = {} if json is None else {JSON: {"schema": json}}
    kinds |= {kind: {} for kind in others}
    return {"content": kinds} if kinds else {}
