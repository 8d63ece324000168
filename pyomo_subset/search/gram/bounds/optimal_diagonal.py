"""The perspective bound with the optimal diagonal, warm-started from the parent's relaxation.

`relaxation.py` and `coordinate_ascent.py` define the symbols. If the weights s of each group of
columns that are selected together have a mean square of 1, then for t selected columns and any l

    RSS >= q0 + 2 l q1 - l^2 (q2 + t).

The bound is concave in p, and its maximum is the semidefinite relaxation. A branching changes the
best multipliers of a few columns only, so a node needs fewer coordinate steps than it has columns.
"""

from math import exp, inf, sqrt
from typing import Any

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.propagation import propagate_constraints
from pyomo_subset.search.common.trail import FIXED_IN, FREE, ConstraintTable, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.coordinate_ascent import (
    compute_scaled_center,
    run_coordinate_ascent,
    update_group_weights,
)
from pyomo_subset.search.gram.bounds.cut_rounds import run_cut_round
from pyomo_subset.search.gram.bounds.cuts import detach_column, get_cuts
from pyomo_subset.search.gram.bounds.fixing import fix_terms_by_penalties
from pyomo_subset.search.gram.bounds.relaxation import (
    DIAGONAL,
    IS_ACTIVE,
    apply_pending_updates,
    estimate_update_work,
    get_relaxation,
    set_multiplier,
    update_relaxation,
)
from pyomo_subset.search.gram.circuits import is_droppable_column
from pyomo_subset.search.gram.workspace import (
    BRANCHING_SCORE,
    DOWN_PENALTY,
    DROP_COST,
    GROUP_WEIGHTS,
    PERSPECTIVE_MULTIPLIERS,
    PRUNED,
    TEMPORARY,
    TIGHTENED,
    UNCHANGED,
    UP_PENALTY,
    ColumnData,
    ScratchSpace,
)

# Limits a round on thousands of columns; the node's children continue from its last iterate.
_MAX_FLOPS_PER_ROUND = 1_000_000_000
# A cold start lowers the barrier parameter in each round, down to _TOTAL_BARRIER per node.
_INITIAL_BARRIER, _BARRIER_DECAY, _TOTAL_BARRIER = 0.5, 0.15, 3.2
# The steps between two checks of the sizes, which are also all the steps after new fixings.
_STEPS_PER_CHECK = 8
_MAX_MULTIPLIER_RATIO = 1.44
# Below these linear gaps, a subtree costs less than creating cuts, and than a round on them.
_MIN_GAP_FOR_FIRST_CUTS, _MIN_GAP_FOR_ROUNDS = 5.0, 3.0
_MAX_CUT_ROUNDS = 20


@subkernel
def apply_optimal_diagonal_bound(
    node: Node,
    data: ColumnData,
    constraint_table: ConstraintTable,
    max_rss: ndarray,
    trail: Trail,
    scratch: ScratchSpace,
) -> int:
    """Alternate between ascent and fixing terms; return PRUNED, TIGHTENED or UNCHANGED.

    Unless `node` is pruned or has null vectors, its relaxation then includes every fixing on
    `trail`. H is not updated, since most nodes are pruned without it.
    """
    state, buffers, free_count = node.state, scratch.buffers, node.state.free_count
    min_barrier = min(_TOTAL_BARRIER / free_count, 0.2)
    state.barrier_parameter = max(state.barrier_parameter or _INITIAL_BARRIER, min_barrier)
    outcome, linear_gap, max_steps = UNCHANGED, inf, free_count
    while not trail.cursor.is_cancelled:
        rank = _apply_fixings_to_relaxation(node, data, trail, scratch, linear_gap)
        if rank < 0:
            return PRUNED
        # A spanned column may add no rank, so the multiplier cannot be redistributed over groups.
        if len(data.column_group) and not state.nullity and max_steps > _STEPS_PER_CHECK:
            update_group_weights(node, data.column_group, scratch)
        linear_gap = _maximize_bound(node, max_rss, rank, max_steps, trail, scratch)
        is_cold_start = state.barrier_parameter > min_barrier
        if not is_cold_start and max_steps > _STEPS_PER_CHECK:
            linear_gap = _run_cut_rounds(node, max_rss, rank, linear_gap, trail, scratch)
        if linear_gap < 0:
            return PRUNED
        state.barrier_parameter = max(_BARRIER_DECAY * state.barrier_parameter, min_barrier)
        _write_penalties(node, data, buffers)
        fixing = fix_terms_by_penalties(node, data, trail, buffers, linear_gap, linear_gap)
        if fixing == PRUNED or not propagate_constraints(trail, constraint_table):
            return PRUNED
        if fixing == TIGHTENED:
            outcome = TIGHTENED
        if (fixing == UNCHANGED and not is_cold_start) or (fixing == TIGHTENED and state.nullity):
            break
        if not is_cold_start:
            max_steps = _STEPS_PER_CHECK
    if state.nullity:
        # Circuits determine the branching here, so skip this bound while its gap is large.
        state.bound_skip_count = int(min(linear_gap / 8, free_count))
    else:
        apply_pending_updates(state, get_relaxation(node), scratch.matrices)
    return outcome


@inlined
def compute_size_bound(state: Any, cardinality: int) -> float:
    """Return the bound on the RSS with `cardinality` selected columns, at the best l."""
    return state.q0 + max(state.q1, 0.0) ** 2 / (state.q2 + cardinality + 1e-9)


@inlined
def _apply_fixings_to_relaxation(
    node: Node, data: ColumnData, trail: Trail, scratch: ScratchSpace, linear_gap: float
) -> int:
    """Deactivate the fixed columns; return the fixed rank, or -1 if they close `linear_gap`."""
    rows, rank, pending = get_relaxation(node), node.state.fixed_rank, scratch.matrices
    for j in range(node.state.free_count):
        status = trail.status[data.term_of_column[node.columns[j]]]
        rank += status == FIXED_IN
        if status == FREE or not rows[IS_ACTIVE, j]:
            continue
        down_penalty, up_penalty = _compute_penalties(node, j)
        linear_gap -= up_penalty if status == FIXED_IN else down_penalty
        if linear_gap < 0:
            return -1
        update_count = 1
        if node.state.cut_count:
            update_count += detach_column(node, scratch, j, status == FIXED_IN)
        trail.cursor.work_nanoseconds += update_count * estimate_update_work(node.state.free_count)
        rows[IS_ACTIVE, j] = 0.0
        if status == FIXED_IN:
            set_multiplier(node, pending, j, 0.0, 1.0)
        else:
            update_relaxation(node.state, rows, pending, j, -1 / rows[DIAGONAL, j], 0.0)
    return rank


@subkernel
def _maximize_bound(
    node: Node, max_rss: ndarray, rank: int, max_steps: int, trail: Trail, scratch: ScratchSpace
) -> float:
    """Take up to `max_steps` steps and prune sizes; return the linear gap, negative if pruned."""
    state, free_count = node.state, node.state.free_count
    remaining_steps = min(max_steps, _MAX_FLOPS_PER_ROUND // free_count**2)
    while True:
        gap = _prune_sizes(state, max_rss, rank)
        if state.min_size > state.max_size:
            return -1.0
        _update_cardinality_multiplier(state, max_rss, rank)
        if remaining_steps <= 0 or trail.cursor.is_cancelled:
            return _compute_linear_gap(state, max_rss, rank)
        # Small gains are worth their steps only where the gap is small too.
        min_gain = 0.015 + 0.03 * min(gap / state.cardinality_multiplier, 1.0)
        step_count = run_coordinate_ascent(node, scratch, _STEPS_PER_CHECK, min_gain)
        trail.cursor.work_nanoseconds += (1 + step_count) * estimate_update_work(free_count)
        remaining_steps = remaining_steps - step_count if step_count == _STEPS_PER_CHECK else 0


@inlined
def _run_cut_rounds(
    node: Node, max_rss: ndarray, rank: int, linear_gap: float, trail: Trail, scratch: ScratchSpace
) -> float:
    """Improve the cuts while that costs less than the nodes it saves; return the linear gap.

    The subtree grows exponentially with the gap, so a large gap justifies smaller gains.
    """
    state = node.state
    min_gap = _MIN_GAP_FOR_ROUNDS if state.cut_count else _MIN_GAP_FOR_FIRST_CUTS
    if linear_gap < min_gap or state.nullity or not len(get_cuts(node.matrix, len(node.columns))):
        return linear_gap
    for _ in range(_MAX_CUT_ROUNDS):
        previous_gap, previous_cut_count = linear_gap, state.cut_count
        run_cut_round(node, scratch)
        update_count = state.free_count + 2 * state.cut_count
        trail.cursor.work_nanoseconds += update_count * estimate_update_work(state.free_count)
        linear_gap = _maximize_bound(node, max_rss, rank, 2 * _STEPS_PER_CHECK, trail, scratch)
        if linear_gap < 0 or trail.cursor.is_cancelled or state.cut_count == 0:
            break
        if previous_cut_count and previous_gap - linear_gap < 0.01 + 1.5 * exp(-linear_gap / 2):
            break
    return linear_gap


@inlined
def _prune_sizes(state: Any, max_rss: ndarray, rank: int) -> float:
    """Restrict the size range to the open sizes; return their largest gap to `max_rss`."""
    min_size, max_size, max_gap = len(max_rss), -1, 0.0
    for size in range(max(state.min_size, rank), state.max_size + 1):
        gap = max_rss[size] - compute_size_bound(state, size - rank)
        if not gap < 0:
            min_size, max_size, max_gap = min(min_size, size), size, max(max_gap, gap)
    state.min_size, state.max_size = min_size, max_size
    return max_gap


@inlined
def _update_cardinality_multiplier(state: Any, max_rss: ndarray, rank: int) -> None:
    """Move L towards the value that minimises the larger gap of the two extreme open sizes.

    Following the size with the largest gap instead would oscillate, because the cutoffs are
    convex in the size.
    """
    if not state.q1 > 0:
        return
    slope = (max_rss[state.min_size] - max_rss[state.max_size]) / max(
        state.max_size - state.min_size, 1
    )
    target = min(
        max(slope, (state.q1 / (state.q2 + max(state.max_size - rank, 1))) ** 2),
        (state.q1 / (state.q2 + max(state.min_size - rank, 1))) ** 2,
    )
    multiplier = state.cardinality_multiplier
    state.cardinality_multiplier = min(
        max(target, multiplier / _MAX_MULTIPLIER_RATIO),
        multiplier * _MAX_MULTIPLIER_RATIO,
    )


@inlined
def _compute_linear_gap(state: Any, max_rss: ndarray, rank: int) -> float:
    """Return the largest gap of an open size at the current l, in units of L."""
    multiplier, max_cutoff = state.cardinality_multiplier, -inf
    for size in range(state.min_size, state.max_size + 1):
        if not max_rss[size] < compute_size_bound(state, size - rank):
            max_cutoff = max(max_cutoff, max_rss[size] + multiplier * (size - rank))
    return (max_cutoff - state.q0 - 2 * sqrt(multiplier) * state.q1) / multiplier + state.q2 + 1e-9


@inlined
def _compute_penalties(node: Node, j: int) -> tuple[float, float]:
    """Return the bound's increases, in units of L, from fixing column `j` out and in."""
    y, diagonal = compute_scaled_center(node, j), get_relaxation(node)[DIAGONAL, j]
    p, s = node.vectors[PERSPECTIVE_MULTIPLIERS, j], node.vectors[GROUP_WEIGHTS, j]
    return y * y / diagonal, (s - p * y) ** 2 / (1 + p * p * diagonal)


@inlined
def _write_penalties(node: Node, data: ColumnData, buffers: ndarray) -> None:
    """Write both penalties of each column; a spanned one costs L only if it could be dropped."""
    rows = get_relaxation(node)
    for j in range(node.state.free_count):
        down_penalty = up_penalty = 0.0
        if rows[IS_ACTIVE, j]:
            down_penalty, up_penalty = _compute_penalties(node, j)
        elif node.state.nullity and is_droppable_column(data, data.term_of_column[node.columns[j]]):
            up_penalty = 1.0
        buffers[DOWN_PENALTY, j], buffers[UP_PENALTY, j] = down_penalty, up_penalty


@subkernel
def compute_relaxation_scores(node: Node, buffers: ndarray) -> None:
    """Score each column for branching by its down penalty, drop cost, z and coupling.

    The coupling is the sum of its squared correlations in H. Either branch removes them, which
    lets the other columns' multipliers grow. A column that the cuts cover less is preferred. The
    constants minimise sampled tree sizes.
    """
    free_count, H, rows = node.state.free_count, node.matrix, get_relaxation(node)
    weights, coupling = buffers[TEMPORARY], buffers[TEMPORARY + 1]
    for j in range(free_count):
        weights[j] = 1 / H[j, j]
    for offset in range(0, free_count, LANE_COUNT):
        sums = broadcast_scalar(0.0)
        for i in range(free_count):
            entries = load_vector(H[i], offset)
            sums = multiply_add(
                broadcast_scalar(weights[i]), multiply_vectors(entries, entries), sums
            )
        store_vector(coupling, offset, sums)
    for j in range(free_count):
        y = compute_scaled_center(node, j)
        z = node.vectors[PERSPECTIVE_MULTIPLIERS, j] * y
        down_penalty = y * y / rows[DIAGONAL, j]
        factor = 1.0
        if node.state.cut_count:
            z = down_penalty / (down_penalty + node.state.barrier_parameter)
            factor += 0.5 * node.vectors[GROUP_WEIGHTS, j] ** 4
        drop_cost = buffers[DROP_COST, j] / node.state.cardinality_multiplier
        buffers[BRANCHING_SCORE, j] = (
            factor
            * (coupling[j] * weights[j] - 0.7)
            * sqrt((down_penalty + 2.5) * (drop_cost + 2.5))
            * (1 + 2.5 * sqrt(abs(z)))
        )
