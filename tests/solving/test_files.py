"""Exported files, read back by the solvers themselves."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import UnsupportedModelError, export
from tests.solving.support import CPLEX, GUROBI, build_loss_model, create_optional_solver_param
from tests.truth import enumerate_ranked_subsets, generate_problem

NAMES = ["x + y", "x_y", "End\nBounds\n x >= 9", "温度", "1e5", "\\* ^ 2"]
X, Y = generate_problem(1, "plain", p=6)
TABLE = pd.DataFrame(X, columns=NAMES)


def read_with_scip(path):
    import pyscipopt

    scip = pyscipopt.Model()
    scip.hideOutput()
    scip.readProblem(str(path))
    scip.optimize()
    values = {v.name: scip.getVal(v) for v in scip.getVars()}
    if path.suffix == ".nl":
        values = {f"v{name[1:]}": value for name, value in values.items()}
    return scip.getObjVal(), values


def read_with_highs(path):
    import highspy

    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.readModel(str(path))
    highs.run()
    values = zip(highs.getLp().col_names_, highs.getSolution().col_value, strict=True)
    return highs.getObjectiveValue(), dict(values)


def read_with_gurobi(path):
    import gurobipy

    with gurobipy.Env(params={"OutputFlag": 0}) as env, gurobipy.read(str(path), env) as model:
        model.optimize()
        return model.ObjVal, {v.VarName: v.X for v in model.getVars()}


def read_with_cplex(path):
    import cplex

    model = cplex.Cplex()
    model.set_results_stream(None)
    model.read(str(path))
    model.solve()
    values = zip(model.variables.get_names(), model.solution.get_values(), strict=True)
    return model.solution.get_objective_value(), dict(values)


def read_with_xpress(path):
    import xpress

    model = xpress.problem()
    model.controls.outputlog = 0
    model.readProb(str(path))
    model.optimize()
    names = [variable.name for variable in model.getVariable()]
    return model.attributes.objval, dict(zip(names, model.getSolution(), strict=True))


def assert_round_trip(block, solver, path, size=None):
    model = build_loss_model(block)
    model.name = "*\\\nmaximize"
    model.reg.selected["x_y"].fix(1)
    model.pair = pyo.Constraint(expr=(1, model.reg.selected["温度"] + model.reg.selected["1e5"], 2))
    names_by_label = export(model, path)
    objective, values = globals()[f"read_with_{solver}"](path)
    values = {name: values.get(label) for label, name in names_by_label.items()}
    selected = [
        j for j, z in enumerate(model.reg.selected.values()) if z.fixed or values[z.name] > 0.5
    ]
    expected = enumerate_ranked_subsets(
        X, Y, allowed=lambda s, k: 1 in s and (3 in s or 4 in s) and size in (None, k)
    )[0]
    assert selected == list(expected[2])
    assert model.reg.loss_transform.convert_to_criterion(objective) == pytest.approx(
        expected[0], abs=1e-2
    )


@pytest.mark.parametrize("suffix", [".lp", ".mps"])
@pytest.mark.parametrize("solver", ["scip", GUROBI, CPLEX])
def test_cones_quadratics_and_sos_round_trip(solver, suffix, tmp_path):
    assert_round_trip(ps.criterion_block(TABLE, Y, sos1_size=True), solver, tmp_path / f"a{suffix}")
    assert_round_trip(ps.fixed_size_block(TABLE, Y, 3), solver, tmp_path / f"b{suffix}", 3)


@pytest.mark.filterwarnings("ignore:Using the Community")
@pytest.mark.parametrize("suffix", [".lp", ".mps"])
@pytest.mark.parametrize("solver", ["highs", create_optional_solver_param("xpress", "xpress")])
def test_linear_formulation_round_trips(solver, suffix, tmp_path):
    assert_round_trip(
        ps.criterion_block(TABLE, Y, formulation="linear"), solver, tmp_path / f"a{suffix}"
    )


@pytest.mark.parametrize("formulation", ["conic", "log"])
def test_nl_files_round_trip(formulation, tmp_path):
    assert_round_trip(
        ps.criterion_block(TABLE, Y, formulation=formulation), "scip", tmp_path / "a.nl"
    )


@pytest.mark.parametrize("suffix", [".lp", ".mps", ".nl"])
def test_maximised_objective_with_constant_round_trips(suffix, tmp_path):
    model = build_loss_model(ps.fixed_size_block(X, Y, 6))
    model.objective.set_value(7 - model.reg.rss)
    model.objective.sense = pyo.maximize
    export(model, tmp_path / f"a{suffix}")
    rss = np.linalg.lstsq(np.column_stack([X, np.ones(40)]), Y, rcond=None)[1][0]
    assert read_with_scip(tmp_path / f"a{suffix}")[0] == pytest.approx(7 - rss, abs=1e-3)


def test_rejected_export_writes_no_file(tmp_path):
    model = build_loss_model(ps.criterion_block(X, Y, formulation="log"))
    with pytest.raises(UnsupportedModelError, match=r"objective is nonlinear.*\.nl"):
        export(model, tmp_path / "a.lp")
    with pytest.raises(ValueError, match="format"):
        export(model, tmp_path / "a.txt")
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.nl").write_text("existing")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export(model, tmp_path / "a.nl")
    assert (tmp_path / "a.nl").read_text() == "existing"
