"""`at_most`, and Params as `size`, `max_size` and `keep`, against enumeration."""

import itertools
import math
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from tests.solving.support import (
    CPLEX,
    GUROBI,
    SOLVERS,
    build_loss_model,
    compute_constrained_rss,
    create_direct_solver,
    list_subsets,
    solve_and_read_fit,
)
from tests.truth import enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("error")
X, Y = generate_problem(1, "correlated", n=25, p=6)
AIC_RANKING = enumerate_ranked_subsets(X, Y)
RSS_RANKING = enumerate_ranked_subsets(X, Y, lambda _: 0)
# Each Block with a mutable limit k, its ranking, and the sizes that k allows.
SWEEPS = {
    "size": (lambda k, **o: ps.fixed_size_block(X, Y, k, **o), AIC_RANKING, int.__eq__),
    "at_most": (
        lambda k, **o: ps.fixed_size_block(X, Y, k, at_most=True, **o),
        RSS_RANKING,
        int.__le__,
    ),
    "max_size": (lambda k, **o: ps.criterion_block(X, Y, max_size=k, **o), AIC_RANKING, int.__le__),
}


def build_param_model(create_block, value):
    model = pyo.ConcreteModel()
    model.k = pyo.Param(initialize=value, mutable=True)
    model.reg = create_block(model.k)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


def assert_sweep_matches_enumeration(name, solve_model, sizes=(1, 4, 0), **options):
    create_block, ranking, is_allowed = SWEEPS[name]
    model = build_param_model(lambda k: create_block(k, **options), 2)
    for size in sizes:
        model.k.set_value(size)
        value, _, subset = next(entry for entry in ranking if is_allowed(entry[1], size))
        fit = ps.read_fit(model.reg, solve_model(model))
        assert (fit.selected, fit.status) == (list(subset), "optimal")
        assert fit.value == pytest.approx(value)
        assert pyo.value(model.reg.criterion) == pytest.approx(value, abs=1e-2)


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.parametrize("solver", [None, *SOLVERS])
def test_param_sweep_through_solve(solver, name):
    def solve_model(model):
        result = ps.solve(model, solver, threads=1)
        assert result.objective == pytest.approx(pyo.value(model.objective), abs=1e-6)
        return result

    assert_sweep_matches_enumeration(name, solve_model)


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.parametrize("solver", ["scip", "highs", GUROBI, CPLEX])
def test_param_sweep_through_direct_solver(solver, name):
    options = {"formulation": "linear"} if solver == "highs" else {}
    direct_solver = create_direct_solver(solver)
    if solver == "gurobi":
        direct_solver.options["MIPGap"] = 0  # The default gap is too wide for a proof.
    assert_sweep_matches_enumeration(name, direct_solver.solve, (1, 3), **options)


@pytest.mark.parametrize("formulation", ["quadratic", "log", "paper"])
def test_mutable_size_in_other_formulations(formulation):
    solve_model = create_direct_solver("scip").solve
    assert_sweep_matches_enumeration("size", solve_model, [1], formulation=formulation)


def test_direct_solve_proves_small_size_of_nearly_exact_fit():
    y = X[:, :3] @ [3, 2, 1] + 1e-5 * Y
    model = build_param_model(lambda k: ps.fixed_size_block(X, y, k), 4)
    model.k.set_value(1)
    fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model, timelimit=20))
    value = enumerate_ranked_subsets(X, y, allowed=lambda _, size: size == 1)[0][0]
    assert (fit.value, fit.status) == (pytest.approx(value), "optimal")


@pytest.mark.parametrize("solver", [None, *SOLVERS])
def test_at_most_matches_enumeration_where_fewer_terms_are_best(solver):
    # Every slope is at least 1 if selected, so the best subset does not use all five terms.
    model = build_loss_model(ps.fixed_size_block(X, Y, 5, at_most=True))
    model.floor = pyo.Constraint(range(6), rule=lambda m, j: m.reg.coef[j] >= m.reg.selected[j])
    rss, subset = min(
        (compute_constrained_rss(X, Y, s, [(-np.eye(7)[j], -1) for j in s]), s)
        for s in list_subsets(6)
        if len(s) <= 5
    )
    fit = solve_and_read_fit(model, solver)
    assert len(subset) < 5
    assert (fit.selected, fit.status) == (list(subset), "optimal")
    assert fit.value == pytest.approx(25 * math.log(rss / 25), abs=1e-3)


@pytest.mark.parametrize("solver", [None, "scip", "highs"])
def test_at_most_exceeds_rank_of_dependent_columns(solver):
    dependent, y = generate_problem(2, "dependent", n=25, p=6)
    value, size, _ = enumerate_ranked_subsets(dependent, y, lambda _: 0)[0]
    block = ps.fixed_size_block(dependent, y, 6, at_most=True)
    fit = solve_and_read_fit(build_loss_model(block), solver)
    assert (fit.size, fit.value, fit.status) == (size, pytest.approx(value), "optimal")


@pytest.mark.parametrize("name", ["size", "max_size"])
def test_mutable_limit_with_more_columns_than_rows(name):
    wide, y = generate_problem(3, n=7, p=7)
    factory = ps.fixed_size_block if name == "size" else ps.criterion_block
    model = build_param_model(lambda k: factory(wide, y, **{name: k}), 1)
    model.k.set_value(3)
    ranking = enumerate_ranked_subsets(wide, y, allowed=lambda _, k: SWEEPS[name][2](k, 3))
    assert solve_and_read_fit(model, None).value == pytest.approx(ranking[0][0])


def test_param_is_followed_in_copies_and_abstract_models():
    abstract = pyo.AbstractModel()
    abstract.k = pyo.Param(initialize=1, mutable=True)
    abstract.reg = ps.FixedSizeBlock(X=X, y=Y, size=abstract.k + 1)
    abstract.objective = pyo.Objective(rule=lambda m: m.reg.loss)
    model = build_param_model(lambda k: ps.fixed_size_block(X, Y, k + 1), 1)
    for copy in (abstract.create_instance(), model.clone(), pickle.loads(pickle.dumps(model))):
        copy.k.set_value(2)
        assert solve_and_read_fit(copy, None).size == 3
    assert solve_and_read_fit(model, None).size == 2
    model.k.set_value(6)
    with pytest.raises(ps.InfeasibleError):
        ps.solve(model)


def test_immutable_param_is_a_constant():
    model = pyo.ConcreteModel()
    model.k = pyo.Param(initialize=2)
    assert ps.fixed_size_block(X, Y, model.k).problem.objective.sizes.tolist() == [2]
    assert ps.criterion_block(X, Y, max_size=model.k).problem.objective.sizes.tolist() == [0, 1, 2]


@pytest.mark.parametrize("route", ["search", "scip", "direct"])
def test_trimmed_block_follows_keep_and_max_size(route):
    A, y = X[:8, :2], Y[:8] + 9 * (np.arange(8) == 3)
    model = pyo.ConcreteModel()
    model.keep, model.k = (pyo.Param(initialize=value, mutable=True) for value in (7, 1))
    model.reg = ps.TrimmedBlock(rule=lambda _: ps.trimmed_block(A, y, model.keep, model.k))
    model.objective = pyo.Objective(expr=model.reg.loss)
    for keep, size in [(8, 1), (6, 2)]:
        model.keep, model.k = keep, size
        expected = min(
            compute_constrained_rss(A[rows], y[rows], subset, [])
            for rows in map(list, itertools.combinations(range(8), keep))
            for subset in itertools.combinations(range(2), size)
        )
        if route == "direct":
            fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model))
        else:
            fit = solve_and_read_fit(model, None if route == "search" else route)
        assert (fit.n, fit.rss, fit.status) == (keep, pytest.approx(expected), "optimal")
        assert pyo.value(model.reg.criterion) == pytest.approx(fit.value, abs=1e-2)
    model.keep = 0.8
    with pytest.raises(ValueError, match=r"number of rows, not a fraction; got 0\.8"):
        ps.solve(model)


def test_invalid_limits_are_rejected():
    model = pyo.ConcreteModel()
    model.variable, model.indexed = pyo.Var(), pyo.Param([1, 2], initialize=1)
    model.unset = pyo.Param(mutable=True)
    model.fraction = pyo.Param(initialize=0.9, mutable=True)
    for size, error, message in [
        (model.variable, TypeError, "constrain the Block's size Var"),
        (model.indexed, TypeError, "pass one of its members"),
        (model.unset, ValueError, "size=unset has no value"),
        (model.fraction, ValueError, "size must be an integer"),
    ]:
        with pytest.raises(error, match=message):
            ps.fixed_size_block(X, Y, size)
    with pytest.raises(ValueError, match="at_most must be True or False; got 2"):
        ps.fixed_size_block(X, Y, 2, at_most=2)
    with pytest.raises(ValueError, match="neither may be a mutable Param"):
        ps.trimmed_block(X, Y, model.fraction, link="big_m")
