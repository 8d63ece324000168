"""A node's sizes as ranks, and branching on the circuits among its free terms."""

from math import inf

from pyomo_subset.runtime.jit import subkernel
from pyomo_subset.search.common.propagation import fix_term
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, Trail
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.glm.basis import (
    compute_circuit_weight,
    list_active_columns,
    orthogonalize_columns,
)
from pyomo_subset.search.glm.workspace import (
    DOWN_START,
    IN_CIRCUIT,
    INDEPENDENT,
    START,
    WORK_VECTOR,
    GLMData,
    GLMScratch,
)


@subkernel
def apply_rank_limits(
    node: Node, data: GLMData, trail: Trail, scratch: GLMScratch, classifies_free_terms: bool
) -> None:
    """Clamp the sizes of `node` to its ranks, and fix the terms that those or dominance decide.

    It writes `term_ranks`. Unless `classifies_free_terms`, which may cost more
    than a leaf, every free column of a node with circuits counts as a member of one.
    """
    state, fit, rank, has_circuits = (
        node.state,
        scratch.fit,
        node.state.active_cost,
        node.state.has_circuits,
    )
    if has_circuits:
        fixed_count = list_active_columns(data, trail.status, scratch)
        unclassified_count = 0 if classifies_free_terms else fit.active_count - fixed_count
        fit.active_count -= unclassified_count
        for position in range(fit.active_count, fit.active_count + unclassified_count):
            scratch.column_kinds[position] = IN_CIRCUIT
        state.fixed_rank = orthogonalize_columns(data, scratch, fixed_count) - data.first_columns[0]
        state.has_circuits = fit.dimension < fit.active_count + unclassified_count
        rank = fit.dimension + unclassified_count - data.first_columns[0]
        fit.has_basis = False
        fit.has_dual_point &= classifies_free_terms
        trail.cursor.work_nanoseconds += fit.active_count * fit.dimension * data.rank
    state.min_size, state.max_size = (
        max(state.min_size, state.fixed_rank),
        min(state.max_size, rank),
    )
    for index in range(state.free_count):
        term = scratch.free_terms[index]
        independent_count, circuit_count = data.term_costs[term], 0
        for column in range(data.first_columns[term], data.first_columns[term + 1] * has_circuits):
            kind = scratch.column_kinds[scratch.positions[column]]
            independent_count -= kind != INDEPENDENT
            circuit_count += kind == IN_CIRCUIT
        scratch.term_ranks[term] = independent_count
        adds_no_rank = independent_count + circuit_count == 0 or state.max_size == state.fixed_rank
        is_too_large = state.fixed_rank + independent_count > state.max_size
        if is_too_large or (adds_no_rank and data.is_droppable[term]):
            fix_term(trail, term, FIXED_OUT)
        elif rank - independent_count < state.min_size:
            fix_term(trail, term, FIXED_IN)


@subkernel
def select_circuit_term(node: Node, data: GLMData, scratch: GLMScratch) -> int:
    """Return the likeliest term to be dropped from the longest circuit; -1 if there is none.

    Its elimination along the circuit leaves the least 1-norm of coefficients, which are written
    to DOWN_START.
    """
    count, columns, kinds = scratch.fit.active_count, scratch.active_columns, scratch.column_kinds
    spanned, max_length = -1, 0
    for position in range(count):
        if scratch.is_spanned[position] and kinds[position] == IN_CIRCUIT:
            length = 0
            for other in range(position):
                length += (
                    kinds[other] == IN_CIRCUIT
                    and compute_circuit_weight(scratch, position, other) != 0
                )
            if length > max_length:
                spanned, max_length = position, length
    if spanned < 0:
        return -1
    null_vector, start = scratch.buffers[WORK_VECTOR], node.vectors[START]
    for position in range(count):
        null_vector[position] = compute_circuit_weight(scratch, spanned, position) - (
            position == spanned
        )
    best_column, best_step, min_norm = columns[spanned], 0.0, inf
    for position in range(count):
        if null_vector[position] and kinds[position] == IN_CIRCUIT:
            norm, step = 0.0, start[columns[position]] / null_vector[position]
            for other in range(count):
                norm += abs(start[columns[other]] - step * null_vector[other]) * (
                    kinds[other] == IN_CIRCUIT
                )
            if norm < min_norm:
                best_column, best_step, min_norm = columns[position], step, norm
    for position in range(count):
        column = columns[position]
        node.vectors[DOWN_START, column] = start[column] - best_step * null_vector[position]
    node.state.branching_term = data.term_of_column[best_column]
    return node.state.branching_term
