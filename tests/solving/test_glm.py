"""Logistic and Poisson Blocks on every backend, against enumeration with SciPy refits."""

import functools
import math
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import statsmodels.api as sm
from pyomo.gdp import Disjunction
from scipy import optimize, special

import pyomo_subset as ps
from pyomo_subset.formulations.big_m import compute_coefficient_bounds
from pyomo_subset.solving import UnsupportedModelError, export
from pyomo_subset.solving.reformulation.disjunctive.bounds import create_verifier, read_model
from tests.solving.support import SOLVERS, build_loss_model, create_direct_solver, list_subsets

FAMILIES = ["binomial", "poisson"]
COLUMN_COUNT = 5
PRICES = np.array([4.0, 1.0, 3.0, 0.5, 2.0])
UNBOUNDED = ((None, None),) * COLUMN_COUNT
SIGNS = ((0, 0.4), (0, None), (0, None), (None, 0), (0, None))


@functools.cache
def make_data(family, row_count=60):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(row_count, COLUMN_COUNT)) + 0.5 * rng.normal(size=(row_count, 1))
    offset, weights = rng.normal(0, 0.3, row_count), rng.integers(1, 4, row_count).astype(float)
    eta = X @ [1.0, -0.8, 0.5, 0.0, 0.2] + offset
    y = (
        rng.binomial(1, special.expit(eta))
        if family == "binomial"
        else rng.poisson(np.exp(eta / 2))
    )
    return X + 2, y.astype(float), {"family": family, "weights": weights, "offset": offset}


def compute_deviance(family, y, eta, weights):
    """Return the deviance and its derivative in `eta`."""
    mean = special.expit(eta) if family == "binomial" else np.exp(eta)
    terms = special.kl_div(y, mean) + (
        special.kl_div(1 - y, 1 - mean) if family == "binomial" else 0
    )
    return 2 * weights @ terms, 2 * weights * (mean - y)


@functools.cache
def enumerate_deviances(family, limits=UNBOUNDED, max_link=None, ridge=0.0):
    """Return each subset's least deviance; `max_link` limits the first row's linear predictor."""
    X, y, options = make_data(family)
    weights, deviances = options["weights"], {}
    X = X - np.average(X, axis=0, weights=weights)
    for subset in list_subsets(COLUMN_COUNT):
        A = np.column_stack([np.ones(len(y)), X[:, subset]])
        ridge_weights = ridge * np.append(0, weights @ X[:, subset] ** 2)

        def evaluate(b, A=A, ridge_weights=ridge_weights):
            value, slopes = compute_deviance(family, y, A @ b + options["offset"], weights)
            return (value + ridge_weights @ b**2) / 100, (slopes @ A + 2 * ridge_weights * b) / 100

        result = optimize.minimize(
            evaluate,
            np.zeros(A.shape[1]),
            jac=True,
            method="SLSQP",
            bounds=[(None, None), *(limits[j] for j in subset)],
            constraints=[] if max_link is None else optimize.LinearConstraint(A[:1], ub=max_link),
            options={"ftol": 1e-14},
        )
        deviances[subset] = 100 * result.fun
    return deviances


def compute_price(subset):
    return PRICES[list(subset)].sum()


def build_model(family, **options):
    X, y, shared = make_data(family)
    model = build_loss_model(ps.criterion_block(X, y, **shared, **options))
    model.price = pyo.Expression(expr=sum(PRICES[j] * z for j, z in model.reg.selected.items()))
    return model


def find_least_aic(deviances, compute_cost=lambda subset: 0.0):
    return min((d + 2 * len(s) + compute_cost(s), s) for s, d in deviances.items())


def add_budget(model, family):
    model.budget = pyo.Constraint(expr=model.price <= 4.5)
    deviances = enumerate_deviances(family)
    return find_least_aic({s: d for s, d in deviances.items() if compute_price(s) <= 4.5})


def add_prices(model, family):
    model.objective.set_value(2 * model.reg.criterion + 8 * model.price + 1)
    value, subset = find_least_aic(enumerate_deviances(family), lambda s: 4 * compute_price(s))
    return 2 * value + 1, subset


def add_signs(model, family):
    for variable, limits in zip(model.reg.coef.values(), SIGNS, strict=True):
        variable.bounds = limits
    return find_least_aic(enumerate_deviances(family, SIGNS))


def add_shared_price(model, family):
    model.is_open = pyo.Var(domain=pyo.Binary)
    model.link = pyo.Constraint([1, 2], rule=lambda m, j: m.reg.selected[j] <= m.is_open)
    model.objective.set_value(model.reg.deviance + model.price + 5 * model.is_open)
    deviances = enumerate_deviances(family).items()
    return min((d + compute_price(s) + 5 * bool({1, 2} & set(s)), s) for s, d in deviances)


def add_deviance_limit(model, family):
    deviances = enumerate_deviances(family)
    limit = min(deviances.values()) + 12
    model.limit = pyo.Constraint(expr=model.reg.rss <= limit)
    model.objective.set_value(model.price)
    return min((compute_price(s), s) for s, d in deviances.items() if d <= limit)


def add_prediction_limit(model, family):
    link = model.reg.predict_link(make_data(family)[0][0], offset=0)
    model.limit = pyo.Constraint(expr=link <= -1.5)
    return find_least_aic(enumerate_deviances(family, max_link=-1.5))


SCENARIOS = [
    add_budget,
    add_prices,
    add_signs,
    add_shared_price,
    add_deviance_limit,
    add_prediction_limit,
]


def assert_optimum(model, result, expected):
    fit = ps.read_fit(model.reg, result)
    assert (fit.status, tuple(fit.selected), type(fit).__name__) == (
        "optimal",
        expected[1],
        "GLMFit",
    )
    value = pyo.value(model.objective) if fit.bound is None else fit.value
    assert value == pytest.approx(expected[0], abs=2e-4)
    return fit


@pytest.mark.parametrize("solver", [None, *SOLVERS])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_embedded_models_match_enumeration(scenario, solver):
    # Each scenario, and each solver, meets both families.
    family = FAMILIES[(len(scenario.__name__) + len(str(solver))) % 2]
    expected = scenario(model := build_model(family), family)
    assert expected != find_least_aic(enumerate_deviances(family))
    result = ps.solve(model, solver, threads=1)
    fit = assert_optimum(model, result, expected)
    assert pyo.value(model.reg.deviance) == pytest.approx(fit.deviance)
    assert result.trace.bound.max() <= result.objective + 1e-4
    assert (result.solver, result.fallback_reason) == (solver or "subset_bnb", None)


@pytest.mark.parametrize(("family", "scenario"), [("binomial", add_budget), ("poisson", add_signs)])
def test_plain_scip_solves_a_copy_of_the_block_as_built(family, scenario):
    expected = scenario(model := build_model(family), family)
    model = pickle.loads(pickle.dumps(model.clone()))
    assert_optimum(model, create_direct_solver("scip").solve(model), expected)


@pytest.mark.parametrize("solver", [None, "scip", "highs"])
def test_ridge_is_in_the_criterion_and_not_in_the_deviance(solver):
    model = build_model("binomial", ridge=0.05)
    model.objective.set_value(model.reg.criterion + model.price)
    expected = find_least_aic(enumerate_deviances("binomial", ridge=0.05), compute_price)
    fit = assert_optimum(model, ps.solve(model, solver), expected)
    X, y, options = make_data("binomial")
    eta = fit.predict_link(X, options["offset"])
    deviance = compute_deviance("binomial", y, eta, options["weights"])[0]
    assert (fit.deviance, pyo.value(model.reg.deviance)) == pytest.approx((deviance, deviance))
    model.objective.set_value(model.reg.deviance)
    with pytest.raises(UnsupportedModelError, match="penalized_rss"):
        ps.solve(model, solver)


@pytest.mark.parametrize("family", FAMILIES)
def test_proven_bounds_contain_every_fit_within_the_level(family):
    (handler,) = create_verifier(read_model(build_model(family))).handlers
    deviances = enumerate_deviances(family)
    level = np.median(list(deviances.values()))
    scaled = handler.scale_level_set(level)
    lower, upper = compute_coefficient_bounds(scaled, level - scaled.r0)
    X, y, options = make_data(family)
    full_fit = handler.fit_assignment(np.ones(COLUMN_COUNT, dtype=bool)).fit
    center = np.append(full_fit.coef, full_fit.intercept)

    def compute_excess(step, direction):
        point = center + step * direction
        eta = X @ point[:-1] + point[-1] + options["offset"]
        return compute_deviance(family, y, eta, options["weights"])[0] - level

    rng = np.random.default_rng(0)
    for direction in rng.normal(size=(100, COLUMN_COUNT + 1)):
        direction[-1] -= X.mean(axis=0) @ direction[:-1]
        step = optimize.brentq(compute_excess, 0, 3, args=(direction,))
        point = center + step * direction
        slopes = scaled.compute_slopes(point[:-1], point[-1])
        assert scaled.r0 + np.sum((scaled.r - scaled.R @ slopes) ** 2) <= level
        assert ((lower <= slopes) & (slopes <= upper)).all()


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("options", [{}, {"strengthen": False}, {"size": 3}])
def test_best_subset_on_a_solver_takes_dependent_factors(options):
    X, y, _ = make_data("poisson")
    table = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(
        level=np.array(list("uvw"))[np.digitize(X[:, 2], [1.5, 2.5])], total=X[:, 0] + X[:, 1]
    )
    columns = [table[["a"]], table[["b"]], pd.get_dummies(table.level), table[["total"]]]
    values = []
    for subset in list_subsets(4):
        A = np.column_stack([np.ones(len(y)), *(columns[j] for j in subset)]).astype(float)
        if (size := np.linalg.matrix_rank(A) - 1) == options.get("size", size):
            values.append(sm.GLM(y, A, sm.families.Poisson()).fit().deviance + 2 * size)
    fit = ps.best_subset(table, y, family="poisson", solver="highs", **options)
    assert (fit.status, fit.solver, fit.formulation) == ("optimal", "highs", "outer")
    assert fit.value == pytest.approx(min(values), abs=1e-6)


def test_scip_takes_tangents_on_many_rows_and_a_big_m_keeps_its_rounds():
    X, y, options = make_data("binomial", row_count=150)
    fit = ps.best_subset(X, y, solver="scip", big_m=100, **options)
    assert (fit.status, fit.formulation) == ("optimal", "outer")
    assert fit.value == pytest.approx(ps.best_subset(X, y, **options).value)


def test_mutable_size_is_swept_with_warm_starts():
    X, y, options = make_data("binomial")
    model = pyo.ConcreteModel()
    model.k = pyo.Param(initialize=1, mutable=True)
    model.reg = ps.FixedSizeBlock(X=X, y=y, size=model.k, **options)
    model.objective = pyo.Objective(expr=model.reg.loss)
    for size in (1, 3):
        model.k.set_value(size)
        deviances = {s: d for s, d in enumerate_deviances("binomial").items() if len(s) == size}
        result = ps.solve(model, "highs", warmstart=True)
        fit = assert_optimum(model, result, find_least_aic(deviances))
        assert pyo.value(model.reg.criterion) == pytest.approx(fit.value)
        assert pyo.value(model.objective) == pytest.approx(result.objective)


@pytest.mark.parametrize("solver", [None, "highs"])
def test_least_squares_block_shares_its_support_with_a_family(solver):
    model, (X, *_) = build_model("poisson"), make_data("poisson")
    response = X[:, 3] + np.random.default_rng(0).normal(size=len(X))
    model.linear = ps.criterion_block(X, response, variance=1.0)
    model.same = pyo.Constraint(
        range(5), rule=lambda m, j: m.reg.selected[j] == m.linear.selected[j]
    )
    model.objective.set_value(model.reg.criterion + model.linear.criterion)

    def compute_linear_criterion(subset):
        A = np.column_stack([np.ones(len(X)), X[:, subset]])
        return sm.OLS(response, A).fit().ssr + 2 * len(subset)

    result = ps.solve(model, solver)
    expected = find_least_aic(enumerate_deviances("poisson"), compute_linear_criterion)
    assert_optimum(model, result, expected)
    assert solver or "has a family, and the model has other Blocks" in result.fallback_reason


def test_disjunction_chooses_between_a_limit_and_a_fee():
    model = build_model("binomial")
    model.fee = pyo.Var(bounds=(0, 80))
    link = model.reg.predict_link(make_data("binomial")[0][0], offset=0)
    model.choice = Disjunction(expr=[[link <= -1.5], [model.fee >= 80]])
    model.objective.set_value(model.reg.criterion + model.fee)
    for term, value in [(0, 1), (3, 0), (4, 0)]:
        model.reg.selected[term].fix(value)
    deviances = enumerate_deviances("binomial", max_link=-1.5)
    expected = find_least_aic({s: deviances[s] for s in [(0,), (0, 1), (0, 2), (0, 1, 2)]})
    assert expected[0] < find_least_aic(enumerate_deviances("binomial"))[0] + 80
    assert_optimum(model, ps.solve(model, "highs"), expected)


def test_dual_is_the_derivative_of_the_optimal_value():
    model = build_model("poisson")
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    model.limit = pyo.Constraint(expr=model.reg.coef[0] <= 0.2)
    subset = tuple(ps.read_fit(model.reg, ps.solve(model)).selected)
    first, second = (
        enumerate_deviances("poisson", ((None, limit), *UNBOUNDED[1:]))[subset]
        for limit in (0.199, 0.201)
    )
    assert model.dual[model.limit] == pytest.approx((second - first) / 0.002, rel=1e-3)


def test_node_limit_leaves_a_valid_bound_and_conflicts_are_named():
    expected = add_signs(model := build_model("binomial"), "binomial")
    fit = ps.read_fit(model.reg, ps.solve(model, node_limit=1))
    assert (fit.status, fit.nodes) == ("node_limit", 1)
    assert fit.bound < expected[0] <= fit.value + 1e-6
    model.limit = pyo.Constraint(expr=model.reg.deviance <= 1)
    with pytest.raises(ps.InfeasibleError) as error:
        ps.solve(model)
    assert error.value.conflicts == ["limit"]


def test_separation_is_reported_unless_bounds_prevent_it():
    X, y, _ = make_data("binomial")
    is_rare = (y == 1) & (np.arange(len(y)) % 3 == 0)
    model = build_loss_model(
        ps.criterion_block(np.column_stack([X[:, 0], is_rare]), y, family="binomial")
    )
    infimum = sm.GLM(y[~is_rare], sm.add_constant(X[~is_rare, 0]), sm.families.Binomial()).fit()
    model.reg.coef[1].setlb(0)
    for solver in (None, "scip"):
        fit = assert_optimum(model, ps.solve(model, solver), (infimum.deviance + 4, (0, 1)))
        assert (fit.separating_terms, fit.coef[1]) == ([1], math.inf)
    with pytest.raises(UnsupportedModelError, match=r"separated by 1. Set ridge, or bound"):
        ps.solve(model, "highs")
    model.reg.coef[1].setub(5)
    fit = ps.read_fit(model.reg, ps.solve(model, "highs"))
    assert (fit.status, fit.separating_terms, fit.coef[1]) == ("optimal", [], 5)
    model.reg.coef[1].setub(50)
    assert_optimum(model, ps.solve(model, "highs"), (infimum.deviance + 4, (0, 1)))


@pytest.mark.parametrize("family", FAMILIES)
def test_predictions_and_derivatives_match_the_fit(family):
    X, y, options = make_data(family)
    table = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(exposure=options["offset"])
    model = build_loss_model(ps.criterion_block(table, y, family=family, offset="exposure"))
    fit, rows = ps.read_fit(model.reg, ps.solve(model, "highs")), table.head(3)
    slopes = (fit.predict(rows.assign(a=rows.a + 1e-6)) - fit.predict(rows)) / 1e-6
    for expressions, expected in [
        (model.reg.predict(rows), fit.predict(rows)),
        ([model.reg.predict(rows.iloc[1])], fit.predict(rows)[1:2]),
        (model.reg.predict_link(rows, offset=[1, 2, 3]), fit.predict_link(rows, [1, 2, 3])),
        (model.reg.predict_derivative(rows, "a"), slopes),
        (model.reg.predict_link_derivative(rows, "a"), [fit.coef["a"]] * 3),
    ]:
        assert list(map(pyo.value, expressions)) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="no offset column 'exposure'"):
        model.reg.predict(rows[["a", "b"]])


def test_least_squares_tools_refuse_a_family(tmp_path):
    for formulation in ("paper", "conic", "linear"):
        with pytest.raises(ValueError, match="model of least squares"):
            build_model("binomial", formulation=formulation)
    model = build_model("binomial")
    with pytest.raises(ValueError, match="model of least squares"):
        ps.solve(model, "scip", formulation="quadratic")
    with pytest.raises(UnsupportedModelError, match="highs cannot use formulation='log'"):
        ps.solve(model, "highs", formulation="log")
    with pytest.raises(UnsupportedModelError, match="only SCIP takes its deviance"):
        pyo.TransformationFactory("subset.formulate").apply_to(model, solver="highs")
    with pytest.raises(UnsupportedModelError, match=r"Write a \.nl file"):
        export(model, tmp_path / "model.lp")
    assert "reg.coef[0]" in export(model, tmp_path / "model.nl").values()
