"""Least squares on the kept rows, and the best exchange of a kept row for a trimmed one."""

import numpy as np

from pyomo_subset.lts.heuristic.workspace import GramCache, RegressionWorkspace
from pyomo_subset.lts.order_statistics import ZERO, select_kth_smallest
from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import (
    clear_row,
    combine_rows,
    compute_dot_product,
    copy_scaled_row,
)
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    store_vector,
)

# A column with less than this fraction of its sum of squares unexplained is dependent.
DEPENDENCE_TOLERANCE = 1e-11
# Relative gains below this are rounding error.
IMPROVEMENT_TOLERANCE = 1e-11
_MIN_DIRECTION_COMPONENT = 1e-4
# These rows stay in the cache while each column is read.
_BLOCK_ROWS = 64
# The band of magnitudes that contains every residual.
ALL_ROWS = (0.0, np.inf)


@inlined
def fit_least_squares(
    gram: GramCache, mask: np.ndarray, fit: RegressionWorkspace, band: tuple[float, float]
) -> int:
    """Fit the columns `mask` by Cholesky, set the residuals, and return the rank.

    A residual whose previous magnitude is outside the interval `band` may be left unchanged.
    """
    column_count = rank = ZERO
    for j in range(len(mask) - 1):
        fit.columns[column_count] = j
        column_count += mask[j]
    fit.columns[column_count] = len(mask) - 1
    for index in range(column_count):
        if rank < len(fit.pivots) and _compute_cholesky_row(gram, fit, index, column_count, rank):
            fit.pivots[rank] = index
            rank += 1
    _compute_residuals(gram.Z, fit, column_count, rank, fit.coef, fit.residuals, band)
    pivot_count = ZERO
    for index in range(column_count):
        if pivot_count < rank and fit.pivots[pivot_count] == index:
            pivot_count += 1
        else:
            _compute_residuals(
                gram.Z, fit, index, pivot_count, fit.direction, fit.direction_values, ALL_ROWS
            )
            _step_along_null_direction(gram.kept, fit)
    return rank


@inlined
def _compute_cholesky_row(
    gram: GramCache, fit: RegressionWorkspace, index: int, column_count: int, rank: int
) -> bool:
    """Write row `rank` of the factor for `fit.columns[index]`; return False if it is dependent."""
    factor, column, start = fit.factor, fit.columns[index], index & -LANE_COUNT
    row, products = factor[rank], gram.products[gram.column_slots[column]]
    for i in range(np.uint64(start), np.uint64(column_count + 1)):
        row[i] = products[np.uint64(fit.columns[i])]
    for offset in range(start, column_count + 1, LANE_COUNT):
        explained = combine_rows(factor[:, index], factor, ZERO, rank, offset)
        store_vector(
            row, offset, multiply_add(broadcast_scalar(-1.0), explained, load_vector(row, offset))
        )
    if not row[index] > DEPENDENCE_TOLERANCE * products[column]:
        return False
    copy_scaled_row(row[start:], 1.0 / np.sqrt(row[index]), row[start:], column_count + 1 - start)
    return True


@subkernel
def _compute_residuals(
    Z: np.ndarray,
    fit: RegressionWorkspace,
    index: int,
    rank: int,
    coef: np.ndarray,
    residuals: np.ndarray,
    band: tuple[float, float],
) -> None:
    """Regress `fit.columns[index]` on the first `rank` pivots; set `residuals = Z @ coef`."""
    (n, width), columns, solution = Z.shape, fit.columns, fit.vector
    clear_row(solution, index + 1)
    solution[index] = 1.0
    for a in range(rank - 1, -1, -1):
        row, pivot = fit.factor[a], fit.pivots[a]
        start = pivot & -LANE_COUNT
        partial_sum = compute_dot_product(row[start:], solution[start:], index + 1 - start)
        solution[pivot] = -partial_sum / row[pivot]
    for j in range(width):
        coef[j] = 0.0
    for a in range(index + 1):
        coef[columns[a]] = solution[a]
    if index < 8 + width // 8:
        for i in range(n):
            residuals[i] = 0.0
        for start in range(0, n, _BLOCK_ROWS):
            for a in range(index + 1):
                column, weight = np.uint64(columns[a]), solution[a]
                for i in range(np.uint64(start), np.uint64(min(start + _BLOCK_ROWS, n))):
                    residuals[i] += Z[i, column] * weight
    else:
        for i in range(n):
            if not is_outside_band(residuals[i], band):
                total = 0.0
                for j in range(width):
                    total += Z[i, j] * coef[j]
                residuals[i] = total


@inlined
def is_outside_band(residual: float, band: tuple[float, float]) -> bool:
    """Return whether the magnitude of `residual` is outside the interval `band`; False for NaN."""
    return (abs(residual) < band[0]) | (abs(residual) > band[1])


@subkernel
def _step_along_null_direction(kept: np.ndarray, fit: RegressionWorkspace) -> None:
    """Step along a null direction of the kept rows, to fit the median trimmed row it affects.

    Otherwise a factor level absent from a start would keep coefficient 0, and stay trimmed.
    """
    count = ZERO
    for i in range(len(kept)):
        if abs(fit.direction_values[i]) > _MIN_DIRECTION_COMPONENT and not kept[i]:
            fit.scratch[count] = fit.residuals[i] / fit.direction_values[i]
            count += 1
    if count > 0:
        step = select_kth_smallest(fit.scratch, count, count // 2)
        for i in range(len(kept)):
            fit.residuals[i] -= step * fit.direction_values[i]
        for j in range(len(fit.coef)):
            fit.coef[j] -= step * fit.direction[j]


@subkernel
def exchange_rows(
    Z: np.ndarray, rank: int, fit: RegressionWorkspace, rows: np.ndarray, rss: float
) -> bool:
    """Apply the best exchange of a kept and a trimmed row; return whether one lowers the RSS.

    With residuals e and hat matrix H, trimming i and keeping j changes the RSS by
    `(e_j^2 (1 - H_ii) - e_i^2 (1 + H_jj) + 2 e_i e_j H_ij) / ((1 - H_ii)(1 + H_jj) + H_ij^2)`.
    """
    n, e, leverage, whitened = len(rows), fit.residuals, fit.direction_values, fit.whitened
    for i in range(n):
        leverage[i] = 0.0
    for a in range(rank):
        pivot = fit.pivots[a]
        column, scale = fit.columns[pivot], 1.0 / fit.factor[a, pivot]
        for i in range(n):
            whitened[a, i] = Z[i, column]
        for b in range(a):
            weight = fit.factor[b, pivot]
            for i in range(n):
                whitened[a, i] -= weight * whitened[b, i]
        for i in range(n):
            whitened[a, i] *= scale
            leverage[i] += whitened[a, i] * whitened[a, i]
    best_change, leaving_row, entering_row = -IMPROVEMENT_TOLERANCE * rss, -1, -1
    for j in range(n):
        if rows[j] or e[j] * e[j] > rss * (1.0 + leverage[j]):
            continue
        for i in range(n):
            diagonal_term = e[j] * e[j] * (1.0 - leverage[i]) - e[i] * e[i] * (1.0 + leverage[j])
            cross_factor = 2.0 * e[i] * e[j]
            # H_ij^2 is at most H_ii H_jj, which excludes most pairs.
            if rows[i] & (
                diagonal_term * abs(diagonal_term)
                < cross_factor * cross_factor * leverage[i] * leverage[j]
            ):
                hat_entry = 0.0
                for a in range(rank):
                    hat_entry += whitened[a, i] * whitened[a, j]
                determinant_ratio = (1.0 - leverage[i]) * (
                    1.0 + leverage[j]
                ) + hat_entry * hat_entry
                if (
                    determinant_ratio > 1e-8
                    and diagonal_term + cross_factor * hat_entry < best_change * determinant_ratio
                ):
                    best_change, leaving_row, entering_row = (
                        (diagonal_term + cross_factor * hat_entry) / determinant_ratio,
                        i,
                        j,
                    )
    if leaving_row >= 0:
        rows[leaving_row], rows[entering_row] = False, True
    return leaving_row >= 0
