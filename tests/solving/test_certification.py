"""`read_fit` proves or refutes a plain solver's answer by the built-in search."""

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError, fit_reader
from tests.solving.support import build_loss_model, create_direct_solver
from tests.truth import enumerate_ranked_subsets

RNG = np.random.default_rng(4)
X = RNG.normal(size=(20, 3))
Y = X @ [3.4, -2.3, 0] + RNG.normal(size=20)
BEST_VALUE, _, BEST_SUBSET = enumerate_ranked_subsets(X, Y)[0]


@pytest.fixture
def disable_check_search():
    """Override the fixture of conftest.py, so that the search runs."""


def solve_with_bound_error(model, error):
    results = create_direct_solver("scip").solve(model)
    results.problem.lower_bound += error
    return results


@pytest.mark.parametrize("error", [-0.1, 0.1])
@pytest.mark.parametrize("price", [0, 1])
def test_search_proves_optimum_despite_inaccurate_solver_bound(price, error):
    model = build_loss_model(ps.criterion_block(X, Y))
    if price:
        model.objective.set_value(model.reg.criterion + price * model.reg.selected[0])
    fit = ps.read_fit(model.reg, solve_with_bound_error(model, error))
    assert (fit.status, tuple(fit.selected)) == ("optimal", BEST_SUBSET)
    assert price or fit.bound == pytest.approx(BEST_VALUE, abs=1e-4)


def test_unfinished_search_proves_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 7)) @ rng.normal(size=(7, 7))
    model = build_loss_model(
        ps.fixed_size_block(X, X @ rng.normal(size=7) + rng.normal(size=12), 3)
    )
    model.reg.coef[0].setlb(-100)
    results = solve_with_bound_error(model, -0.1)
    assert ps.read_fit(model.reg, results).status == "optimal"
    monkeypatch.setattr(fit_reader, "_CHECK_NODE_LIMIT", 1)
    assert ps.read_fit(model.reg, results).status == "feasible"


def test_suboptimal_solution_keeps_valid_solver_bound():
    model = build_loss_model(ps.criterion_block(X, Y))
    bound = create_direct_solver("scip").solve(model).problem.lower_bound
    model.reg.selected[0].fix(0)
    results = create_direct_solver("scip").solve(model)
    model.reg.selected[0].unfix()
    results.problem.lower_bound = bound - 0.1
    fit = ps.read_fit(model.reg, results)
    assert fit.status == "feasible"
    assert 0 not in fit.selected
    assert "a better solution exists" in fit.message
    assert BEST_VALUE - 1 < fit.bound < BEST_VALUE - 0.01


def test_false_infeasibility_is_reported_as_solver_failure():
    model = build_loss_model(ps.criterion_block(X, Y))
    model.fault = pyo.Constraint(expr=model.reg.size >= 4)
    results = create_direct_solver("scip").solve(model, load_solutions=False)
    with pytest.raises(ps.InfeasibleError):
        ps.read_fit(model.reg, results)
    model.del_component(model.fault)
    with pytest.raises(SolverFailedError, match="but it has a solution"):
        ps.read_fit(model.reg, results)


def test_plain_optimum_under_prices_is_checked_by_the_search():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 5))
    X[:, 1:3] = X[:, :1] + 0.01 * X[:, 1:3]
    y = 100 * (X[:, 1] - X[:, 2]) + rng.normal(0, 0.3, 60)
    X[:, 3] = y + 0.1 * X[:, 3]  # The best column, but for its price.
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(X, y, "bic")
    price = 30 * model.reg.size + 1000 * model.reg.selected[3]
    model.objective = pyo.Objective(expr=model.reg.criterion + price)
    pyo.TransformationFactory("subset.formulate").apply_to(model, solver="appsi_highs")
    # The empty model is a local optimum; this constraint makes the solver report it as global.
    model.fault = pyo.Constraint(expr=sum(model.reg.selected.values()) <= 0)
    results = pyo.SolverFactory("appsi_highs").solve(model)
    model.del_component(model.fault)
    fit = ps.read_fit(model.reg, results)
    assert (fit.selected, fit.status) == ([], "feasible")
    assert "better than the solver's bound" in fit.message
