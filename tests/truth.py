"""The reference implementation: enumeration on the raw rows, independent of the package."""

import functools
import itertools
import math

import numpy as np

CRITERIA = ["aic", "bic", "aicc", "hq", "ric", "adj_r2", "ebic"]
KINDS = ["plain", "correlated", "dependent", "dummies", "badly_scaled"]


def compute_penalty(criterion, k, n, p, intercept=True):
    if callable(criterion):
        return criterion(k)
    m = k + intercept
    if n - m < {"aicc": 3, "ric": 3, "adj_r2": 1}.get(criterion, -math.inf):
        return math.inf
    return {
        "aic": lambda: 2 * k,
        "bic": lambda: k * math.log(n),
        "aicc": lambda: 2 * k + 2 * (m + 1) * (m + 2) / (n - m - 2),
        "hq": lambda: 2 * k * math.log(math.log(n)),
        "ric": lambda: n * math.log(n / (n - m)) + (n + m) * (n - m) / (n - m - 2) - n - 2,
        "adj_r2": lambda: n * math.log(n / (n - m)),
        "ebic": lambda: k * math.log(n) + 2 * math.log(math.comb(p, k)),
    }[criterion]()


def standardize_data(X, y, intercept=True, weights=None):
    X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, dtype=float)
    if intercept:
        X = (X - np.average(X, axis=0, weights=weights)) * (np.ptp(X, axis=0) > 0)
        y = y - np.average(y, weights=weights)
    X, y = X * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    norms = np.linalg.norm(X, axis=0)
    return X / np.where(norms > 0, norms, 1), y


def compute_subset_rss(X, y, columns):
    A = X[:, list(columns)]
    residual = y - A @ np.linalg.lstsq(A, y, rcond=1e-11)[0] if len(columns) else y
    return float(residual @ residual)


@functools.lru_cache(maxsize=64)
def fit_all_subsets(X_bytes, y_bytes, terms):
    """Return the rank and RSS of each subset of `terms`; arrays are bytes, to be cache keys."""
    y = np.frombuffer(y_bytes)
    X, fits = np.frombuffer(X_bytes).reshape(len(y), -1), {(): (0, float(y @ y))}
    for term_count in range(1, len(terms) + 1):
        for subset in itertools.combinations(range(len(terms)), term_count):
            A = X[:, [j for term in subset for j in terms[term]]]
            coef, _, _, singular_values = np.linalg.lstsq(A, y, rcond=1e-11)
            residual = y - A @ coef
            fits[subset] = (
                int(np.count_nonzero(singular_values > 1e-10)),
                float(residual @ residual),
            )
    return fits


def enumerate_ranked_subsets(X, y, criterion="aic", *, allowed=None, terms=None, **data_options):
    """Return every feasible subset as (value, size, term indices), best first.

    `allowed(subset, size)` filters; `terms` lists each term's columns (default: one each).
    """
    X, y = standardize_data(X, y, **data_options)
    n, intercept = len(y), data_options.get("intercept", True)
    terms = terms or [[j] for j in range(X.shape[1])]
    fits = fit_all_subsets(X.tobytes(), y.tobytes(), tuple(map(tuple, terms)))
    costs = [fits[term,][0] for term in range(len(terms))]
    ranking = []
    for subset, (size, rss) in fits.items():
        size_penalty = compute_penalty(criterion, size, n, sum(costs), intercept)
        if size_penalty < math.inf and (allowed is None or allowed(subset, size)):
            ranking.append((n * math.log(rss / n) + size_penalty, size, subset))
    return sorted(
        ranking,
        key=lambda item: (round(item[0], 7), item[1], sum(costs[t] for t in item[2]), item[2]),
    )


def generate_problem(seed, kind="plain", n=40, p=8):
    """Return seeded (X, y) of one of the `KINDS`; `p` must be at least 6."""
    rng = np.random.default_rng(seed)
    common_factor_weight = {"plain": 0.0, "correlated": 3.0}.get(kind, 1.0)
    X = rng.standard_normal((n, p)) + common_factor_weight * rng.standard_normal((n, 1))
    if kind == "dependent":
        X[:, -1] = X[:, 0] - 2 * X[:, 1]
        X[:, -2] = X[:, 2]
    if kind == "dummies":
        X[:, :3] = np.eye(3)[rng.permutation(n) % 3]
        X[:, 3:6] = np.eye(3)[rng.permutation(n) % 3]
    slopes = rng.standard_normal(p) * (rng.random(p) < 0.5)
    y = X @ slopes + rng.standard_normal(n)
    if kind == "badly_scaled":
        X, y = X * np.logspace(-4, 6, p), y * 10.0 ** rng.integers(-6, 7)
    return X[:, rng.permutation(p)], y
