"""The values of a Parquet column, as the program that saved them would show them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

# NumPy's units, by pandas' names for them since 2.2 and before.
_PERIOD_UNITS = {unit: unit for unit in ("Y", "M", "D", "h", "s", "ms", "us", "ns")} | {"min": "m"}
_PERIOD_UNITS |= {"A": "Y", "H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


def values_reader(field: pa.Field) -> Callable[[pa.Array], list[Any]]:
    if metadata := _period_metadata(field):
        return partial(_periods, metadata)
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


def _period_metadata(field: pa.Field) -> bytes | None:
    """Arrow leaves it with the field, unless pandas has registered its type."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return bytes(field.type.__arrow_ext_serialize__())
    metadata: dict[bytes, bytes] = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return metadata.get(b"ARROW:extension:metadata")
    return None


def _periods(metadata: bytes, column: pa.Array) -> list[str | None]:
    frequency = msgspec.json.decode(metadata, type=dict[str, str]).get("freq", "")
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
    if unit not in _PERIOD_UNITS:
        raise ValueError(f"its periods have the unknown frequency {unit!r:.40}")
    return _since_1970(ordinal, _PERIOD_UNITS[unit])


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
