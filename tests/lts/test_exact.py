import _thread
import itertools
import threading

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.lts.exact.box_tree import DEPTH_STALLED, BoxTree
from pyomo_subset.lts.exact.driver import ExactTrimmedSearch
from pyomo_subset.lts.exact.row_groups import RowCovering
from pyomo_subset.lts.exact.row_tree import RowCycle, RowTree
from pyomo_subset.lts.exact.scheduler import TreeScheduler
from pyomo_subset.lts.exact.supports import generate_maximal_supports
from pyomo_subset.lts.heuristic.multistart import MultistartSearch, TrimmedCandidates
from pyomo_subset.lts.heuristic.workspace import build_term_closures
from pyomo_subset.lts.instances import bad_leverage
from pyomo_subset.problem.trimmed import load_trimmed_problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.thread_pool import ThreadPool
from tests.lts import truth


def test_exact_search_proves_reference_optima(data_dir):
    for X, y, case in truth.load_reference_cases(data_dir):
        fit = ps.sparse_lts(X, y, case.keep, case.max_size, exact=True)
        assert fit.status == "optimal", case
        assert fit.rss == pytest.approx(case.best_rss, rel=1e-9)
        assert 0 <= fit.gap < 1e-4


def create_exact_search(X, y, keep, size, **options):
    """Return an exact search without the heuristic, which would already find the optimum."""
    problem = load_trimmed_problem(X, y, size, options)
    search = MultistartSearch(problem, ThreadPool(2, Deadline()), 0)
    mask = build_term_closures(problem, size).forced_mask
    start = TrimmedCandidates((np.arange(len(y)) < keep)[None], mask[None], np.zeros(1))
    search.improve_candidates = lambda Z, closures, candidates, *_: candidates
    return ExactTrimmedSearch(search, start, size)


def solve_from_trivial_incumbent(X, y, keep, size, **options):
    exact = create_exact_search(X, y, keep, size, **options)
    return exact.find_best_fit(), exact.rss


@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_small_cases_match_enumeration(kind):
    for seed in range(10):
        X, y = truth.generate_small_problem(seed, kind)
        keep, size = 7 + seed % 4, seed % 5
        expected_rss = truth.compute_min_trimmed_rss(X, y, keep, truth.list_supports(4, size))
        result, rss = solve_from_trivial_incumbent(X, y, keep, size)
        assert result.is_proved
        assert rss == pytest.approx(expected_rss, rel=1e-7)
        assert result.rss_bound <= expected_rss * (1 + 1e-10)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_weighted_cases_match_enumeration(kind, intercept):
    for seed in range(4):
        X, y = truth.generate_small_problem(seed, kind)
        keep, size, weights = 9 + seed, 1 + seed % 3, np.logspace(-2, 2, 12)
        supports = truth.list_supports(4, size)
        expected_rss = truth.compute_min_trimmed_rss(X, y, keep, supports, intercept, weights)
        result, rss = solve_from_trivial_incumbent(
            X, y, keep, size, intercept=intercept, weights=weights
        )
        assert result.is_proved
        assert rss == pytest.approx(expected_rss, rel=1e-7)
        assert result.rss_bound <= expected_rss * (1 + 1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_repeated_extreme_value_is_proved(seed):
    X, y = truth.generate_small_problem(seed, p=3)
    X[2:5, 1] = 1e20
    row_sets = list(itertools.combinations(range(12), 9))
    factors = np.linalg.qr(np.column_stack([np.ones(12), X, y])[row_sets], mode="r")
    fit = ps.sparse_lts(X, y, 9, 3, exact=True)
    assert fit.status == "optimal"
    assert fit.rss == pytest.approx((factors[:, -1, -1] ** 2).min(), rel=1e-7)


@pytest.mark.parametrize("size", range(1, 8))
def test_supports_are_feasible_and_include_every_maximal_subset(size):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((30, 9)), columns=list("abcdeghiy"))
    table["f"] = list("uvw") * 10
    options = {"include": ["a"], "exclude": ["i"], "requires": {"c": ["b"], "d": ["a"]}}
    problem = load_trimmed_problem(table, "y", size, options)
    terms = problem.dataset.schema.terms
    feasible = {
        frozenset(problem.get_columns(np.isin(terms, ["a", *names])).tolist())
        for count in range(size)
        for names in itertools.combinations("bcdefgh", count)
        if count + ("f" in names) < size and ("b" in names or "c" not in names)
    }
    maximal = {first for first in feasible if not any(first < second for second in feasible)}
    supports = [frozenset(support) for support in generate_maximal_supports(problem, size)]
    assert len(supports) == len(maximal)
    assert set(supports) == maximal


@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_sweep_closes_exactly_the_supports_above_cutoff(kind):
    block_sizes = set()
    for seed in range(6):
        X, y = truth.generate_small_problem(seed, kind, n=13)
        X, keep = X / np.abs(X).max(axis=0), 8 + seed
        supports = truth.list_supports(4, 2)
        min_rss = np.array([truth.compute_min_trimmed_rss(X, y, keep, [s]) for s in supports])
        W = np.column_stack([X, np.ones(13), y])
        columns = np.array([(4, *support, 5) for support in supports])
        # The cycle of a poor fit gives long blocks.
        for fit_columns, factor in itertools.product(([4], range(5)), (1 - 1e-7, 1 + 1e-7)):
            cycle = RowCycle.from_fit(W, keep, np.array(fit_columns))
            for cutoff in factor * min_rss:
                tree = RowTree.create_sweep(cycle, columns, keep, cutoff)
                while tree.state[0] >= 0:
                    tree.resume_search(2000)
                assert tree.is_open.tolist() == (min_rss < cutoff).tolist()
                block_sizes.add(tree.block_size)
    assert block_sizes >= {1, 2, 3, 4, 13}


def find_first_rss(tree_type, W, keep, cutoff, partition_count):
    for partition_index in range(partition_count):
        tree = tree_type.create_root(W, keep, cutoff, partition_index, partition_count)
        while tree.state[0] >= 0:
            if tree_solution := tree.resume_search(10_000):
                return tree_solution[0]
        if tree.state[0] == DEPTH_STALLED:
            return "stalled"
    return None


@pytest.mark.parametrize("partition_count", [1, 3])
@pytest.mark.parametrize("tree_type", [RowTree, BoxTree])
def test_tree_finds_solution_only_if_cutoff_exceeds_optimum(tree_type, partition_count):
    for seed in range(20):
        X, y = truth.generate_small_problem(
            seed, ["plain", "leverage"][seed % 2], n=13, p=1 + seed % 3
        )
        keep = 8 + seed % 5
        expected_rss = truth.compute_min_trimmed_rss(X, y, keep, [range(X.shape[1])])
        W = np.column_stack([np.ones(13), X, y])
        assert find_first_rss(
            tree_type, W, keep, expected_rss * (1 + 1e-7), partition_count
        ) == pytest.approx(expected_rss, rel=2e-7)
        assert (
            find_first_rss(tree_type, W, keep, expected_rss * (1 - 1e-7), partition_count) is None
        )


@pytest.mark.parametrize("seed", range(4))
def test_trees_agree_on_instances_too_large_to_enumerate(seed):
    X, y, *_ = bad_leverage(40, 2, relevant=2, share=0.4, seed=seed)
    expected_rss, W = (
        solve_from_trivial_incumbent(X, y, 22, 2)[1],
        np.column_stack([np.ones(40), X, y]),
    )
    for tree_type in RowTree, BoxTree:
        assert find_first_rss(tree_type, W, 22, expected_rss * (1 + 1e-7), 1) is not None
        assert find_first_rss(tree_type, W, 22, expected_rss * (1 - 1e-7), 1) is None


def test_row_tree_proves_optimum_when_dummy_stalls_box_tree():
    X, y, *_ = bad_leverage(36, 1, relevant=1)
    X = np.column_stack([X, np.arange(36) < 3])
    assert find_first_rss(BoxTree, np.column_stack([np.ones(36), X, y]), 24, 1e9, 1) is not None
    fit = ps.sparse_lts(X, y, 24, 2, exact=True)
    assert fit.status == "optimal"
    assert (
        find_first_rss(RowTree, np.column_stack([np.ones(36), X, y]), 24, fit.rss_bound, 1) is None
    )


def test_node_count_is_independent_of_thread_count():
    X, y, *_ = bad_leverage(70, 3, relevant=3)
    serial_fit, parallel_fit = (ps.sparse_lts(X, y, 50, 3, exact=True, threads=t) for t in (1, 3))
    assert (serial_fit.status, serial_fit.nodes, serial_fit.rss) == (
        "optimal",
        parallel_fit.nodes,
        parallel_fit.rss,
    )


def test_node_limit_is_exact_and_independent_of_thread_count(tmp_path):
    X, y, *_ = bad_leverage(110, 3, relevant=3)
    best_fit = ps.sparse_lts(X, y, 66, 3, exact=True, log_file=tmp_path / "log")
    assert best_fit.trace.bound.nunique() > 4
    last_line = (tmp_path / "log").read_text().splitlines()[-1]
    assert float(last_line.split()[1]) == pytest.approx(66 * np.log(best_fit.rss / 66))
    for node_limit in (1, 9 * best_fit.nodes // 10):
        serial_fit, parallel_fit = (
            ps.sparse_lts(X, y, 66, 3, exact=True, node_limit=node_limit, threads=t) for t in (1, 3)
        )
        assert (serial_fit.status, serial_fit.nodes) == ("node_limit", node_limit)
        assert (parallel_fit.nodes, parallel_fit.bound) == (node_limit, serial_fit.bound)
        assert 0 < serial_fit.rss_bound < best_fit.rss
    assert ps.sparse_lts(X, y, 66, 3, exact=True, node_limit=2 * best_fit.nodes).status == "optimal"


def test_thousands_of_supports_are_proved_in_few_nodes():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((60, 16))
    y = 2 * X[:, 12:].sum(axis=1) + rng.standard_normal(60) + 20 * (np.arange(60) < 6)
    fit = ps.sparse_lts(X, y, 48, 4, exact=True, node_limit=6_000_000)
    assert (fit.status, fit.selected) == ("optimal", [12, 13, 14, 15])


def test_bound_is_finite_at_root_and_rises_with_node_limit():
    X, y, *_ = bad_leverage(120, 7, relevant=6)
    fits = [ps.sparse_lts(X, y, 80, 6, exact=True, node_limit=n) for n in (1, 10**6, 7 * 10**6)]
    assert [fit.status for fit in fits] == ["node_limit"] * 3
    assert -np.inf < fits[0].bound < fits[1].bound < fits[2].bound < fits[2].value
    trace = fits[2].trace
    assert trace.bound.is_monotonic_increasing
    assert trace.bound[trace.nodes <= 1].iloc[-1] == pytest.approx(fits[0].bound)


def test_relaxation_bounds_search_with_too_many_supports_to_enumerate():
    X = np.random.default_rng(0).standard_normal((150, 41))
    X, y = X[:, 1:], X[:, :16].sum(axis=1)
    fit = ps.sparse_lts(X, y, 149, 15, exact=True, node_limit=3 * 10**6)
    full_rss = truth.compute_min_trimmed_rss(X, y, 149, [range(40)])
    assert fit.status == "node_limit"
    assert 0.5 * full_rss < fit.rss_bound <= full_rss


def list_row_sets(covering):
    return sorted({tuple(rows) for batch in covering.generate_batches() for rows in batch.tolist()})


@pytest.mark.parametrize("n", [7, 12, 13])
def test_any_trimmed_rows_leave_a_set_of_covering_intact(n):
    block_sizes = set()
    for trim_count in range(6):
        trimmed = [sum(1 << i for i in rows) for rows in truth.list_supports(n, trim_count)]
        for set_size in range(1, n - trim_count + 1):
            covering = RowCovering.find_smallest(n, trim_count, set_size)
            row_sets = np.array(list_row_sets(covering))
            assert row_sets.shape == (covering.count_sets(), covering.set_size)
            assert covering.set_size >= set_size
            assert row_sets.max() < n
            overlaps = np.bitwise_and.outer(trimmed, (1 << row_sets).sum(axis=1))
            assert (overlaps == 0).any(axis=1).all()
            block_sizes.add(covering.block_size)
    assert block_sizes >= {1, 2}


@pytest.mark.parametrize("forced_count", [0, 2])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_subset_bound_is_lowest_rss_on_any_row_set(size, forced_count, monkeypatch):
    monkeypatch.setattr("pyomo_subset.lts.exact.scheduler._MAX_WORK_LIMIT", 500)
    X, y = truth.generate_small_problem(size, n=16, p=8)
    covering = RowCovering.find_smallest(16, 3, forced_count + size + 3)
    supports = [
        s for s in truth.list_supports(8, forced_count + size) if forced_count <= 0 or s[1] == 1
    ]
    expected_rss = min(
        np.linalg.lstsq(X[np.ix_(rows, support)], y[list(rows)], rcond=None)[1][0]
        for rows in list_row_sets(covering)
        for support in supports
    )
    scheduler = TreeScheduler(ThreadPool(1, Deadline()), 13, None, 0)
    task = scheduler.bound_subsets(np.column_stack([X, y]), covering, forced_count, size, 0.0)
    with pytest.raises(StopIteration) as stop:
        while True:
            next(task)
    assert expected_rss - 1e-8 < stop.value.value <= expected_rss


@pytest.mark.parametrize(
    "options", [{}, {"intercept": False}, {"weights": np.logspace(-2, 2, 12)}, {"include": [3]}]
)
@pytest.mark.parametrize("kind", truth.PROBLEM_KINDS)
def test_row_set_bounds_rise_to_enumerated_optimum(kind, options, monkeypatch):
    for name in ("_MIN_SWEEP_ROWS_FOR_COVERING", "_MIN_SWEEP_ROWS_FOR_LARGER_COVERINGS"):
        monkeypatch.setattr(f"pyomo_subset.lts.exact.driver.{name}", 1)
    X, y = truth.generate_small_problem(1, kind, p=5)
    supports = [s for s in truth.list_supports(5, 3) if set(options.get("include", [])) <= set(s)]
    data_options = {name: value for name, value in options.items() if name != "include"}
    expected_rss = truth.compute_min_trimmed_rss(X, y, 9, supports, **data_options)
    exact = create_exact_search(X, y, 9, 3, **options)
    exact._prepare_data()
    bounds = [exact._compute_rss_bound() for _ in exact._raise_row_set_bound()]
    assert len(set(bounds) - {0}) >= 2
    assert bounds[-1] <= expected_rss
    # The last covering has every set of 9 rows. Only dependent columns then weaken the bound.
    if kind in ("plain", "leverage", "badly_scaled"):
        assert bounds[-1] == pytest.approx(expected_rss, rel=1e-3, abs=0)


def test_bound_over_100_000_supports_is_finite_at_root_and_rises(monkeypatch):
    monkeypatch.setattr("pyomo_subset.lts.exact.driver._ROOT_WORK_LIMIT", 10**8)
    X, y, *_ = bad_leverage(60, 30, relevant=5, share=0.1)
    fits = [ps.sparse_lts(X, y, 50, 5, exact=True, node_limit=n) for n in (1, 4 * 10**6)]
    assert [fit.status for fit in fits] == ["node_limit"] * 2
    assert -np.inf < fits[0].bound < fits[1].bound < fits[1].value


@pytest.mark.parametrize(("p", "size", "has_bound"), [(4, 2, True), (16, 4, True), (40, 20, False)])
def test_stopped_root_does_little_work(p, size, has_bound):
    exact = create_exact_search(*bad_leverage(100, p, relevant=2)[:2], 80, size)
    exact.search.thread_pool.thread_count = 1
    exact.search.thread_pool.deadline.request_stop("time_limit")
    assert (exact.find_best_fit().rss_bound > 0) == has_bound
    assert exact.scheduler.work < 5e7


def test_stopped_search_does_not_factorize_large_data():
    exact = create_exact_search(*bad_leverage(100, 400)[:2], 80, 2)
    exact.search.thread_pool.deadline.request_stop("interrupted")
    assert exact.find_best_fit()[1:] == (0, False, 0)
    assert not hasattr(exact, "full_design")
    assert exact.search.thread_pool.deadline.stop_reason == "interrupted"


@pytest.mark.parametrize("seed", range(4))
def test_exact_fit_is_optimal(seed):
    X = np.random.default_rng(seed).standard_normal((200, 12))
    fit = ps.sparse_lts(X, X[:, 3] + 9 * (np.arange(200) < 30), 150, 4, exact=True)
    assert (fit.status, fit.selected, fit.value, fit.gap) == ("optimal", [3], -np.inf, 0)


def test_exact_search_uses_default_keep_and_max_size():
    fit = ps.sparse_lts(*truth.load_stackloss(), exact=True)
    assert (fit.status, list(fit.outliers)) == ("optimal", [0, 2, 3, 20])


@pytest.mark.parametrize("p", [6, 60])
def test_timeout_returns_valid_bound(p):
    X, y, *_ = bad_leverage(90, p, relevant=3)
    ps.sparse_lts(X[:12, :2], y[:12], 9, 2, exact=True)
    fit = ps.sparse_lts(X, y, 70, 6, exact=True, time_limit=0.5)
    assert fit.status == "time_limit"
    assert 0 <= fit.rss_bound < fit.rss
    assert fit.bound < fit.value
    assert fit.seconds < 3


def test_keyboard_interrupt_returns_incumbent(monkeypatch):
    X, y, *_ = bad_leverage(150, 10)
    find_best_fit = ExactTrimmedSearch.find_best_fit

    def start_timer_and_search(search):
        threading.Timer(0.3, _thread.interrupt_main).start()
        return find_best_fit(search)

    monkeypatch.setattr(ExactTrimmedSearch, "find_best_fit", start_timer_and_search)
    fit = ps.sparse_lts(X, y, 110, 10, exact=True, time_limit=30)
    assert fit.status == "interrupted"
    assert fit.rss == pytest.approx(ps.sparse_lts(X, y, 110, 10).rss)


def test_exact_search_rejects_row_count_above_limit():
    with pytest.raises(ValueError, match="at most 5,000 rows"):
        ps.sparse_lts(np.arange(5001.0), np.ones(5001), 0.75, 1, exact=True)
