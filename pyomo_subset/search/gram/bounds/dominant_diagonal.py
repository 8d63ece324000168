"""The O(m^2) perspective bound, with a diagonal found by diagonal dominance.

With `E = diag(e)`, `e_j = H_jj sum_i |C_ij|` and C being H scaled to a unit diagonal, `P = E - H`
is positive semidefinite. Dropping a set Z raises the RSS by `a_Z' inv(E_Z - P_ZZ) a_Z`, which for
any x is at least `sum_Z s_j - x'Px`, with scores `s_j = (a + Px)_j^2 / e_j`.
"""

from math import inf

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import clear_row, combine_rows, compute_dot_product, sort_values
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.trail import Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.fixing import (
    average_over_groups,
    compute_branching_scores,
    fix_terms_by_penalties,
    tighten_size_range,
)
from pyomo_subset.search.gram.workspace import (
    BORDER,
    DOWN_PENALTY,
    MAX_RSS_INCREASE,
    PRUNED,
    RSS_INCREASE_BOUND,
    TEMPORARY,
    UP_PENALTY,
    ColumnData,
)

_ITERATION_COUNT = 4


@subkernel
def apply_dominant_diagonal_bound(
    node: Node, data: ColumnData, trail: Trail, buffers: ndarray
) -> int:
    """Bound each size of `node`, fix terms by their scores, and compute the branching scores."""
    state, free_count = node.state, node.state.free_count
    trail.cursor.work_nanoseconds += free_count * (40 + 0.4 * free_count)
    diagonal, sorted_scores = buffers[TEMPORARY], buffers[TEMPORARY + 1]
    for j in range(free_count):
        sorted_scores[j] = 1.0
    compute_branching_scores(node, buffers, sorted_scores, diagonal)
    for j in range(free_count):
        diagonal[j] *= node.matrix[j, j]
    quadratic_form = _compute_scores(node, data.column_group, diagonal, buffers)
    for j in range(free_count):
        sorted_scores[j] = buffers[DOWN_PENALTY, j]
        buffers[UP_PENALTY, j] = -sorted_scores[j]
    sort_values(sorted_scores, free_count)
    fix_in_threshold, fix_out_threshold = _compute_size_bounds(
        node, buffers, sorted_scores, -quadratic_form
    )
    if not tighten_size_range(node, buffers):
        return PRUNED
    if state.min_size == state.max_size:
        state.cardinality_multiplier = max(
            sorted_scores[free_count - max(state.min_size - state.fixed_rank, 1)],
            0.1 * state.cardinality_multiplier,
        )
    return fix_terms_by_penalties(node, data, trail, buffers, fix_in_threshold, fix_out_threshold)


@inlined
def _compute_size_bounds(
    node: Node, buffers: ndarray, sorted_scores: ndarray, rss_increase: float
) -> tuple[float, float]:
    """Bound each size: selecting t of m columns drops at least the m - t lowest `sorted_scores`.

    Return the score above which a column is fixed in, because exchanging it for the best dropped
    column would exceed the cutoff at every open size; and the negated score for fixing out.
    """
    state, free_count = node.state, node.state.free_count
    fix_in_threshold = fix_out_threshold = -inf
    for cardinality in range(free_count, state.min_size - state.fixed_rank - 1, -1):
        max_dropped_score = (
            sorted_scores[free_count - cardinality - 1] if cardinality < free_count else -inf
        )
        min_selected_score = sorted_scores[free_count - cardinality] if cardinality else inf
        if cardinality <= state.max_size - state.fixed_rank:
            buffers[RSS_INCREASE_BOUND, cardinality] = max(
                buffers[RSS_INCREASE_BOUND, cardinality], rss_increase
            )
            if buffers[RSS_INCREASE_BOUND, cardinality] <= buffers[MAX_RSS_INCREASE, cardinality]:
                fix_in_threshold = max(
                    fix_in_threshold,
                    buffers[MAX_RSS_INCREASE, cardinality] - rss_increase + max_dropped_score,
                )
                fix_out_threshold = max(
                    fix_out_threshold,
                    buffers[MAX_RSS_INCREASE, cardinality] - rss_increase - min_selected_score,
                )
        rss_increase += min_selected_score
    return fix_in_threshold, fix_out_threshold


@subkernel
def _compute_scores(
    node: Node, column_group: ndarray, diagonal: ndarray, buffers: ndarray
) -> float:
    """Write the scores to DOWN_PENALTY and return x'Px, for an x that increases the bound.

    If column j is dropped by the fraction u_j, the optimal x solves `x_j = u_j (a + Px)_j / e_j`. A
    few iterations of that contraction alternate with increasing u on the columns with low scores.
    """
    free_count, a, scores = node.state.free_count, node.vectors[BORDER], buffers[DOWN_PENALTY]
    x, Px, drop_fractions = buffers[TEMPORARY + 1], buffers[TEMPORARY + 2], buffers[TEMPORARY + 3]
    clear_row(Px, free_count)
    clear_row(x, free_count)
    clear_row(drop_fractions, free_count)
    multiplier = node.state.cardinality_multiplier
    for remaining_iterations in range(_ITERATION_COUNT, -1, -1):
        for j in range(free_count):
            scores[j] = (a[j] + Px[j]) ** 2 / diagonal[j]
        if len(column_group):
            average_over_groups(node, column_group, scores, buffers)
        if remaining_iterations == 0:
            break
        for j in range(free_count):
            step = 0.5 * (multiplier - scores[j]) / (multiplier + scores[j])
            drop_fractions[j] = min(max(drop_fractions[j] + step, 0.0), 1.0)
            x[j] = drop_fractions[j] * (a[j] + Px[j]) / diagonal[j]
        for offset in range(0, free_count, LANE_COUNT):
            diagonal_product = multiply_vectors(
                load_vector(diagonal, offset), load_vector(x, offset)
            )
            store_vector(
                Px,
                offset,
                add_vectors(
                    diagonal_product,
                    multiply_vectors(
                        broadcast_scalar(-1.0), combine_rows(x, node.matrix, 0, free_count, offset)
                    ),
                ),
            )
    return compute_dot_product(x, Px, free_count)
