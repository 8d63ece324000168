"""The Blocks as Pyomo components, with solvers called directly."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError
from tests.solving.support import (
    CPLEX,
    GUROBI,
    SOLVERS,
    build_loss_model,
    create_direct_solver,
    solve_and_read_fit,
)
from tests.truth import CRITERIA, KINDS, enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("error")
X, Y = generate_problem(1, "correlated", n=25, p=6)
RANKING = enumerate_ranked_subsets(X, Y)
BLOCK_OPTIONS = [
    {},
    {"sos1_size": True},
    {"link": "big_m"},
    {"formulation": "quadratic"},
    {"formulation": "linear"},
    {"formulation": "paper"},
    {"formulation": "paper", "big_m": 10},
    {"formulation": "paper", "link": "big_m", "sos1_size": True},
    {"formulation": "paper_standard", "big_m": 10},
]


def assert_direct_solve_matches_enumeration(solver, options):
    for size in (None, 2):
        block = (
            ps.fixed_size_block(X, Y, size, **options)
            if size
            else ps.criterion_block(X, Y, **options)
        )
        model = build_loss_model(block)
        value, _, subset = next(entry for entry in RANKING if size in (None, entry[1]))
        # At its default gap of 0, SCIP branches on rounding error for seconds.
        gap_options = {"limits/gap": 1e-5} if solver == "scip" and options else {}
        fit = ps.read_fit(block, create_direct_solver(solver).solve(model, options=gap_options))
        assert fit.selected == list(subset)
        assert fit.value == pytest.approx(value)
        assert fit.bound == pytest.approx(value, abs=2e-2)
        assert pyo.value(block.criterion) == pytest.approx(value, abs=1e-2)
        assert pyo.value(block.rss) == pytest.approx(fit.rss, rel=1e-3)
        assert [c.value for c in block.coef.values()] == pytest.approx(list(fit.coef), abs=2e-2)
        assert block.intercept.value == pytest.approx(fit.intercept, abs=2e-2)
        if "paper" in options.get("formulation", ""):
            fit = solve_and_read_fit(model, solver)
            assert (fit.selected, fit.status, fit.cuts) == (list(subset), "optimal", ())


@pytest.mark.parametrize("options", BLOCK_OPTIONS, ids=str)
@pytest.mark.parametrize("solver", ["scip", GUROBI, CPLEX])
def test_formulations_in_direct_solve(solver, options):
    assert_direct_solve_matches_enumeration(solver, options)


@pytest.mark.parametrize(("solver", "formulation"), [("scip", "log"), ("highs", "linear")])
def test_solver_specific_formulations_in_direct_solve(solver, formulation):
    assert_direct_solve_matches_enumeration(solver, {"formulation": formulation})


@pytest.mark.parametrize(("seed", "criterion"), list(enumerate(CRITERIA)))
def test_every_criterion_in_direct_scip_solve(seed, criterion):
    X, y = generate_problem(seed, KINDS[seed % len(KINDS)], p=6)
    model = build_loss_model(ps.criterion_block(X, y, criterion))
    fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model))
    assert (fit.value, fit.status) == (
        pytest.approx(enumerate_ranked_subsets(X, y, criterion)[0][0]),
        "optimal",
    )


def test_read_fit_accepts_contrib_results():
    from pyomo.contrib.solver.common.factory import SolverFactory

    model = build_loss_model(ps.criterion_block(X, Y))
    results = SolverFactory("scip_direct").solve(model, solver_options={"display/verblevel": 0})
    fit = ps.read_fit(model.reg, results)
    assert (fit.selected, fit.status) == (list(RANKING[0][2]), "optimal")


def test_least_squares_bound_is_rejected_under_coefficient_constraints():
    model = build_loss_model(ps.criterion_block(X, Y, formulation="linear"))
    model.reg.coef[RANKING[0][2][0]].fix(0)
    fit = ps.read_fit(model.reg, create_direct_solver("highs").solve(model))
    assert (fit.status, fit.bound) == ("feasible", None)
    assert "assume least-squares" in fit.message


def test_solve_loads_feasible_values_without_modifying_constraints():
    for options in BLOCK_OPTIONS[:6]:
        model = build_loss_model(ps.criterion_block(X, Y, **options))
        original_constraints = [
            (c.name, c.active, str(c.expr)) for c in model.component_data_objects(pyo.Constraint)
        ]
        ps.solve(model, "scip")
        constraints = list(model.component_data_objects(pyo.Constraint))
        assert original_constraints == [(c.name, c.active, str(c.expr)) for c in constraints]
        assert min(constraint.slack() for constraint in constraints) > -1e-7
        assert not any(v.fixed for v in model.component_data_objects(pyo.Var))


def test_pickled_size_is_independent_of_row_count():
    sizes = [len(pickle.dumps(ps.criterion_block(*generate_problem(0, n=n)))) for n in (50, 50_000)]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_read_fit_requires_integral_solution():
    model = build_loss_model(ps.criterion_block(X, Y))
    with pytest.raises(ValueError, match="no solution"):
        ps.read_fit(model.reg)
    with pytest.raises(TypeError, match="one regression Block"):
        ps.read_fit(model)
    for variable in model.reg.selected.values():
        variable.domain = pyo.UnitInterval
    results = create_direct_solver("scip").solve(model)
    with pytest.raises(ValueError, match="relaxed"):
        ps.read_fit(model.reg, results)
    with pytest.raises(ValueError, match="relaxed"):
        ps.read_fit(model.reg, ps.solve(model))


def test_read_fit_rejects_stale_values_and_unrelated_results():
    model = build_loss_model(ps.criterion_block(X, Y))
    timed_out_results = create_direct_solver("scip").solve(model, timelimit=0, load_solutions=False)
    with pytest.raises(SolverFailedError, match=r"stopped \(time_limit\) without a solution"):
        ps.read_fit(model.reg, timed_out_results)
    first = ps.solve(model, "scip")
    assert ps.read_fit(model.reg).status == "feasible"
    with pytest.raises(SolverFailedError, match="without a solution"):
        ps.read_fit(model.reg, timed_out_results)
    model.reg.size.fix(1)
    assert ps.read_fit(model.reg, ps.solve(model, "scip")).size == 1
    assert ps.read_fit(model.reg, first).selected == list(RANKING[0][2])
    with pytest.raises(ValueError, match="did not include"):
        ps.read_fit(build_loss_model(ps.criterion_block(X, Y)).reg, first)


def build_response_block(block, index):
    return ps.criterion_block(X, [Y, X[:, 0] - X[:, 5] + np.sin(np.arange(25))][index])


@pytest.mark.parametrize("solver", SOLVERS)
def test_indexed_blocks_with_shared_support_clone_and_pickle(solver):
    model = pyo.ConcreteModel()
    model.reg = ps.CriterionBlock([0, 1], rule=build_response_block)
    model.shared_support = pyo.ConstraintList()
    for j in model.reg[0].features:
        model.shared_support.add(model.reg[0].selected[j] == model.reg[1].selected[j])
    model.objective = pyo.Objective(expr=sum(block.criterion for block in model.reg.values()))
    second_values = {
        s: v for v, _, s in enumerate_ranked_subsets(X, X[:, 0] - X[:, 5] + np.sin(np.arange(25)))
    }
    value, subset = min((v + second_values[s], s) for v, _, s in RANKING)
    for copy in (model.clone(), pickle.loads(pickle.dumps(model))):
        result = ps.solve(copy, solver, threads=1)
        assert (result.objective, result.status) == (pytest.approx(value), "optimal")
        for block in copy.reg.values():
            fit = ps.read_fit(block, result)
            assert (fit.selected, fit.bound, fit.status) == (list(subset), None, "optimal")
    assert all(variable.value is None for variable in model.component_data_objects(pyo.Var))


def test_abstract_model_and_mutable_parameters():
    abstract = pyo.AbstractModel()
    abstract.max_size = pyo.Param(mutable=True)
    abstract.reg = ps.CriterionBlock(X=X, y=Y, criterion="aic")
    abstract.pair = ps.FixedSizeBlock([0], X=X, y=Y, size=2)
    abstract.limit = pyo.Constraint(rule=lambda m: m.reg.size <= m.max_size)
    abstract.objective = pyo.Objective(rule=lambda m: m.reg.loss)
    with pytest.raises(TypeError, match="create_instance"):
        ps.solve(abstract)
    model = abstract.create_instance({None: {"max_size": {None: 1}}})
    model.pair.deactivate()
    for max_size, solver in [(1, "scip"), (2, "highs"), (6, None)]:
        model.max_size = max_size
        expected = next(subset for _, size, subset in RANKING if size <= max_size)
        assert solve_and_read_fit(model, solver).selected == list(expected)


def test_names_and_values_do_not_depend_on_order():
    table = pd.DataFrame(X, columns=["x1", "x10", "log(x)", "a:b", "温度", "b"])
    shuffled = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    first = solve_and_read_fit(build_loss_model(ps.criterion_block(table, Y)), "scip")
    second = solve_and_read_fit(
        build_loss_model(ps.criterion_block(shuffled, Y[shuffled.index])), "scip"
    )
    assert set(first.selected) == set(second.selected)
    assert dict(second.coef) == pytest.approx(dict(first.coef))


def test_predict_and_expression():
    model = build_loss_model(ps.criterion_block(X, Y))
    fit = solve_and_read_fit(model, "scip")
    assert pyo.value(model.reg.predict(X[3])) == pytest.approx(fit.predict(X)[3])
    input_model = pyo.ConcreteModel()
    input_model.x = pyo.Var(range(6), bounds=(-1, 1))
    input_model.objective = pyo.Objective(expr=fit.expression(input_model.x), sense=pyo.maximize)
    create_direct_solver("highs").solve(input_model)
    assert pyo.value(input_model.objective) == pytest.approx(fit.intercept + fit.coef.abs().sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formulation": "cone"}, "Did you mean 'conic'"),
        ({"link": "bigm"}, "Did you mean 'big_m'"),
        ({"big_m": -1}, "positive, finite"),
        ({"big_m": 5, "link": "sos1"}, "does not use big_m"),
        ({"formulation": "outer"}, "Pass it to solve"),
        ({"criterion": "aicx"}, "criterion"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ps.criterion_block(X, Y, **options)
