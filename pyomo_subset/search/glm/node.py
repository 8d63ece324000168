"""Processing of one node: propagation, ranks, the fit, bounding and branching."""

from math import inf
from typing import Any

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.linalg import add_scaled_row, clear_row, copy_scaled_row
from pyomo_subset.search.common.propagation import fix_term, propagate_constraints
from pyomo_subset.search.common.trail import (
    FIXED_IN,
    FIXED_OUT,
    ConstraintTable,
    Cutoffs,
    Trail,
)
from pyomo_subset.search.common.tree import (
    NODE_LEAF,
    NODE_MODIFIED,
    NODE_PRUNED,
    Node,
    NodeStack,
    create_tree_search,
)
from pyomo_subset.search.glm.basis import (
    build_basis,
    convert_to_basis,
    convert_to_columns,
    list_active_columns,
    orthogonalize_columns,
)
from pyomo_subset.search.glm.bounds.drop_bound import compute_drop_bounds, compute_size_bounds
from pyomo_subset.search.glm.bounds.joint_bound import apply_joint_bound
from pyomo_subset.search.glm.newton import fit_active_columns
from pyomo_subset.search.glm.ranks import apply_rank_limits, select_circuit_term
from pyomo_subset.search.glm.workspace import (
    BRANCHING_SCORE,
    COEFFICIENTS,
    DOWN_START,
    DROP_BOUND,
    NODE_VECTOR_COUNT,
    SIZE_BOUND,
    SIZE_LIMIT,
    START,
    STEP,
    TRIAL,
    GLMData,
    GLMScratch,
)
from pyomo_subset.search.gram.tie_breaking import prune_tied_sizes

# A fit on d columns costs about `(d + _FIT_OVERHEAD)^2` per row, and a node with its drop bounds
# about `_BOUND_COST` such fits.
_FIT_OVERHEAD, _BOUND_COST = 12, 4


@subkernel
def process_node(
    node: Node,
    data: GLMData,
    constraint_table: ConstraintTable,
    cutoffs: Cutoffs,
    trail: Trail,
    scratch: GLMScratch,
    rss_lower_bounds: ndarray,
) -> int:
    """Return the branching term of `node`, or NODE_PRUNED, NODE_LEAF or NODE_MODIFIED."""
    state, cursor = node.state, trail.cursor
    cursor.work_nanoseconds += 300 + 20 * len(trail.status)
    if state.min_size > state.max_size or not propagate_constraints(trail, constraint_table):
        return NODE_PRUNED
    trail_length = cursor.fixed_count
    price = _read_statuses(node, data, trail.status, scratch)
    is_worth_fitting = _is_worth_fitting(node, data)
    apply_rank_limits(node, data, trail, scratch, is_worth_fitting)
    if cursor.fixed_count > trail_length:
        return NODE_MODIFIED
    has_only_ties = len(cutoffs.tied_incumbents) > 0 and prune_tied_sizes(
        node, trail.status, data.term_costs, cutoffs
    )
    max_deviance = _apply_drop_bounds(node, data, cutoffs, trail, scratch, price)
    is_stale = state.fit_number != scratch.fit.number or state.free_count == 0
    if is_stale and is_worth_fitting and max_deviance > -inf and cursor.fixed_count == trail_length:
        _fit_node(node, data, trail, scratch, max_deviance)
        max_deviance = _apply_drop_bounds(node, data, cutoffs, trail, scratch, price)
    if max_deviance == -inf:
        return NODE_PRUNED
    if state.free_count == 0:
        return NODE_LEAF
    has_directions = scratch.fit.has_dual_point and state.fit_number == scratch.fit.number
    if has_directions and cursor.fixed_count == trail_length:
        apply_joint_bound(node, data, trail, scratch)
    # The node at the base of the stack covers all of the worker's open nodes.
    if cursor.depth == cursor.base_depth:
        for size in range(state.min_size, state.max_size + 1):
            bound = scratch.buffers[SIZE_BOUND, size] + price + data.min_deviance
            rss_lower_bounds[size] = max(rss_lower_bounds[size], bound / data.deviance_unit)
    if _narrow_sizes(node, scratch.buffers) == -inf:
        return NODE_PRUNED
    if cursor.fixed_count > trail_length:
        return NODE_MODIFIED
    if state.has_circuits and is_worth_fitting and not has_only_ties:
        term = select_circuit_term(node, data, scratch)
        if term >= 0:
            return term
    term = _select_branching_term(node, data, scratch, has_only_ties, has_directions)
    if has_directions and scratch.fit.has_basis:
        _predict_down_branch(node, scratch, term)
    return term


@inlined
def _read_statuses(node: Node, data: GLMData, status: ndarray, scratch: GLMScratch) -> float:
    """Update `node` and `free_terms` to the terms' `status`; return the fixed-in terms' price."""
    state, price, active_cost = node.state, 0.0, 0
    if state.free_count < 0:
        _reset_node(node, data)
    state.fixed_rank = state.free_count = 0
    for term in range(len(status)):
        if status[term] == FIXED_OUT:
            state.deviance_bound = max(state.deviance_bound, node.vectors[DROP_BOUND, term])
            continue
        active_cost += data.term_costs[term]
        if status[term] == FIXED_IN:
            price += data.term_prices[term]
            state.fixed_rank += data.term_costs[term]
        else:
            scratch.free_terms[state.free_count] = term
            state.free_count += 1
    if active_cost != state.active_cost:
        state.fit_number, state.active_cost = -1, active_cost
    return price


@inlined
def _reset_node(node: Node, data: GLMData) -> None:
    """Initialise a node that has no parent's arrays."""
    state = node.state
    state.deviance_bound, state.branching_term, state.is_up_branch_first = 0.0, -1, True
    state.has_circuits, state.fit_number = data.span_tolerance > 0, -1
    for row in range(NODE_VECTOR_COUNT):
        clear_row(node.vectors[row], node.vectors.shape[1] - 1)
    node.vectors[START, 0] = data.null_intercept


@inlined
def _is_worth_fitting(node: Node, data: GLMData) -> bool:
    """Return whether `node` is a leaf, or bounding it costs less than fitting all of its leaves."""
    state, leaf_count = node.state, 1.0
    for index in range(min(state.max_size - state.fixed_rank, state.free_count, 40)):
        leaf_count += leaf_count * (state.free_count - index) / (index + 1)
    bound_cost = _BOUND_COST * (state.active_cost + _FIT_OVERHEAD) ** 2
    is_cheaper = bound_cost < leaf_count * (state.max_size + _FIT_OVERHEAD) ** 2
    return state.free_count == 0 or (is_cheaper and state.active_cost <= data.max_fitted_columns)


@subkernel
def _apply_drop_bounds(
    node: Node, data: GLMData, cutoffs: Cutoffs, trail: Trail, scratch: GLMScratch, price: float
) -> float:
    """Narrow the sizes, and fix in the required terms; return as `_narrow_sizes` does."""
    state = node.state
    compute_size_bounds(node, data, scratch)
    for size in range(state.min_size, state.max_size + 1):
        limit = cutoffs.max_rss[size] * data.deviance_unit - data.min_deviance - price
        scratch.buffers[SIZE_LIMIT, size] = limit
    max_deviance = _narrow_sizes(node, scratch.buffers)
    for index in range(state.free_count):
        if node.vectors[DROP_BOUND, scratch.free_terms[index]] > max_deviance:
            fix_term(trail, scratch.free_terms[index], FIXED_IN)
    return max_deviance


@inlined
def _narrow_sizes(node: Node, buffers: ndarray) -> float:
    """Keep the range of the sizes within their limits; return the largest limit, or -inf."""
    state, max_deviance = node.state, -inf
    min_size, max_size = state.max_size + 1, -1
    for size in range(state.min_size, state.max_size + 1):
        if buffers[SIZE_BOUND, size] <= buffers[SIZE_LIMIT, size]:
            min_size, max_size = min(min_size, size), size
            max_deviance = max(max_deviance, buffers[SIZE_LIMIT, size])
    state.min_size, state.max_size = min_size, max_size
    return max_deviance


@subkernel
def _fit_node(
    node: Node, data: GLMData, trail: Trail, scratch: GLMScratch, max_deviance: float
) -> None:
    """Fit the active terms from the best start, and raise the bounds of `node`."""
    state, vectors, buffers = node.state, node.vectors, scratch.buffers
    # With circuits, `apply_rank_limits` has just done this.
    if not state.has_circuits:
        fixed_count = list_active_columns(data, trail.status, scratch)
        if data.is_orthogonalized:
            orthogonalize_columns(data, scratch, fixed_count)
    build_basis(data, scratch)
    scratch.fit.has_basis = True
    state.fit_number = scratch.fit.number = scratch.fit.number + 1
    is_down_branch = state.branching_term >= 0 and trail.status[state.branching_term] == FIXED_OUT
    convert_to_basis(
        scratch, vectors[DOWN_START if is_down_branch else START], buffers[COEFFICIENTS]
    )
    bound = fit_active_columns(data, scratch, trail, max_deviance, state.free_count == 0)
    state.deviance_bound, state.branching_term = max(state.deviance_bound, bound), -1
    if state.free_count == 0 and scratch.fit.has_dual_point:
        # A more accurate start saves the pool's refit an iteration.
        add_scaled_row(buffers[COEFFICIENTS], 1.0, buffers[STEP], scratch.fit.dimension)
    convert_to_columns(scratch, buffers[COEFFICIENTS], vectors[START])
    for term in range(len(trail.status)):
        scratch.is_separating[term] = False
    scratch.fit.has_dual_point &= bound <= max_deviance and state.free_count > 0
    if scratch.fit.has_dual_point:
        compute_drop_bounds(node, data, scratch)
        trail.cursor.work_nanoseconds += (
            state.free_count * data.row_count * (3 + 0.1 * scratch.fit.dimension)
        )


@inlined
def _select_branching_term(
    node: Node, data: GLMData, scratch: GLMScratch, has_only_ties: bool, has_scores: bool
) -> int:
    """Return a term without a dual step, or else one that is costly to drop and strongly coupled.

    Among ties, the first free term leads to the first subset in order.
    """
    state, best_term, max_score = node.state, 0, -inf
    for index in range(state.free_count):
        term = scratch.free_terms[index]
        score = max(node.vectors[DROP_BOUND, term] - state.deviance_bound, 0.0)
        score += scratch.buffers[BRANCHING_SCORE, term] if has_scores else 0.0
        score += 1e3 * data.deviance_unit * scratch.is_separating[term]
        score = -term if has_only_ties else score
        if score > max_score:
            best_term, max_score = term, score
    return best_term


@inlined
def _predict_down_branch(node: Node, scratch: GLMScratch, term: int) -> None:
    """Write the quadratic model's coefficients without `term` to DOWN_START."""
    buffers, dimension = scratch.buffers, scratch.fit.dimension
    copy_scaled_row(buffers[TRIAL], 1.0, buffers[COEFFICIENTS], dimension)
    add_scaled_row(buffers[TRIAL], 1 / scratch.fit.step_scale, buffers[STEP], dimension)
    add_scaled_row(
        buffers[TRIAL], 1.0, scratch.drop_steps[scratch.direction_indices[term]], dimension
    )
    convert_to_columns(scratch, buffers[TRIAL], node.vectors[DOWN_START])
    node.state.branching_term = term


@inlined
def _copy_node(parent: Node, stack: NodeStack, slot: int, _: Trail) -> None:
    for row in range(NODE_VECTOR_COUNT):
        copy_scaled_row(
            stack.vectors[slot, row], 1.0, parent.vectors[row], parent.vectors.shape[1] - 1
        )


_search_tree = create_tree_search(process_node, _copy_node)


@kernel
def search_tree(*arguments: Any) -> int:
    """Run the shared tree search on GLM nodes."""
    return _search_tree(*arguments)
