"""The parts of a result that the analyses share."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.rows import warn_caller
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.options import Status

_REASONS = {
    "time_limit": "The time limit was reached",
    "interrupted": "The run was interrupted",
    "feasible": "Rounding error or the number of columns prevents a proof",
}


def create_term_series(problem: Problem, values: np.ndarray, name: str, **attrs: Any) -> pd.Series:
    """Return `values` as a Series by term, with `attrs`."""
    schema = problem.schema
    is_by_column = schema.terms == schema.columns
    index = schema.column_index if is_by_column else pd.Index(schema.terms, tupleize_cols=False)
    series = pd.Series(values, index=index, name=name, copy=False)
    series.attrs = attrs
    return series


def create_table(columns: dict[str, Any], index: pd.Index | None = None) -> pd.DataFrame:
    """Return `columns` as a DataFrame. Inferring an Index of strings would add half to the time."""
    table = pd.DataFrame(dict(enumerate(columns.values())), index, copy=False)
    table.columns = _create_name_index(tuple(columns)).view()
    return table


@cache
def _create_name_index(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(list(names))


def warn_unproved(status: Status, consequence: str) -> None:
    """Warn the caller of an entry point that it ended with `status`."""
    warn_caller(f"{_REASONS[status]}: {consequence}.", RuntimeWarning)
