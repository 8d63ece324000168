import itertools
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import lsq_linear

import pyomo_subset as ps
from pyomo_subset.formulations.trimmed.big_m import compute_trimmed_bounds
from pyomo_subset.solving import UnsupportedModelError, installed_solvers
from tests.lts import truth
from tests.solving.support import select_solver_share


@pytest.fixture(params=["scip", "gurobi", "cplex", "xpress"])
def solver(request):
    if request.param != "scip" and request.param not in installed_solvers():
        pytest.skip(f"{request.param} is not installed")
    return request.param


def build_trimmed_model(*arguments, **options):
    model = pyo.ConcreteModel()
    model.reg = ps.trimmed_block(*arguments, **options)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


def solve_directly_with_scip(model):
    return pyo.SolverFactory("scip_direct", options={"display/verblevel": 0}).solve(model)


def solve_and_read_fit(model, solver="scip"):
    return ps.read_fit(model.reg, ps.solve(model, solver))


@pytest.mark.parametrize("link", ["sos1", "big_m"])
def test_direct_scip_solve_proves_stackloss_optimum(link):
    model = build_trimmed_model(*truth.load_stackloss(), 13, 3, link=link)
    fit = ps.read_fit(model.reg, solve_directly_with_scip(model))
    assert (fit.status, fit.rss) == ("optimal", pytest.approx(truth.STACKLOSS_RSS_KEEP_13))
    assert pyo.value(model.reg.rss) == pytest.approx(fit.rss, rel=1e-5)
    assert pyo.value(model.reg.criterion) == pytest.approx(fit.value, abs=1e-3)
    assert model.reg.intercept.value == pytest.approx(fit.intercept, rel=1e-3)
    assert [round(k.value) for k in model.reg.kept.values()] == list(fit.kept)


@pytest.mark.parametrize("kind", ["plain", "leverage", "badly_scaled"])
@pytest.mark.parametrize("strengthen", [True, False])
def test_each_solver_matches_enumeration(solver, kind, strengthen):
    X, y = truth.generate_small_problem(1, kind, n=10, p=3)
    fit = ps.sparse_lts(X, y, 8, 2, exact=True, solver=solver, strengthen=strengthen)
    assert (fit.status, fit.solver, "warm_start" in fit.cuts) == ("optimal", solver, strengthen)
    assert fit.rss == pytest.approx(
        truth.compute_min_trimmed_rss(X, y, 8, truth.list_supports(3, 2))
    )
    assert 0 <= fit.gap <= 1e-4


@pytest.mark.parametrize("kind", ["dummies", "dependent"])
def test_dependent_columns_need_the_sos1_link(kind):
    X, y = truth.generate_small_problem(2, kind, n=10)
    fit = solve_and_read_fit(build_trimmed_model(X, y, 8, 2))
    assert (fit.status, fit.link) == ("optimal", "sos1")
    assert fit.rss == pytest.approx(
        truth.compute_min_trimmed_rss(X, y, 8, truth.list_supports(4, 2))
    )
    with pytest.raises(ValueError, match="No big-M is proved"):
        ps.trimmed_block(X, y, 8, 2, link="big_m")


@pytest.mark.parametrize("options", [{"intercept": False}, {"weights": np.linspace(1, 90, 10)}])
def test_data_options(options):
    X, y = truth.generate_small_problem(3, n=10, p=3)
    model = build_trimmed_model(X, y, 8, 2, include=[0], **options)
    expected_rss = truth.compute_min_trimmed_rss(X, y, 8, [(0, 1), (0, 2)], **options)
    assert ps.read_fit(model.reg, solve_directly_with_scip(model)).rss == pytest.approx(
        expected_rss
    )
    assert pyo.value(model.reg.rss) == pytest.approx(expected_rss, rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_proven_bounds_hold_for_every_fit_within_the_limit(seed, monkeypatch):
    # A low set limit on odd seeds forces a partition into several groups.
    monkeypatch.setattr(
        "pyomo_subset.formulations.trimmed.big_m._MAX_SET_COUNT", [999, 30][seed % 2]
    )
    X, y = truth.generate_small_problem(seed, "leverage", p=2)
    A, limit = (
        np.column_stack([np.ones(12), X]),
        3 * truth.compute_min_trimmed_rss(X, y, 9, [(0, 1)]),
    )
    lower, upper = compute_trimmed_bounds(A, y, 9, limit)
    functions, checked_count = np.vstack([-A, np.eye(3)]), 0
    for rows in map(list, itertools.combinations(range(12), 9)):
        a, (rss,), *_ = np.linalg.lstsq(A[rows], y[rows])
        if rss <= limit:
            variance = np.diag(functions @ np.linalg.inv(A[rows].T @ A[rows]) @ functions.T)
            center, radius = np.append(y - A @ a, a), np.sqrt((limit - rss) * variance)
            assert np.all(lower <= center - radius)
            assert np.all(center + radius <= upper)
            checked_count += 1
    assert checked_count


def enumerate_min_rss(X, y, keep, is_feasible=lambda rows: True, lower=-np.inf):
    A = np.column_stack([np.ones(len(y)), X])
    row_sets = filter(is_feasible, map(list, itertools.combinations(range(len(y)), keep)))
    return min(2 * lsq_linear(A[r], y[r], (lower, np.inf), "bvls").cost for r in row_sets)


@pytest.mark.parametrize("link", [None, "big_m"])
def test_constraints_on_rows(solver, link):
    X, y = truth.generate_small_problem(4, n=10, p=2)
    first, second = ps.sparse_lts(X, y, 8, 2).outliers
    model = build_trimmed_model(X, y, 8, link=link)
    model.reg.kept[first].fix(1)
    model.implication = pyo.Constraint(expr=model.reg.kept[second] >= model.reg.kept[9])
    fit = solve_and_read_fit(model, solver)
    expected_rss = enumerate_min_rss(
        X, y, 8, lambda rows: first in rows and (second in rows) >= (9 in rows)
    )
    assert (fit.status, fit.rss) == ("optimal", pytest.approx(expected_rss))


def test_direct_solve_is_not_optimal_outside_big_m_validity_range():
    X, y = truth.generate_small_problem(4, n=10, p=2)
    model = build_trimmed_model(X, y, 8, link="big_m")
    model.reg.kept[int(ps.sparse_lts(X, y, 8, 2).residuals.abs().argsort().iloc[0])].fix(0)
    fit = ps.read_fit(model.reg, solve_directly_with_scip(model))
    assert fit.status == "feasible"
    assert "big-M" in fit.message


@pytest.mark.parametrize("on_intercept", [False, True])
def test_coefficient_bound_holds_in_original_units(solver, on_intercept):
    X, y = truth.generate_small_problem(5, n=9, p=2)
    X = X * [1e3, 1e-3]
    unconstrained_fit, lower = ps.sparse_lts(X, y, 7, 2), np.full(3, -np.inf)
    model = build_trimmed_model(X, y, 7)
    if on_intercept:
        lower[0] = model.reg.intercept.lb = unconstrained_fit.intercept + 1
    else:
        lower[1] = model.reg.coef[0].lb = abs(unconstrained_fit.coef[0]) + 1e-3
    fit = solve_and_read_fit(model, solver)
    assert (fit.status, fit.rss) == (
        "optimal",
        pytest.approx(enumerate_min_rss(X, y, 7, lower=lower), 1e-4),
    )
    assert np.all([fit.intercept, *fit.coef] >= lower - 1e-6)


def test_size_cost_in_objective():
    X, y = truth.generate_small_problem(6, n=10, p=3)
    min_rss_by_size = [
        truth.compute_min_trimmed_rss(X, y, 8, truth.list_supports(3, size)) for size in range(4)
    ]
    for measure, size_cost, values in [("rss", 9.0, min_rss_by_size), ("criterion", 3.0, None)]:
        model = pyo.ConcreteModel()
        model.reg = ps.trimmed_block(X, y, 8)
        model.cost = pyo.Objective(expr=model.reg.component(measure) + size_cost * model.reg.size)
        values = values or 8 * np.log(np.array(min_rss_by_size) / 8) + 2 * np.arange(4)
        assert ps.solve(model).objective == pytest.approx(min(values + size_cost * np.arange(4)))


def test_built_in_search_solves_block_with_fixed_variables():
    X, y = truth.load_stackloss()
    model = build_trimmed_model(X, y, 17, 2)
    model.reg.selected["WATERTEMP"].fix(0)
    fit = solve_and_read_fit(model, None)
    assert (fit.solver, fit.status) == ("subset_bnb", "optimal")
    assert fit.rss == pytest.approx(truth.compute_min_trimmed_rss(X, y, 17, [(0, 2)]))
    model.budget = pyo.Constraint(expr=model.reg.size <= 1)
    fit = solve_and_read_fit(model, None)
    assert (fit.solver, fit.selected) == ("subset_bnb", ["AIRFLOW"])
    model.budget.set_value(model.reg.selected["AIRFLOW"] + model.reg.selected["ACIDCONC"] <= 1)
    fit = solve_and_read_fit(model, None)
    assert (fit.solver, fit.selected) == ("scip", ["AIRFLOW"])


def test_indexed_blocks_clone_and_pickle():
    data = {key: truth.generate_small_problem(seed, n=8, p=2) for seed, key in enumerate("ab")}
    model = pyo.ConcreteModel()
    model.reg = ps.TrimmedBlock(
        list(data), rule=lambda block, key: block.build(X=data[key][0], y=data[key][1], keep=7)
    )
    model.total = pyo.Objective(expr=model.reg["a"].rss + model.reg["b"].rss)
    expected_rss = sum(truth.compute_min_trimmed_rss(X, y, 7, [(0, 1)]) for X, y in data.values())
    assert ps.solve(model.clone()).objective == pytest.approx(expected_rss)
    assert model.reg["a"].kept[0].value is None
    restored_model = pickle.loads(pickle.dumps(build_trimmed_model(*data["a"], 7)))
    assert solve_and_read_fit(restored_model).rss == pytest.approx(
        truth.compute_min_trimmed_rss(*data["a"], 7, [(0, 1)])
    )


def test_rows_are_indexed_by_label_and_factor_is_selected_whole():
    table = truth.generate_factor_table(n=14)[["x", "f", "y"]]
    model = build_trimmed_model(table, "y", 12, 3)
    fit, exact = solve_and_read_fit(model), ps.sparse_lts(table, "y", 12, 3, exact=True)
    assert (fit.selected, fit.rss) == (exact.selected, pytest.approx(exact.rss))
    assert [row for row in table.index if model.reg.kept[row].value == 0] == list(fit.outliers)
    table.index = pd.Index(["same"] * 14)
    assert list(ps.trimmed_block(table, "y", 12).kept) == list(range(14))


def test_exact_fit_and_time_limit():
    X = np.random.default_rng(0).standard_normal((200, 4))
    y = X[:, 1] + 5 * (np.arange(200) < 20)
    assert ps.sparse_lts(X, y, 150, 2, solver="scip").value == -np.inf
    y += np.sin(np.arange(200))
    fit = ps.sparse_lts(X, y, 150, 2, solver="scip", time_limit=0.5)
    assert (fit.status, fit.rss) == ("time_limit", pytest.approx(ps.sparse_lts(X, y, 150, 2).rss))


def test_invalid_inputs_are_rejected():
    X, y = truth.generate_small_problem(0)
    with pytest.raises(ValueError, match="takes no big_m"):
        ps.trimmed_block(X, y, 9, 2, big_m=100)
    with pytest.raises(ValueError, match="from 2 to 12"):
        ps.trimmed_block(X, y, 13, 2)
    with pytest.raises(ValueError, match="at most 5,000 rows"):
        ps.trimmed_block(np.arange(5001.0), np.ones(5001), 0.75)
    with pytest.raises(UnsupportedModelError, match="mixed-integer quadratic"):
        ps.sparse_lts(X, y, 9, 2, exact=True, solver="highs")
    with pytest.raises(UnsupportedModelError, match="too far out"):
        ps.sparse_lts(X, np.append(y[1:], 1e12), 9, 2, solver="scip")
    with pytest.raises(ValueError, match="has no solution"):
        ps.read_fit(ps.trimmed_block(X, y, 9, 2))


def test_minimum_cost_subset_under_loose_rss_limit(solver):
    for seed in select_solver_share(range(4), solver, 2):
        assert_minimum_cost_matches_enumeration(solver, seed)


def assert_minimum_cost_matches_enumeration(solver, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((10, 3)) + rng.standard_normal((10, 1))
    y, costs = X @ [1e4, -6e3, 3e3] + rng.standard_normal(10), np.array([5, 2, 1])
    supports = [s for size in range(4) for s in truth.list_supports(3, size)]
    rss = {s: truth.compute_min_trimmed_rss(X, y, 8, [s]) for s in supports}
    limit = np.mean(sorted(rss.values())[3:5])
    model = build_trimmed_model(X, y, 8, 3)
    model.rss_limit = pyo.Constraint(expr=model.reg.rss <= limit)
    model.objective.set_value(sum(costs[j] * model.reg.selected[j] for j in range(3)))
    result = ps.solve(model, solver)
    expected_cost = min(costs[list(s)].sum() for s in supports if rss[s] <= limit)
    assert (result.status, result.objective) == ("optimal", expected_cost)
