"""One branch and bound, distributed over the workers of a `concurrent.futures.Executor`."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.protocols import SearchMethod, Subproblem
from pyomo_subset.search.common.tree_search import BoundPasses, TreeSearch
from pyomo_subset.search.solution_pool import SolutionPool

_FIRST_TASK_SECONDS = 0.05
_MAX_TASK_SECONDS = 0.5
_MAX_TASKS = 512


class _SubtreeTask(NamedTuple):
    problem: Problem
    method: SearchMethod
    pool_options: tuple[int, bool]
    active_sizes: np.ndarray
    incumbents: list[np.ndarray]
    batch: list[Subproblem]
    seconds: float
    node_budget: int


class _SubtreeResult(NamedTuple):
    incumbents: list[np.ndarray]
    open_subproblems: list[Subproblem]
    node_count: int
    unresolved_bounds: np.ndarray
    is_blocked: bool


class ExecutorScheduler:
    """Submits short tasks, each of which returns its incumbents and its open subproblems.

    Workers are stateless, so they can be added or removed, and tasks end soon after a stop.
    """

    def __init__(
        self,
        method: SearchMethod,
        pool: SolutionPool,
        root: Subproblem,
        executor: Executor,
        node_limit: int,
        on_root_end: Callable[[np.ndarray], None],
    ) -> None:
        """`on_root_end` receives the root's bounds, by size, before its first branching."""
        self._method, self._pool, self._executor = method, pool, executor
        self._node_limit = node_limit
        self._on_root_end: Callable[[np.ndarray], None] | None = on_root_end
        self.is_at_node_limit = False
        self._tasks: dict[Future[_SubtreeResult], _SubtreeTask] = {}
        self._pending_batches = [[root]]
        self._stopwatch = Deadline()
        self.node_count = 1
        self._bound_passes: BoundPasses | None = None

    def get_open_bounds(self) -> list[np.ndarray]:
        """Return each open subproblem's lower bounds on the scaled RSS, by size."""
        batches = [*(task.batch for task in self._tasks.values()), *self._pending_batches]
        return [subproblem.rss_lower_bounds for batch in batches for subproblem in batch]

    def run_search(self, seconds: float) -> bool:
        """Continue the search for up to `seconds`; return whether it has terminated."""
        reserved_nodes = sum(task.node_budget for task in self._tasks.values())
        unreserved_nodes = self._node_limit - self.node_count - reserved_nodes
        while self._pending_batches and (unreserved_nodes >= 2 or not self._tasks):
            # Half of the nodes stay unreserved, for the batches that running tasks will return.
            share = max(unreserved_nodes // (2 * len(self._pending_batches)), 2)
            node_budget = 0 if self._on_root_end else min(share, unreserved_nodes)
            self._submit_batch(self._pending_batches[-1], node_budget)
            self._pending_batches.pop()
            unreserved_nodes -= node_budget
        self._raise_bound(unreserved_nodes)
        for future in wait(self._tasks, seconds, FIRST_COMPLETED).done:
            result = future.result()
            for selected in result.incumbents:
                self._pool.add_solution(selected)
            self.node_count += result.node_count
            bounds = self._pool.unresolved_bounds
            np.minimum(bounds, result.unresolved_bounds, out=bounds)
            batch_count = 2 if len(self._tasks) + len(self._pending_batches) < _MAX_TASKS else 1
            self._pending_batches += filter(
                None,
                (
                    result.open_subproblems[batch_index::batch_count]
                    for batch_index in range(batch_count)
                ),
            )
            del self._tasks[future]
            if result.is_blocked:
                if self._on_root_end is not None:
                    self._on_root_end(np.min(self.get_open_bounds(), axis=0))
                    self._on_root_end = None
                self.is_at_node_limit = self.node_count + 2 > self._node_limit
        return self.is_at_node_limit or not (self._tasks or self._pending_batches)

    def pause_search(self) -> None:
        """Do nothing: no task is submitted outside `run_search`."""

    def stop_search(self) -> None:
        """Cancel the tasks that have not started."""
        for future in self._tasks:
            future.cancel()

    def _raise_bound(self, node_budget: int) -> None:
        """Run one slice of the method's bound passes, if it has any, on the calling thread."""
        method, is_due = self._method, self._stopwatch.get_elapsed_seconds() > _FIRST_TASK_SECONDS
        if not (is_due and node_budget >= 2 and self._on_root_end is None):
            return
        if not (method.has_short_slices and isinstance(method, TreeSearch)):
            return
        if self._bound_passes is None:
            root_bounds = np.min(self.get_open_bounds(), axis=0)
            self._bound_passes = BoundPasses(method, self._pool, root_bounds)
        initial_node_count = self._bound_passes.worker.node_count
        self._bound_passes.run_slice(5e6, node_budget)
        self.node_count += self._bound_passes.worker.node_count - initial_node_count

    def _submit_batch(self, batch: list[Subproblem], node_budget: int) -> None:
        pool = self._pool
        # Early tasks are short, which shortens the ramp-up phase.
        seconds = min(
            _FIRST_TASK_SECONDS + 0.2 * self._stopwatch.get_elapsed_seconds(), _MAX_TASK_SECONDS
        )
        incumbents = [solution.selected for solution in pool.get_solutions()]
        active_sizes = pool.get_cutoffs().max_rss > -np.inf
        pool_options = (pool.top, pool.per_size)
        task = _SubtreeTask(
            pool.problem,
            self._method,
            pool_options,
            active_sizes,
            incumbents,
            batch,
            seconds,
            node_budget,
        )
        self._tasks[self._executor.submit(_run_task, task)] = task


def _run_task(task: _SubtreeTask) -> _SubtreeResult:
    pool = SolutionPool(task.problem, *task.pool_options)
    pool.restrict_sizes(task.active_sizes)
    for selected in task.incumbents:
        pool.add_solution(selected)
    worker, batch = task.method.create_worker(pool), list(task.batch)
    deadline = Deadline(task.seconds)
    while batch and not (deadline.is_expired() or worker.is_blocked):
        worker.load_subproblem(batch.pop())
        while worker.run_slice(5e6, task.node_budget - worker.node_count):
            # The root is finished in one task, since a reloaded node is bounded from scratch.
            if worker.is_blocked or (task.node_budget and deadline.is_expired()):
                batch += worker.export_subproblems()
                break
    incumbents = [solution.selected for solution in pool.get_solutions()]
    return _SubtreeResult(
        incumbents, batch, worker.node_count, pool.unresolved_bounds, worker.is_blocked
    )
