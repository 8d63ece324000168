"""Logistic and Poisson fits against statsmodels, their inputs, and separation."""

import itertools

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import statsmodels.api as sm

import pyomo_subset as ps
from pyomo_subset.problem.glm.design import create_glm_design
from pyomo_subset.problem.glm.duality import NeighborBounds
from pyomo_subset.problem.problem import load_inputs

STATSMODELS_FAMILIES = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}


def fit_all_columns(X, y, family, **options):
    names = X.columns.tolist() if isinstance(X, pd.DataFrame) else range(X.shape[1])
    reserved_names = [value for value in (y, *options.values()) if isinstance(value, str)]
    names = [name for name in names if name not in reserved_names]
    return ps.stepwise(X, y, family=family, include=names, **options)


def make_data(family, seed=0, row_count=120):
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(row_count, 3)), rng.normal(0, 0.5, row_count)
    eta = X @ [0.8, -0.5, 0.0] + offset
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.binomial(1, 1 / (1 + np.exp(-eta)))
    return X, y, offset, rng.uniform(0.5, 3, row_count)


@pytest.mark.parametrize("family", STATSMODELS_FAMILIES)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("has_repeated_rows", [False, True])
def test_fit_agrees_with_statsmodels(family, intercept, has_repeated_rows):
    X, y, offset, weights = make_data(family)
    if has_repeated_rows:
        X, offset = np.sign(X), np.sign(offset)
    scales = np.array([1e-6, 1.0, 1e7])
    fit = fit_all_columns(
        X * scales, y, family, offset=offset, weights=weights, intercept=intercept
    )
    matrix, distribution = sm.add_constant(X) if intercept else X, STATSMODELS_FAMILIES[family]
    expected = sm.GLM(y, matrix, distribution, offset=offset, var_weights=weights).fit(tol=1e-12)
    coefficients = [*[fit.intercept] * intercept, *(fit.coef * scales)]
    assert coefficients == pytest.approx(expected.params, rel=1e-7)
    assert (fit.deviance, fit.value) == pytest.approx((expected.deviance, expected.deviance + 6))
    assert fit.predict(X * scales, offset) == pytest.approx(expected.fittedvalues)
    assert not intercept or fit.null_deviance == pytest.approx(expected.null_deviance)
    assert fit.separating_terms == []


def test_binomial_responses_are_equivalent():
    X, y, *_ = make_data("binomial")
    expected = fit_all_columns(X, y, "binomial")
    labels = np.where(y, "yes", "no")
    for response in (
        y == 1,
        labels,
        np.where(y, "Yes", "no"),
        2 * y - 1,
        y + 1,
        pd.Categorical(labels, ["no", "?", "yes"]),
    ):
        assert fit_all_columns(X, response, "binomial").coef.tolist() == expected.coef.tolist()
    table = pd.DataFrame(X, columns=list("abc")).assign(sick=labels)
    fit = ps.stepwise("sick ~ a + b + c", table, family="binomial", include=list("abc"))
    assert fit.coef.tolist() == pytest.approx(expected.coef.tolist())
    assert fit.facts()["Response"] == "sick is yes, against no"


def test_proportions_with_counts_match_their_trials():
    X, y, *_ = make_data("binomial")
    trials = pd.DataFrame(np.sign(X), columns=list("abc")).assign(y=y)
    cells = trials.groupby(list("abc")).y.agg(share="mean", count="size").reset_index()
    fit = fit_all_columns(cells, "share", "binomial", weights="count")
    assert fit.coef.tolist() == pytest.approx(
        fit_all_columns(trials, "y", "binomial").coef.tolist()
    )
    counts = np.column_stack([cells.share, 1 - cells.share]) * cells[["count"]].to_numpy()
    expected = sm.GLM(counts, sm.add_constant(cells[list("abc")]), sm.families.Binomial()).fit()
    assert fit.deviance == pytest.approx(expected.deviance)


def test_offset_column_is_read_from_new_rows():
    X, y, offset, _ = make_data("poisson")
    table = pd.DataFrame(X, columns=list("abc")).assign(y=y, exposure=offset)
    fit = fit_all_columns(table, "y", "poisson", offset="exposure")
    by_vector = fit_all_columns(X, y, "poisson", offset=offset)
    assert fit.predict(table) == pytest.approx(by_vector.predict(X, offset))
    model = pyo.ConcreteModel()
    model.a = pyo.Var(initialize=X[0, 0])
    point = {**table.iloc[0], "a": model.a}
    assert pyo.value(fit.expression(point)) == pytest.approx(fit.predict(table)[0])
    with pytest.raises(ValueError, match="lacks the offset column 'exposure'"):
        fit.predict(table[list("abc")])
    with pytest.raises(ValueError, match="pass offset"):
        by_vector.predict(X)


@pytest.mark.parametrize("family", STATSMODELS_FAMILIES)
def test_separating_level_has_the_infimum_and_no_finite_coefficient(family):
    X, y, *_ = make_data(family)
    is_rare = np.arange(len(y)) < 9
    table = pd.DataFrame({"x": X[:, 0], "rare": is_rare, "y": np.where(is_rare, 0, y)})
    fit = fit_all_columns(table, "y", family)
    rest = sm.GLM(y[9:], sm.add_constant(X[9:, 0]), STATSMODELS_FAMILIES[family]).fit(tol=1e-12)
    assert (fit.separating_terms, fit.aliased) == (["rare"], [])
    assert [fit.intercept, *fit.coef] == pytest.approx([*rest.params, -np.inf])
    assert fit.deviance == pytest.approx(rest.deviance, abs=1e-7)
    assert fit.predict(table) == pytest.approx([0] * 9 + [*rest.fittedvalues], abs=0, rel=1e-6)
    assert "by 'rare'" in fit.facts()["Separation"]
    assert np.isfinite(fit_all_columns(table, "y", family, ridge=0.1).coef).all()


@pytest.mark.parametrize("row_count", [20, 3000])
def test_complete_separation_has_no_deviance(row_count):
    X = make_data("binomial", row_count=row_count)[0]
    y = X @ [1.0, 2.0, 0.0] > 0.3
    fit = fit_all_columns(X, y, "binomial")
    assert fit.deviance < 1e-7
    assert fit.coef.isna().all()
    assert str(fit).count("not finite") == 4
    with pytest.warns(RuntimeWarning, match="widest margin"):
        assert (fit.predict(X) == y).all()


def test_extreme_rows_are_not_separation():
    X, y, *_ = make_data("binomial")
    X[:2, 0], y[:2] = [90.0, -70.0], [1, 0]
    fit = fit_all_columns(X, y, "binomial")
    assert fit.separation is None
    assert np.isfinite(fit.coef).all()


@pytest.mark.parametrize(("family", "value"), [("binomial", 0), ("binomial", 1), ("poisson", 0)])
def test_constant_response_needs_an_infinite_intercept(family, value):
    X = make_data(family)[0]
    fit = ps.stepwise(X, np.full(len(X), value), family=family)
    assert (fit.selected, fit.intercept) == ([], np.inf if value else -np.inf)
    assert fit.value == pytest.approx(0, abs=1e-8)
    assert (fit.predict(X) == value).all()


def test_two_valued_response_without_a_family_names_the_option():
    X, y, *_ = make_data("binomial")
    assert "family='binomial'" in ps.stepwise(X, y).summary()
    assert "family" not in ps.stepwise(X, y + X[:, 0]).summary()
    with pytest.raises(ValueError, match="Set family='binomial'"):
        ps.stepwise(X, np.where(y, "yes", "no"))


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2, 1], {"family": "binomial"}, "is 2 in row 2.*trial counts as weights"),
        ([0, 2, 2, 0], {"family": "binomial", "weights": [2, 2, 3, 3]}, "is 2 in row 1"),
        (["no", "No", "yes", "no"], {"family": "binomial"}, "'No', 'no', 'yes'.*one spelling"),
        ([0, -1, 2, 1], {"family": "poisson"}, "is -1 in row 1.*never negative"),
        ([0, 1, 2, 1], {"family": "poison"}, "poisson"),
        ([0, 1, 2, 1], {"family": "poisson", "offset": [1, 1, 500, 1]}, "500 in row 2.*logarithm"),
        ([0, 1, 2, 1], {"offset": [1, 1, 1, 1]}, "offset needs family"),
        ([0, 1, 2, 1], {"family": "poisson", "criterion": "cp"}, "least squares only"),
    ],
)
def test_invalid_input_names_the_value_and_the_remedy(y, options, message):
    with pytest.raises(ValueError, match=message):
        ps.stepwise(np.arange(4.0), y, **options)


def test_trimming_refuses_a_family():
    with pytest.raises(ValueError, match="family is not supported in a trimmed"):
        ps.sparse_lts(*make_data("poisson")[:2], family="poisson")


@pytest.mark.parametrize("family", STATSMODELS_FAMILIES)
@pytest.mark.parametrize("start", ["empty", "full"])
def test_stepwise_ends_at_a_local_optimum(family, start):
    X, y, *_ = make_data(family)
    X = np.column_stack([X, X[:, 0] + np.random.default_rng(1).normal(size=len(X))])

    def compute_aic(columns):
        matrix = np.column_stack([np.ones(len(X)), X[:, sorted(columns)]])
        return sm.GLM(y, matrix, STATSMODELS_FAMILIES[family]).fit().deviance + 2 * len(columns)

    fit = ps.stepwise(X, y, start=start, family=family)
    assert fit.value == pytest.approx(compute_aic(fit.selected))
    assert all(fit.value < compute_aic({*fit.selected} ^ {column}) for column in range(4))


@pytest.mark.parametrize("family", STATSMODELS_FAMILIES)
@pytest.mark.parametrize("ridge", [0.0, 0.1])
@pytest.mark.parametrize("distance", [1.0, 1e-9])
def test_neighbor_bounds_are_valid_and_tight_for_noise(family, ridge, distance):
    X, y, offset, weights = make_data(family)
    X = np.column_stack([X, X[:, 0] + distance * np.random.default_rng(1).normal(size=len(y))])
    options = {"family": family, "offset": offset, "weights": weights}
    design = create_glm_design(load_inputs(X, y, options)[0], ridge)
    for columns, neighbor in itertools.permutations(([0], [0, 1], [0, 1, 2], [0, 1, 3]), 2):
        fit = design.refit_coefficients(np.array(columns))
        bound = NeighborBounds(design, np.array(columns), fit).compute_bound(np.array(neighbor))
        rss = design.refit_coefficients(np.array(neighbor)).rss
        assert bound <= rss
        assert bound > rss - 0.1 or (columns, neighbor) != ([0, 1], [0, 1, 2])
