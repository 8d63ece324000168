"""The perspective bound of a priced node, as defined in `relaxation/multipliers.py`.

The rows p of P, one for each regression, give `K = I - sum(p p' * H)` and `b = sum(p a) - s`. That
is the bound of one regression with unit multipliers, whose Newton step rescales each binary's
multipliers. A Jacobi step rotates them, at a fraction of the cost of a joint Newton step.
"""

from math import inf, sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import (
    copy_scaled_row,
    invert_from_cholesky,
    solve_upper_triangular,
)
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    mask_tail,
    multiply_vectors,
    store_vector,
    sum_lanes,
)
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.embedded.priced.newton import (
    NEWTON_STEP,
    RELAXED_SELECTION,
    compute_newton_direction,
    evaluate_step,
)
from pyomo_subset.search.embedded.priced.workspace import COEF, MULTIPLIERS, SLOPES, STEP, TRIAL
from pyomo_subset.search.gram.workspace import BORDER, GROUP_WEIGHTS, ScratchSpace

_COLD_START_STEPS, _WARM_START_STEPS, _MAX_BACKTRACKS = 20, 2, 8
# The final barrier parameter times the number of binaries.
_MIN_BARRIER = 1.1


@subkernel
def maximize_bound(
    joint: Node, covariances: ndarray, vectors: ndarray, scratch: ScratchSpace, gap: float
) -> tuple[float, int]:
    """Raise the bound towards `gap`; return it, and the number of steps.

    Below `gap`, it leaves inv(K) in the last scratch matrix, and `s + inv(K) b` in the buffers.
    """
    state, count = joint.state, joint.state.free_count
    copy_scaled_row(joint.vectors[GROUP_WEIGHTS], 1.0, vectors[SLOPES, 0], count)
    min_barrier = min(_MIN_BARRIER / count, 0.07)
    state.barrier_parameter = max(state.barrier_parameter, min_barrier)
    max_steps = (
        _COLD_START_STEPS if state.barrier_parameter > 2 * min_barrier else _WARM_START_STEPS
    )
    value, log_det = _evaluate_trial(joint, covariances, vectors, scratch, 1.0, 0.0)
    scale = 1.0
    while value == -inf and scale > 0:
        scale = 0.9 * scale**2
        value, log_det = _evaluate_trial(joint, covariances, vectors, scratch, scale, 0.0)
    step = 0
    while -inf < value < gap:
        _accept_trial(vectors, scratch, count)
        if step == max_steps:
            break
        barrier = state.barrier_parameter
        increase = compute_newton_direction(joint, scratch)
        increase += _compute_step(count, barrier, covariances, vectors, scratch)
        if step and barrier <= 2 * min_barrier and increase < max(0.2 * (gap - value), 0.02):
            break
        step += 1
        merit, length = value + barrier * log_det, min(1.0, 3 * sqrt(barrier / increase))
        for _ in range(_MAX_BACKTRACKS):
            trial = _evaluate_trial(joint, covariances, vectors, scratch, 1.0, length)
            if trial[0] + barrier * trial[1] > merit + 0.1 * length * increase:
                break
            length /= 2
        else:
            break
        value, log_det = trial
        if increase < 4 * barrier or step % 6 == 0:
            state.barrier_parameter = max(0.3 * barrier, min_barrier)
    return value, step


@subkernel
def _evaluate_trial(
    joint: Node,
    covariances: ndarray,
    vectors: ndarray,
    scratch: ScratchSpace,
    scale: float,
    length: float,
) -> tuple[float, float]:
    """Factorize K at `scale * P + length * STEP`; return the bound, or -inf, and log det K."""
    count, trial, total_price = joint.state.free_count, vectors[TRIAL], 0.0
    for j in range(count):
        total_price += vectors[SLOPES, 0, j] ** 2
        joint.vectors[BORDER, j] = 0.0
    for r in range(len(covariances)):
        for j in range(count):
            trial[r, j] = scale * vectors[MULTIPLIERS, r, j] + (
                length * vectors[STEP, r, j] if length else 0.0
            )
            joint.vectors[BORDER, j] += trial[r, j] * vectors[COEF, r, j]
    for i in range(count):
        for offset in range(i - i % LANE_COUNT, count, LANE_COUNT):
            sums = broadcast_scalar(0.0)
            for r in range(len(covariances)):
                weights = multiply_vectors(
                    broadcast_scalar(trial[r, i]), load_vector(trial[r], offset)
                )
                sums = add_vectors(
                    sums, multiply_vectors(weights, load_vector(covariances[r, i], offset))
                )
            store_vector(joint.matrix[i], offset, sums)
    value, log_det = evaluate_step(joint, scratch, 0.0)
    return value - count + total_price, log_det


@inlined
def _accept_trial(vectors: ndarray, scratch: ScratchSpace, count: int) -> None:
    """Make the trial multipliers current, and compute inv(K) and `z = s + inv(K) b`."""
    factor, inverse, z = (
        scratch.matrices[0],
        scratch.matrices[2],
        scratch.buffers[RELAXED_SELECTION],
    )
    for r in range(vectors.shape[1]):
        copy_scaled_row(vectors[MULTIPLIERS, r], 1.0, vectors[TRIAL, r], count)
    solve_upper_triangular(factor, count, count, z)
    invert_from_cholesky(factor, count, scratch.matrices[1], inverse)
    for j in range(count):
        z[j] += vectors[SLOPES, 0, j]


@subkernel
def _compute_step(
    count: int, barrier: float, covariances: ndarray, vectors: ndarray, scratch: ScratchSpace
) -> float:
    """Write the rescaling plus the rotation to STEP; return the rotation's predicted increase."""
    P, step, inverse = vectors[MULTIPLIERS], vectors[STEP], scratch.matrices[2]
    regression_count, shift, increase = len(covariances), vectors[TRIAL, 0], 0.0
    for j in range(count):
        shift[j] = scratch.buffers[RELAXED_SELECTION, j] - vectors[SLOPES, 0, j]
    if regression_count > 1:
        _compute_gradient(count, barrier, covariances, vectors, shift, scratch)
    for j in range(count):
        norm, radial, variance = 1e-300, 0.0, 0.0
        for r in range(regression_count):
            norm += P[r, j] ** 2
            radial += P[r, j] * step[r, j]
            variance = max(variance, covariances[r, j, j])
        # An estimate of the diagonal of the Hessian, across the direction of the multipliers.
        curvature = (
            variance * (shift[j] ** 2 + barrier * inverse[j, j]) * (0.8 + 0.1 * inverse[j, j])
        )
        for r in range(regression_count):
            gradient = step[r, j] - radial / norm * P[r, j] if regression_count > 1 else 0.0
            increase += 2 * gradient**2 / curvature
            step[r, j] = scratch.buffers[NEWTON_STEP, j] * P[r, j] + gradient / curvature
    return increase


@inlined
def _compute_gradient(
    count: int,
    barrier: float,
    covariances: ndarray,
    vectors: ndarray,
    shift: ndarray,
    scratch: ScratchSpace,
) -> None:
    """Write half the gradient, `-t a - ((t t' + barrier inv(K)) * H) p`, to STEP; t is `shift`."""
    inverse, weights = scratch.matrices[2], scratch.residuals[0]
    for j in range(count):
        for i in range(j):
            inverse[j, i] = inverse[i, j]
        for offset in range(0, count, LANE_COUNT):
            moments = multiply_vectors(broadcast_scalar(shift[j]), load_vector(shift, offset))
            spread = multiply_vectors(broadcast_scalar(barrier), load_vector(inverse[j], offset))
            store_vector(weights, offset, add_vectors(moments, spread))
        for r in range(len(covariances)):
            sums = broadcast_scalar(0.0)
            for offset in range(0, count, LANE_COUNT):
                products = multiply_vectors(
                    load_vector(covariances[r, j], offset),
                    load_vector(vectors[MULTIPLIERS, r], offset),
                )
                products = multiply_vectors(products, load_vector(weights, offset))
                sums = add_vectors(sums, mask_tail(count - offset, products))
            vectors[STEP, r, j] = -shift[j] * vectors[COEF, r, j] - sum_lanes(sums)
