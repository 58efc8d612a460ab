"""Users' JSON schemas, made ready for llguidance."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.core.conversation import Tool
from inferry.core.errors import InvalidRequestError, quote

# Left unbounded, white space is where a lost model stays for ever.
_SPACES = r" |\n[ \t]{0,32}"
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SCHEMAS = ("items", "additionalProperties")
_OPENS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}
_ON_STRINGS = {"pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not"}
# A list of parameters can't be held to these.
ON_OBJECTS = (
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    "patternProperties",
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST_BOUND = 2**53
_UNSUPPORTED_PATTERN = re.compile(
    r"\(\?<?[=!]|(?<!\\)\\[bBZk0-9]"
)  # look-around, or back-references
JSON_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {NoneType},
    "array": {list},
    "object": {dict},
}
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "deprecated"}
_KEY = re.compile(r"[^\s=<>(),]{1,128}")


def enforced(schema: Json, passed_over: list[str] | None = None) -> Json:
    """With the options for compiling it. Given `passed_over`, it is lenient and notes its gaps.

    An object that lists its properties gets no others, unless it says that it may. Where several
    schemas describe one object, that could change what is valid, so then all stay as they are.
    """
    closes = not any(map(_is_combined, _nodes(schema)))

    def edit(node: Json) -> Json:
        node = {key: x for key, x in node.items() if x is not None or key == "const"}
        properties, required = node.get("properties"), node.get("required", [])
        is_listed = isinstance(properties, dict) and isinstance(required, list)
        if closes and is_listed and not node.keys() & _OPENS:
            assert properties is not None
            if properties and all(str(key) in properties for key in required):
                node["additionalProperties"] = False
        if isinstance(types := node.get("type"), str) and "," in types:  # as Ollama's client writes
            node["type"] = [each.strip() for each in types.split(",")]
        if passed_over is not None:
            passed_over.extend(f"{key} {quote(node.pop(key))}" for key in _unenforceable(node))
        return node

    options = {"whitespace_pattern": _SPACES, "lenient": passed_over is not None}
    options["json_allow_general_unicode_escapes"] = True
    return {**_edited(schema, edit), "x-guidance": options}


def arguments_of(tool: Tool) -> Json:
    """The schema of a tool's arguments."""
    schema = {"type": "object", **(tool.parameters or {})}
    if schema["type"] != "object":
        raise tool_error(
            tool, f"must have parameters of the type object, not {quote(schema['type'])}"
        )
    takes_none = not tool.parameters or (
        schema.get("properties") == {} and not schema.get("required")
    )
    if takes_none and not schema.keys() & {*_OPENS, *ON_OBJECTS}:
        schema["additionalProperties"] = False
    return schema


class Parameter:
    """One property of a tool's arguments, for the formats that write each by itself."""

    def __init__(self, key: str, schema: Any, root: Json, is_required: bool) -> None:
        self.key, self.is_required = key, is_required
        self.node, self._root = schema if isinstance(schema, dict) else {}, root
        node = resolved(self.node, root)
        listed = node.get("anyOf")
        is_union = isinstance(listed, list) and not node.keys() & {"type", "enum", *_ON_STRINGS}
        self._branches = [resolved(each, root) for each in listed or ()] if is_union else [node]

    @classmethod
    def all_of(cls, tool: Tool, root: Json) -> list["Parameter"]:
        node = resolved(root, root)
        if keyword := next((each for each in (*ON_OBJECTS, "$ref") if each in node), None):
            raise tool_error(
                tool, f"has {keyword} at its top, which this model's calls can't follow"
            )
        properties, required = node.get("properties", {}), node.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise tool_error(tool, "needs an object as its properties, and a list as its required")
        keys = [*dict.fromkeys([*properties, *map(str, required)])]
        if len(keys) > limits.TOOL_PARAMETERS:
            raise tool_error(tool, f"has over {limits.TOOL_PARAMETERS} parameters")
        if bad := [key for key in keys if not _KEY.fullmatch(key)]:
            raise tool_error(
                tool, f"has the parameter {quote(bad[0])}, which this model can't write"
            )
        other = node.get("additionalProperties", {})
        schemas = {key: properties.get(key, other) for key in keys}
        if bad := [key for key in required if schemas[str(key)] is False]:
            raise tool_error(tool, f"both forbids and requires {quote(bad[0])}")
        return [cls(key, x, root, key in required) for key, x in schemas.items() if x is not False]

    @property
    def schema(self) -> Json:
        return standalone(self.node, self._root)

    def takes(self, kind: str) -> bool:
        """Whether every value of a JSON type is valid."""
        rules = {"enum", "const", "anyOf", "$ref", *_ON_STRINGS}
        return any(kind in _types(x) and not x.keys() & rules for x in self._branches)

    @property
    def is_text(self) -> bool:
        """Whether it is any string, or one of some, and else only null."""
        types = {kind for branch in self._branches for kind in _types(branch)}
        return types - {"null"} == {"string"} and (self.takes("string") or bool(self.choices))

    @property
    def lengths(self) -> str | None:
        """As in a pattern's braces, if it is a string with no other rule."""
        node, *others = self._branches
        rules = {key: node[key] for key in node.keys() - _ANNOTATIONS}
        if others or _types(node) != ["string"] or {*map(type, rules.values())} != {int}:
            return None
        is_all = rules.keys() <= {"minLength", "maxLength"}
        return f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}" if is_all else None

    @property
    def types_beside_text(self) -> frozenset[type]:
        """If it takes any string, the other types that it takes whole, unless null is the only."""
        plain = (node for node in self._branches if node.keys() <= _ANNOTATIONS)
        names = {name for x in plain for name in (_types(x) if "type" in x else JSON_TYPES)}
        types = frozenset(kind for name in names for kind in JSON_TYPES.get(name, ()))
        return types - {str} if str in types and types - {str, NoneType} else frozenset()

    @property
    def choices(self) -> list[str]:
        """The strings that it is one of, leaving out those that text would confuse."""
        plain = (x for x in self._branches if not x.keys() & {"anyOf", "$ref", *_ON_STRINGS})
        listed = ([x["const"]] if "const" in x else x.get("enum") for x in plain)
        values = [x for each in listed if isinstance(each, list) for x in each]
        return [x for x in values if isinstance(x, str) and "</parameter>" not in x]


def standalone(node: Json, root: Json) -> Json:
    """A part of a schema as a whole one, in which references still lead where they did."""
    alone = {**node, "x-guidance": root["x-guidance"]}
    if '"$ref"' not in json.dumps(alone):
        return alone

    def move(node: Json) -> Json:
        target = node.get("$ref")
        is_local = isinstance(target, str) and target.startswith("#")
        return {**node, "$ref": f"#/$defs/root{node['$ref'][1:]}"} if is_local else node

    return {**_edited(alone, move), "$defs": {"root": _edited(root, move)}}


def tool_error(tool: Tool, complaint: str) -> InvalidRequestError:
    return InvalidRequestError(f"The tool {quote(tool.name)} {complaint}.", param="tools")


def _is_combined(node: Json) -> bool:
    has_own = node.keys() & {"properties", "required"}
    return bool(node.keys() & {"allOf", "oneOf"} or (has_own and node.keys() & {"anyOf", "$ref"}))


def _unenforceable(node: Json) -> list[str]:
    """The keywords that llguidance would refuse, even when it is lenient."""
    bounds = [key for key in _BOUNDS if isinstance(node.get(key), int | float)]
    verdicts = {
        "pattern": _UNSUPPORTED_PATTERN.search(str(node.get("pattern"))),
        "type": "type" in node and not {*_types(node)} <= JSON_TYPES.keys(),
        "$ref": "://" in str(node.get("$ref")),
        **{key: abs(node[key]) > _LARGEST_BOUND for key in bounds},
    }
    return [key for key, is_unenforceable in verdicts.items() if is_unenforceable]


def _types(node: Json) -> list[str]:
    named = node.get("type")
    if named is None and isinstance(values := node.get("enum", [node.get("const", 0)]), list):
        return ["string" if isinstance(each, str) else "any" for each in values]
    return list(map(str, named)) if isinstance(named, list) else [str(named)]


def resolved(node: Any, root: Json) -> Json:
    """Follows a reference within the schema, if it has no rule beside it."""
    if not isinstance(node, dict):
        return {"not": node}
    rules = node.keys() & {"properties", "required", "enum", "const", *_ON_STRINGS, *ON_OBJECTS}
    if not rules and str(node.get("$ref")).startswith("#/"):
        with suppress(LookupError, TypeError, ValueError):
            target: Any = root
            for name in node["$ref"].split("/")[1:]:
                target = target[name]
            return dict(target)
    return node


def _nodes(schema: Json) -> list[Json]:
    """Every schema in it."""

    def note(node: Json) -> Json:
        nodes.append(node)
        return node

    nodes: list[Json] = []
    _edited(schema, note)
    return nodes


def _edited(node: Any, edit: Callable[[Json], Json]) -> Any:
    """A copy, with every schema in it edited."""
    if not isinstance(node, dict):
        return node
    node = dict(edit(node))
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            node[key] = {name: _edited(each, edit) for name, each in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            node[key] = [_edited(each, edit) for each in value]
        elif key in _SCHEMAS:
            node[key] = _edited(value, edit)
    return node
