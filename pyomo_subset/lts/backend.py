"""The LTS backend: screening, the multistart heuristic and the exact search, as required."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from pyomo_subset.lts.compression import compress_from_gram
from pyomo_subset.lts.heuristic.multistart import MultistartSearch, TrimmedCandidates
from pyomo_subset.lts.screening.outliers import screen_rows
from pyomo_subset.lts.screening.refitting import RowSubsetFitter
from pyomo_subset.lts.screening.reweighting import compute_breakdown_keep_count, extend_rows
from pyomo_subset.lts.screening.size_selection import get_default_criterion, select_size
from pyomo_subset.problem.criteria import CriterionLike, get_criterion_name
from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.results.solution import ROUNDING_MESSAGE, BackendResult, RunInfo, Solution
from pyomo_subset.results.trimmed import create_trimmed_solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import BUILT_IN, SolveOptions, Status
from pyomo_subset.runtime.progress import Progress, TracePoint
from pyomo_subset.runtime.thread_pool import ThreadPool

# A search on fewer cells takes milliseconds, so it runs without a supervising thread.
_MIN_SUPERVISED_CELLS = 2000
# A root mean square residual of the scaled data up to this is rounding error.
_EXACT_RESIDUAL = 1e-13
_LOG_UNITS = "criterion points before the size penalty, keep * log(RSS / keep)"


def search_trimmed(
    problem: TrimmedProblem,
    keep_count: int | None,
    size_limit: int | None,
    options: SolveOptions,
    deadline: Deadline,
    *,
    criterion: CriterionLike = "ebic",
    exact: bool = False,
) -> BackendResult:
    """Return the best fit found and, if `exact`, a dual bound.

    A `keep_count` or `size_limit` of None is selected from the data.
    """
    thread_pool, timer = ThreadPool(options.thread_count, deadline), Deadline()
    # Compile in the calling thread, where KeyboardInterrupt can stop the compiler.
    search = MultistartSearch(problem, thread_pool, options.seed)
    search.compile_kernels()
    task = partial(_run_heuristic, search, keep_count, size_limit, criterion)
    incumbent, size_limit = (
        task()
        if search.scaled_data.Z.size < _MIN_SUPERVISED_CELLS
        else thread_pool.run_supervised(task)
    )
    status: Status = deadline.stop_reason or "feasible"
    bound = node_count = None
    trace_points: tuple[TracePoint, ...] = ()
    if exact:
        with closing(Progress(options, _LOG_UNITS)) as progress:
            incumbent, rss_bound, is_proved, node_count = _prove_optimality(
                search, incumbent, size_limit, options.node_limit, progress
            )
        trace_points = tuple(progress.trace.points)
        status = "optimal" if is_proved else deadline.stop_reason or "feasible"
        bound = compute_log_loss(int(incumbent.rows.sum()), rss_bound)
    selected, design = search.find_selected_terms(incumbent), compress_from_gram(search, incumbent)
    solution = create_trimmed_solution(problem, selected, incumbent.rows[0], None, True, design)
    run_info = RunInfo(
        solver=BUILT_IN if exact else "concentration search",
        solve_time=timer.get_elapsed_seconds(),
        message=ROUNDING_MESSAGE if exact and status == "feasible" else None,
    )
    solutions = (Solution.from_regression(replace(solution, size_limit=size_limit)),)
    return BackendResult(solutions, (bound,), (status,), node_count, run_info, trace_points)


def _prove_optimality(
    search: MultistartSearch,
    incumbent: TrimmedCandidates,
    size_limit: int,
    node_limit: int | None,
    progress: Progress,
) -> tuple[TrimmedCandidates, float, bool, int]:
    from pyomo_subset.lts.exact.driver import ExactTrimmedSearch, compile_trees

    compile_trees()
    exact_search = ExactTrimmedSearch(search, incumbent, size_limit, node_limit, progress.update)
    return search.thread_pool.run_supervised(
        exact_search.find_best_fit, exact_search.report_progress
    )


def _simplify_exact_fit(
    search: MultistartSearch, candidate: TrimmedCandidates, size_limit: int
) -> TrimmedCandidates:
    """Return the smallest model found that fits the rows of an exact `candidate`, or `candidate`.

    Only rounding error separates exact fits, so the best one may have columns with zero slopes.
    """
    rows = candidate.rows[0]
    exact_rss = np.count_nonzero(rows) * _EXACT_RESIDUAL**2
    if candidate.values[0] > exact_rss or search.problem.constraints.min_size:
        return candidate
    fit = select_size(RowSubsetFitter(search, size_limit), rows)
    return fit.to_candidates() if np.sum(fit.residuals[rows] ** 2) <= exact_rss else candidate


def _run_heuristic(
    search: MultistartSearch,
    keep_count: int | None,
    size_limit: int | None,
    criterion: CriterionLike,
) -> tuple[TrimmedCandidates, int]:
    """Return the best candidate and its size limit: the LTS optimum only if both are given."""
    if keep_count is not None and size_limit is not None:
        candidate = search.find_best_fit(keep_count, size_limit)
        return _simplify_exact_fit(search, candidate, size_limit), size_limit

    problem = search.problem
    max_size = min(problem.full_size, (keep_count or problem.n) - 1 - problem.dataset.intercept)
    fitter = RowSubsetFitter(search, max_size if size_limit is None else size_limit)
    if keep_count == problem.n:
        fit = select_size(fitter, np.ones(problem.n, dtype=bool), criterion)
        return fit.to_candidates(), fit.size
    screening = screen_rows(fitter)
    fit = screening.fit
    if size_limit is not None:
        min_row_count = compute_breakdown_keep_count(
            problem.n, size_limit + problem.dataset.intercept
        )
        rows = extend_rows(fit.rows, fit.residuals, min_row_count)
        return fitter.fit_rows(rows, fit.mask, size_limit).to_candidates(), size_limit
    if get_criterion_name(criterion) != get_default_criterion(problem) or (
        fit.size < problem.constraints.min_size
    ):
        fit = select_size(fitter, fit.rows, criterion)
    if keep_count is None:
        return fit.to_candidates(), fit.size
    # The LTS optimum on all rows could again be biased by the bad leverage points.
    indices = extend_rows(~screening.bad_leverage, fit.residuals, keep_count).nonzero()[0]
    return search.find_best_fit_on_rows(
        indices, keep_count, fit.size, fit.to_candidates()
    ), fit.size
