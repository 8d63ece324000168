"""The driver of one search: the primal heuristic, then branch and bound until it terminates."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.cancellation import raise_if_cancelled
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions, Status
from pyomo_subset.runtime.progress import TracePoint
from pyomo_subset.search.common.protocols import UNLIMITED_NODES, SearchMethod
from pyomo_subset.search.monitor import SearchMonitor
from pyomo_subset.search.parallel.executor_scheduler import ExecutorScheduler
from pyomo_subset.search.parallel.thread_scheduler import ThreadScheduler
from pyomo_subset.search.solution_pool import PoolSolution, SolutionPool

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.1
# The fraction of a long per-size search's time that is spent on proving its smallest sizes.
_SMALL_SIZE_TIME_FRACTION = 0.15
_DEFAULT_RESTART_COUNT = 20


class RankedSolution(NamedTuple):
    """A solution, its objective value, and a dual bound for its rank or size."""

    solution: PoolSolution
    value: float
    dual_bound: float


class SearchDriver:
    """Owns the solution pool, the deadline and the schedulers of one search."""

    def __init__(
        self,
        problem: Problem,
        method: SearchMethod,
        deadline: Deadline,
        top: int = 1,
        per_size: bool = False,
        use_heuristic: bool = True,
    ) -> None:
        self._deadline = deadline
        self._problem, self._method = problem, method
        self.pool = SolutionPool(problem, top, per_size)
        raise_if_cancelled()
        self._heuristic = method.create_heuristic(self.pool, deadline) if use_heuristic else None
        self._schedulers: list[ThreadScheduler | ExecutorScheduler] = []
        self._open_sizes = problem.objective.size_penalties < inf
        # By size, a lower bound on the scaled RSS of the subsets that no scheduler covers yet.
        self._unscheduled_bounds = np.where(self._open_sizes, problem.design.r0, inf)
        self._size_scheduler: ThreadScheduler | None = None
        self.ranked_solutions: list[RankedSolution] = []
        self.trace_points: tuple[TracePoint, ...] = ()
        # Read once, because a cancelled worker may create another node before its slice ends.
        self.final_node_count = 0

    @property
    def node_count(self) -> int:
        """The number of nodes that all schedulers have created so far."""
        return sum(scheduler.node_count for scheduler in self._schedulers)

    def run_heuristic(self, restart_count: int = _DEFAULT_RESTART_COUNT) -> None:
        """Run the heuristic up to `restart_count` restarts; the first ignores the deadline."""
        while self._heuristic and self._heuristic.restart_count < restart_count:
            if self._heuristic.restart_count and self._deadline.is_expired():
                return
            self._heuristic.run_restart()

    def run_branch_and_bound(
        self, options: SolveOptions, starts: Sequence[np.ndarray] = ()
    ) -> Status:
        """Search every size, set `ranked_solutions` and `trace_points`, and return the status."""
        monitor = SearchMonitor(options)
        self.pool.on_incumbent = partial(self._record_incumbent, monitor)
        try:
            for selected in starts:
                self.pool.add_solution(selected)
            has_restarts = options.executor is None and self._method.has_bounds
            self.run_heuristic(1 if has_restarts else _DEFAULT_RESTART_COUNT)
            if self._deadline.stop_reason == "interrupted" and self.pool.get_solutions():
                return "interrupted"
            if not self._method.has_bounds:
                return "time_limit" if self._deadline.is_expired() else "feasible"
            scheduler = self._start_scheduler(options, monitor)
            if not self._monitor_search(scheduler, options, monitor):
                return "time_limit"
            return "node_limit" if scheduler.is_at_node_limit else "optimal"
        except KeyboardInterrupt:
            if not self.pool.get_solutions():
                raise
            return "interrupted"
        finally:
            for scheduler in self._schedulers:
                scheduler.stop_search()
            self.pool.on_incumbent = None
            ranking = self.ranked_solutions = self._rank_solutions()
            self.final_node_count = self.node_count
            monitor.close((*ranking[0][1:], self.final_node_count) if ranking else None)
            self.trace_points = monitor.trace_points
            # Their callbacks refer to this driver, and that cycle would keep the trees in memory.
            self._schedulers = []

    def _start_scheduler(
        self, options: SolveOptions, monitor: SearchMonitor
    ) -> ThreadScheduler | ExecutorScheduler:
        """Create the scheduler of all sizes, on the executor or the threads of `options`."""
        root = self._method.create_root(self._unscheduled_bounds)
        node_limit = min(options.node_limit or UNLIMITED_NODES, UNLIMITED_NODES)
        on_root_end = partial(self._record_root_bound, monitor)
        scheduler: ThreadScheduler | ExecutorScheduler
        if options.executor is None:
            scheduler = ThreadScheduler(
                self._method,
                self.pool,
                root,
                self._heuristic,
                options.thread_count,
                node_limit,
                on_root_end,
            )
        else:
            scheduler = ExecutorScheduler(
                self._method, self.pool, root, options.executor, node_limit, on_root_end
            )
        self._schedulers.append(scheduler)
        self._unscheduled_bounds = np.full(len(root.rss_lower_bounds), inf)
        return scheduler

    def _is_traced(self, solution: PoolSolution) -> bool:
        """Return whether `solution` competes for the first index of the result."""
        return not self.pool.per_size or solution.size == self._problem.objective.sizes[0]

    def _record_incumbent(self, monitor: SearchMonitor, solution: PoolSolution) -> None:
        if self._is_traced(solution):
            value = self._problem.objective.compute_value(solution.fit.rss, solution.size)
            monitor.record_values(self.node_count, value=value)

    def _record_root_bound(self, monitor: SearchMonitor, rss_lower_bounds: np.ndarray) -> None:
        bounds = self._compute_dual_bounds(rss_lower_bounds)
        if not self.pool.per_size:
            monitor.record_values(1, dual_bound=float(bounds.min()))
        elif any(map(self._is_traced, self.pool.get_solutions()[:1])):
            monitor.record_values(1, dual_bound=float(bounds[self._problem.objective.sizes[0]]))

    def _compute_dual_bounds(self, rss_lower_bounds: np.ndarray) -> np.ndarray:
        """Return by size a bound on the values that the pool has not ranked."""
        rss = np.maximum(rss_lower_bounds, self.pool.rss_lower_bounds)
        rss *= self._problem.design.y_scale**2
        rss[~self._open_sizes] = inf
        return np.minimum(self._problem.objective.compute_values(rss), self.pool.unresolved_bounds)

    def _rank_solutions(self) -> list[RankedSolution]:
        """Return the pool's solutions, each with a dual bound for its rank or size."""
        problem = self._problem
        # Read the bounds before the pool, so that one of them covers a subset found in between.
        open_bounds = [
            bounds_by_size
            for scheduler in self._schedulers[:1]
            for bounds_by_size in scheduler.get_open_bounds()
        ]
        bounds = (
            self._compute_dual_bounds(np.min([self._unscheduled_bounds, *open_bounds], axis=0))
            if open_bounds or not self._schedulers
            else self.pool.unresolved_bounds
        )
        ranked_solutions, min_bound = [], bounds.min()
        for solution in self.pool.get_solutions():
            value = problem.objective.compute_value(solution.fit.rss, solution.size)
            dual_bound = float(bounds[solution.size] if self.pool.per_size else min_bound)
            ranked_solutions.append(RankedSolution(solution, value, min(value, dual_bound)))
        return ranked_solutions

    def _monitor_search(
        self,
        scheduler: ThreadScheduler | ExecutorScheduler,
        options: SolveOptions,
        monitor: SearchMonitor,
    ) -> bool:
        """Run `scheduler` and show the largest gap; return False if the deadline expires first."""
        deadline, stopwatch, size_seconds = self._deadline, Deadline(), 0.0
        poll_seconds = min(
            _MAX_POLL_SECONDS, max(deadline.get_remaining_seconds() / 4, _MIN_POLL_SECONDS)
        )
        while not scheduler.run_search(min(deadline.get_remaining_seconds(), poll_seconds)):
            if deadline.is_expired():
                return False
            elapsed_seconds = stopwatch.get_elapsed_seconds()
            if (
                self.pool.per_size
                # The time spent on single sizes is not reproducible, as a node limit must be.
                and options.node_limit is None
                and size_seconds + poll_seconds / 4 < _SMALL_SIZE_TIME_FRACTION * elapsed_seconds
            ):
                scheduler.pause_search()
                self._prove_smallest_sizes(
                    options.thread_count, min(deadline.get_remaining_seconds(), poll_seconds)
                )
                size_seconds += stopwatch.get_elapsed_seconds() - elapsed_seconds
                if not self._open_sizes.any():
                    return True
            ranking = self._rank_solutions()
            if ranking and self._is_traced(ranking[0].solution):
                monitor.record_values(self.node_count, *ranking[0][1:])
            pairs = [(item.value, item.dual_bound) for item in ranking]
            max_gap_pair = max(pairs, key=lambda pair: pair[0] - pair[1], default=(inf, -inf))
            monitor.draw_bar(*max_gap_pair, self.node_count)
        return True

    def _prove_smallest_sizes(self, thread_count: int, seconds: float) -> None:
        """Search the open sizes one at a time, in ascending order, for `seconds`.

        The tree over all sizes proves none of them until it is exhausted. A single small size is
        solved quickly, and is then excluded from that tree.
        """
        deadline = Deadline(seconds)
        while self._open_sizes.any() and not deadline.is_expired():
            size = int(self._open_sizes.argmax())
            if self._size_scheduler is None:
                rss_lower_bounds = np.full(len(self._open_sizes), inf)
                rss_lower_bounds[size] = self._problem.design.r0
                root = self._method.create_root(rss_lower_bounds)
                self._size_scheduler = ThreadScheduler(
                    self._method, self.pool, root, None, thread_count
                )
                self._schedulers.append(self._size_scheduler)
            if self._size_scheduler.run_search(deadline.get_remaining_seconds()):
                self._open_sizes[size], self._size_scheduler = False, None
                self.pool.restrict_sizes(self._open_sizes.copy())
        if self._size_scheduler is not None:
            self._size_scheduler.pause_search()
