"""Checks of users' arguments."""

import math
from numbers import Integral
from typing import Any

from inferry.core.errors import InvalidRequestError, quote


def check_number(name: str, value: Any, kind: type, least: float, greatest: float) -> Any:
    """Returns the value as a plain `int` or `float`, if it is of that kind and in that range."""
    right_kind = isinstance(value, kind) and not isinstance(value, bool)
    if not (right_kind and least <= value <= greatest):
        noun = "an integer" if kind is Integral else "a number"
        span = f"of at least {least}" if greatest == math.inf else f"from {least} to {greatest}"
        raise InvalidRequestError(f"{name} must be {noun} {span}, not {quote(value)}.", param=name)
    return int(value) if kind is Integral else float(value)
