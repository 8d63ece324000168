"""Ridge, known variance and Cp on both searches, against enumeration."""

import itertools
import os

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import pyomo_subset as ps
from pyomo_subset.search import backend
from pyomo_subset.search.wide import method, node, worker, working_set
from tests import truth

CASE_COUNT = int(os.environ.get("PYOMO_SUBSET_CASES", "2000")) // 80


@pytest.fixture(params=["gram", "wide", "priced"])
def search_name(request, monkeypatch):
    """Force a search. "priced" has a working set of four columns, and dives from six open nodes."""
    if request.param != "gram":
        monkeypatch.setattr(backend, "_MAX_RIDGE_GRAM_COLUMNS", 0)
    if request.param == "priced":
        monkeypatch.setattr(method, "_MAX_FULL_GRAM_COLUMNS", 0)
        monkeypatch.setattr(working_set, "MAX_WORKING_COLUMNS", 4)
        monkeypatch.setattr(worker, "_MAX_OPEN_NODES", 6)
    if request.param == "wide":
        # So few terms are never diffuse by the default, which would leave completions untested.
        monkeypatch.setattr(node, "_MAX_DIFFUSE_SHARE", 0.8)
    return request.param


def fit_ridge(X, y, ridge, weights=None, intercept=True):
    """Return the penalised loss, the RSS and the coefficients, from the normal equations."""
    weights = np.ones(len(y)) if weights is None else weights
    X = (X - intercept * X[:1]).astype(float)
    X, y = (
        ((values - intercept * np.average(values, 0, weights)).T * np.sqrt(weights)).T
        for values in (X, y)
    )
    norms = np.linalg.norm(X, axis=0)
    norms[norms == 0] = np.inf
    X = X / norms
    slopes = np.linalg.solve(X.T @ X + ridge * np.eye(len(norms)), X.T @ y)
    rss = np.sum((y - X @ slopes) ** 2)
    return rss + ridge * slopes @ slopes, rss, slopes / norms


class RidgeCase:
    """Seeded data and options, and a `ranking` of the feasible (value, size, terms)."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        n, p = int(rng.choice([7, 12, 40])), int(rng.integers(5, 9))
        X = rng.normal(size=(n, p)) + rng.choice([0, 1, 3]) * rng.normal(size=(n, 1))
        if seed % 5 == 0:
            X[:, 3] = X[:, 2] if seed % 2 else 4.0
        self.y = X @ (rng.normal(size=p) * (rng.random(p) < 0.5)) + rng.normal(size=n)
        options = {"ridge": rng.choice([1e-4, 0.02, 0.3, 3]), "intercept": bool(seed % 7)}
        X = (X + 1e5 * (rng.random(p) < 0.2) * options["intercept"]) * 10.0 ** rng.integers(
            -8, 9, p
        )
        self.X, blocks, costs = (
            pd.DataFrame(X),
            list(X.T[:, :, None]),
            (np.ptp(X, axis=0) > 0) | (not seed % 7),
        )
        costs = costs.astype(int)
        for term in range(rng.choice([0, 1, 2])):
            levels = rng.permutation(n) % 3
            self.X[term], blocks[term] = (
                np.array(list("abc"))[levels],
                np.eye(3)[levels, int(options["intercept"]) :],
            )
            self.y += 2 * rng.random() * levels
            costs[term] = 3 - options["intercept"]
        if seed % 4 == 1 and options["intercept"]:
            self.X[p - 1], blocks[p - 1], costs[p - 1] = "a", np.empty((n, 0)), 0
        a, b, c, d, e = rng.permutation(p)[:5].tolist()
        optional = {
            "weights": rng.uniform(0.1, 5, n),
            "variance": rng.uniform(0.2, 2),
            "groups": [[a, b]],
            "requires": {c: [a, d]},
            "include": [e],
            "max_size": int(rng.integers(3, 7)),
        }
        self.options = options | {
            key: value for key, value in optional.items() if rng.random() < 0.35
        }
        self.criterion = rng.choice(["aic", "bic", "ebic", "aicc" if n > 7 else "hq"])
        self.blocks, self.ranking = blocks, []
        for mask in map(np.array, itertools.product([False, True], repeat=p)):
            size = costs @ mask
            violations = {
                "groups": mask[a] != mask[b],
                "requires": mask[c] and not (mask[a] and mask[d]),
                "include": not mask[e],
                "max_size": size > optional["max_size"],
            }
            if not any(violations.get(name) for name in self.options):
                terms = np.flatnonzero(mask).tolist()
                loss, variance = self.fit_terms(terms)[0], self.options.get("variance")
                value = loss / variance if variance else n * np.log(loss / n)
                value += truth.compute_penalty(
                    self.criterion, size, n, costs.sum(), options["intercept"]
                )
                self.ranking.append((value, size, terms))
        self.ranking = sorted(item for item in self.ranking if item[0] < np.inf)
        self.has_constant = not costs.all()

    def fit_terms(self, terms):
        X = np.hstack([np.empty((len(self.y), 0)), *(self.blocks[term] for term in terms)])
        names = self.options.keys() & {"ridge", "weights", "intercept"}
        return fit_ridge(X, self.y, **{name: self.options[name] for name in names})

    def run(self, entry_point, **options):
        return entry_point(self.X, self.y, self.criterion, **self.options, **options)


def check_case(case, seed):
    fit = case.run(ps.best_subset, threads=1 + seed % 2, strengthen=False)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(case.ranking[0][0], abs=2e-5))
    _, rss, coef = case.fit_terms(fit.selected)
    assert fit.rss == pytest.approx(rss, rel=1e-6)
    assert fit.coef.iloc[fit.selected_columns].to_numpy() == pytest.approx(
        coef, rel=1e-4, abs=1e-14
    )
    if seed % 3 == 0:
        expected = {size: value for value, size, _ in reversed(case.ranking)}
        path = case.run(ps.subset_path, threads=1)
        assert {size: fit.bound for size, fit in path.items()} == pytest.approx(expected, abs=2e-5)
    elif seed % 3 == 1 and not case.has_constant:
        values = [fit.bound for fit in case.run(ps.best_subsets, top=3, threads=1)]
        assert values == pytest.approx([item[0] for item in case.ranking[:3]], abs=2e-5)
    else:
        assert case.run(ps.best_subset, node_limit=3, threads=1).bound <= fit.value + 2e-5


@pytest.fixture(scope="module")
def cases():
    return [RidgeCase(seed) for seed in range(CASE_COUNT)]


def test_searches_match_enumeration(search_name, cases):
    # So small a working set gives weak bounds, which makes each case slow.
    for seed, case in enumerate(cases[: CASE_COUNT // 3] if search_name == "priced" else cases):
        try:
            check_case(case, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("search_name", ["gram", "wide"], indirect=True)
def test_stepwise_ends_at_a_local_optimum(search_name, cases):
    for case in [case for case in cases if not case.options.keys() & {"groups", "requires"}][:8]:
        fit = case.run(ps.stepwise)
        distances = [len(set(terms) ^ set(fit.selected)) for *_, terms in case.ranking]
        assert fit.value == pytest.approx(case.ranking[distances.index(0)][0], abs=2e-5)
        assert fit.value <= case.ranking[distances.index(1)][0] + 2e-5


@pytest.mark.parametrize("search_name", ["priced"], indirect=True)
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array, pd.DataFrame])
def test_float32_and_sparse_input_match_enumeration(search_name, convert):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(31, 9)) * (rng.random((31, 9)) < 0.4)
    X[:, 1], X[:, 5], X[:, 6] = rng.normal(size=31) + 1e5, 0.0, 2.0
    y = X[:, 1] + X[:, 3] + X[:, 8] + rng.normal(size=31)
    X, weights = (X * 10.0 ** rng.integers(-9, 9, 9)).astype(np.float32), rng.integers(4, size=31)
    loss, subset = min(
        (fit_ridge(X[:, subset].astype(float), y, 0.1, weights)[0], list(subset))
        for subset in itertools.combinations([0, 1, 2, 4, 7, 8], 3)
    )
    fit = ps.best_subset(
        convert(X), y, size=3, ridge=0.1, weights=weights, exclude=3, strengthen=False
    )
    assert (fit.status, fit.selected) == ("optimal", subset)
    assert fit.value == pytest.approx(fit.n * np.log(loss / fit.n) + 6, abs=1e-6)
    assert weights @ (y - fit.predict(convert(X))) ** 2 == pytest.approx(fit.rss)
    X[4, 7] = np.inf
    with pytest.raises(ValueError, match="Column 7 contains infinity"):
        ps.best_subset(convert(X), y, size=3, ridge=0.1)


@pytest.mark.parametrize("variance", [None, 0.5])
def test_cp_is_mallows_statistic(variance):
    X, y = truth.generate_problem(3, "dependent", 30, 6)

    def fit_least_squares(subset):
        columns = np.column_stack([np.ones(30), (X / X.std(axis=0))[:, list(subset)]])
        coef, _, rank, _ = np.linalg.lstsq(columns, y, rcond=1e-10)
        return np.sum((y - columns @ coef) ** 2), rank

    full_rss, full_rank = fit_least_squares(range(6))
    fits = map(
        fit_least_squares, (s for k in range(7) for s in itertools.combinations(range(6), k))
    )
    scale = variance or full_rss / (30 - full_rank)
    expected = min(rss / scale - 30 + 2 * rank for rss, rank in fits)
    fit = ps.best_subset(X, y, "cp", variance=variance)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected))
    assert ps.stepwise(X, y, "cp", variance=variance).value >= expected - 1e-6


def test_cp_with_ridge_uses_the_least_squares_variance(search_name):
    X, y = np.random.default_rng(0).normal(size=(20, 5)), np.arange(20.0)
    variance = fit_ridge(X, y, 0.0)[1] / 14
    expected = ps.best_subset(X, y, "aic", ridge=0.5, variance=variance).value + 2 - 20
    assert ps.best_subset(X, y, "cp", ridge=0.5).value == pytest.approx(expected)
    with pytest.raises(ValueError, match="Give variance"):
        ps.best_subset(X[:6], y[:6], "cp", ridge=0.5)


@pytest.mark.parametrize("options", [{"ridge": 0.1}, {"variance": 2.0}, {"criterion": "cp"}])
def test_trimmed_regression_refuses_the_options_by_name(options):
    X, y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20.0)
    message = f"^{next(iter(options))}.* is not supported in a trimmed regression"
    with pytest.raises(ValueError, match=message):
        ps.sparse_lts(X, y, **options)


@pytest.mark.parametrize("name", ["ridge", "variance"])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "1", True])
def test_invalid_values_raise_value_error(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*; got {value!r}"):
        ps.best_subset(np.eye(4), np.arange(4.0), **{name: value})
