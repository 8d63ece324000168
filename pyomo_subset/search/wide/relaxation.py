"""The perspective relaxation of one node on a working set, by block coordinate descent.

With `q(b) = |y - X b|^2 - shift |b|^2` convex and `d = ridge + shift`, the relaxation is

    minimise  q(b) + d sum_t |b_t|^2 / z_t + slope * sum_t cost_t z_t,

over `0 <= z_t <= 1`, with `z_t = 1` for the terms fixed in and the free terms' `sum cost_t z_t`
between `min_cost` and `max_cost`. For any b and any threshold h, with `g = X'(y - X b) + shift b`,
every subset that adds free terms of total cost k has a loss of at least

    q(b) + 2 g'b - (sum_in |g_t|^2 + sum_free max(|g_t|^2 - h^2 cost_t, 0) + h^2 k) / d.

The bound is therefore valid whether or not the descent converges. A term's magnitude is
`|b_t| / sqrt(cost_t)`; at the optimum, `z_t = min(1, d * magnitude / h)`.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE

_MAX_ROUNDS = 40
_SWEEPS_PER_ROUND = 8
# The rounding error of the bound, per squared 1-norm of the response and the slopes.
_BOUND_ERROR = 2e-14


class TermArrays(NamedTuple):
    """A set of terms, and the iterate on their columns."""

    gram: ndarray
    starts: ndarray  # each term's first column, and then the column count
    costs: ndarray
    curvatures: ndarray  # the inverse step lengths: over half of each term's largest curvature
    status: ndarray
    slopes: ndarray
    gradient: ndarray
    steps: ndarray
    magnitudes: ndarray
    squares: ndarray  # |g_t|^2


class NodeParameters(NamedTuple):
    """The scalars of one node's relaxation."""

    tss: float
    diagonal: float
    shift: float
    min_cost: float
    max_cost: float
    slope: float  # the fall of the cutoff per unit of cost
    cutoff: float  # extrapolated to a free cost of 0
    tolerance: float  # on the duality gap, relative to the objective's distance from the cutoff


@kernel
def solve_relaxation(
    terms: TermArrays, active: TermArrays, correlations: ndarray, node: NodeParameters
) -> tuple[float, float, float, float]:
    """Improve `terms.slopes`, using `active` as scratch space.

    Returns:
        The bound at a free cost of 0, the threshold, the objective, and the free terms' cost.
    """
    term_count = len(terms.status)
    active_columns = np.empty(len(correlations), np.int64)
    for term in range(term_count):
        if terms.status[term] == FREE and not 0 < terms.costs[term] <= node.max_cost:
            terms.status[term] = FIXED_OUT
        if terms.status[term] == FIXED_OUT:
            for column in range(terms.starts[term], terms.starts[term + 1]):
                terms.slopes[column] = 0.0
    round_count = 0
    while True:
        base, error = _update_gradient(terms, correlations, node, active_columns)
        threshold = _compute_threshold(terms, term_count, node)[0]
        bound, objective, cost = _compute_bounds(terms, node, base, threshold)
        net_slope = node.slope - threshold**2 / node.diagonal
        gap = objective - bound - min(net_slope * node.min_cost, net_slope * node.max_cost)
        if (
            round_count == _MAX_ROUNDS
            or gap <= node.tolerance * abs(objective - node.cutoff) + error
        ):
            return bound - error, threshold, objective, cost
        round_count += 1
        active_count = _gather_active_terms(terms, active, active_columns, threshold)
        for _ in range(_SWEEPS_PER_ROUND):
            _sweep_terms(active, active_count, node)
        for index in range(active.starts[active_count]):
            terms.slopes[active_columns[index]] = active.slopes[index]


@subkernel
def _sum_squares_by_term(sums: ndarray, values: ndarray, starts: ndarray) -> None:
    has_single_columns = True
    for term in range(len(starts)):
        has_single_columns &= starts[term] == term
    if has_single_columns:
        for term in range(len(sums)):
            sums[term] = values[term] ** 2
        return
    for term in range(len(sums)):
        sums[term] = 0.0
        for column in range(starts[term], starts[term + 1]):
            sums[term] += values[column] ** 2


@inlined
def _add_gram_column(terms: TermArrays, column: int, step: float, column_count: int) -> None:
    row, gradient = terms.gram[column], terms.gradient
    for index in range(column_count):
        gradient[index] -= step * row[index]


@subkernel
def _update_gradient(
    terms: TermArrays, correlations: ndarray, node: NodeParameters, support: ndarray
) -> tuple[float, float]:
    """Recompute g and the norms by term; return `q(b) + 2 g'b` and the bound's rounding error."""
    slopes, gradient, gram = terms.slopes, terms.gradient, terms.gram
    column_count, support_count, base, norm = len(correlations), 0, node.tss, 1.0
    for column in range(column_count):
        gradient[column] = correlations[column] + node.shift * slopes[column]
        support[support_count] = column
        support_count += slopes[column] != 0
    # Four rows at a time need a quarter of the stores.
    for first in range(0, support_count - 3, 4):
        i, j, k, m = support[first], support[first + 1], support[first + 2], support[first + 3]
        a, b, c, d = slopes[i], slopes[j], slopes[k], slopes[m]
        for t in range(column_count):
            gradient[t] -= a * gram[i, t] + b * gram[j, t] + c * gram[k, t] + d * gram[m, t]
    for index in range(support_count - support_count % 4, support_count):
        _add_gram_column(terms, support[index], slopes[support[index]], column_count)
    for column in range(column_count):
        base += slopes[column] * (gradient[column] - correlations[column])
        norm += abs(slopes[column])
    _sum_squares_by_term(terms.squares, gradient, terms.starts)
    _sum_squares_by_term(terms.magnitudes, slopes, terms.starts)
    for term in range(len(terms.status)):
        square = terms.magnitudes[term] * (terms.status[term] == FREE)
        terms.magnitudes[term] = sqrt(square / max(terms.costs[term], 1.0))
    return base, _BOUND_ERROR * norm**2


@subkernel
def _sum_magnitudes(terms: TermArrays, term_count: int, limit: float) -> tuple[float, float]:
    """Return `sum cost_t * magnitude_t` up to the magnitude `limit`, and the cost above it."""
    total = saturated_cost = 0.0
    for term in range(term_count):
        is_saturated = terms.magnitudes[term] > limit * (1 + 1e-12)
        saturated_cost += terms.costs[term] * is_saturated
        total += terms.costs[term] * terms.magnitudes[term] * (not is_saturated)
    return total, saturated_cost


@subkernel
def _solve_for_cost(terms: TermArrays, term_count: int, cost: float) -> float:
    """Return the m at which `sum cost_t min(1, magnitude_t / m)` is `cost`, or 0 if none is."""
    limit, last_saturated_cost = inf, -1.0
    while True:
        total, saturated_cost = _sum_magnitudes(terms, term_count, limit)
        if saturated_cost <= last_saturated_cost or saturated_cost >= cost:
            return limit
        limit, last_saturated_cost = total / (cost - saturated_cost), saturated_cost


@subkernel
def _compute_threshold(
    terms: TermArrays, term_count: int, node: NodeParameters
) -> tuple[float, float, float]:
    """Return the h of the best z for the current slopes, and `_sum_magnitudes` at `h / d`."""
    limit = sqrt(max(node.slope, 0.0) / node.diagonal)
    total, saturated_cost = _sum_magnitudes(terms, term_count, limit)
    cost = saturated_cost + (total / limit if limit > 0 else 0.0)
    if cost >= node.max_cost or cost < node.min_cost:
        limit = _solve_for_cost(terms, term_count, min(max(cost, node.min_cost), node.max_cost))
        total, saturated_cost = _sum_magnitudes(terms, term_count, limit)
    return limit * node.diagonal, total, saturated_cost


@subkernel
def _compute_bounds(
    terms: TermArrays, node: NodeParameters, base: float, threshold: float
) -> tuple[float, float, float]:
    """Return the bound at a free cost of 0, the objective, and the free terms' cost."""
    bound, objective, cost, d = base, base, 0.0, node.diagonal
    for column in range(terms.starts[len(terms.status)]):
        objective -= 2 * terms.slopes[column] * terms.gradient[column]
    for term in range(len(terms.status)):
        excess = terms.squares[term] - threshold**2 * terms.costs[term]
        if terms.status[term] == FIXED_IN:
            bound -= terms.squares[term] / d
            for column in range(terms.starts[term], terms.starts[term + 1]):
                objective += d * terms.slopes[column] ** 2
        elif (excess > 0 or terms.magnitudes[term] > 0) and terms.status[term] == FREE:
            bound -= max(excess, 0.0) / d
            magnitude = terms.magnitudes[term]
            weighted, marginal = terms.costs[term] * magnitude, max(threshold, d * magnitude)
            objective += weighted * marginal
            if magnitude > 0:
                cost += weighted * d / marginal
    cost = max(cost, node.min_cost) if node.slope >= 0 else node.max_cost
    return bound, objective + node.slope * cost, cost


@subkernel
def _gather_active_terms(
    terms: TermArrays, active: TermArrays, active_columns: ndarray, threshold: float
) -> int:
    """Copy the terms that are nonzero or would become so to `active`; return their count."""
    active_count = column_count = 0
    for term in range(len(terms.status)):
        status, cost = terms.status[term], terms.costs[term]
        if status == FIXED_OUT or cost == 0:
            continue
        is_violated = terms.squares[term] > threshold**2 * cost
        if status == FIXED_IN or is_violated or terms.magnitudes[term] > 0:
            active.status[active_count], active.costs[active_count] = status, cost
            active.curvatures[active_count] = terms.curvatures[term]
            active.magnitudes[active_count] = terms.magnitudes[term]
            for column in range(terms.starts[term], terms.starts[term + 1]):
                active_columns[column_count] = column
                column_count += 1
            active_count += 1
            active.starts[active_count] = column_count
    for index in range(column_count):
        column = active_columns[index]
        active.slopes[index], active.gradient[index] = terms.slopes[column], terms.gradient[column]
        source, target = terms.gram[column], active.gram[index]
        for other in range(column_count):
            target[other] = source[np.uint64(active_columns[other])]
    return active_count


@subkernel
def _sweep_terms(terms: TermArrays, term_count: int, node: NodeParameters) -> None:
    """Take a proximal gradient step in each term in turn.

    At a cost limit, h is `d * total / (limit - saturated_cost)`, so it moves with each unsaturated
    magnitude. Solving for both at once prevents the oscillation of alternating updates.
    """
    d, column_count = node.diagonal, terms.starts[term_count]
    threshold, total, saturated_cost = _compute_threshold(terms, term_count, node)
    free_threshold = sqrt(max(node.slope, 0.0) * d)
    max_rate = d / max(node.max_cost - saturated_cost, 1.0)
    min_rate = d / max(node.min_cost - saturated_cost, 1.0)
    for term in range(term_count):
        start, stop = terms.starts[term], terms.starts[term + 1]
        curvature, cost, square = terms.curvatures[term], terms.costs[term], 0.0
        for column in range(start, stop):
            square += (curvature * terms.slopes[column] + terms.gradient[column]) ** 2
        pull = sqrt(square / cost)
        magnitude = pull / (curvature + d)
        if terms.status[term] == FREE:
            is_saturated = d * terms.magnitudes[term] > threshold * (1 + 1e-12)
            total -= cost * terms.magnitudes[term] * (not is_saturated)
            own_cost = cost * (not is_saturated)
            shrunk = min(
                (pull - free_threshold) / curvature,
                (pull - max_rate * total) / (curvature + max_rate * own_cost),
            )
            if node.min_cost > saturated_cost:
                shrunk = max(shrunk, (pull - min_rate * total) / (curvature + min_rate * own_cost))
            magnitude = terms.magnitudes[term] = max(min(magnitude, shrunk), 0.0)
            total += own_cost * magnitude
        factor = magnitude / pull if magnitude > 0 else 0.0
        # The block's new slopes all depend on the old gradient, so they are stored first.
        for column in range(start, stop):
            old_slope = terms.slopes[column]
            terms.slopes[column] = factor * (curvature * old_slope + terms.gradient[column])
            terms.steps[column] = terms.slopes[column] - old_slope
        for column in range(start, stop):
            step = terms.steps[column]
            if step != 0:
                _add_gram_column(terms, column, step, column_count)
                terms.gradient[column] += node.shift * step
