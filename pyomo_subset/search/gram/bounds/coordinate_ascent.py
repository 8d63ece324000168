"""Greedy coordinate ascent on the perspective multipliers, with the barrier `-mu log det M`.

`relaxation.py` defines the symbols. In addition, `y = c / l`, and `z = p y` is each column's
relaxed selection variable. Gains are in units of the cardinality multiplier `L = l^2`.
"""

from math import sqrt
from typing import Any

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    divide_vectors,
    load_vector,
    mask_tail,
    multiply_add,
    multiply_vectors,
    select_where_greater,
    store_vector,
    sum_lanes,
)
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.bounds.fixing import average_over_groups
from pyomo_subset.search.gram.bounds.relaxation import (
    CENTER,
    CENTER_SLOPE,
    DIAGONAL,
    IS_ACTIVE,
    get_relaxation,
    set_multiplier,
)
from pyomo_subset.search.gram.workspace import (
    GROUP_WEIGHTS,
    PERSPECTIVE_MULTIPLIERS,
    TEMPORARY,
    ScratchSpace,
)

_OVERRELAXATION = 1.5
# Keeps `1 - x^2` positive under rounding.
_MIN_SLACK = 1e-12
# A group's weights are left as they are if their mean squared step is below this.
_MIN_SQUARED_WEIGHT_STEP = 1e-4


@inlined
def compute_scaled_center(node: Node, j: int) -> float:
    """Return y_j."""
    rows = get_relaxation(node)
    return rows[CENTER, j] * (1 / sqrt(node.state.cardinality_multiplier)) - rows[CENTER_SLOPE, j]


@subkernel
def run_coordinate_ascent(
    node: Node, scratch: ScratchSpace, max_steps: int, min_gain: float
) -> int:
    """Step while the predicted gains sum to more than `min_gain`; return the number of steps."""
    for step in range(max_steps):
        j, total_gain = _select_coordinate(node, scratch.buffers)
        if not total_gain > min_gain:
            return step
        maximize_coordinate(node, scratch, j, node.vectors[GROUP_WEIGHTS, j])
    return max_steps


@inlined
def _select_coordinate(node: Node, buffers: ndarray) -> tuple[int, float]:
    """Return the column with the largest predicted gain, and the sum of all columns' gains."""
    free_count, rows = node.state.free_count, get_relaxation(node)
    zero = total = max_gains = best_offsets = broadcast_scalar(0.0)
    inverse_root = broadcast_scalar(1 / sqrt(node.state.cardinality_multiplier))
    for offset in range(0, free_count, LANE_COUNT):
        gains = _predict_gains(node, rows, offset, inverse_root)
        gains = select_where_greater(load_vector(rows[IS_ACTIVE], offset), zero, gains, zero)
        gains = mask_tail(free_count - offset, gains)
        total = add_vectors(total, gains)
        best_offsets = select_where_greater(
            gains, max_gains, broadcast_scalar(float(offset)), best_offsets
        )
        max_gains = select_where_greater(gains, max_gains, gains, max_gains)
    store_vector(buffers[TEMPORARY], 0, max_gains)
    store_vector(buffers[TEMPORARY + 1], 0, best_offsets)
    best_lane, max_gain = 0, 0.0
    for lane in range(LANE_COUNT):
        if buffers[TEMPORARY, lane] > max_gain:
            best_lane, max_gain = lane, buffers[TEMPORARY, lane]
    return int(buffers[TEMPORARY + 1, best_lane]) + best_lane, sum_lanes(total)


@inlined
def _predict_gains(node: Node, rows: ndarray, offset: int, inverse_root: Any) -> Any:
    """Return the gains of single Newton steps, for the SIMD vector of columns at `offset`.

    With `d = diag(M)` and `B = y^2 + mu d`, half the gradient is `s y - p B`, and half the negated
    curvature is `B + d ((s - 2 z)^2 + 2 mu p^2 d)`.
    """
    s, d = load_vector(node.vectors[GROUP_WEIGHTS], offset), load_vector(rows[DIAGONAL], offset)
    minus_one = broadcast_scalar(-1.0)
    minus_p = multiply_vectors(
        minus_one, load_vector(node.vectors[PERSPECTIVE_MULTIPLIERS], offset)
    )
    minus_b = multiply_vectors(minus_one, load_vector(rows[CENTER_SLOPE], offset))
    y = multiply_add(inverse_root, load_vector(rows[CENTER], offset), minus_b)
    variance = multiply_vectors(broadcast_scalar(node.state.barrier_parameter), d)
    B = multiply_add(y, y, variance)
    gradient = multiply_add(minus_p, B, multiply_vectors(s, y))
    minus_2p = add_vectors(minus_p, minus_p)
    u = multiply_add(minus_2p, y, s)
    barrier_term = multiply_vectors(multiply_vectors(minus_2p, minus_p), variance)
    curvature = multiply_add(d, multiply_add(u, u, barrier_term), B)
    return divide_vectors(multiply_vectors(gradient, gradient), curvature)


@subkernel
def maximize_coordinate(node: Node, scratch: ScratchSpace, j: int, weight: float) -> None:
    """Set s_j to `weight`, and p_j to its over-relaxed maximiser."""
    p, s = node.vectors[PERSPECTIVE_MULTIPLIERS, j], node.vectors[GROUP_WEIGHTS, j]
    diagonal = get_relaxation(node)[DIAGONAL, j]
    slack = 1 / (1 + p * p * diagonal)
    r = sqrt(diagonal * slack)
    w = (compute_scaled_center(node, j) + p * s * diagonal) * slack / r
    step = compute_step(weight, w, p * r, node.state.barrier_parameter)
    set_multiplier(node, scratch.matrices, j, step / r, weight)


@inlined
def compute_step(s: float, w: float, previous_x: float, barrier_parameter: float) -> float:
    """Return the over-relaxed maximiser x of `mu log(1 - x^2) - (s - w x)^2 / (1 - x^2)`.

    That is the objective in `x = r p_j`, where r^2 is M_jj and `r w` is y_j, both at p_j = 0. With
    the barrier's `1 - x^2` held at `previous_x`, the stationary point solves a quadratic equation,
    and satisfies |x| < 1.
    """
    barrier = barrier_parameter * max(1 - previous_x * previous_x, _MIN_SLACK)
    root = sqrt(((s - w) ** 2 + barrier) * ((s + w) ** 2 + barrier))
    x = 2 * s * w / (s * s + w * w + barrier + root)
    overrelaxed = x + (_OVERRELAXATION - 1) * (x - previous_x)
    return overrelaxed if 1 - overrelaxed**2 > 0.5 * (1 - x * x) else x


@subkernel
def update_group_weights(node: Node, column_group: ndarray, scratch: ScratchSpace) -> None:
    """Take a damped step of each group's s towards its z, to which the optimal s is parallel."""
    free_count, buffers, rows = node.state.free_count, scratch.buffers, get_relaxation(node)
    p, s = node.vectors[PERSPECTIVE_MULTIPLIERS], node.vectors[GROUP_WEIGHTS]
    z, mean, weights = buffers[TEMPORARY], buffers[TEMPORARY + 1], buffers[TEMPORARY + 2]
    for j in range(free_count):
        z[j] = p[j] * compute_scaled_center(node, j)
        mean[j] = s[j] * z[j]
    average_over_groups(node, column_group, mean, buffers)
    for j in range(free_count):
        curvature = p[j] ** 2 * rows[DIAGONAL, j] + abs(mean[j]) + 1e-9
        weights[j] = s[j] + 0.3 * (z[j] - mean[j] * s[j]) / curvature
        mean[j] = weights[j] ** 2
    average_over_groups(node, column_group, mean, buffers)
    for j in range(free_count):
        weights[j] /= sqrt(mean[j])
        mean[j] = (weights[j] - s[j]) ** 2
    average_over_groups(node, column_group, mean, buffers)
    for j in range(free_count):
        if rows[IS_ACTIVE, j] and mean[j] > _MIN_SQUARED_WEIGHT_STEP:
            set_multiplier(node, scratch.matrices, j, p[j], weights[j])
