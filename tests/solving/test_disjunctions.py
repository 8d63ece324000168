"""Blocks in and around Disjuncts, through `solve` and Pyomo's GDP transformations."""

import gc

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunct, Disjunction

import pyomo_subset as ps
from pyomo_subset.solving import UnsupportedModelError, export
from tests.solving.support import compute_aic, compute_constrained_rss, list_subsets
from tests.solving.test_transformation import X, Y, create_interface, enumerate_aic, formulate

CANDIDATE_SETS, FEES = [[0, 1, 2], [1, 3], [2, 3]], [9.0, 0.0, 1.0]
SPLITS = (16, 24)


def compute_best_aic(rows, columns):
    data, response = X[rows][:, columns], Y[rows]
    return min(
        compute_aic(compute_constrained_rss(data, response, s, []), len(s), len(response))
        for s in list_subsets(len(columns))
    )


def build_candidate_case():
    """Return a choice between candidate sets, each with a fee, and its least cost."""
    model = pyo.ConcreteModel()
    model.cost = pyo.Var()
    model.option = Disjunct(range(3))
    for option, columns, fee in zip(model.option.values(), CANDIDATE_SETS, FEES, strict=True):
        option.reg = ps.criterion_block(X[:, columns], Y)
        option.link = pyo.Constraint(expr=model.cost == option.reg.criterion + fee)
    model.choice = Disjunction(expr=list(model.option.values()))
    model.objective = pyo.Objective(expr=model.cost)
    costs = [
        compute_best_aic(slice(None), c) + f for c, f in zip(CANDIDATE_SETS, FEES, strict=True)
    ]
    return model, min(costs)


def build_regime_case():
    """Return a choice of the row at which two regressions meet, and its least total AIC."""
    model = pyo.ConcreteModel()
    model.cost = pyo.Var(range(2))
    model.split = Disjunct(SPLITS)
    totals = []
    for row, split in model.split.items():
        regimes = slice(row), slice(row, None)
        split.reg = ps.CriterionBlock(
            range(2),
            rule=lambda _, i, regimes=regimes: ps.criterion_block(
                X[regimes[i]][:, [0, 2]], Y[regimes[i]]
            ),
        )
        split.links = pyo.ConstraintList()
        for index, block in split.reg.items():
            split.links.add(model.cost[index] >= block.criterion)
        totals.append(sum(compute_best_aic(rows, [0, 2]) for rows in regimes))
    model.choice = Disjunction(expr=list(model.split.values()))
    model.objective = pyo.Objective(expr=sum(model.cost.values()))
    return model, min(totals)


def build_outer_block_model():
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(X, Y)
    model.objective = pyo.Objective(expr=model.reg.criterion)
    return model


def build_coefficient_case():
    """Return a Block one of whose coefficients must be far from 0, on either side."""
    model = build_outer_block_model()
    model.choice = Disjunction(expr=[[model.reg.coef[0] >= 0.3], [model.reg.coef[0] <= -1]])
    sides = [([-1, 0, 0, 0, 0], -0.3), ([1, 0, 0, 0, 0], -1.0)]
    return model, min(enumerate_aic([side])[0] for side in sides)


def build_nested_case():
    """Return `size <= 1`, or else term 1 together with the absence of term 0 or of term 3."""
    model = build_outer_block_model()
    selected = model.reg.selected
    model.small, model.large = Disjunct(), Disjunct()
    model.small.limit = pyo.Constraint(expr=model.reg.size <= 1)
    model.large.term = pyo.Constraint(expr=selected[1] == 1)
    model.large.choice = Disjunction(expr=[[selected[0] == 0], [selected[3] == 0]])
    model.choice = Disjunction(expr=[model.small, model.large])
    return model, enumerate_aic(allowed=lambda s: len(s) <= 1 or (1 in s and not {0, 3} <= {*s}))[0]


CASES = [build_candidate_case, build_regime_case, build_coefficient_case, build_nested_case]


def read_chosen_fits(model, results):
    blocks = model.component_data_objects(pyo.Block, descend_into=(pyo.Block, Disjunct))
    fits = [ps.read_fit(block, results) for block in blocks if hasattr(block, "features")]
    return [fit for fit in fits if "is not chosen" not in (fit.message or "")]


@pytest.mark.parametrize(
    ("build_case", "solver"),
    [*((case, None) for case in CASES), (CASES[0], "highs"), (CASES[2], "scip")],
)
def test_solve_finds_enumerated_optimum(build_case, solver):
    model, expected = build_case()
    result = ps.solve(model, solver)
    assert (result.status, result.solver) == ("optimal", solver or "subset_bnb")
    assert [result.objective, pyo.value(model.objective)] == pytest.approx([expected] * 2, abs=1e-4)
    assert sum(disjunct.indicator_var.value for disjunct in model.choice.disjuncts) == 1


@pytest.mark.parametrize(
    ("build_case", "method", "name"),
    [
        (build_candidate_case, "gdp.bigm", "highs"),
        (build_candidate_case, "gdp.hull", "scip_direct"),
        (build_regime_case, "gdp.hull", "highs"),
        (build_coefficient_case, "gdp.hull", "scip_direct"),
        (build_nested_case, "gdp.bigm", "highs"),
    ],
)
def test_gdp_transformation_finds_enumerated_optimum(build_case, method, name):
    model, expected = build_case()
    model = formulate(pyo.TransformationFactory(method).create_using(model), name)
    results = create_interface(name).solve(model)
    assert pyo.value(model.objective) == pytest.approx(expected, abs=1e-3)
    assert {fit.status for fit in read_chosen_fits(model, results)} == {"optimal"}
    assert ps.solve(model).objective == pytest.approx(expected, abs=1e-4)


def test_only_the_chosen_block_has_an_optimal_fit():
    model, expected = build_candidate_case()
    results = ps.solve(model, "subset_bnb")
    for option, fee in zip(model.option.values(), FEES, strict=True):
        fit = ps.read_fit(option.reg, results)
        if option.indicator_var.value:
            assert (fit.status, fit.value + fee) == ("optimal", pytest.approx(expected))
        else:
            assert fit.status == "feasible"
            assert f"{option.name} is not chosen" in fit.message


def test_deactivated_disjunct_is_never_chosen():
    model = build_candidate_case()[0]
    model.option[0].deactivate()
    model.option[2].deactivate()
    expected = compute_best_aic(slice(None), CANDIDATE_SETS[1]) + FEES[1]
    assert ps.solve(model).objective == pytest.approx(expected)


def test_coefficient_constraints_hold_only_in_the_chosen_disjunct():
    model = build_candidate_case()[0]
    for option in model.option.values():
        option.link.set_value(model.cost >= option.reg.criterion)
    model.option[2].limit = pyo.Constraint(expr=model.option[2].reg.intercept <= -50)
    result = ps.solve(model, "subset_bnb")
    expected = min(compute_best_aic(slice(None), columns) for columns in CANDIDATE_SETS[:2])
    assert (result.status, result.objective) == ("optimal", pytest.approx(expected))


def test_solve_leaves_no_variable_of_its_own_in_the_users_sums():
    model = build_outer_block_model()
    first, second = model.reg.selected[0], model.reg.selected[2]
    model.choice = Disjunction(expr=[[first + second <= 1], [first + second >= 3]])
    ps.solve(model)
    gc.collect()
    expected = enumerate_aic(allowed=lambda subset: not {0, 2} <= {*subset})[0]
    assert ps.solve(model.clone()).objective == pytest.approx(expected)


def test_constraint_without_a_bound_goes_to_scip():
    model = build_outer_block_model()
    model.x = pyo.Var()
    model.choice = Disjunction(
        expr=[[model.x >= 1, model.reg.size <= 1], [model.x <= -1, model.reg.selected[2] == 0]]
    )
    result = ps.solve(model)
    expected = enumerate_aic(allowed=lambda s: len(s) <= 1 or 2 not in s)[0]
    assert (result.solver, result.objective) == ("scip", pytest.approx(expected))
    assert abs(model.x.value) >= 1


def test_change_after_gdp_transformation_is_reported():
    model = build_coefficient_case()[0]
    model.reg.coef[1].setlb(-50)
    pyo.TransformationFactory("gdp.bigm").apply_to(formulate(model, "scip"))
    model.reg.selected[2].fix(0)
    fit = ps.read_fit(model.reg, create_interface("scip_direct").solve(model))
    assert fit.status == "feasible"
    assert "bounds on reg.coef[0]" in fit.message
    sides = [([-1, 0, 0, 0, 0], -0.3), ([1, 0, 0, 0, 0], -1.0)]
    expected = min(enumerate_aic([side], allowed=lambda s: 2 not in s)[0] for side in sides)
    assert ps.solve(model).objective == pytest.approx(expected)


def test_unsupported_uses_are_rejected_by_name(tmp_path):
    model = build_candidate_case()[0]
    with pytest.raises(UnsupportedModelError, match="choice is a Disjunction"):
        export(model, tmp_path / "a.nl")
    model.floor = pyo.Constraint(expr=model.cost >= 50)
    with pytest.raises(UnsupportedModelError, match=r"option\[0\]\.link.*asks for a larger"):
        ps.solve(model)
    model = build_candidate_case()[0]
    model.option[0].link.set_value(model.cost >= model.option[0].reg.loss)
    with pytest.raises(UnsupportedModelError, match=r"option\[0\]\.reg\.loss"):
        ps.solve(model)
    model.option[0].objective = pyo.Objective(expr=model.cost)
    with pytest.raises(UnsupportedModelError, match=r"Declare it outside option\[0\]"):
        ps.solve(model)
    model = pyo.ConcreteModel()
    model.reg = ps.criterion_block(np.column_stack([X, X[:, 0]]), Y)
    model.objective = pyo.Objective(expr=model.reg.loss)
    model.choice = Disjunction(expr=[[model.reg.coef[0] >= 1], [model.reg.coef[0] <= -1]])
    with pytest.raises(UnsupportedModelError, match=r"reg\.coef\[0\], which has no proven bounds"):
        pyo.TransformationFactory("gdp.hull").apply_to(model)
