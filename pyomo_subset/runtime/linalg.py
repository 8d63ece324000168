"""Linear algebra on small padded matrices, where a call into LAPACK would cost more than the work.

A routine that writes `length` entries of a row may overwrite the padding after them.
"""

from math import sqrt
from typing import Any

from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    mask_tail,
    multiply_vectors,
    store_vector,
    sum_lanes,
)


@inlined
def compute_dot_product(x: ndarray, y: ndarray, length: int) -> float:
    """Return the inner product of the first `length` entries of `x` and `y`."""
    sums = broadcast_scalar(0.0)
    for offset in range(0, length, LANE_COUNT):
        sums = add_vectors(
            sums,
            mask_tail(
                length - offset, multiply_vectors(load_vector(x, offset), load_vector(y, offset))
            ),
        )
    return sum_lanes(sums)


@inlined
def add_scaled_row(row: ndarray, factor: float, source: ndarray, length: int) -> None:
    """Add `factor * source` to the first `length` entries of `row`."""
    for offset in range(0, length, LANE_COUNT):
        updated = add_vectors(
            load_vector(row, offset),
            multiply_vectors(broadcast_scalar(factor), load_vector(source, offset)),
        )
        store_vector(row, offset, mask_tail(length - offset, updated))


@inlined
def copy_scaled_row(row: ndarray, factor: float, source: ndarray, length: int) -> None:
    """Set the first `length` entries of `row` to `factor * source`."""
    for offset in range(0, length, LANE_COUNT):
        store_vector(
            row,
            offset,
            mask_tail(
                length - offset,
                multiply_vectors(broadcast_scalar(factor), load_vector(source, offset)),
            ),
        )


@inlined
def clear_row(row: ndarray, length: int) -> None:
    """Set the first `length` entries of `row` to zero."""
    for offset in range(0, length, LANE_COUNT):
        store_vector(row, offset, broadcast_scalar(0.0))


@inlined
def combine_rows(weights: ndarray, matrix: ndarray, start: int, stop: int, offset: int) -> Any:
    """Return the SIMD vector at `offset` of `weights[start:stop] @ matrix[start:stop]`."""
    even = odd = broadcast_scalar(0.0)
    i = max(start, 0)
    while i + 1 < stop:
        even = add_vectors(
            even, multiply_vectors(broadcast_scalar(weights[i]), load_vector(matrix[i], offset))
        )
        odd = add_vectors(
            odd,
            multiply_vectors(broadcast_scalar(weights[i + 1]), load_vector(matrix[i + 1], offset)),
        )
        i += 2
    if i < stop:
        even = add_vectors(
            even, multiply_vectors(broadcast_scalar(weights[i]), load_vector(matrix[i], offset))
        )
    return add_vectors(even, odd)


@subkernel
def factorize_cholesky(matrix: ndarray, dimension: int) -> bool:
    """Overwrite the upper triangle of `matrix` = [A, b] with [U, w], where U'U = A and U'w = b.

    Return whether A, which has `dimension` rows, is positive definite.
    """
    for j in range(dimension):
        row, start = matrix[j], j - j % LANE_COUNT
        for offset in range(start, dimension + 1, LANE_COUNT):
            partial_sum = combine_rows(matrix[:, j], matrix, 0, j, offset)
            store_vector(
                row,
                offset,
                add_vectors(
                    load_vector(row, offset), multiply_vectors(broadcast_scalar(-1.0), partial_sum)
                ),
            )
        if not row[j] > 0:
            return False
        scale = broadcast_scalar(1 / sqrt(row[j]))
        for offset in range(start, dimension + 1, LANE_COUNT):
            store_vector(row, offset, multiply_vectors(scale, load_vector(row, offset)))
    return True


@subkernel
def solve_upper_triangular(factor: ndarray, dimension: int, column: int, solution: ndarray) -> None:
    """Write to `solution` the x with `U x = factor[:, column]`; U is `factor`'s upper triangle."""
    clear_row(solution, dimension)
    for j in range(dimension - 1, -1, -1):
        start = j - j % LANE_COUNT
        partial_sum = compute_dot_product(factor[j, start:], solution[start:], dimension - start)
        solution[j] = (factor[j, column] - partial_sum) / factor[j, j]


@subkernel
def invert_from_cholesky(factor: ndarray, dimension: int, lower: ndarray, inverse: ndarray) -> None:
    """Write the upper triangle of inv(U'U) = Y'Y to `inverse`, and Y = inv(U') to `lower`."""
    for j in range(dimension):
        scale = 1 / factor[j, j]
        for offset in range(0, j + 1, LANE_COUNT):
            store_vector(
                lower[j],
                offset,
                multiply_vectors(
                    broadcast_scalar(-scale), combine_rows(factor[:, j], lower, offset, j, offset)
                ),
            )
        lower[j, j] = scale
    for i in range(dimension):
        for offset in range(i - i % LANE_COUNT, dimension, LANE_COUNT):
            store_vector(
                inverse[i],
                offset,
                combine_rows(lower[:, i], lower, max(i, offset), dimension, offset),
            )


@subkernel
def sort_values(values: ndarray, length: int) -> None:
    """Sort `values[:length]` in ascending order by insertion, which is fastest at a node's size."""
    for i in range(1, length):
        value, index = values[i], i
        while index > 0 and values[index - 1] > value:
            values[index] = values[index - 1]
            index -= 1
        values[index] = value
