"""A subset's size is its rank, and inestimable coefficients and predictions are NaN."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_subset as ps
from pyomo_subset.problem.design import compress_design
from pyomo_subset.problem.ranks import RankFunction
from pyomo_subset.solving import UnsupportedModelError
from tests import truth
from tests.lts.truth import compute_min_trimmed_rss
from tests.solving.support import (
    SOLVERS,
    build_loss_model,
    create_direct_solver,
    solve_and_read_fit,
)


def create_table(row_count=72):
    """Return data with `barn` nested in `farm`, and one empty `farm:feed` cell."""
    rng = np.random.default_rng(1)
    barn = np.arange(row_count) % 6
    feed = np.arange(row_count) // 6 % np.where(barn < 4, 3, 2)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.normal(size=row_count)})
    table["farm"] = np.array(["north", "south", "west"])[barn // 2]
    table["barn"] = np.array(list("abcdef"))[barn]
    table["feed"] = np.array(["corn", "hay", "oats"])[feed]
    table["y"] = table.x + barn + (feed == 1) * barn + rng.normal(size=row_count)
    return table


TABLE = create_table()
# A formula's terms, and the terms that each one requires.
FORMULAS = {
    "y ~ 0 + farm + feed + x": (["farm", "feed", "x"], {}),
    "y ~ farm / barn + z": (["farm", "barn", "z"], {1: {0}}),
    "y ~ farm * feed + z": (["farm", "feed", "farm:feed", "z"], {2: {0, 1}}),
}


def enumerate_formula(formula):
    names, parents = FORMULAS[formula]
    labels = TABLE.assign(**{"farm:feed": TABLE.farm + TABLE.feed})
    term_columns = [pd.get_dummies(labels[[name]], dtype=float).to_numpy() for name in names]
    column_offsets = np.cumsum([0, *(block.shape[1] for block in term_columns)])
    return truth.enumerate_ranked_subsets(
        np.hstack(term_columns),
        TABLE.y,
        terms=[list(range(*pair)) for pair in itertools.pairwise(column_offsets)],
        allowed=lambda subset, _: all(parents.get(t, set()) <= set(subset) for t in subset),
        intercept="0 +" not in formula,
    )


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("solver", [None, *SOLVERS])
def test_size_of_overlapping_terms_is_their_joint_rank(solver, formula):
    value, size, _ = enumerate_formula(formula)[0]
    fit = ps.best_subset(formula, TABLE, solver=solver, threads=1)
    assert (fit.status, fit.size, fit.value) == ("optimal", size, pytest.approx(value))
    fixed_size_fit = ps.best_subset(formula, TABLE, size=size, solver=solver, threads=1)
    assert fixed_size_fit.value == pytest.approx(value)


@pytest.mark.parametrize("formula", FORMULAS)
def test_direct_solve_and_stepwise_count_the_rank(formula):
    value, size, _ = enumerate_formula(formula)[0]
    model = build_loss_model(ps.criterion_block(formula, TABLE))
    fit = ps.read_fit(model.reg, create_direct_solver("scip").solve(model))
    assert (round(model.reg.size.value), fit.value) == (size, pytest.approx(value))
    assert ps.stepwise(formula, TABLE, start="full").value == pytest.approx(value)


@pytest.mark.parametrize("solver", [None, "scip", "highs"])
def test_ebic_selects_no_duplicate_column(solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 6))
    X[:, 5] = X[:, 0]
    y = X[:, :5].sum(axis=1) + 0.1 * rng.normal(size=20)
    fit = ps.best_subset(X, y, "ebic", solver=solver)
    assert (fit.status, fit.size, len(fit.selected)) == ("optimal", 5, 5)
    with pytest.raises(ps.InfeasibleError, match="from 0 to 5"):
        ps.best_subset(X, y, size=6, solver=solver)


@pytest.mark.parametrize("solver", [None, "scip"])
def test_parent_limit_on_size_counts_the_rank(solver):
    value, size, _ = enumerate_formula("y ~ farm / barn + z")[0]
    model = build_loss_model(ps.criterion_block("y ~ farm / barn + z", TABLE))
    model.limit = pyo.Constraint(expr=model.reg.size <= size)
    assert solve_and_read_fit(model, solver).value == pytest.approx(value)
    model.limit.set_value(model.reg.size + model.reg.selected["z"] <= size)
    assert solve_and_read_fit(model, solver).value == pytest.approx(value)


@pytest.mark.parametrize("seed", range(20))
def test_rank_polynomial_matches_every_subset(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20, 6)) @ (rng.integers(-2, 3, (6, 9)) * (rng.random((6, 9)) < 0.35))
    term_of_column = np.sort(np.append(np.arange(6), rng.integers(0, 6, 3)))
    ranks = RankFunction.from_design(compress_design(X, X[:, 0], None, False), term_of_column, 6)
    corrections = ranks.find_corrections(np.ones(6, dtype=bool))
    for mask in map(np.array, itertools.product([False, True], repeat=6)):
        expected = np.linalg.matrix_rank(X * mask[term_of_column], tol=1e-9)
        nullity = sum(weight for terms, weight in corrections if mask[list(terms)].all())
        assert ranks.compute_size(mask) == ranks.costs @ mask - nullity == expected


def test_solver_rejects_too_many_dependencies_by_name():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 4)) @ rng.normal(size=(4, 16))
    model = build_loss_model(
        ps.criterion_block(X, rng.normal(size=40), groups=np.arange(16).reshape(8, 2))
    )
    with pytest.raises(UnsupportedModelError, match=r"terms 0, 1, 2.*built-in search"):
        ps.solve(model, "scip")
    assert ps.solve(model).status == "optimal"


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"solver": "scip"}], ids=str)
def test_trimmed_size_limit_counts_the_rank(options):
    rng = np.random.default_rng(2)
    X = np.column_stack([np.eye(3)[np.arange(12) % 3], rng.normal(size=(12, 2))])
    y = X[:, :3] @ [0, 9, 20] + rng.normal(size=12)
    fit = ps.sparse_lts(X, y, 10, 2, groups=[[0, 1, 2]], **options)
    assert (fit.selected, fit.size) == ([0, 1, 2], 2)
    assert fit.rss == pytest.approx(compute_min_trimmed_rss(X, y, 10, [(0, 1, 2), (3, 4)]))


@pytest.mark.parametrize("levels", [["north", "south", "west"], ["west", "south", "north"]])
def test_prediction_in_empty_cell_is_nan(levels):
    table = TABLE.assign(farm=pd.Categorical(TABLE.farm, levels))
    fit = ps.best_subset("y ~ farm * feed", table, include="farm:feed")
    cell_means = table.groupby(["farm", "feed"], observed=True).y.transform("mean")
    assert fit.predict(table) == pytest.approx(cell_means.to_numpy())
    assert fit.expression({"farm": "west", "feed": "corn"}) == pytest.approx(cell_means[4])
    assert fit.aliased and fit.coef[fit.aliased].isna().all() and "aliased" in fit.summary()
    empty_cell = {"farm": "west", "feed": "oats"}
    with pytest.warns(RuntimeWarning, match="1 of 1 predictions are NaN"):
        assert np.isnan(fit.predict(empty_cell)).all()
    with pytest.raises(ValueError, match="aliased"):
        fit.expression(empty_cell)


def test_every_member_of_a_selected_dependency_is_aliased():
    X, y = truth.generate_problem(0)
    X[:, 2] = 1e6 * X[:, 0] + 1e6 * X[:, 1] + 1e9
    fit = ps.best_subset(X, y, include=[0, 1, 2, 3])
    assert fit.aliased == [0, 1, 2] and np.isnan(fit.intercept) and np.isfinite(fit.coef[3])
    assert fit.predict(X) == pytest.approx(X @ fit.basic_coef + fit.basic_intercept)
    with pytest.warns(RuntimeWarning, match="40 of 40"):
        fit.predict(X + np.eye(8)[0] * 1e-2)


def compute_rational_aic(X, y, subset):
    """Return the AIC of `subset`, by Gram-Schmidt in exact rational arithmetic."""
    vectors = [np.ones(len(y)), *X.T[list(subset)], y]
    vectors = [np.array([Fraction(value) for value in vector]) for vector in vectors]
    while len(vectors) > 1:
        pivot, *vectors = vectors
        vectors = [vector - pivot * (pivot @ vector / (pivot @ pivot)) for vector in vectors]
    return len(y) * math.log(vectors[0] @ vectors[0] / len(y)) + 2 * len(subset)


@pytest.mark.parametrize("distance", [1e-12, 1e-11, 1e-10, 1e-8])
def test_status_is_not_optimal_when_rounding_error_exceeds_tolerance(distance):
    for seed in range(5):
        x1, x2, direction, noise = np.random.default_rng(seed).normal(size=(4, 30))
        X, y = np.column_stack([x1, x2, x1 + x2 + distance * direction]), x1 + direction + noise
        fit = ps.best_subset(X, y)
        subsets = (s for k in range(4) for s in itertools.combinations(range(3), k))
        expected = min(compute_rational_aic(X, y, subset) for subset in subsets)
        assert fit.bound <= expected + 1e-4
        assert fit.status == "optimal" or (distance < 1e-9 and "rounding error" in fit.message)
        assert fit.status != "optimal" or fit.value == pytest.approx(expected, abs=1e-4)
