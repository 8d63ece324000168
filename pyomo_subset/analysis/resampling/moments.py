"""The Gram matrices of samples of the rows: of the constant, the columns and the response."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_vector,
)

# A block of rows stays in the cache, and its partial sum limits the rounding error.
_BLOCK_ROWS = 96


class ScaledRows(NamedTuple):
    """The rows `([X, y] - means) * factors`, which are computed a block at a time."""

    X: ndarray
    y: ndarray
    weights: ndarray  # empty if all are 1
    means: ndarray
    factors: ndarray

    @classmethod
    def create(
        cls, X: ndarray, y: ndarray, weights: ndarray | None, means: ndarray, scales: ndarray
    ) -> "ScaledRows":
        """Return read-only, contiguous views, so that one compiled kernel serves all inputs."""
        arrays = X, y, () if weights is None else weights
        views = [np.ascontiguousarray(array, dtype=float).view() for array in arrays]
        for view in views:
            view.setflags(write=False)
        return cls(views[0], views[1], views[2], means, 1 / scales)


def compute_moments(
    rows: ScaledRows, index_pairs: Sequence[tuple[ndarray, ndarray]], total: ndarray | None = None
) -> ndarray:
    """Return for each (train, test) pair the Gram matrices of both, padded to whole SIMD vectors.

    `total` is that of all rows. The training rows then take the cheaper of their own sum and
    `total`, less the held-out rows, plus a correction for those that are not used once.
    """
    width = (len(rows.means) // LANE_COUNT + 1) * LANE_COUNT
    parts = [indexes for pair in index_pairs for indexes in pair]
    offsets = np.array([0, *accumulate(map(len, parts))])
    moments = np.zeros((len(index_pairs), 2, width, width))
    scratch = np.empty((3, len(rows.y)), np.int64), np.zeros((_BLOCK_ROWS, width + LANE_COUNT))
    total = np.empty((0, 0)) if total is None else total
    _sum_samples(rows, total, np.concatenate(parts), offsets, moments, *scratch)
    return moments


@kernel
def _sum_samples(
    rows: ScaledRows,
    total: ndarray,
    indexes: ndarray,
    offsets: ndarray,
    moments: ndarray,
    scratch: ndarray,
    block: ndarray,
) -> None:
    """Fill `moments`. Sample k has the slices 2k and 2k + 1 of `indexes` between `offsets`."""
    counts, corrections, used_rows = scratch[0], scratch[1], scratch[2]
    for sample in range(len(moments)):
        train, test = moments[sample, 0], moments[sample, 1]
        for row in range(len(counts)):
            counts[row] = corrections[row] = 0
        for entry in range(offsets[2 * sample], offsets[2 * sample + 1]):
            counts[indexes[entry]] += 1
        for entry in range(offsets[2 * sample + 1], offsets[2 * sample + 2]):
            corrections[indexes[entry]] += 1
        _add_products(rows, corrections, used_rows, block, test)
        saved_row_count = 0
        for row in range(len(counts)):
            corrections[row] += counts[row] - 1
            saved_row_count += (counts[row] != 0) - (corrections[row] != 0)
        uses_total = saved_row_count > 0 and len(total) > 0
        for i in range(len(total) if uses_total else 0):
            for j in range(len(total)):
                train[i, j] = total[i, j] - test[i, j]
        _add_products(rows, corrections if uses_total else counts, used_rows, block, train)


@subkernel
def _add_products(
    rows: ScaledRows, counts: ndarray, used_rows: ndarray, block: ndarray, output: ndarray
) -> None:
    """Add each row's outer product, times its count and weight, to the symmetric `output`."""
    used_count, width = 0, len(rows.means) + 1
    # Listing the rows first avoids a branch that would stall the loads from memory.
    for row in range(len(counts)):
        used_rows[used_count] = row
        used_count += counts[row] != 0
    for start in range(0, used_count, _BLOCK_ROWS):
        length = min(used_count - start, _BLOCK_ROWS)
        for index in range(length):
            row = used_rows[start + index]
            _scale_row(rows, row, counts[row], block[index])
        for i in range(0, width, 4):
            for offset in range(0, i + 1, LANE_COUNT):
                _add_tile(block[:length], output, i, offset)
    for i in range(width):
        for j in range(i):
            output[j, i] = output[i, j]


@inlined
def _scale_row(rows: ScaledRows, row: int, count: int, output: ndarray) -> None:
    """Write 1 and the scaled `row` to `output`, and `count` times its weight to the last entry."""
    source, target, last = rows.X[row], output[1:], len(rows.means) - 1
    for j in range(last):
        target[j] = (source[j] - rows.means[j]) * rows.factors[j]
    output[0], target[last] = 1.0, (rows.y[row] - rows.means[last]) * rows.factors[last]
    output[-1] = count * (rows.weights[row] if len(rows.weights) else 1.0)


@inlined
def _add_tile(block: ndarray, output: ndarray, i: int, offset: int) -> None:
    """Add the products of `block` to one SIMD vector of four rows, summed in registers."""
    first = second = third = fourth = broadcast_scalar(0.0)
    for index in range(len(block)):
        row = block[index]
        entries = multiply_vectors(broadcast_scalar(row[-1]), load_vector(row, offset))
        first = multiply_add(broadcast_scalar(row[i]), entries, first)
        second = multiply_add(broadcast_scalar(row[i + 1]), entries, second)
        third = multiply_add(broadcast_scalar(row[i + 2]), entries, third)
        fourth = multiply_add(broadcast_scalar(row[i + 3]), entries, fourth)
    store_vector(output[i], offset, add_vectors(load_vector(output[i], offset), first))
    store_vector(output[i + 1], offset, add_vectors(load_vector(output[i + 1], offset), second))
    store_vector(output[i + 2], offset, add_vectors(load_vector(output[i + 2], offset), third))
    store_vector(output[i + 3], offset, add_vectors(load_vector(output[i + 3], offset), fourth))
