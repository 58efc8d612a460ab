"""A model's columns, and the two ways of giving them: whole rows, or each column by its name."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inferry.backends.base import UNSTATED, Backend, Options, gist
from inferry.backends.cells import EXACT_IN_FLOAT, as_numbers, bad_cell, exact_integer, plain_cell
from inferry.core import limits
from inferry.core.errors import InvalidRequestError, quote
from inferry.core.tensors import DTYPES, Array, ColumnSpec, Tensors, TensorSpec


@dataclass(frozen=True)
class Column:
    name: str = ""  # which it lacks if the model was trained on a bare array
    datatype: str = "FP64"  # BYTES for strings, and for ids that a float would round
    codes: Mapping[Any, int] = field(default_factory=dict)  # of its categories, if they are known
    takes_unknown: bool = True  # a category that has no code, as a missing value
    missing: Any = math.nan  # what the model takes for a missing string
    is_used: bool = True
    has_long_ids: bool = False
    takes_objects: bool = False  # even for numbers, as for booleans with gaps in a data frame
    is_categorical: bool = False  # in a data frame, as XGBoost and LightGBM want it
    category_dtype: str | None = None  # of integers, which XGBoost wants as they were in training

    def with_categories(self, categories: Sequence[Any]) -> "Column":
        has_strings = any(isinstance(each, str) for each in categories)
        codes = {category: code for code, category in enumerate(categories)}
        has_long_ids = not has_strings and any(
            isinstance(each, int) and abs(each) >= EXACT_IN_FLOAT for each in categories
        )
        datatype = "BYTES" if has_strings or has_long_ids else "FP64"
        return replace(self, datatype=datatype, codes=codes, has_long_ids=has_long_ids)


class Table:
    """What a config or `--input` declares sets a column's type, or names the input of rows."""

    def __init__(
        self, columns: Sequence[Column], declared: Sequence[TensorSpec], rows_name: str = "input"
    ) -> None:
        types = {spec.name: spec.datatype for spec in declared if spec.datatype != UNSTATED}
        self.columns = [
            each if each.codes else replace(each, datatype=types.get(each.name, each.datatype))
            for each in columns
        ]
        self._named = {each.name: each for each in self.columns if each.name}
        if len(self._named) != len(columns) or len(columns) > limits.COLUMNS:
            self._named = {}
        self._is_numeric = all(each.datatype != "BYTES" for each in self.columns)
        self.are_floats = all(each.datatype == "FP64" and not each.codes for each in self.columns)
        self._rows = self._spec_of_rows(rows_name, declared)
        self.inputs: list[TensorSpec] = [self._rows]
        self.inputs += [
            ColumnSpec(name, _merged(each.datatype, types.get(name)), (-1, 1), optional=True)
            for name, each in self._named.items()
        ]

    def values(self, inputs: Tensors) -> list[Array]:
        """An array for each column: of numbers, or of objects for strings."""
        given = zip(self.columns, self._cells(inputs), strict=True)
        return [
            _typed(column, column.name or f"{self._rows.name}[{index}]", cells)
            for index, (column, cells) in enumerate(given)
        ]

    def matrix(self, inputs: Tensors, *, encodes: bool) -> Array:
        """If it `encodes`, a category becomes its code."""
        if self.are_floats and inputs.keys() == {self._rows.name}:
            return as_numbers(self._rows.name, inputs[self._rows.name], "FP64")
        values = self.values(inputs)
        return np.column_stack([*map(encoded, self.columns, values)] if encodes else values)

    def _spec_of_rows(self, name: str, declared: Sequence[TensorSpec]) -> ColumnSpec:
        own, width = "FP64" if self._is_numeric else "BYTES", len(self.columns)
        is_optional = bool(self._named)
        for spec in declared:
            is_wide_enough = spec.name == name or spec.shape[-1:] in ((width,), (-1,))
            if spec.name not in self._named and is_wide_enough:
                return ColumnSpec(spec.name, _merged(own, spec.datatype), (-1, width), is_optional)
        while name in self._named:
            name += "_"
        return ColumnSpec(name, own, (-1, width), is_optional)

    def _cells(self, inputs: Tensors) -> Sequence[Array]:
        rows = self._rows.name
        if inputs.keys() == {rows}:
            return list(inputs[rows].T)
        if rows in inputs or not inputs:
            raise InvalidRequestError(
                f"Give either whole rows as {quote(rows)}, or each column by its name: "
                f"{quote([*self._named])}."
            )
        if absent := [x for x, each in self._named.items() if each.is_used and x not in inputs]:
            raise InvalidRequestError(
                f"The model also needs the columns {quote(absent)}. For a missing value, send null."
            )
        if len(counts := {len(cells) for cells in inputs.values()}) > 1:
            raise InvalidRequestError(
                f"The columns must have the same number of rows. They have {quote(sorted(counts))}."
            )
        blank = np.full(counts.pop(), math.nan)
        return [inputs[name][:, 0] if name in inputs else blank for name in self._named]


class TableBackend(Backend):
    """An output is given in the type and the rank that are declared for it, if it can be."""

    def __init__(self, table: Table, outputs: Sequence[TensorSpec], options: Options) -> None:
        declared = {spec.name: spec for spec in options.outputs}
        self._outputs = {spec.name: _as_declared(spec, declared.get(spec.name)) for spec in outputs}
        self.table, self.inputs, self.outputs = table, table.inputs, [*self._outputs.values()]

    @abstractmethod
    def predict(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """At least the outputs that are named. A `ValueError` is the fault of a row."""

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        try:
            results = self.predict(inputs, outputs)
        except InvalidRequestError:
            raise
        except ValueError as error:
            raise InvalidRequestError(f"The model refused its input: {gist(error)}") from error
        return {name: _fitted(results[name], self._outputs[name]) for name in outputs}


def _merged(own: str, declared: str | None) -> str:
    """An input that holds strings stays BYTES, whatever is declared."""
    return own if own == "BYTES" else declared or own


def _typed(column: Column, name: str, cells: Array) -> Array:
    if not column.is_used:
        return np.full(len(cells), math.nan)
    if column.datatype != "BYTES":
        numbers = as_numbers(name, cells, column.datatype)
        if column.takes_objects:
            return np.where(np.isnan(numbers), np.array(column.missing, object), numbers)
        return numbers
    texts = np.empty(len(cells), object)
    for row, cell in enumerate(cells.tolist()):
        value = exact_integer(name, cell) if column.has_long_ids else plain_cell(name, cell)
        is_category = column.has_long_ids or (
            isinstance(value, int | float) and value in column.codes
        )
        if not (value is None or isinstance(value, str) or is_category):
            raise bad_cell(name, value, "isn't a string")
        texts[row] = column.missing if value is None else value
    return texts


def encoded(column: Column, values: Array) -> Array:
    """Numbers, in which a category is its code."""
    if not column.codes:
        return as_numbers(column.name, values, "FP64")
    codes = np.full(len(values), math.nan)
    for row, value in enumerate(values.tolist()):
        if value in column.codes:
            codes[row] = column.codes[value]
        elif not (column.takes_unknown or plain_cell(column.name, value) is None):
            raise bad_cell(
                column.name, value, f"is none of its categories {quote([*column.codes])}"
            )
    return codes


def _as_declared(own: TensorSpec, declared: TensorSpec | None) -> TensorSpec:
    if declared is None or declared.datatype == UNSTATED:
        return own
    types = DTYPES[own.datatype], DTYPES[declared.datatype]
    if declared.datatype != "BYTES" and np.can_cast(*types, "same_kind"):
        own = own._replace(datatype=declared.datatype)
    return own._replace(shape=(-1, 1)) if (len(own.shape), len(declared.shape)) == (1, 2) else own


def _fitted(array: Array, spec: TensorSpec) -> Array:
    array = array.astype(DTYPES[spec.datatype], copy=False)
    return array[:, None] if array.ndim < len(spec.shape) else array
