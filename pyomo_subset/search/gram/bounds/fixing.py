"""Steps common to the perspective bounds: size pruning, variable fixing and branching scores."""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    compute_abs,
    load_vector,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.workspace import (
    BRANCHING_SCORE,
    DOWN_PENALTY,
    DROP_COST,
    GROUP_SUMS,
    MAX_RSS_INCREASE,
    PRUNED,
    RSS_INCREASE_BOUND,
    TIGHTENED,
    UNCHANGED,
    UP_PENALTY,
    ColumnData,
)


@inlined
def tighten_size_range(node: Node, buffers: ndarray) -> bool:
    """Prune the extreme sizes whose bound exceeds their cutoff; return whether any remains."""
    state = node.state
    while state.min_size <= state.max_size:
        if (
            buffers[RSS_INCREASE_BOUND, state.max_size - state.fixed_rank]
            > buffers[MAX_RSS_INCREASE, state.max_size - state.fixed_rank]
        ):
            state.max_size -= 1
        elif (
            buffers[RSS_INCREASE_BOUND, state.min_size - state.fixed_rank]
            > buffers[MAX_RSS_INCREASE, state.min_size - state.fixed_rank]
        ):
            state.min_size += 1
        else:
            return True
    return False


@subkernel
def average_over_groups(
    node: Node, column_group: ndarray, values: ndarray, buffers: ndarray
) -> None:
    """Replace each free column's entry of `values` by the mean over its `column_group`."""
    sums, counts = buffers[GROUP_SUMS], buffers[GROUP_SUMS + 1]
    for j in range(node.state.free_count):
        sums[column_group[node.columns[j]]] = counts[column_group[node.columns[j]]] = 0.0
    for j in range(node.state.free_count):
        sums[column_group[node.columns[j]]] += values[j]
        counts[column_group[node.columns[j]]] += 1
    for j in range(node.state.free_count):
        values[j] = sums[column_group[node.columns[j]]] / counts[column_group[node.columns[j]]]


@subkernel
def compute_branching_scores(
    node: Node, buffers: ndarray, weights: ndarray, coupling: ndarray
) -> None:
    """Score each column by its drop cost and by its coupling, which weakens the others' bounds.

    Also write `coupling_j = sum_i weights_i |C_ij|`, where C is H scaled to a unit diagonal.
    """
    free_count, H = node.state.free_count, node.matrix
    for j in range(free_count):
        weights[j] /= sqrt(H[j, j])
    for offset in range(0, free_count, LANE_COUNT):
        sums = broadcast_scalar(0.0)
        for i in range(free_count):
            sums = add_vectors(
                sums,
                multiply_vectors(
                    broadcast_scalar(weights[i]), compute_abs(load_vector(H[i], offset))
                ),
            )
        store_vector(coupling, offset, sums)
    for j in range(free_count):
        coupling[j] /= sqrt(H[j, j])
        buffers[BRANCHING_SCORE, j] = (
            buffers[DROP_COST, j] + 4 * node.state.cardinality_multiplier
        ) * coupling[j]


@subkernel
def fix_terms_by_penalties(
    node: Node,
    data: ColumnData,
    trail: Trail,
    buffers: ndarray,
    fix_in_threshold: float,
    fix_out_threshold: float,
) -> int:
    """Fix the terms for which one branch is pruned; return PRUNED, TIGHTENED or UNCHANGED.

    A term is fixed in if DOWN_PENALTY exceeds `fix_in_threshold`, and fixed out if UP_PENALTY
    exceeds `fix_out_threshold`.
    """
    outcome = UNCHANGED
    for j in range(node.state.free_count):
        term = data.term_of_column[node.columns[j]]
        if buffers[DOWN_PENALTY, j] > fix_in_threshold:
            outcome = TIGHTENED
            if not fix_term(trail, term, FIXED_IN):
                return PRUNED
        if buffers[UP_PENALTY, j] > fix_out_threshold:
            outcome = TIGHTENED
            if not fix_term(trail, term, FIXED_OUT):
                return PRUNED
    return outcome
