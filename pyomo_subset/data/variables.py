"""A regression variable: an input column or a transform, and its numeric encoding."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyomo_subset.data.input.columns import (
    CategoricalColumn,
    ColumnValues,
    check_exact_levels,
    check_factor,
    convert_to_categorical,
    read_floats,
)
from pyomo_subset.data.input.levels import match_levels
from pyomo_subset.data.transforms.expressions import TransformExpression
from pyomo_subset.data.transforms.operations import DiscontinuityError, is_symbolic
from pyomo_subset.errors import format_names

# An encoded column is a product of components: (variable index, level or basis column index).
ColumnComponents = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class RegressionVariable:
    """A numeric variable with `width` columns (several for a basis), or a factor with `levels`."""

    name: Hashable
    expression: TransformExpression | None = None
    levels: tuple[Hashable, ...] | None = None
    width: int = 1

    @property
    def inputs(self) -> tuple[Hashable, ...]:
        """The names of the input columns that the variable references."""
        return (self.name,) if self.expression is None else self.expression.inputs

    @property
    def source_column(self) -> Hashable | None:
        """The input column's name if the variable does not transform its values, else None."""
        return self.name if self.expression is None else self.expression.source_column

    def format_label(self, component_index: int) -> Hashable:
        """Return the name of the level or basis column `component_index`."""
        if self.levels is None:
            return self.name if self.width == 1 else f"{self.name}[{component_index + 1}]"
        level = self.levels[component_index]
        is_integer_level = isinstance(level, float) and level.is_integer()
        return f"{self.name}[{int(level) if is_integer_level else level}]"  # type: ignore[call-overload]

    def evaluate_raw(self, columns: Mapping[Hashable, Any]) -> Any:
        """Return the variable's values on `columns`, before encoding."""
        if self.expression is None or self.source_column is not None:
            return columns[self.inputs[0]]
        return self.expression.evaluate(columns)

    def fit_encoding(
        self, columns: Mapping[Hashable, ColumnValues]
    ) -> tuple["RegressionVariable", ColumnValues]:
        """Return a copy with levels and width fitted on the complete `columns`, and its values."""
        variable = replace(self, expression=self.expression and self.expression.copy_unfitted())
        values, factor = variable.evaluate_raw(columns), self.expression and self.expression.factor
        if factor:
            values = self._convert_to_factor(values)
            check_factor(self.name, values, is_declared=True)
        if isinstance(values, CategoricalColumn):
            values = values.remove_unused_levels()
            if factor:
                order = factor.compute_order(self.name, values.levels.tolist())
                codes = np.argsort(order).astype(np.int16)[values.codes]
                values = CategoricalColumn(codes, values.levels[order])
            levels = tuple(values.levels.tolist())
            check_exact_levels(self.name, levels)
            return replace(variable, levels=levels, width=len(levels)), values
        width = values.shape[1] if values.ndim == 2 else 1
        return replace(variable, width=width), read_floats(self.name, values)

    def encode_columns(self, columns: Mapping[Hashable, ColumnValues]) -> ColumnValues:
        """Return the values on new complete rows, coded with the fitted levels."""
        values = self.evaluate_raw(columns)
        if self.levels is None:
            return read_floats(self.name, values)
        categorical_column = self._convert_to_factor(values)
        used_codes = np.flatnonzero(
            np.bincount(categorical_column.codes, minlength=len(categorical_column.levels))
        )
        code_map = np.zeros(len(categorical_column.levels), dtype=np.int16)
        code_map[used_codes] = self.get_level_indexes(
            categorical_column.levels[used_codes].tolist()
        )
        return CategoricalColumn(code_map[categorical_column.codes], categorical_column.levels)

    def _convert_to_factor(self, values: ColumnValues) -> CategoricalColumn:
        column = values if isinstance(values, CategoricalColumn) else convert_to_categorical(values)
        if undefined_count := np.count_nonzero(column.codes < 0):
            raise ValueError(
                f"The factor {self.name!r} is NaN in {undefined_count} rows. Correct or remove "
                "those rows, or change the transform."
            )
        return column

    def encode_row(self, row: Mapping[Hashable, Any]) -> list[Any]:
        """Return the value of each component on `row`, which may contain Pyomo expressions."""
        value = self.evaluate_raw(row)
        if self.levels is None:
            values = value if isinstance(value, list | np.ndarray) else [value]
            return [v if is_symbolic(v) else float(read_floats(self.name, v)) for v in values]
        if is_symbolic(value):
            raise DiscontinuityError("it is a factor, whose value must be a level")
        [level_index] = self.get_level_indexes([value])
        return [float(index == level_index) for index in range(self.width)]

    def differentiate(self, columns: Mapping[Hashable, Any], name: Hashable) -> list[Any]:
        """Return each component's derivative in its input `name`, on columns or on one row."""
        try:
            if self.levels is not None:
                raise DiscontinuityError("it is a factor")
            return (
                [1.0] if self.expression is None else self.expression.differentiate(columns, name)
            )
        except DiscontinuityError as error:
            raise ValueError(
                f"{self.name!r} has no derivative in {name!r} at x: {error}. Constrain the "
                "difference of predict at two points instead."
            ) from None

    def get_level_indexes(self, levels: Sequence[Hashable]) -> list[int]:
        """Return the index of each of `levels` among the fitted levels."""
        check_exact_levels(self.name, levels)
        fitted_levels = self.levels or ()
        indexes = match_levels(self.name, levels, fitted_levels)
        if unknown_levels := [level for level, i in zip(levels, indexes, strict=True) if i is None]:
            raise ValueError(
                f"{self.name!r} has levels that the fitted rows lack: "
                f"{format_names(unknown_levels)}. Use one of {format_names(fitted_levels)}, or "
                "remove those rows."
            )
        return [index for index in indexes if index is not None]


def build_matrix(
    values: Mapping[int, ColumnValues], columns: Sequence[ColumnComponents], row_count: int
) -> np.ndarray:
    """Return the encoded matrix, filled column by column to avoid a temporary copy."""
    matrix = np.empty((row_count, len(columns)), order="F")
    with np.errstate(all="ignore"):
        for output_column, components in zip(matrix.T, columns, strict=True):
            first, *others = (
                get_component_values(values[variable], component_index)
                for variable, component_index in components
            )
            if others:
                np.multiply(first, others.pop(), out=output_column)
            else:
                output_column[:] = first
            for other in others:
                output_column *= other
    return matrix


def get_component_values(values: ColumnValues, component_index: int) -> np.ndarray:
    """Return one level's indicator, or one column, of a variable's encoded `values`."""
    if isinstance(values, CategoricalColumn):
        return values.codes == component_index
    return values if values.ndim == 1 else values[:, component_index]
