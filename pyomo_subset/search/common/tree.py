"""Depth-first branch and bound over the terms, in resumable slices, for any kind of node."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined
from pyomo_subset.search.common.propagation import fix_term, undo_fixings
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, ConstraintTable, Cutoffs, Trail

# The results of processing a node, other than a branching term.
NODE_PRUNED, NODE_MODIFIED, NODE_LEAF = -1, -2, -3
TREE_EXHAUSTED, WORK_LIMIT_REACHED, LEAF_FOUND = -1, -2, -3

BRANCH_DTYPE = np.dtype(
    [("trail_length", np.int64), ("term", np.int64), ("sibling_status", np.int64)], align=True
)


class NodeStack(NamedTuple):
    """The path from the root. Arrays are stored in a ring buffer, which bounds their memory.

    A state has the fields `min_size`, `max_size`, `is_up_branch_first` and `free_count`, which is
    -1 if the node's slot does not hold its arrays.
    """

    states: ndarray
    branches: ndarray
    slot_depths: ndarray  # the depth whose arrays each slot holds
    matrices: ndarray
    vectors: ndarray  # by slot, the rows of `Node.vectors`
    columns: ndarray
    rss_lower_bounds: ndarray  # by size, over all open nodes of this stack


class Node(NamedTuple):
    """A view of one depth of the NodeStack."""

    state: Any
    matrix: ndarray
    vectors: ndarray
    columns: ndarray


def create_tree_search(process_node: Any, copy_node: Any) -> Any:
    """Return the tree search over the nodes of one loss, for that loss's kernel to call.

    `copy_node(node, stack, slot, trail)` copies the arrays of `node` to its child's slot.
    """

    @inlined
    def search_tree(
        data: Any,
        constraint_table: ConstraintTable,
        cutoffs: Cutoffs,
        trail: Trail,
        stack: NodeStack,
        scratch: Any,
        work_limit: float,
        node_limit: int,
        pending_term: int,
    ) -> int:
        """Search until TREE_EXHAUSTED, LEAF_FOUND, or WORK_LIMIT_REACHED at `work_limit`.

        After LEAF_FOUND, `trail` holds a subset that may satisfy `cutoffs`; the next call continues
        past it. If a branching would take the node count past `node_limit`, its term is returned
        instead; the next call resumes with it as `pending_term`, which is otherwise negative.
        """
        cursor = trail.cursor
        while cursor.work_nanoseconds < work_limit and not cursor.is_cancelled:
            slot, state = _get_slot(stack, cursor.depth), stack.states[cursor.depth]
            node = Node(state, stack.matrices[slot], stack.vectors[slot], stack.columns[slot])
            term, pending_term = pending_term, -1
            if term < 0:
                term = process_node(
                    node, data, constraint_table, cutoffs, trail, scratch, stack.rss_lower_bounds
                )
            if term >= 0:
                if cursor.node_count + 2 > node_limit:
                    return term
                _push_child(stack, trail, term)
                copy_node(node, stack, _get_slot(stack, cursor.depth), trail)
            elif term == NODE_LEAF:
                state.max_size = -1
                return LEAF_FOUND
            elif term != NODE_MODIFIED:
                if cursor.depth == cursor.base_depth:
                    return TREE_EXHAUSTED
                _backtrack_to_sibling(stack, trail)
        return WORK_LIMIT_REACHED

    return search_tree


@inlined
def _get_slot(stack: NodeStack, depth: int) -> int:
    return depth & (len(stack.slot_depths) - 1)


@inlined
def _push_child(stack: NodeStack, trail: Trail, term: int) -> None:
    """Push a copy of the current state with `term` fixed; its sibling stays pending."""
    cursor = trail.cursor
    branch = stack.branches[cursor.depth]
    status = FIXED_IN if stack.states[cursor.depth].is_up_branch_first else FIXED_OUT
    branch.trail_length, branch.term, branch.sibling_status = cursor.fixed_count, term, 1 - status
    stack.states[cursor.depth + 1] = stack.states[cursor.depth]
    cursor.depth += 1
    stack.slot_depths[_get_slot(stack, cursor.depth)] = cursor.depth
    cursor.node_count += 2
    fix_term(trail, term, status)


@inlined
def _backtrack_to_sibling(stack: NodeStack, trail: Trail) -> None:
    """Pop the current node from `stack`, and continue with its pending sibling."""
    trail.cursor.depth -= 1
    depth = trail.cursor.depth
    slot, branch = _get_slot(stack, depth), stack.branches[depth]
    if stack.slot_depths[slot] != depth:
        stack.slot_depths[slot] = depth
        stack.states[depth].free_count = -1
    undo_fixings(trail, branch.trail_length)
    fix_term(trail, branch.term, branch.sibling_status)
