"""msgspec's complaints, put in a user's words: the field, what it may be, and what it was."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import inspect

from inferry.core.errors import InvalidRequestError, quote

_COMPLAINT = re.compile(r"(.*?)(?: - at (`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)
_STEP = re.compile(r"(?:^|\.)(\w+)|\[(\d+)\]")


def explained(error: msgspec.ValidationError, kind: type, document: Any) -> InvalidRequestError:
    if isinstance(error.__cause__, InvalidRequestError):
        return error.__cause__
    found = _COMPLAINT.fullmatch(str(error))
    assert found
    complaint, path = found[1], (found[3] or "").partition("[...]")[0]
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", complaint):
        path = f"{path}.{missing[1]}".lstrip(".")
        return InvalidRequestError(f"{path} is required.", param=path)
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", complaint, re.DOTALL):
        return InvalidRequestError(f"{path} has {quote(unknown[1])}: not supported.", param=path)
    if error.__cause__:  # a Struct's own check
        return InvalidRequestError(f"{path} {complaint}.", param=path)
    types, value = [inspect.type_info(kind)], document
    for name, index in _STEP.findall(path):
        types = list(_inner(_alternatives(types), name))
        value = value[name or int(index)]
    allowed = " or ".join(dict.fromkeys(filter(None, map(_described, _alternatives(types)))))
    verdict = f"must be {allowed}, not {quote(value)}" if allowed else "is not supported"
    return InvalidRequestError(f"{path} {verdict}.", param=path)


def _alternatives(types: Iterable[inspect.Type]) -> Iterator[inspect.Type]:
    for each in types:
        yield from each.types if isinstance(each, inspect.UnionType) else [each]


def _inner(types: Iterable[inspect.Type], field: str) -> Iterator[inspect.Type]:
    """What a field can be, or with no field an item."""
    for each in types:
        if isinstance(each, inspect.CollectionType) and not field:
            yield each.item_type
        elif isinstance(each, inspect.StructType):
            yield from (own.type for own in each.fields if own.encode_name == field)
            if each.tag_field == field:
                yield inspect.LiteralType((str(each.tag),))


def _described(kind: inspect.Type) -> str:
    match kind:
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=least, le=most):
            return f"an integer{_span(least, most)}"
        case inspect.FloatType(ge=least, le=most):
            return f"a number{_span(least, most)}"
        case inspect.StrType(min_length=least, max_length=most):
            return f"text{_span(least, most, ' characters')}"
        case inspect.LiteralType(values):
            return " or ".join(map(quote, values))
        case inspect.CollectionType(min_length=least, max_length=most):
            return f"a list{_span(least, most, ' items')}" if most != 0 else ""
        case inspect.DictType(inspect.IntType(), values, max_length=most):
            return f"an object that maps at most {most} token ids to {_described(values)}"
        case inspect.DictType() | inspect.StructType():
            return "an object"
    return ""


def _span(least: float | None, most: float | None, unit: str = "") -> str:
    if least is None:
        return "" if most is None else f" of at most {most}{unit}"
    if most is None:
        return f" of at least {least}{unit}"
    return f" {'of' if unit else 'from'} {least} to {most}{unit}"
