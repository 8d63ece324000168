"""Statuses, option handling and redaction in the solver adapters."""

import importlib.metadata
import io
import math
import shutil
import sys
import traceback

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.contrib.appsi import solvers as appsi
from pyomo.contrib.solver.common.factory import SolverFactory as NewFactory
from pyomo.opt import SolverResults

import pyomo_subset as ps
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.redaction import RedactingWriter, find_secrets
from pyomo_subset.solving import SolverFailedError, UnsupportedModelError
from pyomo_subset.solving.adapters import (
    ADAPTERS,
    _create_adapter_from_object,
    choose_adapter,
    get_solver_version,
)
from pyomo_subset.solving.adapters.base import Adapter, SolverParameters, SolverResult
from pyomo_subset.solving.adapters.generic import GenericAdapter, read_results
from pyomo_subset.solving.adapters.monitor import SolverMonitor
from tests.solving.support import (
    GUROBI,
    SOLVERS,
    build_loss_model,
    create_direct_solver,
    create_optional_solver_param,
)
from tests.truth import generate_problem

ALL_SOLVERS = [*SOLVERS, create_optional_solver_param("mosek", "mosek")]
SECRET = "hunter2"


def build_model(is_feasible=True, is_bounded=True, domain=pyo.Binary):
    """Cover the edges of a triangle, which requires 2 vertices, or 1.5 fractional ones."""
    model = pyo.ConcreteModel()
    model.x, model.free = pyo.Var(range(3), domain=domain), pyo.Var()
    model.cover = pyo.Constraint(range(3), rule=lambda m, i: m.x[i] + m.x[(i + 1) % 3] >= 1)
    budget = 3 if is_feasible else 1.7 if domain is pyo.Binary else 1.4
    model.budget = pyo.Constraint(expr=sum(model.x.values()) <= budget)
    model.objective = pyo.Objective(expr=model.x[0] + (0 if is_bounded else model.free))
    return model


@pytest.mark.parametrize("solver", [*SOLVERS, "generic"])
@pytest.mark.parametrize("domain", [pyo.Binary, pyo.UnitInterval])
@pytest.mark.parametrize("expected", ["infeasible", "unbounded"])
def test_run_distinguishes_infeasible_from_unbounded(solver, domain, expected):
    adapter = (
        GenericAdapter(create_direct_solver("highs"), "other")
        if solver == "generic"
        else choose_adapter(solver)
    )
    model = build_model(expected == "unbounded", is_bounded=False, domain=domain)
    components, objective = list(model.component_map()), str(model.objective.expr)
    result = adapter.run(model, SolverParameters())
    assert (result.termination_condition, result.objective) == (expected, None)
    assert (list(model.component_map()), str(model.objective.expr)) == (components, objective)


@pytest.mark.parametrize("solver", SOLVERS)
def test_solve_reports_unbounded_and_infeasible_parent_models(solver):
    model = build_loss_model(ps.criterion_block(*generate_problem(1)))
    model.free = pyo.Var(domain=pyo.Integers)
    model.objective.set_value(model.reg.rss + model.free)
    with pytest.raises(ps.solving.UnsupportedModelError, match="unbounded"):
        ps.solve(model, solver)
    model.triangle = build_model(is_feasible=False)
    model.triangle.objective.deactivate()
    with pytest.raises(ps.InfeasibleError):
        ps.solve(model, solver)


class ScriptedAdapter(Adapter):
    def __init__(self, *conditions):
        super().__init__()
        self.conditions, self.deadlines = list(conditions), []

    def validate_availability(self):
        pass

    def run_once(self, model, parameters):
        self.deadlines.append(parameters.deadline)
        return SolverResult(self.conditions.pop(0), seconds=1)


@pytest.mark.parametrize("condition", ["time_limit", "interrupted", "stopped"])
def test_unfinished_feasibility_solve_reports_its_own_condition(condition):
    adapter, deadline = ScriptedAdapter("infeasible_or_unbounded", condition), Deadline(5)
    result = adapter.run(build_model(is_bounded=False), SolverParameters(deadline))
    assert result == SolverResult(condition, seconds=2) and adapter.deadlines == [deadline] * 2


def test_bounded_objective_needs_no_feasibility_solve():
    result = ScriptedAdapter("infeasible_or_unbounded").run(build_model(), SolverParameters())
    assert result.termination_condition == "infeasible"


def test_read_results_keeps_ambiguous_status():
    results = SolverResults()
    results.solver.termination_condition = pyo.TerminationCondition.infeasibleOrUnbounded
    assert read_results(results).termination_condition == "infeasible_or_unbounded"


@pytest.mark.parametrize("solver", ALL_SOLVERS)
@pytest.mark.parametrize("name", ["seed", "threads"])
def test_seed_and_threads_are_checked_against_the_solvers_range(solver, name):
    maximum = getattr(ADAPTERS[solver], f"max_{name}")
    with pytest.raises(ValueError, match=f"{name} must be between . and {maximum} for {solver}"):
        choose_adapter(solver).run(build_model(), SolverParameters(**{name: maximum + 1}))


@pytest.mark.parametrize("solver", SOLVERS)
def test_largest_seed_and_gaps_are_accepted(solver):
    parameters = SolverParameters(seed=ADAPTERS[solver].max_seed, abs_gap=math.inf, rel_gap=5)
    assert choose_adapter(solver).run(build_model(), parameters).objective is not None


def test_highs_reports_a_rejected_model():
    model = build_model()
    model.large = pyo.Constraint(expr=1e16 * model.x[0] + model.x[1] >= 1)
    with pytest.raises(SolverFailedError, match="highs rejected the model"):
        choose_adapter("highs").run(model, SolverParameters())
    parameters = SolverParameters(options={"large_matrix_value": 1e17})
    assert choose_adapter("highs").run(model, parameters).termination_condition == "finished"


def format_chain(error):
    """Return the text of an exception's whole chain, the suppressed part included."""
    if error is None:
        return ""
    text = "".join(traceback.format_exception_only(error))
    return text + format_chain(error.__cause__) + format_chain(error.__context__)


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_rejected_value_is_neither_quoted_nor_printed(solver, capfd):
    (time_limit,) = ADAPTERS[solver].option_names["time_limit"]
    cases = [("pin", SECRET), ("pin", 987654), (time_limit, SECRET)]
    if solver not in ("xpress", "mosek"):  # They accept a negative time limit.
        cases.append((time_limit, -987654))
    for name, value in cases:
        with pytest.raises(ValueError, match=f"does not accept the option '{name}'") as caught:
            choose_adapter(solver).run(
                build_model(), SolverParameters(tee=True, options={name: value})
            )
        text = (format_chain(caught.value) + "".join(capfd.readouterr())).lower()
        assert SECRET not in text and "987654" not in text


@pytest.mark.parametrize("solver", [GUROBI])
def test_gurobi_does_not_log_connection_parameters(solver, capfd, tmp_path):
    options = {"Username": SECRET, "ServerPassword": SECRET, "LogFile": str(tmp_path / "log")}
    choose_adapter(solver).run(build_model(), SolverParameters(tee=True, options=options))
    for log in (capfd.readouterr().out, (tmp_path / "log").read_text()):
        assert "Optimal solution" in log and SECRET not in log


@pytest.mark.parametrize("solver", SOLVERS)
def test_log_and_tee_hide_an_option_value_that_the_solver_prints(
    solver, capfd, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    options = {
        "scip": {"visual/bakfilename": SECRET},
        "highs": {"write_model_file": f"{SECRET}.lp", "write_model_to_file": True},
        "gurobi": {"ResultFile": f"{SECRET}.sol"},
        "cplex": {"workdir": SECRET},
        "xpress": {"mpsrhsname": SECRET},
    }[solver]
    log = io.StringIO()
    choose_adapter(solver).run(build_model(), SolverParameters(tee=True, log=log, options=options))
    assert "<hidden>" in log.getvalue() and SECRET not in log.getvalue()
    assert capfd.readouterr() == (log.getvalue(), "")


def test_redacting_writer_hides_split_secrets_and_keeps_other_numbers():
    stream = io.StringIO()
    writer = RedactingWriter([stream], find_secrets([SECRET, 4711, "first line\nsecond line"]))
    for text in (
        "key hun",
        "ter2 pin=4711. 4711.0 0.4711 14711 4711.5\nfirst line\n",
        "second line",
    ):
        writer.write(text)
    writer.close()
    assert stream.getvalue() == (
        "key <hidden> pin=<hidden>. <hidden>.0 0.4711 14711 4711.5\n<hidden>\n<hidden>\n"
    )


@pytest.mark.skipif(not shutil.which("cbc"), reason="CBC is missing")
def test_executables_log_is_redacted_and_its_node_limit_is_rejected(capfd):
    adapter, log = choose_adapter("cbc"), io.StringIO()
    result = adapter.run(build_model(), SolverParameters(log=log, options={"randomSeed": 987654}))
    assert (result.variable_count, result.constraint_count) == (3, 4)
    assert "randomSeed <hidden>" in log.getvalue() and "987654" not in log.getvalue()
    assert get_solver_version("cbc").removesuffix(".0") in log.getvalue()
    assert capfd.readouterr() == ("", "")
    with pytest.raises(ValueError, match="node_limit cannot be forwarded to 'cbc'"):
        adapter.run(build_model(), SolverParameters(node_limit=1))


def test_get_solver_version_is_the_solvers_own(monkeypatch):
    from pyscipopt import Model

    assert get_solver_version("scip_direct").startswith(f"{int(Model().version())}.")
    assert importlib.metadata.version("highspy").startswith(get_solver_version("highs"))
    monkeypatch.setattr(ADAPTERS["gurobi"], "module_name", "no_such_package")
    assert {get_solver_version(name) for name in ("gurobi", "subset_bnb", "guroby")} == {None}


def test_error_during_a_native_solve_is_redacted(monkeypatch):
    def raise_error(self):
        raise OSError(f"cannot open {SECRET.upper()}")

    monkeypatch.setattr(ADAPTERS["scip"], "optimize", raise_error)
    with pytest.raises(SolverFailedError, match="cannot open <hidden>") as caught:
        choose_adapter("scip").run(
            build_model(), SolverParameters(options={"visual/bakfilename": SECRET})
        )
    assert SECRET not in format_chain(caught.value).lower()


def test_executables_error_and_log_are_redacted(tmp_path, caplog):
    executable = tmp_path / "echo_solver"
    executable.write_text('#!/bin/sh\necho "1.0 bad options: $*"\nexit 1\n')
    executable.chmod(0o700)
    solver = pyo.SolverFactory("asl:echo_solver", executable=str(executable))
    solver.options["first"] = SECRET
    with pytest.raises(Exception, match="did not exit normally") as caught:
        GenericAdapter(solver, "echo").run(
            build_model(), SolverParameters(options={"second": "swordfish"})
        )
    text = format_chain(caught.value) + caplog.text
    assert "first=<hidden>" in text and SECRET not in text and "swordfish" not in text


def read_relative_gap(solver, **options):
    """Run the adapter of a solver object, and return the gap that the native model has."""
    adapter, gaps = choose_adapter(solver), []
    read_gap = {
        "scip": lambda native: native.getParam("limits/gap"),
        "highs": lambda native: native.getOptionValue("mip_rel_gap")[1],
        "gurobi": lambda native: native.Params.MIPGap,
        "cplex": lambda native: native.parameters.mip.tolerances.mipgap.get(),
        "xpress": lambda native: native.getControl("miprelstop"),
        "mosek": lambda native: native.getdouparam(sys.modules["mosek"].dparam.mio_tol_rel_gap),
    }[adapter.name]
    adapter.optimize = lambda: gaps.append(read_gap(adapter.native_model))
    adapter.read_result = lambda: SolverResult("stopped")
    adapter.run(build_model(), SolverParameters(options=options))
    return gaps[0]


def find_interfaces(solver):
    """Return a new object of every interface that Pyomo registers for `solver`."""
    objects = [
        factory(name)
        for factory in (pyo.SolverFactory, NewFactory)
        for name in factory
        if solver in name.split("_") and "mock" not in name
    ]
    appsi_class = getattr(appsi, solver.title(), None)
    return objects + ([appsi_class()] if appsi_class else [])


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_every_interface_forwards_its_options(solver):
    (gap_name,) = ADAPTERS[solver].option_names["rel_gap"]
    interfaces = find_interfaces(solver)
    assert len(interfaces) >= 3
    for interface in interfaces:
        assert read_relative_gap(interface) == 0
        config = getattr(interface, "config", {})
        for field in {"rel_gap", "mip_gap"} & set(config):
            config[field] = 0.125
            assert read_relative_gap(interface) == 0.125
        if "solver_options" in config:
            options = config.solver_options
        elif hasattr(interface, f"{solver}_options"):
            options = getattr(interface, f"{solver}_options")
        else:
            options = interface.options
        options[gap_name] = "0.25"
        assert read_relative_gap(interface) == 0.25
        assert read_relative_gap(interface, **{gap_name: 0.5}) == 0.5
        options["nonsense"] = 1
        with pytest.raises(ValueError, match="'nonsense'"):
            read_relative_gap(interface)


@pytest.mark.parametrize("solver", SOLVERS[2:])
def test_mipgap_alias_is_honoured(solver):
    interface = pyo.SolverFactory(f"{solver}_direct", options={"mipgap": 0.25})
    assert read_relative_gap(interface) == 0.25


@pytest.mark.parametrize(
    ("module", "name", "method", "parameter"),
    [
        ("gurobipy", "gurobi_persistent", "set_gurobi_param", "MIPGap"),
        ("gurobipy", "gurobi_persistent_v2", "set_gurobi_param", "MIPGap"),
        ("gurobipy", "appsi_gurobi", "set_gurobi_param", "MIPGap"),
        ("xpress", "xpress_persistent", "set_xpress_control", "miprelstop"),
        ("xpress", "xpress_persistent_v2", "set_xpress_control", "miprelstop"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_parameters_of_a_persistent_model_are_honoured(module, name, method, parameter):
    pytest.importorskip(module)
    solver, model = pyo.SolverFactory(name), build_model()
    solver.set_instance(model)
    solver.solve(model)
    getattr(solver, method)(parameter, 0.25)
    assert list(choose_adapter(solver).options.values()) == [0.25]
    assert read_relative_gap(solver) == 0.25


def test_mosek_accepts_pyomo_enumeration_formats():
    mosek = pytest.importorskip("mosek")
    adapter = ADAPTERS["mosek"]()
    adapter.load_model(build_model(), SolverParameters())
    for value in (mosek.onoffkey.on, "mosek.onoffkey.on", "onoffkey.on", "MSK_ON", True, 1):
        adapter.set_option("iparam.mio_construct_sol", 0)
        adapter.set_option("iparam.mio_construct_sol", value)
        assert adapter.native_model.getintparam(mosek.iparam.mio_construct_sol) == 1


def test_mosek_receives_every_convex_quadratic_as_a_cone():
    mosek = pytest.importorskip("mosek")
    model, adapter = build_model(domain=pyo.NonNegativeReals), ADAPTERS["mosek"]()
    x, free = model.x, model.free
    model.cone = pyo.Constraint(expr=free**2 <= x[0] * x[1])
    model.ball = pyo.Constraint(expr=(x[0] - 2 * x[1] - 1) ** 2 + free**2 + x[2] <= 5)
    model.concave = pyo.Constraint(expr=(3, x[2] - (x[0] + free) ** 2, None))
    model.objective.set_value((x[0] - x[2]) ** 2 + 2 * free + 1)
    adapter.load_model(model, SolverParameters())
    task = adapter.native_model
    assert (task.getprobtype(), task.getnumqobjnz()) == (mosek.problemtype.conic, 0)
    assert not any(task.getnumqconknz(row) for row in range(task.getnumcon()))
    assert adapter.read_model_size() == (5, 8) and task.getc()[:] == pytest.approx([0, 0, 0, 0, 1])
    point = np.random.default_rng(0).random(5)
    task.putxx(mosek.soltype.itr, point)
    for variable, column in adapter.columns:
        variable.set_value(point[column])
    slacks = [row.slack() for row in (model.cone, model.ball, model.concave)]
    for index, slack in enumerate([*slacks, point[4] - pyo.value(model.objective)]):
        u, v, *entries = task.evaluateacc(mosek.soltype.itr, index)
        assert 2 * u * v - np.sum(np.square(entries)) == pytest.approx(slack)
    model.circle = pyo.Constraint(expr=x[0] ** 2 + x[1] ** 2 == 1)
    with pytest.raises(UnsupportedModelError, match="only convex quadratics"):
        adapter.load_model(model, SolverParameters())


def test_mosek_callback_reports_to_the_monitor(monkeypatch):
    """Without a licence Mosek never calls back, so the test does."""
    mosek = pytest.importorskip("mosek")
    adapter, monitor, callbacks = ADAPTERS["mosek"](), SolverMonitor(), []
    monkeypatch.setattr(mosek.Task, "set_InfoCallback", lambda _, call: callbacks.append(call))
    parameters = SolverParameters(node_limit=7)
    adapter.load_model(build_model(), parameters)
    adapter._configure(parameters)
    adapter.attach_monitor(monitor)
    adapter.native_model.putxx(mosek.soltype.itg, [1, 1, 0, 0])
    reals, integers = (
        [0] * len(list(items.members())) for items in (mosek.dinfitem, mosek.iinfitem)
    )
    reals[mosek.dinfitem.mio_obj_int], reals[mosek.dinfitem.mio_obj_bound] = 1.0, 0.5
    integers[mosek.iinfitem.mio_obj_bound_defined] = 1
    integers[mosek.iinfitem.mio_num_solved_nodes] = 3
    assert callbacks[0](mosek.callbackcode.new_int_mio, reals, integers, []) == 0
    assert monitor.bounds[0][1:] == (3, 0.5) and monitor.incumbents[0][1:] == (3, 1, [1, 1, 0, 0])
    assert adapter.native_model.getintparam(mosek.iparam.mio_max_num_branches) == 7
    adapter.interrupt()
    assert callbacks[0](mosek.callbackcode.im_mio, reals, integers, []) == 1


def test_scip_accepts_boolean_strings():
    adapter = choose_adapter(pyo.SolverFactory("scip", options={"lp/presolving": "FALSE"}))
    adapter.run(build_model(), SolverParameters())
    assert adapter.native_model.getParam("lp/presolving") is False
    with pytest.raises(ValueError, match="'lp/presolving'"):
        adapter.run(build_model(), SolverParameters(options={"lp/presolving": "never"}))


@pytest.mark.parametrize("name", ["highs", "appsi_highs"])
def test_highs_option_named_solver_is_kept(name):
    interface = pyo.SolverFactory(name)
    interface.options["solver"] = "ipm"
    assert choose_adapter(interface).options == {"solver": "ipm"}


@pytest.mark.parametrize("solver", ["highs", GUROBI])
def test_log_settings_of_an_object_are_honoured(solver, tmp_path, capfd):
    interface = getattr(appsi, solver.title())()
    interface.config.logfile = str(tmp_path / "log")
    capfd.readouterr()
    choose_adapter(interface).run(build_model(), SolverParameters())
    assert "Optimal" in (tmp_path / "log").read_text() and not capfd.readouterr().out
    interface.config.stream_solver = True
    for verbose_interface in (interface, NewFactory("highs", tee=True)):
        choose_adapter(verbose_interface).run(build_model(), SolverParameters())
        assert "Optimal" in capfd.readouterr().out


def test_unsupported_settings_of_an_object_are_rejected_by_name(tmp_path):
    relaxed_interface = appsi.Highs()
    relaxed_interface.config.relax_integrality = True
    for solver, name in [
        (relaxed_interface, "config.relax_integrality"),
        (NewFactory("scip_direct", working_dir=tmp_path), "config.working_dir"),
        (NewFactory("highs", tee=sys.stderr), "config.tee"),
        (pyo.SolverFactory("scip", executable=sys.executable), "executable"),
    ]:
        with pytest.raises(ValueError, match=f"cannot honour the solver object's {name}"):
            choose_adapter(solver)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.filterwarnings("ignore")
def test_object_is_accepted_after_its_own_solve(solver):
    interface = create_direct_solver(solver)
    interface.solve(build_model(), load_solutions=False, symbolic_solver_labels=True)
    assert (
        choose_adapter(interface).run(build_model(), SolverParameters()).termination_condition
        == "finished"
    )


def test_scipy_solver_gets_generic_adapter():
    assert isinstance(_create_adapter_from_object(pyo.SolverFactory("scipy.root")), GenericAdapter)
