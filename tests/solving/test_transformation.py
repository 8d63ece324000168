"""`subset.formulate`, then each solver's own Pyomo interface, against enumeration."""

import pickle
import re
import shutil
import sys

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.solving import SolverFailedError, UnsupportedModelError
from tests.solving.support import (
    QUIET_SCIP_OPTIONS,
    build_loss_model,
    compute_aic,
    compute_constrained_rss,
    create_optional_solver_param,
    list_subsets,
)
from tests.solving.test_files import read_with_scip, read_with_xpress
from tests.truth import enumerate_ranked_subsets, generate_problem

pytestmark = pytest.mark.filterwarnings("ignore:Using the Community")

X, Y = generate_problem(1, "plain", p=6)
X = X[:, :4] + np.array([0.0, 3.0, -1.0, 0.0])
PRICES = [3.0, 0.5, 9.0, 12.0]
# Coefficient 0 is negative in the best subset.
SIGN, PREDICTION_LIMIT = ([-1, 0, 0, 0, 0], 0.0), ([1, 1, 1, 1, 1], 1.0)
# Each solver's relative gap, at which its bound proves any objective.
GAP_OPTIONS = {
    "scip": QUIET_SCIP_OPTIONS,
    "highs": {"mip_rel_gap": 1e-7},
    "gurobi": {"MIPGap": 1e-7},
    "cplex": {"mip_tolerances_mipgap": 1e-7},
    "xpress": {"miprelstop": 1e-7, "miprelcutoff": 1e-7, "mipaddcutoff": 0},
}


def create_executable_param(name, executable):
    is_missing = shutil.which(executable) is None
    return pytest.param(name, marks=pytest.mark.skipif(is_missing, reason=f"needs {executable}"))


INTERFACES = [
    "scip_direct",
    "highs",
    create_optional_solver_param("gurobi_direct", "gurobipy"),
    create_optional_solver_param("cplex_direct", "cplex"),
    create_optional_solver_param("xpress_direct", "xpress"),
    create_executable_param("cbc", "cbc"),
    create_executable_param("glpk", "glpsol"),
]
PERSISTENT_INTERFACES = [
    "scip_persistent",
    "appsi_highs",
    create_optional_solver_param("gurobi_persistent", "gurobipy"),
    create_optional_solver_param("cplex_persistent", "cplex"),
    create_optional_solver_param("xpress_persistent", "xpress"),
]


def formulate(model, solver, **options):
    pyo.TransformationFactory("subset.formulate").apply_to(model, solver=solver, **options)
    return model


def create_interface(name):
    solver = pyo.SolverFactory(name)
    for option, value in GAP_OPTIONS.get(name.removeprefix("appsi_").split("_")[0], {}).items():
        solver.options[option] = value
    return solver


def solve_plainly(model, name):
    return ps.read_fit(model.reg, create_interface(name).solve(model))


def enumerate_aic(inequalities=(), prices=(0, 0, 0, 0), allowed=lambda subset: True):
    """Return the least AIC plus prices under `inequalities`, and its subset."""
    return min(
        (
            compute_aic(compute_constrained_rss(X, Y, s, inequalities), len(s), len(Y))
            + sum(prices[j] for j in s),
            list(s),
        )
        for s in list_subsets(4)
        if allowed(s)
    )


def build_criterion_case():
    return build_loss_model(ps.criterion_block(X, Y)), enumerate_aic()[1]


def build_dependent_case():
    data = generate_problem(2, "dependent", p=6)
    model = build_loss_model(ps.criterion_block(*data, "bic"))
    model.reg.selected[0].fix(0)
    ranking = enumerate_ranked_subsets(*data, "bic", allowed=lambda s, _: 0 not in s)
    return model, ranking[0][0]


def build_fixed_size_case():
    expected = enumerate_aic(allowed=lambda subset: len(subset) == 2)[1]
    return build_loss_model(ps.fixed_size_block(X, Y, 2)), expected


def build_sign_case():
    model = build_loss_model(ps.criterion_block(X, Y))
    model.reg.coef[0].setlb(0)
    return model, enumerate_aic([SIGN])[1]


def build_coefficient_case():
    model = build_sign_case()[0]
    model.limit = pyo.Constraint(expr=model.reg.predict(dict.fromkeys(range(4), 1.0)) <= 1)
    return model, enumerate_aic([SIGN, PREDICTION_LIMIT])[1]


def build_price_case():
    model = build_loss_model(ps.criterion_block(X, Y))
    cost = sum(price * z for price, z in zip(PRICES, model.reg.selected.values(), strict=True))
    model.objective.set_value(model.reg.criterion + cost)
    return model, enumerate_aic(prices=PRICES)[1]


def build_rss_limit_case():
    model, limit = build_price_case()[0], 1.01 * compute_constrained_rss(X, Y, (2, 3), [])
    model.accurate = pyo.Constraint(expr=model.reg.rss <= limit)
    model.objective.set_value(sum(PRICES[j] * model.reg.selected[j] for j in range(4)))
    feasible = [s for s in list_subsets(4) if compute_constrained_rss(X, Y, s, []) <= limit]
    return model, list(min(feasible, key=lambda s: sum(PRICES[j] for j in s)))


CASES = [
    build_dependent_case,
    build_fixed_size_case,
    build_sign_case,
    build_price_case,
    build_rss_limit_case,
]


def assert_optimal(fit, expected):
    """`expected` is the subset, or the criterion where several subsets tie."""
    assert fit.status == "optimal", fit.message
    if isinstance(expected, list):
        assert fit.selected == expected
    else:
        assert fit.value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("build_case", CASES)
@pytest.mark.parametrize("name", INTERFACES)
def test_plain_interface_finds_enumerated_optimum(name, build_case):
    model, expected = build_case()
    assert_optimal(solve_plainly(formulate(model, name), name), expected)


@pytest.mark.parametrize(
    ("name", "build_case"),
    [
        ("highs", build_dependent_case),
        ("highs", build_price_case),
        ("highs", build_coefficient_case),
        ("scip_direct", build_criterion_case),
    ],
)
def test_strengthened_form_finds_enumerated_optimum(name, build_case):
    model, expected = build_case()
    assert_optimal(solve_plainly(formulate(model, name, strengthen=True), name), expected)


@pytest.mark.parametrize("strengthen", [False, True])
def test_public_components_hold_the_fit_after_a_plain_solve(strengthen):
    model, subset = build_criterion_case()
    create_interface("highs").solve(formulate(model, "highs", strengthen=strengthen))
    design = np.column_stack([X[:, subset], np.ones(len(Y))])
    coefficients, (rss,) = np.linalg.lstsq(design, Y, rcond=None)[:2]
    values = [*(model.reg.coef[j].value for j in subset), model.reg.intercept.value]
    assert values == pytest.approx(coefficients)
    assert pyo.value(model.reg.rss) == pytest.approx(rss)
    assert pyo.value(model.reg.criterion) == pytest.approx(compute_aic(rss, len(subset), len(Y)))


@pytest.mark.parametrize("name", PERSISTENT_INTERFACES)
def test_persistent_interface_takes_a_later_cut(name):
    model, best = build_criterion_case()
    solver = create_interface(name)
    solver.set_instance(formulate(model, solver))
    assert_optimal(ps.read_fit(model.reg, solver.solve(model)), best)
    model.cut = pyo.Constraint(expr=model.reg.selected[best[-1]] == 0)
    if name.startswith(("gurobi", "cplex", "xpress")):
        solver.add_constraint(model.cut)
    expected = enumerate_aic(allowed=lambda subset: best[-1] not in subset)[1]
    assert_optimal(ps.read_fit(model.reg, solver.solve(model)), expected)


def add_sign(model):
    model.reg.coef[0].setlb(0.1)
    return enumerate_aic([([-1, 0, 0, 0, 0], -0.1)])


def add_prediction_limit(model):
    model.limit = pyo.Constraint(expr=model.reg.predict(dict.fromkeys(range(4), 1.0)) <= 1)
    return enumerate_aic([PREDICTION_LIMIT])


def exclude_strongest_term(model):
    model.reg.selected[2].fix(0)
    return enumerate_aic(allowed=lambda subset: 2 not in subset)


@pytest.mark.parametrize(
    ("change", "strengthen"),
    [(add_sign, False), (exclude_strongest_term, True)],
)
def test_change_that_invalidates_the_form_is_reported(change, strengthen):
    model = formulate(build_criterion_case()[0], "highs", strengthen=strengthen)
    value, expected = change(model)
    solver = create_interface("highs")
    results = solver.solve(model, load_solutions=False)
    if pyo.check_optimal_termination(results):
        fit = ps.read_fit(model.reg, solver.solve(model))
        assert (fit.status, fit.bound) == ("feasible", None)
        assert "apply it again" in fit.message
    else:
        with pytest.raises(SolverFailedError, match=r"one may exist.*apply it again"):
            ps.read_fit(model.reg, results)
    assert ps.read_fit(model.reg, ps.solve(model)).value == pytest.approx(value)
    assert_optimal(solve_plainly(formulate(model, "highs"), "highs"), expected)


def test_removed_coefficient_bound_is_reported():
    model = build_criterion_case()[0]
    model.reg.coef[0].setlb(0)
    formulate(model, "highs").reg.coef[0].setlb(None)
    fit = solve_plainly(model, "highs")
    assert fit.selected != enumerate_aic()[1]
    assert fit.status == "feasible"
    assert "other constraints on its coefficients" in fit.message
    assert_optimal(ps.read_fit(model.reg, ps.solve(model, "highs")), enumerate_aic()[1])


@pytest.mark.parametrize("change", [add_prediction_limit, exclude_strongest_term])
def test_form_for_scip_assumes_nothing(change):
    model = formulate(build_criterion_case()[0], "scip")
    expected = change(model)[1]
    assert_optimal(solve_plainly(model, "scip_direct"), expected)


def test_create_using_leaves_the_original_and_pickles():
    model, expected = build_price_case()
    transformation = pyo.TransformationFactory("subset.formulate")
    copy = transformation.create_using(model, solver=pyo.SolverFactory("highs"))
    assert model.reg.formulation.component("link") is not None
    fit = solve_plainly(pickle.loads(pickle.dumps(copy)), "highs")
    assert_optimal(fit, expected)
    assert fit.formulation == "linear"
    # The values that `solve` loads satisfy the rewritten constraints.
    assert ps.solve(copy).objective == pytest.approx(pyo.value(copy.objective), abs=2e-5)
    for constraint in copy.component_data_objects(pyo.Constraint):
        assert min(constraint.lslack(), constraint.uslack()) > -1e-7, constraint.name


def build_trimmed_case():
    x = np.arange(9.0)
    y = 2 * x + np.sin(x) + 30 * (x == 3)
    return build_loss_model(ps.trimmed_block(x, y, keep=8))


@pytest.mark.parametrize("name", ["scip_direct", INTERFACES[4]])
def test_trimmed_block_trims_the_outlier(name):
    model = formulate(build_trimmed_case(), name)
    fit = solve_plainly(model, name)
    assert (fit.status, list(fit.outliers)) == ("optimal", [3])
    assert list(ps.read_fit(model.reg, ps.solve(model, "scip")).outliers) == [3]


def test_mosek_task_is_convex_and_has_the_optimum(tmp_path):
    mosek = pytest.importorskip("mosek")
    model, expected = build_sign_case()
    solver = pyo.SolverFactory("mosek_persistent")
    solver.set_instance(formulate(model, "mosek"))
    task = solver._solver_model
    # Mosek takes quadratic rows that are one-sided and convex, in a task without cones.
    assert task.getnumacc() == 0
    quadratic_rows = [row for row in range(task.getnumcon()) if task.getnumqconknz(row)]
    assert quadratic_rows
    for row in quadratic_rows:
        rows, columns, values = task.getqconk(row)[-3:]
        assert list(rows) == list(columns)
        assert min(values) > 0
        assert task.getconbound(row)[0] == mosek.boundkey.up
    path = tmp_path / "task.mps"
    task.putintparam(mosek.iparam.write_mps_format, mosek.mpsformat.cplex)
    task.writedata(str(path))
    # Mosek writes the Q of `x'Qx / 2`, and other solvers read QCMATRIX as the Q of `x'Qx`.
    linear_part, header, matrix = path.read_text().partition("QCMATRIX")
    path.write_text(linear_part + header + re.sub(r"(?m) 2$", " 1", matrix))
    loss, values = read_with_scip(path)
    columns = [solver._pyomo_var_to_solver_var_map[z] for z in model.reg.selected.values()]
    assert [j for j, column in enumerate(columns) if values[f"X{column + 1}"] > 0.5] == expected
    value = model.reg.loss_transform.convert_to_criterion(loss)
    assert value == pytest.approx(enumerate_aic([SIGN])[0], abs=1e-3)


def test_pyomo_mps_file_is_right_for_xpress_after_formulating(tmp_path):
    pytest.importorskip("xpress")
    model = formulate(build_criterion_case()[0], "xpress")
    model.write(str(tmp_path / "a.mps"))
    value = model.reg.loss_transform.convert_to_criterion(read_with_xpress(tmp_path / "a.mps")[0])
    assert value == pytest.approx(enumerate_aic()[0], abs=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="the executable is a script")
def test_executable_that_reads_nl_gives_an_unproved_fit(tmp_path):
    # An AMPL solver on PySCIPOpt, whose reader of NL files writes the solution file.
    executable = tmp_path / "nl_solver"
    executable.write_text(
        f"#!{sys.executable}\n"
        "import sys, pyscipopt\n"
        "print('version 1.0')\n"
        "if '-AMPL' in sys.argv:\n"
        "    scip = pyscipopt.Model()\n"
        "    scip.hideOutput()\n"
        "    scip.readProblem(sys.argv[1])\n"
        "    scip.optimize()\n"
        "    values = {v.name[1:]: scip.getVal(v) for v in scip.getVars()}\n"
        "    count = int(open(sys.argv[1]).readlines()[1].split()[0])\n"
        "    lines = ['', 'Options', 3, 1, 1, 0, 0, 0, count, count]\n"
        "    lines += [*(values[str(i)] for i in range(count)), 'objno 0 0']\n"
        "    print(*lines, sep='\\n', file=open(sys.argv[1][:-2] + 'sol', 'w'))\n"
    )
    executable.chmod(0o755)
    solver = pyo.SolverFactory("asl", executable=str(executable), options={"solver": "nl_solver"})
    model, expected = build_criterion_case()
    fit = ps.read_fit(model.reg, solver.solve(formulate(model, solver)))
    assert (fit.selected, fit.status) == (expected, "feasible")


def test_unsupported_use_is_rejected_and_changes_nothing():
    model = build_criterion_case()[0]
    formulation = model.reg.formulation
    with pytest.raises(ValueError, match="needs solver="):
        formulate(model, None)
    with pytest.raises(ValueError, match="Did you mean 'gurobi'"):
        formulate(model, "gurobbi")
    with pytest.raises(UnsupportedModelError, match="mosek cannot take a cone"):
        formulate(model, "mosek", formulation="conic")
    with pytest.raises(
        UnsupportedModelError, match="highs does not support the formulation of reg"
    ):
        formulate(build_loss_model(ps.criterion_block(X, Y, sos1_size=True)), "highs")
    model.other = ps.criterion_block(X, Y, formulation="paper")
    model.objective.set_value(model.reg.rss + model.other.rss)
    with pytest.raises(UnsupportedModelError, match=r"highs does not support other\.rss"):
        formulate(model, "highs")
    model.product = pyo.Constraint(expr=model.reg.coef[0] * model.reg.coef[1] <= 1)
    with pytest.raises(UnsupportedModelError, match="product, which is quadratic"):
        formulate(model, "highs")
    assert model.reg.formulation is formulation
    with pytest.raises(UnsupportedModelError, match=r"highs does not support reg\.loss"):
        formulate(build_trimmed_case(), "highs")


@pytest.mark.parametrize(("name", "rename"), [("scip_direct", False), ("highs", True)])
def test_solution_of_a_scaled_copy_is_verified_on_the_original(name, rename):
    model, expected = build_price_case()
    model.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    model.scaling_factor[model.objective], model.scaling_factor[model.reg.coef] = 8.0, 0.1
    scaling = pyo.TransformationFactory("core.scale_model")
    scaled = scaling.create_using(formulate(model, name), rename=rename)
    results = create_interface(name).solve(scaled)
    scaling.propagate_solution(scaled, model)
    assert_optimal(ps.read_fit(model.reg, results), expected)
    assert_optimal(solve_plainly(model, name), expected)
    with pytest.raises(UnsupportedModelError, match="propagate_solution"):
        ps.read_fit(scaled.reg, results)


@pytest.mark.parametrize("scales_private_variables", [False, True])
@pytest.mark.parametrize(
    "build_case", [build_fixed_size_case, build_sign_case, build_price_case, build_rss_limit_case]
)
def test_solve_takes_a_scaled_copy(build_case, scales_private_variables):
    model, expected = build_case()
    factors = model.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    factors[model.objective], factors[model.reg.coef], factors[model.reg.intercept] = 7.0, -0.1, 3.0
    for variable in model.reg.formulation.component_data_objects(pyo.Var):
        if scales_private_variables and variable.is_continuous():
            factors[variable] = 0.3
    scaling = pyo.TransformationFactory("core.scale_model")
    scaled = scaling.create_using(model, rename=not scales_private_variables)
    result = ps.solve(scaled)
    scaling.propagate_solution(scaled, model)
    fit = ps.read_fit(model.reg, result)
    assert_optimal(fit, expected)
    assert result.objective == pytest.approx(7 * pyo.value(model.objective))
    assert [model.reg.coef[j].value for j in expected] == pytest.approx(list(fit.coef[expected]))


@pytest.mark.parametrize("name", INTERFACES)
def test_read_fit_accepts_constant_column_that_solver_omits(name):
    model = build_loss_model(ps.fixed_size_block(np.column_stack([X, np.ones(len(Y))]), Y, 2))
    fit = ps.read_fit(model.reg, create_interface(name).solve(formulate(model, name)))
    expected = enumerate_ranked_subsets(X, Y, allowed=lambda _, size: size == 2)[0][2]
    assert tuple(fit.selected) == expected


def test_read_fit_rejects_false_optimum_that_no_single_move_improves():
    first, second, shared, noise = np.random.default_rng(0).normal(size=(4, 40))
    y = first + second
    # Columns 2 and 3 fit y only together, and worse than columns 0 and 1.
    columns = np.column_stack([first, second, y + 9 * shared, 0.3 * noise - 9 * shared])
    model = build_loss_model(ps.fixed_size_block(columns, y + 0.1 * np.roll(noise, 1), 2))
    model.cut = pyo.Constraint(expr=model.reg.selected[2] + model.reg.selected[3] == 2)
    results = create_interface("scip_direct").solve(model)
    model.del_component(model.cut)
    fit = ps.read_fit(model.reg, results)
    assert (fit.selected, fit.status, fit.bound) == ([2, 3], "feasible", None)
