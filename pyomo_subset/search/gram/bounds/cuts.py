"""Rank-one cuts: contributions to the relaxation that belong to two or three columns together.

`relaxation.py` defines the symbols. A cut has a vector u on its columns and a weight s, and
contributes `2 l s u'v - (u'v)^2`. That is 0 unless one of its columns is selected, and never
exceeds `(l s)^2`. The bound therefore holds if, for each column, its own s^2 and those of its cuts
sum to at most 1. Nearly collinear columns need this: any one of them can be dropped at no cost, so
their own multipliers are near 0, but their sum cannot. Atamtürk and Gómez (2019) give the primal
form, in "Rank-one convexification for sparse regression".
"""

from math import copysign, sqrt

from numba import njit
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import add_scaled_row, clear_row, copy_scaled_row
from pyomo_subset.runtime.simd import LANE_COUNT
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.relaxation import (
    CENTER,
    CENTER_SLOPE,
    DIAGONAL,
    EXTRA_ROW_COUNT,
    MATRIX_START,
    apply_pending_updates,
    apply_update,
    gather_stored_row,
    get_relaxation,
    set_multiplier,
)
from pyomo_subset.search.gram.factorization import ROUNDING_ERROR
from pyomo_subset.search.gram.workspace import (
    GROUP_WEIGHTS,
    PERSPECTIVE_MULTIPLIERS,
    TEMPORARY,
    ScratchSpace,
)

# A cut is one SIMD vector: three columns (the last is -1 in a pair), u, s, and the next s^2.
COLUMNS, VECTOR, WEIGHT, NEXT_SHARE = 0, 3, 6, 7
# The rows of `Node.matrix` that hold three cuts per column.
CUT_ROW_COUNT = 3 * LANE_COUNT
# Each entry of M that a cut reads is corrected for every pending update.
_MAX_PENDING_UPDATES = 8


@njit(inline="always")
def get_cuts(matrix: ndarray, column_count: int) -> ndarray:
    """Return the table of cuts, which follows the relaxation in `matrix` and may have no rows."""
    rows = matrix[2 * column_count + EXTRA_ROW_COUNT :]
    return rows.reshape((rows.size // LANE_COUNT, LANE_COUNT))


@inlined
def get_cut_size(cut: ndarray) -> int:
    """Return the number of columns of `cut`."""
    return 2 + (cut[COLUMNS + 2] >= 0)


@inlined
def _sum_pending_updates(node: Node, pending: ndarray, i: int, j: int) -> float:
    total = 0.0
    for index in range(node.state.pending_count):
        total += pending[1, index, i] * pending[0, index, j]
    return total


@inlined
def compute_covariance(node: Node, pending: ndarray, i: int, j: int) -> float:
    """Return M_ij for different columns `i` and `j`, with the `pending` updates."""
    stored_entry = get_relaxation(node)[MATRIX_START + min(i, j), max(i, j)]
    return stored_entry + _sum_pending_updates(node, pending, i, j)


@subkernel
def compute_cut_variance(node: Node, pending: ndarray, cut: ndarray) -> tuple[float, float]:
    """Return an upper bound on u'Mu, and the square of the sum of its terms' magnitudes."""
    diagonal, variance, norm = get_relaxation(node)[DIAGONAL], 0.0, 0.0
    for index in range(get_cut_size(cut)):
        j, u = int(cut[COLUMNS + index]), cut[VECTOR + index]
        variance += u * u * diagonal[j]
        norm += abs(u) * sqrt(diagonal[j])
        for other in range(index):
            covariance = compute_covariance(node, pending, int(cut[COLUMNS + other]), j)
            variance += 2 * u * cut[VECTOR + other] * covariance
    return variance + 4 * ROUNDING_ERROR * norm * norm, norm * norm


@subkernel
def add_contribution(
    node: Node, scratch: ScratchSpace, cut: ndarray, sign: float, variance: float, magnitude: float
) -> None:
    """Add `sign` times the contribution of `cut`, given the results of `compute_cut_variance`.

    The excess in `variance` acts as noise on u'v, which only lowers the quadratic. It absorbs the
    cancellation in u'a and u'b, at the price that is subtracted here.
    """
    state, rows, pending = node.state, get_relaxation(node), scratch.matrices
    if state.pending_count >= _MAX_PENDING_UPDATES:
        apply_pending_updates(state, rows, pending)
    combined_row, factors = scratch.buffers[TEMPORARY], scratch.buffers[TEMPORARY + 1]
    clear_row(combined_row, state.free_count)
    clear_row(factors, _MAX_PENDING_UPDATES)
    a = b = a_magnitude = b_magnitude = 0.0
    for index in range(get_cut_size(cut)):
        j, u = int(cut[COLUMNS + index]), cut[VECTOR + index]
        gather_stored_row(rows, j)
        rows[MATRIX_START + j, j] = rows[DIAGONAL, j] - _sum_pending_updates(node, pending, j, j)
        add_scaled_row(combined_row, u, rows[MATRIX_START + j], state.free_count)
        for update in range(state.pending_count):
            factors[update] += u * pending[1, update, j]
        a, a_magnitude = a + u * rows[CENTER, j], a_magnitude + abs(u * rows[CENTER, j])
        b, b_magnitude = b + u * rows[CENTER_SLOPE, j], b_magnitude + abs(u * rows[CENTER_SLOPE, j])
    scale, linear_change = sign / (1 - sign * variance), sign * cut[WEIGHT]
    apply_update(state, rows, pending, combined_row, factors, a, b, variance, scale, linear_change)
    state.q0 -= ROUNDING_ERROR * a_magnitude**2 / magnitude
    state.q2 += ROUNDING_ERROR * b_magnitude**2 / magnitude


@inlined
def remove_contribution(node: Node, scratch: ScratchSpace, cut: ndarray) -> float:
    """Subtract the contribution of `cut`, if it has one; return u'Mu without it."""
    variance, magnitude = compute_cut_variance(node, scratch.matrices, cut)
    if magnitude > 0:
        add_contribution(node, scratch, cut, -1.0, variance, magnitude)
    return variance / (1 + variance)


@inlined
def delete_cut(node: Node, cuts: ndarray, index: int) -> None:
    """Delete row `index` of `cuts` by moving the last cut there."""
    node.state.cut_count -= 1
    copy_scaled_row(cuts[index], 1.0, cuts[node.state.cut_count], LANE_COUNT)


@subkernel
def detach_column(node: Node, scratch: ScratchSpace, j: int, is_selected: bool) -> int:
    """Take column `j` out of all cuts before it is fixed; return the number of updates of M.

    A selected column pays for its cuts, so they are removed, and their shares return to their
    other columns. Otherwise v_j is 0, so its cuts only shrink, and M does not change.
    """
    cuts, update_count = get_cuts(node.matrix, len(node.columns)), 0
    p, s = node.vectors[PERSPECTIVE_MULTIPLIERS], node.vectors[GROUP_WEIGHTS]
    for index in range(node.state.cut_count - 1, -1, -1):
        cut = cuts[index]
        if cut[COLUMNS] != j and cut[COLUMNS + 1] != j and cut[COLUMNS + 2] != j:
            continue
        size = get_cut_size(cut)
        if is_selected:
            remove_contribution(node, scratch, cut)
        _remove_cut_column(cut, size, j)
        if is_selected:
            update_count += size
            for position in range(size - 1):
                i = int(cut[COLUMNS + position])
                set_multiplier(node, scratch.matrices, i, p[i], sqrt(s[i] ** 2 + cut[WEIGHT] ** 2))
        elif size == 2:
            i = int(cut[COLUMNS])
            linear_term = p[i] * s[i] + cut[VECTOR] * cut[WEIGHT]
            p[i] = copysign(sqrt(p[i] ** 2 + cut[VECTOR] ** 2), linear_term)
            s[i] = linear_term / p[i] if p[i] else s[i]
        if is_selected or size == 2:
            delete_cut(node, cuts, index)
    return update_count


@inlined
def _remove_cut_column(cut: ndarray, size: int, j: int) -> None:
    for position in range(size - 1):
        if cut[COLUMNS + position] == j:
            cut[COLUMNS + position] = cut[COLUMNS + size - 1]
            cut[VECTOR + position] = cut[VECTOR + size - 1]
    cut[COLUMNS + 2], cut[VECTOR + 2] = -1.0, 0.0


@subkernel
def renumber_cut_column(node: Node, last_column: int, i: int) -> None:
    """Replace `last_column` by `i` in every cut."""
    cuts = get_cuts(node.matrix, len(node.columns))
    for index in range(node.state.cut_count):
        for field in range(COLUMNS, VECTOR):
            if cuts[index, field] == last_column:
                cuts[index, field] = i


@inlined
def copy_cuts(target: ndarray, node: Node) -> None:
    """Copy the cuts of `node` to the matrix `target`."""
    source_cuts = get_cuts(node.matrix, len(node.columns))
    target_cuts = get_cuts(target, len(node.columns))
    for index in range(node.state.cut_count):
        copy_scaled_row(target_cuts[index], 1.0, source_cuts[index], LANE_COUNT)
