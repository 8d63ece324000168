"""The GLM search against enumeration, whose fits `tests/problem/test_glm.py` checks."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import xlog1py

import pyomo_subset as ps
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import build_problem, load_search_inputs
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.backend import run_exact_search

CASE_COUNT = int(os.environ.get("PYOMO_SUBSET_CASES", 1000)) // 40


def draw_response(rng, family, eta, trials=1):
    if family == "poisson":
        return rng.poisson(np.exp(np.minimum(eta, 18)))
    return rng.binomial(trials, 1 / (1 + np.exp(-eta))) / trials


def make_case(seed, term_count=6):
    """Return a table and options, with a random mixture of the features that break a fit."""
    rng = np.random.default_rng(seed)
    family, row_count = ("binomial", "poisson")[seed % 2], rng.choice([25, 60, 200])
    X = rng.normal(size=(row_count, term_count))
    X += rng.choice([0, 1, 4]) * rng.normal(size=(row_count, 1))
    X = np.sign(X) if rng.random() < 0.2 else X / X.std(axis=0)
    eta = X[:, :3] @ rng.normal(size=3) * rng.choice([0.3, 1, 4]) + rng.choice([0, 0, -3, 3])
    options, trials = {"family": family}, 1
    if rng.random() < 0.3:
        trials = options["weights"] = rng.integers(1, 9, row_count)
    if rng.random() < 0.3:
        options["offset"] = rng.normal(size=row_count)
    y = draw_response(rng, family, eta + options.get("offset", 0), trials)
    variants = [
        X[:, 0],
        X[:, 0] - 2 * X[:, 1],
        X[:, 0] + 10.0 ** -rng.integers(3, 8) * X[:, -1],
        (y == 0) & (rng.random(row_count) < 0.3),
        np.ones(row_count),
        X[:, -1],
    ]
    X[:, -1] = variants[rng.integers(len(variants))]
    table = pd.DataFrame(X * 10.0 ** rng.integers(-4, 5, term_count))
    if rng.random() < 0.4:
        table[2] = rng.choice(list("abcd"), row_count, p=[0.5, 0.3, 0.15, 0.05])
        if rng.random() < 0.4:
            table[3] = table[2].isin(["a", "c"])
    optional = {
        "ridge": rng.choice([1e-4, 0.01, 1.0]),
        "intercept": False,
        "variance": 2.5,
        "include": [3],
        "groups": [[1, 4]],
        "requires": {0: [term_count - 1]},
        "max_size": 4,
    }
    options |= {name: value for name, value in optional.items() if rng.random() < 0.15}
    return table, y, rng.choice(["aic", "bic", "aicc", "ebic"]), options


def create_problem(table, y, criterion, options):
    dataset, constraints = load_search_inputs(table, y, options, None, lambda _: False)
    return build_problem(dataset, constraints, criterion, LossOptions.from_options(options))


def enumerate_values(problem):
    """Return the value and size of every feasible subset."""
    masks = map(np.array, itertools.product([False, True], repeat=problem.term_count))
    rows = [(problem.evaluate_subset(mask), problem.compute_size(mask)) for mask in masks]
    return pd.DataFrame(rows, columns=["value", "size"]).query("value < inf")


def check_case(seed, term_count=6):
    table, y, criterion, options = make_case(seed, term_count)
    problem = create_problem(table, y, criterion, options)
    expected = enumerate_values(problem)
    fit = ps.best_subset(table, y, criterion, strengthen=seed % 4 < 2, threads=1, **options)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value.min(), abs=1e-4))
    path = ps.subset_path(table, y, criterion, threads=1, **options)
    values = {size: item.value for size, item in path.items()}
    assert values == pytest.approx(expected.groupby("size").value.min().to_dict(), abs=1e-4)
    if problem.ranks.is_additive and problem.costs.all():
        fits = ps.best_subsets(table, y, criterion, top=5, threads=1, **options)
        values = [item.value for item in fits]
        assert values == pytest.approx(expected.value.nsmallest(5).tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_search_agrees_with_enumeration(seed):
    check_case(seed)


@pytest.mark.parametrize("seed", range(100, 106))
def test_prices_agree_with_enumeration(seed):
    problem = create_problem(*make_case(seed))
    prices = np.random.default_rng(seed).exponential(3, len(problem.schema.columns))
    problem = replace(problem, design=problem.design.add_prices(prices))
    result = run_exact_search(problem, SolveOptions(threads=1), Deadline())
    expected = enumerate_values(problem).value.min()
    assert result.solutions[0].objective_value == pytest.approx(expected, abs=1e-4)


def test_divergence_bound_is_valid_and_tight():
    from pyomo_subset.search.glm.rows import bound_divergence_ratio

    points = np.concatenate([np.linspace(-1, -1e-3, 500), np.geomspace(1e-3, 100, 500)])
    ratios = 2 * (xlog1py(1 + points, points) - points) / points**2
    bounds = np.array([bound_divergence_ratio.py_func(point) for point in points])
    assert (bounds >= ratios - 1e-12).all()
    assert (bounds < 1.08 * ratios)[points < 3].all()


@pytest.fixture(scope="module")
def larger_case():
    rng = np.random.default_rng(5)
    X = rng.normal(size=(200, 26)) + rng.normal(size=(200, 1))
    y = draw_response(rng, "binomial", X[:, :8] @ rng.normal(0, 0.4, 8))
    return X, y, ps.best_subset(X, y, family="binomial", threads=1)


def test_threads_and_executors_find_the_same_subset(larger_case):
    X, y, expected = larger_case
    with ThreadPoolExecutor(2) as executor:
        for options in ({"threads": 2}, {"executor": executor}):
            fit = ps.best_subset(X, y, family="binomial", **options)
            assert (fit.status, fit.selected) == ("optimal", expected.selected)


def test_stopped_search_has_a_valid_bound(larger_case):
    X, y, expected = larger_case
    fit = ps.best_subset(X, y, family="binomial", node_limit=5, threads=1)
    assert fit.status == "node_limit"
    assert 0 < fit.bound < expected.value <= fit.value + 1e-6


@pytest.mark.parametrize("options", [{"max_size": 2}, {"max_size": 2, "ridge": 0.05}])
def test_more_columns_than_rows(options):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(20, 24))
    y = draw_response(rng, "poisson", X[:, 3] - X[:, 20])
    problem = create_problem(X, y, "aic", options | {"family": "poisson"})
    subsets = (item for size in range(3) for item in itertools.combinations(range(24), size))
    expected = min(problem.evaluate_subset(np.isin(range(24), item)) for item in subsets)
    fit = ps.best_subset(X, y, family="poisson", **options)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected))


def test_separated_classes_give_the_smallest_separating_subset():
    X = np.random.default_rng(2).normal(size=(80, 14))
    y = X[:, 4] > X[:, 9]
    fit = ps.best_subset(X, y, family="binomial")
    assert (fit.status, fit.separating_terms) == ("optimal", [4, 9])
    assert fit.value == pytest.approx(4)
    path = ps.subset_path(X, y, family="binomial")
    assert [item.deviance < 1e-6 for item in path.values()] == [False] * 2 + [True] * 13


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_zero_response_selects_nothing(family):
    X = np.random.default_rng(3).normal(size=(50, 30))
    fit = ps.best_subset(X, np.zeros(50), family=family)
    assert (fit.status, fit.selected, fit.intercept) == ("optimal", [], -np.inf)


@pytest.mark.parametrize("name", ["seismic", "breast"])
def test_published_optimum_is_proved(data_dir, name):
    table = pd.read_csv(data_dir / "glm" / f"{name}.csv")
    expected = pd.read_csv(data_dir / "glm" / "optima.csv", index_col="name").value[name]
    fit = ps.best_subset(table, "y", family="binomial")
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, abs=1e-4))


@pytest.mark.parametrize("seed", range(3))
def test_complete_sets_of_dummies_agree_with_enumeration(seed):
    rng, family = np.random.default_rng(seed), ("binomial", "poisson")[seed % 2]
    X = np.hstack([np.eye(count)[rng.integers(count, size=150)] for count in (5, 3)])
    y = draw_response(rng, family, X @ rng.normal(0, 0.6, 8))
    expected = enumerate_values(create_problem(X, y, "aic", {"family": family}))
    fit = ps.best_subset(X, y, family=family, strengthen=False)
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected.value.min()))
    values = [item.value for item in ps.subset_path(X, y, family=family).values()]
    assert values == pytest.approx(expected.groupby("size").value.min().tolist())
