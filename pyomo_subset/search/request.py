"""From loaded data to a result: the choice of a search, and the fallback of a stopped set-up."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial

from pyomo_subset.data.dataset import Dataset
from pyomo_subset.problem.constraints import SelectionConstraints
from pyomo_subset.problem.criteria import CriterionLike, get_criterion_name
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import Problem, build_problem
from pyomo_subset.problem.wide.problem import build_wide_problem
from pyomo_subset.results.solution import BackendResult
from pyomo_subset.runtime.cancellation import MIN_SETUP_SECONDS, run_cancellable
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.search.backend import run_exact_search, should_use_wide_search

# (rows + columns) times squared columns, below which the set-up takes a fraction of a second.
_MAX_SYNCHRONOUS_SETUP_WORK = 2e9
# The heuristic is fast, unless `include` or `size` requires more columns than this.
_MAX_HEURISTIC_SIZE = 1000
_FALLBACK_SECONDS = 0.2


@dataclass(frozen=True, eq=False)
class SubsetRequest:
    """A request for the `top` best subsets of `dataset`, over all sizes or `per_size`."""

    dataset: Dataset
    constraints: SelectionConstraints
    criterion: CriterionLike
    loss_options: LossOptions
    top: int = 1
    per_size: bool = False

    def build_compressed_problem(self, deadline: Deadline) -> Problem:
        """Return the Problem on a square factor; a long set-up may raise SetupCancelledError."""
        task = partial(
            build_problem, self.dataset, self.constraints, self.criterion, self.loss_options
        )
        return run_cancellable(task, deadline) if self._has_long_setup else task()

    def run_search(
        self, options: SolveOptions, deadline: Deadline
    ) -> tuple[Problem, BackendResult]:
        """Run the wide search or the Gram search, whichever suits the data."""
        row_count, column_count = self.dataset.X.shape
        if should_use_wide_search(self.dataset.X.shape, self.loss_options):
            return self._run_wide_search(options, deadline)
        heuristic = None
        # Such a set-up yields no useful bound, so a good incumbent must not wait for it.
        is_slow = self._has_long_setup and column_count >= row_count
        if is_slow and deadline.has_limit and options.strengthen and self._has_fast_heuristic:
            if deadline.get_remaining_seconds() < MIN_SETUP_SECONDS:
                return self.run_fallback(options, deadline)
            quiet = SolveOptions(threads=options.threads, progress=False)
            with contextlib.suppress(TimeoutError):
                heuristic = self._run_wide_search(quiet, deadline.create_subdeadline(0.1))[1]
        problem = self.build_compressed_problem(deadline)
        result = run_exact_search(
            problem,
            options,
            deadline,
            top=self.top,
            per_size=self.per_size,
            is_cancellable=self._has_long_setup,
            starts=[item.assignments[0] for item in heuristic.solutions] if heuristic else (),
        )
        if heuristic:
            result = replace(result, trace_points=heuristic.trace_points + result.trace_points)
        return problem, result

    def run_fallback(
        self, options: SolveOptions, deadline: Deadline
    ) -> tuple[Problem, BackendResult]:
        """Return the wide heuristic's subsets, when there is no time to compress all columns."""
        status = deadline.stop_reason or "time_limit"
        if not self._has_fast_heuristic:
            if status == "interrupted":
                raise KeyboardInterrupt from None
            raise TimeoutError("time_limit expired during the set-up. Increase it.") from None
        # After a stopped set-up, the heuristic still needs a few passes over the columns.
        seconds = _FALLBACK_SECONDS if deadline.stop_reason else deadline.get_remaining_seconds()
        heuristic_options = SolveOptions(threads=options.threads, log_file=options.log_file)
        problem, result = self._run_wide_search(heuristic_options, Deadline(seconds))
        run_info = replace(result.run_info, message="the set-up was stopped; only a heuristic ran")
        return problem, replace(
            result, statuses=(status,) * len(result.solutions), run_info=run_info
        )

    @property
    def _has_long_setup(self) -> bool:
        row_count, column_count = self.dataset.X.shape
        return (row_count + column_count) * column_count**2 > _MAX_SYNCHRONOUS_SETUP_WORK

    @property
    def _has_fast_heuristic(self) -> bool:
        is_cp = get_criterion_name(self.criterion, allows_cp=True) == "cp"
        needs_full_model = is_cp and self.loss_options.variance is None
        size = max(self.constraints.min_size, len(self.constraints.fixed_in))
        return size <= _MAX_HEURISTIC_SIZE and not (needs_full_model or self.dataset.family)

    def _run_wide_search(
        self, options: SolveOptions, deadline: Deadline
    ) -> tuple[Problem, BackendResult]:
        problem = build_wide_problem(
            self.dataset, self.constraints, self.criterion, self.loss_options, options.thread_count
        )
        return problem, run_exact_search(
            problem, options, deadline, top=self.top, per_size=self.per_size
        )
