import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.analysis.batch import runner, workspace
from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.analysis.resampling.moments import ScaledRows, compute_moments

CONSTRAINTS = {
    "include": ["x3"],
    "groups": [["x1", "x7"]],
    "requires": {"x0": ["x9"], "x2": ["a"]},
    "max_size": 15,
}


def generate_table(correlation, column_count=17):
    """Return autoregressive columns and two factors, which fill three SIMD vectors, and y."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, column_count))
    for j in range(1, column_count):
        X[:, j] = correlation * X[:, j - 1] + (1 - correlation**2) ** 0.5 * X[:, j]
    table = pd.DataFrame(X).add_prefix("x")
    table["a"], table["b"] = (pd.Categorical(rng.integers(count, size=150)) for count in (3, 4))
    return table, X[:, 0] - X[:, 5] + 0.4 * (table.a == 1) + rng.normal(size=150)


def search_table(table, y, goal, options):
    problem = AnalysisContext.load(table, y, "aic", options, None, 1).problem
    return problem, runner.search_all_rows(problem, goal)


@pytest.mark.parametrize("options", [{}, CONSTRAINTS])
@pytest.mark.parametrize("correlation", [0.0, 0.9, -0.999])
def test_batch_search_matches_the_general_search(correlation, options, monkeypatch):
    table, y = generate_table(correlation)
    problem, records = search_table(table, y, workspace.BEST_BY_SIZE, options)
    terms = np.array(problem.schema.terms)
    path = ps.subset_path(table, y, threads=1, **options).values()
    sizes = np.flatnonzero(records.values[:, workspace.RSS] < np.inf)
    assert {size: terms[records.selected[size]].tolist() for size in sizes} == {
        fit.size: fit.selected for fit in path
    }
    slopes = records.coefficients[sizes, :-1] * problem.design.y_scale / problem.design.x_scale
    assert slopes == pytest.approx(np.array([fit.coef for fit in path]), rel=1e-7)
    _, records = search_table(table, y, workspace.BEST, options)
    assert terms[records.selected[0]].tolist() == ps.best_subset(table, y, **options).selected
    assert search_table(table, y, workspace.BEST_BY_TERM, options)[1] is not None
    importance = ps.compute_importance(table, y, **options)
    monkeypatch.setattr(AnalysisContext, "allows_batch_search", False)
    expected = ps.compute_importance(table, y, threads=1, **options)
    assert importance.tolist() == pytest.approx(expected.tolist(), abs=1e-6)


def test_batch_search_proves_small_subsets_of_many_columns(monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 71))
    X, y = X[:, 1:], X[:, 0] + X[:, [3, 69]].sum(axis=1)
    with monkeypatch.context() as patch:
        patch.setattr(AnalysisContext, "search_best_subset", None)
        importance = ps.compute_importance(X, y, max_size=3)
    monkeypatch.setattr(AnalysisContext, "allows_batch_search", False)
    expected = ps.compute_importance(X, y, max_size=3, threads=1)
    assert importance.tolist() == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_eigenvalue_bounds_are_valid_and_close(correlation, monkeypatch):
    space = workspace.allocate_workspace(19, 22)
    monkeypatch.setattr(runner, "allocate_workspace", lambda *_: space)
    problem, _ = search_table(*generate_table(correlation), workspace.BEST, {})
    columns = problem.design.R[:, space.columns[1:]]
    inverse = np.linalg.inv(columns.T @ columns)
    scaled = inverse / np.sqrt(np.outer(inverse.diagonal(), inverse.diagonal()))
    for count in range(1, 23):
        excess = np.linalg.eigvalsh(scaled[:count, :count])[-1] - 1
        bound = space.buffers[workspace.EIGENVALUE_BOUNDS, count]
        assert excess < bound - 1 < max(1.5 * excess, 0.06)


def test_batch_search_declines_ill_conditioned_columns_and_the_node_limit(monkeypatch):
    table, y = generate_table(0.5)
    assert search_table(table.assign(z=table.x0 + 1e-5 * y**2), y, workspace.BEST, {})[1] is None
    assert search_table(table, y, workspace.BEST, {})[1] is not None
    monkeypatch.setitem(runner._NODES_PER_RECORD, workspace.BEST, 5)
    assert search_table(table, y, workspace.BEST, {})[1] is None


@pytest.mark.parametrize("column_count", [1, 6, 7, 15])
def test_moments_equal_the_products_of_the_rows(column_count):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(250, column_count + 1)), rng.uniform(1, 2, 250)
    means, scales = rng.uniform(1, 2, (2, column_count + 1))
    rows = ScaledRows.create(values[:, :-1], values[:, -1], weights, means, scales)
    scaled = np.column_stack([np.ones(250), (values - means) / scales]) * weights[:, None] ** 0.5
    indexes, width = rng.permutation(250), column_count + 2
    pairs = [
        (indexes, indexes[:0]),
        (indexes[30:], indexes[:30]),
        (indexes[:20], indexes[20:]),
        (np.append(indexes[10:], indexes[:40]), indexes[:20].repeat(2)),
        (rng.integers(250, size=250), indexes[:0]),
    ]
    expected = np.array([[scaled[part].T @ scaled[part] for part in pair] for pair in pairs])
    for total in (None, compute_moments(rows, pairs[:1])[0, 0]):
        moments = compute_moments(rows, pairs, total)[..., :width, :width]
        np.testing.assert_allclose(moments, expected, atol=1e-10)
