"""The values of a Parquet column, as the program that saved them would show them."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

# pandas' frequencies, as spelt before and since 2.2, and NumPy's units for them.
_PERIOD_UNITS = {
    "A": "Y",
    "H": "h",
    "T": "m",
    "min": "m",
    "S": "s",
    "L": "ms",
    "U": "us",
    "N": "ns",
}
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def values_reader(field: pa.Field) -> Callable[[pa.Array], list[Any]]:
    if frequency := _period_frequency(field):
        return partial(_periods, frequency)
    readable, widened = _retyped(field, _readable).type, _retyped(field, _widened).type
    return lambda column: _values(column.cast(readable, safe=False).cast(widened))


def _values(column: pa.Array) -> list[Any]:
    try:
        values: list[Any] = column.to_pylist()
    except OverflowError:
        if not (pa.types.is_date32(column.type) or pa.types.is_timestamp(column.type)):
            raise
        return [*map(_date, column)]
    return values


def _date(scalar: pa.Scalar) -> Any:
    """Python's years run from 1 to 9999. DuckDB stores infinity as the largest integer."""
    try:
        return scalar.as_py()
    except OverflowError:
        kind, count = scalar.type, scalar.value
    if abs(count) >= 2 ** (kind.bit_width - 1) - 1:
        return "infinity" if count > 0 else "-infinity"
    if pa.types.is_date32(kind):
        return _since_1970(count, "D")
    return _since_1970(count, kind.unit) + ("Z" if kind.tz else "")


def _period_frequency(field: pa.Field) -> str | None:
    """Arrow leaves the type's name in the metadata, unless pandas has registered that type."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _periods(frequency: str, column: pa.Array) -> list[str | None]:
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    return [None if each is None else _period(each, unit, anchor) for each in column.to_pylist()]


def _period(ordinal: int, unit: str, anchor: str) -> str:
    """pandas stores a period as the number of them since 1970."""
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "W":
        last_day = 7 * ordinal + _WEEKDAYS.index(anchor) - 4
        return f"{_since_1970(last_day - 6, 'D')}/{_since_1970(last_day, 'D')}"
    if unit == "B":
        return str(np.busday_offset(np.datetime64(0, "D"), ordinal))
    return _since_1970(ordinal, _PERIOD_UNITS.get(unit, unit))


def _since_1970(count: int, unit: str) -> str:
    return str(np.array(count).astype(f"datetime64[{unit}]"))


def _retyped(field: pa.Field, change: Callable[[pa.DataType], pa.DataType]) -> pa.Field:
    """With the type of each value changed, at any depth."""
    kind = field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(_retyped(each, change) for each in kind)
    elif pa.types.is_map(kind):
        kind = pa.map_(kind.key_field, _retyped(kind.item_field, change))
    elif pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_retyped(kind.value_field, change), kind.list_size)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_retyped(kind.value_field, change))
    return field.with_type(change(kind))


def _readable(kind: pa.DataType) -> pa.DataType:
    """A float32 becomes its shortest text, or else 0.1 would be read as 0.10000000149011612."""
    return pa.string() if pa.types.is_float32(kind) else _widened(kind)


def _widened(kind: pa.DataType) -> pa.DataType:
    """Python has only doubles, and its times have no nanoseconds, which pandas often stores."""
    if pa.types.is_float32(kind):
        return pa.float64()
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.time64("us") if pa.types.is_time64(kind) else pa.duration("us")
