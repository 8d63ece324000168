"""The search against enumeration, with the heuristic disabled so that it masks no invalid bound."""

import os

import numpy as np
import pytest

from pyomo_subset import InfeasibleError
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.backend import run_exact_search
from tests.search.cases import EnumeratedCase

CASE_COUNT = int(os.environ.get("PYOMO_SUBSET_CASES", "1000"))
BATCH_SIZE = 125
# Without a start, a path over more terms spends its time refitting thousands of incumbents.
MAX_UNSTARTED_TERM_COUNT = 10
OPTIONS = SolveOptions(threads=1, strengthen=False)


def find_distinct_span_indices(case, top):
    indices = []
    for index, subset in enumerate(case.subsets):
        previous_subsets = (case.subsets[other] for other in indices)
        rank = case.compute_rank(subset)
        if not any(
            rank == case.compute_rank(other) == case.compute_rank(subset | other)
            for other in previous_subsets
        ):
            indices.append(index)
        if len(indices) == top:
            break
    return indices


def find_suboptimal_starts(case, best_indices):
    """Return for each size a subset that is worse than the best, so it masks no invalid bound."""
    starts = []
    for index in best_indices if len(case.costs) > MAX_UNSTARTED_TERM_COUNT else ():
        is_worse = (case.sizes == case.sizes[index]) & (case.values > case.values[index] + 1e-2)
        starts.extend(case.subsets[np.flatnonzero(is_worse)[:20][-1:]])
    return starts


def assert_search_returns(case, indices, **pool_options):
    result = run_exact_search(case.create_problem(), OPTIONS, Deadline(), **pool_options)
    assert result.status == "optimal"
    assert list(result.dual_bounds) == pytest.approx(case.values[indices].tolist(), abs=2e-5)
    for solution, index in zip(result.solutions, indices, strict=True):
        subset = solution.regressions[0].selected
        (actual_index,) = np.flatnonzero(case.bit_masks == subset @ (1 << np.arange(len(subset))))
        assert case.values[actual_index] == pytest.approx(case.values[index], abs=2e-5)
        if case.has_exact_ties:
            assert np.array_equal(subset[case.costs > 0], case.subsets[index][case.costs > 0])


def check_case(seed):
    case = EnumeratedCase(seed)
    if len(case.subsets) == 0:
        with pytest.raises(InfeasibleError):
            run_exact_search(case.create_problem(), SolveOptions(strengthen=False), Deadline())
        return
    assert_search_returns(case, [0])
    if seed % 2:
        indices = np.unique(case.sizes, return_index=True)[1]
        starts = find_suboptimal_starts(case, indices)
        assert_search_returns(case, indices, per_size=True, starts=starts)
    else:
        assert_search_returns(case, find_distinct_span_indices(case, 4), top=4)


@pytest.mark.parametrize("first_seed", range(0, CASE_COUNT, BATCH_SIZE))
def test_best_path_and_top_match_enumeration(first_seed):
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        try:
            check_case(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
