"""A dual bound for dropping any set of free terms at once, from the sum of their dual steps.

Term j has the dual step D_j and the gain g_j of `drop_bound.py`. For lengths t and the indicators z
of the dropped terms, the deviance is at least `deviance + 2 (t z)'g - (t z)'Q(t z)`, where
`Q = D'KD` and K bounds each row's divergence over all z. K takes a pass over the rows, so it is
computed only if the quadratic model predicts that the bound will prune or fix.
"""

from math import inf, sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import compute_dot_product
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.glm.bounds.joint_scores import tune_scores
from pyomo_subset.search.glm.newton import JITTER_PENALTY
from pyomo_subset.search.glm.products import compute_weighted_gram
from pyomo_subset.search.glm.rows import bound_curvatures
from pyomo_subset.search.glm.workspace import (
    BRANCHING_SCORE,
    COUPLING,
    DROP_FRACTION,
    ESTIMATED_SIZE_BOUND,
    JOINT_GAIN,
    JOINT_SCORE,
    KEEP_COST,
    MAX_STEP_LENGTH,
    RESIDUAL,
    SIZE_BOUND,
    SIZE_LIMIT,
    STEP,
    STEP_LENGTH,
    TERM_GAIN,
    WEIGHT,
    WEIGHTED_PAIR,
    WORK_MATRIX,
    WORK_VECTOR,
    GLMData,
    GLMScratch,
)

# A typical ratio of Q to its quadratic model.
_CURVATURE_MARGIN = 1.1


@subkernel
def apply_joint_bound(node: Node, data: GLMData, trail: Trail, scratch: GLMScratch) -> None:
    """Raise SIZE_BOUND, fix terms by their scores, and write each term's BRANCHING_SCORE."""
    state, buffers, count = node.state, scratch.buffers, node.state.free_count
    multiplier = _choose_multiplier(node, scratch)
    _load_quadratic_model(node, data, scratch, multiplier)
    constant, is_proved = scratch.fit.dual_value, False
    trail.cursor.work_nanoseconds += 10 * count * (count + 20)
    while constant > -inf:
        constant += tune_scores(scratch.matrices[WORK_MATRIX], count, buffers, is_proved)
        bounds = buffers[SIZE_BOUND if is_proved else ESTIMATED_SIZE_BOUND]
        for size in range(state.min_size, state.max_size + 1):
            bounds[size] = buffers[SIZE_BOUND, size]
        _raise_size_bounds(node, data, scratch, constant, bounds)
        gap = _compute_lagrangian_gap(node, buffers, bounds, multiplier) - constant
        is_effective = trail.cursor.depth == trail.cursor.base_depth
        for j in range(count):
            difference = buffers[JOINT_SCORE, j] - buffers[KEEP_COST, j]
            if abs(difference) > gap + data.rounding_error:
                is_effective = True
                if is_proved:
                    fix_term(
                        trail, scratch.free_terms[j], FIXED_IN if difference > 0 else FIXED_OUT
                    )
        if is_proved or not is_effective:
            break
        constant, is_proved = _load_proved_model(data, scratch, count), True
        trail.cursor.work_nanoseconds += data.row_count * count * (1 + 0.05 * count)


@inlined
def _choose_multiplier(node: Node, scratch: GLMScratch) -> float:
    """Return the deviance that one unit of size is worth.

    That is the cutoffs' slope over the smaller open sizes, or else half the marginal term's gain.
    """
    state, limits = node.state, scratch.buffers[SIZE_LIMIT]
    middle = min(state.max_size, (state.min_size + state.max_size) // 2 + 1)
    if inf > limits[state.min_size] - limits[middle] > 0:
        return (limits[state.min_size] - limits[middle]) / (middle - state.min_size)
    term = scratch.free_terms[min(max(middle - state.fixed_rank, 1), state.free_count) - 1]
    return 0.5 * max(scratch.buffers[TERM_GAIN, scratch.direction_indices[term]], 0.0)


@inlined
def _load_quadratic_model(
    node: Node, data: GLMData, scratch: GLMScratch, multiplier: float
) -> None:
    """Write the estimate of Q to WORK_MATRIX, and start the tuning of the scores.

    A term's BRANCHING_SCORE grows with its coupling to the others, which weakens this bound.
    """
    count, buffers, Q = node.state.free_count, scratch.buffers, scratch.matrices[WORK_MATRIX]
    indices, inverse_norms = scratch.joint_indices, buffers[WORK_VECTOR]
    scale, coupling = _CURVATURE_MARGIN / scratch.fit.step_scale, scratch.matrices[COUPLING]
    for j in range(count):
        term = scratch.free_terms[j]
        index = indices[j] = scratch.direction_indices[term]
        buffers[JOINT_GAIN, j], buffers[MAX_STEP_LENGTH, j] = buffers[TERM_GAIN, index], inf
        buffers[STEP_LENGTH, j], buffers[DROP_FRACTION, j] = 0.0, 0.5
        buffers[KEEP_COST, j] = multiplier * scratch.term_ranks[term] + data.term_prices[term]
        inverse_norms[j] = 1 / sqrt(scale * abs(coupling[index, index]) + 1e-100)
    for j in range(count):
        total = 0.0
        for k in range(count):
            Q[j, k] = scale * coupling[indices[j], indices[k]]
            total += abs(Q[j, k]) * inverse_norms[k]
        weight = max(buffers[JOINT_GAIN, j], 0.0) + multiplier / 2
        buffers[BRANCHING_SCORE, scratch.free_terms[j]] = weight * total * inverse_norms[j]


@inlined
def _load_proved_model(data: GLMData, scratch: GLMScratch, count: int) -> float:
    """Write a Q that is valid up to MAX_STEP_LENGTH; return the bound at z = 0, or -inf."""
    fit, rows, buffers, indices = scratch.fit, scratch.rows, scratch.buffers, scratch.joint_indices
    lengths, Q = buffers[STEP_LENGTH], scratch.matrices[WORK_MATRIX]
    scale, divergence = bound_curvatures(data, rows, scratch.directions, indices[:count], lengths)
    pair = rows[WEIGHTED_PAIR:]
    compute_weighted_gram(
        scratch.directions, indices, count, data.row_count, rows[WEIGHT], rows[RESIDUAL], pair, Q
    )
    norm = sqrt(compute_dot_product(buffers[STEP], buffers[STEP], fit.dimension))
    for j in range(count):
        step = scratch.drop_steps[indices[j]]
        buffers[JOINT_GAIN, j] -= Q[j, count]
        buffers[MAX_STEP_LENGTH, j] = lengths[j] = scale * lengths[j]
        norm += lengths[j] * sqrt(compute_dot_product(step, step, fit.dimension))
        for k in range(j):
            Q[j, k] = Q[k, j]
    constant = fit.deviance - divergence - JITTER_PENALTY * fit.jitter * norm**2
    return constant if constant > 0 else -inf


@inlined
def _compute_lagrangian_gap(
    node: Node, buffers: ndarray, bounds: ndarray, multiplier: float
) -> float:
    """Return by how much the scores' sum may exceed its least value, at the best open size."""
    state, gap = node.state, -inf
    for size in range(state.min_size, state.max_size + 1):
        if bounds[size] <= buffers[SIZE_LIMIT, size]:
            gap = max(gap, buffers[SIZE_LIMIT, size] + multiplier * (size - state.fixed_rank))
    for j in range(state.free_count):
        gap -= min(buffers[JOINT_SCORE, j], buffers[KEEP_COST, j])
    return gap


@inlined
def _raise_size_bounds(
    node: Node, data: GLMData, scratch: GLMScratch, constant: float, size_bounds: ndarray
) -> None:
    """Raise `size_bounds`: each size keeps the best ratios of score to rank, the last in part."""
    state, buffers, terms = node.state, scratch.buffers, scratch.free_terms
    ratios, bound = buffers[WORK_VECTOR], constant
    for j in range(state.free_count):
        rank, saving = (
            scratch.term_ranks[terms[j]],
            buffers[JOINT_SCORE, j] - data.term_prices[terms[j]],
        )
        bound += buffers[JOINT_SCORE, j] - (max(saving, 0.0) if rank == 0 else 0.0)
        ratios[j] = saving / rank if rank else 0.0
    best = remaining_rank = 0
    ratio = 0.0
    for size in range(state.fixed_rank, state.max_size + 1):
        if size >= state.min_size:
            size_bounds[size] = max(size_bounds[size], bound)
        if remaining_rank == 0:
            for j in range(state.free_count):
                best = j if ratios[j] > ratios[best] else best
            ratio, ratios[best] = max(ratios[best], 0.0), 0.0
            remaining_rank = max(scratch.term_ranks[terms[best]], 1)
        bound, remaining_rank = bound - ratio, remaining_rank - 1
