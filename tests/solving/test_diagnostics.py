"""Conflicts, statuses, slacks, relaxations, duals and stale fits, on every backend."""

import dataclasses
import importlib.metadata
import json
import logging
import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.iis.mis import compute_infeasibility_explanation
from pyomo.contrib.solver.common.factory import SolverFactory as NewFactory
from pyomo.contrib.solver.common.results import TerminationCondition
from pyomo.scripting.pyomo_main import main as run_pyomo_command

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError, UnsupportedModelError, dispatch, plugins
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.diagnostics import conflicts
from pyomo_subset.study import make_instance
from tests.solving.support import (
    SOLVERS,
    build_loss_model,
    compute_constrained_rss,
    create_direct_solver,
    list_subsets,
)
from tests.truth import enumerate_ranked_subsets

pytestmark = pytest.mark.filterwarnings("error")
BACKENDS = ["subset_bnb", *SOLVERS]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 4)) * [1, 20, 0.1, 1] + [5, -100, 0, 0]
Y = X @ [2, -0.1, 10, 0] + RNG.normal(size=30)
COSTS = [3, 2, 2, 1]
RSS = {subset: compute_constrained_rss(X, Y, subset, []) for subset in list_subsets(4)}
RANKING = enumerate_ranked_subsets(X, Y, "bic")


def compute_cost(subset):
    return sum(COSTS[term] for term in subset)


def find_min_rss(max_cost):
    return min(rss for subset, rss in RSS.items() if compute_cost(subset) <= max_cost)


def build_budget_model(max_rss=RSS[()], **block_options):
    """Each of at most two crews pays for a cost of 2.5."""
    model = build_loss_model(ps.criterion_block(X, Y, "bic", **block_options))
    model.crews = pyo.Var(domain=pyo.Integers, bounds=(0, 2))
    model.overtime = pyo.Var(bounds=(0, 9))
    model.max_rss = pyo.Param(mutable=True, initialize=max_rss)
    model.cost = pyo.Expression(expr=sum(c * model.reg.selected[j] for j, c in enumerate(COSTS)))
    model.budget = pyo.Constraint(expr=model.cost <= 2.5 * model.crews)
    model.shifts = pyo.Constraint(expr=model.overtime >= model.crews)
    model.accurate = pyo.Constraint(expr=model.reg.rss <= model.max_rss)
    return model


def catch_infeasibility(model, solver=None, **options):
    with pytest.raises(ps.InfeasibleError) as caught:
        ps.solve(model, solver, threads=1, **options)
    return caught.value


@pytest.mark.parametrize("solver", BACKENDS)
def test_conflicts_name_the_constraints_and_the_bound(solver):
    model = build_budget_model(0.9 * find_min_rss(5))
    assert find_min_rss(8) < model.max_rss.value
    error = catch_infeasibility(model, solver)
    assert (error.conflicts, error.is_irreducible) == (["budget", "accurate", "crews"], True)
    assert "crews (bounds 0, 2)" in str(error)
    assert (model.crews.bounds, model.objective.active) == ((0, 2), True)
    assert pickle.loads(pickle.dumps(error)).conflicts == error.conflicts


def test_conflict_in_the_parent_does_not_blame_the_regression():
    model = pyo.ConcreteModel()
    model.plant = plant = build_budget_model()
    plant.demand = pyo.Constraint(expr=plant.overtime >= 10)
    assert catch_infeasibility(plant).conflicts == ["plant.demand", "plant.overtime"]
    plant.overtime.setlb(11)
    assert catch_infeasibility(plant).conflicts == ["plant.overtime"]


@pytest.mark.parametrize(
    ("options", "fixed_values", "expected"),
    [
        ({"include": [1]}, {1: 0}, ["reg.selected[1]", "reg: include=1"]),
        ({"max_size": 1}, {0: 1, 3: 1}, ["reg.selected[0]", "reg.selected[3]", "reg: max_size=1"]),
        (
            {"requires": {0: [1]}, "groups": [[1, 3]], "max_size": 3},
            {0: 1, 3: 0},
            ["reg.selected[0]", "reg.selected[3]", "reg: the group 1, 3", "reg: 0 requires 1"],
        ),
    ],
)
@pytest.mark.parametrize("is_trimmed", [False, True])
def test_conflicts_name_block_options(options, fixed_values, expected, is_trimmed):
    model = build_loss_model(
        ps.trimmed_block(X[:9], Y[:9], 8, **{"max_size": 4} | options)
        if is_trimmed
        else ps.criterion_block(X, Y, **options)
    )
    for term, value in fixed_values.items():
        model.reg.selected[term].fix(value)
    error = catch_infeasibility(model, "scip" if is_trimmed else None)
    assert (error.conflicts, error.is_irreducible) == (expected, True)


def test_conflicts_name_big_m_and_a_size_limit_on_the_criterion():
    model = build_loss_model(ps.criterion_block(X, Y, big_m=0.01))
    model.steep = pyo.Constraint(expr=model.reg.coef[3] >= 1)
    model.small = pyo.Constraint(expr=model.reg.size <= 1)
    assert catch_infeasibility(model).conflicts == ["steep", "reg: big_m=0.01"]
    model = build_loss_model(ps.criterion_block(X, Y, "bic", max_size=2))
    model.good = pyo.Constraint(expr=model.reg.criterion <= RANKING[0][0] + 1)
    assert catch_infeasibility(model).conflicts == ["good", "reg: max_size=2"]


def test_timeout_leaves_an_infeasible_superset(monkeypatch):
    check_feasibility = conflicts._check_feasibility

    def check_until_timeout(model, options, deadline):
        assert deadline.get_remaining_seconds() <= 20
        deadline.end_time = 0.0
        return check_feasibility(model, options, deadline)

    monkeypatch.setattr(conflicts, "_check_feasibility", check_until_timeout)
    error = catch_infeasibility(build_budget_model(0.9 * find_min_rss(5)), time_limit=20)
    assert {"budget", "accurate", "crews"} < set(error.conflicts)
    assert not error.is_irreducible and "time limit" in str(error)


@pytest.mark.parametrize("name", ["subset", "subset_bnb"])
def test_plugin_returns_the_condition_without_loading(name):
    model = build_budget_model(0.5 * RSS[0, 1, 2, 3])
    model.reg.size.value = 1
    results = pyo.SolverFactory(name).solve(model, load_solutions=False)
    assert results.solver.termination_condition == pyo.TerminationCondition.infeasible
    assert (len(results.solution), results.conflicts, model.reg.size.value) == (0, ["accurate"], 1)
    with pytest.raises(ps.InfeasibleError):
        ps.read_fit(model.reg, results)
    with pytest.raises(ps.InfeasibleError, match="accurate"):
        pyo.SolverFactory(name).solve(model)
    results = NewFactory(name).solve(
        model, load_solutions=False, raise_exception_on_nonoptimal_result=False
    )
    assert results.termination_condition == TerminationCondition.provenInfeasible


def test_plugin_returns_unbounded_without_loading():
    model = build_loss_model(ps.criterion_block(X, Y))
    model.free = pyo.Var()
    model.objective.set_value(model.reg.rss + model.free)
    results = pyo.SolverFactory("subset", solver="scip").solve(model, load_solutions=False)
    assert results.solver.termination_condition == pyo.TerminationCondition.unbounded


def test_plugin_forwards_run_options_and_maps_the_node_limit(monkeypatch):
    received = []

    def stop_at_node_limit(verifier, options, deadline):
        received.append((options.log_file, options.node_limit, options.model_file))
        result = dispatch.run_backend(verifier, type(options)(), deadline)
        return dataclasses.replace(result, statuses=("node_limit",))

    module = importlib.import_module("pyomo_subset.solving.solve")
    monkeypatch.setattr(module, "run_backend", stop_at_node_limit)
    model, solver = build_budget_model(), pyo.SolverFactory("subset", node_limit=7)
    results = solver.solve(model, logfile="a.log")
    solver.solve(model, log_file="b.log", node_limit=3, model_file="b.lp")
    solver.solve(model)
    assert received == [("a.log", 7, None), ("b.log", 3, "b.lp"), (None, 7, None)]
    assert results.solver.termination_condition == pyo.TerminationCondition.maxIterations
    with pytest.raises(RuntimeError, match="iterationLimit"):
        pyo.assert_optimal_termination(results.subset_result)

    def fail_at_time_limit(*_):
        raise SolverFailedError("scip stopped without a solution")

    monkeypatch.setattr(plugins, "solve_model", fail_at_time_limit)
    results = solver.solve(model, load_solutions=False, timelimit=0)
    assert results.solver.termination_condition == pyo.TerminationCondition.maxTimeLimit


@pytest.mark.parametrize("solver", BACKENDS)
def test_result_status_criterion_and_slack_variables(solver):
    model = build_budget_model()
    result = ps.solve(model, solver, threads=1)
    pyo.assert_optimal_termination(result)
    expected = next(value for value, _, subset in RANKING if compute_cost(subset) <= 5)
    assert result.criterion_value == pytest.approx(expected)
    assert result.criterion_bound == pytest.approx(expected, abs=1e-4)
    assert result.trace["incumbent"].iloc[-1] == pytest.approx(pyo.value(model.objective))
    model.max_rss = 1.0
    pyo.TransformationFactory("core.add_slack_variables").apply_to(model, targets=model.accurate)
    result = ps.solve(model, solver, threads=1)
    assert (result.status, result.criterion_value) == ("optimal", None)
    assert result.objective == pytest.approx(find_min_rss(5) - 1.0)


@pytest.mark.parametrize("options", [{}, {"criterion": "aicc"}])
def test_slack_on_the_criterion_and_the_rss(options):
    model = build_loss_model(ps.criterion_block(X, Y, **options))
    model.good = pyo.Constraint(expr=model.reg.criterion <= -50)
    model.accurate = pyo.Constraint(expr=model.reg.rss <= 1)
    pyo.TransformationFactory("core.add_slack_variables").apply_to(model)
    ranking = enumerate_ranked_subsets(X, Y, options.get("criterion", "aic"))
    expected = min(value + 50 + RSS[subset] - 1 for value, _, subset in ranking)
    assert ps.solve(model).objective == pytest.approx(expected)


def test_rss_that_is_a_sum_is_recognised_beside_its_slack():
    model = build_loss_model(ps.criterion_block(X, Y, formulation="paper"))
    model.accurate = pyo.Constraint(expr=model.reg.rss <= 1)
    pyo.TransformationFactory("core.add_slack_variables").apply_to(model)
    canonical = CanonicalModel(model)
    (constraint,), rss_index = canonical.constraints, canonical.usages[0].get_measure_index("rss")
    assert (constraint.coefs, constraint.nonlinear) == (
        {rss_index: 1, canonical.parent_start: -1},
        None,
    )


@pytest.mark.parametrize("solver", BACKENDS)
def test_slack_on_every_constraint_leaves_the_regression_intact(solver):
    model = build_loss_model(ps.criterion_block(X, Y, max_size=2))
    model.required = pyo.Constraint(expr=sum(model.reg.selected.values()) >= 3.5)
    pyo.TransformationFactory("core.add_slack_variables").apply_to(model)
    assert len(list(model._core_add_slack_variables.component_objects(pyo.Var))) == 1
    assert model.reg.formulation.active
    result = ps.solve(model, solver, threads=1)
    assert (result.status, result.objective) == ("optimal", pytest.approx(1.5))


def test_pyomo_infeasibility_explanation(caplog):
    model = build_loss_model(ps.criterion_block(X, Y))
    model.reg.selected[0].setub(0)
    model.accurate = pyo.Constraint(expr=model.reg.rss <= 1.01 * RSS[0, 1, 2])
    model.small = pyo.Constraint(expr=model.reg.size <= 3)
    with caplog.at_level(logging.INFO, "pyomo.contrib.iis"):
        compute_infeasibility_explanation(model, "subset")
    members = caplog.text.split("in MIS:")[1].split("Constraints /")[0].strip().split("\n\t")
    assert sorted(members) == ["constraint: accurate", "ub of var reg.selected[0]"]


@pytest.mark.parametrize("solver", SOLVERS)
def test_relaxed_model_bounds_the_optimum(solver):
    model = build_budget_model(formulation="linear")
    optimum = ps.solve(model, solver, threads=1).objective
    relax = pyo.TransformationFactory("core.relax_integer_vars")
    token = relax.apply_to(model)
    result = ps.solve(model, solver, threads=1)
    assert (result.status, result.formulation) == ("optimal", "relaxation")
    assert result.objective == pytest.approx(pyo.value(model.objective))
    assert result.objective < optimum - 1
    create_direct_solver("highs").solve(model)
    assert result.objective == pytest.approx(pyo.value(model.objective), rel=1e-5)
    with pytest.raises(ValueError, match="relaxed"):
        ps.read_fit(model.reg, result)
    relax.apply_to(model, reverse=token)
    assert ps.solve(model, solver, threads=1).objective == pytest.approx(optimum)


def test_relaxed_default_block_keeps_its_sos_link():
    model = build_loss_model(ps.fixed_size_block(X, Y, 2))
    model.objective.set_value(-model.reg.rss)
    model.objective.sense = pyo.maximize
    pyo.TransformationFactory("core.relax_integer_vars").apply_to(model)
    expected = min(rss for subset, rss in RSS.items() if len(subset) == 2)
    result = ps.solve(model)
    assert (result.status, result.objective) == ("optimal", pytest.approx(-expected, rel=1e-5))
    for solver in ("highs", "subset_bnb"):
        with pytest.raises(UnsupportedModelError, match=r"relaxed.*solver='scip'"):
            ps.solve(model, solver)


def test_relaxed_criterion_block_closes_its_gap():
    data = make_instance(5000, 16, nonzero=5, outliers=0.01, seed=7)
    model = build_loss_model(ps.criterion_block(*data))
    model.size_limit = pyo.Constraint(expr=model.reg.size <= 3)
    model.limit = pyo.Constraint(expr=model.reg.predict(np.ones(16)) <= 1)
    pyo.TransformationFactory("core.relax_integer_vars").apply_to(model)
    result = ps.solve(model, threads=1, solver_options={"limits/nodes": 3000})
    assert result.status == "optimal" and result.nodes < 3000


def add_suffixes(model):
    model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    model.rc = pyo.Suffix(direction=pyo.Suffix.IMPORT)


@pytest.mark.parametrize("solver", BACKENDS)
def test_duals_match_finite_differences_of_the_enumerated_fit(solver):
    model = build_loss_model(ps.criterion_block(X, Y, "bic"))
    add_suffixes(model)
    limit = X[0] @ [2, -0.1, 10, 0] - 1
    model.crews = pyo.Var(domain=pyo.Integers, bounds=(1, 2))
    model.overtime = pyo.Var(bounds=(0.5, 9))
    model.cap = pyo.Constraint(expr=model.reg.predict(X[0]) - 0.1 * model.overtime <= limit)
    model.loose = pyo.Constraint(expr=model.reg.predict(X[1]) <= 1000)
    model.reg.coef[0].setlb(2.5)
    model.objective.set_value(-model.reg.criterion - 20 * model.overtime - 7 * model.crews)
    model.objective.sense = pyo.maximize
    result = ps.solve(model, solver, threads=1)

    def compute_objective(subset, cap=limit, slope=2.5, overtime=0.5):
        inequalities = [([*X[0], 1], cap + 0.1 * overtime), ([-1, 0, 0, 0, 0], -slope)]
        rss = compute_constrained_rss(X, Y, subset, inequalities)
        return -30 * np.log(rss / 30) - np.log(30) * len(subset) - 20 * overtime - 7

    best = max(RSS, key=compute_objective)
    assert result.objective == pytest.approx(compute_objective(best))
    for derivative, name, value in [
        (model.dual[model.cap], "cap", limit),
        (model.rc[model.reg.coef[0]], "slope", 2.5),
        (model.rc[model.overtime], "overtime", 0.5),
    ]:
        above, below = (compute_objective(best, **{name: value + h}) for h in (1e-4, -1e-4))
        assert abs(derivative) > 0.1
        assert derivative == pytest.approx((above - below) / 2e-4, rel=2e-3)
    assert (model.dual[model.loose], model.rc[model.crews]) == (0, pytest.approx(-7))


def build_loss_case(block):
    model = build_loss_model(block)
    model.limit = pyo.Param(mutable=True, initialize=1.0)
    model.row = pyo.Constraint(expr=block.coef[0] + 10 * block.coef[1] ** 2 == model.limit)
    return model


def build_accuracy_case():
    model = build_loss_model(ps.fixed_size_block(X, Y, 3, weights=np.linspace(1, 2, 30)))
    model.limit = pyo.Param(mutable=True, initialize=2.5 * RSS[0, 1, 2])
    model.row = pyo.Constraint(expr=model.reg.rss <= model.limit)
    model.objective.set_value(model.reg.predict(X[0]))
    return model


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: build_loss_case(ps.criterion_block(X, Y)),
        lambda: build_loss_case(
            ps.criterion_block(X[:, :2], Y, formulation="log", intercept=False)
        ),
        lambda: build_loss_case(ps.trimmed_block(X[:6, :2], Y[:6], 5, 2, include=[0, 1])),
        build_accuracy_case,
    ],
    ids=["conic loss", "log loss", "trimmed loss", "rss limit"],
)
def test_duals_match_finite_differences_of_the_objective(build_model):
    model = build_model()
    add_suffixes(model)
    results = pyo.SolverFactory("subset").solve(model, load_solutions=False)
    assert len(model.dual) == 0
    model.solutions.load_from(results)
    dual, limit, objectives = model.dual[model.row], model.limit.value, []
    for variable in model.reg.get_public_variables():
        if variable.is_binary():
            variable.fix()
    for factor in (1.01, 0.99):
        model.limit = factor * limit
        objectives.append(ps.solve(model).objective)
    assert dual == pytest.approx((objectives[0] - objectives[1]) / (0.02 * limit), rel=1e-2)


def test_unsupported_suffix_is_reported_by_name():
    model = build_budget_model()
    model.slack = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    with pytest.warns(UserWarning, match="Suffix slack is left empty"):
        ps.solve(model)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: m.max_rss.set_value(1.0), "accurate"),
        (lambda m: m.crews.setub(1), "crews"),
        (lambda m: m.reg.selected[0].fix(0), r"reg.selected\[0\]"),
        (lambda m: m.cost.set_value(9 * m.reg.size), "budget"),
        (lambda m: m.add_component("one", pyo.Constraint(expr=m.reg.size <= 1)), "one"),
    ],
)
def test_fit_that_violates_the_changed_model_is_stale(change, name):
    model = build_budget_model()
    result = ps.solve(model)
    model.overtime.setub(100)
    assert ps.read_fit(model.reg, result).status == "optimal"
    change(model)
    with pytest.warns(UserWarning, match=f"does not satisfy.*{name}"):
        fit = ps.read_fit(model.reg, result)
    assert (fit.status, fit.bound, fit.size) == ("stale", None, 2)
    assert "stale" in str(fit.summary())


def test_sweep_reads_its_fits_later():
    model, results = build_budget_model(), {}
    for crew_count in (2, 1, 0):
        model.crews.setub(crew_count)
        results[crew_count] = ps.solve(model)
    for crew_count, result in results.items():
        fit = ps.read_fit(model.reg, result)
        expected = next(s for _, _, s in RANKING if compute_cost(s) <= 2.5 * crew_count)
        assert (fit.selected, fit.status) == (list(expected), "optimal")


@pytest.mark.parametrize(
    ("arguments", "expected_solver"),
    [
        (["--solver=subset_bnb"], "subset_bnb"),
        (["--solver=subset", "--solver-options=solver=highs threads=1"], "highs"),
    ],
)
def test_pyomo_solve_command(tmp_path, arguments, expected_solver):
    entry_points = importlib.metadata.entry_points(group="pyomo.command")
    assert ps in [entry_point.load() for entry_point in entry_points]
    path, output_path = tmp_path / f"{expected_solver}_model.py", tmp_path / "results.json"
    path.write_text(f"from {__name__} import build_budget_model\nmodel = build_budget_model()\n")
    options = [f"--save-results={output_path}", "--results-format=json"]
    output = run_pyomo_command(["solve", *arguments, *options, str(path)])
    assert output.retval.results.subset_result.solver == expected_solver
    variables = json.loads(output_path.read_text())["Solution"][1]["Variable"]
    selected = [j for j in range(4) if variables.get(f"reg.selected[{j}]", {}).get("Value")]
    assert tuple(selected) == next(s for _, _, s in RANKING if compute_cost(s) <= 5)


@pytest.mark.parametrize("solver", ["subset_bnb", "scip", "highs"])
def test_many_prediction_constraints(solver):
    """The points lie on a segment, so the constraints at its two ends imply the others."""
    model = build_loss_model(ps.criterion_block(X, Y, "bic"))
    first, last = X[Y.argmin()], X[Y.argmax()]
    predictions = model.reg.predict(np.linspace(first, last, 250))
    lower, upper = Y.min() + 3, Y.max() - 3
    model.limits = pyo.Constraint(range(250), rule=lambda _, i: (lower, predictions[i], upper))
    inequalities = [(-np.append(first, 1), -lower), (np.append(last, 1), upper)]
    expected = min(
        30 * np.log(compute_constrained_rss(X, Y, s, inequalities) / 30) + np.log(30) * len(s)
        for s in RSS
    )
    result = ps.solve(model, solver, threads=1)
    assert expected > RANKING[0][0] + 1
    assert (result.status, result.criterion_value) == ("optimal", pytest.approx(expected, abs=1e-4))


def test_flat_sums_are_read_like_other_expressions():
    model = build_loss_model(ps.criterion_block(X, Y))
    coef, model.price = model.reg.coef, pyo.Param(mutable=True, initialize=3.0)
    coef[3].fix(2.0)
    bodies = [
        2 * coef[0] + coef[1] + 4,
        coef[0] + coef[0] + coef[1],
        model.price * coef[0] + coef[1],
        coef[0] + 5 * coef[3],
        0 * coef[0] + coef[1] + coef[2],
    ]
    model.flat = pyo.Constraint(range(5), rule=lambda _, i: (-1, bodies[i], 1))
    model.nested = pyo.Constraint(range(5), rule=lambda _, i: (-1, -(-bodies[i] / 2) * 2, 1))
    rows = [(c.coefs, c.constant, c.lower, c.upper) for c in CanonicalModel(model).constraints]
    assert rows[:5] == rows[5:10]
