"""The values in a table's cells, which may come as numbers of any type, as text, or not at all."""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from inferry.core.errors import InvalidRequestError, quote
from inferry.core.tensors import DTYPES, MISSING, Array, ColumnSpec, datatype_of, tensor_error

EXACT_IN_FLOAT = 1 << 53
_SPELLED = {"": math.nan, "true": 1.0, "false": 0.0}


def prepare(spec: ColumnSpec, value: npt.ArrayLike) -> Array:
    """In the spec's own type and rank."""
    array = np.asarray(value, None if hasattr(value, "dtype") else object)
    spec.check(datatype_of(array), array.shape)
    if array.ndim < len(spec.shape):
        array = array[..., None]
    if spec.datatype == "BYTES":
        return array
    return np.ascontiguousarray(as_numbers(spec.name, array, spec.datatype))


def as_numbers(name: str, cells: Array, datatype: str) -> Array:
    """A missing value is NaN. Only floats may be rounded."""
    dtype = DTYPES[datatype]
    if cells.dtype == dtype:
        return cells
    if datatype_of(cells) == "BYTES":
        values = [_number(name, cell) for cell in cells.ravel().tolist()]
        cells = np.array(values, np.float64).reshape(cells.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        numbers = cells.astype(dtype)
    is_lost = numbers != cells if dtype.kind in "biu" else np.isinf(numbers) > np.isinf(cells)
    if is_lost.any():
        raise bad_cell(name, cells[is_lost][0].item(), f"{datatype} can't hold")
    return numbers


def plain_cell(name: str, cell: Any) -> Any:
    """A string or a number, or None if it is missing."""
    if not isinstance(cell, bytes):
        is_nan = isinstance(cell, float) and math.isnan(cell)
        return None if is_nan or type(cell).__name__ == "NAType" else cell  # pandas' own null
    try:
        return None if cell == MISSING else cell.decode()
    except UnicodeDecodeError:
        raise tensor_error(name, "holds bytes that aren't UTF-8") from None


def exact_integer(name: str, cell: Any) -> int | None:
    """An id with all its digits, or None if it is missing."""
    if (cell := plain_cell(name, cell)) in (None, ""):
        return None
    if isinstance(cell, float) and not (cell.is_integer() and abs(cell) < EXACT_IN_FLOAT):
        raise bad_cell(name, cell, "isn't exact. Send it as an integer or as text")
    try:
        return int(cell)
    except (TypeError, ValueError):
        raise bad_cell(name, cell, "isn't an integer") from None


def bad_cell(name: str, cell: object, fault: str) -> InvalidRequestError:
    return tensor_error(name, f"holds {quote(cell)}, which {fault}")


def _number(name: str, cell: Any) -> float:
    if (cell := plain_cell(name, cell)) is None:
        return math.nan
    try:
        if isinstance(cell, str) and cell.lower() in _SPELLED:
            return _SPELLED[cell.lower()]
        return float(cell)
    except (OverflowError, TypeError, ValueError):
        raise bad_cell(name, cell, "isn't a number") from None
