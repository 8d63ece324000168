"""Updates of a node's matrix for the fixings on the trail, in O(m^2) per column."""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import add_scaled_row, compute_dot_product, copy_scaled_row
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.cuts import renumber_cut_column
from pyomo_subset.search.gram.bounds.relaxation import get_relaxation, move_relaxation_column
from pyomo_subset.search.gram.factorization import MAX_VARIANCE_INFLATION, compute_diagonal_shift
from pyomo_subset.search.gram.workspace import (
    BORDER,
    INITIAL_DIAGONAL,
    IS_PIVOT,
    NULL_START,
    ColumnData,
)

# Null vector entries below this magnitude are too inaccurate for pivoting or reductions.
MIN_NULL_PIVOT = 1e-4
_CANCELLATION_TOLERANCE = 1e-12


@inlined
def apply_fixings(node: Node, data: ColumnData, trail: Trail, cutoff: float) -> None:
    """Remove the fixed columns from `node`, or mark it stale if the update would be inaccurate.

    The update of a backward node stops once its RSS exceeds `cutoff`. A relaxation must
    already include the fixings, so its columns are only deleted.
    """
    state = node.state
    deletion_status = FIXED_OUT if state.is_forward else FIXED_IN
    pending_count = 0
    for i in range(state.free_count - 1, -1, -1):
        status = trail.status[data.term_of_column[node.columns[i]]]
        state.fixed_rank += status == FIXED_IN
        if status == deletion_status:
            state.is_stale |= state.is_ill_conditioned
            if state.nullity and node.vectors[IS_PIVOT, i] and not state.is_stale:
                _move_pivot(node, i)
            delete_column(node, i)
        pending_count += status == 1 - deletion_status
    i = state.free_count
    while pending_count:
        i -= 1
        if trail.status[data.term_of_column[node.columns[i]]] == 1 - deletion_status:
            pending_count -= 1
            trail.cursor.work_nanoseconds += state.free_count * (2 + 0.06 * state.free_count)
            state.is_stale |= state.is_ill_conditioned
            if state.is_stale or not (state.is_forward or state.rss <= cutoff):
                delete_column(node, i)
            else:
                _update_and_delete_column(node, i)


@subkernel
def _move_pivot(node: Node, i: int) -> None:
    """Before pivot column `i` is fixed in, pivot its null vector on its largest other entry.

    If there is none, the fixed-in columns span column `i`, so it does not increase their rank.
    """
    state, free_count, pivot_row = node.state, node.state.free_count, NULL_START
    while node.vectors[pivot_row, i] == 0:
        pivot_row += 1
    null_vector, pivot, max_magnitude = node.vectors[pivot_row], i, 0.0
    for j in range(free_count):
        if j != i and abs(null_vector[j]) > max_magnitude:
            pivot, max_magnitude = j, abs(null_vector[j])
    if max_magnitude == 0:
        state.fixed_rank -= 1
        delete_null_vector(node, pivot_row)
    elif max_magnitude < MIN_NULL_PIVOT:
        state.is_stale = True
    else:
        node.vectors[IS_PIVOT, pivot] = 1.0
        _pivot_null_vectors(node, pivot_row, pivot)


@inlined
def _pivot_null_vectors(node: Node, pivot_row: int, i: int) -> None:
    """Scale the null vector in `pivot_row` to 1 at column `i`, and zero that entry of the rest."""
    null_vector, free_count = node.vectors[pivot_row], node.state.free_count
    copy_scaled_row(null_vector, 1 / null_vector[i], null_vector, free_count)
    for row in range(NULL_START, NULL_START + node.state.nullity):
        if row != pivot_row and node.vectors[row, i] != 0:
            _eliminate_entry(node.vectors[row], null_vector, i, free_count)


@inlined
def delete_column(node: Node, i: int) -> None:
    """Delete column `i` of `node` by moving the last column to index `i`."""
    last_column, matrix = node.state.free_count - 1, node.matrix
    node.state.free_count = last_column
    if i == last_column:
        return
    node.columns[i] = node.columns[last_column]
    for row in range(NULL_START + node.state.nullity):
        node.vectors[row, i] = node.vectors[row, last_column]
    for j in range(last_column):
        matrix[j, i] = matrix[i, j] = matrix[last_column, j]
    matrix[i, i] = matrix[last_column, last_column]
    if node.state.has_relaxation:
        move_relaxation_column(get_relaxation(node), last_column, i)
    if node.state.cut_count:
        renumber_cut_column(node, last_column, i)


@inlined
def _update_and_delete_column(node: Node, i: int) -> None:
    state = node.state
    if state.is_forward:
        # A pivot far below its initial value has lost its significant digits to cancellation.
        state.is_stale = not node.matrix[i, i] * MAX_VARIANCE_INFLATION > abs(
            node.vectors[INITIAL_DIAGONAL, i]
        )
        if not state.is_stale:
            state.rss -= _eliminate_column(node, i)
            state.is_stale = state.rss * MAX_VARIANCE_INFLATION < state.initial_rss
    elif state.nullity == 0 or not _drop_spanned_column(node, i):
        state.rss += _eliminate_column(node, i)
    delete_column(node, i)


@inlined
def _eliminate_column(node: Node, i: int) -> float:
    """Take the Schur complement on column `i` of the bordered matrix; return the RSS change."""
    free_count, matrix, border = node.state.free_count, node.matrix, node.vectors[BORDER]
    pivot_row, scale = matrix[i], -1 / matrix[i, i]
    for j in range(free_count):
        if j != i:
            add_scaled_row(matrix[j], scale * pivot_row[j], pivot_row, free_count)
    change = -scale * border[i] ** 2
    add_scaled_row(border, scale * border[i], pivot_row, free_count)
    return change


@subkernel
def _drop_spanned_column(node: Node, i: int) -> bool:
    """Drop column `i` at no cost along a null vector n; return False if none contains it.

    With P = I - n e_i' / n_i, the coefficients become P a, and H becomes P H P'.
    """
    state, free_count, H = node.state, node.state.free_count, node.matrix
    pivot_row, max_weight = -1, 0.0
    for row in range(NULL_START, NULL_START + state.nullity):
        entry = node.vectors[row, i]
        if entry != 0:
            weight = entry**2 / max(
                1.0, compute_dot_product(node.vectors[row], node.vectors[row], free_count)
            )
            if weight >= max_weight:
                pivot_row, max_weight = row, weight
    if pivot_row < 0:
        return False
    if max_weight < MIN_NULL_PIVOT**2:
        state.is_stale = True
        return True
    null_vector = node.vectors[pivot_row]
    _pivot_null_vectors(node, pivot_row, i)
    for j in range(free_count):
        if j != i and null_vector[j] != 0:
            node.vectors[IS_PIVOT, j] = 0.0
            H[j, j] += (
                compute_diagonal_shift(free_count)
                * (sqrt(H[j, j]) + abs(null_vector[j]) * sqrt(H[i, i])) ** 2
            )
    for j in range(free_count):
        if j != i and null_vector[j] != 0:
            add_scaled_row(H[j], -null_vector[j], H[i], free_count)
    for j in range(free_count):
        add_scaled_row(H[j], -H[j, i], null_vector, free_count)
    add_scaled_row(node.vectors[BORDER], -node.vectors[BORDER, i], null_vector, free_count)
    delete_null_vector(node, pivot_row)
    return True


@inlined
def _eliminate_entry(vector: ndarray, null_vector: ndarray, i: int, free_count: int) -> None:
    """Zero `vector[i]` with a multiple of `null_vector`, and round cancelled entries to zero."""
    factor = vector[i]
    for j in range(free_count):
        remainder = vector[j] - factor * null_vector[j]
        vector[j] = remainder if abs(remainder) > _CANCELLATION_TOLERANCE * abs(vector[j]) else 0.0


@inlined
def delete_null_vector(node: Node, row: int) -> None:
    """Delete the null vector in `row` by moving the last one to that row."""
    node.state.nullity -= 1
    copy_scaled_row(
        node.vectors[row], 1.0, node.vectors[NULL_START + node.state.nullity], node.state.free_count
    )
