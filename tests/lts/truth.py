"""Enumeration over rows and columns, sharing no code with the package."""

import itertools

import numpy as np
import pandas as pd

PROBLEM_KINDS = ["plain", "leverage", "dummies", "dependent", "ties", "badly_scaled"]
# Brownlee (1960), as statsmodels ships it.
STACKLOSS_RSS_KEEP_13 = 2.93239124612


def load_stackloss():
    import statsmodels.api as sm

    data = sm.datasets.stackloss.load_pandas()
    return data.exog, data.endog


def compute_min_trimmed_rss(X, y, keep, supports, intercept=True, weights=None):
    """Return the minimum RSS over all sets of `keep` rows and the given `supports`."""
    X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
    if intercept:
        X, y = X - X.mean(axis=0), y - y.mean()
    X = X / np.where(np.abs(X).max(axis=0) > 0, np.abs(X).max(axis=0), 1)
    root_weights = np.ones(len(y)) if weights is None else np.sqrt(weights)
    row_sets = np.array(list(itertools.combinations(range(len(y)), keep)))
    min_rss = np.inf
    for columns in supports:
        A = np.column_stack([np.full(len(y), float(intercept)), X[:, list(columns)]])
        A, b = (A * root_weights[:, None])[row_sets], (y * root_weights)[row_sets][:, :, None]
        residuals = b - A @ (np.linalg.pinv(A, rcond=1e-10) @ b)
        min_rss = min(min_rss, (residuals**2).sum(axis=(1, 2)).min())
    return min_rss


def list_supports(p, size):
    return list(itertools.combinations(range(p), size))


def generate_small_problem(seed, kind="plain", n=12, p=4):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) + rng.standard_normal((n, 1))
    if kind == "dummies":
        X[:, :3] = np.eye(3)[rng.choice(3, n, p=[0.6, 0.25, 0.15])]
    if kind == "dependent":
        X[:, -1] = X[:, 0] - 2 * X[:, 1]
    if kind == "ties":
        X = X.round()
    y = X @ (2 * rng.standard_normal(p)) + rng.standard_normal(n)
    y[:2] += 8 * rng.standard_normal(2)
    if kind == "leverage":
        X[2] += 30
    if kind == "ties":
        X[-1], y[-1] = X[-2], y[-2]
    if kind == "badly_scaled":
        X, y = X * np.logspace(-6, 6, p) + 1e-3, 1e-4 * y + 1
    return X, y


def generate_factor_table(seed=0, n=200):
    """Return data with a rare factor level of large effect; the first tenth are outliers."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.standard_normal((n, 3)), columns=["x", "u", "v"])
    table["f"] = rng.choice(list("abcd"), n, p=[0.4, 0.3, 0.2, 0.1])
    effect = table["f"].map({"a": 0.0, "b": 3.0, "c": -4.0, "d": 30.0})
    table["y"] = 2 * table["x"] + effect + rng.standard_normal(n)
    table.loc[: n // 10 - 1, "y"] += 15
    table.index = [f"r{i}" for i in range(n)]
    return table


def load_reference_cases(data_dir):
    for case in pd.read_csv(data_dir / "lts" / "optima.csv").itertuples():
        table = pd.read_csv(data_dir / "lts" / f"{case.name}.csv")
        yield table.drop(columns="y"), table["y"], case
