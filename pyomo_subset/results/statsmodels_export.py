"""Refit a selected model with statsmodels, which is an optional dependency."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pyomo_subset.data.dataset import Dataset

_SELECTION_NOTE = (
    "These standard errors, p-values and intervals ignore selection: they treat the model\n"
    "and its rows as fixed in advance. See Fit.compute_intervals."
)


def fit_statsmodels(
    dataset: Dataset,
    matrix: np.ndarray,
    coef: pd.Series,
    intercept: float,
    row_mask: np.ndarray,
    dispersion: float | None,
) -> Any:
    """Return the OLS, WLS or GLM results on `row_mask`, for the columns `matrix` of `coef`."""
    try:
        from statsmodels.genmod import families
        from statsmodels.genmod.generalized_linear_model import GLM
        from statsmodels.regression.linear_model import OLS, WLS
    except ImportError as error:
        raise ImportError("to_statsmodels needs statsmodels: pip install statsmodels") from error

    names: list[Hashable] = coef.index.tolist()
    matrix, parameters, labels = matrix[row_mask], coef.to_numpy(), dataset.rows[row_mask]
    if dataset.intercept:
        names.insert(0, "(intercept)" if "const" in names else "const")
        matrix, parameters = np.insert(matrix, 0, 1.0, axis=1), np.append(intercept, parameters)
    exog = pd.DataFrame(matrix, labels, pd.Index(names, tupleize_cols=False))
    response = dataset.schema.response
    endog = pd.Series(dataset.y[row_mask], labels, name="y" if response is None else str(response))
    weights, offset = (
        None if vector is None else vector[row_mask] for vector in (dataset.weights, dataset.offset)
    )
    if dataset.family:
        family = getattr(families, dataset.family.capitalize())()
        model = GLM(endog, exog, family, offset=offset, var_weights=weights)
        results = model.fit(parameters, scale=dispersion)
    else:
        results = (OLS(endog, exog) if weights is None else WLS(endog, exog, weights)).fit()
    # Its pseudoinverse does not scale the columns, and silently drops small singular values.
    tolerance = 1e-6 * (1.0 if dataset.family else endog.abs().max())
    is_reproduced = np.abs(matrix @ (results.params.to_numpy() - parameters)).max() <= tolerance
    if results.df_resid != len(matrix) - len(names) or not is_reproduced:
        raise ValueError(
            "statsmodels finds these columns dependent, because their magnitudes or offsets differ "
            "too much. Centre and rescale them, and fit again."
        )
    results.summary = partial(_summarize_with_note, results.summary, list(map(str, names)))
    return results


def _summarize_with_note(
    summarize: Callable[..., Any],
    names: list[str],
    yname: Any = None,
    xname: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    summary = summarize(yname, names if xname is None else xname, *args, **options)
    summary.extra_txt = "\n\n".join(filter(None, [summary.extra_txt, _SELECTION_NOTE]))
    return summary
