"""Interpret the argument of `predict` and `expression` as one row or as a table."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.basis_table import BasisTable, extract_inputs
from pyomo_subset.data.input.frames import convert_to_pandas, is_non_pandas_container
from pyomo_subset.data.input.tables import (
    PANDAS_VECTORS,
    convert_to_dataframe,
    convert_to_matrix,
    has_column_names,
    is_mapping,
)


def normalize_rows(x: Any, inputs: Sequence[Hashable]) -> Any:
    """Return a DataFrame if `x` is a table, else its one row, indexable by the names `inputs`.

    Arrays and lists are in the order of `inputs`. Values may be Pyomo expressions.
    """
    if isinstance(x, BasisTable) and not set(inputs).issubset(x.columns):
        restored = extract_inputs(x)
        x = pd.concat([pd.DataFrame(x), restored.drop(columns=x.columns, errors="ignore")], axis=1)
    if is_non_pandas_container(x):
        x = convert_to_pandas(x)
        if isinstance(x, pd.Series) and x.name not in inputs:
            x = x.tolist()
    if isinstance(x, pd.Series):
        if len(inputs) != 1 or _is_row_of_one_input(x, inputs[0]):
            return dict(zip(x.index, x.array, strict=True))
        return x.to_frame(inputs[0])
    if is_mapping(x):
        columns = {name: x[name] for name in inputs if name in x} or x
        if not any(map(_is_vector, columns.values())):
            return x
        return convert_to_dataframe(
            {name: _unpack_component(column) for name, column in columns.items()}
        )
    if _is_indexed_component(x):
        return x
    if isinstance(x, np.void | tuple):
        fields = x.dtype.names if isinstance(x, np.void) else getattr(x, "_fields", None)
        if fields and not set(inputs).isdisjoint(fields):
            return {name: x[index] for index, name in enumerate(fields)}
    if isinstance(x, PANDAS_VECTORS):
        x = x.tolist()
    if has_column_names(x):
        return convert_to_dataframe(x)
    if not _is_vector(x):
        return x
    return _normalize_sequence(x, inputs)


def convert_rows_to_dataframe(x: Any, inputs: Sequence[Hashable]) -> pd.DataFrame:
    """Return `x`, a table or one row of data, as a DataFrame."""
    if (
        isinstance(x, np.ndarray)
        and x.ndim == 1
        and len(inputs) == len(x)
        and not has_column_names(x)
    ):
        x = x[None, :]
    rows = normalize_rows(x, inputs)
    if isinstance(rows, pd.DataFrame):
        return rows
    return pd.DataFrame([rows]) if isinstance(rows, Mapping) else convert_to_dataframe(rows)


def _normalize_sequence(x: Any, inputs: Sequence[Hashable]) -> Any:
    """Label the entries or columns of an array, a sparse matrix or nested lists with `inputs`."""
    if isinstance(x, list | tuple):
        is_flat = not (x and _is_vector(x[0]))
        if not is_flat and _is_indexed_component(x[0]):
            x = [[row[name] for name in inputs] for row in x]
    else:
        is_flat = np.ndim(x) == 1
    if is_flat and hasattr(x, "toarray"):
        x = x.toarray()
    if is_flat and len(x) == len(inputs):
        values = x if isinstance(x, list | tuple) else convert_to_matrix(x)[:, 0]
        return dict(zip(inputs, values, strict=True))
    table = convert_to_dataframe(
        _convert_to_object_array(x, is_flat) if _has_expressions(x, is_flat) else x
    )
    if table.shape[1] != len(inputs):
        shape = table.shape[:1] if is_flat else table.shape
        raise ValueError(f"X has shape {shape}; expected {len(inputs)} columns.")
    table.columns = pd.Index(inputs, tupleize_cols=False)
    return table


def _has_expressions(x: Any, is_flat: bool) -> bool:
    if not isinstance(x, list | tuple):
        return False
    return any(map(contains_expression, [x] if is_flat else x))


def _convert_to_object_array(x: Any, is_flat: bool) -> np.ndarray:
    # `np.array` would unpack each scalar Pyomo component into a further axis.
    if is_flat:
        return np.fromiter(x, dtype=object)
    return np.array([np.fromiter(row, dtype=object) for row in x])


def contains_expression(values: Any) -> bool:
    """Return whether any of `values` is a Pyomo variable, parameter or expression."""
    return any(hasattr(value_type, "is_expression_type") for value_type in set(map(type, values)))


def _is_row_of_one_input(x: pd.Series, name: Hashable) -> bool:
    """Return whether `x` is a row that contains the input `name`, not that input's column."""
    # An integer label is found in the default index of a column too.
    return name in x.index and (len(x) == 1 or (isinstance(name, str) and x.name != name))


def _is_indexed_component(value: Any) -> bool:
    return hasattr(value, "is_indexed") and value.is_indexed()


def _unpack_component(column: Any) -> Any:
    if _is_indexed_component(column):
        return np.fromiter((column[index] for index in column.index_set()), dtype=object)
    return column


def _is_vector(value: Any) -> bool:
    if isinstance(value, float | int | str):
        return False
    if hasattr(value, "is_indexed") or hasattr(value, "is_expression_type"):
        return _is_indexed_component(value)
    return (
        isinstance(value, list | tuple | dict)
        or is_non_pandas_container(value)
        or np.ndim(value) > 0
    )
