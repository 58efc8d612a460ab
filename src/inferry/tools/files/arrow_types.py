"""The Arrow type for the values of a JSON schema."""

from collections.abc import Callable
from datetime import date, datetime
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.tasks.chat.schemas import resolved

_DEPTH = 8  # of lists and structs. A schema may refer to itself.
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class ColumnType(NamedTuple):
    arrow: pa.DataType
    from_json: Callable[[Any], Any]

    def convert(self, value: object) -> Any:
        return None if value is None else self.from_json(value)


# For values that have no one type.
JSON_TEXT = ColumnType(pa.string(), lambda value: msgspec.json.encode(value).decode())
_SCALARS = {
    ("string", None): ColumnType(pa.string(), str),
    ("string", "date"): ColumnType(pa.date32(), partial(msgspec.convert, type=date)),
    ("string", "date-time"): ColumnType(
        pa.timestamp("us", "UTC"), partial(msgspec.convert, type=datetime)
    ),
    ("boolean", None): ColumnType(pa.bool_(), bool),
    ("integer", None): ColumnType(pa.int64(), int),
    ("number", None): ColumnType(pa.float64(), float),
    ("number", "float"): ColumnType(pa.float32(), float),
}


def column_types(root: Json) -> dict[str, ColumnType]:
    """Of each property of an object."""
    spare = limits.COLUMNS  # parts of lists and structs: references can multiply them

    def type_of(given: object, depth: int) -> ColumnType:
        nonlocal spare
        node = _without_null(given, root)
        kind, spare = _type_name(node), spare - bool(depth)
        if scalar := _SCALARS.get((kind, str(node.get("format")))) or _SCALARS.get((kind, None)):
            return scalar
        if depth == _DEPTH or spare < 0 or node.keys() & {"prefixItems", "patternProperties"}:
            return JSON_TEXT
        if kind == "array" and "items" in node:
            return _list(type_of(node["items"], depth + 1))
        properties, others = node.get("properties"), node.get("additionalProperties")
        if kind == "object" and properties and others is False:
            return _struct({key: type_of(each, depth + 1) for key, each in properties.items()})
        if kind == "object" and not properties and isinstance(others, dict):
            return _map(type_of(others, depth + 1))
        return JSON_TEXT

    return {name: type_of(each, 0) for name, each in root["properties"].items()}


def type_of_values(kinds: set[type]) -> ColumnType:
    """For a column that holds values of these types."""
    names = [_JSON_TYPES.get(kind, "other") for kind in kinds]
    return _SCALARS.get((_type_name({"type": names}), None), JSON_TEXT)


def _without_null(given: object, root: Json) -> Json:
    """Any value of a column may be null, so `X or null` is X."""
    node = resolved(given, root)
    listed = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or []
    branches = [x for each in listed if (x := resolved(each, root)).get("type") != "null"]
    return branches[0] if len(branches) == 1 and "type" not in node else node


def _type_name(node: Json) -> str:
    """Nothing, unless there is one."""
    values = [node["const"]] if "const" in node else node.get("enum", [])
    named = node.get("type") or [_JSON_TYPES.get(type(each), "other") for each in values]
    names = ({named} if isinstance(named, str) else set(named)) - {"null"}
    if names == {"integer", "number"}:
        return "number"
    return names.pop() if len(names) == 1 else ""


def _list(item: ColumnType) -> ColumnType:
    return ColumnType(pa.list_(item.arrow), lambda values: list(map(item.convert, values)))


def _map(item: ColumnType) -> ColumnType:
    return ColumnType(
        pa.map_(pa.string(), item.arrow),
        lambda value: [(key, item.convert(each)) for key, each in value.items()],
    )


def _struct(parts: dict[str, ColumnType]) -> ColumnType:
    return ColumnType(
        pa.struct({key: each.arrow for key, each in parts.items()}),
        lambda value: {key: each.convert(value.get(key)) for key, each in parts.items()},
    )
