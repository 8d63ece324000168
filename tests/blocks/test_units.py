"""The conversion to the user's units does not change what a plain solver proves."""

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from tests.solving.support import build_loss_model, create_direct_solver
from tests.truth import enumerate_ranked_subsets

RNG = np.random.default_rng(1)
X = RNG.normal(size=(20, 3))
Y = X @ [1.0, -2.0, 0] + RNG.normal(size=20)
BEST_VALUE = enumerate_ranked_subsets(X, Y)[0][0]
COEFFICIENTS, (RSS,) = np.linalg.lstsq(np.column_stack([X[:, :2], np.ones(20)]), Y, rcond=None)[:2]


@pytest.mark.parametrize("column_unit", [1e-10, 1e6, 1e12, 1e14])
@pytest.mark.parametrize("solver", ["scip", "highs"])
def test_solver_bound_is_valid_in_any_column_unit(solver, column_unit):
    model = build_loss_model(ps.criterion_block(X * [1, column_unit, 1], Y, variance=1.0))
    if solver == "highs":
        pyo.TransformationFactory("subset.formulate").apply_to(model, solver=solver)
    fit = ps.read_fit(model.reg, create_direct_solver(solver).solve(model))
    assert (fit.status, fit.selected) == ("optimal", [0, 1])
    assert fit.bound == pytest.approx(RSS + 2 * 2, abs=1e-4)


@pytest.mark.parametrize("response_unit", [1e-6, 1e6])
def test_criterion_is_solved_in_any_response_unit(response_unit):
    model = build_loss_model(ps.criterion_block(X, Y * response_unit))
    model.objective.set_value(model.reg.criterion)
    results = create_direct_solver("scip").solve(model, options={"limits/nodes": 200})
    expected = BEST_VALUE + 2 * len(Y) * np.log(response_unit)
    assert results.problem.lower_bound == pytest.approx(expected, abs=1e-3)
    values = [model.reg.coef[0].value, model.reg.coef[1].value, model.reg.intercept.value]
    assert np.divide(values, response_unit) == pytest.approx(COEFFICIENTS, abs=0.01)


def test_rounding_error_of_the_rows_is_far_below_the_feasibility_tolerance():
    model = build_loss_model(ps.criterion_block(X + 1e5, 1e6 * (Y + 1e3 * X[:, 0])))
    ps.solve(model)
    for constraint in model.reg.formulation.units.values():
        terms = [abs(pyo.value(term)) for term in constraint.body.args]
        assert abs(constraint.slack()) <= 1e-12 * max(terms)
        # A row of two terms multiplies by a power of 2, which is exact.
        assert len(terms) == 2 or max(terms) * 1e-16 < 1e-9


@pytest.mark.parametrize("column_unit", [1e-12, 1e19])
def test_solver_bound_is_rejected_in_extreme_units(column_unit):
    model = build_loss_model(ps.criterion_block(X * [1, 1, column_unit], Y))
    fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model))
    assert (fit.status, fit.bound) == ("feasible", None)
    assert "too large or too small" in fit.message
