"""Bounds on the best score and on the total weight of the subsets below a node.

Let a be the coefficients of the fit with all undecided terms, and H their inverse Gram matrix.
Dropping the columns D raises the RSS by `a_D' inv(H_DD) a_D`. H only shrinks as columns are
dropped, so if `diag(1/c) - H` is positive semidefinite at the root, that is at least
`sum(c_j a_j^2)` over D at every node. c is `TreeData.curvatures`.
"""

from math import exp, inf, log

from numpy import ndarray

from pyomo_subset.analysis.objective import MIN_PENALTY, SCALE, SHIFT, WEIGHT_RATIO
from pyomo_subset.analysis.tree.factor import compute_selected_rss
from pyomo_subset.analysis.tree.workspace import (
    BY_SIZE,
    TERM_INCREASE,
    Settings,
    TreeData,
    Workspace,
)
from pyomo_subset.runtime.jit import inlined
from pyomo_subset.runtime.linalg import sort_values
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE

# Exceeds whatever underflows in a sum of products of numbers up to 1.
_UNDERFLOW_BOUND = 1e-290


@inlined
def compute_loss(settings: Settings, rss: float) -> float:
    """Return the criterion without its penalty, up to a constant."""
    return rss / settings.variance if settings.variance else settings.row_count * log(rss)


@inlined
def compute_term_increases(data: TreeData, space: Workspace, level: int) -> None:
    """Write each undecided term's share of the bound on the RSS increase to its buffer."""
    coefficients = space.coefficients[space.nodes[level].slot]
    for index in range(level):
        increase = 0.0
        for i in range(space.nodes[index].column_count, space.nodes[index + 1].column_count):
            increase += data.curvatures[space.columns[i + 1]] * coefficients[i + 1] ** 2
        space.buffers[TERM_INCREASE, index] = increase


@inlined
def can_reach_max_score(
    data: TreeData, settings: Settings, space: Workspace, status: ndarray, level: int
) -> bool:
    """Return whether a subset below a node may have a score below `settings.max_score`.

    Each size takes the cheapest way to drop that many columns, with terms made divisible.
    """
    node, increases = space.nodes[level], space.buffers[BY_SIZE]
    rss, size, count = _sort_column_increases(data, space, status, level)
    for index in range(count + 1):
        if size == node.size and data.is_additive:
            rss = compute_selected_rss(space.factors[node.slot], node.column_count)
        if rss * data.objective[SCALE, size] + data.objective[SHIFT, size] < settings.max_score:
            return True
        rss, size = rss + increases[index], size - 1
    return False


@inlined
def _sort_column_increases(
    data: TreeData, space: Workspace, status: ndarray, level: int
) -> tuple[float, int, int]:
    """Sort the free columns' increases; return the RSS and size with them all, and their count."""
    node, increases, count = space.nodes[level], space.buffers[BY_SIZE], 0
    rss, size = space.factors[node.slot, 0, 0], node.size
    for index in range(level):
        term, increase = data.term_order[index], space.buffers[TERM_INCREASE, index]
        if status[term] == FIXED_OUT:
            rss += increase
            continue
        size += data.min_costs[term]
        for _ in range(data.min_costs[term] if status[term] == FREE else 0):
            increases[count] = increase / data.min_costs[term]
            count += 1
    sort_values(increases, count)
    return rss, size, count


@inlined
def compute_weight_bound(
    data: TreeData, settings: Settings, space: Workspace, status: ndarray, level: int
) -> float:
    """Return an upper bound on the sum of `exp(-criterion/2)` over the subsets below a node.

    The loss is concave in the RSS, so it lies above its chord. Dropping a term then multiplies the
    weight by at most a constant q. The coefficients of the product of `q + x^cost` over the terms
    sum those factors by size, which leaves only the penalties.
    """
    node, by_size = space.nodes[level], space.buffers[BY_SIZE]
    min_penalty = data.objective[MIN_PENALTY, node.size]
    if min_penalty == inf:
        return 0.0
    rss, total_increase = space.factors[node.slot, 0, 0], 0.0
    for index in range(level):
        total_increase += space.buffers[TERM_INCREASE, index]
    loss = compute_loss(settings, rss)
    slope = (compute_loss(settings, rss + total_increase) - loss) / (total_increase + 1e-14 * rss)
    by_size[0], degree = 1.0, 0
    for index in range(level):
        term = data.term_order[index]
        cost, increase = data.min_costs[term], space.buffers[TERM_INCREASE, index]
        drop_factor = 0.0 if status[term] == FIXED_IN else exp(-0.5 * slope * increase)
        keep_factor = 0.0 if status[term] == FIXED_OUT else 1.0
        for power in range(degree + cost, -1, -1):
            dropped = by_size[power] if power <= degree else 0.0
            kept = by_size[power - cost] if power >= cost else 0.0
            by_size[power] = drop_factor * dropped + keep_factor * kept
        degree += cost
    total = 0.0
    for power in range(degree, -1, -1):
        total = by_size[power] + data.objective[WEIGHT_RATIO, node.size + power] * total
    return exp(log(total + _UNDERFLOW_BOUND) - 0.5 * (loss + min_penalty))
