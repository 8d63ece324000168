"""The trace, the node limit and the log file of the built-in search."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pyomo_subset as ps
from pyomo_subset.study import make_instance


@pytest.fixture(scope="module", params=["gram", "wide"])
def case(request):
    if request.param == "gram":
        X, y = make_instance(120, 48, correlation=0.8, snr=0.7, dummies=16, seed=1)
        options = {}
    else:
        X, y = make_instance(60, 160, correlation=0.5, snr=3, seed=1)
        options = {"ridge": 0.5, "size": 4}
    return X, y, options, ps.best_subset(X, y, threads=1, **options)


@pytest.fixture(params=["one thread", "three threads", "executor"])
def run_options(request):
    with ThreadPoolExecutor(2) as executor:
        yield {
            "one thread": {"threads": 1},
            "three threads": {"threads": 3},
            "executor": {"executor": executor},
        }[request.param]


def test_trace_is_monotone_and_holds_the_root_bound(case, run_options):
    X, y, options, optimum = case
    fit = ps.best_subset(X, y, strengthen=False, **options, **run_options)
    trace = fit.trace
    assert trace.time.is_monotonic_increasing and trace.time.iloc[0] > 0
    assert trace.nodes[np.isfinite(trace.incumbent)].iloc[0] < fit.nodes
    # The wide search's first rounding is optimal here.
    assert options or trace.incumbent[np.isfinite(trace.incumbent)].nunique() > 1
    assert (trace.bound <= optimum.value + 1e-6).all()
    assert tuple(trace.iloc[-1]) == (fit.seconds, fit.value, fit.bound, fit.nodes)
    trace = ps.best_subset(X, y, **options, **run_options).trace
    root_bound = ps.best_subset(X, y, node_limit=1, **options, **run_options).bound
    assert -np.inf < root_bound < optimum.value
    assert trace.bound[trace.nodes <= 1].max() == pytest.approx(root_bound)


@pytest.mark.parametrize("node_limit", [1, 2, 3, 20])
def test_node_limit_returns_a_valid_bound(case, run_options, node_limit):
    X, y, options, optimum = case
    fit = ps.best_subset(X, y, node_limit=node_limit, **options, **run_options)
    assert fit.status == "node_limit"
    assert node_limit - 1 <= fit.nodes <= node_limit
    assert fit.bound < optimum.value <= fit.value + 1e-6
    assert f"no subset is better by more than {fit.gap:.4g} criterion points" in fit.summary()


def test_node_limit_that_is_not_reached_has_no_effect(case, run_options):
    X, y, options, optimum = case
    fit = ps.best_subset(X, y, node_limit=10**30, **options, **run_options)
    assert (fit.status, fit.selected) == ("optimal", optimum.selected)


def test_node_limit_is_reproducible_on_one_thread():
    X, y = make_instance(150, 70, correlation=0.8, snr=0.3, seed=1)
    paths = [ps.subset_path(X, y, node_limit=1500, threads=1) for _ in range(2)]
    first, second = ([(fit.value, fit.bound, fit.nodes) for fit in p.values()] for p in paths)
    assert first == second
    assert paths[0][20].status == "node_limit"


@pytest.mark.parametrize("node_limit", [None, 9])
def test_log_file_ends_with_the_final_values(case, tmp_path, node_limit):
    X, y, options, _ = case
    log_file = tmp_path / "search.log"
    fit = ps.best_subset(X, y, node_limit=node_limit, log_file=log_file, **options)
    lines = log_file.read_text().splitlines()
    assert len(lines) > 4
    assert list(map(float, lines[-1].split()[1:])) == pytest.approx(
        [fit.value, fit.bound, fit.nodes]
    )


def test_node_limit_without_a_solution_names_the_limit():
    with pytest.raises(TimeoutError, match="Increase node_limit"):
        ps.best_subset(*make_instance(120, 48, snr=0.7), node_limit=1, strengthen=False)


def test_executor_may_be_a_dask_client(case):
    X, y, options, optimum = case
    with ThreadPoolExecutor(2) as executor:
        client = SimpleNamespace(get_executor=lambda pure: executor)
        assert ps.best_subset(X, y, executor=client, **options).selected == optimum.selected
    with pytest.raises(TypeError, match="executor must be an Executor or a Dask Client; got 4"):
        ps.best_subset(X, y, executor=4)
