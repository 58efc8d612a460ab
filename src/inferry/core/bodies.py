"""Requests are declared as Structs, which give both their checks and their OpenAPI schemas."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from inferry.core.body_errors import explained
from inferry.core.errors import InvalidRequestError, quote

if TYPE_CHECKING:
    from typing_extensions import Self

Json = dict[str, Any]

_PLAIN_TYPES: dict[type, Any] = {Mapping: dict, str: str.__str__, Sequence: list, Real: float}


class Body(msgspec.Struct, forbid_unknown_fields=True, dict=True):
    """A field is heeded, or is a hint that can't change the answer, or is refused by name.

    A field that is null counts as left out.
    """

    aliases: ClassVar[Mapping[str, str]] = {}  # other servers' names for the fields
    hints: ClassVar[Collection[str]] = ()
    # Features that Inferry lacks, with the values by which clients say that they don't want them.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def read(cls, document: Mapping[str, Any]) -> Self:
        """From decoded JSON."""
        fields = cls.adapt({name: value for name, value in document.items() if value is not None})
        for name in [name for name in fields if name not in cls.__struct_encode_fields__]:
            value = fields.pop(name)
            if own := cls.aliases.get(name):
                if fields.setdefault(own, value) != value:
                    raise InvalidRequestError(f"{own} and {name} differ. Send one.", param=own)
            elif name not in cls.hints and value not in cls.unsupported.get(name, ()):
                raise cls._refusal(name, value)
        try:
            body = msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise explained(error, cls, fields) from None
        vars(body)["_given"] = fields.keys()
        return body

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From a Python call, which may hold numpy's values and pydantic's models."""
        document = {}
        for name, value in arguments.items():
            try:
                document[name] = msgspec.to_builtins(value, enc_hook=_plain, builtin_types=[bytes])
            except (TypeError, RecursionError):
                raise InvalidRequestError(f"{name} can't be {quote(value)}.", param=name) from None
        return cls.read(document)

    @classmethod
    def adapt(cls, fields: Json) -> Json:
        """Rewrites the forms that a type can't describe."""
        return fields

    @classmethod
    @cache  # each request asks, and msgspec would evaluate all the annotations again
    def required(cls) -> frozenset[str]:
        return frozenset(each.encode_name for each in msgspec.structs.fields(cls) if each.required)

    def given(self, names: Collection[str]) -> Json:
        """Those of these fields that weren't left to their defaults."""
        return {name: getattr(self, name) for name in vars(self)["_given"] if name in names}

    @classmethod
    def _refusal(cls, name: str, value: object) -> InvalidRequestError:
        if name in cls.unsupported:
            return InvalidRequestError(f"{name} = {quote(value)} is not supported.", param=name)
        nearest = get_close_matches(name[:80], cls.__struct_encode_fields__, 1, cutoff=0.75)
        hint = "".join(f" Did you mean {near}?" for near in nearest)
        return InvalidRequestError(f"{quote(name)} is not a supported parameter.{hint}", param=name)


def _plain(value: Any) -> Any:
    for method in ("tolist", "model_dump"):
        if hasattr(value, method) and not isinstance(value, type):
            return getattr(value, method)()
    for kind, plain in _PLAIN_TYPES.items():
        if isinstance(value, kind):
            return plain(value)
    raise TypeError
