"""Resolve a formula, or `X` and `y`, into the response, terms and weights of a regression."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.basis_table import extract_inputs, get_derived_variables
from pyomo_subset.data.formula import parse_formula
from pyomo_subset.data.input.columns import ColumnValues, convert_to_floats, read_column
from pyomo_subset.data.input.limits import check_matrix_size
from pyomo_subset.data.input.tables import (
    check_row_labels,
    convert_to_dataframe,
    convert_to_vector,
    get_row_labels,
    has_column_names,
    is_column_name,
    read_vector,
)
from pyomo_subset.data.terms import VariableProduct, remove_excluded_products
from pyomo_subset.data.variables import RegressionVariable


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionSpecification:
    """A regression whose names are resolved and `exclude` applied, before any predictor is read.

    Attributes:
        can_drop_rows: Whether a missing value drops its row: true for tables and masked arrays.
        inputs: The column names, except those used only for the response or `row_vectors`.
        products: The terms that are not excluded.
        excluded_by: Maps each indirectly excluded term to the name in `exclude` that removed it.
        excluded_levels: Names in `exclude` that match no column or term, and so must be levels.
        response: The response's name, or None.
        y: The response's values, or the formula variable that computes them.
        row_vectors: The values of "weights" and "offset", where they are given.
        offset: The variable that computes a formula's `offset(...)`.
    """

    table: pd.DataFrame
    can_drop_rows: bool
    inputs: list[Hashable]
    products: list[VariableProduct]
    excluded_by: Mapping[Hashable, Hashable] = field(default_factory=dict)
    excluded_levels: list[Hashable]
    response: Hashable
    y: ColumnValues | RegressionVariable
    row_vectors: Mapping[str, np.ndarray]
    intercept: bool = True
    offset: RegressionVariable | None = None

    @property
    def fixed_variables(self) -> list[RegressionVariable]:
        """The formula's response and offset, whose inputs are read whatever the terms are."""
        return [item for item in (self.y, self.offset) if isinstance(item, RegressionVariable)]


def resolve_data_argument(X: Any, y: Any, data: Any) -> Any:
    """Return an entry point's `y`, for which the table `data` of the formula `X` may stand."""
    if data is None and y is None and not isinstance(X, str):
        raise TypeError("y is missing: pass the response or its column's name, or a formula as X.")
    if data is None:
        return y
    if not isinstance(X, str):
        raise TypeError(
            f"data needs a formula as the first argument, as in 'y ~ a + b'; got a "
            f"{type(X).__name__}. Without a formula, pass X and y."
        )
    if y is not None:
        value = repr(y) if np.isscalar(y) else f"a {type(y).__name__}"
        raise TypeError(
            f"With data, y must be omitted, but the second argument is {value}. Pass the arguments "
            "after the formula by name, such as criterion=, size= or keep=."
        )
    return data


def build_specification(
    X: Any,
    y: Any,
    row_vectors: Mapping[str, Any],
    excluded: list[Hashable],
    categorical_names: Iterable[Hashable] = (),
) -> RegressionSpecification:
    """Return the specification given by an entry point's `X`, `y`, weights and offset."""
    if isinstance(X, str):
        return _build_formula_specification(X, y, row_vectors, excluded)
    if get_derived_variables(X):
        return _build_basis_specification(X, y, row_vectors, excluded, categorical_names)
    return _build_table_specification(X, y, row_vectors, excluded)


def _build_table_specification(
    X: Any, y: Any, row_vectors: Mapping[str, Any], excluded: list[Hashable]
) -> RegressionSpecification:
    table = convert_to_dataframe(X)
    check_row_labels(get_row_labels(X, table), y=y, **row_vectors)
    can_drop_rows = has_column_names(X) or any(
        map(np.ma.isMaskedArray, (X, y, *row_vectors.values()))
    )
    row_vectors, reserved_names = _read_row_vectors(row_vectors, table)
    if is_column_name(y, table, "y"):
        reserved_names.append(y)
        y = table[y]
    response, values = read_vector("y", y, len(table))
    inputs = [name for name in table.columns.tolist() if name not in reserved_names]
    excluded_names = set(excluded)
    predictors = [name for name in inputs if name not in excluded_names]
    if response in predictors and _equals_response(table[response], y, values):
        raise ValueError(
            f"X contains the response {response!r}, which would predict itself. Drop that column, "
            f"or pass y={response!r}."
        )
    check_matrix_size(len(table), len(predictors), len(inputs))
    return RegressionSpecification(
        table=table,
        can_drop_rows=can_drop_rows,
        inputs=inputs,
        products=[(RegressionVariable(name),) for name in predictors],
        excluded_levels=[name for name in excluded if name not in table.columns],
        response=response,
        y=values,
        row_vectors=row_vectors,
    )


def _build_basis_specification(
    basis: Any,
    y: Any,
    row_vectors: Mapping[str, Any],
    excluded: list[Hashable],
    categorical_names: Iterable[Hashable],
) -> RegressionSpecification:
    """Return the specification whose terms are the columns of `basis`, defined in its inputs."""
    derived = get_derived_variables(convert_to_dataframe(basis))
    for parameter_name, value in (("y", y), *row_vectors.items()):
        if isinstance(value, str) and value in derived:
            raise ValueError(
                f"{parameter_name}={value!r} is a derived term of the basis. Add it as a column "
                "of the table that make_basis takes."
            )
    specification = _build_table_specification(extract_inputs(basis), y, row_vectors, excluded)
    inputs = set(specification.inputs)
    # No term is derived from the response, a row vector or a factor.
    numeric_inputs = inputs.difference(categorical_names)
    products: list[VariableProduct] = [
        (derived.get(name) or RegressionVariable(name),)
        for name in basis.columns
        if name in inputs or (name in derived and numeric_inputs.issuperset(derived[name].inputs))
    ]
    products, excluded_by, levels = remove_excluded_products(
        products, excluded, specification.table.columns
    )
    return replace(
        specification, products=products, excluded_by=excluded_by, excluded_levels=levels
    )


def _build_formula_specification(
    text: str, data: Any, row_vectors: Mapping[str, Any], excluded: list[Hashable]
) -> RegressionSpecification:
    if not has_column_names(data) or isinstance(data, pd.Series):
        raise TypeError(
            "X is a string, so it is parsed as a formula; pass its DataFrame as the next argument, "
            "or as data. If it is a file path, read the file with pandas first."
        )
    table = convert_to_dataframe(data)
    check_row_labels(get_row_labels(data, table), **row_vectors)
    row_vectors, reserved_names = _read_row_vectors(row_vectors, table)
    formula = parse_formula(text, table.columns, reserved_names)
    products, excluded_by, levels = remove_excluded_products(formula.terms, excluded, table.columns)
    if formula.offset and "offset" in row_vectors:
        raise ValueError(
            f"offset is given twice, also as {formula.offset.name!r} in the formula. Write both "
            "in the formula, where they add up."
        )
    referenced_names = {
        name for product in products for variable in product for name in variable.inputs
    }.union(formula.offset.inputs if formula.offset else ())
    non_input_names = {*reserved_names, *formula.response.inputs} - referenced_names
    return RegressionSpecification(
        table=table,
        can_drop_rows=True,
        inputs=[name for name in table.columns.tolist() if name not in non_input_names],
        products=products,
        excluded_by=excluded_by,
        excluded_levels=levels,
        response=formula.response.name,
        y=formula.response,
        row_vectors=row_vectors,
        intercept=formula.intercept,
        offset=formula.offset,
    )


def _equals_response(column: pd.Series, y: Any, values: ColumnValues) -> bool:
    """Return whether `column` equals the response `y`, which was read as `values`."""
    column_values = read_column(column.name, column)
    if not (isinstance(column_values, np.ndarray) and isinstance(values, np.ndarray)):
        return column.equals(y)
    return np.array_equal(
        convert_to_floats(column_values), convert_to_floats(values), equal_nan=True
    )


def _read_row_vectors(
    row_vectors: Mapping[str, Any], table: pd.DataFrame
) -> tuple[dict[str, np.ndarray], list[Hashable]]:
    """Return the values of the `row_vectors` that are not None, and the columns that they name."""
    values, column_names = {}, []
    for parameter_name, vector in row_vectors.items():
        if vector is None:
            continue
        if is_column_name(vector, table, parameter_name):
            column_names.append(vector)
            vector = table[vector]
        values[parameter_name] = convert_to_vector(parameter_name, vector, len(table))
    return values, column_names
