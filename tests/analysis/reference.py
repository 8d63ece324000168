"""Every model of a small regression, fitted on the raw rows by NumPy or statsmodels."""

import itertools
from typing import NamedTuple

import numpy as np
import statsmodels.api as sm

from tests.truth import compute_penalty

FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}


class Model(NamedTuple):
    value: float
    size: int
    terms: tuple
    coef: np.ndarray  # the intercept, then every column
    loss: float


def fit_all_models(X, y, criterion="aic", *, terms=None, allowed=None, **options):
    """Return the feasible Models, best first. `allowed(subset, size)` filters them."""
    X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
    (n, p), intercept = X.shape, options.get("intercept", True)
    terms = terms or [[j] for j in range(p)]
    design, models = np.column_stack([np.ones(n), X]), []
    for flags in itertools.product([0, 1], repeat=len(terms)):
        subset = tuple(np.flatnonzero(flags).tolist())
        columns = [0] * intercept + [1 + j for term in subset for j in terms[term]]
        size = len(columns) - intercept
        if columns and not options.get("ridge"):
            A = design[:, columns]
            size = np.linalg.matrix_rank(A / (np.abs(A).max(axis=0) + 1e-300), 1e-9) - intercept
        if allowed and not allowed(subset, size):
            continue
        coef = np.zeros(p + 1)
        coef[columns], loss = _fit_columns(design[:, columns], y, **options)
        variance = options.get("variance", 1.0 if options.get("family") else None)
        value = loss / variance if variance else n * np.log(loss / n)
        value += compute_penalty(criterion, size, n, p, intercept)
        models.append(Model(value, int(size), subset, coef, loss))
    return sorted(models, key=lambda model: (round(model.value, 7), model.size, model.terms))


def _fit_columns(A, y, weights=None, ridge=0.0, family=None, offset=None, intercept=True, **_):
    weights = np.ones(len(y)) if weights is None else np.asarray(weights)
    if family:
        result = sm.GLM(y, A, FAMILIES[family], offset=offset, var_weights=weights).fit(tol=1e-12)
        return result.params, result.deviance
    centred = A - np.average(A, axis=0, weights=weights) * intercept
    rows = np.vstack([A * weights[:, None] ** 0.5, np.diag((ridge * weights @ centred**2) ** 0.5)])
    target, norms = np.append(y * weights**0.5, np.zeros(A.shape[1])), np.linalg.norm(rows, axis=0)
    norms[norms == 0] = 1
    coef = np.linalg.lstsq(rows / norms, target, rcond=1e-10)[0] / norms
    return coef, float(np.sum((target - rows @ coef) ** 2))


def generate_glm(family, n=80, p=4):
    """Return X, y and the options of a seeded regression of `family`."""
    rng = np.random.default_rng(3)
    X, offset = rng.normal(size=(n, p)), 0.3 * rng.normal(size=n)
    eta = X[:, 0] - 0.4 * X[:, 1] + offset
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.random(n) < 1 / (1 + np.exp(-eta))
    return X, y * 1.0, {"family": family, "offset": offset}


WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, 40)
# For `generate_problem`: the options of an entry point, and those of `fit_all_models`.
OPTION_CASES = {
    "default": ({}, {}),
    "weights": ({"weights": WEIGHTS},) * 2,
    "no_intercept": ({"intercept": False},) * 2,
    "ridge": ({"ridge": 0.3},) * 2,
    "variance": ({"variance": 2.0},) * 2,
    "rules": (
        {"include": [1], "groups": [[2, 3]], "requires": {4: [0]}, "max_size": 4},
        {
            "allowed": lambda s, k: (
                1 in s and (2 in s) == (3 in s) and (0 in s) >= (4 in s) and k <= 4
            )
        },
    ),
}
