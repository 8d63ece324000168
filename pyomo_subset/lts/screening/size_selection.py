"""Choose the model's size by a criterion, on fixed rows.

A criterion on the trimmed sum of squares would be biased: each extra column also allows a more
favourable choice of rows.
"""

import math

import numpy as np

from pyomo_subset.errors import InfeasibleError
from pyomo_subset.lts.screening.refitting import RowSubsetFit, RowSubsetFitter
from pyomo_subset.problem.criteria import CriterionLike, compute_size_penalties
from pyomo_subset.problem.objective import compute_log_loss
from pyomo_subset.problem.trimmed import TrimmedProblem

# Among more candidates than this, BIC often selects a noise column.
_MAX_COLUMNS_FOR_BIC = 10
_MAX_NONIMPROVING_SIZES = 10


def get_default_criterion(problem: TrimmedProblem) -> str:
    """Return BIC for few candidate columns, and EBIC for many."""
    return "bic" if problem.total_cost <= _MAX_COLUMNS_FOR_BIC else "ebic"


def compute_penalty(problem: TrimmedProblem, row_count: int, size: int) -> float:
    """Return the default criterion's penalty of `size` on `row_count` rows."""
    return float(_compute_penalties(problem, None, row_count, size)[size])


def _compute_penalties(
    problem: TrimmedProblem, criterion: CriterionLike | None, row_count: int, max_size: int
) -> np.ndarray:
    """Return the penalty of each size up to `max_size`; `criterion=None` is the default one."""
    if criterion is None:
        criterion = get_default_criterion(problem)
    intercept = problem.dataset.intercept
    return compute_size_penalties(criterion, row_count, problem.total_cost, intercept, max_size)


def select_size(
    fitter: RowSubsetFitter, rows: np.ndarray, criterion: CriterionLike | None = None
) -> RowSubsetFit:
    """Return the best fit of `rows` by `criterion`, among local optima of growing size."""
    problem, row_count = fitter.problem, int(np.count_nonzero(rows))
    min_size, full_size, intercept = (
        problem.min_size,
        problem.full_size,
        problem.dataset.intercept,
    )
    max_size = min(fitter.max_size, row_count - 2 - intercept)
    if 4 * full_size > 3 * row_count:
        # Among this many columns, a large model can fit noise exactly and minimise any criterion.
        max_size = min(max_size, int(row_count / max(math.log(full_size), 2)))
    max_size = max(min_size, max_size, min(problem.constraints.min_size, fitter.max_size))
    penalties = _compute_penalties(problem, criterion, row_count, max_size).copy()
    penalties[: problem.constraints.min_size] = math.inf
    extra_sizes = _MAX_NONIMPROVING_SIZES + int(problem.costs.max(initial=0))
    mask, best_value, best_fit = fitter.closures.forced_mask, math.inf, None
    for size_limit in range(min_size, max_size + 1):
        if best_fit and (
            size_limit > 2 * best_fit.size + extra_sizes or fitter.thread_pool.deadline.stop_reason
        ):
            break
        fit = fitter.fit_rows(rows, mask, size_limit)
        mask, value = fit.mask, compute_log_loss(row_count, fit.rss) + penalties[fit.size]
        if value < best_value:
            best_value, best_fit = value, fit
    if best_fit is None:
        raise InfeasibleError(
            f"The criterion allows no size from {min_size} to {max_size} on the {row_count} rows "
            "that are not outliers. Use another criterion, or pass max_size."
        )
    return best_fit
