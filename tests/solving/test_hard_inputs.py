"""Inputs on which the published model, or a solver's defaults, give wrong answers."""

import math

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.study import read_linereg
from tests.solving.support import (
    CPLEX,
    GUROBI,
    SOLVERS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    create_direct_solver,
    list_subsets,
    select_solver_share,
    solve_and_read_fit,
)
from tests.truth import enumerate_ranked_subsets

pytestmark = pytest.mark.filterwarnings("error")


def generate_perturbed_data(seed, perturbation):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((40, 8)) + rng.standard_normal((40, 1))
    sigma = {"low_noise": 1.5e-3, "very_low_noise": 1.5e-5}.get(perturbation, 1.0)
    y = X[:, :3] @ [1, -0.7, 0.4] + sigma * rng.standard_normal(40)
    if perturbation == "scales":
        X = X * np.logspace(-4, 6, 8)
    if perturbation.startswith("duplicate"):
        direction = rng.standard_normal(40)
        X[:, 7], y = (
            X[:, 6] + float(perturbation.removeprefix("duplicate")) * direction,
            y + direction,
        )
    if perturbation == "dependent":
        X[:, 7], X[:, 6] = X[:, 0], X[:, 1] + X[:, 2]
    return X, y * (float(perturbation[1:]) if perturbation.startswith("y") else 1.0)


PERTURBATIONS = [
    *("none", "scales", "y1e6", "y1e-3", "y1e-6", "low_noise", "very_low_noise"),
    *("duplicate1e-2", "duplicate1e-5", "dependent"),
]


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_perturbed_data_matches_enumeration(solver, perturbation):
    # Every solver runs once without the strengthening, and once with it.
    for seed in [0, *select_solver_share([1, 2], solver, 2, PERTURBATIONS.index(perturbation))]:
        X, y = generate_perturbed_data(seed, perturbation)
        fit = ps.best_subset(X, y, solver=solver, threads=1, strengthen=seed > 0)
        assert fit.status == "optimal"
        assert fit.value == pytest.approx(enumerate_ranked_subsets(X, y)[0][0], abs=1e-4)


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
@pytest.mark.parametrize("solver", ["scip", GUROBI, CPLEX])
def test_default_block_in_direct_solve(solver, perturbation):
    X, y = generate_perturbed_data(0, perturbation)
    model = build_loss_model(ps.criterion_block(X, y))
    # Slopes of 1e5 standard errors exceed some solvers' tolerances; verification must detect that.
    may_fail = perturbation in ("very_low_noise", "duplicate1e-5")
    # SCIP does not finish those. Its limit is on CPU time, which does not depend on the load.
    is_scip = solver == "scip"
    results = create_direct_solver(solver).solve(
        model,
        timelimit=1 if may_fail and is_scip else 60,
        options={"timing/clocktype": 1} if is_scip else {},
    )
    fit = ps.read_fit(model.reg, results)
    is_correct = fit.value == pytest.approx(enumerate_ranked_subsets(X, y)[0][0], abs=1e-4)
    assert is_correct or (may_fail and fit.status != "optimal")
    assert fit.status == "optimal" or perturbation != "none"


@pytest.fixture(scope="module")
def million_row_case():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1_000_000, 8))
    y = X @ (0.002 * rng.standard_normal(8)) + rng.standard_normal(len(X))
    table = np.column_stack([X, y])
    factor = np.linalg.qr(table - table.mean(axis=0), mode="r")

    def compute_value(subset):
        residual_norm = np.linalg.qr(factor[:, [*subset, 8]], mode="r")[-1, -1]
        return compute_aic(residual_norm**2, len(subset), len(y))

    return build_loss_model(ps.criterion_block(X, y)), list(min(list_subsets(8), key=compute_value))


@pytest.mark.parametrize("solver", ["scip", GUROBI, CPLEX])
def test_million_rows_in_direct_solve(million_row_case, solver):
    model = million_row_case[0].clone()
    assert (
        ps.read_fit(model.reg, create_direct_solver(solver).solve(model)).selected
        == million_row_case[1]
    )


@pytest.mark.parametrize("strengthen", [True, False])
@pytest.mark.parametrize("solver", SOLVERS)
def test_million_rows_through_solve(million_row_case, solver, strengthen):
    fit = solve_and_read_fit(million_row_case[0].clone(), solver, strengthen=strengthen)
    assert (fit.selected, fit.status) == (million_row_case[1], "optimal")


@pytest.mark.parametrize("solver", ["scip", GUROBI])
def test_excessive_big_m_is_detected(solver):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 10))
    y = X.sum(axis=1) + rng.standard_normal(30)
    model = build_loss_model(ps.fixed_size_block(X, y, 3, formulation="paper", big_m=1e7))
    expected = min(value for value, size, _ in enumerate_ranked_subsets(X, y) if size == 3)
    fit = ps.read_fit(model.reg, create_direct_solver(solver).solve(model))
    assert fit.status == "feasible" or fit.value == pytest.approx(expected)
    assert np.count_nonzero(fit.coef) == 3
    with pytest.warns(UserWarning, match="not proved optimal"):
        fit = solve_and_read_fit(
            model, solver, solver_options={"scip": {"numerics/feastol": 1e-5}}.get(solver)
        )
    assert fit.status == "feasible"
    assert fit.bound is None or fit.bound <= expected


def generate_cancelling_columns():
    rng = np.random.default_rng(0)
    u, v, a, b, c = rng.standard_normal((5, 50))
    table = np.column_stack([u, u + 0.001 * v, v + 0.5 * a, b, v + 0.01 * c])
    table = (table - table.mean(axis=0)) / table.std(axis=0)
    return table[:, :4], table[:, 4]


@pytest.mark.parametrize("solver", SOLVERS)
def test_large_cancelling_slopes(solver):
    fit = solve_and_read_fit(
        build_loss_model(ps.fixed_size_block(*generate_cancelling_columns(), 2)), solver
    )
    assert (fit.selected, fit.status) == ([0, 1], "optimal")
    assert fit.coef[1] > 500 > -500 > fit.coef[0]


def test_big_m_that_cuts_off_optimum_is_not_reported_optimal():
    model = build_loss_model(
        ps.fixed_size_block(*generate_cancelling_columns(), 2, formulation="paper", big_m=10)
    )
    assert ps.read_fit(model.reg, create_direct_solver("scip").solve(model)).status == "feasible"
    with pytest.warns(UserWarning, match="big_m=10"):
        assert solve_and_read_fit(model, "scip").status == "feasible"


@pytest.mark.parametrize("solver", SOLVERS)
def test_exact_fits_give_the_smallest_exact_model(solver):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((20, 6))
    X[:, 5] = X[:, 0] + X[:, 1] + X[:, 2]
    powers = np.vander(np.arange(21.0), 7, increasing=True)[:, 1:]
    cases = [
        (X, 2 * X[:, 1], [1]),
        (X, X[:, 3] + X[:, 5], [3, 5]),
        (X, np.full(20, 3.0), []),
        (powers, 1 + powers[:, :5].sum(axis=1), [0, 1, 2, 3, 4]),
    ]
    for columns, y, expected in cases:
        fit = ps.best_subset(columns, y, solver=solver)
        assert (fit.selected, fit.value, fit.gap, fit.status) == (expected, -math.inf, 0, "optimal")


def test_criterion_block_rejects_exact_fit():
    X = np.random.default_rng(1).standard_normal((20, 4))
    with pytest.raises(ValueError, match=r"fitted exactly by 1.*best_subset"):
        ps.criterion_block(X, 2 * X[:, 1])
    model = build_loss_model(ps.fixed_size_block(X, 2 * X[:, 1] - X[:, 3], 2))
    for results in (
        lambda: ps.solve(model, "highs"),
        lambda: create_direct_solver("scip").solve(model),
    ):
        fit = ps.read_fit(model.reg, results())
        assert (fit.selected, fit.value, fit.status) == ([1, 3], -math.inf, "optimal")


@pytest.mark.parametrize("solver", SOLVERS)
def test_few_rows(solver):
    rng = np.random.default_rng(2)
    X, y = rng.standard_normal((12, 11)), rng.standard_normal(12)
    fit = ps.best_subset(X[:9, :8], y[:9], "aicc", solver=solver, threads=1)
    assert fit.value == pytest.approx(
        enumerate_ranked_subsets(X[:9, :8], y[:9], "aicc")[0][0], abs=1e-4
    )
    assert fit.status == "optimal"
    fit = ps.best_subset(X[:8, :10], y[:8], max_size=2, solver=solver, threads=1)
    expected = enumerate_ranked_subsets(X[:8, :10], y[:8], allowed=lambda _, size: size <= 2)[0]
    assert (fit.selected, fit.status) == (list(expected[2]), "optimal")


@pytest.mark.parametrize("solver", SOLVERS)
def test_coefficient_bounds_hold_in_original_units(solver):
    rng = np.random.default_rng(3)
    Z = rng.standard_normal((40, 3))
    y, scales = Z @ [1.0, 0.5, -1.0] + 0.3 * rng.standard_normal(40), np.array([1e-6, 1, 1e6])
    model = build_loss_model(ps.criterion_block(Z * scales, y + 1e8))
    model.reg.coef[0].setub(0.5e6)
    model.reg.intercept.setlb(1e8 + 0.4)
    fit = solve_and_read_fit(model, solver)
    inequalities = [([1, 0, 0, 0], 0.5), ([0, 0, 0, -1], -0.4)]
    expected = min(
        compute_aic(compute_constrained_rss(Z, y, s, inequalities), len(s), 40)
        for s in list_subsets(3)
    )
    assert (fit.status, fit.least_squares) == ("optimal", False)
    assert fit.value == pytest.approx(expected, abs=1e-4)
    assert fit.coef[0] <= 0.5e6
    assert fit.intercept >= 1e8 + 0.4


def build_large_scale_sign_model(as_constraint):
    rng = np.random.default_rng(4)
    Z = rng.standard_normal((40, 4))
    y = Z @ [-1.0, 1.0, 0.5, 0.0] + 0.3 * rng.standard_normal(40)
    model = build_loss_model(ps.criterion_block(Z * [1e10, 1, 1, 1], y))
    if as_constraint:
        model.sign = pyo.Constraint(expr=model.reg.coef[0] >= 0)
    else:
        model.reg.coef[0].setlb(0)
    inequalities = [([-1, 0, 0, 0, 0], 0)]
    return model, list(
        min(
            list_subsets(4),
            key=lambda s: compute_aic(compute_constrained_rss(Z, y, s, inequalities), len(s), 40),
        )
    )


@pytest.mark.parametrize("as_constraint", [False, True])
@pytest.mark.parametrize("solver", SOLVERS)
def test_sign_constraint_on_large_scale_column(solver, as_constraint):
    model, expected = build_large_scale_sign_model(as_constraint)
    fit = solve_and_read_fit(model, solver)
    assert (fit.selected, fit.status) == (expected, "optimal")


@pytest.mark.parametrize("solver", ["scip", GUROBI, CPLEX])
def test_sign_constraint_on_large_scale_column_in_direct_solve(solver):
    model, expected = build_large_scale_sign_model(as_constraint=False)
    fit = ps.read_fit(model.reg, create_direct_solver(solver).solve(model))
    assert fit.coef[0] >= 0
    assert fit.selected == expected


@pytest.mark.parametrize("distance", [0, 1e-12, 1e-8, 1e-4])
@pytest.mark.parametrize("solver", SOLVERS)
def test_nearly_dependent_columns_are_solved_or_reported(solver, distance, recwarn):
    rng = np.random.default_rng(5)
    X = rng.standard_normal((40, 6))
    X[:, 2] = X[:, 0] + X[:, 1] + distance * rng.standard_normal(40)
    X[:, 4], X[:, 5] = 7.0, X[:, 3]
    y = X[:, 0] - X[:, 3] + rng.standard_normal(40)
    fit = ps.best_subset(X, y, solver=solver, threads=1, time_limit=60)
    assert fit.value == pytest.approx(ps.best_subset(X, y).value, abs=1e-4)
    assert 4 not in fit.selected
    if distance in (0, 1e-4):
        assert fit.status == "optimal"
    else:
        assert fit.status == "feasible"
        assert "columns 0, 1, 2 are too nearly dependent" in str(recwarn.pop(UserWarning).message)


@pytest.mark.parametrize("solver", SOLVERS)
def test_factors_weights_and_selection_constraints(solver):
    rng = np.random.default_rng(6)
    table = pd.DataFrame(rng.standard_normal((48, 4)), columns=["x1", "x10", "a:b", "温度"])
    level = np.arange(48) % 4
    y = table["x1"] + table["a:b"] + 0.6 * level + rng.standard_normal(48)
    matrix = np.column_stack([table, np.eye(4)[level]])
    table["site"] = np.array(list("pqrs"))[level]
    weights = rng.uniform(0.5, 2, 48)
    cases = [
        ({}, lambda s, k: True),
        ({"include": "温度", "max_size": 4}, lambda s, k: 3 in s and k <= 4),
        ({"groups": [["x1", "x10"]]}, lambda s, k: (0 in s) == (1 in s)),
        ({"requires": {"a:b": "温度"}}, lambda s, k: 2 not in s or 3 in s),
        ({"exclude": "x1"}, lambda s, k: 0 not in s),
    ]
    terms = [[0], [1], [2], [3], [4, 5, 6, 7]]
    for options, allowed in cases:
        value, size, subset = enumerate_ranked_subsets(
            matrix, y, allowed=allowed, terms=terms, weights=weights
        )[0]
        fit = solve_and_read_fit(
            build_loss_model(ps.criterion_block(table, y, weights=weights, **options)), solver
        )
        assert (fit.selected, fit.size) == (list(table.columns[list(subset)]), size)
        assert (fit.value, fit.status) == (pytest.approx(value), "optimal")


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_column_no_intercept_and_the_empty_model(solver):
    rng = np.random.default_rng(7)
    x, noise = rng.standard_normal((2, 30))
    assert ps.best_subset(x, noise, solver=solver, exclude=0).status == "optimal"
    for X, y, intercept in [
        (x, x + noise, True),
        (x[:, None], noise, True),
        (x + 3, x + 3 + noise, False),
    ]:
        fit = ps.best_subset(X, y, "bic", solver=solver, intercept=intercept)
        value, _, subset = enumerate_ranked_subsets(
            X.reshape(30, 1), y, "bic", intercept=intercept
        )[0]
        assert (fit.selected, fit.status) == (list(subset), "optimal")
        assert fit.value == pytest.approx(value)


@pytest.mark.parametrize("solver", SOLVERS)
def test_time_limits_on_crime(solver, data_dir):
    model = build_loss_model(
        ps.criterion_block(*read_linereg(data_dir / "uci" / "d10_crime.linereg"))
    )
    for time_limit in (1, 0.01):
        for variable in model.reg.selected.values():
            variable.value = 1
        result = ps.solve(model, solver, time_limit=time_limit, threads=1)
        fit = ps.read_fit(model.reg, result)
        assert fit.status == "time_limit"
        assert fit.bound <= -2247.92507 <= fit.value + 1e-5
        assert fit.size < 100
        assert result.seconds < time_limit + 5


@pytest.mark.parametrize("solver", SOLVERS)
def test_reference_optima(solver, data_dir):
    optima = pd.read_csv(data_dir / "uci" / "optima.csv")
    is_small_instance = optima["file"].str.match(r"d[126]_") | (
        optima["file"].str.match("d3") & (optima["criterion"] == "bic")
    )
    for row in select_solver_share(optima[is_small_instance].itertuples(), solver, 2):
        X, y = read_linereg(data_dir / "uci" / row.file)
        fit = ps.best_subset(X, y, row.criterion, solver=solver, threads=1)
        assert (fit.value, fit.status) == (pytest.approx(row.value, abs=1e-4), "optimal")


@pytest.mark.parametrize(("name", "value"), [("d1_housing", -661.75473), ("d2_servo", -217.57807)])
def test_direct_scip_solve_proves_reference_optima(name, value, data_dir):
    model = build_loss_model(
        ps.criterion_block(*read_linereg(data_dir / "uci" / f"{name}.linereg"))
    )
    fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model))
    assert (fit.value, fit.status) == (pytest.approx(value, abs=1e-4), "optimal")
