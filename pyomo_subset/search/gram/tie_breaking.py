"""Pruning at sizes where the incumbent's RSS is minimal, so that only tie-breaking remains."""

from numpy import ndarray

from pyomo_subset.runtime.jit import subkernel
from pyomo_subset.search.common.trail import FIXED_IN, FREE, Cutoffs
from pyomo_subset.search.common.tree import Node


@subkernel
def prune_tied_sizes(node: Node, status: ndarray, term_costs: ndarray, cutoffs: Cutoffs) -> bool:
    """Prune the extreme sizes that an incumbent dominates; return whether only ties remain."""
    state = node.state
    while state.min_size <= state.max_size and _is_size_dominated(
        status, term_costs, state.fixed_rank, state.max_size, cutoffs
    ):
        state.max_size -= 1
    while state.min_size <= state.max_size and _is_size_dominated(
        status, term_costs, state.fixed_rank, state.min_size, cutoffs
    ):
        state.min_size += 1
    for size in range(state.min_size, state.max_size + 1):
        if cutoffs.tie_indices[size] < 0 and cutoffs.max_rss[size] >= 0:
            return False
    return True


@subkernel
def _is_size_dominated(
    status: ndarray, term_costs: ndarray, fixed_rank: int, size: int, cutoffs: Cutoffs
) -> bool:
    """Return whether the tied incumbent of `size` precedes every completion of `status`."""
    if cutoffs.tie_indices[size] < 0:
        return cutoffs.max_rss[size] < 0
    incumbent, remaining_size = (
        cutoffs.tied_incumbents[cutoffs.tie_indices[size]],
        size - fixed_rank,
    )
    for term in range(len(status)):
        if term_costs[term]:
            is_selected = status[term] == FIXED_IN
            if status[term] == FREE and term_costs[term] <= remaining_size:
                is_selected, remaining_size = True, remaining_size - term_costs[term]
            if is_selected != incumbent[term]:
                return not is_selected
    return False
