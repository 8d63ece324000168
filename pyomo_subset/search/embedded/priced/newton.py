"""Newton steps on the perspective multipliers, with the log barrier `mu log det K`.

For multipliers p, weights s and the cardinality multiplier L, let `K = I - diag(p) H diag(p)` and
`b = p a / sqrt(L) - s`. If K is positive definite, selecting t of m columns increases the RSS by at
least `L (m - b' inv(K) b - t)`. Below, `z = s + inv(K) b` and `V = inv(K) - I`.
"""

from math import inf, log, sqrt

from pyomo_subset.runtime.jit import subkernel
from pyomo_subset.runtime.linalg import factorize_cholesky, solve_upper_triangular
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    mask_tail,
    multiply_vectors,
    store_vector,
)
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.workspace import (
    BORDER,
    DROP_COST,
    GROUP_WEIGHTS,
    PERSPECTIVE_MULTIPLIERS,
    TEMPORARY,
    ScratchSpace,
)

# Buffer indices: z, the relative step, the multipliers after that step, and a temporary.
RELAXED_SELECTION, NEWTON_STEP, TRIAL_MULTIPLIERS, WORK_VECTOR = range(TEMPORARY, TEMPORARY + 4)
# Steps are relative, so a multiplier's magnitude must stay above this, in units of 1 / sqrt(H_jj).
_MIN_PERSPECTIVE_MULTIPLIER = 1e-4


@subkernel
def evaluate_step(node: Node, scratch: ScratchSpace, step_length: float) -> tuple[float, float]:
    """Factorize K after a Newton step of `step_length`; return the dual value and log det K.

    The dual value is `m - b' inv(K) b`, or -inf if K is not positive definite.
    """
    free_count, H, K = node.state.free_count, node.matrix, scratch.matrices[0]
    buffers, trial_multipliers = scratch.buffers, scratch.buffers[TRIAL_MULTIPLIERS]
    for j in range(free_count):
        multiplier = node.vectors[PERSPECTIVE_MULTIPLIERS, j] * (
            1 + step_length * buffers[NEWTON_STEP, j] if step_length else 1.0
        )
        if buffers[DROP_COST, j] < 0:
            multiplier = 0.0
        elif multiplier * multiplier * H[j, j] < _MIN_PERSPECTIVE_MULTIPLIER**2:
            multiplier = _MIN_PERSPECTIVE_MULTIPLIER / sqrt(H[j, j])
        trial_multipliers[j] = multiplier
    scale = 1 / sqrt(node.state.cardinality_multiplier)
    for i in range(free_count):
        for offset in range(i - i % LANE_COUNT, free_count + 1, LANE_COUNT):
            entries = multiply_vectors(
                multiply_vectors(
                    broadcast_scalar(-trial_multipliers[i]), load_vector(trial_multipliers, offset)
                ),
                load_vector(H[i], offset),
            )
            store_vector(K[i], offset, mask_tail(free_count - offset, entries))
        K[i, i] += 1
        K[i, free_count] = (
            trial_multipliers[i] * node.vectors[BORDER, i] * scale - node.vectors[GROUP_WEIGHTS, i]
        )
    if not factorize_cholesky(K, free_count):
        return -inf, 0.0
    dual_value, root_det, log_det = float(free_count), 1.0, 0.0
    for j in range(free_count):
        dual_value -= K[j, free_count] ** 2
        root_det *= K[j, j]
        if root_det < 1e-100:
            root_det, log_det = 1.0, log_det + 2 * log(root_det)
    return dual_value, log_det + 2 * log(root_det)


@subkernel
def compute_newton_direction(node: Node, scratch: ScratchSpace) -> float:
    """Write the relative step to NEWTON_STEP, and return its predicted first-order increase.

    With `u = s - 2z` and `B = z^2 + mu diag(V)`, half the gradient is `s z - B`, and half the
    negated Hessian is `(u u') V + 2 mu V V + diag(B)`; products are elementwise.
    """
    free_count, barrier_parameter, group_weights = (
        node.state.free_count,
        node.state.barrier_parameter,
        node.vectors[GROUP_WEIGHTS],
    )
    inverse, hessian = scratch.matrices[2], scratch.matrices[1]
    z, u = scratch.buffers[RELAXED_SELECTION], scratch.buffers[WORK_VECTOR]
    for j in range(free_count):
        u[j] = group_weights[j] - 2 * z[j]
    for i in range(free_count):
        for offset in range(i - i % LANE_COUNT, free_count + 1, LANE_COUNT):
            v = load_vector(inverse[i], offset)
            weight = add_vectors(
                multiply_vectors(broadcast_scalar(u[i]), load_vector(u, offset)),
                multiply_vectors(broadcast_scalar(2 * barrier_parameter), v),
            )
            store_vector(
                hessian[i], offset, mask_tail(free_count - offset, multiply_vectors(weight, v))
            )
        v_diagonal = inverse[i, i] - 1
        second_moment = z[i] ** 2 + barrier_parameter * v_diagonal
        hessian[i, i] = (
            v_diagonal * (u[i] ** 2 + 2 * barrier_parameter * v_diagonal) + second_moment + 1e-14
        )
        hessian[i, free_count] = group_weights[i] * z[i] - second_moment
    if not factorize_cholesky(hessian, free_count):
        return 0.0
    solve_upper_triangular(hessian, free_count, free_count, scratch.buffers[NEWTON_STEP])
    predicted_increase = 0.0
    for j in range(free_count):
        predicted_increase += 2 * hessian[j, free_count] ** 2
    return predicted_increase
