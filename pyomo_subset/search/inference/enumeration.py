"""Enumerate the subsets within given cutoffs, for many responses on the same columns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.protocols import UNLIMITED_NODES, Subproblem
from pyomo_subset.search.common.trail import Cutoffs
from pyomo_subset.search.common.worker import TreeWorker
from pyomo_subset.search.gram.kernel_input import build_kernel_input
from pyomo_subset.search.gram.method import GramSearch
from pyomo_subset.search.solution_pool import RSS_UPPER_BOUND, SolutionPool

_SLICE_NANOSECONDS = 2e7


class _LeafCollector(SolutionPool):
    """A pool that stores subsets without ranking them, under cutoffs that its owner modifies."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.subsets: list[np.ndarray] = []
        self._shared_cutoffs = super().get_cutoffs()

    def get_cutoffs(self) -> Cutoffs:
        return self._shared_cutoffs

    def add_solution(self, selected: np.ndarray, refit: object = None) -> None:
        self.subsets.append(selected)


class SubsetEnumerator:
    """Lists the feasible subsets whose scaled RSS exceeds `cutoffs[size]` by at most a gap."""

    def __init__(self, problem: Problem, cutoffs: np.ndarray, deadline: Deadline) -> None:
        kernel_input = build_kernel_input(problem)
        self._deadline = deadline
        # Without r0, only the response's row depends on its scale, so one worker serves them all.
        data = kernel_input.data._replace(r0=0.0)
        self._method = GramSearch(replace(kernel_input, data=data))
        self._response, self._squared_norm = data.vectors[-1, : data.rank], 1.0
        self._cutoffs = cutoffs - problem.design.r0
        rss_lower_bounds = np.where(cutoffs > -np.inf, 0.0, np.inf)
        self._root = Subproblem(kernel_input.root_status, rss_lower_bounds)
        self._collector = _LeafCollector(problem)
        self._idle_worker: TreeWorker | None = None

    def set_response(self, response: np.ndarray) -> None:
        """Replace the design's `r` by `response`; `set_gap` must follow."""
        # The kernels' error bounds assume a response of unit length.
        self._squared_norm = float(response @ response) or 1.0
        np.divide(response, math.sqrt(self._squared_norm), out=self._response)

    def set_gap(self, gap: float) -> None:
        """Set the gap; during an enumeration it may only decrease."""
        cutoffs = self._collector.get_cutoffs()
        np.minimum((self._cutoffs + gap) / self._squared_norm, RSS_UPPER_BOUND, out=cutoffs.max_rss)
        np.maximum.accumulate(cutoffs.max_rss[::-1], out=cutoffs.suffix_max_cutoffs[::-1])

    def generate_subsets(self) -> Iterator[np.ndarray]:
        """Yield, once per span at least, the subsets within the gap."""
        pool = self._collector
        worker = self._idle_worker or TreeWorker(
            self._method.allocate_tree(pool), pool, pool.get_cutoffs
        )
        # If the caller stops early, this worker has open nodes and cannot load another root.
        self._idle_worker, subsets = None, self._collector.subsets
        worker.load_subproblem(self._root)
        has_open_nodes = True
        while has_open_nodes:
            if self._deadline.is_expired():
                raise TimeoutError("time_limit expired before the intervals were proved.")
            has_open_nodes = worker.run_slice(_SLICE_NANOSECONDS, UNLIMITED_NODES)
            if subsets:
                yield subsets.pop()
        self._idle_worker = worker
