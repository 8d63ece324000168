"""A Block's predictions and their derivatives, as expressions in its coefficients."""

import math
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core.expr import LinearExpression, MonomialTermExpression, exp
from pyomo.core.util import quicksum

from pyomo_subset.data.input.tables import convert_to_vector
from pyomo_subset.data.new_rows import contains_expression, normalize_rows
from pyomo_subset.data.schema import Schema
from pyomo_subset.data.transforms.operations import is_symbolic
from pyomo_subset.formulations.components import pause_garbage_collection


def build_predictions(
    schema: Schema, intercept: Any, coefficients: list[Any], x: Any, offset: Any = None
) -> Any:
    """Return the linear predictor at the row `x`, or a list with one for each row of a table."""
    links = _build_expressions(schema, [intercept], coefficients, x, np.arange(len(coefficients)))
    if offset is None and not schema.has_offset:
        return links
    if not isinstance(links, list):
        return links + _read_offsets(schema, x, offset, 1)[0]
    offsets = _read_offsets(schema, x, offset, len(links))
    return [link + value for link, value in zip(links, offsets, strict=True)]


def _read_offsets(schema: Schema, x: Any, offset: Any, row_count: int) -> list[Any]:
    """Return each row's offset, which may be a Pyomo expression."""
    if offset is None and schema.offset_schema:
        values = _build_expressions(schema.offset_schema, [], [1.0], x, np.arange(1))
        return values if isinstance(values, list) else [values]
    if offset is None and (offset := schema.offset_column) is None:
        raise ValueError("The Block has an offset; pass offset for the rows of x, or offset=0.")
    if isinstance(offset, str):
        try:
            offset = x[offset]
        except (KeyError, TypeError, IndexError):
            raise ValueError(f"x has no offset column {offset!r}; pass offset instead.") from None
    values = [offset] * row_count if is_symbolic(offset) or np.ndim(offset) == 0 else offset
    if contains_expression(values) and len(values) == row_count:
        return list(values)
    if not np.isfinite(numbers := convert_to_vector("offset", values, row_count)).all():
        raise ValueError("offset has a value that is missing or not finite; correct it.")
    return numbers.tolist()


def map_link(family: str | None, links: Any, slopes: Any = None) -> Any:
    """Return the mean at each of `links`; with `slopes`, their derivatives, that of the mean."""
    if isinstance(links, list):
        pairs = zip(links, slopes or [None] * len(links), strict=True)
        return [map_link(family, link, slope) for link, slope in pairs]
    if family == "poisson":
        return exp(links) if slopes is None else slopes * exp(links)
    return 1 / (1 + exp(-links)) if slopes is None else slopes / (2 + exp(links) + exp(-links))


def build_derivatives(schema: Schema, coefficients: list[Any], x: Any, name: Hashable) -> Any:
    """Return the derivative in the input `name` of what `build_predictions` returns."""
    offset_inputs = schema.offset_variable.inputs if schema.offset_variable else ()
    if name in offset_inputs or (name is not None and name == schema.offset_column):
        raise ValueError(f"{name!r} is the offset; take the derivative in a predictor.")
    column_indices = schema.find_dependent_columns(name)
    if len(column_indices) == 0:
        raise ValueError(
            f"No term depends on {name!r}, so the derivative is always 0. Remove the constraint, "
            "or add a term in that column."
        )
    coefficients = [coefficients[index] for index in column_indices]
    return _build_expressions(schema, [], coefficients, x, column_indices, name)


def _build_expressions(
    schema: Schema,
    constant_terms: list[Any],
    coefficients: list[Any],
    x: Any,
    column_indices: np.ndarray,
    derivative_name: Hashable = None,
) -> Any:
    """Return `constant_terms` plus each coefficient times its column, or its derivative, at `x`."""
    rows = normalize_rows(x, schema.inputs)

    def create_undefined_error(column: Hashable, description: str) -> ValueError:
        quantity = "prediction" if derivative_name is None else f"derivative in {derivative_name!r}"
        return ValueError(
            f"{column!r} is missing or not finite in {description}, so it has no {quantity}. "
            "Correct the value, or remove the row."
        )

    def build_linear_expression(values: list[float]) -> Any:
        nonzero_pairs = filter(itemgetter(0), zip(values, coefficients, strict=True))
        terms = [*constant_terms, *map(MonomialTermExpression, nonzero_pairs)]
        # Pyomo rejects a constraint whose body has no variable.
        return LinearExpression(terms or [MonomialTermExpression((0.0, coefficients[0]))])

    def predict_row(row: Any, description: str) -> Any:
        values = schema.encode_point(row, column_indices, derivative_name)
        for index, value in zip(column_indices, values, strict=True):
            if isinstance(value, float) and not math.isfinite(value):
                raise create_undefined_error(schema.columns[index], description)
        if not contains_expression(values):
            return build_linear_expression(values)
        pairs = zip(coefficients, values, strict=True)
        return quicksum([*constant_terms, *(coefficient * value for coefficient, value in pairs)])

    if not isinstance(rows, pd.DataFrame):
        return predict_row(rows, "x")
    columns = {
        name: rows[name] for name in schema.get_input_names(column_indices) if name in rows.columns
    }
    if any(column.dtype == object and contains_expression(column) for column in columns.values()):
        records = zip(rows.index, zip(*columns.values(), strict=True), strict=True)
        return [
            predict_row(dict(zip(columns, record, strict=True)), f"row {label!r} of x")
            for label, record in records
        ]
    matrix = schema.encode_rows(rows, column_indices, derivative_name)
    if not np.isfinite(matrix).all():
        row_index = int(np.isfinite(matrix).all(axis=1).argmin())
        description = f"row {rows.index.tolist()[row_index]!r} of x"
        # `encode_rows` sets a whole incomplete row to NaN, so the cause is looked up in the input.
        missing_names = [
            name for name, column in columns.items() if pd.isna(column.iloc[row_index])
        ]
        cause = (
            missing_names[0]
            if missing_names
            else schema.columns[column_indices[np.isfinite(matrix[row_index]).argmin()]]
        )
        raise create_undefined_error(cause, description)
    # Each full garbage collection would traverse all the terms built so far.
    with pause_garbage_collection():
        return [build_linear_expression(row.tolist()) for row in matrix]
