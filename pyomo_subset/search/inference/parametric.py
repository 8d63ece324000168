"""The whole region of a line from one branch and bound, for small problems of full rank.

A node is a subset; its descendants drop some of its free columns. Its RSS, a quadratic in the
position t, bounds theirs, so it is pruned if it exceeds their cutoffs throughout the region.

A node's matrix is `[[-Q, B'], [B, H]]`. For the response and the direction, Q holds the products of
their residuals and B their coefficients; H is the inverse Gram matrix on the free columns. Dropping
a column replaces it by its Schur complement.
"""

from math import copysign, inf, sqrt

import numpy as np
from numpy import ndarray

from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.jit import kernel, subkernel

Interval = tuple[float, float]

# Beyond these, the point searches' stronger bounds are faster. Work counts matrix entries.
_MAX_COLUMNS, _MAX_WORK_PER_LINE = 34, 5_000_000
# The Schur complements lose about this factor of precision.
_MAX_VARIANCE_INFLATION = 1e4
# An excess over a cutoff below this fraction of the variance is a tie.
_TIE_TOLERANCE = 1e-12
# A subset spans a direction if its squared residual is below this fraction of the variance.
_MIN_CURVATURE = 1e-16
_MAX_INTERVAL_COUNT = 128


def compute_regions(
    problem: Problem, cutoffs: ndarray, directions: ndarray, variance: float, deadline: Deadline
) -> list[list[Interval]] | None:
    """Return the region of each column of `directions`, in standard errors.

    The result is None if `problem` is unsupported, or at the work limit or the `deadline`.
    """
    design, constraints = problem.design, problem.constraints
    count = design.R.shape[1]
    has_simple_terms = count == design.rank == problem.term_count and problem.costs.all()
    has_rules = constraints.linear_form or constraints.fixed_out
    if has_rules or not has_simple_terms or count > _MAX_COLUMNS:
        return None
    free_columns = [column for column in range(count) if column not in constraints.fixed_in]
    inverse = np.linalg.inv(design.R)[free_columns]
    order = len(inverse) + 2
    matrices, root = np.zeros((order, order, order)), np.zeros((order, order))
    root[2:, 2:] = inverse @ inverse.T
    if root.max() > _MAX_VARIANCE_INFLATION:
        return None
    root[0, 2:] = root[2:, 0] = inverse @ design.r / sqrt(variance)
    # max_cutoffs[i, j] is the largest cutoff of the sizes from i to j.
    max_cutoffs = np.where(np.tri(count + 1).T, (cutoffs - design.r0) / variance, -inf)
    max_cutoffs = np.ascontiguousarray(np.maximum.accumulate(max_cutoffs, axis=1))
    # Unsigned indices need no test for wraparound in the kernel.
    permutations = np.tile(np.arange(order, dtype=np.uint32), (order, 1))
    stack = np.zeros((order, 2), np.int64)
    region, scores, regions = np.zeros((_MAX_INTERVAL_COUNT, 2)), np.zeros(order), []
    for coefficients in (inverse @ directions / sqrt(variance)).T:
        if deadline.is_expired():
            return None
        root[1, 2:] = root[2:, 1] = coefficients
        matrices[0], region[0], stack[0] = root, (-inf, inf), (order, 2)
        interval_count = _search_line(
            matrices, max_cutoffs, permutations, stack, scores, region, _MAX_WORK_PER_LINE
        )
        if not interval_count:
            return None
        intervals = region[:interval_count].tolist()
        regions.append(sorted((lower, upper) for lower, upper in intervals if lower <= upper))
    return regions


@kernel
def _search_line(
    matrices: ndarray,
    max_cutoffs: ndarray,
    permutations: ndarray,
    stack: ndarray,
    scores: ndarray,
    region: ndarray,
    max_work: int,
) -> int:
    """Remove from `region` where any subset wins; return its row count, or 0 at a limit.

    By depth, `stack` holds the matrix's order and the next child's index in the permutation. That
    child drops its column, fixes the later ones, and leaves the earlier ones free.
    """
    depth, count, work, position = 0, 1, 0, 0.0
    while depth >= 0:
        order, index = stack[depth, 0], stack[depth, 1]
        if index == order:
            depth -= 1
            continue
        if index == 2:
            _sort_columns(matrices[depth], order, position, permutations[depth], scores)
        stack[depth, 1], column = index + 1, permutations[depth, index]
        b, c = matrices[depth, 0, column], matrices[depth, 1, column]
        scale = 1 / matrices[depth, column, column]
        rss = b * b * scale - matrices[depth, 0, 0]
        product = b * c * scale - matrices[depth, 0, 1]
        curvature = c * c * scale - matrices[depth, 1, 1]
        size, free_count = len(max_cutoffs) - 2 - depth, index - 2
        if curvature > _MIN_CURVATURE:
            slack = rss - max_cutoffs[size, size]
            start, stop = _find_roots(slack if slack > _TIE_TOLERANCE else 0.0, product, curvature)
            if start < stop:
                count = _subtract_interval(region, count, start, stop)
        if work > max_work or count == len(region):
            return 0
        if free_count:
            slack = rss - max_cutoffs[size - free_count, size - 1]
            start, stop = _find_roots(slack, product, curvature + _MIN_CURVATURE)
            position = _find_nearest_position(region, count, start, stop)
            if position < inf:
                _drop_column(matrices[depth], permutations[depth], index, matrices[depth + 1])
                depth, work = depth + 1, work + index * index
                stack[depth, 0], stack[depth, 1] = index, 2
    return count


@subkernel
def _sort_columns(
    matrix: ndarray, order: int, position: float, permutation: ndarray, scores: ndarray
) -> None:
    """Sort the free columns by the increase in RSS at `position` if each alone is dropped."""
    for column in range(2, order):
        coefficient = matrix[0, column] + position * matrix[1, column]
        score, index = coefficient * coefficient / matrix[column, column], column
        while index > 2 and scores[index - 1] > score:
            scores[index], permutation[index] = scores[index - 1], permutation[index - 1]
            index -= 1
        scores[index], permutation[index] = score, column


@subkernel
def _drop_column(matrix: ndarray, permutation: ndarray, index: int, child: ndarray) -> None:
    """Write to `child` the Schur complement of `permutation[index]` on `permutation[:index]`."""
    pivot = permutation[index]
    scale = 1 / matrix[pivot, pivot]
    for i in range(index):
        row = permutation[i]
        factor = matrix[pivot, row] * scale
        for j in range(i + 1):
            column = permutation[j]
            child[i, j] = child[j, i] = matrix[row, column] - factor * matrix[pivot, column]


@subkernel
def _find_roots(slack: float, product: float, curvature: float) -> Interval:
    """Return the open interval where `slack + 2 product t + curvature t^2` is negative."""
    discriminant = product * product - curvature * slack
    if discriminant <= 0:
        return inf, -inf
    root = -product - copysign(sqrt(discriminant), product)
    return (slack / root, root / curvature) if root > 0 else (root / curvature, slack / root)


@subkernel
def _subtract_interval(region: ndarray, count: int, start: float, stop: float) -> int:
    """Remove `(start, stop)` from the `count` unsorted rows of `region`; return their new count."""
    for i in range(count):
        if region[i, 0] < stop and start < region[i, 1]:
            if region[i, 0] > start:
                region[i, 0] = stop
                continue
            if region[i, 1] >= stop:
                region[count, 0], region[count, 1] = stop, region[i, 1]
                count += 1
            region[i, 1] = start
    return count


@subkernel
def _find_nearest_position(region: ndarray, count: int, start: float, stop: float) -> float:
    """Return the position nearest 0 in both `region` and `(start, stop)`; inf if there is none."""
    nearest = inf
    for i in range(count):
        lower = start if start > region[i, 0] else region[i, 0]
        upper = stop if stop < region[i, 1] else region[i, 1]
        position = lower if lower > 0 else upper if upper < 0 else 0.0
        if lower < upper and abs(position) < abs(nearest):
            nearest = position
    return nearest
