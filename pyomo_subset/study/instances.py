"""Benchmark instances: a seeded generator, and a reader for `.linereg` files."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LEVERAGE_SHIFT = 5.0
VERTICAL_SHIFT = 10.0


@dataclass(frozen=True, eq=False)
class Instance:
    """Generated data with their true parameters. It unpacks as `X, y`.

    Attributes:
        X: The predictors: continuous columns, then their products, then dummies.
        y: The response.
        coef: The true slopes. The true intercept is 0.
        outliers: The indices of the contaminated rows, in ascending order.
    """

    X: np.ndarray
    y: np.ndarray
    coef: np.ndarray
    outliers: np.ndarray

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.X, self.y))


def make_instance(
    n: int,
    p: int,
    *,
    nonzero: int | None = None,
    correlation: float = 0.35,
    snr: float = 3.0,
    dummies: int = 0,
    levels: int = 4,
    interactions: int = 0,
    outliers: float = 0.0,
    leverage: bool = False,
    seed: int = 0,
) -> Instance:
    """Generate a regression problem. The same arguments give the same data.

    Continuous columns are standard normal, with correlation `correlation ** abs(i - j)`.
    The noise is standard normal, and the true slopes are equal in magnitude with random signs.

    Args:
        n: The number of rows.
        p: The number of columns, including dummies and products.
        nonzero: The number of nonzero slopes, at random indices. By default a fifth of `p`.
        correlation: The correlation of adjacent continuous columns.
        snr: The ratio of the signal's variance to the noise's variance.
        dummies: The number of indicator columns, in factors of `levels` columns. No level is
            dropped, so each factor is linearly dependent with the intercept.
        levels: The number of levels of each factor.
        interactions: The number of columns that are products of two continuous columns.
        outliers: The fraction of rows to contaminate. Their response is increased by 10 standard
            deviations of the clean response.
        leverage: Whether to create bad leverage points instead: the response is unchanged, and
            the columns with nonzero slopes are shifted by 5 standard deviations.
        seed: The seed of the random number generator.

    Examples:
        >>> from pyomo_subset.study import make_instance
        >>> instance = make_instance(50, 8, nonzero=3, outliers=0.1)
        >>> X, y = instance
        >>> X.shape, int((instance.coef != 0).sum()), len(instance.outliers)
        ((50, 8), 3, 5)
    """
    nonzero = max(1, p // 5) if nonzero is None else nonzero
    continuous_count = p - dummies - interactions
    pair_count = max(continuous_count, 0) * (continuous_count - 1) // 2
    for is_valid, message in (
        (n >= 2 and p >= 1, f"n must be at least 2 and p at least 1; got n={n}, p={p}"),
        (0 <= nonzero <= p, f"nonzero must be between 0 and p={p}; got {nonzero}"),
        (abs(correlation) < 1, f"correlation must be between -1 and 1; got {correlation}"),
        (0 <= snr < math.inf, f"snr must be finite and non-negative; got {snr}"),
        (0 <= outliers < 1, f"outliers must be a fraction below 1; got {outliers}"),
        (
            levels >= 2 and dummies >= 0 and dummies % levels == 0,
            f"dummies must be a multiple of levels (at least 2); got {dummies} and {levels}",
        ),
        (continuous_count >= 0, f"dummies + interactions must not exceed p={p}"),
        (
            0 <= interactions <= pair_count,
            f"interactions must be between 0 and {pair_count}, the number of pairs of the "
            f"{continuous_count} continuous columns; got {interactions}",
        ),
    ):
        if not is_valid:
            raise ValueError(message)

    rng = np.random.default_rng(seed)
    columns = np.empty((p, n))
    rng.standard_normal(out=columns[:continuous_count])
    for j in range(1, continuous_count):
        columns[j] = correlation * columns[j - 1] + math.sqrt(1 - correlation**2) * columns[j]
    column_pairs = ((i, j) for j in range(continuous_count) for i in range(j))
    for product_index, (i, j) in enumerate(
        itertools.islice(column_pairs, interactions), start=continuous_count
    ):
        columns[product_index] = columns[i] * columns[j]
    for start_index in range(p - dummies, p, levels):
        columns[start_index : start_index + levels] = (
            rng.permutation(n) % levels == np.arange(levels)[:, None]
        )
    X = np.ascontiguousarray(columns.T)

    coef = np.zeros(p)
    support = rng.choice(p, nonzero, replace=False)
    coef[support] = rng.choice([-1.0, 1.0], nonzero)
    signal_std = np.std(X @ coef)
    coef *= math.sqrt(snr) / signal_std if signal_std > 0 else 0.0
    y = X @ coef + rng.standard_normal(n)

    outlier_indices = np.sort(rng.choice(n, round(outliers * n), replace=False))
    if leverage:
        X[np.ix_(outlier_indices, support)] += (
            LEVERAGE_SHIFT * np.sign(coef[support]) * X[:, support].std(0)
        )
    else:
        y[outlier_indices] += VERTICAL_SHIFT * y.std()
    return Instance(X, y, coef, outlier_indices)


def read_linereg(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """Read a benchmark file in Kimura and Waki's `.linereg` format, as `X, y`.

    After comment lines that start with `#` come n, p, the response's 1-based column index,
    and n rows of p + 1 numbers.

    Examples:
        >>> import pathlib, tempfile
        >>> from pyomo_subset.study import read_linereg
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "small.linereg")
        ...     _ = path.write_text("2 2 1  10 1 2  20 3 4")
        ...     X, y = read_linereg(path)
        >>> X.tolist(), y.tolist()
        ([[1.0, 2.0], [3.0, 4.0]], [10.0, 20.0])
    """
    with open(path, encoding="utf-8-sig", errors="replace") as lines:
        tokens = [token for line in lines for token in line.partition("#")[0].split()]
    try:
        n, p, response_column = (int(token) for token in tokens[:3])
        values = np.array(tokens[3:], dtype=float)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a .linereg file (n, p, the response's index, then numbers): {error}"
        ) from None
    if n < 1 or p < 1 or values.size != n * (p + 1):
        raise ValueError(
            f"{path} declares {n} rows of {p + 1} numbers but contains {values.size} numbers."
        )
    if not 1 <= response_column <= p + 1:
        raise ValueError(f"{path} declares the response in column {response_column} of {p + 1}.")
    table = values.reshape(n, p + 1)
    return np.delete(table, response_column - 1, axis=1), table[:, response_column - 1].copy()
