"""Nodes with linearly dependent free columns: redundancy removal, and branching on circuits."""

from math import inf

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_OUT, FREE, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.gram.updates import MIN_NULL_PIVOT, delete_column, delete_null_vector
from pyomo_subset.search.gram.workspace import (
    BORDER,
    DROPPABLE,
    EXCHANGEABLE,
    NULL_START,
    TIGHTENED,
    UNCHANGED,
    ColumnData,
)


@subkernel
def remove_redundant_columns(node: Node, data: ColumnData, trail: Trail) -> int:
    """Remove each column that the fixed-in ones span, and the later of two parallel columns.

    Return TIGHTENED or UNCHANGED. If a constraint may require a spanned column's term, the column
    is deleted from `node` and the term stays free.
    """
    outcome = UNCHANGED
    for row in range(NULL_START + node.state.nullity - 1, NULL_START - 1, -1):
        member_count, member, last_term, reduction, is_reliable = (
            0,
            0,
            0,
            EXCHANGEABLE,
            not node.state.is_ill_conditioned,
        )
        for j in range(node.state.free_count):
            if node.vectors[row, j] != 0:
                member_count, member = member_count + 1, j
                last_term = max(last_term, data.term_of_column[node.columns[j]])
                reduction = min(
                    reduction, data.term_reductions[data.term_of_column[node.columns[j]]]
                )
                is_reliable &= MIN_NULL_PIVOT < abs(node.vectors[row, j]) < 1 / MIN_NULL_PIVOT
        if not is_reliable or member_count > 2:
            continue
        if reduction == EXCHANGEABLE or (
            member_count == 1 and is_droppable_column(data, last_term)
        ):
            fix_term(trail, last_term, FIXED_OUT)
            outcome = TIGHTENED
        elif member_count == 1:
            delete_null_vector(node, row)
            delete_column(node, member)
            outcome = TIGHTENED
    return outcome


@inlined
def is_droppable_column(data: ColumnData, term: int) -> bool:
    """Return whether `term` is a single column that no constraint requires."""
    return data.term_costs[term] == 1 and data.term_reductions[term] >= DROPPABLE


@subkernel
def fix_out_spanned_terms(data: ColumnData, trail: Trail) -> bool:
    """At a node without free columns, fix out the droppable terms; return whether any was."""
    is_tightened = False
    for term in range(len(trail.status)):
        if trail.status[term] == FREE and data.term_reductions[term] >= DROPPABLE:
            is_tightened = fix_term(trail, term, FIXED_OUT)
    return is_tightened


@subkernel
def fix_out_rank_increasing_terms(node: Node, data: ColumnData, trail: Trail) -> bool:
    """At the maximum size, fix out terms that add rank or are droppable; return whether any was."""
    state, is_tightened = node.state, False
    for j in range(state.free_count):
        may_be_spanned = data.span_tolerance > 0 and state.is_forward and node.matrix[j, j] <= 0
        for row in range(NULL_START, NULL_START + state.nullity):
            may_be_spanned |= node.vectors[row, j] != 0 or state.is_ill_conditioned
        term = data.term_of_column[node.columns[j]]
        if not may_be_spanned or data.term_reductions[term] >= DROPPABLE:
            is_tightened = fix_term(trail, term, FIXED_OUT)
    return is_tightened


@subkernel
def select_circuit_column(node: Node) -> int:
    """Return the branching column: the likeliest to be dropped from the longest circuit."""
    free_count = node.state.free_count
    longest_row, max_member_count = NULL_START, 0
    for row in range(NULL_START, NULL_START + node.state.nullity):
        member_count = 0
        for j in range(free_count):
            member_count += node.vectors[row, j] != 0
        if member_count > max_member_count:
            longest_row, max_member_count = row, member_count
    return _find_min_norm_column(node.vectors[longest_row], node.vectors[BORDER], free_count)


@inlined
def _find_min_norm_column(null_vector: ndarray, a: ndarray, free_count: int) -> int:
    """Return the column whose elimination along `null_vector` minimises the 1-norm of `a`."""
    best_column, min_norm = 0, inf
    for j in range(free_count):
        if null_vector[j] != 0:
            norm, step = 0.0, a[j] / null_vector[j]
            for i in range(free_count):
                norm += abs(a[i] - step * null_vector[i])
            if norm < min_norm:
                best_column, min_norm = j, norm
    return best_column
