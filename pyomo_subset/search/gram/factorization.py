"""Factorize a node's matrix from the data by orthogonalisation: the numerically stable path.

Updates square the condition number, so each matrix is shifted along its diagonal by more than the
updates' rounding error, in the direction that lowers every RSS computed from it. Bounds are then
valid at any conditioning. Where the shift would make them weak, the node is marked
`is_ill_conditioned`, and its children are refactorized too.
"""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import (
    add_scaled_row,
    clear_row,
    compute_dot_product,
    copy_scaled_row,
    invert_from_cholesky,
    solve_upper_triangular,
)
from pyomo_subset.runtime.precision import EPSILON
from pyomo_subset.search.common.trail import FIXED_IN, FREE, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.completion import estimate_enumeration_work
from pyomo_subset.search.gram.workspace import (
    BORDER,
    GROUP_WEIGHTS,
    INITIAL_DIAGONAL,
    IS_PIVOT,
    NULL_START,
    PERSPECTIVE_MULTIPLIERS,
    TEMPORARY,
    ColumnData,
    ScratchSpace,
)

ROUNDING_ERROR = 8 * EPSILON
# The variance inflation above which a matrix is not updated.
MAX_VARIANCE_INFLATION = 1e8


@inlined
def compute_diagonal_shift(column_count: int) -> float:
    """Return the relative diagonal shift that covers eliminating up to `column_count` columns."""
    return 4 * ROUNDING_ERROR * (column_count + 8)


@inlined
def clamp_size_range(node: Node) -> bool:
    """Restrict the open sizes to those that `node` can reach; return whether any remains."""
    state = node.state
    state.min_size = max(state.min_size, state.fixed_rank)
    state.max_size = min(state.max_size, state.fixed_rank + state.free_count - state.nullity)
    return state.min_size <= state.max_size


@inlined
def should_use_forward_form(node: Node, data: ColumnData) -> bool:
    """Return whether all columns fit exactly, or enumeration is faster than the O(m^3) bound."""
    state = node.state
    column_count = state.fixed_rank + state.free_count
    is_enumeration_faster = (
        estimate_enumeration_work(state.free_count + 1, state.max_size - state.fixed_rank)
        < 0.02 * state.free_count**3
    )
    is_refactorization_justified = (
        state.is_forward or state.is_stale or column_count**2 * data.rank < 20 * state.free_count**3
    )
    return column_count >= data.degrees_of_freedom or (
        is_enumeration_faster and is_refactorization_justified
    )


@subkernel
def factorize_node(node: Node, data: ColumnData, trail: Trail, scratch: ScratchSpace) -> None:
    """Rebuild `node` from `data` for the statuses on `trail`, in forward or backward form."""
    state, residuals = node.state, scratch.residuals
    fixed_count = _gather_columns(data, trail.status, FIXED_IN, 0, residuals, node.columns)
    state.free_count = _gather_columns(
        data, trail.status, FREE, fixed_count, residuals, node.columns
    )
    response_row = fixed_count + state.free_count
    copy_scaled_row(residuals[response_row], 1.0, data.vectors[len(data.term_of_column)], data.rank)
    state.relative_error, state.absolute_error, state.is_ill_conditioned = (
        ROUNDING_ERROR,
        ROUNDING_ERROR,
        False,
    )
    state.nullity, state.bound_skip_count, state.barrier_parameter = 0, 0, 0.0
    state.has_relaxation, state.cut_count = False, 0
    state.fixed_rank = _orthogonalize_rows(
        node, data, trail, residuals[: response_row + 1], fixed_count, scratch
    )
    trail.cursor.work_nanoseconds += 500 + response_row * response_row * (8 + 0.1 * data.rank)
    if not clamp_size_range(node):
        return
    state.is_forward, state.is_stale = should_use_forward_form(node, data), False
    free_residuals = residuals[fixed_count : response_row + 1]
    if state.is_forward:
        _build_forward_form(node, data, trail, free_residuals)
    else:
        _build_backward_form(node, data, trail, free_residuals, scratch)
    state.initial_rss = state.rss


@subkernel
def _gather_columns(
    data: ColumnData,
    status: ndarray,
    required_status: int,
    offset: int,
    residuals: ndarray,
    columns: ndarray,
) -> int:
    column_count = 0
    for column in range(len(data.term_of_column)):
        if status[data.term_of_column[column]] == required_status:
            copy_scaled_row(residuals[offset + column_count], 1.0, data.vectors[column], data.rank)
            columns[column_count] = column
            column_count += 1
    return column_count


@subkernel
def _orthogonalize_rows(
    node: Node,
    data: ColumnData,
    trail: Trail,
    residuals: ndarray,
    candidate_count: int,
    scratch: ScratchSpace,
) -> int:
    """Run pivoted modified Gram-Schmidt on `residuals[:candidate_count]`; return their rank.

    Every later row, the response last, is replaced by its residual, and its coordinates are written
    to a column of `scratch.matrices[0]`. The TEMPORARY buffer is permuted with the rows.
    """
    factor, column_indices = scratch.matrices[0], scratch.buffers[TEMPORARY]
    length, response_row = data.rank, len(residuals) - 1
    for step in range(min(candidate_count, length)):
        pivot_row, norm = step, 0.0
        for i in range(step, candidate_count):
            squared_norm = compute_dot_product(residuals[i], residuals[i], length)
            if squared_norm > norm:
                pivot_row, norm = i, squared_norm
        norm = sqrt(norm)
        if norm <= data.span_tolerance or trail.cursor.is_cancelled:
            return step
        for k in range(length):
            residuals[step, k], residuals[pivot_row, k] = (
                residuals[pivot_row, k],
                residuals[step, k],
            )
        for k in range(step):
            factor[k, step], factor[k, pivot_row] = factor[k, pivot_row], factor[k, step]
        column_indices[step], column_indices[pivot_row] = (
            column_indices[pivot_row],
            column_indices[step],
        )
        copy_scaled_row(residuals[step], 1 / norm, residuals[step], length)
        clear_row(factor[step], response_row + 1)
        factor[step, step] = norm
        for i in range(step + 1, response_row + 1):
            factor[step, i] = compute_dot_product(residuals[step], residuals[i], length)
            add_scaled_row(residuals[i], -factor[step, i], residuals[step], length)
        node.state.relative_error += ROUNDING_ERROR / norm
        node.state.absolute_error += ROUNDING_ERROR * abs(factor[step, response_row]) / norm
    return min(candidate_count, length)


@subkernel
def _build_forward_form(node: Node, data: ColumnData, trail: Trail, residuals: ndarray) -> None:
    state, free_count, G = node.state, node.state.free_count, node.matrix
    shrink_factor = 1 - compute_diagonal_shift(state.max_size - state.fixed_rank)
    for i in range(free_count):
        if trail.cursor.is_cancelled:
            return
        for j in range(i + 1):
            G[i, j] = G[j, i] = compute_dot_product(residuals[i], residuals[j], data.rank)
        G[i, i] = (
            G[i, i] * shrink_factor
            - 2 * state.relative_error * sqrt(G[i, i])
            - data.span_tolerance**2
        )
        node.vectors[BORDER, i] = compute_dot_product(
            residuals[i], residuals[free_count], data.rank
        )
        node.vectors[INITIAL_DIAGONAL, i] = G[i, i]
    state.rss = (
        data.r0 + compute_dot_product(residuals[free_count], residuals[free_count], data.rank)
    ) * shrink_factor


@subkernel
def _build_backward_form(
    node: Node, data: ColumnData, trail: Trail, residuals: ndarray, scratch: ScratchSpace
) -> None:
    """Write H and the coefficients on a basis, and a null vector for each nonbasic column."""
    state, H, free_count = node.state, node.matrix, node.state.free_count
    factor, column_indices = scratch.matrices[0], scratch.buffers[TEMPORARY]
    for i in range(free_count):
        column_indices[i] = node.columns[i]
    rank = _orthogonalize_rows(node, data, trail, residuals, free_count, scratch)
    if trail.cursor.is_cancelled:
        return
    state.rss = data.r0 + compute_dot_product(
        residuals[free_count], residuals[free_count], data.rank
    )
    for i in range(free_count):
        node.columns[i], node.vectors[GROUP_WEIGHTS, i] = int(column_indices[i]), 1.0
        node.vectors[IS_PIVOT, i] = i >= rank
        clear_row(H[i], free_count)
    invert_from_cholesky(factor, rank, scratch.matrices[1], H)
    clear_row(node.vectors[PERSPECTIVE_MULTIPLIERS], free_count)
    clear_row(node.vectors[BORDER], free_count)
    solve_upper_triangular(factor, rank, free_count, node.vectors[BORDER])
    for i in range(rank):
        for j in range(i):
            H[i, j] = H[j, i]
        H[i, i] *= 1 + compute_diagonal_shift(free_count)
        state.relative_error += ROUNDING_ERROR * sqrt(H[i, i])
        state.absolute_error += ROUNDING_ERROR * abs(node.vectors[BORDER, i])
        squared_norm = 0.0
        for j in range(i + 1):
            squared_norm += factor[j, i] ** 2
        state.is_ill_conditioned |= H[i, i] * squared_norm > MAX_VARIANCE_INFLATION
    for spanned_column in range(rank, free_count):
        null_vector = node.vectors[NULL_START + state.nullity]
        state.nullity += 1
        clear_row(null_vector, free_count)
        solve_upper_triangular(factor, rank, spanned_column, null_vector)
        for i in range(rank):
            # The component of the spanned column that only column i contributes.
            if abs(null_vector[i]) <= data.span_tolerance * sqrt(H[i, i]):
                null_vector[i] = 0.0
        null_vector[spanned_column] = -1.0
