"""Threads, executors, limits and interrupts."""

import _thread
import re
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyomo_subset as ps
from pyomo_subset.problem import compression
from pyomo_subset.problem.problem import build_problem, load_inputs
from pyomo_subset.runtime.cancellation import is_cancelled
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.backend import run_exact_search
from pyomo_subset.search.gram import method
from pyomo_subset.search.monitor import SearchMonitor
from pyomo_subset.study import make_instance
from tests import truth


@pytest.fixture(autouse=True, scope="module")
def compile_kernels():
    ps.best_subset(*make_instance(30, 5))


def join_threads(name):
    for thread in threading.enumerate():
        if thread.name == name:
            thread.join(60)
            assert not thread.is_alive()


def create_medium_data(seed):
    return make_instance(120, 48, correlation=0.8, snr=0.7, dummies=16, seed=seed)


def create_intractable_data(column_count=500):
    rng = np.random.default_rng(0)
    return rng.standard_normal((2 * column_count, column_count)), rng.standard_normal(
        2 * column_count
    )


def get_sizes_and_bounds(result):
    sizes = [solution.regressions[0].size for solution in result.solutions]
    return zip(sizes, result.dual_bounds, strict=True)


def get_selected_terms(fits):
    return [fit.selected for fit in (fits.values() if isinstance(fits, dict) else fits)]


@pytest.mark.parametrize("seed", range(3))
def test_solutions_do_not_depend_on_threads_or_executor(seed):
    X, y = create_medium_data(seed)
    with ThreadPoolExecutor(2) as executor:
        for entry_point in (ps.best_subsets, ps.subset_path):
            expected = get_selected_terms(entry_point(X, y, threads=1, max_size=20))
            assert get_selected_terms(entry_point(X, y, threads=5, max_size=20)) == expected
            assert get_selected_terms(entry_point(X, y, executor=executor, max_size=20)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_solutions_do_not_depend_on_stack_slot_count(seed, monkeypatch):
    expected = get_selected_terms(ps.best_subsets(*create_medium_data(seed)))
    monkeypatch.setattr(method, "_MAX_STACK_BYTES", 0)
    assert get_selected_terms(ps.best_subsets(*create_medium_data(seed))) == expected


@pytest.mark.parametrize("per_size", [False, True])
def test_dual_bound_never_exceeds_the_optimum(per_size):
    X, y = make_instance(150, 60, correlation=0.8, snr=0.7, seed=1)
    problem = build_problem(*load_inputs(X, y, {}))
    optimal_result = run_exact_search(problem, SolveOptions(), Deadline(), per_size=per_size)
    assert optimal_result.status == "optimal"
    optima = dict(get_sizes_and_bounds(optimal_result))
    timeout_count, options = 0, SolveOptions(strengthen=False)
    for time_limit in (0, 0.003, 0.01, 0.02, 0.05):
        result = run_exact_search(problem, options, Deadline(time_limit), per_size=per_size)
        timeout_count += result.status == "time_limit"
        for size, dual_bound in get_sizes_and_bounds(result):
            assert dual_bound <= (optima[size] if per_size else min(optima.values())) + 1e-9
    assert timeout_count


@pytest.mark.parametrize("time_limit", [0, 0.01, 0.5])
def test_time_limit_returns_incumbent_and_dual_bound(time_limit):
    X, y = create_intractable_data()
    # CPU time, which other processes do not increase.
    start_time = time.process_time()
    fit = ps.best_subset(X, y, time_limit=time_limit, threads=2)
    assert time.process_time() - start_time < 2 * (time_limit + 2)
    assert fit.status == "time_limit"
    assert -np.inf < fit.bound < fit.value < len(y) * np.log(np.var(y))


def test_interrupt_returns_incumbent_and_shows_progress(capsys, monkeypatch):
    draw_bar, timer = SearchMonitor.draw_bar, threading.Timer(0.05, _thread.interrupt_main)

    def draw_bar_and_start_timer(*arguments):
        draw_bar(*arguments)
        if timer.ident is None:
            timer.start()

    monkeypatch.setattr(SearchMonitor, "draw_bar", draw_bar_and_start_timer)
    fit = ps.best_subset(*create_intractable_data(), progress=True, time_limit=60)
    assert fit.status == "interrupted"
    assert fit.seconds < 10
    assert fit.size > 0 and fit.gap > 0
    assert re.search(r"best \S+  bound \S+  gap \S+", capsys.readouterr().err)
    join_threads("subset")


def test_peak_memory_does_not_grow_with_node_count():
    X, y = create_intractable_data(190)
    peaks = []
    # Both limits are past the start of the bound passes, which allocate a second tree once.
    for node_limit in (400, 4000):
        tracemalloc.start()
        fit = ps.best_subset(X[:220], y[:220], node_limit=node_limit, threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert fit.status == "node_limit"
    assert peaks[1] < 1.05 * peaks[0]


def test_concurrent_calls_match_sequential_calls():
    problems = [create_medium_data(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        concurrent_fits = list(executor.map(lambda data: ps.best_subset(*data), problems))
    assert get_selected_terms(concurrent_fits) == get_selected_terms(
        [ps.best_subset(*data) for data in problems]
    )


@pytest.mark.parametrize("stop", ["time_limit", "interrupted"])
def test_time_limit_and_interrupt_stop_the_setup(stop, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.random((1100, 1100), dtype=np.float32)
    y = 5 * X[:, 7] + rng.standard_normal(len(X))
    factorize, factors = compression._factorize_by_panels, []

    def factorize_after_stop(block):
        if stop == "interrupted":
            _thread.interrupt_main()
        timeout = Deadline(60)
        while not (is_cancelled() or timeout.is_expired()):
            time.sleep(0.01)
        factors.append(factorize(block))
        return block

    monkeypatch.setattr(compression, "_factorize_by_panels", factorize_after_stop)
    time_limit = 0.7 if stop == "time_limit" else None
    fit = ps.best_subset(X, y, "ebic", include=3, max_size=50, time_limit=time_limit)
    assert (fit.status, fit.bound) == (stop, -np.inf)
    assert {3, 7} <= set(fit.selected)
    rss = np.sum((y - fit.predict(X)) ** 2)
    expected = len(y) * np.log(rss / len(y)) + truth.compute_penalty("ebic", fit.size, *X.shape)
    assert fit.value == pytest.approx(expected)
    join_threads("subset-setup")
    assert not factors


def test_stopped_path_has_proved_its_small_sizes():
    X, y = create_intractable_data(150)
    for time_limit in (0.5, 2, 8):  # The longer limits are for a loaded machine.
        path = ps.subset_path(X, y, time_limit=time_limit, threads=1)
        if path[2].status == "optimal":
            break
    assert path[40].status == "time_limit"
    for size in range(3):
        assert path[size].status == "optimal"
        assert path[size].selected == ps.best_subset(X, y, size=size).selected
