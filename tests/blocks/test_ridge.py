"""Blocks with `ridge`, `variance` and Cp, against enumeration in plain NumPy."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.optimize import nnls

import pyomo_subset as ps
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.runtime.options import BUILT_IN
from pyomo_subset.solving.adapters import installed_solvers

SOLVERS = [BUILT_IN, *installed_solvers()]
# At its default gap of 0, SCIP can branch on rounding error for minutes.
SCIP_OPTIONS = {"limits/absgap": 5e-5, "limits/time": 20}
GAP_OPTIONS = {"scip": SCIP_OPTIONS, "gurobi": {"MIPGap": 1e-7}}
INTERFACES = [
    ("scip", "scip_direct"),
    ("highs", "highs"),
    ("gurobi", "gurobi_direct"),
    ("cplex", "cplex_direct"),
    ("xpress", "xpress_direct"),
]
LOSSES = [{"ridge": 0.2}, {"variance": 0.7}, {"ridge": 0.05, "variance": 2.0}]


def make_data(seed, row_count=14, column_count=5):
    """Return badly scaled columns, of which the last duplicates the first."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) + 0.5 * rng.normal(size=(row_count, 1))
    y = 2 * X[:, 0] - X[:, 1] + 0.5 * X[:, 2] + rng.normal(size=row_count) + 3
    X[:, -1] = X[:, 0]
    return (X + 1) * np.logspace(-2, 2, column_count), y


def fit_columns(X, y, columns, ridge=0.0, variance=None, is_nonnegative=False):
    """Return the loss, the RSS with and without the ridge term, and the size."""
    A, b = X[:, columns] - X[:, columns].mean(axis=0), y - y.mean()
    A /= np.linalg.norm(A, axis=0)
    stacked, target = np.vstack([A, ridge**0.5 * np.eye(len(columns))]), np.pad(b, (0, A.shape[1]))
    if is_nonnegative and columns:
        slopes = nnls(stacked, target)[0]
    else:
        slopes = np.linalg.lstsq(stacked, target, rcond=1e-10)[0]
    total = np.sum((target - stacked @ slopes) ** 2)
    return {
        "loss": total / variance if variance else len(y) * np.log(total / len(y)),
        "penalized_rss": total,
        "rss": np.sum((b - A @ slopes) ** 2),
        "size": np.linalg.matrix_rank(stacked, 1e-8) if columns else 0,
    }


def enumerate_fits(X, y, **options):
    """Return a row for every subset, with its AIC."""
    indices = range(X.shape[1])
    subsets = [list(s) for k in range(len(indices) + 1) for s in itertools.combinations(indices, k)]
    table = pd.DataFrame({"columns": s, **fit_columns(X, y, s, **options)} for s in subsets)
    return table.assign(aic=table["loss"] + 2 * table["size"])


def create_model(block, measure="loss"):
    model = pyo.ConcreteModel()
    model.reg = block
    model.objective = pyo.Objective(expr=getattr(block, measure))
    return model


def check_fit(model, results, X, y, expected_value):
    fit = ps.read_fit(model.reg, results)
    assert fit.status == "optimal"
    assert fit.value == pytest.approx(expected_value, abs=1e-4)
    assert fit.rss == pytest.approx(np.sum((y - fit.predict(X)) ** 2))
    assert pyo.value(model.reg.rss) == pytest.approx(fit.rss, rel=1e-3)
    assert pyo.value(model.reg.criterion) == pytest.approx(fit.value, abs=1e-3)
    return fit


@pytest.mark.parametrize("seed", range(len(LOSSES)))
@pytest.mark.parametrize("solver", SOLVERS)
def test_solve_matches_enumeration(solver, seed):
    (X, y), options = make_data(seed), LOSSES[seed]
    model = create_model(ps.criterion_block(X, y, **options))
    results = ps.solve(model, solver)
    check_fit(model, results, X, y, enumerate_fits(X, y, **options)["aic"].min())
    assert results.objective == pytest.approx(pyo.value(model.reg.loss), abs=1e-6)

    for coefficient in model.reg.coef.values():
        coefficient.setlb(0)
    expected = enumerate_fits(X, y, is_nonnegative=True, **options)["aic"].min()
    check_fit(model, ps.solve(model, solver), X, y, expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_priced_blocks_with_shared_support_match_enumeration(solver):
    (X, y), (_, second_y), prices = make_data(3), make_data(4), np.array([3, 0.5, 1, 0.2, 4])
    model = pyo.ConcreteModel()
    model.first = ps.criterion_block(X, y, **LOSSES[2])
    model.second = ps.criterion_block(X, second_y, ridge=0.3)
    model.shared = pyo.Constraint(
        range(5), rule=lambda m, j: m.first.selected[j] == m.second.selected[j]
    )
    cost = sum(price * model.first.selected[j] for j, price in enumerate(prices))
    model.objective = pyo.Objective(expr=model.first.criterion + model.second.penalized_rss + cost)
    first, second = enumerate_fits(X, y, **LOSSES[2]), enumerate_fits(X, second_y, ridge=0.3)
    values = first["aic"] + second["penalized_rss"] + [prices[s].sum() for s in first["columns"]]
    results = ps.solve(model, solver)
    assert results.status == "optimal"
    assert results.objective == pytest.approx(values.min(), rel=2e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_best_subset_takes_more_columns_than_rows(solver):
    X, y = make_data(5, row_count=5, column_count=7)
    best = enumerate_fits(X, y, ridge=0.1).query("size == 5").nsmallest(1, "aic").iloc[0]
    fit = ps.best_subset(X, y, size=5, ridge=0.1, solver=solver)
    assert fit.status == "optimal"
    assert (fit.value, fit.rss) == pytest.approx((best["aic"], best["rss"]), abs=1e-5)


@pytest.mark.parametrize("formulation", ["conic", "log", "quadratic", "linear"])
def test_plain_solver_and_read_fit_match_enumeration(formulation):
    X, y = make_data(6)
    for options in LOSSES[::2]:
        model = create_model(ps.criterion_block(X, y, formulation=formulation, **options))
        model = pickle.loads(pickle.dumps(model))
        results = pyo.SolverFactory("scip_direct").solve(model, options=SCIP_OPTIONS)
        check_fit(model, results, X, y, enumerate_fits(X, y, **options)["aic"].min())


@pytest.mark.parametrize(
    ("solver", "interface"), [item for item in INTERFACES if item[0] in SOLVERS]
)
@pytest.mark.parametrize("measure", ["loss", "criterion"])
def test_formulate_matches_enumeration(solver, interface, measure):
    X, y = make_data(7)
    model = create_model(ps.criterion_block(X, y, **LOSSES[2]), measure)
    pyo.TransformationFactory("subset.formulate").apply_to(model, solver=solver)
    results = pyo.SolverFactory(interface).solve(model, options=GAP_OPTIONS.get(solver, {}))
    check_fit(model, results, X, y, enumerate_fits(X, y, **LOSSES[2])["aic"].min())


@pytest.mark.parametrize("solver", [BUILT_IN, "highs"])
@pytest.mark.parametrize("at_most", [False, True])
def test_param_size_with_cp_and_ridge(solver, at_most):
    X, y = make_data(8)
    variance = fit_columns(X, y, [0, 1, 2, 3])["rss"] / (len(y) - 5)
    table = enumerate_fits(X, y, ridge=0.2, variance=variance)
    model = pyo.ConcreteModel()
    model.k = pyo.Param(initialize=1, mutable=True)
    model.reg = ps.fixed_size_block(X, y, model.k, at_most=at_most, criterion="cp", ridge=0.2)
    model.objective = pyo.Objective(expr=model.reg.loss)
    for size in (2, 5):
        model.k = size
        penalty = 0 if at_most else 2 * (size + 1) - len(y)
        results = ps.solve(model, solver)
        check_fit(model, results, X, y, table[table["size"] == size]["loss"].min() + penalty)
        assert results.objective == pytest.approx(pyo.value(model.reg.loss), abs=1e-6)


@pytest.mark.parametrize("solver", [BUILT_IN, "scip", "highs"])
def test_shared_options_and_dependent_factor_columns(solver):
    rng = np.random.default_rng(9)
    table = pd.DataFrame(rng.normal(size=(30, 3)), columns=["u", "v", "w"])
    # The interaction's columns for f = "b" and for g = "y" are equal, so its rank is below 4.
    table["f"], table["g"] = list("aabcc") * 6, list("xzyxz") * 6
    table["y"] = table["u"] + 3 * (table["f"] == "b") + rng.normal(size=30)
    table["constant"] = 1.0
    formula = "y ~ u + v + w + constant + f:g"
    options = {"weights": rng.uniform(0.5, 2, 30), "include": "w", "requires": {"u": "v"}}
    options |= LOSSES[2]
    expected = ps.best_subsets(formula, table, top=20, **options)
    model = create_model(ps.criterion_block(formula, table, **options), "criterion")
    model.objective.expr += 0.1 * model.reg.size
    results = ps.solve(model, solver)
    assert results.status == "optimal"
    assert results.objective == pytest.approx(min(f.value + 0.1 * f.size for f in expected))


@pytest.mark.parametrize("solver", [BUILT_IN, "scip", "highs"])
def test_known_variance_accepts_an_exact_fit(solver):
    X = make_data(10)[0]
    model = create_model(ps.criterion_block(X, X[:, 1] + X[:, 2], variance=1e-3))
    fit = ps.read_fit(model.reg, ps.solve(model, solver))
    assert (fit.selected, fit.status, fit.value) == ([1, 2], "optimal", pytest.approx(4))


def test_rss_omits_the_ridge_term_in_constraints():
    X, y = make_data(11)
    model = create_model(ps.criterion_block(X, y, ridge=0.5), "size")
    limit = 1.01 * enumerate_fits(X, y).query("size == 2")["rss"].min()
    assert enumerate_fits(X, y, ridge=0.5)["penalized_rss"].min() > limit
    model.limit = pyo.Constraint(expr=model.reg.rss <= limit)
    fit = ps.read_fit(model.reg, ps.solve(model))
    assert (fit.size, fit.status) == (2, "optimal")
    assert fit.rss <= limit * (1 + 1e-6)
    with pytest.raises(UnsupportedModelError, match="limit is not linear"):
        ps.solve(model, BUILT_IN)


@pytest.mark.parametrize("solver", [s for s in SOLVERS if s in ("scip", "gurobi", "cplex")])
def test_minimizing_rss_ignores_the_ridge_term(solver):
    X, y = make_data(14)
    model = create_model(ps.fixed_size_block(X, y, 2, ridge=0.5), "rss")
    fit = ps.read_fit(model.reg, ps.solve(model, solver, time_limit=20))
    assert fit.status == "optimal"
    assert fit.rss == pytest.approx(enumerate_fits(X, y).query("size == 2")["rss"].min(), rel=1e-5)


def test_wide_block_is_sparse_and_matches_enumeration():
    X, y = make_data(12, row_count=12, column_count=160)
    model = create_model(ps.fixed_size_block(X, y, 1, ridge=0.3))
    entry_count = sum(row.body.nargs() for row in model.reg.formulation.residual.values())
    assert entry_count < 15 * 160
    expected = min(fit_columns(X, y, [j], ridge=0.3)["loss"] for j in range(160)) + 2
    check_fit(model, ps.solve(model), X, y, expected)


@pytest.mark.parametrize("solver", ["scip", "highs"])
def test_solve_reports_the_perspective(solver):
    fit = ps.best_subset(*make_data(13), size=2, ridge=0.1, solver=solver)
    assert "ridge_perspective" in fit.cuts


@pytest.mark.parametrize("options", [{"ridge": 0.1}, {"variance": 1.0}, {"criterion": "cp"}])
def test_unsupported_models_refuse_the_options_by_name(options):
    (X, y), name = make_data(0), next(iter(options))
    with pytest.raises(ValueError, match=f"published model, which does not support {name}"):
        ps.criterion_block(X, y, formulation="paper", **options)
    with pytest.raises((ValueError, TypeError), match=name):
        ps.trimmed_block(X, y, 12, 2, **options)
