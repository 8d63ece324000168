"""Products over the rows, in register tiles. Lengths are multiples of ROW_BLOCK."""

from numpy import ndarray

from pyomo_subset.runtime.jit import subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_vector,
    sum_lanes,
)
from pyomo_subset.search.glm.workspace import ROW_BLOCK

# This many rows of all columns stay in the cache.
_CHUNK_LENGTH = 640


@subkernel
def combine_columns(
    coefficients: ndarray,
    matrix: ndarray,
    indices: ndarray,
    dimension: int,
    length: int,
    output: ndarray,
) -> None:
    """Set the first rows of `output` to `coefficients[:, :dimension] @ matrix[indices]`."""
    count = len(coefficients)
    for start in range(0, length, _CHUNK_LENGTH):
        for first in range(0, count, 2):
            second = min(first + 1, count - 1)
            for offset in range(start, min(start + _CHUNK_LENGTH, length), ROW_BLOCK):
                s00 = s01 = s10 = s11 = broadcast_scalar(0.0)
                for k in range(dimension):
                    column = matrix[indices[k]]
                    x0, x1 = load_vector(column, offset), load_vector(column, offset + LANE_COUNT)
                    c0 = broadcast_scalar(coefficients[first, k])
                    c1 = broadcast_scalar(coefficients[second, k])
                    s00, s01 = multiply_add(c0, x0, s00), multiply_add(c0, x1, s01)
                    s10, s11 = multiply_add(c1, x0, s10), multiply_add(c1, x1, s11)
                store_vector(output[first], offset, s00)
                store_vector(output[first], offset + LANE_COUNT, s01)
                store_vector(output[second], offset, s10)
                store_vector(output[second], offset + LANE_COUNT, s11)


@subkernel
def compute_weighted_gram(
    matrix: ndarray,
    indices: ndarray,
    dimension: int,
    length: int,
    weights: ndarray,
    border: ndarray,
    weighted_pair: ndarray,
    gram: ndarray,
) -> None:
    """Write [A'WA, A'border] to the upper triangle of `gram`, for A' = matrix[indices]."""
    for i in range(dimension + 1):
        for offset in range(0, dimension + 2, LANE_COUNT):
            store_vector(gram[i], offset, broadcast_scalar(0.0))
    for start in range(0, length, _CHUNK_LENGTH):
        stop = min(start + _CHUNK_LENGTH, length)
        for j in range(0, dimension + 1, 2):
            for side in range(2):
                is_border = j + side >= dimension
                source = border if is_border else matrix[indices[j + side]]
                for offset in range(start, stop, LANE_COUNT):
                    values = load_vector(source, offset)
                    if not is_border:
                        values = multiply_vectors(values, load_vector(weights, offset))
                    store_vector(weighted_pair[side], offset - start, values)
            for i in range(0, min(j + 2, dimension), 2):
                first, second = matrix[indices[i]], matrix[indices[min(i + 1, dimension - 1)]]
                s00 = s01 = s10 = s11 = broadcast_scalar(0.0)
                for offset in range(start, stop, LANE_COUNT):
                    x0, x1 = load_vector(first, offset), load_vector(second, offset)
                    y0 = load_vector(weighted_pair[0], offset - start)
                    y1 = load_vector(weighted_pair[1], offset - start)
                    s00, s01 = multiply_add(x0, y0, s00), multiply_add(x0, y1, s01)
                    s10, s11 = multiply_add(x1, y0, s10), multiply_add(x1, y1, s11)
                gram[i, j] += sum_lanes(s00)
                gram[i, j + 1] += sum_lanes(s01)
                gram[i + 1, j] += sum_lanes(s10)
                gram[i + 1, j + 1] += sum_lanes(s11)
