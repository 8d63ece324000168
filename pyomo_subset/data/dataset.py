"""Validate and encode input data as a `Dataset`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import (
    CategoricalColumn,
    ColumnValues,
    check_factor,
    read_column,
    read_floats,
)
from pyomo_subset.data.input.limits import check_matrix_size
from pyomo_subset.data.input.response import (
    check_offset_range,
    check_response_range,
    encode_response,
    validate_family,
)
from pyomo_subset.data.request import RegressionSpecification, build_specification
from pyomo_subset.data.rows import (
    check_finite,
    find_nonfinite_candidates,
    select_usable_rows,
    warn_dropped_rows,
)
from pyomo_subset.data.schema import Schema, normalize_names
from pyomo_subset.data.terms import VariableProduct, build_schema
from pyomo_subset.data.variables import RegressionVariable, build_matrix
from pyomo_subset.errors import create_unknown_name_error


@dataclass(frozen=True, eq=False)
class Dataset:
    """Complete, finite rows with positive weights. `X` may alias the input array: do not modify it.

    Attributes:
        rows: The index labels of the fitted rows.
        dropped: The index labels of the rows that were dropped for missing values.
        missing: The number of missing values per variable.
        row_mask: A boolean mask of the fitted rows among the input rows; None if all are fitted.
        family: "binomial" or "poisson"; None for least squares.
        offset: A known term of each row's linear predictor.
    """

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    intercept: bool
    schema: Schema
    rows: pd.Index
    dropped: pd.Index = field(default_factory=lambda: pd.Index([]))
    missing: Mapping[Hashable, int] = field(default_factory=dict)
    row_mask: np.ndarray | None = None
    family: str | None = None
    offset: np.ndarray | None = None


class _RowFields(NamedTuple):
    """The fields of `Dataset` that depend only on which rows are fitted."""

    y: np.ndarray
    weights: np.ndarray | None
    offset: np.ndarray | None
    rows: pd.Index
    row_mask: np.ndarray | None
    dropped: pd.Index
    missing: Mapping[Hashable, int]


def load_dataset(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    exclude: Any = None,
    categorical: Any = None,
    factors: str = "whole",
    family: str | None = None,
    offset: Any = None,
) -> Dataset:
    """Validate and encode the data of any entry point.

    `X` is a table, an array, or a formula whose table is `y`. Otherwise `y`, like `weights` and
    `offset`, is a vector or a column name. A missing value drops its row in a table, and is an
    error in an array.
    """
    family = validate_family(family)
    if factors not in ("whole", "levels"):
        raise ValueError(f"factors must be 'whole' or 'levels'; got {factors!r}.")
    if not isinstance(intercept, bool | np.bool_):
        raise ValueError(f"intercept must be True or False; got {intercept!r}.")
    excluded, categorical_names = normalize_names(exclude), normalize_names(categorical)
    if not all(isinstance(name, Hashable) for name in (*excluded, *categorical_names)):
        raise TypeError("exclude and categorical must each be a name or a flat list of names.")
    specification = build_specification(
        X, y, {"weights": weights, "offset": offset}, excluded, categorical_names
    )
    has_offset = offset is not None or specification.offset is not None
    if has_offset and family is None:
        raise ValueError(
            "offset needs family='binomial' or 'poisson'. For least squares, subtract it from y."
        )
    intercept = bool(intercept and specification.intercept)
    schema_fields: dict[str, Any] = {
        "inputs": tuple(specification.inputs),
        "excluded": tuple(excluded),
        "response": specification.response,
        "excluded_by": specification.excluded_by,
        "formula": X if isinstance(X, str) else None,
        "has_offset": has_offset,
        "offset_variable": specification.offset,
        "offset_column": offset if isinstance(offset, str) else None,
    }
    variables = list(dict.fromkeys(v for product in specification.products for v in product))
    is_untransformed = not (categorical_names or specification.excluded_levels) and all(
        len(product) == 1 and product[0].expression is None for product in specification.products
    )
    matrix = (
        _extract_numeric_matrix(X, specification.table, variables) if is_untransformed else None
    )
    if matrix is None:
        columns = _read_columns(specification, variables, categorical_names)
    else:
        nonfinite_candidates = {
            variables[j].name: matrix[:, j].copy() for j in find_nonfinite_candidates(matrix)
        }
        columns = nonfinite_candidates | _read_columns(specification, [], categorical_names)
    columns, row_fields, schema_fields["response_levels"] = _select_fitted_rows(
        specification, columns, family
    )
    if matrix is not None:
        schema = _build_numeric_schema(variables, schema_fields)
        matrix = matrix if row_fields.row_mask is None else _take_rows(matrix, row_fields.row_mask)
        for name in nonfinite_candidates:
            check_finite(read_floats(name, columns[name])[:, None], [name], row_fields.rows)
    else:
        schema, matrix = _encode_products(
            specification.products,
            columns,
            row_count=len(row_fields.rows),
            intercept=intercept,
            by_level=factors == "levels",
            excluded_levels=specification.excluded_levels,
            **schema_fields,
        )
        check_finite(matrix, schema.columns, row_fields.rows)
    if row_fields.missing:
        warn_dropped_rows(len(row_fields.dropped), len(specification.table), row_fields.missing)
    return Dataset(
        X=matrix, intercept=intercept, schema=schema, family=family, **row_fields._asdict()
    )


def _select_fitted_rows(
    specification: RegressionSpecification,
    columns: dict[Hashable, ColumnValues],
    family: str | None,
) -> tuple[dict[Hashable, ColumnValues], _RowFields, tuple[Hashable, ...] | None]:
    """Return `columns` on the fitted rows, those rows' fields, and the response's two levels."""
    y, vectors, row_labels = specification.y, specification.row_vectors, specification.table.index
    response_name = "y" if specification.response is None else specification.response
    response = [] if isinstance(y, RegressionVariable) else [(response_name, y)]
    row_mask, dropped_labels, missing_counts = select_usable_rows(
        [*columns.items(), *response, *vectors.items()],
        vectors.get("weights"),
        row_labels,
        specification.can_drop_rows,
    )
    if row_mask is not None:
        columns = {name: values[row_mask] for name, values in columns.items()}
        vectors = {name: values[row_mask] for name, values in vectors.items()}
        y, row_labels = (
            y if isinstance(y, RegressionVariable) else y[row_mask],
            row_labels[row_mask],
        )
    if variable := specification.offset:
        vectors = {**vectors, "offset": read_floats(variable.name, variable.evaluate_raw(columns))}
        check_finite(vectors["offset"][:, None], [variable.name], row_labels)
    weights, offset = vectors.get("weights"), vectors.get("offset")
    y = y.evaluate_raw(columns) if isinstance(y, RegressionVariable) else y
    y, levels = encode_response(response_name, y, family, weights is not None)
    for name, values in ((response_name, y), *vectors.items()):
        check_finite(values[:, None], [name], row_labels)
    check_response_range(response_name, y, family, row_labels)
    if offset is not None:
        check_offset_range(offset, row_labels)
    fields = _RowFields(y, weights, offset, row_labels, row_mask, dropped_labels, missing_counts)
    return columns, fields, levels


def _extract_numeric_matrix(
    X: Any, table: pd.DataFrame, variables: list[RegressionVariable]
) -> np.ndarray | None:
    """Return `variables` as a float matrix, without a copy if possible; None unless all numeric."""
    names = [variable.name for variable in variables]
    if names != table.columns.tolist():
        table = table.take([table.columns.get_loc(name) for name in names], axis=1)
    is_matrix = isinstance(X, np.ndarray) and X.dtype.names is None
    dtypes = {X.dtype} if is_matrix else set(table.dtypes.tolist())
    if not all(isinstance(t, np.dtype) and t.kind in "fiub" for t in dtypes):
        return None
    return table.to_numpy(dtype=float)


def _take_rows(matrix: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Copy the masked rows in memory order, which is several times faster than indexing."""
    if matrix.flags.c_contiguous:
        return matrix.compress(row_mask, axis=0)
    return matrix.T.compress(row_mask, axis=1).T


def _build_numeric_schema(
    variables: list[RegressionVariable], schema_fields: Mapping[str, Any]
) -> Schema:
    terms = tuple(variable.name for variable in variables)
    components = tuple(((index, 0),) for index in range(len(terms)))
    return Schema(
        terms,
        terms,
        np.arange(len(terms)),
        variables=tuple(variables),
        column_components=components,
        **schema_fields,
    )


def _read_columns(
    specification: RegressionSpecification,
    variables: list[RegressionVariable],
    categorical_names: list[Hashable],
) -> dict[Hashable, ColumnValues]:
    """Read the input columns of `variables` and the response, and validate the factors."""
    table = specification.table
    for name in categorical_names:
        if name not in table.columns:
            raise create_unknown_name_error("categorical", name, table.columns)
    variables_to_read = (*variables, *specification.fixed_variables)
    names = dict.fromkeys(name for v in variables_to_read for name in v.inputs)
    untransformed_names = {variable.name for variable in variables if variable.expression is None}
    columns = {}
    for name in names:
        columns[name] = values = read_column(
            name, table[name], name in untransformed_names and name in categorical_names
        )
        if name in untransformed_names and isinstance(values, CategoricalColumn):
            check_factor(name, values, name in categorical_names)
    return columns


def _encode_products(
    products: list[VariableProduct], columns: Mapping[Hashable, ColumnValues], **schema_options: Any
) -> tuple[Schema, np.ndarray]:
    variable_indexes: dict[RegressionVariable, int] = {}
    indexed_products = [
        tuple(variable_indexes.setdefault(v, len(variable_indexes)) for v in p) for p in products
    ]
    transform_width = sum(v.expression.width for v in variable_indexes if v.expression is not None)
    check_matrix_size(schema_options["row_count"], transform_width, len(schema_options["inputs"]))
    variables, values = [], {}
    for variable, index in variable_indexes.items():
        fitted_variable, values[index] = variable.fit_encoding(columns)
        variables.append(fitted_variable)
    schema = build_schema(variables, indexed_products, **schema_options)
    return schema, build_matrix(values, schema.column_components, schema_options["row_count"])
