"""Disjuncts, scaled models, mutable limits, diagnostics and plugins, used together."""

import math

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunct, Disjunction

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError
from pyomo_subset.solving.verification.refitting import Refitter
from tests.solving.support import (
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    list_subsets,
)
from tests.solving.test_disjunctions import (
    build_candidate_case,
    build_coefficient_case,
    build_outer_block_model,
)
from tests.solving.test_traces import generate_weak_signals
from tests.solving.test_transformation import X, Y, create_interface, enumerate_aic, formulate


def compute_min_rss(sizes, data=X):
    subsets = (s for s in list_subsets(data.shape[1]) if len(s) in sizes)
    return min(compute_constrained_rss(data, Y, subset, []) for subset in subsets)


def find_conflicts(model):
    with pytest.raises(ps.InfeasibleError) as caught:
        ps.solve(model)
    assert caught.value.is_irreducible
    return set(caught.value.conflicts)


def test_search_for_disjunct_bounds_gets_a_share_of_the_time_limit(monkeypatch):
    allowed_seconds, initialize = [], Refitter.__init__

    def record_deadline(self, verifier, deadline):
        allowed_seconds.append(deadline.get_remaining_seconds())
        initialize(self, verifier, deadline)

    monkeypatch.setattr(Refitter, "__init__", record_deadline)
    ps.solve(build_coefficient_case()[0], time_limit=400)
    assert 0 < max(allowed_seconds) <= 200


@pytest.mark.parametrize("method", [None, "gdp.bigm"])
def test_conflicts_name_a_disjunction_and_its_constraints(method):
    model = build_candidate_case()[0]
    model.option[0].limit = pyo.Constraint(expr=model.option[0].reg.size >= 4)
    model.option[1].limit = pyo.Constraint(expr=model.option[1].reg.rss <= 1e-3)
    if method:
        pyo.TransformationFactory(method).apply_to(model)
    model.option[2].indicator_var.fix(False)
    model.option[1].reg.intercept.value = 1.0
    expected = {"choice", "option[0].limit", "option[1].limit", "option[2].binary_indicator_var"}
    assert find_conflicts(model) == expected
    assert model.option[1].reg.intercept.value is None
    assert model.option[1].link.equality and model.objective.active


@pytest.mark.parametrize("limit", [-1.0, -30.0])
def test_duals_of_disjunct_constraints_match_finite_differences(limit):
    model = build_outer_block_model()
    coefficient = model.reg.coef[0]
    model.high, model.low = Disjunct(), Disjunct()
    model.high.limit = pyo.Constraint(expr=coefficient >= (30 if limit == -1 else 0.3))
    model.low.limit = pyo.Constraint(expr=coefficient <= limit)
    model.choice = Disjunction(expr=[model.high, model.low])
    model.dual, model.rc = (pyo.Suffix(direction=pyo.Suffix.IMPORT) for _ in range(2))
    ps.solve(model)
    chosen, other = (model.low, model.high) if limit == -1 else (model.high, model.low)
    sign, bound = (1, limit) if limit == -1 else (-1, 0.3)
    values = [enumerate_aic([([sign, 0, 0, 0, 0], sign * (bound + h))])[0] for h in (-1e-4, 1e-4)]
    assert model.dual[chosen.limit] == pytest.approx(np.diff(values)[0] / 2e-4, rel=1e-2)
    assert abs(model.dual[chosen.limit]) > 1 and model.dual[other.limit] == 0
    assert len(model.dual) == 2
    assert {variable.parent_block().name for variable in model.rc} == {"reg"}


def test_plugin_without_loading_restores_the_variables_of_disjuncts():
    model, expected = build_candidate_case()
    results = pyo.SolverFactory("subset").solve(model, load_solutions=False)
    for option in model.option.values():
        assert option.indicator_var.value is None and option.reg.intercept.value is None
    model.solutions.load_from(results)
    (chosen,) = (option for option in model.option.values() if option.indicator_var.value)
    assert [pyo.value(model.cost), pyo.value(chosen.link.body)] == pytest.approx(
        [expected, pyo.value(chosen.link.upper)], abs=1e-4
    )


def test_plugin_solves_a_scaled_model_with_duals():
    model = build_outer_block_model()
    model.limit = pyo.Constraint(expr=model.reg.coef[0] + model.reg.coef[2] <= -5)
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    model.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    model.scaling_factor.update([(model.reg.coef, 0.1), (model.objective, 7), (model.limit, 3)])
    scaling = pyo.TransformationFactory("core.scale_model")
    results = pyo.SolverFactory("subset").solve(scaled := scaling.create_using(model))
    scaling.propagate_solution(scaled, model)
    values = [enumerate_aic([([1, 0, 1, 0, 0], -5 + h)])[0] for h in (-1e-4, 0, 1e-4)]
    assert results.subset_result.objective == pytest.approx(7 * values[1])
    assert ps.read_fit(model.reg, results).value == pytest.approx(values[1])
    assert model.dual[model.limit] == pytest.approx((values[2] - values[0]) / 2e-4, rel=1e-2)
    assert ps.read_fit(scaled.reg, results).status == "optimal"
    scaled.reg.scaled_size.setub(0)
    with pytest.warns(UserWarning, match="does not satisfy"):
        assert ps.read_fit(scaled.reg, results).status == "stale"


def build_mutable_size_model(size, at_most):
    size_parameter = pyo.Param(initialize=size, mutable=True)
    model = pyo.ConcreteModel()
    model.k = size_parameter
    model.reg = ps.fixed_size_block(X, Y, model.k, at_most=at_most)
    model.objective = pyo.Objective(expr=model.reg.loss)
    return model


@pytest.mark.parametrize("strengthen", [False, True])
@pytest.mark.parametrize("at_most", [False, True])
@pytest.mark.parametrize("name", ["highs", "scip_direct"])
def test_size_changed_after_formulate_never_gives_a_wrong_optimum(name, at_most, strengthen):
    model = formulate(build_mutable_size_model(2, at_most), name, strengthen=strengthen)
    for size in (2, 1, 4):
        model.k = size
        expected = compute_min_rss([size])
        results = create_interface(name).solve(model, load_solutions=False)
        if len(results.solution):
            model.solutions.load_from(results)
        try:
            fit = ps.read_fit(model.reg, results)
        except SolverFailedError as error:
            assert strengthen and size != 2 and "apply it again" in str(error)
        else:
            assert fit.status == "optimal" or (strengthen and size != 2)
            assert fit.status != "optimal" or fit.rss == pytest.approx(expected)
        fit = ps.read_fit(model.reg, ps.solve(model))
        assert (fit.status, fit.rss) == ("optimal", pytest.approx(expected))


@pytest.mark.parametrize("method", [None, "gdp.bigm", "gdp.hull"])
def test_mutable_size_inside_a_disjunct(method):
    model, candidate_sets = pyo.ConcreteModel(), [[0, 1, 3], [1, 2, 3]]
    model.k, model.cost = pyo.Param(initialize=1, mutable=True), pyo.Var()
    model.option = Disjunct(range(2))
    for option, columns in zip(model.option.values(), candidate_sets, strict=True):
        option.reg = ps.fixed_size_block(X[:, columns], Y, model.k)
        option.link = pyo.Constraint(expr=model.cost >= option.reg.criterion)
    model.choice = Disjunction(expr=list(model.option.values()))
    model.objective = pyo.Objective(expr=model.cost)
    if method:
        pyo.TransformationFactory(method).apply_to(model)
        formulate(model, "highs")
    for size in (1, 3):
        model.k = size
        rss = min(compute_min_rss([size], X[:, columns]) for columns in candidate_sets)
        expected = pytest.approx(compute_aic(rss, size, len(Y)), abs=1e-3)
        if method:
            create_interface("highs").solve(model)
            assert pyo.value(model.cost) == expected
        assert ps.solve(model).objective == expected


@pytest.mark.parametrize("at_most", [False, True])
def test_conflicts_name_a_size_limit(at_most):
    constant = build_loss_model(ps.fixed_size_block(X, Y, 1, at_most=at_most))
    names = "reg.size_limit", "reg: max_size=1" if at_most else "reg: size=1"
    for model, name in zip((build_mutable_size_model(1, at_most), constant), names, strict=True):
        limit = math.sqrt(compute_min_rss([1]) * compute_min_rss([2]))
        model.accurate = pyo.Constraint(expr=model.reg.rss <= limit)
        assert find_conflicts(model) == {"accurate", name}


def test_highs_gets_a_range_as_one_row():
    # Its presolve would merge the two sides without checking the time limit.
    counts = []
    for lower in (None, -1e3):
        model = build_loss_model(ps.criterion_block(X, Y))
        predictions = model.reg.predict(X)
        model.limits = pyo.Constraint(range(len(X)), rule=lambda _, i: (lower, predictions[i], 1e3))  # noqa: B023
        counts.append(ps.solve(model, "highs", strengthen=False).constraint_count)
    assert counts[0] == counts[1] > len(X)


@pytest.mark.parametrize("solver", ["scip", "highs"])
def test_many_linear_constraints_reach_the_solver_and_the_model_file(solver, tmp_path):
    model = build_outer_block_model()
    model.x = pyo.Var(bounds=(-9, 9))  # In no other constraint.
    # Together they imply coef[0] >= 0.3, and no more.
    model.limits = pyo.ConstraintList(rule=[model.reg.coef[0] + model.x >= -i for i in range(60)])
    model.limits.add((0.6, model.reg.coef[0] - model.x, 50))
    model.objective.expr, path = model.reg.loss, tmp_path / "model.nl"
    result = ps.solve(model, solver, strengthen=False, model_file=path)
    expected = enumerate_aic([([-1, 0, 0, 0, 0], -0.3)])[0]
    assert (result.status, result.criterion_value) == ("optimal", pytest.approx(expected, abs=1e-4))
    written_count = int(path.read_text().splitlines()[1].split()[1])
    # SCIP also counts the objective, and an SOS set for each column.
    assert written_count == result.constraint_count - 5 * (solver == "scip") > 60


def test_plugin_passes_on_the_run_options(tmp_path):
    paths = [tmp_path / name for name in ("legacy.log", "run.log", "model.lp")]
    solver, model = pyo.SolverFactory("subset"), build_loss_model(ps.criterion_block(X, Y))
    solver.solve(model, solver="highs", logfile=str(paths[0]))
    model = build_loss_model(ps.criterion_block(*generate_weak_signals(7)))
    options = {"solver": "highs", "strengthen": False, "node_limit": 1}
    results = solver.solve(model, log_file=paths[1], model_file=paths[2], **options)
    assert all("round 1 on highs" in path.read_text() for path in paths[:2])
    assert "binary" in paths[2].read_text()
    assert results.subset_result.nodes == 1
    assert results.solver.termination_condition == pyo.TerminationCondition.maxIterations
