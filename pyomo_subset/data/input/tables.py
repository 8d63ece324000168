"""Convert input containers to tables, matrices and vectors."""

import reprlib
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.input.columns import (
    ColumnValues,
    exceeds_float_precision,
    read_column,
    read_floats,
)
from pyomo_subset.data.input.frames import convert_to_pandas, is_non_pandas_container
from pyomo_subset.data.input.limits import check_matrix_size
from pyomo_subset.errors import create_unknown_name_error, format_names

PANDAS_VECTORS = (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)


def has_column_names(X: Any) -> bool:
    """Return whether `X` is a table: columns are matched by name and may have missing values."""
    if isinstance(X, np.ndarray):
        return bool(X.dtype.names)
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], Mapping)
    return (
        isinstance(X, (pd.DataFrame, *PANDAS_VECTORS))
        or is_mapping(X)
        or is_non_pandas_container(X)
    )


def is_mapping(data: Any) -> bool:
    """Return whether `data` maps names to values; SciPy's DOK matrices are dicts but do not."""
    return isinstance(data, Mapping) and not hasattr(data, "toarray")


def convert_to_dataframe(X: Any) -> pd.DataFrame:
    """Return `X` as a DataFrame with unique column names, sharing memory where possible."""
    X = convert_to_pandas(X)
    if isinstance(X, pd.DataFrame):
        table = X
    elif isinstance(X, PANDAS_VECTORS):
        table = pd.Series(X).to_frame()
    elif has_column_names(X):
        table = _join_columns(X)
    else:
        table = pd.DataFrame(convert_to_matrix(X), copy=False)
    if not table.columns.is_unique:
        duplicates = table.columns[table.columns.duplicated()].unique()
        raise ValueError(f"X has duplicate column names {format_names(duplicates)}; rename them.")
    return table


def _join_columns(X: Any) -> pd.DataFrame:
    """Convert a structured array, a list of records, or a mapping of columns and scalars."""
    if isinstance(X, np.ndarray):
        X = {name: X[name] for name in X.dtype.names or ()}
    elif not isinstance(X, Mapping):
        names = dict.fromkeys(name for record in X for name in record)
        X = {name: [record.get(name) for record in X] for name in names}
    return pd.DataFrame({name: _convert_column(column) for name, column in X.items()})


def _convert_column(column: Any) -> Any:
    """Prepare one column for the DataFrame constructor, which aligns Series by their indexes."""
    if is_non_pandas_container(column):
        return convert_to_pandas(column).array
    if isinstance(column, list | tuple):
        series = pd.Series(column)
        is_rounded = series.dtype.kind == "f" and exceeds_float_precision(series.to_numpy())
        return np.array(column, dtype=object) if is_rounded else series.array
    return _normalize_array(column) if isinstance(column, np.ndarray) else column


def _normalize_array(array: np.ndarray) -> np.ndarray:
    """Return `array` in native byte order, with bytes decoded and masked entries as NaN."""
    values = np.asarray(array)
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8")
    elif not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if np.ma.is_masked(array):
        is_exact = values.dtype.kind in "fiub" and not exceeds_float_precision(values)
        values = values.astype(float if is_exact else object)
        values[np.ma.getmaskarray(array)] = np.nan
    return values


def convert_to_matrix(X: Any) -> np.ndarray:
    """Return an array, a sparse matrix or nested lists as a dense array of rows by columns."""
    if hasattr(X, "toarray"):
        check_matrix_size(X.shape[0], X.shape[1] if X.ndim > 1 else 1, input_column_count=0)
        X = X.toarray()
    try:
        matrix = np.asanyarray(X)
    except ValueError:
        raise ValueError("The rows of X differ in length; pass rows of equal length.") from None
    kind = matrix.dtype.kind
    if isinstance(X, list | tuple) and (
        kind == "U" or (kind == "f" and exceeds_float_precision(matrix))
    ):
        # NumPy converts the numbers of a mixed list to strings, and its long integers to floats.
        matrix = np.asarray(X, dtype=object)
    if matrix.ndim not in (1, 2):
        description = f"has shape {matrix.shape}" if matrix.ndim else f"is {reprlib.repr(X)}"
        raise ValueError(f"X {description}; pass a table, or an array of rows by columns.")
    return _normalize_array(matrix[:, None] if matrix.ndim == 1 else matrix)


def get_row_labels(X: Any, table: Any) -> pd.Index | None:
    """Return the index of `table`, converted from `X`; None if the rows of `X` have no labels."""
    if not has_column_names(X):
        return None
    columns = X.values() if is_mapping(X) else [X]
    if any(isinstance(part, pd.DataFrame | pd.Series) for part in columns):
        return table.index
    return None if table.index.equals(pd.RangeIndex(len(table))) else table.index


def is_column_name(value: Any, table: pd.DataFrame, parameter_name: str) -> bool:
    """Return whether `value`, the argument `parameter_name`, is a column name of `table`."""
    if isinstance(value, str) and value not in table.columns:
        raise create_unknown_name_error(parameter_name, value, table.columns)
    if isinstance(value, tuple):
        return table.columns.nlevels == len(value) > 1 and value in table.columns
    # An integer `weights` could also mean a constant weight, so it is never a label.
    is_label = isinstance(value, str) or (parameter_name == "y" and isinstance(value, Integral))
    return is_label and not isinstance(value, bool) and value in table.columns


def check_row_labels(row_labels: pd.Index | None, **vectors: Any) -> None:
    """Raise ValueError unless all pandas `vectors` share one index, X's `row_labels` if any."""
    reference = "X"
    for parameter_name, vector in vectors.items():
        if not isinstance(vector, pd.Series | pd.DataFrame):
            continue
        if row_labels is None:
            reference, row_labels = parameter_name, vector.index
        elif len(vector) == len(row_labels) and not _have_equal_labels(vector.index, row_labels):
            raise ValueError(
                f"{reference} and {parameter_name} have different indexes, so their rows may not "
                f"match. Align them with {parameter_name}.loc[{reference}.index], or pass "
                f"{parameter_name}.to_numpy() to match by position."
            )


def _have_equal_labels(first: pd.Index, second: pd.Index) -> bool:
    # `equals` is false for the same labels in a NumPy and in a nullable or Arrow type.
    return first.equals(second) or first.astype(object).equals(second.astype(object))


def convert_to_vector(parameter_name: str, value: Any, row_count: int) -> np.ndarray:
    """Return the floats of `weights` or `offset`, which must have `row_count` entries."""
    name, values = read_vector(parameter_name, value, row_count)
    return read_floats(parameter_name if name is None else name, values)


def read_vector(parameter_name: str, value: Any, row_count: int) -> tuple[Hashable, ColumnValues]:
    """Return the name and the numbers or labels of `value`, which must have `row_count` entries."""
    value = convert_to_pandas(value)
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
        value = value.iloc[:, 0]
    if isinstance(value, PANDAS_VECTORS):
        column = value if isinstance(value, pd.Series) else pd.Series(value, copy=False)
    else:
        shape = (value if hasattr(value, "toarray") else np.asanyarray(value)).shape
        if not shape or shape[1:] not in ((), (1,)):
            description = f"has shape {shape}" if shape else f"is {reprlib.repr(value)}"
            raise ValueError(f"{parameter_name} {description}; pass one number per row.")
        column = convert_to_matrix(value)[:, 0]
    if len(column) != row_count:
        raise ValueError(
            f"X has {row_count} rows but {parameter_name} has {len(column)}; pass one value per "
            "row."
        )
    if isinstance(column, np.ndarray):
        # Floats need no conversion, so skip the Series; like its values, the view is read-only.
        if column.dtype == float:
            column.flags.writeable = False
            return None, column
        column = pd.Series(column, copy=False)
    label = parameter_name if column.name is None else column.name
    return column.name, read_column(label, column)
