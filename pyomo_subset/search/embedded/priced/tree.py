"""Depth-first branch and bound on a priced problem, in resumable slices."""

from math import inf, sqrt
from typing import Any

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.linalg import add_scaled_row, copy_scaled_row
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE
from pyomo_subset.search.common.tree import Node
from pyomo_subset.search.embedded.priced.bound import maximize_bound
from pyomo_subset.search.embedded.priced.newton import (
    RELAXED_SELECTION,
    TRIAL_MULTIPLIERS,
    WORK_VECTOR,
)
from pyomo_subset.search.embedded.priced.workspace import (
    COEF,
    SLOPES,
    TRIAL,
    OpenNodes,
)
from pyomo_subset.search.gram.bounds.fixing import compute_branching_scores
from pyomo_subset.search.gram.workspace import BRANCHING_SCORE, DROP_COST, ScratchSpace

# A node is bounded again, without branching, once this share of its free binaries is fixed.
_MIN_FIXED_SHARE = 0.1


@kernel
def search_priced_tree(
    nodes: OpenNodes,
    counters: Any,
    matrix: ndarray,
    vectors: ndarray,
    scratch: ScratchSpace,
    cutoff: float,
    work_limit: float,
    node_limit: float,
) -> bool:
    """Search until no node is open or a limit is reached; return True at a leaf below `cutoff`.

    That leaf is on top of `nodes`. `matrix` and `vectors` are scratch space for the bound.
    """
    while counters.open_count:
        top = counters.open_count - 1
        state = nodes.states[top]
        if max(state.bound, state.value) >= cutoff:
            counters.open_count -= 1
            continue
        if state.free_count == 0:
            return True
        if counters.work_nanoseconds >= work_limit or counters.node_count >= node_limit:
            break
        joint, count = Node(state, matrix, vectors, nodes.binaries[top]), state.free_count
        gap = cutoff - state.value
        bound, step_count = maximize_bound(
            joint, nodes.covariances[top], nodes.vectors[top], scratch, gap
        )
        counters.node_count += 1
        counters.work_nanoseconds += (1 + step_count) * (
            count**2 * (2 + 0.08 * count + 2 * nodes.vectors.shape[2]) + 100 * count
        )
        state.bound = max(state.bound, state.value + bound)
        if bound < gap:
            _score_binaries(nodes, top, joint, scratch)
            binary = _fix_binaries(nodes, top, scratch, gap, gap - bound)
            if state.free_count > (1 - _MIN_FIXED_SHARE) * count:
                _branch_on_binary(nodes, top, binary)
                counters.open_count += 1
    return False


@inlined
def _score_binaries(nodes: OpenNodes, top: int, joint: Node, scratch: ScratchSpace) -> None:
    """Write each binary's DROP_COST and BRANCHING_SCORE.

    The score favours a binary that is coupled to likely ones, and is unlikely itself: dropping it
    lets their multipliers grow, and selecting it costs its price.
    """
    buffers, covariances, vectors = scratch.buffers, nodes.covariances[top], nodes.vectors[top]
    count, selection, coupling = (
        joint.state.free_count,
        vectors[TRIAL, 0],
        buffers[TRIAL_MULTIPLIERS],
    )
    for j in range(count):
        selection[j] = min(abs(buffers[RELAXED_SELECTION, j]) / vectors[SLOPES, 0, j], 1.0)
        buffers[WORK_VECTOR, j] = 0.15 + sqrt(selection[j])
        buffers[DROP_COST, j] = 0.0
        copy_scaled_row(joint.matrix[j], 0.0, covariances[0, j], count)
        for r in range(len(covariances)):
            buffers[DROP_COST, j] += vectors[COEF, r, j] ** 2 / covariances[r, j, j]
            add_scaled_row(joint.matrix[j], 1.0, covariances[r, j], count)
    compute_branching_scores(joint, buffers, buffers[WORK_VECTOR], coupling)
    for j in range(count):
        buffers[BRANCHING_SCORE, j] += 6 * coupling[j]
        buffers[BRANCHING_SCORE, j] /= sqrt(sqrt(0.15 + selection[j]))


@inlined
def _fix_binaries(
    nodes: OpenNodes, top: int, scratch: ScratchSpace, gap: float, slack: float
) -> int:
    """Fix each binary that has a pruned branch; return the best of the others, or -1.

    With `V = inv(K) - I`, dropping j raises the bound by `z_j^2 / V_jj`, and selecting it by
    `(z_j - s_j)^2 / (1 + V_jj)`. The bound is `slack` below the cutoff, and the node's value `gap`.
    """
    buffers, inverse = scratch.buffers, scratch.matrices[2]
    best_binary, best_score = -1, -inf
    # Descending, since a removal moves the last free binary.
    for j in range(nodes.states[top].free_count - 1, -1, -1):
        z, slope = buffers[RELAXED_SELECTION, j], nodes.vectors[top, SLOPES, 0, j]
        status = FREE
        if z**2 / (inverse[j, j] - 1 + 1e-9) > slack or buffers[DROP_COST, j] > gap:
            status = FIXED_IN
        elif (z - slope) ** 2 / inverse[j, j] > slack:
            status = FIXED_OUT
        if status != FREE:
            _fix_binary(nodes, top, j, status)
        elif not buffers[BRANCHING_SCORE, j] <= best_score:
            best_binary, best_score = nodes.binaries[top, j], buffers[BRANCHING_SCORE, j]
    return best_binary


@inlined
def _branch_on_binary(nodes: OpenNodes, top: int, binary: int) -> None:
    """Fix `binary` out at `top`, and in at a copy above it."""
    count, position = nodes.states[top].free_count, 0
    nodes.states[top + 1] = nodes.states[top]
    for j in range(nodes.statuses.shape[1]):
        nodes.statuses[top + 1, j] = nodes.statuses[top, j]
        nodes.binaries[top + 1, j] = nodes.binaries[top, j]
    for r in range(nodes.vectors.shape[2]):
        for row in range(SLOPES + 1):
            copy_scaled_row(nodes.vectors[top + 1, row, r], 1.0, nodes.vectors[top, row, r], count)
        for j in range(count):
            copy_scaled_row(
                nodes.covariances[top + 1, r, j], 1.0, nodes.covariances[top, r, j], count
            )
    while nodes.binaries[top, position] != binary:
        position += 1
    _fix_binary(nodes, top, position, FIXED_OUT)
    _fix_binary(nodes, top + 1, position, FIXED_IN)


@subkernel
def _fix_binary(nodes: OpenNodes, index: int, j: int, status: int) -> None:
    """Fix the free binary at position `j` of node `index`, and move the last one there.

    Dropping it costs `a_j^2 / H_jj`, and eliminates it from a and H.
    """
    state, vectors = nodes.states[index], nodes.vectors[index]
    last = state.free_count - 1
    if status == FIXED_IN:
        state.value += vectors[SLOPES, 0, j] ** 2
    for r in range(vectors.shape[1]):
        H, coef = nodes.covariances[index, r], vectors[COEF, r]
        if status == FIXED_OUT:
            state.value += coef[j] ** 2 / H[j, j]
            add_scaled_row(coef, -coef[j] / H[j, j], H[j], last + 1)
            for i in range(last + 1):
                if i != j:
                    add_scaled_row(H[i], -H[i, j] / H[j, j], H[j], last + 1)
        copy_scaled_row(H[j], 1.0, H[last], last + 1)
        for i in range(last):
            H[i, j] = H[i, last]
        for row in range(SLOPES + 1):
            vectors[row, r, j] = vectors[row, r, last]
    nodes.statuses[index, nodes.binaries[index, j]] = status
    nodes.binaries[index, j] = nodes.binaries[index, last]
    state.free_count = last
