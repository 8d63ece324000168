"""Validation, reporting and fault handling in `solve`, and the two SolverFactory plugins."""

import dataclasses
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory as NewFactory
from pyomo.repn import generate_standard_repn

import pyomo_subset as ps
from pyomo_subset import solving
from pyomo_subset.solving import UnsupportedModelError
from pyomo_subset.solving.adapters import NativeAdapter
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.canonical.canonicalize import CanonicalModel
from pyomo_subset.solving.handlers.subset import SubsetHandler
from tests.solving.support import (
    GUROBI,
    QUIET_SCIP_OPTIONS,
    SOLVERS,
    build_loss_model,
    create_direct_solver,
    create_optional_solver_param,
    solve_and_read_fit,
)
from tests.truth import enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("error")
X, Y = generate_problem(1, "correlated")
RANKING = enumerate_ranked_subsets(X, Y)
OPTIMAL_SUBSET = list(RANKING[0][2])


@pytest.fixture
def model():
    return build_loss_model(ps.criterion_block(X, Y))


def build_weak_signal_model(n=150, p=45):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p)) + 2 * rng.standard_normal((n, 1))
    return build_loss_model(ps.criterion_block(X, X @ np.full(p, 0.12) + rng.standard_normal(n)))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda b: b.loss + b.size, "valid only as the whole"),
        (lambda b: -b.loss, "valid only as the whole"),
        (lambda b: b.coef[0], "neither minimised nor bounded"),
        (lambda b: -b.rss, "asks for a larger reg.rss"),
        (lambda b: b.rss + b.formulation.f, "private to a formulation"),
    ],
)
def test_invalid_objective_is_rejected(model, objective, message):
    model.objective.set_value(objective(model.reg))
    with pytest.raises(UnsupportedModelError, match=message):
        ps.solve(model)


def test_quadratic_constraint_is_rejected_by_highs_and_solved_by_scip(model):
    model.ridge = pyo.Constraint(expr=sum(c**2 for c in model.reg.coef.values()) <= 1)
    with pytest.raises(UnsupportedModelError, match=r"highs does not support ridge.*solver='scip'"):
        ps.solve(model, "highs")
    fit = solve_and_read_fit(model, None)
    assert (fit.solver, fit.status) == ("scip", "optimal")
    assert np.sum(fit.coef**2) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_parent_variable_equal_to_rss(model, solver):
    model.error = pyo.Var()
    model.rss_link = pyo.Constraint(expr=model.error == model.reg.rss)
    fit = solve_and_read_fit(model, solver)
    assert (fit.selected, fit.status, fit.least_squares) == (OPTIMAL_SUBSET, "optimal", True)
    assert model.error.value == pytest.approx(fit.rss)


@pytest.mark.parametrize("solver", SOLVERS)
def test_unbounded_model_is_rejected(model, solver):
    model.free = pyo.Var()
    model.objective.set_value(model.reg.rss + model.free)
    with pytest.raises(UnsupportedModelError, match="unbounded"):
        ps.solve(model, solver)


def test_parent_sos_constraint_and_nonlinear_objective(model):
    model.at_most_one = pyo.SOSConstraint(var=model.reg.coef, index=OPTIMAL_SUBSET[:2], sos=1)
    model.objective.set_value(40 * pyo.log(model.reg.rss / 40) + 2 * model.reg.size)
    value = next(v for v, _, subset in RANKING if not set(OPTIMAL_SUBSET[:2]) <= set(subset))
    result = ps.solve(model)
    assert (result.objective, result.status) == (pytest.approx(value, abs=1e-4), "optimal")


@pytest.mark.parametrize("solver", [*SOLVERS, "subset_bnb"])
def test_infeasible_model_raises_and_clears_values(model, solver):
    ps.solve(model, solver)
    model.size_limit = pyo.Constraint(expr=model.reg.size <= 1)
    model.required_pair = pyo.Constraint(expr=model.reg.selected[0] + model.reg.selected[1] >= 2)
    with pytest.raises(ps.InfeasibleError):
        ps.solve(model, solver)
    assert all(variable.value is None for variable in model.reg.selected.values())


@pytest.mark.parametrize("solver", SOLVERS)
def test_result_reports_run_metadata(model, solver):
    result = ps.solve(model, solver, seed=3, threads=1)
    expected = {"scip": ("log", "sos1"), "highs": ("linear", "big_m")}
    assert (result.formulation, result.link) == expected.get(solver, ("quadratic", "big_m"))
    assert (result.solver, result.status) == (solver, "optimal")
    assert {"incumbent", "warm_start"} <= set(result.cuts)
    assert result.objective == pytest.approx(pyo.value(model.objective))
    assert 0 <= result.objective - result.bound == result.gap < 1e-3
    assert result.nodes >= 0
    assert result.build_time + result.solve_time == pytest.approx(result.seconds)


@pytest.mark.parametrize("solver", SOLVERS)
def test_abs_gap_terminates_early_with_feasible_status(solver):
    fit = solve_and_read_fit(build_weak_signal_model(p=26), solver, abs_gap=25)
    assert fit.status == "feasible"
    assert 1e-4 < fit.gap <= 25


@pytest.mark.parametrize("solver", SOLVERS)
def test_unknown_solver_option_is_rejected_by_name(model, solver):
    with pytest.raises(ValueError, match="does not accept the option 'nonsense'"):
        ps.solve(model, solver, solver_options={"nonsense": 1})


@pytest.mark.parametrize("solver", SOLVERS)
def test_log_is_printed_only_with_tee(model, solver, capfd):
    ps.solve(model, solver)
    assert capfd.readouterr() == ("", "")
    ps.solve(model, solver, tee=True)
    assert len(capfd.readouterr().out) > 100


@pytest.mark.parametrize(
    ("solver", "name"),
    [
        ("SCIP", "scip"),
        ("scip_direct", "scip"),
        ("appsi_highs", "highs"),
        ("scip_persistent", "scip"),
    ],
)
def test_interface_names_and_objects(model, solver, name):
    assert solve_and_read_fit(model, solver).solver == name
    if solver.islower():
        assert solve_and_read_fit(model, pyo.SolverFactory(solver)).solver == name


def test_solver_object_options_are_applied():
    for solver in (
        pyo.SolverFactory("scip_direct", options={"limits/time": 0.1}),
        NewFactory("highs", time_limit=0.1),
    ):
        assert ps.solve(build_weak_signal_model(), solver, strengthen=False).status == "time_limit"


def test_unknown_and_missing_solvers(model, monkeypatch):
    with pytest.raises(ValueError, match="Did you mean 'gurobi'"):
        ps.solve(model, "guroby")
    monkeypatch.setattr(Scip, "module_name", "no_such_package")
    with pytest.raises(solving.SolverUnavailableError, match="pip install no_such_package"):
        ps.solve(model, "scip")


def test_installed_solvers():
    assert solving.installed_solvers()[:2] == ["scip", "highs"]


@pytest.mark.parametrize("solver", [GUROBI, create_optional_solver_param("xpress", "xpress")])
def test_licence_size_limit_error_names_the_remedy(solver):
    model = build_loss_model(
        ps.criterion_block(*generate_problem(0, n=300), formulation="paper", big_m=9)
    )
    try:
        assert ps.solve(model, solver).status == "optimal"
    except solving.SizeLimitError as error:
        assert "use 'scip' or 'highs'" in str(error)


class ThirdPartySolver:
    """A solver without a dedicated adapter."""

    name = "other"

    def __init__(self, delegate, has_all_capabilities=True):
        self.delegate, self.has_all_capabilities = delegate, has_all_capabilities

    def available(self, exception_flag=True):
        return True

    def has_capability(self, _):
        return self.has_all_capabilities

    def solve(self, model, **options):
        return self.delegate.solve(model, **options)


def test_third_party_solver_gets_generic_formulation(model):
    for solver, expected_formulation in [
        (ThirdPartySolver(create_direct_solver("scip")), ("conic", "sos1")),
        (
            ThirdPartySolver(create_direct_solver("highs"), has_all_capabilities=False),
            ("linear", "big_m"),
        ),
    ]:
        fit = ps.read_fit(model.reg, ps.solve(model, solver, time_limit=30))
        assert (fit.selected, fit.solver, fit.formulation, fit.link) == (
            OPTIMAL_SUBSET,
            "other",
            *expected_formulation,
        )
        assert fit.status == "optimal"


def test_invalid_solver_bound_is_rejected(model, monkeypatch):
    original_load = Scip.load_model

    def load_with_invalid_cut(self, working_model, parameters):
        working_model.cut = pyo.Constraint(
            expr=working_model.formulations[0].size == len(OPTIMAL_SUBSET) + 1
        )
        original_load(self, working_model, parameters)

    monkeypatch.setattr(Scip, "load_model", load_with_invalid_cut)
    with pytest.warns(UserWarning, match="better than the solver's bound"):
        fit = solve_and_read_fit(model, "scip", strengthen=False)
    assert fit.status == "feasible"
    assert fit.bound <= RANKING[0][0]


def test_infeasible_status_is_rejected_given_an_incumbent(model, monkeypatch):
    result = Scip.read_result
    monkeypatch.setattr(
        Scip,
        "read_result",
        lambda self: dataclasses.replace(
            result(self), termination_condition="infeasible", objective=None
        ),
    )
    with pytest.warns(UserWarning, match="not proved optimal"):
        assert solve_and_read_fit(model, "scip").status == "feasible"


def print_ipopt_log():
    options = {"nlpi/ipopt/print_level": 6, "limits/nodes": 1}
    ps.solve(
        build_weak_signal_model(p=8), "scip", strengthen=False, tee=True, solver_options=options
    )


def print_long_scip_log():
    options = {
        "display/freq": 1,
        "display/headerfreq": 1,
        "limits/nodes": 250,
        "separating/maxrounds": 0,
    }
    ps.solve(
        build_weak_signal_model(p=14), "scip", strengthen=False, tee=True, solver_options=options
    )


def print_interrupted_statuses():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    optimize = NativeAdapter._optimize_in_thread

    def optimize_with_sigint(self):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        return optimize(self)

    solvers, model = solving.installed_solvers(), build_weak_signal_model()
    NativeAdapter._optimize_in_thread = optimize_with_sigint
    SubsetHandler.propose_assignments = lambda self, *_: [self.forward_selection[0]]
    for solver in solvers:
        fit = solve_and_read_fit(model, solver)
        print(fit.status, fit.bound < fit.value)


@pytest.fixture(scope="module")
def subprocess_outputs():
    """Return each function's output, from one process that a deadlock or signal may end."""
    functions = [print_ipopt_log, print_long_scip_log, print_interrupted_statuses]
    calls = (f"{function.__name__}(); print(end='\\f')" for function in functions)
    code = "\n".join(["from tests.solving.test_solve import *", *calls])
    process = subprocess.run(
        [sys.executable, "-u", "-c", code], capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    return dict(zip(functions, process.stdout.split("\f"), strict=False))


def test_ipopt_in_scip_uses_amd_ordering(subprocess_outputs):
    assert re.search(r"mumps_pivot_order = 0 +[1-9]", subprocess_outputs[print_ipopt_log])


def test_long_scip_log_does_not_deadlock(subprocess_outputs):
    assert len(subprocess_outputs[print_long_scip_log]) > 2**16


def test_sigint_returns_the_incumbent_on_every_solver(subprocess_outputs):
    lines = subprocess_outputs[print_interrupted_statuses].splitlines()
    assert lines == ["interrupted True"] * len(solving.installed_solvers())


def test_concurrent_solves():
    solvers = solving.installed_solvers() * 2
    with ThreadPoolExecutor(4) as pool:
        fits = pool.map(
            lambda s: solve_and_read_fit(build_loss_model(ps.criterion_block(X, Y)), s), solvers
        )
        assert [fit.selected for fit in fits] == [OPTIMAL_SUBSET] * len(solvers)


def test_threads_do_not_share_expression_walkers():
    """Frequent thread switches expose any process-wide state in Pyomo's expression walkers."""

    def count_nonlinear_variables(_):
        model = build_loss_model(ps.criterion_block(X, Y))
        model.x = pyo.Var(range(300), bounds=(0, 1))
        model.ball = pyo.Constraint(expr=sum((x - 1) ** 2 for x in model.x.values()) <= 300)
        model.rows = pyo.Constraint(range(300), rule=lambda m, i: m.x[i] ** 2 + m.x[0] <= 2)
        canonical = CanonicalModel(model)
        assert generate_standard_repn(model.ball.body).is_quadratic()
        return [len(row.nonlinear.variables) for row in canonical.constraints]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(count_nonlinear_variables, range(8))) == [[300] + [1] * 300] * 8
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("kind", ["parameter", "fixed variable"])
def test_constraint_with_missing_value_is_rejected_by_name(model, kind):
    model.unit_cost = pyo.Param(mutable=True) if kind == "parameter" else pyo.Var()
    if kind == "fixed variable":
        model.unit_cost.fix(None)
    model.budget = pyo.Constraint(expr=model.unit_cost * model.reg.selected[0] <= 1)
    with pytest.raises(ValueError, match="unit_cost" if kind == "parameter" else "budget"):
        ps.solve(model)


@pytest.mark.parametrize("cost", [np.nan, np.inf])
@pytest.mark.parametrize("is_parameter", [False, True])
def test_non_finite_coefficient_is_rejected_by_name(model, cost, is_parameter):
    model.cost = pyo.Param(mutable=True, initialize=cost, within=pyo.Any)
    first, second = model.reg.selected[0], model.reg.selected[1]
    model.budget = pyo.Constraint(expr=(model.cost if is_parameter else cost) * first + second <= 1)
    with pytest.raises(ValueError, match=r"budget has a NaN or infinite .* reg.selected\[0\]"):
        ps.solve(model)


def test_mosek_receives_native_cones_and_proven_bounds(model, monkeypatch):
    mosek = pytest.importorskip("mosek")
    from pyomo_subset.solving.adapters.mosek import Mosek

    adapters, optimize = [], Mosek.optimize
    monkeypatch.setattr(Mosek, "optimize", lambda self: (adapters.append(self), optimize(self)))
    try:
        assert solve_and_read_fit(model, "mosek", time_limit=50, seed=2).selected == OPTIMAL_SUBSET
    except solving.LicenceError as error:
        assert "use 'scip' or 'highs'" in str(error)
    task = adapters[0].native_model
    assert (task.getprobtype(), task.getnumacc()) == (mosek.problemtype.conic, 1)
    assert task.getdomaintype(task.getaccdomain(0)) == mosek.domaintype.rquadratic_cone
    assert all(task.getnumqconknz(row) == 0 for row in range(task.getnumcon()))
    assert task.getdouparam(mosek.dparam.mio_tol_rel_gap) == 0
    assert 0 < task.getdouparam(mosek.dparam.optimizer_max_time) <= 50
    # The warm start is a least-squares fit, so it is feasible and on the cone's boundary.
    start = np.array(task.getxx(mosek.soltype.itg))
    u, v, *x = task.evaluateacc(mosek.soltype.itg, 0)
    assert 2 * u * v == pytest.approx(np.sum(np.square(x)))
    for row in range(task.getnumcon()):
        _, columns, coefs = task.getarow(row)
        _, lower, upper = task.getconbound(row)
        assert lower - 1e-7 <= start[columns] @ coefs <= upper + 1e-7


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_model_through_the_subset_plugin(model, solver):
    model.exclusion = pyo.Constraint(expr=model.reg.selected[OPTIMAL_SUBSET[0]] == 0)
    results = pyo.SolverFactory("subset", solver=solver).solve(model)
    assert pyo.check_optimal_termination(results)
    assert results.problem.upper_bound == pytest.approx(pyo.value(model.objective))
    fit = ps.read_fit(model.reg, results)
    expected = next(subset for _, _, subset in RANKING if OPTIMAL_SUBSET[0] not in subset)
    assert (fit.selected, fit.status, fit.solver) == (list(expected), "optimal", solver)


def test_plugin_follows_pyomo_conventions(model):
    solver = pyo.SolverFactory("subset", solver="scip", options=QUIET_SCIP_OPTIONS)
    assert solver.available()
    results = solver.solve(model, load_solutions=False, formulation="conic")
    assert model.reg.size.value is None
    model.solutions.load_from(results)
    assert ps.read_fit(model.reg, results).formulation == "conic"
    results = solver.solve(build_weak_signal_model(), timelimit=0.01)
    assert results.solver.termination_condition == pyo.TerminationCondition.maxTimeLimit
    fit = ps.read_fit(model.reg, solver.solve(model))
    assert (fit.formulation, fit.status) == ("log", "optimal")
    assert dict(solver.options) == QUIET_SCIP_OPTIONS
    fit = ps.read_fit(model.reg, NewFactory("subset").solve(model, solver="highs", time_limit=60))
    assert (fit.selected, fit.solver) == (OPTIMAL_SUBSET, "highs")


def test_search_plugin_applies_parent_constraints(model):
    cost = [3, 1, 4, 1, 5, 2, 2, 3]
    total_cost = sum(c * z for c, z in zip(cost, model.reg.selected.values(), strict=True))
    model.budget = pyo.Constraint(expr=total_cost + model.reg.size <= 12)
    model.reg.selected[1].fix(1)
    model.reg.selected[OPTIMAL_SUBSET[0]].setub(OPTIMAL_SUBSET[0] == 1)
    expected = next(
        subset
        for _, size, subset in RANKING
        if sum(cost[j] for j in subset) + size <= 12
        and 1 in subset
        and OPTIMAL_SUBSET[0] not in set(subset) - {1}
    )
    for results in (pyo.SolverFactory("subset_bnb").solve(model), ps.solve(model)):
        fit = ps.read_fit(model.reg, results)
        assert (fit.selected, fit.status, fit.solver) == (list(expected), "optimal", "subset_bnb")
        assert fit.gap == pytest.approx(0, abs=1e-4)


def test_search_plugin_rejects_unsupported_constraint_by_name(model):
    model.total = pyo.Constraint(expr=model.reg.coef[0] ** 2 + model.reg.coef[1] <= 1)
    with pytest.raises(UnsupportedModelError, match="total is not linear"):
        pyo.SolverFactory("subset_bnb").solve(model)
    assert ps.solve(model).solver == "scip"
