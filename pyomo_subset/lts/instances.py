"""Seeded regression data with known slopes and known outliers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class ContaminatedData(NamedTuple):
    """Generated data and ground truth. The true intercept is 0 and the noise has variance 1.

    Attributes:
        X: The design matrix.
        y: The response.
        slopes: The true slope of each column.
        clean: Whether each row follows the model. The outliers are the last rows.
    """

    X: np.ndarray
    y: np.ndarray
    slopes: np.ndarray
    clean: np.ndarray


def shifted_responses(
    n: int = 5000,
    p: int = 100,
    *,
    relevant: int = 5,
    share: float = 0.03,
    distance: float = 0.9,
    seed: int = 0,
) -> ContaminatedData:
    """Generate the data of Table 4.1 in Kato's paper, whose outliers are in the response.

    Columns are independent normal with variance 10. The slopes are 1, 2, ..., `relevant`, then
    zeros. An outlier is shifted by `distance * sqrt(10 * sum(slopes**2) + 1)`. The paper prints
    the 10 outside the root, which gives ten times the mean squared errors of its Table 4.5.

    Args:
        n: The number of rows.
        p: The number of columns.
        relevant: The number of non-zero slopes, the paper's q.
        share: The fraction of outliers, the paper's l.
        distance: Their shift in standard deviations of the response, the paper's d.
        seed: The random seed.

    Examples:
        >>> from pyomo_subset.lts.instances import shifted_responses
        >>> data = shifted_responses(100, 4, relevant=2, share=0.1)
        >>> data.X.shape, data.slopes.tolist(), int(data.clean.sum())
        ((100, 4), [1.0, 2.0, 0.0, 0.0], 90)
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(scale=np.sqrt(10), size=(n, p))
    slopes = np.zeros(p)
    slopes[:relevant] = np.arange(1, relevant + 1)
    clean = np.arange(n) < n - round(share * n)
    y = X @ slopes + rng.normal(size=n)
    y[~clean] += distance * np.sqrt(10 * (slopes @ slopes) + 1)
    return ContaminatedData(X, y, slopes, clean)


def bad_leverage(
    n: int = 5000,
    p: int = 100,
    *,
    relevant: int = 10,
    share: float = 0.2,
    correlation: float = 0.8,
    distance: float = 5.0,
    seed: int = 0,
) -> ContaminatedData:
    """Generate correlated columns whose outliers were shifted after the response was drawn.

    Args:
        n: The number of rows.
        p: The number of columns, standard normal with correlation `correlation ** abs(i - j)`.
        relevant: The number of non-zero slopes: evenly spaced, and alternately 1 and -1.
        share: The fraction of outliers.
        correlation: The correlation of adjacent columns.
        distance: An outlier's shift in each relevant column, with the sign of its slope.
        seed: The random seed.

    Examples:
        >>> from pyomo_subset.lts.instances import bad_leverage
        >>> data = bad_leverage(100, 4, relevant=2, share=0.2)
        >>> data.X.shape, data.slopes.tolist(), int(data.clean.sum())
        ((100, 4), [1.0, 0.0, -1.0, 0.0], 80)
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    slopes = np.zeros(p)
    slopes[np.arange(relevant) * (p // relevant)] = (-1.0) ** np.arange(relevant)
    clean = np.arange(n) < n - round(share * n)
    y = X @ slopes + rng.normal(size=n)
    X[~clean] += distance * slopes
    return ContaminatedData(X, y, slopes, clean)
