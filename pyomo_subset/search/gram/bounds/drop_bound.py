"""The O(m) bound: dropping column j alone raises the RSS by `c_j = a_j^2 / H_jj`."""

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_IN, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.workspace import (
    BORDER,
    DROP_COST,
    NULL_START,
    PRUNED,
    TEMPORARY,
    TIGHTENED,
    UNCHANGED,
    ColumnData,
)


@inlined
def compute_drop_costs(node: Node, costs: ndarray) -> None:
    """Write each free column's drop cost to `costs`, or -1 if other columns span it."""
    for j in range(node.state.free_count):
        costs[j] = node.vectors[BORDER, j] ** 2 / node.matrix[j, j]
    for row in range(NULL_START, NULL_START + node.state.nullity):
        for j in range(node.state.free_count):
            if node.vectors[row, j] != 0:
                costs[j] = -1.0


@inlined
def compute_max_rss_increase(
    node: Node, costs: ndarray, suffix_max_cutoffs: ndarray, rss: float
) -> float:
    """Return the largest increase of `rss` within the cutoffs; negative if `node` is pruned.

    Columns whose `costs` exceed it are required. They increase the minimum size, which lowers the
    cutoff and can make more columns required, so the computation iterates to a fixed point.
    """
    state = node.state
    size = state.min_size
    while size <= state.max_size and suffix_max_cutoffs[size] >= rss:
        max_increase, required_count = suffix_max_cutoffs[size] - rss, 0
        for j in range(state.free_count):
            required_count += costs[j] > max_increase
        if state.fixed_rank + required_count <= size:
            return max_increase
        size = state.fixed_rank + required_count
    return -1.0


@inlined
def apply_drop_bound(
    node: Node,
    data: ColumnData,
    trail: Trail,
    costs: ndarray,
    suffix_max_cutoffs: ndarray,
    rss: float,
) -> int:
    """Fix in the columns whose `costs` exceed the largest RSS increase; return the outcome."""
    max_increase = compute_max_rss_increase(node, costs, suffix_max_cutoffs, rss)
    if max_increase < 0:
        return PRUNED
    outcome = UNCHANGED
    for j in range(node.state.free_count):
        if costs[j] > max_increase:
            fix_term(trail, data.term_of_column[node.columns[j]], FIXED_IN)
            outcome = TIGHTENED
    return outcome


@inlined
def probe_down_branch(
    node: Node, i: int, buffers: ndarray, suffix_max_cutoffs: ndarray, rss: float
) -> bool:
    """Return whether the drop bound prunes the child without column `i`; H is not updated."""
    H, a, costs = node.matrix, node.vectors[BORDER], buffers[TEMPORARY]
    scale = 1 / H[i, i]
    for j in range(node.state.free_count):
        costs[j] = (a[j] - H[i, j] * scale * a[i]) ** 2 / (H[j, j] - H[i, j] ** 2 * scale)
    costs[i] = 0.0
    return (
        compute_max_rss_increase(node, costs, suffix_max_cutoffs, rss + buffers[DROP_COST, i]) < 0
    )
