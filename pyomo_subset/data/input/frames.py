"""Convert Arrow, polars and other non-pandas frames and series to pandas.

Missing values, level order, column labels and 64-bit integers are preserved.
"""

from typing import Any

import numpy as np
import pandas as pd

_ARROW_METHODS = ("__arrow_c_stream__", "__arrow_c_array__")


def is_non_pandas_container(data: Any) -> bool:
    """Return whether `data` is a frame or series of another library, without importing one."""
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series):
        return False
    # Check the type first, because reading `columns` makes a lazy frame resolve its query.
    attributes = (*_ARROW_METHODS, "columns")
    return any(hasattr(type(data), name) for name in attributes) or hasattr(data, "columns")


def convert_to_pandas(data: Any) -> Any:
    """Return a foreign frame or series as a DataFrame or Series, and other `data` unchanged."""
    if not is_non_pandas_container(data):
        return data
    import narwhals as nw

    narwhals_data = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(narwhals_data, nw.LazyFrame):
        raise TypeError(
            f"The {type(data).__name__} is a lazy query, so its row order is undefined. "
            "Evaluate it first, for example with .collect()."
        )
    # Narwhals reads polars without pyarrow; only pyarrow restores a stored pandas index.
    if (
        isinstance(narwhals_data, nw.DataFrame | nw.Series)
        and not narwhals_data.implementation.is_pyarrow()
    ):
        if isinstance(narwhals_data, nw.Series):
            return _convert_series(narwhals_data)
        columns = {
            name: _convert_series(narwhals_data.get_column(name)) for name in narwhals_data.columns
        }
        return pd.DataFrame(columns, copy=False)
    if any(hasattr(data, method) for method in _ARROW_METHODS):
        return convert_arrow(data)
    return pd.DataFrame({name: np.asarray(data[name]) for name in data.columns})


def convert_arrow(data: Any) -> Any:
    """Return an Arrow table or array as a DataFrame or Series."""
    import pyarrow as pa

    is_table = hasattr(data, "schema") or hasattr(data, "columns")
    # By default, integers with nulls become floats, which merges long codes.
    return (pa.table if is_table else pa.chunked_array)(data).to_pandas(integer_object_nulls=True)


def _convert_series(series: Any) -> pd.Series:
    import narwhals as nw

    dtype = series.dtype
    if isinstance(dtype, nw.Enum | nw.Categorical):
        # An Enum declares its level order; the levels of a Categorical are sorted.
        levels = dtype.categories if isinstance(dtype, nw.Enum) else None
        values = pd.Categorical(series.cast(nw.String).to_numpy(), categories=levels)
    elif dtype.is_nested() or dtype in (nw.Int128, nw.UInt128):
        values = pd.Series(series.to_list(), dtype=object)
    elif dtype.is_integer() and series.null_count():
        mask = series.is_null().to_numpy()
        values = pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), mask)
    else:
        values = series.to_numpy()
    return pd.Series(values, name=series.name or None, copy=False)
