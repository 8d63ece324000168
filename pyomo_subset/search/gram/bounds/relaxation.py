"""A backward node's perspective relaxation, which rank-one updates maintain along the tree.

For multipliers p, weights s and any l, column j contributes `2 l p_j s_j v_j - (p_j v_j)^2`. That
is 0 if its coefficient v_j is, and never exceeds `(l s_j)^2`. The node stores a quadratic with

    q0 + 2 l q1 - l^2 q2 + (v - c)' inv(M) (v - c) <= RSS(v) + the contributions,    c = a - l b,

for all v and l. Changing one multiplier, or fixing one column, is a rank-one update of M. Each
update also moves M's diagonal, q0 and q2 by more than its rounding error, in the direction that
preserves the inequality, so errors cannot accumulate into an invalid bound.

Only M's upper triangle is stored. Updates stay pending in the scratch matrices and are applied in
blocks, which a node that is pruned first never needs.
"""

from typing import Any

from numba import njit
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import clear_row, combine_rows, copy_scaled_row
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    mask_tail,
    multiply_add,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.factorization import ROUNDING_ERROR
from pyomo_subset.search.gram.workspace import BORDER, GROUP_WEIGHTS, PERSPECTIVE_MULTIPLIERS

# Rows of `get_relaxation`: a, b, M's diagonal, 1 for a column that is neither fixed nor spanned,
# the prices of `cut_rounds.py`, and then M.
CENTER, CENTER_SLOPE, DIAGONAL, IS_ACTIVE, PRICE, MATRIX_START = range(6)
# The rows that a relaxation needs beyond one per column; M is updated four rows at a time.
EXTRA_ROW_COUNT = MATRIX_START + 3
_MAX_PENDING_UPDATES = 32


# Inlined before typing, because a subkernel cannot return a view of an array.
@njit(inline="always")
def get_relaxation(node: Node) -> ndarray:
    """Return the rows of the relaxation, which follow those of H in `node.matrix`."""
    return node.matrix[len(node.columns) :]


@inlined
def estimate_update_work(free_count: int) -> float:
    """Return the nanoseconds to choose and apply one update on `free_count` columns."""
    return 100 + free_count * (3 + 0.03 * free_count)


@subkernel
def build_relaxation(node: Node, pending: ndarray, drop_costs: ndarray, rss: float) -> None:
    """Start from M = H and `rss`, and apply the multipliers that `node` inherited."""
    state, free_count, rows = node.state, node.state.free_count, get_relaxation(node)
    state.has_relaxation, state.pending_count, state.cut_count = True, 0, 0
    state.q0, state.q1, state.q2 = rss, 0.0, 0.0
    copy_scaled_row(rows[CENTER], 1.0, node.vectors[BORDER], free_count)
    clear_row(rows[CENTER_SLOPE], free_count)
    for j in range(free_count):
        copy_scaled_row(rows[MATRIX_START + j], 1.0, node.matrix[j], free_count)
        rows[DIAGONAL, j] = node.matrix[j, j]
        rows[IS_ACTIVE, j] = 1.0 if drop_costs[j] >= 0 else 0.0
    for j in range(free_count):
        multiplier = node.vectors[PERSPECTIVE_MULTIPLIERS, j]
        node.vectors[PERSPECTIVE_MULTIPLIERS, j] = 0.0
        # M stays positive definite only while the product is below 1.
        if rows[IS_ACTIVE, j] and 0 < multiplier**2 * rows[DIAGONAL, j] < 0.9999:
            set_multiplier(node, pending, j, multiplier, node.vectors[GROUP_WEIGHTS, j])


@inlined
def set_multiplier(node: Node, pending: ndarray, j: int, multiplier: float, weight: float) -> None:
    """Set p_j to `multiplier` and s_j to `weight`; M must stay positive definite."""
    rows, previous = get_relaxation(node), node.vectors[PERSPECTIVE_MULTIPLIERS, j]
    change = (multiplier - previous) * (multiplier + previous)
    linear_change = multiplier * weight - previous * node.vectors[GROUP_WEIGHTS, j]
    node.vectors[PERSPECTIVE_MULTIPLIERS, j], node.vectors[GROUP_WEIGHTS, j] = multiplier, weight
    scale = change / (1 - change * rows[DIAGONAL, j])
    update_relaxation(node.state, rows, pending, j, scale, linear_change)


@subkernel
def update_relaxation(
    state: Any, rows: ndarray, pending: ndarray, j: int, scale: float, linear_change: float
) -> None:
    """Add `2 l linear_change v_j` to the quadratic, and `scale M_j M_j'` to M.

    A `scale` of `-1 / M_jj` restricts v_j to zero. `pending[0]` holds the rows M_j of the pending
    updates, and `pending[1]` their scaled copies.
    """
    if state.pending_count == min(_MAX_PENDING_UPDATES, pending.shape[1]):
        apply_pending_updates(state, rows, pending)
    index, a, b = state.pending_count, rows[CENTER, j], rows[CENTER_SLOPE, j]
    diagonal, shift = rows[DIAGONAL, j], ROUNDING_ERROR * state.free_count
    gather_stored_row(rows, j)
    stored_row, factors = rows[MATRIX_START + j], pending[1, :, j]
    a_step, b_step = apply_update(
        state, rows, pending, stored_row, factors, a, b, diagonal, scale, linear_change
    )
    # The stored diagonal lacks the shifts, so entry j is recomputed from DIAGONAL.
    pending[0, index, j], pending[1, index, j] = diagonal, scale * diagonal
    rows[CENTER, j], rows[CENTER_SLOPE, j] = a + a_step * diagonal, b + b_step * diagonal
    rows[DIAGONAL, j] = diagonal * (1 + shift + scale * diagonal) * (1 + shift)


@inlined
def gather_stored_row(rows: ndarray, j: int) -> None:
    """Complete row `j` of M from the upper triangle."""
    for i in range(j):
        rows[MATRIX_START + j, i] = rows[MATRIX_START + i, j]


@inlined
def apply_update(
    state: Any,
    rows: ndarray,
    pending: ndarray,
    stored_row: ndarray,
    factors: ndarray,
    a: float,
    b: float,
    diagonal: float,
    scale: float,
    linear_change: float,
) -> tuple[float, float]:
    """Apply `update_relaxation` to a linear form u'v; return the steps of a and b along Mu.

    Mu is `stored_row` plus `factors` times the pending rows, and `a`, `b` and `diagonal` are u'a,
    u'b and u'Mu.
    """
    free_count, index = state.free_count, state.pending_count
    shift, linear_step = ROUNDING_ERROR * free_count, linear_change * (1 + scale * diagonal)
    a_step, b_step = scale * a, scale * b + linear_step
    growth = broadcast_scalar(1 + shift)
    for offset in range(0, free_count, LANE_COUNT):
        correction = combine_rows(factors, pending[0], 0, index, offset)
        row = mask_tail(
            free_count - offset, add_vectors(load_vector(stored_row, offset), correction)
        )
        scaled_row = multiply_vectors(broadcast_scalar(scale), row)
        store_vector(pending[0, index], offset, row)
        store_vector(pending[1, index], offset, scaled_row)
        _add_to_row(rows[CENTER], offset, a_step, row)
        _add_to_row(rows[CENTER_SLOPE], offset, b_step, row)
        shifted = multiply_vectors(growth, load_vector(rows[DIAGONAL], offset))
        store_vector(
            rows[DIAGONAL], offset, multiply_vectors(growth, multiply_add(scaled_row, row, shifted))
        )
    state.pending_count += scale != 0
    quadratic_term, linear_term = b_step * b, linear_step * (b + linear_change * diagonal)
    state.q0 -= a_step * a + shift * (abs(state.q0) + abs(a_step * a) + state.rss)
    state.q1 += b_step * a
    state.q2 += (
        quadratic_term + linear_term + shift * (state.q2 + abs(quadratic_term) + abs(linear_term))
    )
    return a_step, b_step


@inlined
def _add_to_row(row: ndarray, offset: int, factor: float, vector: Any) -> None:
    store_vector(
        row, offset, multiply_add(broadcast_scalar(factor), vector, load_vector(row, offset))
    )


@subkernel
def apply_pending_updates(state: Any, rows: ndarray, pending: ndarray) -> None:
    """Add the `pending` updates to the upper triangle of M, in blocks that fit the registers."""
    free_count, update_count = state.free_count, state.pending_count
    state.pending_count = 0
    for i in range(0, free_count if update_count else 0, 4):
        for offset in range(i - i % LANE_COUNT, free_count, LANE_COUNT):
            first = second = third = fourth = broadcast_scalar(0.0)
            for index in range(update_count):
                row, factors = load_vector(pending[0, index], offset), pending[1, index]
                first = multiply_add(broadcast_scalar(factors[i]), row, first)
                second = multiply_add(broadcast_scalar(factors[i + 1]), row, second)
                third = multiply_add(broadcast_scalar(factors[i + 2]), row, third)
                fourth = multiply_add(broadcast_scalar(factors[i + 3]), row, fourth)
            _add_to_row(rows[MATRIX_START + i], offset, 1.0, first)
            _add_to_row(rows[MATRIX_START + i + 1], offset, 1.0, second)
            _add_to_row(rows[MATRIX_START + i + 2], offset, 1.0, third)
            _add_to_row(rows[MATRIX_START + i + 3], offset, 1.0, fourth)


@subkernel
def move_relaxation_column(rows: ndarray, last_column: int, i: int) -> None:
    """Overwrite column `i` of the relaxation in `rows` with `last_column`."""
    for row in range(MATRIX_START + i):
        rows[row, i] = rows[row, last_column]
    for j in range(i + 1, last_column):
        rows[MATRIX_START + i, j] = rows[MATRIX_START + j, last_column]


@inlined
def copy_relaxation(target: ndarray, source: ndarray, free_count: int) -> None:
    """Copy the relaxation of `free_count` columns from `source` to `target`."""
    for row in range(MATRIX_START + free_count):
        i = max(row - MATRIX_START, 0)
        for offset in range(i - i % LANE_COUNT, free_count, LANE_COUNT):
            store_vector(target[row], offset, load_vector(source[row], offset))
