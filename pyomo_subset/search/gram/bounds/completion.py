"""Bounds for forward nodes, where few columns can be added or all columns fit exactly."""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    clip_negatives,
    compute_abs,
    load_vector,
    mask_tail,
    multiply_vectors,
    sum_lanes,
)
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_OUT, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.workspace import (
    BORDER,
    BRANCHING_SCORE,
    PRUNED,
    TEMPORARY,
    TIGHTENED,
    UNCHANGED,
    ColumnData,
)


@inlined
def estimate_enumeration_work(column_count: int, max_cardinality: int) -> float:
    """Return the nanoseconds to enumerate all `max_cardinality`-subsets of `column_count`."""
    work = 0.5 + 40 / column_count
    for index in range(min(max_cardinality, 8, column_count // 2)):
        work *= (column_count - index) / (index + 1)
    return work


@subkernel
def apply_completion_bound(
    node: Node, data: ColumnData, trail: Trail, buffers: ndarray, cutoff: float
) -> int:
    """Score the columns by RSS decrease; if at most two can be added, bound by enumeration.

    Return PRUNED, TIGHTENED or UNCHANGED. A column is fixed out if no completion with it reaches
    `cutoff`. Columns S decrease the RSS by less than `required_decrease` if and only if
    `G_SS - g_S g_S' / required_decrease` is positive definite.
    """
    state, G, g = node.state, node.matrix, node.vectors[BORDER]
    max_cardinality, required_decrease = state.max_size - state.fixed_rank, state.rss - cutoff
    for j in range(state.free_count):
        buffers[BRANCHING_SCORE, j] = g[j] ** 2 / G[j, j] if G[j, j] > 0 else 0.0
    if max_cardinality > 2 or required_decrease <= 0:
        return UNCHANGED
    scaled_border, diagonal_roots = buffers[TEMPORARY], buffers[TEMPORARY + 1]
    for j in range(state.free_count):
        scaled_border[j] = g[j] / sqrt(required_decrease)
        reduced_diagonal = G[j, j] - scaled_border[j] ** 2
        diagonal_roots[j] = sqrt(reduced_diagonal) if reduced_diagonal > 0 else -1.0
    trail.cursor.work_nanoseconds += state.free_count * (
        5 + 0.1 * state.free_count * (max_cardinality - 1)
    )
    if not _has_improving_completion(node, max_cardinality, scaled_border, diagonal_roots):
        return PRUNED
    outcome = UNCHANGED
    for j in range(state.free_count):
        if diagonal_roots[j] > 0 and (
            max_cardinality == 1
            or not _has_improving_pair(G, j, state.free_count, scaled_border, diagonal_roots)
        ):
            fix_term(trail, data.term_of_column[node.columns[j]], FIXED_OUT)
            outcome = TIGHTENED
    return outcome


@inlined
def _has_improving_completion(
    node: Node, max_cardinality: int, scaled_border: ndarray, diagonal_roots: ndarray
) -> bool:
    for j in range(node.state.free_count):
        if diagonal_roots[j] < 0 or (
            max_cardinality == 2
            and _has_improving_pair(node.matrix, j, j, scaled_border, diagonal_roots)
        ):
            return True
    return False


@inlined
def _has_improving_pair(
    G: ndarray, j: int, column_count: int, scaled_border: ndarray, diagonal_roots: ndarray
) -> bool:
    """Return whether column `j` and another below `column_count` decrease the RSS enough."""
    saved_diagonal, G[j, j] = G[j, j], scaled_border[j] ** 2
    excess = broadcast_scalar(0.0)
    for offset in range(0, column_count, LANE_COUNT):
        off_diagonal = compute_abs(
            add_vectors(
                load_vector(G[j], offset),
                multiply_vectors(
                    broadcast_scalar(-scaled_border[j]), load_vector(scaled_border, offset)
                ),
            )
        )
        violations = mask_tail(
            column_count - offset,
            add_vectors(
                off_diagonal,
                multiply_vectors(
                    broadcast_scalar(-diagonal_roots[j]), load_vector(diagonal_roots, offset)
                ),
            ),
        )
        excess = add_vectors(excess, clip_negatives(violations))
    G[j, j] = saved_diagonal
    return sum_lanes(excess) > 0
