"""A bound on `2 (t z)'g - (t z)'Q(t z)` that is linear in the binaries z, with a score for each.

A positive `Q_jk z_j z_k` is at most a weighted mean of z_j and z_k. For a negative one, `z_j z_k`
is at least a fraction of `z_j + z_k - 1`. Any weights are valid; they follow from a relaxed z.
"""

from math import sqrt

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.search.glm.workspace import (
    DROP_FRACTION,
    JOINT_GAIN,
    JOINT_SCORE,
    KEEP_COST,
    MAX_STEP_LENGTH,
    STEP_LENGTH,
)

_SWEEP_COUNT = 10
# A longer step would raise a term's own score to no effect, and lower the others'.
_MAX_SCORE_RATIO = 1.5


@subkernel
def tune_scores(Q: ndarray, count: int, buffers: ndarray, is_warm: bool) -> float:
    """Improve STEP_LENGTH t and DROP_FRACTION u; write the scores, and return their constant.

    A term is dropped in the bound if its score is below its KEEP_COST, so u moves in
    that direction. t maximises the bound at u, but stops where the score is high enough.
    """
    t, u, gains, keep_costs = (
        buffers[STEP_LENGTH],
        buffers[DROP_FRACTION],
        buffers[JOINT_GAIN],
        buffers[KEEP_COST],
    )
    for sweep in range(_SWEEP_COUNT // (1 + 2 * is_warm)):
        for j in range(count):
            t[j], row = 0.0, Q[j]
            cross, marginal = _compute_cross_terms(row, t, u, count, u[j])
            curvature, slope = row[j] + 1e-100, gains[j] - cross
            length = (gains[j] - marginal) / curvature
            excess = slope**2 - curvature * _MAX_SCORE_RATIO * keep_costs[j]
            if excess > 0 and slope > 0:
                length = min(length, (slope - sqrt(excess)) / curvature)
            t[j] = min(max(length, 0.0), buffers[MAX_STEP_LENGTH, j])
            score = t[j] * (2 * slope - curvature * t[j])
            change = (keep_costs[j] - score) / (keep_costs[j] + abs(score) + 1e-100)
            u[j] = min(max(u[j] + change * 2 / (4 + sweep), 0.02), 1.0)
    constant = 0.0
    for j in range(count):
        length, t[j] = t[j], 0.0
        cross = _compute_cross_terms(Q[j], t, u, count, u[j])[0]
        for k in range(count):
            constant += min(Q[j, k], 0.0) * length * t[k] * _get_joint_fraction(u[j], u[k])
        t[j] = length
        buffers[JOINT_SCORE, j] = length * (2 * (gains[j] - cross) - Q[j, j] * length)
    return constant


@inlined
def _get_joint_fraction(first: float, second: float) -> float:
    """Return the weight of `z_j + z_k - 1` as a lower bound on `z_j z_k`."""
    return min(max(first + second - 0.7, 0.0) * (1 / 0.6), 1.0)


@inlined
def _compute_cross_terms(
    row: ndarray, t: ndarray, u: ndarray, count: int, fraction: float
) -> tuple[float, float]:
    """Return the other terms' share of one term's score, and of its optimal length."""
    cross = marginal = 0.0
    for k in range(count):
        positive, negative = max(row[k], 0.0) * t[k], min(row[k], 0.0) * t[k]
        share = min(max(0.5 + (u[k] - fraction), 0.0), 1.0)
        cross += positive * share + negative * _get_joint_fraction(fraction, u[k])
        marginal += positive * min(fraction, u[k]) + negative * max(fraction + u[k] - 1, 0.0)
    return cross, marginal / fraction
