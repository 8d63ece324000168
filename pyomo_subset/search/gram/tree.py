"""The kernel of the tree search on least-squares nodes."""

from typing import Any

from pyomo_subset.runtime.jit import inlined, simd_kernel
from pyomo_subset.runtime.linalg import copy_scaled_row
from pyomo_subset.search.common.trail import Trail
from pyomo_subset.search.common.tree import Node, NodeStack, create_tree_search
from pyomo_subset.search.gram.bounds.cuts import copy_cuts
from pyomo_subset.search.gram.bounds.relaxation import copy_relaxation, get_relaxation
from pyomo_subset.search.gram.node import process_node
from pyomo_subset.search.gram.workspace import NULL_START


@inlined
def _copy_node(node: Node, stack: NodeStack, slot: int, trail: Trail) -> None:
    free_count = node.state.free_count
    for i in range(free_count):
        stack.columns[slot, i] = node.columns[i]
        copy_scaled_row(stack.matrices[slot, i], 1.0, node.matrix[i], free_count)
    for row in range(NULL_START + node.state.nullity):
        copy_scaled_row(stack.vectors[slot, row], 1.0, node.vectors[row], free_count)
    if node.state.has_relaxation:
        copy_relaxation(stack.matrices[slot][len(node.columns) :], get_relaxation(node), free_count)
    if node.state.cut_count:
        copy_cuts(stack.matrices[slot], node)
    trail.cursor.work_nanoseconds += free_count * (2 + 0.06 * free_count)


_search_tree = create_tree_search(process_node, _copy_node)


@simd_kernel
def search_tree(*arguments: Any) -> int:
    """Run the shared tree search; a kernel is cached by its module, so each loss defines one."""
    return _search_tree(*arguments)
