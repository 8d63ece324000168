"""A table of several Fits side by side."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import pandas as pd

from pyomo_subset.results.fit import Fit
from pyomo_subset.results.report import TextTable

_FIELDS = ("criterion", "value", "delta", "size", "n", "rss", "r2", "status")


def compare_fits(fits: Mapping[Any, Fit] | Iterable[Fit]) -> pd.DataFrame:
    """Return a table with a column for each Fit, by its key or its index in `fits`.

    The rows under `"coef"` hold the intercept and every column that some Fit selects: 0 where it
    is not selected, and NaN where it is aliased. The rows under `"fit"` hold each Fit's fields, and
    `delta`, its `value` minus the least. That is NaN unless all share one criterion and response.

    Examples:
        >>> import pyomo_subset as ps
        >>> X = {"a": [1, 2, 3, 4, 5, 6], "b": [2, 7, 1, 8, 2, 8]}
        >>> path = ps.subset_path(X, [2.1, 3.9, 6.2, 7.9, 9.8, 12.1])
        >>> ps.compare_fits(path).loc["coef"].astype(float).round(2)
                       0     1     2
        (intercept)  7.0  0.06  0.09
        a            0.0  1.98  1.99
        b            0.0  0.00 -0.01
    """
    items = enumerate(fits if isinstance(fits, Iterable) else ())
    named_fits = dict(fits.items() if isinstance(fits, Mapping) else items)
    models = list(named_fits.values())
    if not models or not all(isinstance(fit, Fit) for fit in models):
        raise TypeError(f"fits must be a non-empty list or dict of Fits; got {fits!r:.80}.")
    coefficients = [dict(fit.coef.iloc[fit.selected_columns].items()) for fit in models]
    rows: list[tuple[str, Hashable, list[Any]]] = []
    if any(fit.has_intercept for fit in models):
        rows.append(("coef", "(intercept)", [fit.intercept for fit in models]))
    for name in dict.fromkeys(name for coef in coefficients for name in coef):
        rows.append(("coef", name, [coef.get(name, 0.0) for coef in coefficients]))
    for name in _FIELDS:
        values = _compute_deltas(models) if name == "delta" else [getattr(f, name) for f in models]
        rows.append(("fit", name, values))
    sections, names, cells = zip(*rows, strict=True)
    index = pd.MultiIndex.from_arrays([sections, pd.Index(names, tupleize_cols=False)])
    return TextTable(list(cells), index, pd.Index(named_fits, tupleize_cols=False), dtype=object)


def _compute_deltas(fits: list[Fit]) -> list[float]:
    """Return each value minus the least, or NaN if the values are on different scales."""
    scales = {(f.criterion, f.n, f.ridge, f.variance, getattr(f, "family", None)) for f in fits}
    if len(scales) > 1 or not all(math.isclose(fit.tss, fits[0].tss) for fit in fits):
        return [math.nan] * len(fits)
    min_value = min(fit.value for fit in fits)
    return [0.0 if fit.value == min_value else fit.value - min_value for fit in fits]
