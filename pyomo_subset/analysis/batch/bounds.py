"""Bounds on the RSS of the subsets of each size below a node.

Let E be the root's diagonal of H times an eigenvalue bound, so that E >= H and inv(E) <= G at the
node. Selecting the undecided columns K and dropping the others, D, leaves at least

* forward: the RSS without any of them, less `sum(g_j^2 E_j)` over K;
* backward: the RSS with all of them, plus `sum(a_j^2 / E_j)` over D.

Each is a base RSS less the gains s_j of the selected columns. For any price t, the k largest gains
sum to at most `k t + sum(max(s_j - t, 0))`, with equality at one of the gains. Evaluating that at
every gain needs no sort, and so no unpredictable branch.
"""

from math import inf
from typing import NamedTuple

from numpy import ndarray

from pyomo_subset.analysis.batch.workspace import (
    BACKWARD,
    BEST,
    BEST_BY_SIZE,
    BEST_BY_TERM,
    DIAGONAL,
    EIGENVALUE_BOUNDS,
    EXCESS_SUMS,
    FORWARD,
    GAINS,
    INVERSE_DIAGONAL,
    SCORE,
    Settings,
    Workspace,
)
from pyomo_subset.analysis.objective import SCALE, SHIFT
from pyomo_subset.runtime.jit import inlined
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    clip_negatives,
    load_vector,
    multiply_add,
    store_vector,
    sum_lanes,
)
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE


class _Relaxation(NamedTuple):
    """The scalars of a node's bounds."""

    base_rss: tuple[float, float]  # by form
    single_column_rss: float  # the least RSS with one undecided column
    fixed_size: int  # with the undecided terms that are fixed in
    free_count: int  # of columns


@inlined
def get_max_score(goal: int, values: ndarray, status: ndarray, size: int) -> float:
    """Return the largest score of use in a subset of `size` that completes `status`."""
    if goal != BEST_BY_TERM:
        return values[0 if goal == BEST else size, SCORE]
    max_score = 0.0
    for record in range(len(values)):
        if status[record >> 1] != 1 - (record & 1):
            max_score = max(max_score, values[record, SCORE])
    return max_score


@inlined
def tighten_size_range(
    settings: Settings,
    space: Workspace,
    objective: ndarray,
    values: ndarray,
    status: ndarray,
    level: int,
) -> None:
    """Remove from both ends of a node's range the sizes at which no subset is of use."""
    node, relaxation = space.nodes[level], _compute_gains(space, status, level)
    node.min_size = max(node.min_size, relaxation.fixed_size)
    node.max_size = min(node.max_size, relaxation.fixed_size + relaxation.free_count)
    _sum_excesses(space.buffers, relaxation.free_count)
    max_score, is_lower_end = get_max_score(settings.goal, values, status, 0), True
    while node.min_size <= node.max_size:
        size = node.min_size if is_lower_end else node.max_size
        if settings.goal == BEST_BY_SIZE:
            max_score = values[size, SCORE]
        scale, shift = objective[SCALE, size], objective[SHIFT, size]
        # It is NaN or at most 0 for a size with an infinite penalty.
        max_rss = (max_score * settings.tie_factor - shift) / scale
        is_open = max_rss > (relaxation.single_column_rss if size == node.size + 1 else 0.0)
        is_open = is_open and _can_reach_rss(space.buffers, relaxation, size, max_rss)
        if is_open and settings.goal == BEST_BY_TERM:
            is_open = _can_improve_term(
                settings, space, relaxation, values, status, size, scale, shift
            )
        if not is_open:
            node.min_size += is_lower_end
            node.max_size -= not is_lower_end
        elif is_lower_end and node.min_size < node.max_size:
            is_lower_end = False
        else:
            return


@inlined
def _compute_gains(space: Workspace, status: ndarray, level: int) -> _Relaxation:
    """Write the free columns' GAINS, each the mean over its term, and return the scalars."""
    node, buffers = space.nodes[level], space.buffers
    forward, backward = space.matrices[node.forward_slot], space.matrices[node.backward_slot]
    bound = buffers[EIGENVALUE_BOUNDS, node.column_count]
    forward_rss, backward_rss, max_gain = forward[0, 0], -backward[0, 0], 0.0
    size, count, first, inverse_bound = node.size, 0, 1, 1 / bound
    forward_gain = backward_gain = 0.0
    index = 0
    for i in range(1, node.column_count + 1):
        square = forward[i, 0] * forward[i, 0]
        max_gain = max(max_gain, square / forward[i, i])
        forward_gain += square * buffers[DIAGONAL, i] * bound
        backward_gain += (
            backward[i, 0] * backward[i, 0] * buffers[INVERSE_DIAGONAL, i] * inverse_bound
        )
        if i < space.nodes[index + 1].column_count:
            continue
        term, width = space.term_order[index], i + 1 - first
        if status[term] == FIXED_IN:
            forward_rss, size = forward_rss - forward_gain, size + width
        else:
            backward_rss += backward_gain
        if status[term] == FREE:
            if width > 1:
                forward_gain, backward_gain = forward_gain / width, backward_gain / width
            while first <= i:
                buffers[GAINS + FORWARD, count] = forward_gain
                buffers[GAINS + BACKWARD, count] = backward_gain
                space.free_terms[count] = term
                count, first = count + 1, first + 1
        index, first, forward_gain, backward_gain = index + 1, i + 1, 0.0, 0.0
    return _Relaxation((backward_rss, forward_rss), forward[0, 0] - max_gain, size, count)


@inlined
def _sum_excesses(buffers: ndarray, count: int) -> None:
    """Write `sum(max(s_j - t, 0))` for each of the GAINS as t, also for those in the padding."""
    minus_one = broadcast_scalar(-1.0)
    for form in range(2):
        gains = buffers[GAINS + form]
        for offset in range(0, count, LANE_COUNT):
            prices, sums = load_vector(gains, offset), broadcast_scalar(0.0)
            for j in range(count):
                excess = multiply_add(minus_one, prices, broadcast_scalar(gains[j]))
                sums = add_vectors(sums, clip_negatives(excess))
            store_vector(buffers[EXCESS_SUMS + form], offset, sums)


@inlined
def _can_reach_rss(buffers: ndarray, relaxation: _Relaxation, size: int, max_rss: float) -> bool:
    """Return whether both bounds of `size` are at most `max_rss`."""
    minus_one, violations = broadcast_scalar(-1.0), broadcast_scalar(0.0)
    selected_count = broadcast_scalar(float(size - relaxation.fixed_size))
    for form in range(2):
        required_gain = broadcast_scalar(relaxation.base_rss[form] - max_rss)
        for offset in range(0, relaxation.free_count, LANE_COUNT):
            prices = load_vector(buffers[GAINS + form], offset)
            sums = load_vector(buffers[EXCESS_SUMS + form], offset)
            max_gains = multiply_add(selected_count, prices, sums)
            shortfalls = multiply_add(minus_one, max_gains, required_gain)
            violations = add_vectors(violations, clip_negatives(shortfalls))
    return sum_lanes(violations) == 0


@inlined
def _can_improve_term(
    settings: Settings,
    space: Workspace,
    relaxation: _Relaxation,
    values: ndarray,
    status: ndarray,
    size: int,
    scale: float,
    shift: float,
) -> bool:
    """Return whether a subset of `size` may improve a record of BEST_BY_TERM.

    Forcing a column against a bound's choice adds the distance of its gain from the price.
    """
    backward_rss, backward_price = _compute_bound(space.buffers, relaxation, size, BACKWARD)
    forward_rss, forward_price = _compute_bound(space.buffers, relaxation, size, FORWARD)
    score = max(backward_rss, forward_rss) * scale + shift
    for term in range(len(status)):
        if status[term] != FREE and score < values[2 * term + status[term], SCORE]:
            return True
    for j in range(relaxation.free_count):
        term = space.free_terms[j]
        width = settings.term_starts[term + 1] - settings.term_starts[term]
        backward = width * (space.buffers[GAINS + BACKWARD, j] - backward_price)
        forward = width * (space.buffers[GAINS + FORWARD, j] - forward_price)
        for term_status, sign in ((FIXED_OUT, 1.0), (FIXED_IN, -1.0)):
            rss = max(backward_rss + sign * backward, forward_rss + sign * forward)
            if max(score, rss * scale + shift) < values[2 * term + term_status, SCORE]:
                return True
    return False


@inlined
def _compute_bound(
    buffers: ndarray, relaxation: _Relaxation, size: int, form: int
) -> tuple[float, float]:
    """Return the bound of `form` on the RSS at `size`, and the price that gives it."""
    min_gain, price = inf if relaxation.free_count else 0.0, 0.0
    for j in range(relaxation.free_count):
        gain = buffers[EXCESS_SUMS + form, j]
        gain += (size - relaxation.fixed_size) * buffers[GAINS + form, j]
        if gain < min_gain:
            min_gain, price = gain, buffers[GAINS + form, j]
    return relaxation.base_rss[form] - min_gain, price
