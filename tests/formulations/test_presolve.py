"""Each cut is applied where it is valid, and omitted where it would cut off the optimum."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.formulations.big_m import compute_coefficient_bounds
from pyomo_subset.formulations.scaled_problem import scale_problem
from pyomo_subset.solving import UnsupportedModelError
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.reformulation.subset import SubsetWriter
from tests.solving.support import (
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    list_subsets,
    solve_and_read_fit,
)
from tests.truth import KINDS, enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("error")
parametrize_solvers = pytest.mark.parametrize("solver", ["scip", "highs"])
DEPENDENCY_CUTS = {"circuits", "broken_circuits"}


def generate_data_with_sum_column():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 5))
    X[:, 2] = X[:, 0] + X[:, 1]
    return X, X[:, :2] @ [1.0, 2.0] + 0.2 * X[:, 3] + rng.standard_normal(30)


X, Y = generate_data_with_sum_column()


def enumerate_optimum(allowed=None, criterion="aic"):
    return pytest.approx(enumerate_ranked_subsets(X, Y, criterion, allowed=allowed)[0][0], abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_bounds_hold_for_every_independent_subset_within_the_limit(kind):
    problem = ps.criterion_block(*generate_problem(2, kind)).problem
    scaled = scale_problem(problem, problem.design.tss / 10)
    fits = []
    for subset in map(list, list_subsets(8)):
        if not subset or np.linalg.matrix_rank(scaled.R[:, subset], tol=1e-9) == len(subset):
            a = np.zeros(8)
            a[subset] = np.linalg.lstsq(scaled.R[:, subset], scaled.r, rcond=None)[0]
            fits.append((np.sum((scaled.r - scaled.R @ a) ** 2), a))
    for quantile, is_least_squares in itertools.product((0.1, 0.5, 1.0), (True, False)):
        limit = np.quantile([q for q, _ in fits], quantile)
        lower, upper = compute_coefficient_bounds(scaled, limit, is_least_squares)
        slopes = np.array([a for q, a in fits if q <= limit])
        assert (lower <= slopes).all() and (slopes <= upper).all()
        assert np.isfinite(upper - lower).all()


@parametrize_solvers
def test_all_cuts_without_constraints(solver):
    fit = solve_and_read_fit(build_loss_model(ps.criterion_block(X, Y)), solver)
    assert {"incumbent", "broken_circuits", "warm_start"} <= set(fit.cuts)
    assert ("add_bound" in fit.cuts) == (solver == "highs")
    assert fit.value == enumerate_optimum()


@parametrize_solvers
def test_budget_allows_circuit_cuts_but_not_broken_circuit_cuts(solver):
    model = build_loss_model(ps.criterion_block(X, Y))
    model.budget = pyo.Constraint(expr=2 * model.reg.selected[0] + model.reg.selected[3] <= 2)
    fit = solve_and_read_fit(model, solver)
    assert set(fit.cuts) & {*DEPENDENCY_CUTS, "add_bound"} == {"circuits"}
    assert fit.value == enumerate_optimum(lambda s, _: not {0, 3} <= set(s))


@parametrize_solvers
def test_dependency_cuts_are_valid_with_grouped_circuit_and_decreasing_penalty(solver):
    def compute_decreasing_penalty(k):
        return -1.0 * k

    cases = [
        (
            ps.criterion_block(X, Y, groups=[[0, 1, 2]]),
            enumerate_optimum(lambda s, _: {0, 1, 2} <= set(s)),
        ),
        (
            ps.criterion_block(X, Y, compute_decreasing_penalty),
            enumerate_optimum(criterion=compute_decreasing_penalty),
        ),
        (ps.fixed_size_block(X, Y, 4), enumerate_optimum(lambda _, size: size == 4)),
    ]
    for block, expected in cases:
        fit = solve_and_read_fit(build_loss_model(block), solver)
        assert (fit.value, fit.status) == (expected, "optimal")
        assert ({0, 1, 2} <= set(fit.selected)) == (block is cases[0][0])


@parametrize_solvers
def test_no_dependency_cuts_where_the_objective_rewards_selection(solver):
    model = build_loss_model(ps.criterion_block(X, Y))
    model.objective.set_value(model.reg.rss - sum(model.reg.selected.values()))
    assert solve_and_read_fit(model, solver).selected == [0, 1, 2, 3, 4]


@parametrize_solvers
def test_box_constraints_require_full_circuit_and_disable_normal_equations(solver):
    model = build_loss_model(ps.criterion_block(X, Y))
    for j in range(3):
        model.reg.coef[j].bounds = (-0.5, 0.5)
    fit = solve_and_read_fit(model, solver)
    inequalities = [(sign * np.eye(6)[j], 0.5) for j in range(3) for sign in (1, -1)]
    ranks = {s: len(s) - ({0, 1, 2} <= set(s)) for s in list_subsets(5)}
    expected = min(
        compute_aic(compute_constrained_rss(X, Y, s, inequalities), rank, 30)
        for s, rank in ranks.items()
    )
    assert (fit.value, fit.status) == (pytest.approx(expected), "optimal")
    assert {0, 1, 2} <= set(fit.selected)
    assert fit.formulation == {"scip": "log", "highs": "outer"}[solver]


def test_highs_supports_sign_but_not_sum_constraints_on_dependent_columns():
    model = build_loss_model(ps.criterion_block(X, Y))
    model.reg.coef[1].setub(0)
    assert solve_and_read_fit(model, "highs").value == pytest.approx(
        solve_and_read_fit(model, "scip").value
    )
    model.total = pyo.Constraint(expr=model.reg.coef[0] + model.reg.coef[2] >= 100)
    with pytest.raises(UnsupportedModelError, match=r"coefficients of 0, 1, 2.*solver='scip'"):
        ps.solve(model, "highs")
    assert solve_and_read_fit(model, "scip").status == "optimal"


def test_no_add_bound_under_a_size_limit():
    X, y = generate_problem(3, "plain")
    fit = solve_and_read_fit(build_loss_model(ps.criterion_block(X, y, max_size=1)), "highs")
    assert "add_bound" not in fit.cuts
    assert fit.selected == list(enumerate_ranked_subsets(X, y, allowed=lambda _, k: k <= 1)[0][2])


@parametrize_solvers
def test_infeasible_heuristic_solution_adds_no_cutoff(solver):
    model = build_loss_model(ps.criterion_block(X[:, 1:], Y))
    model.large_sum = pyo.Constraint(expr=model.reg.coef[2] + model.reg.coef[3] >= 40)
    model.size_limit = pyo.Constraint(expr=model.reg.size <= 1)
    inequalities = [([0, 0, -1, -1, 0], -40)]
    expected = min(
        compute_aic(compute_constrained_rss(X[:, 1:], Y, (j,), inequalities), 1, 30) for j in (2, 3)
    )
    assert solve_and_read_fit(model, solver).value == pytest.approx(expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("solver", ["scip", "highs", "scip quadratic", "highs outer"])
def test_cuts_from_suboptimal_incumbent_preserve_optimum(solver, kind, monkeypatch):
    """The heuristics are disabled, because they would find these optima without the solver."""
    solver, _, formulation = solver.partition(" ")
    monkeypatch.setattr(SubsetHandler, "generate_neighbors", lambda *_: ())
    for seed, criterion in enumerate(["aic", "aicc", "ebic"]):
        X, y = generate_problem(seed + 10, kind)
        ranking = enumerate_ranked_subsets(X, y, criterion)
        suboptimal_subsets = [
            subset for value, _, subset in ranking if value > ranking[0][0] + 1e-2
        ]
        start = np.isin(range(8), suboptimal_subsets[seed**3])
        monkeypatch.setattr(SubsetHandler, "propose_assignments", lambda *_, start=start: [start])
        model = build_loss_model(ps.criterion_block(X, y, criterion))
        fit = solve_and_read_fit(model, solver, formulation=formulation or None)
        assert (fit.value, fit.status) == (pytest.approx(ranking[0][0], abs=1e-4), "optimal")


def build_model_with_minimal_optimum(seed):
    """Return a model, and its optimal RSS, where only the included terms are optimal by 0.02."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((30, 6)) + rng.standard_normal((30, 1))
    y = X @ [1.0, -0.8, 0.4, 0.0, -0.3, 0.1] + 0.7 * rng.standard_normal(30)
    rss = {
        s: 30 * np.exp((v - 2 * k) / 30)
        for v, k, s in enumerate_ranked_subsets(X, y)
        if s[:2] == (0, 1)
    }
    size_cost = max((rss[0, 1] - rss[s] + 0.02) / (len(s) - 2) for s in rss if len(s) > 2)
    model = pyo.ConcreteModel()
    model.reg, model.error = ps.criterion_block(X, y, include=[0, 1]), pyo.Var()
    model.epigraph = pyo.Constraint(expr=model.error >= model.reg.rss)
    model.objective = pyo.Objective(expr=model.error + size_cost * (model.reg.size - 2))
    return model, rss[0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_rss_upper_bound_has_margin_above_smallest_model(seed, monkeypatch):
    """SCIP can cut off an optimum that lies exactly on a variable's bound."""
    writers, original_write = [], SubsetWriter.write_block
    monkeypatch.setattr(
        SubsetWriter, "write_block", lambda self: writers.append(self) or original_write(self)
    )
    model, expected = build_model_with_minimal_optimum(seed)
    result = ps.solve(model, "scip")
    assert (result.status, result.objective) == ("optimal", pytest.approx(expected))
    assert writers[0].components.residual_norm.ub > writers[0].scaled.explained_ss + 1e-4


def test_big_m_is_well_above_solver_tolerance():
    X, y = generate_problem(0)
    problem = ps.criterion_block(X, y + X.sum(axis=1) * 1e3).problem
    scaled = scale_problem(problem, problem.design.refit_coefficients(np.arange(8)).rss)
    assert 1e-4 < np.abs(compute_coefficient_bounds(scaled, 10.0)).min() < 1e-2
