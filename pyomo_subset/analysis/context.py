"""What one analysis shares among its searches: the data, the threads and the time limit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.constraints import SelectionConstraints
from pyomo_subset.problem.criteria import CriterionLike, get_criterion_name
from pyomo_subset.problem.design import Design
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import (
    Problem,
    build_problem,
    load_search_inputs,
    resolve_positional_criterion,
)
from pyomo_subset.problem.wide.problem import build_wide_problem
from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions, Status
from pyomo_subset.runtime.thread_pool import ThreadPool
from pyomo_subset.search.backend import run_exact_search, should_use_wide_search

T = TypeVar("T")
# A batch search's workspace has up to the cube of this many numbers.
_MAX_BATCH_COLUMNS = 256


class _TaskDeadline(Deadline):
    """A share of the remaining time of `parent`, which also expires when `parent` is stopped."""

    def __init__(self, parent: Deadline, share: float) -> None:
        super().__init__(share * parent.get_remaining_seconds())
        self._parent = parent

    def get_remaining_seconds(self) -> float:
        """Return the time left."""
        return 0.0 if self._parent.stop_flag[0] else super().get_remaining_seconds()


@dataclass(frozen=True)
class TaskBudget:
    """One task's share of the time and of the threads."""

    deadline: Deadline
    thread_count: int

    def run_search(
        self, problem: Problem, per_size: bool = False, starts: Sequence[np.ndarray] = ()
    ) -> BackendResult:
        """Run the general search on `problem` within this budget."""
        options = SolveOptions(threads=self.thread_count, progress=False)
        return run_exact_search(problem, options, self.deadline, per_size=per_size, starts=starts)


@dataclass(frozen=True, eq=False)
class AnalysisContext:
    """The loaded arguments of an analysis. `problem` is that of all rows."""

    dataset: Dataset
    problem: Problem
    criterion: CriterionLike
    loss_options: LossOptions
    deadline: Deadline
    thread_count: int

    @classmethod
    def load(
        cls,
        X: Any,
        y: Any,
        criterion: CriterionLike,
        options: Mapping[str, Any],
        time_limit: float | None,
        threads: int | None,
        max_columns: int | None = None,
    ) -> "AnalysisContext":
        """Start the clock, validate an entry point's arguments, and compress the data.

        With `max_columns`, more columns are an error, and the Design is never a WideDesign.
        """
        deadline, thread_count = (
            Deadline(time_limit),
            SolveOptions.create(threads=threads).thread_count,
        )
        y, criterion = resolve_positional_criterion(X, y, criterion, options)
        get_criterion_name(criterion, allows_cp=True)
        loss_options = LossOptions.from_options(options)
        is_wide = partial(should_use_wide_search, loss_options=loss_options)
        dataset, constraints = load_search_inputs(
            X, y, options, None, lambda shape: shape[1] > (max_columns or 0) and is_wide(shape)
        )
        if max_columns and dataset.X.shape[1] > max_columns:
            raise ValueError(
                f"The data have {dataset.X.shape[1]:,} columns; the limit for averaging is "
                f"{max_columns}. Exclude columns, or use compute_stability."
            )
        build = build_problem if max_columns else build_search_problem
        problem = build(dataset, constraints, criterion, loss_options)
        return cls(dataset, problem, criterion, loss_options, deadline, thread_count)

    @property
    def allows_batch_search(self) -> bool:
        """Whether this is least squares on a few independent columns, which `batch` can search."""
        problem, column_count = self.problem, self.dataset.X.shape[1]
        if type(problem.design) is not Design or not 0 < column_count <= _MAX_BATCH_COLUMNS:
            return False
        costs = problem.costs.tolist()
        return not problem.design.circuits and sum(costs) == column_count and all(costs)

    def search_best_subset(self) -> BackendResult:
        """Run the general search on all rows, for up to a third of the remaining time."""
        budget = TaskBudget(self.deadline.create_subdeadline(1 / 3), self.thread_count)
        result = budget.run_search(self.problem)
        if result.status == "interrupted":
            self.deadline.request_stop("interrupted")
        return result

    def run_tasks(
        self, task: Callable[[Any, TaskBudget], T], items: Sequence[Any], required_count: int = 0
    ) -> list[T | None]:
        """Return `task` of each item, run in order with equal shares of the remaining time.

        After the time limit or Ctrl-C, only the first `required_count` items still start, and the
        others give None.
        """
        deadline, worker_count = self.deadline, min(self.thread_count, len(items))

        def run_task(index: int) -> T | None:
            if deadline.stop_flag[0] and index >= required_count:
                return None
            task_deadline = _TaskDeadline(deadline, min(worker_count / (len(items) - index), 1.0))
            try:
                budget = TaskBudget(task_deadline, self.thread_count // worker_count)
                return task(items[index], budget)
            except BaseException:
                deadline.stop_flag[0] = True
                raise

        if not items:
            return []
        pool = ThreadPool(worker_count, deadline)
        return pool.run_supervised(partial(pool.map, run_task, range(len(items))))

    def combine_statuses(self, statuses: Sequence[Status]) -> Status:
        """Return "optimal" if all `statuses` are, or else why the analysis is not proved."""
        unproved = [status for status in statuses if status != "optimal"]
        return (self.deadline.stop_reason or unproved[0]) if unproved else "optimal"


def build_search_problem(
    dataset: Dataset,
    constraints: SelectionConstraints,
    criterion: CriterionLike,
    loss_options: LossOptions,
) -> Problem:
    """Return the Problem of `dataset`, on the kind of Design that suits its shape."""
    is_wide = should_use_wide_search(dataset.X.shape, loss_options)
    build = build_wide_problem if is_wide else build_problem
    return build(dataset, constraints, criterion, loss_options)
