"""What a traversal does at a leaf."""

from math import exp

from numpy import ndarray

from pyomo_subset.analysis.objective import PENALTY
from pyomo_subset.analysis.tree.bounds import compute_loss
from pyomo_subset.analysis.tree.workspace import (
    ALIASED_WEIGHT,
    SIZE,
    VALUE,
    Records,
    Settings,
    TreeData,
    Workspace,
)
from pyomo_subset.runtime.jit import inlined
from pyomo_subset.search.common.trail import FIXED_IN


@inlined
def add_subset_weight(
    data: TreeData, settings: Settings, space: Workspace, records: Records, status: ndarray
) -> None:
    """Add the leaf's weight to the sums, and record the leaf if it is among the best."""
    leaf = space.nodes[0]
    rss = space.factors[leaf.slot, 0, 0]
    value = compute_loss(settings, rss) + data.objective[PENALTY, leaf.size]
    weight = exp(-0.5 * value)
    space.sums[leaf.depth, 0] -= weight
    records.totals[ALIASED_WEIGHT] += weight * leaf.is_aliased
    record = records.heap[0]
    if value < records.values[record, VALUE]:
        records.values[record, VALUE], records.values[record, SIZE] = value, leaf.size
        for term in range(len(status)):
            records.selected[record, term] = status[term] == FIXED_IN
        _sift_down(records.heap, records.values)


@inlined
def _sift_down(heap: ndarray, values: ndarray) -> None:
    """Restore the order of `heap` after its first record's value has decreased."""
    record, index, child = heap[0], 0, 1
    while child < len(heap):
        if child + 1 < len(heap) and values[heap[child + 1], VALUE] > values[heap[child], VALUE]:
            child += 1
        if values[heap[child], VALUE] <= values[record, VALUE]:
            break
        heap[index], index, child = heap[child], child, 2 * child + 1
    heap[index] = record
