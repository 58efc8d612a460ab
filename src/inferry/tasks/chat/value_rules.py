"""A schema's values in Python's or Gemma's notation, as rules of a grammar."""

import json
from typing import Any

from inferry.core import limits
from inferry.core.bodies import Json
from inferry.tasks.chat.notation import (
    BARE_KEY,
    GEMMA_QUOTE,
    Notation,
    in_order,
    key_spellings,
    spellings,
)
from inferry.tasks.chat.rules import GrammarRules, Member, literal, one_of, without
from inferry.tasks.chat.schemas import JSON_TYPES, ON_OBJECTS, resolved, standalone

_MAX_COUNT = 1 << 20
_COMBINING = {"allOf", "oneOf", "not", "if", "$ref", "$dynamicRef"}
# For each type, the keywords that are followed here, and those that only llguidance can follow.
_FOLLOWED = {
    "string": {"minLength", "maxLength", "enum", "const"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_UNFOLLOWED = {
    "string": {"pattern", "format"},
    "array": {"prefixItems", "uniqueItems", "contains", "unevaluatedItems", "enum", "const"},
    "object": {*ON_OBJECTS, "unevaluatedProperties"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_RULES = _COMBINING.union(["type", "anyOf"], *_FOLLOWED.values(), *_UNFOLLOWED.values())
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_COMMA, _COLON = "/, ?/", "/: ?/"
_QUOTED_CHARACTER = r"""[^'\\]|\\[\\'"nrt]"""
_UNKNOWN_ESCAPE = r"\\[^xuUNabfv0-7\n]"  # Python leaves these as they are
_QUOTED_KEY = r"""/[^"'\\\x00-\x1f]*/"""


class ValueRules:
    """A part of the schema that this can't follow is held to JSON, which the parser reads too."""

    def __init__(self, rules: GrammarRules, notation: Notation, root: Json) -> None:
        self._rules, self._notation, self._root = rules, notation, root
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Json]] = []

    def add(self, schema: Any) -> str:
        name = self._name(schema)
        while self._undefined:
            self._define(*self._undefined.pop())
        return name

    def _name(self, schema: Any) -> str:
        """Its rule is defined later, as a schema may refer to itself."""
        node = {} if schema is True else schema
        if not isinstance(node, dict) or node.keys() & _RULES == {"$ref"}:
            node = resolved(node, self._root)
        key = json.dumps(node)
        if key not in self._names:
            self._names[key] = self._rules.declare()
            self._undefined.append((self._names[key], node))
        return self._names[key]

    def _define(self, name: str, node: Json) -> None:
        self._rules.define(name, " | ".join(self._ways(node)) or self._json(node))

    def _ways(self, node: Json) -> list[str]:
        if node.keys() & _COMBINING or {"enum", "const"} <= node.keys():
            return []
        if "anyOf" in node:
            is_alone = node.keys() & _RULES == {"anyOf"} and isinstance(node["anyOf"], list)
            branches = node["anyOf"] if is_alone else []
            return [self._name(each) for each in branches if each is not False]
        kinds = node.get("type", [*JSON_TYPES])
        kinds = kinds if isinstance(kinds, list) else [kinds]
        if not {*map(str, kinds)} <= JSON_TYPES.keys() or type(node.get("enum", [])) is not list:
            return []
        values = [node["const"]] if "const" in node else node.get("enum")
        ways = []
        for kind in kinds:
            own = values and [each for each in values if type(each) in JSON_TYPES[kind]]
            if own != [] and not (kind == "integer" and "number" in kinds):
                ways.append(self._of_type({**node, "type": kind}, own))
        return ways

    def _of_type(self, node: Json, values: list[Any] | None) -> str:
        rule = None
        match None if node.keys() & _UNFOLLOWED.get(node["type"], ()) else node["type"]:
            case "null":
                rule = one_of(_WORDS[None])
            case "boolean":
                rule = one_of(word for each in values or (True, False) for word in _WORDS[each])
            case "string":
                rule = self._string(node, values)
            case "array":
                rule = self._array(node)
            case "object":
                rule = self._object(node)
        return rule or self._json(node)

    def _string(self, node: Json, values: list[str] | None) -> str | None:
        if not (counts := _counts(node, "Length")):
            return None
        least, most = counts
        if values:
            fitting = (x for x in values if len(x) >= least and (most is None or len(x) <= most))
            texts = [text for each in fitting for text in spellings(self._notation, each)]
            return one_of(texts) if texts else None
        is_free, quote = counts == (0, None), literal(GEMMA_QUOTE)
        if self._notation == "python":
            character = f"{_QUOTED_CHARACTER}|{_UNKNOWN_ESCAPE}" if is_free else _QUOTED_CHARACTER
            return f"/'({character}){_repeat(least, most)}'/ | {self._json(node)}"
        body = "TEXT" if is_free else f"(/(?s:.{_repeat(least, most)})/ & {without(GEMMA_QUOTE)})"
        return self._rules.add(f"{quote} {body} {quote}", is_lazy=True)

    def _array(self, node: Json) -> str | None:
        counts, items = _counts(node, "Items"), node.get("items", True)
        if not counts or counts[1] == 0 or not (items is True or isinstance(items, dict)):
            return None
        (least, most), item = counts, self._name(items)
        more = _repeat(max(least - 1, 0), most and most - 1)
        listed = item if most == 1 else f"{item} ({_COMMA} {item}){more}"
        return f'"[" ({listed}){"" if least else "?"} "]"'

    def _object(self, node: Json) -> str | None:
        properties, required = node.get("properties", {}), node.get("required", [])
        other = node.get("additionalProperties", True)
        if not isinstance(properties, dict) or not isinstance(required, list):
            return None
        schemas = {key: properties.get(key, other) for key in [*properties, *map(str, required)]}
        if len(schemas) > limits.TOOL_PARAMETERS or False in map(schemas.get, map(str, required)):
            return None
        members = [
            Member(self._member(self._key(key), schemas[key]), key in required)
            for key in in_order(self._notation, schemas)
            if schemas[key] is not False
        ]
        others = "" if other is False else self._member(self._other_key([*schemas]), other)
        return f'"{{" {self._rules.add_members(members, _COMMA, others)} "}}"'

    def _member(self, key: str, schema: Any) -> str:
        return f"{self._rules.add(f'{key} {_COLON}', is_lexeme=True)} {self._name(schema)}"

    def _key(self, key: str) -> str:
        return one_of(key_spellings(self._notation, key))

    def _other_key(self, taken: list[str]) -> str:
        unlisted = f" & ~{one_of(taken)}" if taken else ""
        if self._notation == "gemma":  # Python's \s has four more characters than Rust's
            return rf"(/{BARE_KEY}/ & /[^\x1c-\x1f]+/{unlisted})"
        quotes = map(literal, "\"'")
        return "({})".format(" | ".join(f"{x} ({_QUOTED_KEY}{unlisted}) {x}" for x in quotes))

    def _json(self, node: Json) -> str:
        return self._rules.add_json(standalone(node, self._root))


def _counts(node: Json, what: str) -> tuple[int, int | None] | None:
    """The least and the most, unless they are odd."""
    least, most = node.get(f"min{what}", 0), node.get(f"max{what}")
    bound = _MAX_COUNT if most is None else most
    is_sound = type(least) is type(bound) is int and 0 <= least <= bound <= _MAX_COUNT
    return (least, most) if is_sound else None


def _repeat(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"
