"""The public selection functions, compared with enumeration and statsmodels."""

import itertools
import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.datasets import load_iris

import pyomo_subset as ps
from tests import truth

NAMES = ["x1", "x10", "log(x)", "a:b", "温度", "<b>", "g", "h"]


def create_named_data(seed=0, kind="plain"):
    X, y = truth.generate_problem(seed, kind)
    return pd.DataFrame(X, columns=NAMES), pd.Series(y, name="y")


def assert_optimal(fit, ranking):
    value, size, subset = ranking[0]
    assert (fit.status, fit.size, fit.selected) == ("optimal", size, list(subset))
    assert fit.value == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("kind", truth.KINDS)
@pytest.mark.parametrize("criterion", truth.CRITERIA)
def test_every_criterion_matches_enumeration(criterion, kind):
    X, y = truth.generate_problem(11, kind)
    assert_optimal(ps.best_subset(X, y, criterion), truth.enumerate_ranked_subsets(X, y, criterion))


@pytest.mark.parametrize("kind", truth.KINDS)
def test_every_size_matches_enumeration(kind):
    X, y = truth.generate_problem(12, kind)
    ranking, path = truth.enumerate_ranked_subsets(X, y), ps.subset_path(X, y)
    assert list(path) == sorted({size for _, size, _ in ranking})
    for size in path:
        ranking_at_size = [item for item in ranking if item[1] == size]
        assert_optimal(path[size], ranking_at_size)
        assert_optimal(ps.best_subset(X, y, size=size), ranking_at_size)


def test_penalty_accepts_function_list_or_dict():
    X, y = truth.generate_problem(3)
    expected = truth.enumerate_ranked_subsets(X, y, lambda k: 0.7 * k * k)
    penalties = [0.7 * k * k for k in range(9)]
    for criterion in (lambda k: penalties[k], penalties, dict(enumerate(penalties))):
        assert_optimal(ps.best_subset(X, y, criterion), expected)


def test_ric_is_the_expected_deviance_on_new_responses():
    """Check the derived term of Leng's form by simulation on a true model."""
    rng, n, k = np.random.default_rng(0), 14, 3
    X = rng.standard_normal((n, k))
    Q = np.linalg.qr(np.column_stack([np.ones(n), X]))[0]
    noise = rng.standard_normal((400_000, n))
    fitted = np.sum((noise @ Q) ** 2, axis=1)
    variance = (np.sum(noise**2, axis=1) - fitted) / (n - k - 1)
    fit = ps.best_subset(X, noise[0], "ric", size=k)
    penalty = fit.value - n * math.log(fit.rss / (n - k - 1))
    assert penalty + n + 2 == pytest.approx(np.mean((n + fitted) / variance), abs=0.1)


def test_weighted_fit_statistics_match_statsmodels():
    X, y = create_named_data(1)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    fit = ps.best_subset(X, y, "adj_r2", weights=weights)
    model = sm.WLS(y, sm.add_constant(X[fit.selected]), weights).fit()
    assert [fit.intercept, *fit.coef[fit.selected]] == pytest.approx(list(model.params))
    assert (fit.rss, fit.r2) == pytest.approx((model.ssr, model.rsquared))
    assert fit.adj_r2 == pytest.approx(model.rsquared_adj)
    assert fit.predict(X[NAMES[::-1]]) == pytest.approx(model.fittedvalues.to_numpy())
    assert fit.expression(X.iloc[0]) == pytest.approx(model.fittedvalues.iloc[0])


def test_conversions_to_statsmodels_and_r():
    measurements = load_iris().data
    fit = ps.best_subset(measurements[:, 1], measurements[:, 0], size=1)
    shifted = fit.value + fit.n * (1 + math.log(2 * math.pi))
    assert (shifted + 2, shifted + 4) == pytest.approx((369.9917, 371.9917), abs=1e-4)


def test_selection_constraints_by_name():
    X, y = create_named_data(2)
    fit = ps.best_subset(
        X, y, include="x1", exclude="g", groups=[["a:b", "h"]], requires={"温度": "x10"}, max_size=5
    )

    def allowed(subset, size):
        satisfies_dependencies = (3 in subset) == (7 in subset) and (4 not in subset or 1 in subset)
        return satisfies_dependencies and 0 in subset and 6 not in subset and size <= 5

    assert fit.selected == [
        NAMES[j] for j in truth.enumerate_ranked_subsets(X, y, allowed=allowed)[0][2]
    ]


def test_include_matches_names_exactly():
    X, _ = create_named_data(4)
    y = 5 * X["h"] + np.random.default_rng(9).standard_normal(len(X))
    assert ps.best_subset(X, y, include=["x1", "log(x)"], size=3).selected == ["x1", "log(x)", "h"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "aik"}, "'aik' is unknown. Did you mean 'aic'"),
        ({"criterion": [0, 1]}, "give one for each size from 0 to 8"),
        ({"criterion": lambda k: math.nan}, "penalty of size 0 is nan"),
        ({"criterion": 2.0}, "a penalty per size"),
        ({"solver": "no_such_solver"}, "no_such_solver"),
        ({"solver": "subset_bnb", "link": "sos1"}, "has no link"),
        ({"include": "x2"}, "include: 'x2' is unknown"),
        ({"include": ["x1", "g"], "size": 1}, "has size 2, more than size=1"),
        ({"include": "g", "exclude": "g"}, "both included and excluded"),
        ({"include": "g", "exclude": "h", "requires": {"g": "h"}}, "needs 'h', which is excluded"),
        ({"groups": [NAMES[:4], NAMES[4:]], "size": 3}, "No subset satisfies.*the group"),
        ({"groups": ["g", "h"]}, "groups must hold lists of names"),
        ({"size": 9}, "choose from 0 to 8"),
        ({"size": 2.5}, "size must be an integer"),
        ({"size": 3, "max_size": 2}, "exceeds max_size"),
        ({"threads": 0}, "threads must be an integer of at least 1"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"maxsize": 2}, "Did you mean 'max_size'"),
    ],
)
def test_invalid_option_error_names_the_option(options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ps.best_subset(*create_named_data(), **options)


def test_saturated_model_requires_max_size():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12, 40))
    y = X[:, 5] - X[:, 31] + rng.standard_normal(12)
    with pytest.raises(ValueError, match="Give max_size of at most 10"):
        ps.best_subset(X, y)
    scaled = truth.standardize_data(X, y)
    for size, fit in ps.subset_path(X, y, max_size=3).items():
        subsets = itertools.combinations(range(40), size)
        assert fit.selected == list(
            min(subsets, key=lambda s: truth.compute_subset_rss(*scaled, s))
        )


def test_aicc_excludes_the_sizes_where_it_is_undefined():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((12, 11)), rng.standard_normal(12)
    assert max(ps.subset_path(X, y, "aicc")) == 8
    assert_optimal(ps.best_subset(X, y, "aicc"), truth.enumerate_ranked_subsets(X, y, "aicc"))


def test_exact_fit_ties_prefer_smallest_size_then_lowest_indices():
    X = np.random.default_rng(0).standard_normal((80, 40))
    X[:, 39] = X[:, 20] + X[:, 30]
    for y, selected in [(2 * X[:, 1], [1]), (X[:, 39] + 1e6, [39]), (np.full(80, 0.1), [])]:
        fit = ps.best_subset(X, y)
        assert (fit.selected, fit.value, fit.gap, fit.status) == (selected, -math.inf, 0, "optimal")
    assert ps.best_subset(X, X[:, 35], size=15).selected == [*range(14), 35]
    assert [fit.selected for fit in ps.best_subsets(X, X[:, 7], top=3)] == [[7], [0, 7], [1, 7]]
    path = ps.subset_path(X, X[:, 35])
    assert all(path[size].selected == [*range(size - 1), 35] for size in range(1, 36))


@pytest.mark.parametrize("distance", [0, 1e-12, 1e-8, 1e-4])
@pytest.mark.parametrize("uses_noise", [False, True])
def test_nearly_dependent_columns(distance, uses_noise):
    rng = np.random.default_rng(0)
    X, noise = rng.standard_normal((60, 20)), rng.standard_normal(60)
    y = X[:, 0] - X[:, 1] + 3 * uses_noise * noise + rng.standard_normal(60)
    X[:, 2] = X[:, 0] + X[:, 1] + distance * noise
    X[:, 3], X[:, 4] = 7.0, X[:, 0]
    fit = ps.best_subset(X, y, "bic", exclude=range(8, 20))
    if distance and uses_noise:
        assert {0, 1, 2} <= set(fit.selected)
        assert {1, 2} <= set(ps.best_subset(X, y, "bic").selected)
    else:
        assert fit.value == pytest.approx(
            truth.enumerate_ranked_subsets(X[:, :8], y, "bic")[0][0], abs=1e-4
        )


def test_jointly_significant_pair_is_selected():
    u, v, *noise = np.random.default_rng(0).standard_normal((5, 200))
    X = np.column_stack([u, u + 0.001 * v, v + 0.5 * noise[0], noise[1]])
    fit = ps.best_subset(X, v + 0.01 * noise[2], size=2)
    assert fit.coef.tolist() == pytest.approx([-1000, 1000, 0, 0], rel=0.01)


def test_one_column_no_column_and_no_signal():
    x, noise = np.random.default_rng(5).standard_normal((2, 50))
    assert ps.best_subset(x, x + noise).selected == ps.best_subset(x[:, None], x + noise).selected
    for fit in (ps.best_subset(x, noise, "bic"), ps.best_subset(x, noise, exclude=0)):
        assert (fit.selected, fit.status) == ([], "optimal")
        assert fit.predict(x) == pytest.approx(np.full(50, noise.mean()))


@pytest.mark.parametrize("start", ["empty", "full"])
@pytest.mark.parametrize("kind", truth.KINDS)
def test_stepwise_terminates_at_local_optimum(kind, start):
    X, y = truth.generate_problem(7, kind)
    values = {frozenset(subset): value for value, _, subset in truth.enumerate_ranked_subsets(X, y)}
    fit = ps.stepwise(X, y, start=start)
    selected = frozenset(fit.selected)
    assert (fit.status, fit.bound, fit.value) == ("feasible", None, pytest.approx(values[selected]))
    assert all(values[selected ^ {j}] >= fit.value - 1e-6 for j in range(8))


@pytest.mark.parametrize("start", ["empty", "full"])
def test_stepwise_satisfies_selection_constraints(start):
    X, y = create_named_data(2)
    constraints = {"include": "g", "groups": [["x1", "h"]], "requires": {"g": "x10"}, "max_size": 4}
    fit = ps.stepwise(X, y, start=start, **constraints)
    assert {"g", "x10"} <= set(fit.selected)
    assert ("x1" in fit.selected) == ("h" in fit.selected)
    assert fit.size <= 4


def test_fit_formats_and_round_trips_through_pickle_and_json():
    X, y = create_named_data()
    fit = pickle.loads(pickle.dumps(ps.best_subset(X, y, include="<b>")))
    assert "optimal (proved)" in fit.summary() and f"{fit.coef['<b>']:.6g}" in fit.summary()
    assert "&lt;b&gt;" in fit._repr_html_() and "<b>" not in fit._repr_html_()
    assert json.loads(json.dumps(fit.to_dict()))["coef"] == fit.coef.to_dict()
