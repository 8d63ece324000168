"""Newton's method on a node's active columns A, which stops as soon as its dual value decides.

Let mu be the means at any coefficients, and W any positive weights. The step d that solves
`A'WA d = A'(y - mu)` gives means `m = mu + W A d` with `A'(y - m) = 0`. If m is within the family's
range, Fenchel duality bounds the least deviance from below by `deviance - 2 KL(m, mu)`.
"""

from math import inf

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.linalg import (
    add_scaled_row,
    clear_row,
    compute_dot_product,
    copy_scaled_row,
    factorize_cholesky,
    solve_upper_triangular,
)
from pyomo_subset.search.common.trail import Trail
from pyomo_subset.search.glm.products import combine_columns, compute_weighted_gram
from pyomo_subset.search.glm.rows import bound_divergence, compute_deviance, compute_weights
from pyomo_subset.search.glm.workspace import (
    COEFFICIENTS,
    HESSIAN,
    PREDICTOR,
    RESIDUAL,
    STEP,
    STEP_DIRECTION,
    TRIAL,
    WEIGHT,
    WEIGHTED_PAIR,
    GLMData,
    GLMScratch,
)

_MAX_ITERATIONS = 60
_MAX_HALVINGS = 40
# Added to the Hessian's diagonal, relative to its largest entry, for directions without weight.
_RELATIVE_JITTER = 1e-13
# The jitter j leaves a dual step d infeasible by `j d`. This many times `j |d|^2` covers that.
JITTER_PENALTY = 100.0
# In units of `GLMData.resolution`: the Newton decrement that is accurate enough for drop bounds,
# and for a leaf; and the most deviance that rows may lose by omission at first.
_NODE_DECREMENT, _LEAF_DECREMENT, _OMITTED_DEVIANCE = 0.4, 1e-4, 0.02
_RELATIVE_DAMPING_VARIANCE = 0.1


@subkernel
def fit_active_columns(
    data: GLMData, scratch: GLMScratch, trail: Trail, cutoff: float, is_leaf: bool
) -> float:
    """Improve COEFFICIENTS, and return a lower bound on the least deviance.

    It stops when the bound exceeds `cutoff`, or when the dual point is accurate enough. It then
    leaves the Cholesky factor in HESSIAN, and that point's step in STEP and STEP_DIRECTION.
    """
    fit, rows, buffers = scratch.fit, scratch.rows, scratch.buffers
    deviance, bound, fit.has_dual_point = _evaluate_start(data, scratch), 0.0, False
    max_omitted = _OMITTED_DEVIANCE * data.resolution / data.observation_count
    tolerance = data.resolution * (_LEAF_DECREMENT if is_leaf else _NODE_DECREMENT)
    total_weight = compute_weights(data, rows, max_omitted, 0.0)[1]
    damping_variance = _RELATIVE_DAMPING_VARIANCE * total_weight / data.total_weight
    is_damped = not is_leaf
    for _ in range(_MAX_ITERATIONS):
        work = data.row_count * (30 + fit.dimension * (1 + 0.05 * fit.dimension))
        trail.cursor.work_nanoseconds += 1000 + work
        fit.iteration_count += 1
        omitted, _, mean_damping = compute_weights(
            data, rows, max_omitted, damping_variance * is_damped
        )
        fit.deviance, fit.step_scale = deviance - omitted - data.rounding_error, 1 / mean_damping
        decrement = _solve_newton_system(data, scratch)
        if not decrement < inf or trail.cursor.is_cancelled:
            break
        step_norm = compute_dot_product(buffers[STEP], buffers[STEP], fit.dimension)
        divergence = bound_divergence(data, rows, rows[STEP_DIRECTION], 0.0)
        divergence += JITTER_PENALTY * fit.jitter * step_norm
        bound = max(bound, fit.deviance - divergence)
        fit.has_dual_point = divergence < tolerance and (is_damped or is_leaf)
        if bound > cutoff or fit.has_dual_point:
            break
        if decrement < tolerance and divergence > 2 * tolerance:
            max_omitted *= 4
        # A damped step may overshoot where only extreme rows have weight.
        if not is_damped or divergence < 2 * decrement + tolerance:
            deviance = _search_line(data, scratch, deviance)
            is_damped = not is_leaf and decrement < 20 * tolerance
        else:
            is_damped = False
    return bound


@inlined
def _evaluate_coefficients(data: GLMData, scratch: GLMScratch, source: int, target: int) -> None:
    """Write the basis times the buffer `source` to the row vector `target`."""
    combine_columns(
        scratch.buffers[source : source + 1],
        scratch.basis,
        scratch.basis_rows,
        scratch.fit.dimension,
        data.row_count,
        scratch.rows[target:],
    )


@subkernel
def _evaluate_start(data: GLMData, scratch: GLMScratch) -> float:
    """Return the deviance at COEFFICIENTS, which are reset if the empty model is better."""
    coefficients = scratch.buffers[COEFFICIENTS]
    _evaluate_coefficients(data, scratch, COEFFICIENTS, PREDICTOR)
    deviance = compute_deviance(data, scratch.rows)
    if deviance <= data.deviance_unit:
        return deviance
    clear_row(coefficients, scratch.fit.dimension)
    coefficients[0] = data.null_intercept
    _evaluate_coefficients(data, scratch, COEFFICIENTS, PREDICTOR)
    return compute_deviance(data, scratch.rows)


@subkernel
def _solve_newton_system(data: GLMData, scratch: GLMScratch) -> float:
    """Write STEP and STEP_DIRECTION, and return the Newton decrement; `inf` on failure."""
    fit, rows, hessian = scratch.fit, scratch.rows, scratch.matrices[HESSIAN]
    compute_weighted_gram(
        scratch.basis,
        scratch.basis_rows,
        fit.dimension,
        data.row_count,
        rows[WEIGHT],
        rows[RESIDUAL],
        rows[WEIGHTED_PAIR:],
        hessian,
    )
    fit.jitter, decrement = 1e-100, 0.0
    for k in range(fit.dimension):
        fit.jitter = max(fit.jitter, _RELATIVE_JITTER * hessian[k, k])
    for k in range(fit.dimension):
        hessian[k, k] += fit.jitter
    if not factorize_cholesky(hessian, fit.dimension):
        return inf
    for k in range(fit.dimension):
        decrement += hessian[k, fit.dimension] ** 2
    solve_upper_triangular(hessian, fit.dimension, fit.dimension, scratch.buffers[STEP])
    _evaluate_coefficients(data, scratch, STEP, STEP_DIRECTION)
    return decrement


@subkernel
def _search_line(data: GLMData, scratch: GLMScratch, deviance: float) -> float:
    """Move COEFFICIENTS along STEP, halving it until `deviance` falls; return the new deviance."""
    buffers, dimension, step_length = scratch.buffers, scratch.fit.dimension, 1.0
    trial_deviance = deviance
    for _ in range(_MAX_HALVINGS):
        copy_scaled_row(buffers[TRIAL], 1.0, buffers[COEFFICIENTS], dimension)
        add_scaled_row(buffers[TRIAL], step_length, buffers[STEP], dimension)
        _evaluate_coefficients(data, scratch, TRIAL, PREDICTOR)
        trial_deviance = compute_deviance(data, scratch.rows)
        if trial_deviance <= deviance + data.rounding_error + _LEAF_DECREMENT * data.resolution:
            break
        step_length /= 2
    copy_scaled_row(buffers[COEFFICIENTS], 1.0, buffers[TRIAL], dimension)
    return trial_deviance
