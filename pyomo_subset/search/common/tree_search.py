"""The depth-first SearchMethod of every loss, and the passes that raise its bound."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from pyomo_subset.search.common.protocols import Subproblem
from pyomo_subset.search.common.target_cutoffs import TargetCutoffs
from pyomo_subset.search.common.worker import TreeKernel, TreeWorker
from pyomo_subset.search.solution_pool import SolutionPool

# The work after which the root's bounds are read for the passes, and after which those start.
_ROOT_NANOSECONDS, _FIRST_PASS_NANOSECONDS = 1e6, 2e7
# A pass repeats the root, so they wait for this many times the work done by then.
_MIN_ROOT_MULTIPLE = 10


class TreeSearch(ABC):
    """The part of a SearchMethod that does not depend on how a node is bounded."""

    is_best_first = False
    has_bounds = True

    @property
    @abstractmethod
    def root_status(self) -> np.ndarray:
        """Each term's status at the root."""

    @abstractmethod
    def allocate_tree(self, pool: SolutionPool) -> TreeKernel:
        """Return the kernel and new arrays for one thread's search of `pool.problem`."""

    @abstractmethod
    def is_enumerated(self, root_state: Any) -> bool:
        """Return whether the search of this root takes as long with any cutoff."""

    def create_root(self, rss_lower_bounds: np.ndarray) -> Subproblem:
        """Return the root of the sizes at which `rss_lower_bounds` is finite."""
        return Subproblem(self.root_status, rss_lower_bounds)

    def create_worker(self, pool: SolutionPool) -> TreeWorker:
        """Return a worker that adds its solutions to `pool`."""
        return BoundRaisingWorker(self, pool)


class BoundRaisingWorker(TreeWorker):
    """A TreeWorker that, if it loads the root, alternates with passes over a second tree.

    The passes use TargetCutoffs, and raise the bound of the whole search. Slices are divided by
    estimated work rather than by time, so a search with a node limit stays reproducible.
    """

    def __init__(self, method: TreeSearch, pool: SolutionPool) -> None:
        super().__init__(method.allocate_tree(pool), pool, pool.get_cutoffs)
        self._method = method
        self._passes: BoundPasses | None = None
        self._needs_passes = self._is_pass_blocked = False
        self._root_bounds: np.ndarray | None = None
        self._first_pass_work = _FIRST_PASS_NANOSECONDS

    @property
    def node_count(self) -> int:
        """The number of nodes that this worker has created, in both trees."""
        return super().node_count + (self._passes.worker.node_count if self._passes else 0)

    @property
    def is_blocked(self) -> bool:
        """Whether the last slice ended at a branching that exceeded its node budget."""
        return self._is_pass_blocked or super().is_blocked

    def load_subproblem(self, subproblem: Subproblem) -> None:
        """Reset the stack and the trail to the root of `subproblem`."""
        super().load_subproblem(subproblem)
        size_count = np.count_nonzero(subproblem.rss_lower_bounds < np.inf)
        has_all_sizes = size_count == len(self._pool.problem.objective.sizes)
        if subproblem.node is self._method.root_status and has_all_sizes:
            self._needs_passes = True

    def run_slice(self, nanoseconds: float, node_budget: int) -> bool:
        """Search one of the trees for about `nanoseconds`; return whether open nodes remain."""
        passes, initial_work = self._passes, self.work_nanoseconds
        self._is_pass_blocked = False
        if passes and passes.work_credit > 0 and not super().is_blocked:
            passes.run_slice(nanoseconds, node_budget)
            self._is_pass_blocked = passes.worker.is_blocked
            return True
        has_open_nodes = super().run_slice(nanoseconds, node_budget)
        work = self.work_nanoseconds
        if passes:
            passes.work_credit += passes.targets.work_ratio * (work - initial_work)
        elif self._needs_passes and work > _ROOT_NANOSECONDS and has_open_nodes:
            if not self._method.is_enumerated(self._stack.states[0]):
                self._root_bounds = self.get_rss_lower_bounds()
                self._first_pass_work = max(self._first_pass_work, _MIN_ROOT_MULTIPLE * work)
            self._needs_passes = False
        elif self._root_bounds is not None and work > self._first_pass_work:
            self._passes = BoundPasses(self._method, self._pool, self._root_bounds)
        return has_open_nodes

    def cancel_search(self) -> None:
        """Interrupt the current slice, from any thread. The worker cannot be used afterwards."""
        super().cancel_search()
        if self._passes:
            self._passes.worker.cancel_search()

    def get_rss_lower_bounds(self) -> np.ndarray:
        """Return, by size, a lower bound on the scaled RSS of this worker's open nodes."""
        proved_bounds = self._passes.targets.proved_bounds if self._passes else 0.0
        return np.maximum(super().get_rss_lower_bounds(), proved_bounds)


class BoundPasses:
    """Searches the whole tree repeatedly, each time with higher TargetCutoffs."""

    def __init__(self, method: TreeSearch, pool: SolutionPool, root_bounds: np.ndarray) -> None:
        self._pool, problem = pool, pool.problem
        is_allowed_size = problem.objective.size_penalties < np.inf
        self._root = Subproblem(
            method.root_status, np.where(is_allowed_size, problem.design.r0, np.inf)
        )
        self.targets = TargetCutoffs(pool, root_bounds)
        self.worker = TreeWorker(method.allocate_tree(pool), pool, self.targets.update_cutoffs)
        self.work_credit = 0.0
        # The worker's work when the current pass started; None between passes.
        self._start_work: float | None = None

    def run_slice(self, nanoseconds: float, node_budget: int) -> None:
        """Continue the current pass, or start the next one, and charge it to `work_credit`."""
        initial_work = self.worker.work_nanoseconds
        if self._start_work is None:
            self._start_work = initial_work
            self.targets.start_pass()
            self.worker.load_subproblem(self._root)
        if not self.worker.run_slice(nanoseconds, node_budget):
            self.targets.finish_pass(self.worker.work_nanoseconds - self._start_work)
            self._pool.rss_lower_bounds, self._start_work = self.targets.proved_bounds, None
        self.work_credit -= self.worker.work_nanoseconds - initial_work
