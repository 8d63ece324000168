"""How `solve` uses the built-in search on embedded models: routing, starts, limits and stops."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import nnls

import pyomo_subset as ps
from pyomo_subset.runtime import deadline
from pyomo_subset.search.embedded.component import ComponentSearch
from pyomo_subset.search.embedded.node import NodeProcessor
from pyomo_subset.search.embedded.relaxation.relaxation import Relaxation
from pyomo_subset.solving import UnsupportedModelError
from tests.truth import (
    compute_subset_rss,
    enumerate_ranked_subsets,
    generate_problem,
)

X, Y = generate_problem(1)


def compute_aic(X, y, subset):
    rss = compute_subset_rss(X - X.mean(axis=0), y - y.mean(), subset)
    return len(y) * math.log(rss / len(y)) + 2 * len(subset)


def build_station_model(X, y):
    """Return a model in which column j needs station `j // 3`, and its objective by subset."""
    stations = range((X.shape[1] + 2) // 3)
    model = pyo.ConcreteModel()
    model.reg, model.is_open = ps.criterion_block(X, y), pyo.Var(stations, domain=pyo.Binary)
    model.needs = pyo.Constraint(
        model.reg.features, rule=lambda m, j: m.reg.selected[j] <= m.is_open[j // 3]
    )
    model.objective = pyo.Objective(expr=model.reg.criterion + 0.7 * sum(model.is_open.values()))
    return model, lambda subset: compute_aic(X, y, subset) + 0.7 * len({j // 3 for j in subset})


def generate_hard_problem(column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(column_count + 30, column_count)) + rng.normal(size=(column_count + 30, 1))
    return X, X[:, :5].sum(axis=1) + 3 * rng.normal(size=len(X))


def find_minimum(evaluate, count=8):
    sizes = range(count + 1)
    return min(evaluate(s) for size in sizes for s in itertools.combinations(range(count), size))


def test_default_solver_and_plugin_use_search():
    model, evaluate = build_station_model(X, Y)
    for result in (ps.solve(model), pyo.SolverFactory("subset_bnb").solve(model).subset_result):
        assert (result.solver, result.status, result.fallback_reason) == (
            "subset_bnb",
            "optimal",
            None,
        )
        assert result.objective == pytest.approx(find_minimum(evaluate))
        assert result.objective == pytest.approx(pyo.value(model.objective))


def test_nonlinear_model_goes_to_scip_with_reason():
    model, _ = build_station_model(X, Y)
    model.ball = pyo.Constraint(expr=model.reg.coef[0] ** 2 <= 100)
    result = ps.solve(model)
    assert (result.solver, result.fallback_reason) == ("scip", "ball is not linear")
    with pytest.raises(UnsupportedModelError, match="ball is not linear"):
        ps.solve(model, "subset_bnb")


def test_large_parent_goes_to_scip_with_reason():
    model, _ = build_station_model(X, Y)
    model.shift = pyo.Var(range(150), domain=pyo.Binary)
    model.staffed = pyo.Constraint(expr=sum(model.shift.values()) >= model.reg.size)
    result = ps.solve(model)
    assert result.solver == "scip" and "153 integer variables" in result.fallback_reason


def test_unresolved_nodes_are_not_called_optimal(monkeypatch):
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(X, Y)
    model.total = pyo.Constraint(expr=sum(model.reg.coef.values()) >= 20)
    model.objective = pyo.Objective(expr=model.reg.loss)
    expected = ps.solve(model).objective
    set_bound = Relaxation._set_bound

    def weaken_bound(self, multipliers):
        set_bound(self, multipliers)
        self.bound -= 1

    monkeypatch.setattr(Relaxation, "_set_bound", weaken_bound)
    monkeypatch.setattr(Relaxation, "solve_linear_program", lambda _: None)
    with pytest.warns(UserWarning, match="could not close"):
        assert ps.solve(model, "subset_bnb").status == "feasible"
    result = ps.solve(model)
    assert (result.solver, result.status) == ("scip", "optimal")
    assert (
        result.objective == pytest.approx(expected) and "could not close" in result.fallback_reason
    )


def test_unlinked_blocks_are_solved_apart():
    problems = [generate_problem(seed) for seed in range(30)]
    model = pyo.ConcreteModel()
    model.reg = ps.CriterionBlock(range(30), rule=lambda _, i: ps.criterion_block(*problems[i]))
    model.objective = pyo.Objective(expr=sum(block.criterion for block in model.reg.values()))
    result = ps.solve(model, time_limit=60)
    expected = sum(enumerate_ranked_subsets(*problem)[0][0] for problem in problems)
    assert (result.status, result.objective) == ("optimal", pytest.approx(expected))


def test_cost_objective_returns_best_fit_within_limits():
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(X, Y, intercept=False)
    for variable in model.reg.coef.values():
        variable.setlb(0)
    model.accurate = pyo.Constraint(expr=model.reg.rss <= (nnls(X, Y)[1] ** 2 + Y @ Y) / 2)
    model.objective = pyo.Objective(expr=model.reg.size)
    fit = ps.read_fit(model.reg, ps.solve(model))
    limit = model.accurate.ub
    expected = find_minimum(lambda s: len(s) if s and nnls(X[:, s], Y)[1] ** 2 <= limit else 9)
    assert (fit.status, fit.size) == ("optimal", expected)
    assert fit.rss == pytest.approx(nnls(X[:, fit.selected], Y)[1] ** 2)


@pytest.mark.parametrize("solver", ["subset_bnb", "highs"])
def test_stopped_answer_is_local_optimum(solver, monkeypatch):
    model, evaluate = build_station_model(*generate_hard_problem(75))
    now, run_step = [0.0], ComponentSearch.run_step

    def run_timed_step(*arguments):
        now[0] += 0.01
        run_step(*arguments)

    # Only tree nodes advance the clock, so the load cannot cut the local search short.
    monkeypatch.setattr(ComponentSearch, "run_step", run_timed_step)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(deadline.run_clock, "_state", (0.0, None))
    result = ps.solve(model, solver, time_limit=0.5, threads=1)
    selected = set(ps.read_fit(model.reg, result).selected)
    assert result.status == "time_limit"
    assert result.objective == pytest.approx(evaluate(sorted(selected)))
    moves = [{j} for j in range(75)] + [{i, j} for i in selected for j in {*range(75)} - selected]
    assert min(evaluate(sorted(selected ^ move)) for move in moves) > result.objective - 1e-4


def test_interrupt_returns_incumbent_and_valid_bound(monkeypatch):
    X, y = generate_hard_problem(12)
    model, evaluate = build_station_model(X, y)
    process_node = NodeProcessor.process_node

    def interrupt(self, node):
        if node.bound > -math.inf and np.less(*node.bounds[:, self.model.binaries]).any():
            raise KeyboardInterrupt
        return process_node(self, node)

    monkeypatch.setattr(NodeProcessor, "process_node", interrupt)
    result = ps.solve(model)
    assert result.status == "interrupted"
    assert result.bound <= find_minimum(evaluate, 12) <= result.objective + 1e-9


@pytest.mark.parametrize("solver", ["subset_bnb", "scip"])
@pytest.mark.parametrize("is_embedded", [True, False])
def test_warm_start_is_kept_when_there_is_no_time(solver, is_embedded):
    X, y = generate_hard_problem(24)
    # Columns 0 and 1 explain the response only together, so greedy steps miss them.
    X[:, 1] = X[:, 0] + 1e-3 * (y - y.mean() + 0.1 * X[:, 1])
    model, _ = build_station_model(X, y)
    if not is_embedded:
        model.needs.deactivate()
        model.objective.set_value(model.reg.criterion)
    model.reg.selected[0].value = model.reg.selected[1].value = 1
    results = pyo.SolverFactory("subset", solver=solver).solve(model, warmstart=True, time_limit=0)
    assert results.subset_result.objective <= compute_aic(X, y, [0, 1]) + 0.7 * is_embedded + 1e-6


def test_infeasible_warm_start_is_harmless():
    model, evaluate = build_station_model(X, Y)
    model.small = pyo.Constraint(expr=model.reg.size <= 2)
    for variable in model.reg.selected.values():
        variable.value = 1
    expected = find_minimum(lambda subset: evaluate(subset) if len(subset) <= 2 else math.inf)
    assert ps.solve(model, warmstart=True).objective == pytest.approx(expected)
    with pytest.raises(ValueError, match="warmstart"):
        ps.solve(model, warmstart=True, strengthen=False)


@pytest.mark.parametrize("goal", ["criterion", "size"])
def test_blocks_linked_by_size_and_fit_match_dynamic_programming(goal):
    rng, block_count, max_size = np.random.default_rng(3), 12, 20
    tables = rng.normal(size=(block_count, 40, 6))
    responses = tables[:, :, :4] @ [2, 1, 0.7, 0.4] + rng.normal(size=(block_count, 40))
    totals = {0: 0.0}
    for table, response in zip(tables, responses, strict=True):
        previous, totals = totals, {}
        for mask in map(np.array, itertools.product([False, True], repeat=6)):
            rss = np.linalg.lstsq(np.c_[np.ones(40), table[:, mask]], response)[1][0]
            value = 40 * np.log(rss / 40) + 2 * mask.sum()
            for size, total in previous.items():
                size += mask.sum()
                totals[size] = min(totals.get(size, np.inf), total + value)
    model = pyo.ConcreteModel()
    model.reg = ps.CriterionBlock(
        range(block_count), rule=lambda _, r: ps.criterion_block(tables[r], responses[r], "aic")
    )
    size = sum(block.size for block in model.reg.values())
    criterion = sum(block.criterion for block in model.reg.values())
    if goal == "criterion":
        model.limit = pyo.Constraint(expr=size <= max_size)
    else:
        model.limit = pyo.Constraint(expr=criterion <= totals[max_size] + 1e-3)
    model.objective = pyo.Objective(expr=criterion if goal == "criterion" else size)
    result = ps.solve(model, "subset_bnb", node_limit=5000)
    assert result.status == "optimal"
    assert result.objective == pytest.approx(totals[max_size] if goal == "criterion" else max_size)


def test_solver_gets_the_root_cuts_and_keeps_the_optimum():
    rng = np.random.default_rng(5)
    table = rng.normal(size=(60, 12))
    response = table[:, :6] @ [3, 2, 0.6, 0.5, 0.4, 0.3] + rng.normal(size=60)
    prices = rng.uniform(1, 6, 12)
    masks = np.array(list(itertools.product([False, True], repeat=12)))
    designs = (np.c_[np.ones(60), table[:, mask]] for mask in masks)
    rss = np.array([np.linalg.lstsq(design, response)[1][0] for design in designs])
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(table, response)
    model.accurate = pyo.Constraint(expr=model.reg.rss <= 1.3 * rss.min())
    model.objective = pyo.Objective(expr=sum(prices[j] * model.reg.selected[j] for j in range(12)))
    result = ps.solve(model, "scip")
    assert {"root_fixing", "perspective"} <= set(result.cuts)
    assert result.status == "optimal"
    assert result.objective == pytest.approx((masks @ prices)[rss <= 1.3 * rss.min()].min())
