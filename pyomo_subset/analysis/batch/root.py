"""The root of a batch search: the inverse Gram matrix, the term order and the eigenvalue bounds."""

from math import inf

from numpy import ndarray

from pyomo_subset.analysis.batch.workspace import (
    DIAGONAL,
    EIGENVALUE_BOUNDS,
    INVERSE_DIAGONAL,
    Settings,
    Workspace,
)
from pyomo_subset.analysis.column_layout import assign_column_positions
from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.linalg import (
    add_scaled_row,
    copy_scaled_row,
    factorize_cholesky,
    invert_from_cholesky,
    solve_upper_triangular,
)
from pyomo_subset.runtime.precision import EPSILON
from pyomo_subset.search.common.trail import FREE

_GRAM_ERROR = 8 * EPSILON
# The trial bounds on an eigenvalue are 1 plus a geometric sequence.
_FIRST_EXCESS, _EXCESS_RATIO = 0.05, 1.4
# Far exceeds the relative rounding error of an inverse that is accurate enough to search.
_EIGENVALUE_MARGIN = 1 + 1e-5


@kernel
def invert_grams(grams: ndarray, inverses: ndarray, errors: ndarray, scratch: ndarray) -> None:
    """Write each Gram matrix's backward matrix, and the relative error of any subset's RSS.

    The response is last in both. The trace of the whole Gram matrix's inverse bounds the reciprocal
    of its least eigenvalue, and so the effect of an error in its entries.
    """
    count, factor, inverse, coefficients = grams.shape[1] - 1, scratch[0], scratch[1], scratch[2, 0]
    for index in range(len(grams)):
        _copy_matrix(grams[index], factor)
        errors[index] = inf
        if not factorize_cholesky(factor, count):
            continue
        invert_from_cholesky(factor, count, scratch[2], inverse)
        solve_upper_triangular(factor, count, count, coefficients)
        output, rss, trace, norm = inverses[index], factor[count, count], 0.0, 1.0
        for i in range(count):
            for j in range(i, count):
                output[i, j] = output[j, i] = inverse[i, j]
            output[i, count] = output[count, i] = coefficients[i]
            rss -= factor[i, count] * factor[i, count]
            trace, norm = trace + inverse[i, i], norm + coefficients[i] * coefficients[i]
        output[count, count] = -rss
        errors[index] = _GRAM_ERROR * (trace + norm / max(rss, _GRAM_ERROR))


@inlined
def _copy_matrix(source: ndarray, target: ndarray) -> None:
    for i in range(len(source)):
        for j in range(len(source)):
            target[i, j] = source[i, j]


@subkernel
def create_root(gram: ndarray, inverse: ndarray, settings: Settings, space: Workspace) -> None:
    """Order the columns, and write the root node and its matrices."""
    term_count = len(space.term_order)
    _copy_matrix(inverse, space.pivot_rows)
    _order_terms(space.pivot_rows, settings, space.term_order)
    count = assign_column_positions(
        space.term_order, settings.term_starts, space.columns, space.nodes
    )
    root = space.nodes[term_count]
    root.size, root.min_size, root.max_size = 0, 0, count
    root.forward_slot, root.backward_slot = term_count, term_count + 1
    forward, backward = space.matrices[term_count], space.matrices[term_count + 1]
    for i in range(count + 1):
        for j in range(count + 1):
            forward[i, j] = gram[space.columns[i], space.columns[j]]
            backward[i, j] = inverse[space.columns[i], space.columns[j]]
        space.buffers[DIAGONAL, i] = backward[i, i]
        space.buffers[INVERSE_DIAGONAL, i] = 1 / backward[i, i]
    _bound_eigenvalues(backward, space.pivot_rows, space.buffers[EIGENVALUE_BOUNDS])


@inlined
def _order_terms(matrix: ndarray, settings: Settings, order: ndarray) -> None:
    """Write the `order` of backward elimination, which overwrites the backward `matrix`.

    The leading subsets of the first dive are then good incumbents. Fixed terms come last.
    """
    starts, response = settings.term_starts, len(matrix) - 1
    for index in range(len(order)):
        order[index] = index
    for first in range(len(order)):
        min_index, min_cost = first, inf
        for index in range(first, len(order)):
            term, cost = order[index], 0.0
            for i in range(starts[term], starts[term + 1]):
                cost += matrix[i, response] * matrix[i, response] / matrix[i, i]
            cost /= starts[term + 1] - starts[term]
            if cost < min_cost and settings.root_status[term] == FREE:
                min_index, min_cost = index, cost
        order[first], order[min_index] = order[min_index], order[first]
        for pivot in range(starts[order[first]], starts[order[first] + 1]):
            row, scale = matrix[pivot], -1 / matrix[pivot, pivot]
            for index in range(first, len(order)):
                for i in range(starts[order[index]], starts[order[index] + 1]):
                    if i != pivot:
                        add_scaled_row(matrix[i], scale * row[i], row, response + 1)


@inlined
def _bound_eigenvalues(backward: ndarray, scratch: ndarray, bounds: ndarray) -> None:
    """Write for each m a number b with `b diag(H) >= H` on the positions 1 to m.

    A Cholesky factorization of the difference proves b for all the pivots that it passes.
    """
    count, proved_count, excess = len(backward) - 1, 0, _FIRST_EXCESS
    bounds[0] = 1.0
    while proved_count < count:
        for i in range(count):
            copy_scaled_row(scratch[i], -1.0, backward[i + 1, 1:], count)
            scratch[i, i] *= -excess
        # The trace proves any b above `count`.
        passed_count = count
        if not factorize_cholesky(scratch, count) and excess < count:
            passed_count = 0
            while scratch[passed_count, passed_count] > 0:
                passed_count += 1
        while proved_count < passed_count:
            proved_count += 1
            bounds[proved_count] = (1 + excess) * _EIGENVALUE_MARGIN
        excess *= _EXCESS_RATIO
