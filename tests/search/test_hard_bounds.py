"""The inherited relaxation and the rising bound, against enumeration on collinear data."""

import itertools

import numpy as np
import pandas as pd
import pytest

import pyomo_subset as ps
from pyomo_subset.search.common import tree_search
from pyomo_subset.search.gram import method
from pyomo_subset.search.gram.method import GramSearch
from pyomo_subset.search.parallel import thread_scheduler
from tests import truth
from tests.search.cases import enumerate_fits

ROW_COUNT, COLUMN_COUNT = 60, 17
MASKS = np.arange(1 << COLUMN_COUNT)


def create_monomials(rng, row_count, input_count):
    inputs = rng.uniform(1, 3, (row_count, input_count))
    columns = [
        inputs[:, indices].prod(axis=1)
        for degree in (1, 2, 3)
        for indices in itertools.combinations_with_replacement(range(input_count), degree)
    ]
    signal = inputs[:, 0] * np.exp(-inputs[:, 1] / inputs[:, 2])
    return np.column_stack(columns), signal / signal.std()


def create_case(seed, variant):
    """Return X, y, the options, and the RSS and size of each feasible subset."""
    rng = np.random.default_rng(seed)
    X, signal = create_monomials(rng, ROW_COUNT, 3)
    X = X[:, rng.permutation(X.shape[1])[:COLUMN_COUNT]]
    y = signal + rng.choice([0.3, 0.03, 1e-3]) * rng.standard_normal(ROW_COUNT)
    options, is_feasible = {}, MASKS >= 0
    if variant == "dependent":
        X[:, 0] = X[:, 1] - 2 * X[:, 2]
    elif variant == "nearly dependent":
        X[:, 0] = X[:, 1] + 1e-3 * X[:, 1].std() * rng.standard_normal(ROW_COUNT)
    elif variant == "include":
        options, is_feasible = {"include": [0], "exclude": [1]}, MASKS & 3 == 1
    data = X
    if variant == "factor":
        levels = np.digitize(signal + rng.standard_normal(ROW_COUNT), [-1, 0, 1])
        X[:, :3] = levels[:, None] == [1, 2, 3]
        data = pd.DataFrame(X[:, 3:]).add_prefix("x").assign(level=pd.Categorical(levels))
        is_feasible = np.isin(MASKS & 7, [0, 7])
    rss, sizes = enumerate_fits(*truth.standardize_data(X, y))
    return data, y, options, rss[is_feasible], sizes[is_feasible]


def compute_aic(rss, sizes):
    return ROW_COUNT * np.log(rss / ROW_COUNT) + 2 * sizes


@pytest.fixture
def disable_heuristic(monkeypatch):
    """Leave every solution to the tree, so that an incumbent masks no invalid bound."""
    monkeypatch.setattr(GramSearch, "create_heuristic", lambda *_: None)


@pytest.fixture
def start_passes_immediately(monkeypatch):
    """Let the passes of the rising bound take part in trees of a few hundred nodes."""
    monkeypatch.setattr(tree_search, "_ROOT_NANOSECONDS", 0)
    monkeypatch.setattr(tree_search, "_MIN_ROOT_MULTIPLE", 0)
    monkeypatch.setattr(tree_search, "_FIRST_PASS_NANOSECONDS", 0)
    monkeypatch.setattr(tree_search.TargetCutoffs, "work_ratio", 10.0)
    monkeypatch.setattr(thread_scheduler, "_SLICE_NANOSECONDS", 2e4)


@pytest.fixture
def get_max_cut_count(monkeypatch):
    """Allow cuts on few columns, and return a function for the most that a node has held."""
    stacks, allocate_tree = [], GramSearch.allocate_tree

    def record_tree(*arguments):
        tree = allocate_tree(*arguments)
        stacks.append(tree.stack)
        return tree

    monkeypatch.setattr(method, "_CUT_COLUMN_COUNTS", range(100))
    monkeypatch.setattr(GramSearch, "allocate_tree", record_tree)
    return lambda: max(stack.states["cut_count"].max() for stack in stacks)


VARIANTS = ["plain", "dependent", "nearly dependent", "include", "factor"]


@pytest.mark.usefixtures("disable_heuristic")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(2))
def test_best_top_and_path_match_enumeration(seed, variant):
    X, y, options, rss, sizes = create_case(seed, variant)
    options |= {"threads": 1}
    values = np.sort(compute_aic(rss, sizes))
    # Subsets with one span have one value, and are ranked once.
    values = values[np.diff(values, prepend=-np.inf) > 1e-6]
    for top in (1, 5):
        fits = ps.best_subsets(X, y, "aic", top=top, **options)
        assert [fit.value for fit in fits] == pytest.approx(values[:top], abs=1e-4)
        assert {fit.status for fit in fits} == {"optimal"}
    path = ps.subset_path(X, y, **options)
    assert list(path) == np.unique(sizes).tolist()
    for size, fit in path.items():
        assert fit.rss == pytest.approx(rss[sizes == size].min(), rel=1e-6)


@pytest.mark.usefixtures("disable_heuristic", "start_passes_immediately")
@pytest.mark.parametrize("variant", VARIANTS)
def test_stopped_bounds_never_exceed_enumerated_optima(variant):
    X, y, options, rss, sizes = create_case(2, variant)
    options |= {"criterion": "aic", "threads": 1}
    values, bounds = compute_aic(rss, sizes), []
    for node_limit in (100, 200, 400, 800):
        bounds.append(ps.best_subsets(X, y, top=20, node_limit=node_limit, **options)[0].bound)
        for size, fit in ps.subset_path(X, y, node_limit=3 * node_limit, **options).items():
            assert -np.inf < fit.bound <= values[sizes == size].min() + 1e-5
    assert bounds == sorted(bounds)
    assert -np.inf < bounds[0] < bounds[-1] <= values.min() + 1e-5


@pytest.mark.usefixtures("disable_heuristic")
@pytest.mark.parametrize("variant", ["plain", "nearly dependent", "include"])
@pytest.mark.parametrize("seed", range(3, 6))
def test_cuts_keep_every_enumerated_optimum(seed, variant, get_max_cut_count):
    X, y, options, rss, sizes = create_case(seed, variant)
    options |= {"threads": 1}
    fits = ps.best_subsets(X, y, "aic", top=30, **options)
    expected_values = np.sort(compute_aic(rss, sizes))[:30]
    assert [fit.value for fit in fits] == pytest.approx(expected_values, abs=1e-4)
    for size in (5, 7, 9):
        fit = ps.best_subset(X, y, size=size, **options)
        assert fit.rss == pytest.approx(rss[sizes == size].min(), rel=1e-6)
    assert get_max_cut_count() > 0


def test_cuts_shrink_the_tree_of_a_library_and_keep_its_ranking(monkeypatch):
    rng = np.random.default_rng(1)
    X, signal = create_monomials(rng, 300, 4)
    X = np.column_stack([X, np.log(X[:, :4]), np.exp(X[:, :4]), X[:, :3] / X[:, 1:4], 1 / X[:, :4]])
    y = signal + 0.01 * rng.standard_normal(len(X))
    fits = ps.best_subsets(X, y, "bic", top=5, threads=1, node_limit=10**7)
    monkeypatch.setattr(method, "_CUT_COLUMN_COUNTS", ())
    uncut_fits = ps.best_subsets(X, y, "bic", top=5, threads=1, node_limit=10**7)
    assert [fit.selected for fit in fits] == [fit.selected for fit in uncut_fits]
    assert fits[0].status == "optimal"
    assert 2 * fits[0].nodes < uncut_fits[0].nodes


def test_bound_of_a_stopped_search_rises_with_the_node_limit():
    rng = np.random.default_rng(0)
    X, signal = create_monomials(rng, 300, 7)
    y = signal + 0.01 * rng.standard_normal(len(X))
    fits = [
        ps.best_subset(X, y, "bic", threads=1, node_limit=node_limit)
        for node_limit in (100, 3000, 15_000)
    ]
    assert {fit.status for fit in fits} == {"node_limit"}
    assert fits[0].bound + 2 < fits[1].bound < fits[2].bound - 2 < fits[2].value
