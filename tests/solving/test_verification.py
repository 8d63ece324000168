"""A solution satisfies the parent model's constraints and domains at any scale."""

import itertools
import math
from unittest.mock import Mock

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError, UnsupportedModelError, fit_reader
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.verification import staleness
from tests.solving.support import (
    SOLVERS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    create_direct_solver,
    list_subsets,
    solve_and_read_fit,
)
from tests.truth import enumerate_ranked_subsets

RNG = np.random.default_rng(4)
X = RNG.normal(size=(40, 4))
Y = X @ [3.4, -2.3, 1.2, 0] + RNG.normal(size=40)


def find_constrained_optimum(inequalities):
    return min(
        compute_aic(compute_constrained_rss(X, Y, subset, inequalities), len(subset), 40)
        for subset in list_subsets(4)
    )


@pytest.mark.parametrize("unit", [1e-10, 1e10])
@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_constraint_through_parent_variables_holds_in_any_unit(solver, unit):
    model = build_loss_model(ps.criterion_block(X / unit, Y))
    model.copy, model.scaled = pyo.Var([0, 2]), pyo.Var(bounds=(None, 3 * unit**2))
    model.link = pyo.Constraint([0, 2], rule=lambda m, j: m.copy[j] == m.reg.coef[j])
    model.total = pyo.Constraint(expr=unit * sum(model.copy.values()) <= model.scaled)
    fit = solve_and_read_fit(model, solver)
    assert (fit.coef[0] + fit.coef[2]) / unit <= 3 + 1e-5
    expected = find_constrained_optimum([([1, 0, 1, 0, 0], 3)])
    assert (fit.status, fit.value) == ("optimal", pytest.approx(expected, abs=1e-4))


def test_read_fit_rejects_direct_solution_that_violates_small_scale_constraint():
    model = build_loss_model(ps.criterion_block(X * 1e10, Y))
    results = create_direct_solver("scip").solve(model)
    model.slope = pyo.Var(bounds=(0, 1e-10), initialize=1e-10)
    model.link = pyo.Constraint(expr=model.reg.coef[0] == model.slope)
    with pytest.raises(SolverFailedError, match="link"):
        ps.read_fit(model.reg, results)


@pytest.mark.parametrize("cost", [1e9, 1e18])
@pytest.mark.parametrize("solver", [None, "scip", "highs"])
def test_large_coefficient_does_not_relax_budget_constraint(solver, cost):
    model = build_loss_model(ps.criterion_block(X, Y))
    total_cost = pyo.sum_product(dict(enumerate([1, 1, 1, cost])), model.reg.selected)
    model.budget = pyo.Constraint(expr=total_cost <= 2)
    expected = enumerate_ranked_subsets(
        X, Y, allowed=lambda subset, size: size <= 2 and 3 not in subset
    )
    assert solve_and_read_fit(model, solver).selected == list(expected[0][2])


@pytest.mark.parametrize("solver", [None, "highs"])
def test_integer_domain_on_coefficients_is_honoured(solver):
    model = build_loss_model(ps.criterion_block(X, Y))
    model.reg.coef.domain = pyo.Integers
    fit = solve_and_read_fit(model, solver)
    grid = np.array(list(itertools.product(range(-4, 5), repeat=4)))
    values = 40 * np.log(np.var(Y - grid @ X.T, axis=1)) + 2 * np.count_nonzero(grid, axis=1)
    assert (fit.status, fit.coef.tolist()) == ("optimal", grid[values.argmin()].tolist())
    assert fit.value == pytest.approx(values.min(), abs=1e-4)


def test_non_interval_domain_is_rejected_by_name():
    model = build_loss_model(ps.criterion_block(X, Y))
    model.steps = pyo.RangeSet(0, 10, 2)
    model.count = pyo.Var(domain=model.steps)
    model.limit = pyo.Constraint(expr=model.reg.size <= model.count)
    with pytest.raises(UnsupportedModelError, match="domain of count"):
        ps.solve(model)


@pytest.mark.parametrize("solver", [None, "scip", "highs", "direct"])
def test_maximised_objective_keeps_its_sign_and_gap(solver):
    model = build_loss_model(ps.criterion_block(X, Y))
    model.objective.set_value(-model.reg.loss)
    model.objective.sense = pyo.maximize
    results = (
        create_direct_solver("scip").solve(model) if solver == "direct" else ps.solve(model, solver)
    )
    fit = ps.read_fit(model.reg, results)
    assert (fit.status, fit.value) == (
        "optimal",
        pytest.approx(enumerate_ranked_subsets(X, Y)[0][0]),
    )
    assert fit.gap <= 1e-4
    if solver != "direct":
        assert results.objective == pytest.approx(pyo.value(model.objective))
        assert results.bound == pytest.approx(results.objective, abs=1e-3)


@pytest.mark.parametrize(
    "solve", [ps.solve, create_direct_solver("scip").solve], ids=["solve", "direct"]
)
def test_solved_sub_block_can_be_read(solve):
    model = pyo.ConcreteModel()
    model.first, model.second = (build_loss_model(ps.criterion_block(X, y)) for y in (Y, -Y))
    fit = ps.read_fit(model.first.reg, solve(model.first))
    assert (fit.status, fit.selected) == ("optimal", list(enumerate_ranked_subsets(X, Y)[0][2]))


def test_reading_every_block_inspects_the_model_at_most_once(monkeypatch):
    model = pyo.ConcreteModel()
    model.reg = ps.FixedSizeBlock(range(3), X=X, y=Y, size=1)
    model.objective = pyo.Objective(expr=sum(block.rss for block in model.reg.values()))
    calls, read_model = [], fit_reader.read_model
    monkeypatch.setattr(
        fit_reader, "read_model", lambda model: calls.append(model) or read_model(model)
    )
    for expected_count, solve in enumerate([ps.solve, create_direct_solver("scip").solve]):
        results = solve(model)
        assert [ps.read_fit(block, results).selected for block in model.reg.values()] == [[0]] * 3
        assert len(calls) == expected_count


def test_failed_scip_refit_does_not_abort_another_solver(monkeypatch):
    def raise_failure(*_):
        raise SolverFailedError("scip failed")

    model = build_loss_model(ps.criterion_block(X, Y))
    model.total = pyo.Constraint(expr=model.reg.coef[0] + model.reg.coef[2] <= 3)
    monkeypatch.setattr(Scip, "run", raise_failure)
    expected = find_constrained_optimum([([1, 0, 1, 0, 0], 3)])
    assert solve_and_read_fit(model, "highs").value == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("name", "value"), [("big_m", 0), ("seed", "x"), ("link", "")])
def test_invalid_option_is_rejected_on_every_backend(name, value):
    with pytest.raises(ValueError, match=name):
        ps.best_subset(X, Y, **{name: value})


def test_solve_passes_strengthen_and_tee_to_the_search(monkeypatch):
    from pyomo_subset.search.gram import method
    from pyomo_subset.search.monitor import SearchMonitor

    requests, initialize = [], SearchMonitor.__init__

    def record_request(monitor, options):
        requests.append(options.tee)
        initialize(monitor, options)

    monkeypatch.setattr(method, "TabuHeuristic", None)
    monkeypatch.setattr(SearchMonitor, "__init__", record_request)
    result = ps.solve(build_loss_model(ps.criterion_block(X, Y)), strengthen=False, tee=True)
    assert (result.status, requests) == ("optimal", [True])


def test_time_limit_covers_writing_a_large_model():
    large_matrix = np.random.default_rng(0).normal(size=(1200, 900))
    fit = ps.best_subset(
        large_matrix, large_matrix[:, 5] + np.sin(np.arange(1200)), solver="scip", time_limit=0
    )
    assert (fit.status, fit.bound) == ("time_limit", -math.inf) and 5 in fit.selected


@pytest.mark.parametrize("reads_before_change", [0, 1, 25])
def test_change_in_one_of_many_blocks_makes_all_fits_stale(monkeypatch, reads_before_change):
    model = pyo.ConcreteModel()
    model.reg = ps.FixedSizeBlock(range(25), X=X, y=Y, size=1)
    model.objective = pyo.Objective(expr=sum(block.rss for block in model.reg.values()))
    result, blocks = ps.solve(model), list(model.reg.values())
    monkeypatch.setattr(
        staleness, "_read_states", read_states := Mock(wraps=staleness._read_states)
    )
    monkeypatch.setattr(fit_reader, "read_model", read_model := Mock(wraps=fit_reader.read_model))
    assert all(ps.read_fit(b, result).status == "optimal" for b in blocks[:reads_before_change])
    full_check_count = sum(not call.args[1] for call in read_states.call_args_list)
    assert full_check_count == min(reads_before_change, 1)
    model.reg[23].selected[0].fix(0)
    with pytest.warns(UserWarning, match="stale"):
        assert {ps.read_fit(block, result).status for block in blocks} == {"stale"}
    assert read_model.call_count == 1
    model.reg[23].selected[0].unfix()
    assert {ps.read_fit(block, result).status for block in blocks} == {"optimal"}
