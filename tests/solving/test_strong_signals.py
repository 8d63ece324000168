"""Trade-offs on almost exact fits, where the candidates' RSS spans many orders of magnitude."""

import functools

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving.adapters.base import SolverResult
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.search_backend import SearchBackend
from tests.solving.support import SOLVERS, create_direct_solver, list_subsets, select_solver_share
from tests.truth import KINDS, compute_subset_rss, generate_problem, standardize_data

P = 7


class StrongSignalCase:
    """Seeded data with slopes `strength` times the noise, and every subset's measures."""

    def __init__(self, seed, strength):
        rng = np.random.default_rng(seed)
        n = [15, 40, 300][seed % 3]
        self.X, y = generate_problem(seed, KINDS[seed % 5], n, P)
        signal = self.X / self.X.std(axis=0) @ (rng.standard_normal(P) * (rng.random(P) < 0.5))
        self.y = y / y.std() + strength * signal
        self.costs = rng.integers(1, 9, P)
        scaled = standardize_data(self.X, self.y)
        self.rss = np.array([compute_subset_rss(*scaled, subset) for subset in list_subsets(P)])
        self.aic = n * np.log(self.rss / n) + [2 * len(subset) for subset in list_subsets(P)]
        self.subset_costs = np.array([self.costs[list(subset)].sum() for subset in list_subsets(P)])

    def build_model(self):
        model = pyo.ConcreteModel()
        model.reg = ps.criterion_block(self.X, self.y)
        model.total_cost = pyo.Expression(
            expr=sum(self.costs[j] * model.reg.selected[j] for j in range(P))
        )
        return model


create_case = functools.cache(StrongSignalCase)


def choose_separating_limit(values):
    """Return a limit that most of `values` exceed, and that is well separated from all of them."""
    sorted_values = np.sort(values)
    gap_indices = np.flatnonzero(np.diff(sorted_values) > 1e-3 * np.abs(sorted_values[1:]))
    index = gap_indices[np.argmin(np.abs(gap_indices - 0.4 * len(sorted_values)))]
    return sorted_values[index : index + 2].mean()


def minimize_cost_with_rss_limit(case, model):
    limit = choose_separating_limit(case.rss)
    model.accuracy_limit = pyo.Constraint(expr=model.reg.rss <= limit)
    return model.total_cost, case.subset_costs[case.rss <= limit].min()


def minimize_cost_with_criterion_limit(case, model):
    limit = choose_separating_limit(case.aic)
    model.accuracy_limit = pyo.Constraint(expr=model.reg.criterion <= limit)
    return model.total_cost, case.subset_costs[case.aic <= limit].min()


def minimize_criterion_plus_large_cost(case, model):
    cost_weight = len(case.y)
    return model.reg.criterion + cost_weight * model.total_cost, (
        case.aic + cost_weight * case.subset_costs
    ).min()


def minimize_rss_with_budget(case, model):
    model.budget = pyo.Constraint(expr=model.total_cost <= 14)
    return model.reg.rss, case.rss[case.subset_costs <= 14].min()


def minimize_criterion_with_budget_variable(case, model):
    model.total = pyo.Var(bounds=(0, 14))
    model.budget = pyo.Constraint(expr=model.total == model.total_cost)
    return model.reg.criterion, case.aic[case.subset_costs <= 14].min()


OBJECTIVE_BUILDERS = [
    minimize_cost_with_rss_limit,
    minimize_cost_with_criterion_limit,
    minimize_criterion_plus_large_cost,
    minimize_rss_with_budget,
    minimize_criterion_with_budget_variable,
]


def solve_case(case, add_objective, solver, **options):
    model = case.build_model()
    objective, expected = add_objective(case, model)
    model.objective = pyo.Objective(expr=objective)
    return ps.solve(model, solver, threads=1, **options), expected


@pytest.mark.parametrize("add_objective", OBJECTIVE_BUILDERS)
@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_low_noise_fits_are_proved_optimal(solver, add_objective):
    # Each half of the seeds has every kind of data.
    for seed in select_solver_share(range(10), solver, 2, OBJECTIVE_BUILDERS.index(add_objective)):
        result, expected = solve_case(create_case(seed, 3e3), add_objective, solver)
        assert result.status == "optimal", seed
        assert result.objective == pytest.approx(expected, rel=2e-6), seed


@pytest.mark.filterwarnings("ignore:The solution is not proved optimal")
@pytest.mark.parametrize("add_objective", OBJECTIVE_BUILDERS)
@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_nearly_exact_fits_have_valid_bounds(solver, add_objective):
    for seed in select_solver_share(range(5), solver, 2, OBJECTIVE_BUILDERS.index(add_objective)):
        result, expected = solve_case(create_case(seed, 1e6), add_objective, solver, time_limit=1)
        assert result.bound is None or result.bound <= expected + 2e-6 * abs(expected), seed
        assert result.status != "optimal" or result.objective == pytest.approx(expected, rel=2e-6)


def test_fit_below_solver_resolution_is_not_reported_optimal():
    X, y = generate_problem(0, "dummies")
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(X, y + 1e8 * X[:, np.isin(X, (0, 1)).all(axis=0)][:, 0])
    model.objective = pyo.Objective(expr=model.reg.criterion + model.reg.size)
    with pytest.warns(UserWarning, match="reg is too close to an exact fit"):
        assert ps.solve(model, "highs").status == "feasible"


def test_direct_solve_is_optimal_only_within_reliable_range():
    for strength, status in ((1.0, "optimal"), (3e3, "feasible")):
        case = StrongSignalCase(1, strength)
        model = case.build_model()
        model.objective = pyo.Objective(expr=minimize_cost_with_rss_limit(case, model)[0])
        assert ps.read_fit(model.reg, create_direct_solver("scip").solve(model)).status == status


def test_better_neighbor_rejects_false_optimum_of_trade_off(monkeypatch):
    """The stub solver reports its warm start, the full model, as optimal."""
    case, original_run, solved_models = StrongSignalCase(0, 1.0), Scip.run, []

    def report_start_as_optimal(self, model, parameters):
        solved_models.append(model)
        if len(solved_models) > 1:
            return original_run(self, model, parameters)
        start = pyo.value(model.objective)
        return SolverResult("finished", start, start)

    def minimize_with_cost_variable(case, model):
        # A parent variable disables the local search that precedes the first round.
        model.total = pyo.Var()
        model.budget = pyo.Constraint(expr=model.total == model.total_cost)
        return model.reg.criterion + model.total, (case.aic + case.subset_costs).min()

    monkeypatch.setattr(SubsetHandler, "propose_assignments", lambda *_: [np.ones(P, dtype=bool)])
    monkeypatch.setattr(SearchBackend, "run_heuristic", lambda *_: None)
    adapter = type("FalseOptimumAdapter", (Scip,), {"run": report_start_as_optimal})
    monkeypatch.setitem(ps.solving.adapters.ADAPTERS, "scip", adapter)
    result, expected = solve_case(case, minimize_with_cost_variable, "scip")
    assert (result.status, result.rounds > 1) == ("optimal", True)
    assert result.objective == pytest.approx(expected, rel=2e-6)
