"""Traces, node limits, logs and model files on every backend, against enumeration."""

import math
import re
import shutil
import time

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.runtime.deadline import run_clock
from pyomo_subset.solving import UnsupportedModelError
from pyomo_subset.solving.adapters import ADAPTERS, get_solver_version
from pyomo_subset.solving.adapters.monitor import SolverMonitor
from pyomo_subset.solving.adapters.scip import Scip
from pyomo_subset.solving.handlers.subset import SubsetHandler
from pyomo_subset.solving.reporting import files
from tests.lts import truth as trimmed_truth
from tests.solving.support import (
    SOLVERS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    list_subsets,
    solve_and_read_fit,
)
from tests.truth import enumerate_ranked_subsets

BACKENDS = [*SOLVERS, "subset_bnb"]
TRIMMED_BACKENDS = [backend for backend in BACKENDS if backend != "highs"]
CBC = pytest.param("cbc", marks=pytest.mark.skipif(not shutil.which("cbc"), reason="no CBC"))
TOLERANCE = 1e-4


def generate_weak_signals(column_count):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40, column_count)) + rng.normal(size=(40, 1))
    return X, 0.3 * X @ rng.normal(size=column_count) + rng.normal(size=40)


X, Y = generate_weak_signals(6)
RANKING = enumerate_ranked_subsets(X, Y)
OPTIMUM = RANKING[0][0]


def assert_valid_trace(trace, optimum, value, bound, node_count):
    """Check a trace of a minimisation."""
    for column in (trace.time, -trace.incumbent, trace.bound, trace.nodes):
        assert column.is_monotonic_increasing
    assert trace.time.iloc[0] >= 0
    assert trace.incumbent.min() >= optimum - TOLERANCE
    assert trace.bound.max() <= optimum + TOLERANCE
    expected = [value, -math.inf if bound is None else bound, node_count or 0]
    assert trace.iloc[-1].tolist()[1:] == pytest.approx(expected, abs=1e-9)


def assert_valid_fit_trace(fit, optimum):
    assert_valid_trace(fit.trace, optimum, fit.value, fit.bound, fit.nodes)
    assert fit.trace.time.iloc[-1] == fit.seconds


def get_root_bound(fit):
    return fit.trace.query("nodes <= 1").bound.iloc[-1]


def convert_log_value(log, x):
    """Apply the formula of the log's last round."""
    formula = re.findall(r"pyomo_subset: \w+ = (.*)", log)[-1]
    return eval(formula, {"log": math.log, "x": x})


@pytest.fixture
def solver_results(monkeypatch):
    """Collect each round's unverified result."""
    results = []

    def wrap_run(run):
        def record_run(self, model, parameters):
            result = run(self, model, parameters)
            results.extend([result] * parameters.is_monitored)
            return result

        return record_run

    for adapter in ADAPTERS.values():
        monkeypatch.setattr(adapter, "run", wrap_run(adapter.run))
    return results


@pytest.mark.parametrize("strengthen", [True, False])
@pytest.mark.parametrize("solver", BACKENDS)
def test_trace_brackets_the_optimum_and_nothing_is_printed(solver, strengthen, capfd):
    fit = ps.best_subset(X, Y, solver=solver, strengthen=strengthen, threads=1)
    assert fit.status == "optimal"
    assert_valid_fit_trace(fit, OPTIMUM)
    assert capfd.readouterr() == ("", "")
    # Each incumbent is the value of a subset, not a solver's approximation of one.
    incumbents = fit.trace.incumbent[np.isfinite(fit.trace.incumbent)].to_numpy()
    assert np.abs(incumbents[:, None] - [value for value, *_ in RANKING]).min(axis=1).max() < 1e-8
    if solver != "subset_bnb":
        assert fit.trace.bound.nunique() > 2 or strengthen
        assert len(set(incumbents)) > 1 or strengthen


@pytest.mark.parametrize("solver", BACKENDS)
def test_trace_of_a_maximised_parent_objective_is_in_its_units(solver, tmp_path, solver_results):
    model = pyo.ConcreteModel()
    model.reg, model.spent = ps.criterion_block(X, Y), pyo.Var(bounds=(0, 4))
    model.budget = pyo.Constraint(expr=model.reg.size <= model.spent)
    model.objective = pyo.Objective(
        expr=7 - 50 * model.reg.rss - 90 * model.spent, sense="maximize"
    )
    result = ps.solve(model, solver, threads=1, log_file=tmp_path / "log")
    optimum = max(
        7 - 50 * 40 * math.exp((value - 2 * size) / 40) - 90 * size
        for value, size, _ in RANKING
        if size <= 4
    )
    assert result.status == "optimal"
    scale = -1 / abs(optimum)
    trace = result.trace.assign(
        incumbent=scale * result.trace.incumbent, bound=scale * result.trace.bound
    )
    values = (scale * value for value in (optimum, result.objective, result.bound))
    assert_valid_trace(trace, *values, result.nodes)
    if solver != "subset_bnb":
        bound = convert_log_value((tmp_path / "log").read_text(), solver_results[-1].bound)
        assert bound == pytest.approx(optimum, rel=1e-5)


@pytest.mark.parametrize("solver", TRIMMED_BACKENDS)
def test_trimmed_trace_is_in_the_units_of_the_fit(solver, tmp_path):
    X, y = trimmed_truth.generate_small_problem(3, n=9, p=2)
    rss = trimmed_truth.compute_min_trimmed_rss(X, y, 7, [[0], [1]])
    fit = ps.sparse_lts(X, y, 7, 1, solver=solver, criterion="aic", log_file=tmp_path / "log")
    assert fit.status == "optimal" and len(fit.trace) > 2
    assert_valid_fit_trace(fit, 7 * math.log(rss / 7) + 2)
    assert get_root_bound(fit) <= fit.bound
    assert fit.trace.incumbent.iloc[-2] == pytest.approx(fit.value)
    assert "criterion" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("solver", [*SOLVERS, CBC])
def test_trace_log_and_node_limit_span_the_rounds(solver, tmp_path, monkeypatch):
    # From the empty subset, and without local search, the tangents need several rounds.
    monkeypatch.setattr(SubsetHandler, "propose_assignments", lambda *_: [np.zeros(4, bool)])
    monkeypatch.setattr(SubsetHandler, "generate_neighbors", lambda *_: [])
    data = X[:, :4], Y + X[:, 0]
    model = build_loss_model(ps.criterion_block(*data))
    options = {"formulation": "outer", "strengthen": False}
    result = ps.solve(model, solver, log_file=tmp_path / "log", **options)
    fit = ps.read_fit(model.reg, result)
    assert_valid_fit_trace(fit, enumerate_ranked_subsets(*data)[0][0])
    assert fit.status == "optimal" and fit.trace.bound.nunique() >= result.rounds > 1
    assert (tmp_path / "log").read_text().count("pyomo_subset: round") == result.rounds
    if solver != "cbc":
        root_result = ps.solve(model, solver, node_limit=1, **options)
        assert (root_result.status, root_result.nodes, root_result.rounds) == ("node_limit", 1, 1)
        assert ps.read_fit(model.reg, root_result).bound - 1e-7 <= get_root_bound(fit) < fit.bound


@pytest.mark.parametrize("solver", SOLVERS)
def test_unstrengthened_run_at_a_node_limit_reports_the_solvers_own_values(
    solver, tmp_path, solver_results
):
    # These problems need more than six nodes.
    X, y = generate_weak_signals(7 if solver in ("scip", "highs") else 12)
    optimum = ps.best_subset(X, y).value
    options = {"solver": solver, "strengthen": False, "threads": 1}
    root_fit = ps.best_subset(X, y, node_limit=1, log_file=tmp_path / "log", **options)
    assert (root_fit.status, root_fit.nodes) == ("node_limit", 1)
    assert_valid_fit_trace(root_fit, optimum)
    (result,) = solver_results
    log = (tmp_path / "log").read_text()
    assert root_fit.bound == pytest.approx(convert_log_value(log, result.bound), abs=1e-7)
    values = zip(result.variables, result.incumbents[-1].values, strict=True)
    selected = [variable.index() for variable, x in values if ".z[" in variable.name and x > 0.5]
    assert root_fit.selected == sorted(selected)

    fit = ps.best_subset(X, y, node_limit=6, **options)
    assert fit.status == "node_limit" and 1 < fit.nodes <= 6
    assert_valid_fit_trace(fit, optimum)
    assert get_root_bound(fit) == pytest.approx(root_fit.bound, abs=1e-6)


def test_gurobi_samples_the_bound_again_after_each_poll(solver_results, monkeypatch):
    codes = pytest.importorskip("gurobipy").GRB.Callback
    adapter, record_bound = ADAPTERS["gurobi"], SolverMonitor.record_bound
    poll_solver, optimize, due_flags = adapter.poll_solver, adapter.optimize, [True]

    def record_and_suspend(self, bound, node_count):
        record_bound(self, bound, node_count)
        due_flags[0] = node_count <= 1

    def optimize_with_polls(self):
        def poll_when_due(_):
            due_flags[0] = True
            poll_solver(self)

        # Each incumbent stands in for a poll, so that no clock is involved.
        self._callbacks[codes.MIPSOL] = poll_when_due
        optimize(self)

    monkeypatch.setattr(SolverMonitor, "record_bound", record_and_suspend)
    monkeypatch.setattr(SolverMonitor, "is_due", lambda _: due_flags[0])
    monkeypatch.setattr(adapter, "optimize", optimize_with_polls)
    ps.best_subset(*generate_weak_signals(18), solver="gurobi", strengthen=False, threads=1)
    result = solver_results[0]
    assert 1 < sum(sample.nodes > 1 for sample in result.bounds) < result.nodes / 10


def test_built_in_search_stops_at_the_node_limit(tmp_path):
    X, y = generate_weak_signals(28)
    optimum = ps.best_subset(X, y).value
    fit = ps.best_subset(X, y, solver="subset_bnb", node_limit=2, log_file=tmp_path / "log")
    assert fit.status == "node_limit" and "subset_bnb" in (tmp_path / "log").read_text()
    assert_valid_fit_trace(fit, optimum)


@pytest.mark.parametrize("strengthen", [True, False])
def test_embedded_search_has_a_root_bound_a_log_and_a_node_limit(strengthen, tmp_path):
    X, y = generate_weak_signals(9)
    limit = [1] * 9 + [0], -1.5
    optimum = min(
        compute_aic(compute_constrained_rss(X, y, subset, [limit]), len(subset), len(y))
        for subset in list_subsets(9)
    )
    model = build_loss_model(ps.criterion_block(X, y))
    model.limit = pyo.Constraint(expr=sum(model.reg.coef.values()) <= -1.5)
    options = {"strengthen": strengthen, "log_file": tmp_path / "log"}
    root_fit = solve_and_read_fit(model, "subset_bnb", node_limit=1, **options)
    assert (root_fit.status, root_fit.nodes) == ("node_limit", 1)
    assert_valid_fit_trace(root_fit, optimum)
    fit = solve_and_read_fit(model, "subset_bnb", **options)
    assert fit.status == "optimal"
    assert_valid_fit_trace(fit, optimum)
    assert -math.inf < get_root_bound(fit) == pytest.approx(root_fit.bound)
    _, *logged_values, _ = map(float, (tmp_path / "log").read_text().splitlines()[-1].split())
    assert logged_values == pytest.approx([optimum] * 2, abs=TOLERANCE)


def test_rejected_bound_is_removed_from_the_trace(monkeypatch):
    load_model = Scip.load_model

    def load_with_invalid_cut(self, model, parameters):
        model.cut = pyo.Constraint(expr=model.formulations[0].size == 6)
        load_model(self, model, parameters)

    monkeypatch.setattr(Scip, "load_model", load_with_invalid_cut)
    with pytest.warns(UserWarning, match="better than the solver's bound"):
        fit = ps.best_subset(X, Y, solver="scip", strengthen=False)
    assert_valid_fit_trace(fit, OPTIMUM)
    assert fit.trace.bound.iloc[:-1].max() == -math.inf


@pytest.mark.parametrize("solver", SOLVERS)
def test_log_is_written_to_the_file_and_with_tee_to_stdout(solver, tmp_path, capfd):
    path = tmp_path / "log"
    path.write_text("an earlier run")
    for tee in (False, True):
        fit = ps.best_subset(X[:, :3], Y, solver=solver, log_file=path, tee=tee)
        log = path.read_text()
        assert capfd.readouterr() == (log * tee, "")
        assert log.startswith(f"pyomo_subset: round 1 on {solver}") and log.count("\n") > 10
        assert f"status optimal, criterion {fit.value:.10g}" in log
    if solver not in ("scip", "highs"):  # Their logs have no version.
        assert get_solver_version(solver) in log


@pytest.mark.parametrize("solver", SOLVERS)
def test_model_file_has_the_reported_size_and_optimum(solver, tmp_path):
    from pyscipopt import Model

    path = tmp_path / ("model.nl" if solver == "scip" else "model.lp")
    fit = ps.best_subset(X[:, :3], Y, solver=solver, model_file=path, log_file=tmp_path / "log")
    reader = Model()
    reader.hideOutput()
    reader.readProblem(str(path))
    # SCIP adds a variable and a constraint for a nonlinear objective.
    added_count = int(fit.formulation == "quadratic")
    assert reader.getNVars() == fit.variable_count + added_count
    assert reader.getNConss() == fit.constraint_count + added_count
    reader.optimize()
    value = convert_log_value((tmp_path / "log").read_text(), reader.getObjVal())
    assert value == pytest.approx(enumerate_ranked_subsets(X[:, :3], Y)[0][0], abs=1e-3)


def test_unusable_run_options_are_rejected_by_name(tmp_path):
    with pytest.raises(UnsupportedModelError, match=r"model_file: .* suffix \.nl"):
        ps.best_subset(X, Y, solver="scip", model_file=tmp_path / "model.lp")
    with pytest.raises(FileNotFoundError, match="absent"):
        ps.best_subset(X, Y, solver="scip", log_file=tmp_path / "absent" / "log")
    for name, value in [("node_limit", 5), ("log_file", tmp_path / "log")]:
        with pytest.raises(ValueError, match=f"{name} applies only to a proof"):
            ps.sparse_lts(X, Y, 30, 2, **{name: value})
    with pytest.raises(ValueError, match="model_file needs a solver"):
        ps.sparse_lts(X, Y, 30, 2, exact=True, model_file=tmp_path / "model.lp")


def test_exact_fit_has_a_log_and_a_trace(tmp_path):
    fit = ps.best_subset(X, X[:, 1] - X[:, 4], solver="scip", log_file=tmp_path / "log")
    assert fit.trace.incumbent.tolist() == [-math.inf] and (tmp_path / "log").read_text()


def test_writing_the_model_file_is_not_timed(monkeypatch, tmp_path):
    delays, read_time = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: read_time() + sum(delays))
    monkeypatch.setattr(files, "export", lambda *_, **__: delays.append(1e4))
    monkeypatch.setattr(run_clock, "_state", run_clock._state)
    fit = ps.best_subset(X, Y, solver="highs", model_file=tmp_path / "model.lp", time_limit=1e3)
    assert delays and fit.status == "optimal" and fit.seconds < 1e3
