"""The wide search on problems that select it automatically."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import pyomo_subset as ps
from pyomo_subset.search import backend


def create_wide_data(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count), dtype=np.float32)
    return X, X[:, [3, 77, column_count - 1]].sum(axis=1) + rng.standard_normal(row_count)


def test_wide_and_gram_searches_agree(monkeypatch):
    X, y = create_wide_data(40, 160)
    fit = ps.best_subset(X, y, size=3, ridge=0.2, threads=2)
    monkeypatch.setattr(backend, "_MAX_RIDGE_GRAM_COLUMNS", 160)
    expected = ps.best_subset(X, y, size=3, ridge=0.2)
    assert (fit.status, fit.selected) == ("optimal", expected.selected)
    assert fit.value == pytest.approx(expected.value)
    assert fit.nodes != expected.nodes


@pytest.mark.parametrize("is_sparse", [False, True])
def test_no_dense_copy_is_made(is_sparse):
    X, y = create_wide_data(400, 20_000)
    byte_count = X.nbytes
    if is_sparse:
        X = sparse.csc_array(X * (X > 2.4))
        y = X[:, [3, 77, 19_999]].sum(axis=1)
    ps.best_subset(X[:, :200], y, size=1, ridge=1)
    tracemalloc.start()
    fit = ps.best_subset(X, y, size=3, ridge=1, threads=1, node_limit=50)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.selected == [3, 77, 19_999]
    assert peak_bytes < byte_count / 2
    assert pickle.loads(pickle.dumps(fit)).coef.equals(fit.coef)


def test_gap_shrinks_with_the_node_count():
    X, y = create_wide_data(50, 400)
    gaps = [
        ps.best_subset(X, y, size=6, ridge=0.02, node_limit=node_limit, threads=1).gap
        for node_limit in (1, 30, 300)
    ]
    assert np.inf > gaps[0] > 1.02 * gaps[1] > 1.02**2 * gaps[2] > 0


def test_more_columns_than_rows_asks_for_a_size_limit_or_ridge():
    for column_count in (100, 5001):
        with pytest.raises(ValueError, match="Give max_size of at most 18, or a ridge term"):
            ps.best_subset(*create_wide_data(20, column_count))


def test_without_ridge_many_columns_give_an_unproved_fit():
    X, y = create_wide_data(100, 5001)
    X[:, 4] = X[:, 3]
    fit = ps.best_subset(X, y, size=3, groups=[[3, 4]])
    assert (fit.status, fit.bound, fit.selected) == ("feasible", -np.inf, [3, 4, 77, 5000])
    assert fit.aliased == [3, 4]
    assert "set ridge" in fit.message


def test_constant_response_is_solved_at_once():
    fit = ps.best_subset(create_wide_data(20, 400)[0], np.ones(20), size=3, ridge=1, node_limit=99)
    assert (fit.status, fit.value, fit.nodes) == ("optimal", -np.inf, 1)


def test_stopped_path_has_proved_its_small_sizes():
    X, y = create_wide_data(30, 200)
    for time_limit in (0.7, 3, 10):  # The longer limits are for a loaded machine.
        path = ps.subset_path(X, y, ridge=0.01, max_size=15, time_limit=time_limit)
        if path[0].status == "optimal":
            break
    assert (path[0].status, path[15].status) == ("optimal", "time_limit")


def test_stepwise_does_not_depend_on_the_design(monkeypatch):
    X, y = create_wide_data(60, 100)
    expected = ps.stepwise(X, y, "bic", max_size=12)
    monkeypatch.setattr(backend, "MAX_SEARCH_COLUMNS", 0)
    assert ps.stepwise(X, y, "bic", max_size=12).selected == expected.selected
    with pytest.raises(ValueError, match="start='full' cannot fit 100 columns"):
        ps.stepwise(X, y, start="full")


def test_short_time_limit_skips_a_long_setup():
    X, y = create_wide_data(100, 2000)
    fit = ps.best_subset(X, y, size=3, time_limit=0.01)
    assert (fit.status, fit.bound, fit.selected) == ("time_limit", -np.inf, [3, 77, 1999])
