"""Invariance of the result under transformations of the data, on every interface."""

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from tests import truth
from tests.api.interfaces import INTERFACES, SEARCHES
from tests.sampling import select_share

SEEDS = range(3)
# The searches run every seed; the slower solvers and Blocks divide them.
CASES = [
    (name, seed)
    for index, name in enumerate(INTERFACES)
    for seed in (SEEDS if name in SEARCHES else select_share(SEEDS, index, len(SEEDS)))
]


def create_table(seed, n=40):
    X, y = truth.generate_problem(100 + seed, "correlated", n=n, p=6)
    return pd.DataFrame(X, columns=list("abcdef")), y


def generate_equivalent_problems(X, y, rng):
    """Yield the problem rescaled, permuted and with a duplicate column, with the value's shift."""
    rows, response_scale = rng.permutation(len(y)), 10.0 ** rng.integers(-5, 6)
    scales = 10.0 ** rng.integers(-5, 6, X.shape[1])
    yield X, y, 0.0
    yield (X + 100) * scales, (y + 1000) * response_scale, 2 * len(y) * np.log(response_scale)
    yield X.iloc[rows, rng.permutation(X.shape[1])], y[rows], 0.0
    yield X.assign(copy=-2 * X["c"]), y, 0.0


@pytest.mark.parametrize(("interface", "seed"), CASES)
def test_fit_is_invariant_to_scaling_permutation_and_duplicates(interface, seed):
    X, y = create_table(seed)
    value, _, subset = truth.enumerate_ranked_subsets(X, y, "bic")[0]
    for X_variant, y_variant, shift in generate_equivalent_problems(
        X, y, np.random.default_rng(seed)
    ):
        fit = INTERFACES[interface](X_variant, y_variant, "bic")
        names = {"c" if name == "copy" else name for name in fit.selected}
        assert (fit.status, names) == ("optimal", set(X.columns[list(subset)]))
        assert fit.value == pytest.approx(value + shift, abs=1e-6)
        assert fit.bound <= value + shift + 1e-6


@pytest.mark.parametrize(("interface", "seed"), CASES)
def test_integer_weights_equal_repeated_rows_at_fixed_size(interface, seed):
    X, y = create_table(seed)
    weights = np.random.default_rng(seed).integers(0, 4, len(y))
    rows = np.repeat(np.arange(len(y)), weights)
    weighted = INTERFACES[interface](X, y, "aic", size=2, weights=weights)
    repeated = INTERFACES[interface](X.iloc[rows].reset_index(drop=True), y[rows], "aic", size=2)
    assert weighted.selected == repeated.selected
    assert weighted.rss == pytest.approx(repeated.rss)
    assert dict(weighted.coef) == pytest.approx(dict(repeated.coef))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "options", [{}, {"exact": True}, {"exact": True, "solver": "scip"}], ids=str
)
def test_trimmed_fit_is_invariant_to_scaling_permutation_and_duplicates(options, seed):
    X, y = create_table(seed, n=12)
    X, y = X[["a", "b", "c"]], y + 20 * (np.arange(12) < 2)
    expected = ps.sparse_lts(X, y, 10, 2, exact=True)
    for X_variant, y_variant, shift in generate_equivalent_problems(
        X, y, np.random.default_rng(seed)
    ):
        fit = ps.sparse_lts(X_variant, y_variant, 10, 2, **options)
        assert sorted(fit.outliers) == sorted(expected.outliers)
        assert fit.rss == pytest.approx(expected.rss * np.exp(shift / len(y)))
