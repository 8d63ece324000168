"""The bounds of a backward node, in order of cost: each runs only if the previous has no effect."""

from math import inf

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined
from pyomo_subset.search.common.trail import ConstraintTable, Cutoffs, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.dominant_diagonal import apply_dominant_diagonal_bound
from pyomo_subset.search.gram.bounds.drop_bound import apply_drop_bound, compute_drop_costs
from pyomo_subset.search.gram.bounds.optimal_diagonal import (
    apply_optimal_diagonal_bound,
    compute_relaxation_scores,
    compute_size_bound,
)
from pyomo_subset.search.gram.bounds.relaxation import build_relaxation, estimate_update_work
from pyomo_subset.search.gram.circuits import remove_redundant_columns
from pyomo_subset.search.gram.workspace import (
    BRANCHING_SCORE,
    DROP_COST,
    MAX_RSS_INCREASE,
    RSS_INCREASE_BOUND,
    TIGHTENED,
    UNCHANGED,
    ColumnData,
    ScratchSpace,
)

# Below these limits, a bound costs more than the subtree that it could prune.
_DOMINANT_DIAGONAL_MIN_COLUMNS = 6
_OPTIMAL_DIAGONAL_MIN_COLUMNS = 12
_OPTIMAL_DIAGONAL_MIN_CARDINALITY = 3


@inlined
def apply_backward_bounds(
    node: Node,
    data: ColumnData,
    constraint_table: ConstraintTable,
    cutoffs: Cutoffs,
    trail: Trail,
    scratch: ScratchSpace,
    rss_lower_bounds: ndarray,
    rss: float,
) -> int:
    """Bound `node`, whose RSS is at least `rss`, and compute its branching scores.

    Return PRUNED, TIGHTENED or UNCHANGED. An inherited relaxation has bounded `node` already. The
    node at the base of the stack covers all of the worker's open nodes, so its bounds also update
    `rss_lower_bounds`.
    """
    state, buffers = node.state, scratch.buffers
    if state.nullity and remove_redundant_columns(node, data, trail) == TIGHTENED:
        return TIGHTENED
    compute_drop_costs(node, buffers[DROP_COST])
    if not (state.is_ill_conditioned and state.nullity):
        outcome = apply_drop_bound(
            node, data, trail, buffers[DROP_COST], cutoffs.suffix_max_cutoffs, rss
        )
        if outcome != UNCHANGED:
            return outcome
    # Branching on the largest variance inflation removes ill-conditioning fastest.
    for j in range(state.free_count):
        buffers[BRANCHING_SCORE, j] = (
            node.matrix[j, j] if state.is_ill_conditioned else buffers[DROP_COST, j]
        )
    state.has_relaxation &= _is_large_node(node)
    if state.free_count < _DOMINANT_DIAGONAL_MIN_COLUMNS:
        return UNCHANGED
    outcome = UNCHANGED
    if not state.has_relaxation:
        outcome = _apply_initial_bound(node, data, cutoffs, trail, buffers, rss_lower_bounds, rss)
        if outcome != UNCHANGED or state.is_ill_conditioned or not _is_large_node(node):
            return outcome
        if state.nullity and state.bound_skip_count:
            state.bound_skip_count -= 1
            return UNCHANGED
        trail.cursor.work_nanoseconds += state.free_count * estimate_update_work(state.free_count)
        build_relaxation(node, scratch.matrices, buffers[DROP_COST], rss)
        outcome = apply_optimal_diagonal_bound(
            node, data, constraint_table, cutoffs.max_rss, trail, scratch
        )
    if trail.cursor.depth == trail.cursor.base_depth:
        for size in range(state.min_size, state.max_size + 1):
            bound = compute_size_bound(state, size - state.fixed_rank)
            rss_lower_bounds[size] = max(rss_lower_bounds[size], bound)
    if state.nullity:
        # Dropping a spanned column is not a rank-one update, so each child builds its own.
        state.has_relaxation = False
    elif outcome == UNCHANGED:
        trail.cursor.work_nanoseconds += state.free_count * (30 + 0.5 * state.free_count)
        compute_relaxation_scores(node, buffers)
    return outcome


@inlined
def _is_large_node(node: Node) -> bool:
    state = node.state
    return (
        state.free_count >= _OPTIMAL_DIAGONAL_MIN_COLUMNS
        and state.max_size - state.fixed_rank >= _OPTIMAL_DIAGONAL_MIN_CARDINALITY
    )


@inlined
def _apply_initial_bound(
    node: Node,
    data: ColumnData,
    cutoffs: Cutoffs,
    trail: Trail,
    buffers: ndarray,
    rss_lower_bounds: ndarray,
    rss: float,
) -> int:
    """Bound a node without a relaxation: by `rss`, and if possible by a dominant diagonal."""
    state, outcome = node.state, UNCHANGED
    for cardinality in range(state.free_count + 1):
        buffers[MAX_RSS_INCREASE, cardinality] = (
            cutoffs.max_rss[state.fixed_rank + cardinality] - rss
        )
        buffers[RSS_INCREASE_BOUND, cardinality] = 0.0
    if not state.is_ill_conditioned:
        _initialize_cardinality_multiplier(node, buffers)
        if not state.nullity:
            outcome = apply_dominant_diagonal_bound(node, data, trail, buffers)
    if trail.cursor.depth == trail.cursor.base_depth:
        for size in range(state.min_size, state.max_size + 1):
            rss_lower_bounds[size] = max(
                rss_lower_bounds[size], rss + buffers[RSS_INCREASE_BOUND, size - state.fixed_rank]
            )
    return outcome


@inlined
def _initialize_cardinality_multiplier(node: Node, buffers: ndarray) -> None:
    """Set the multiplier to the cutoffs' slope over the smaller open sizes, or to an estimate."""
    state = node.state
    min_cardinality, max_cardinality = (
        state.min_size - state.fixed_rank,
        state.max_size - state.fixed_rank,
    )
    mid_cardinality = min(
        max_cardinality, min_cardinality + 1 + (max_cardinality - min_cardinality) // 2
    )
    if (
        mid_cardinality > min_cardinality
        and inf
        > buffers[MAX_RSS_INCREASE, min_cardinality] - buffers[MAX_RSS_INCREASE, mid_cardinality]
        > 0
    ):
        state.cardinality_multiplier = (
            buffers[MAX_RSS_INCREASE, min_cardinality] - buffers[MAX_RSS_INCREASE, mid_cardinality]
        ) / (mid_cardinality - min_cardinality)
    elif state.cardinality_multiplier == 0:
        state.cardinality_multiplier = (
            max(buffers[MAX_RSS_INCREASE, max_cardinality], 1e-60) / state.free_count
        )
