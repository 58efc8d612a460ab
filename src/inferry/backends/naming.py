"""Triton's rules for naming the arguments and results of a PyTorch model."""

import re
from collections.abc import Iterable, Sequence

_INDEXED = re.compile(r".*__([0-9]{1,6})")


def by_index(names: Iterable[object], slots: Sequence[str]) -> dict[str, str] | None:
    """The slot of each name, if they all end in `__INDEX`, and no two take the same."""
    chosen = {}
    for name in map(str, names):
        found = _INDEXED.fullmatch(name)
        if not found or int(found[1]) >= len(slots):
            return None
        chosen[name] = slots[int(found[1])]
    return chosen if len(set(chosen.values())) == len(chosen) else None


def bind(names: Sequence[str], slots: Sequence[str]) -> dict[str, str] | None:
    """By the first rule that all the names satisfy: the slots' own names, indices, or order."""
    if set(names) <= set(slots):
        return {name: name for name in names}
    if all(map(_INDEXED.fullmatch, names)):
        return by_index(names, slots)
    return dict(zip(names, slots, strict=False)) if len(names) <= len(slots) else None
