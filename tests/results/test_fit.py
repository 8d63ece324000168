"""Residuals, the shared training data, the export to statsmodels, and tables of Fits."""

import copy
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import sparse

import pyomo_subset as ps
from tests.truth import generate_problem

pytestmark = pytest.mark.filterwarnings("ignore::pyomo_subset.DroppedRowsWarning")


def assert_series_close(actual, expected):
    pd.testing.assert_series_equal(actual, expected, check_names=False, atol=1e-7)


def test_weighted_formula_fit_matches_statsmodels_by_row_label(cars):
    cars.index = [f"car {index}" for index in range(len(cars))]
    cars.loc["car 3", "weight"] = np.nan
    fit = ps.best_subset("log(mpg) ~ weight + origin", cars, weights="power")
    expected = smf.wls("np.log(mpg) ~ weight + origin", cars, weights=cars.power).fit()
    assert_series_close(fit.fitted_values, expected.fittedvalues)
    assert_series_close(fit.residuals, expected.resid)
    assert fit.deviance_residuals.to_numpy() == pytest.approx(np.asarray(expected.wresid))
    results = fit.to_statsmodels()
    assert results.params.index.tolist() == ["const", *fit.coef.index]
    assert sorted(results.bse) == pytest.approx(sorted(expected.bse))
    assert_series_close(results.resid, expected.resid)
    restored = pickle.loads(pickle.dumps(fit))
    restored = restored.attach_data("log(mpg) ~ weight + origin", cars, weights="power")
    assert_series_close(restored.residuals, expected.resid)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_glm_fitted_values_are_means(family):
    rng = np.random.default_rng(0)
    X, offset, weights = rng.normal(size=(90, 2)), rng.normal(size=90) / 3, rng.integers(1, 4, 90)
    y = rng.poisson(np.exp(X @ [0.8, -0.6] + offset)).clip(max=1 if family == "binomial" else 99)
    options = {"offset": offset, "weights": weights}
    fit = ps.stepwise(X, y, family=family, variance=2.0, **options)
    reference_family = getattr(sm.families, family.capitalize())()
    expected = sm.GLM(y, sm.add_constant(X), reference_family, offset, var_weights=weights)
    expected = expected.fit(scale=2.0)
    assert fit.fitted_values.to_numpy() == pytest.approx(expected.fittedvalues)
    assert fit.residuals.to_numpy() == pytest.approx(y - expected.fittedvalues)
    assert fit.deviance_residuals.to_numpy() == pytest.approx(expected.resid_deviance)
    assert fit.to_statsmodels().bse.to_numpy() == pytest.approx(expected.bse, rel=1e-4)
    restored = pickle.loads(pickle.dumps(fit)).attach_data(X, y, **options)
    assert_series_close(restored.residuals, fit.residuals)


def test_separated_rows_are_fitted_exactly_and_not_exported():
    fit = ps.stepwise({"a": [0, 0, 0, 0, 1, 1, 1, 1]}, [0, 0, 0, 1, 1, 1, 1, 1], family="binomial")
    assert fit.fitted_values.tolist() == [*[pytest.approx(0.25)] * 4, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="separation by 'a'"):
        fit.to_statsmodels()


def test_trimmed_fit_exports_its_kept_rows(cars):
    cars.loc[[7, 50], "mpg"] += 60
    cars.loc[3, "power"] = np.nan
    fit = ps.sparse_lts(cars[["weight", "power"]], cars.mpg, keep=77, max_size=1)
    expected = smf.ols("mpg ~ weight", cars.drop([3, 7, 50])).fit()
    assert_series_close(fit.to_statsmodels().resid, expected.resid)
    assert_series_close(fit.fitted_values, expected.predict(cars.drop(3)))
    restored = pickle.loads(pickle.dumps(fit))
    assert_series_close(restored.residuals, cars.mpg.drop(3) - fit.fitted_values)
    restored = restored.attach_data(cars[["weight", "power"]], cars.mpg)
    assert_series_close(restored.fitted_values, fit.fitted_values)
    loaded = replace(fit, dataset=None, stored_residuals=None)
    with pytest.raises(ValueError, match="attach_data"):
        _ = loaded.residuals
    loaded = loaded.attach_data(cars[["weight", "power"]], cars.mpg)
    assert_series_close(loaded.residuals, fit.residuals)


def test_statsmodels_summary_says_that_it_ignores_selection():
    X, y = generate_problem(0)
    table = pd.DataFrame(X[:, :3], columns=["const", 1, ("a", "b")])
    results = ps.best_subset(table, y, size=3).to_statsmodels()
    assert results.params.index.tolist() == ["(intercept)", "const", 1, ("a", "b")]
    assert "ignore selection" in str(pickle.loads(pickle.dumps(results)).summary(alpha=0.1))


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_export_is_refused_where_statsmodels_would_differ():
    X, y = generate_problem(0)
    for fit, message in [
        (ps.best_subset(X, y, ridge=0.1), "ridge"),
        (ps.best_subset(X[:, [0, 0, 1]], y, include=[0, 1]), "0, 1 have aliased"),
        (ps.best_subset(X, y, size=0, intercept=False), "no coefficient"),
        (ps.best_subset(X + 1e10, y), "Centre and rescale"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.to_statsmodels()


def test_block_fit_asks_for_its_rows_and_verifies_them():
    X, y = generate_problem(0, p=6)
    model = pyo.ConcreteModel()
    model.reg = ps.fixed_size_block(X[:, :2], y, 2)
    model.reg.coef[0].fix(7.0)
    model.objective = pyo.Objective(expr=model.reg.loss)
    fit = ps.read_fit(model.reg, ps.solve(model))
    with pytest.raises(ValueError, match="attach_data"):
        _ = fit.residuals
    with pytest.raises(ValueError, match="as with a Block"):
        fit.compute_intervals()
    for data, message in [
        ((X, y), "their columns"),
        ((X[1:, :2], y[1:]), "39 complete rows"),
        ((X[:, :2], y[::-1]), "they give rss"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.attach_data(*data)
    fit = fit.attach_data(X[:, :2], y)
    expected = sm.OLS(y - 7 * X[:, 0], sm.add_constant(X[:, 1])).fit()
    assert fit.residuals.to_numpy() == pytest.approx(expected.resid, abs=1e-5)
    with pytest.raises(ValueError, match="constraints"):
        fit.to_statsmodels()


@pytest.mark.parametrize("change", ["value", "sign", "order", "response"])
def test_data_modified_in_place_never_give_wrong_residuals(change):
    X, y = generate_problem(0)
    fit = ps.best_subset(X, y)
    expected, intervals, column = y - fit.predict(X), fit.compute_intervals(), fit.selected[0]
    original = X.copy(), y.copy()
    assert np.shares_memory(fit.dataset.X, X) and np.shares_memory(fit.dataset.y, y)
    if change == "value":
        X[5, column] += 1e-9
    elif change == "sign":
        X[:, column] *= -1
    elif change == "order":
        X[:2], y[:2] = X[1::-1].copy(), y[1::-1].copy()
    else:
        y[5] = 0
    for read_rows in (lambda: fit.residuals, lambda: fit.fitted_values, fit.to_statsmodels):
        with pytest.raises(ValueError, match="modified in place"):
            read_rows()
    assert fit.attach_data(*original).residuals.to_numpy() == pytest.approx(expected)
    pd.testing.assert_frame_equal(fit.compute_intervals(), intervals)


@pytest.mark.parametrize("order", ["C", "F"])
def test_checksums_detect_small_changes_in_every_block(order):
    rng = np.random.default_rng(0)
    X = np.array(rng.normal(size=(9000, 20)), order=order)
    X[0, 18] = 1e30
    fit = ps.stepwise(X, rng.normal(size=9000), include=range(19), max_size=19)
    original = X.copy()
    for rows, values in [
        ([1], np.nextafter(X[1, 18], 9)),
        ([8999], np.nextafter(X[8999, 18], 9)),
        ([1, 2], -X[[1, 2], 18]),
        ([1, 4097], X[[4097, 1], 18]),
    ]:
        X[rows, 18] = values
        with pytest.raises(ValueError, match="Column 18 was modified in place"):
            _ = fit.residuals
        X[:] = original
    X[:, 19] = 0.0
    assert (fit.residuals**2).sum() == pytest.approx(fit.rss)


def test_each_fit_of_a_path_detects_a_change_before_its_first_read():
    X, y = generate_problem(0, n=5000)
    path = ps.subset_path(X, y)
    X *= 2
    for size in sorted(path)[1:]:
        with pytest.raises(ValueError, match="modified in place"):
            _ = path[size].residuals


def test_pickles_and_dicts_omit_the_rows_but_copies_share_them():
    X, y = generate_problem(0, n=5000)
    fit = ps.best_subset(X, y)
    assert len(fit.residuals) == 5000
    assert len(pickle.dumps(fit)) < 10_000 and len(repr(fit.to_dict())) < 2000
    assert copy.copy(fit).dataset is copy.deepcopy(fit).dataset is fit.dataset
    restored = pickle.loads(pickle.dumps(fit))
    pd.testing.assert_frame_equal(restored.compute_intervals(), fit.compute_intervals())


def test_residuals_of_sparse_matrix_read_only_the_selected_columns():
    rng = np.random.default_rng(0)
    indices = rng.integers(500, size=30_000), rng.integers(6000, size=30_000)
    X = sparse.csc_matrix((rng.normal(size=30_000), indices), shape=(500, 6000))
    y = 50 * X[:, 7].toarray()[:, 0] + rng.normal(size=500)
    fit = ps.stepwise(X, y, max_size=1)
    tracemalloc.start()
    try:
        residuals = fit.attach_data(X, y).residuals
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert residuals.to_numpy() == pytest.approx(y - X @ fit.coef.to_numpy() - fit.intercept)
    assert peak_bytes < 8 * 500 * 6000 / 10


def test_compare_fits_aligns_coefficients_and_compares_only_like_values(cars):
    cars = cars.rename(columns={"weight": "size"})
    small, large = (ps.best_subset(cars, "mpg", "bic", size=size) for size in (1, 4))
    table = ps.compare_fits({"small": small, "large": large})
    for name, fit in (("small", small), ("large", large)):
        coef = table.loc["coef"][name]
        assert coef.tolist() == [fit.intercept, *fit.coef[coef.index[1:]]]
        assert table.loc[("fit", "size"), name] == fit.size
    assert table.loc[("fit", "delta")].tolist() == [small.value - large.value, 0]
    for other in (ps.best_subset(cars, "mpg", "aic"), ps.best_subset(cars, "power", "bic")):
        assert ps.compare_fits([small, other]).loc[("fit", "delta")].isna().all()
    with pytest.raises(TypeError, match="list or dict of Fits"):
        ps.compare_fits(small)


def test_names_stay_text_in_html(cars):
    name = "<script>$a$</script>"
    fit = ps.best_subset(cars.rename(columns={"weight": name}), "mpg", "bic")
    for view in (fit, fit.compute_intervals(), ps.compare_fits({name: fit})):
        html = view._repr_html_()
        assert "<script>" not in html and "&lt;script&gt;$a$" in html
        assert html.startswith('<div class="tex2jax_ignore mathjax_ignore">')
