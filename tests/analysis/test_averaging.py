import json

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.analysis.averaging import batch_fitter, least_squares
from tests.analysis.reference import FAMILIES, OPTION_CASES, fit_all_models, generate_glm
from tests.truth import KINDS, generate_problem


@pytest.fixture(autouse=True)
def prune_small_trees(monkeypatch):
    monkeypatch.setattr(least_squares, "_MAX_ENUMERATED_TERMS", 0)


def compute_weights(models):
    weights = np.exp(-0.5 * (np.array([model.value for model in models]) - models[0].value))
    return weights / weights.sum()


def assert_matches_enumeration(average, models, tolerance):
    """Check the bound against the weight that is truly omitted, and return that weight."""
    weights, bound = compute_weights(models), average.omitted_weight_bound
    omitted = 1 - weights[0] / average.models["weight"][0]
    assert average.status == "optimal" and -1e-7 < omitted <= bound + 1e-7 and bound <= tolerance
    inclusion = weights @ [[t in m.terms for t in range(len(average.inclusion))] for m in models]
    assert average.inclusion.to_numpy() == pytest.approx(inclusion, abs=bound + 1e-7)
    expected_values = [model.value for model in models[: len(average.models)]]
    assert average.models["value"].tolist() == pytest.approx(expected_values, abs=1e-6)
    return omitted


@pytest.mark.parametrize("case", OPTION_CASES)
def test_average_equals_enumeration_at_zero_tolerance(case):
    X, y = generate_problem(0, "correlated", p=7)
    options, reference_options = OPTION_CASES[case]
    models = fit_all_models(X, y, "aicc", **reference_options)
    average = ps.average_models(X, y, "aicc", tolerance=0, **options)
    assert_matches_enumeration(average, models, 0)
    coef = compute_weights(models) @ [model.coef for model in models]
    assert [average.intercept, *average.coef] == pytest.approx(coef, abs=1e-9)
    assert average.predict(X[:5]) == pytest.approx(coef[0] + X[:5] @ coef[1:])
    assert average.models["selected"].tolist() == [list(model.terms) for model in models[:10]]


@pytest.mark.parametrize("kind", KINDS)
def test_omitted_weight_is_within_the_bound(kind):
    X, y = generate_problem(1, kind, p=9)
    omitted_weights = []
    for criterion, case in (("aic", "default"), ("ebic", "ridge"), ("bic", "rules")):
        options, reference_options = OPTION_CASES[case]
        models = fit_all_models(X, y, criterion, **reference_options)
        for tolerance in (0.5, 0.01):
            average = ps.average_models(X, y, criterion, tolerance=tolerance, top=2, **options)
            omitted_weights.append(assert_matches_enumeration(average, models, tolerance))
    assert max(omitted_weights) > 1e-5


def test_threads_partition_the_models(monkeypatch):
    X, y = generate_problem(2, p=14)
    expected = ps.average_models(X, y, "bic", threads=1)
    monkeypatch.setattr(least_squares, "_MAX_SYNCHRONOUS_NODES", 1)
    average = ps.average_models(X, y, "bic", threads=3)
    assert average.omitted_weight_bound == pytest.approx(expected.omitted_weight_bound, rel=1e-9)
    assert average.omitted_weight_bound > 0
    pd.testing.assert_series_equal(average.coef, expected.coef)
    pd.testing.assert_frame_equal(average.models, expected.models)


def test_formula_with_a_factor_and_hierarchy(cars):
    dummies = pd.get_dummies(cars.origin, drop_first=True).to_numpy(float)
    X = np.column_stack([cars.weight, dummies, cars.noise, dummies * cars[["weight"]].to_numpy()])
    terms, is_allowed = [[0], [1, 2, 3], [4], [5, 6, 7]], lambda s, _: 3 not in s or s[:2] == (0, 1)
    models = fit_all_models(X, cars.mpg, terms=terms, allowed=is_allowed)
    average = ps.average_models("mpg ~ weight + origin + noise + weight:origin", data=cars)
    assert_matches_enumeration(average, models, 0.01)
    coef = compute_weights(models) @ [model.coef for model in models]
    assert average.predict(cars) == pytest.approx(coef[0] + X @ coef[1:])
    assert json.loads(json.dumps(average.to_dict()))["models"][0]["size"] == models[0].size


def test_aliased_coefficients_are_nan_and_constant_terms_have_no_weight():
    X, y = generate_problem(0, p=6)
    X[:, 4], X[:, 5] = X[:, 0], 1.0
    average = ps.average_models(X, y, tolerance=0)
    assert average.coef.isna().tolist() == [True, False, False, False, True, False]
    assert average.inclusion[5] == 0 and average.inclusion[0] == pytest.approx(average.inclusion[4])
    models = fit_all_models(X[:, :5], y)
    coef = compute_weights(models) @ [model.coef for model in models]
    assert average.predict(X) == pytest.approx(coef[0] + X[:, :5] @ coef[1:])


@pytest.mark.parametrize("family", FAMILIES)
def test_glm_average_matches_statsmodels(family):
    X, y, options = generate_glm(family, p=5)
    models = fit_all_models(X, y, "bic", allowed=lambda s, _: 2 in s or 3 not in s, **options)
    options["requires"] = {3: [2]}
    assert assert_matches_enumeration(
        ps.average_models(X, y, "bic", tolerance=0.3, top=1, **options), models, 0.3
    )
    average = ps.average_models(X, y, "bic", tolerance=0, **options)
    assert_matches_enumeration(average, models, 0)
    weights, coef = compute_weights(models), np.array([model.coef for model in models])
    assert [average.intercept, *average.coef] == pytest.approx(weights @ coef, abs=1e-6)
    means = FAMILIES[family].fitted(coef[:, :1] + coef[:, 1:] @ X.T + options["offset"])
    assert average.predict(X, options["offset"]) == pytest.approx(weights @ means, rel=1e-5)


def test_separating_coefficient_is_nan():
    X, y, _ = generate_glm("binomial")
    X[:, 3] = y * (np.arange(len(y)) < 20)
    average = ps.average_models(X, y, family="binomial")
    assert average.coef.isna().tolist() == [False, False, False, True]
    assert average.predict(X)[X[:, 3] == 1].min() > 0.9


def test_stopped_run_reports_a_valid_bound():
    X, y = generate_problem(0, n=200, p=16)
    with pytest.warns(RuntimeWarning, match="time limit.* may have up to"):
        stopped = ps.average_models(X, y, tolerance=1e-9, time_limit=0)
    exact = ps.average_models(X, y, tolerance=0)
    omitted = 1 - exact.models["weight"][0] / stopped.models["weight"][0]
    assert stopped.status == "time_limit" and 1e-9 < omitted <= stopped.omitted_weight_bound


def test_invalid_arguments_are_named():
    X, y = generate_problem(0)
    with pytest.raises(ValueError, match="tolerance must be"):
        ps.average_models(X, y, tolerance=1)
    with pytest.raises(ValueError, match="fits the response exactly"):
        ps.average_models(X, X[:, 0])
    with pytest.raises(ValueError, match="limit for averaging is 300"):
        ps.average_models(np.tile(X, 40), y, ridge=1.0)


def test_fewer_models_than_top_end_the_search():
    X, y = generate_problem(0, n=500, p=8)
    options = {"include": [0, 1], "groups": [[2, 3, 4, 5]], "max_size": 3}
    for tolerance in (0, 0.01):
        assert len(ps.average_models(X, y, tolerance=tolerance, **options).models) == 3


def test_batched_glm_fits_equal_single_fits(monkeypatch):
    X, y, options = generate_glm("poisson", p=6)
    options |= {"ridge": 0.2, "intercept": False, "weights": np.linspace(1, 2, len(y)), "top": 64}
    batched = ps.average_models(X, y, **options)
    monkeypatch.setattr(batch_fitter, "_MAX_ITERATIONS", 0)
    pd.testing.assert_frame_equal(batched.models, ps.average_models(X, y, **options).models)
