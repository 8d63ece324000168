"""Processing of one node: propagation, matrix update, bounding and branching."""

from math import inf, sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.search.common.propagation import fix_term, propagate_constraints
from pyomo_subset.search.common.trail import FIXED_IN, FREE, ConstraintTable, Cutoffs, Trail
from pyomo_subset.search.common.tree import NODE_LEAF, NODE_MODIFIED, NODE_PRUNED, Node
from pyomo_subset.search.gram.bounds.completion import apply_completion_bound
from pyomo_subset.search.gram.bounds.dispatch import apply_backward_bounds
from pyomo_subset.search.gram.bounds.drop_bound import probe_down_branch
from pyomo_subset.search.gram.bounds.fixing import average_over_groups
from pyomo_subset.search.gram.bounds.optimal_diagonal import apply_optimal_diagonal_bound
from pyomo_subset.search.gram.circuits import (
    fix_out_rank_increasing_terms,
    fix_out_spanned_terms,
    select_circuit_column,
)
from pyomo_subset.search.gram.factorization import (
    clamp_size_range,
    factorize_node,
    should_use_forward_form,
)
from pyomo_subset.search.gram.tie_breaking import prune_tied_sizes
from pyomo_subset.search.gram.updates import apply_fixings
from pyomo_subset.search.gram.workspace import (
    BRANCHING_SCORE,
    PRUNED,
    UNCHANGED,
    ColumnData,
    ScratchSpace,
)


@subkernel
def process_node(
    node: Node,
    data: ColumnData,
    constraint_table: ConstraintTable,
    cutoffs: Cutoffs,
    trail: Trail,
    scratch: ScratchSpace,
    rss_lower_bounds: ndarray,
) -> int:
    """Return the branching term of `node`, or NODE_PRUNED, NODE_LEAF or NODE_MODIFIED.

    After NODE_MODIFIED, the node must be processed again.
    """
    state, buffers = node.state, scratch.buffers
    trail.cursor.work_nanoseconds += 60 + 6 * state.free_count
    if not propagate_constraints(trail, constraint_table):
        return NODE_PRUNED
    # An inherited relaxation goes first, because it prunes most nodes before H is updated.
    if state.has_relaxation and state.free_count > 0:
        outcome = apply_optimal_diagonal_bound(
            node, data, constraint_table, cutoffs.max_rss, trail, scratch
        )
        if outcome == PRUNED:
            return NODE_PRUNED
    if not _update_node(node, data, cutoffs, trail):
        return NODE_PRUNED
    if not state.is_stale and state.free_count > 16 and state.max_size > state.fixed_rank:
        state.is_stale = should_use_forward_form(node, data) != state.is_forward
    if state.is_stale:
        factorize_node(node, data, trail, scratch)
        if trail.cursor.is_cancelled:
            return NODE_MODIFIED
        if not clamp_size_range(node):
            return NODE_PRUNED
    cutoff = cutoffs.suffix_max_cutoffs[state.min_size]
    rss_error = _compute_rss_error(node, cutoff)
    rss = data.r0 if state.is_forward and state.free_count else state.rss - rss_error
    while state.max_size >= state.min_size and cutoffs.max_rss[state.max_size] < rss:
        state.max_size -= 1
    has_only_ties = len(cutoffs.tied_incumbents) > 0 and prune_tied_sizes(
        node, trail.status, data.term_costs, cutoffs
    )
    if state.min_size > state.max_size:
        return NODE_PRUNED
    if state.free_count == 0:
        return (
            NODE_MODIFIED
            if fix_out_spanned_terms(data, trail)
            else _find_first_free_term(trail.status)
        )
    if state.max_size == state.fixed_rank:
        is_tightened = fix_out_rank_increasing_terms(node, data, trail)
        return NODE_MODIFIED if is_tightened else data.term_of_column[node.columns[0]]
    if state.min_size == state.fixed_rank + state.free_count:
        for j in range(state.free_count):
            fix_term(trail, data.term_of_column[node.columns[j]], FIXED_IN)
        return NODE_MODIFIED
    if state.is_forward:
        outcome = apply_completion_bound(node, data, trail, buffers, cutoff + rss_error)
    else:
        outcome = apply_backward_bounds(
            node, data, constraint_table, cutoffs, trail, scratch, rss_lower_bounds, rss
        )
    if outcome != UNCHANGED:
        return NODE_PRUNED if outcome == PRUNED else NODE_MODIFIED
    # The child that updates the matrix has the smaller subtree, so visiting it first keeps the
    # stack shallow. Among ties, fixing in the first free term leads to the first subset in order.
    state.is_up_branch_first = state.is_forward or has_only_ties
    if has_only_ties:
        return _find_first_free_term(trail.status)
    column = _select_branching_column(node, data, buffers)
    term = data.term_of_column[node.columns[column]]
    can_probe = not (state.is_forward or state.is_ill_conditioned or state.nullity)
    if can_probe and probe_down_branch(node, column, buffers, cutoffs.suffix_max_cutoffs, rss):
        fix_term(trail, term, FIXED_IN)
        return NODE_MODIFIED
    return term


@inlined
def _update_node(node: Node, data: ColumnData, cutoffs: Cutoffs, trail: Trail) -> bool:
    """Apply the new fixings on `trail` to `node`; return False if that prunes it."""
    state = node.state
    if state.min_size > state.max_size:
        return False
    if state.free_count < 0:
        state.fixed_rank, state.free_count, state.nullity, state.is_stale = 0, 0, 0, True
        for term in range(len(data.term_costs)):
            state.fixed_rank += data.term_costs[term] * (trail.status[term] == FIXED_IN)
            state.free_count += data.term_costs[term] * (trail.status[term] == FREE)
    else:
        cutoff = cutoffs.suffix_max_cutoffs[state.min_size]
        cutoff += _compute_rss_error(node, cutoff)
        apply_fixings(node, data, trail, cutoff)
        if not state.is_forward and state.rss > cutoff:
            return False
    # With dependent columns, the rank of a stale node is unknown until it is refactorized.
    return (state.is_stale and data.span_tolerance > 0) or clamp_size_range(node)


@inlined
def _compute_rss_error(node: Node, cutoff: float) -> float:
    """Return the rounding error of an RSS near `cutoff`, from that of the residual's norm."""
    norm = sqrt(max(cutoff, 0.0))
    error = node.state.relative_error * norm + node.state.absolute_error
    return error * (2 * norm + error)


@inlined
def _select_branching_column(node: Node, data: ColumnData, buffers: ndarray) -> int:
    """Return a member of a circuit if there is one, or else the column with the highest score."""
    state, scores = node.state, buffers[BRANCHING_SCORE]
    if state.nullity and not state.is_ill_conditioned:
        return select_circuit_column(node)
    if len(data.column_group):
        average_over_groups(node, data.column_group, scores, buffers)
    best_column, max_score = 0, -inf
    for j in range(state.free_count):
        score = scores[j] * data.term_costs[data.term_of_column[node.columns[j]]]
        if score > max_score:
            best_column, max_score = j, score
    return best_column


@subkernel
def _find_first_free_term(status: ndarray) -> int:
    for term in range(len(status)):
        if status[term] == FREE:
            return term
    return NODE_LEAF
