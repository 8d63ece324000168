"""Bound the RSS of all supports at once, by best-subset enumeration on small sets of rows.

A covering is a family of row sets of which any t trimmed rows leave one intact. The lowest RSS of
any support on any of its sets is therefore a lower bound on the trimmed RSS. With larger sets, the
bound is higher and the covering needs more of them.

The enumeration shares the factorisation of a prefix of columns among its supports, and processes
one row set in each SIMD lane. It needs no rank tolerance: a dependent column eliminates an
arbitrary direction, which can only lower the RSS.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.runtime.jit import inlined, kernel
from pyomo_subset.runtime.precision import FACTOR_NOISE
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    allocate_padded,
    broadcast_scalar,
    divide_vectors,
    load_vector,
    multiply_add,
    multiply_vectors,
    select_where_greater,
    store_vector,
)

# Rows are scaled down to this magnitude, so that an extreme one does not erase the others.
_MAX_ROW_MAGNITUDE = 1e3
_MIN_DIVISOR = 1e-290
_DEPTH, _NODE_COUNT, _WORK = range(3)


class RowCovering(NamedTuple):
    """Every set of `choice_count` blocks, each of `block_size` rows, within one of the groups.

    A group of `g` blocks has an intact set unless `g - choice_count + 1` of them lose a row. These
    counts sum to more than the number of trimmed rows, so some group has one.
    """

    block_size: int
    choice_count: int
    group_sizes: list[int]

    @classmethod
    def find_smallest(cls, n: int, trim_count: int, min_set_size: int) -> "RowCovering":
        """Return the covering of fewest sets; `min_set_size` must be at most `n - trim_count`."""
        coverings = []
        for block_size in range(1, min_set_size + 1):
            choice_count = -(-min_set_size // block_size)
            spare_count = n // block_size - (trim_count + 1)
            if spare_count >= choice_count - 1:
                count = trim_count + 1
                if choice_count > 1:
                    count = min(count, spare_count // (choice_count - 1))
                sizes = [(trim_count + 1 + g) // count + choice_count - 1 for g in range(count)]
                coverings.append(cls(block_size, choice_count, sizes))
        return min(coverings, key=cls.count_sets)

    @property
    def set_size(self) -> int:
        """The number of rows in each set."""
        return self.block_size * self.choice_count

    def count_sets(self) -> int:
        """Return the number of sets."""
        return sum(math.comb(size, self.choice_count) for size in self.group_sizes)

    def generate_batches(self) -> Iterator[np.ndarray]:
        """Yield the row indices of `LANE_COUNT` sets at a time; the last batch repeats some."""
        choices = (
            blocks
            for start, stop in itertools.pairwise([0, *itertools.accumulate(self.group_sizes)])
            for blocks in itertools.combinations(range(start, stop), self.choice_count)
        )
        while batch := list(itertools.islice(choices, LANE_COUNT)):
            first_rows = self.block_size * np.resize(batch, (LANE_COUNT, self.choice_count, 1))
            yield (first_rows + np.arange(self.block_size)).reshape(LANE_COUNT, -1)


class SubsetTree(NamedTuple):
    """The state of a resumable enumeration of the subsets of `len(next_columns)` columns.

    Attributes:
        columns: `columns[d, j]` is column j, by rows and then lanes, after the Householder
            reflections of the first d selected columns. Its rows from d on are its residual.
        next_columns: The next column to select at each depth.
        min_rss: The lowest RSS so far in each lane.
        scratch: Two SIMD vectors.
        state: The depth, the node count and the work.
        width: The number of rows in a set, after the forced columns are eliminated.
    """

    columns: np.ndarray
    next_columns: np.ndarray
    min_rss: np.ndarray
    scratch: np.ndarray
    state: np.ndarray
    width: int

    @classmethod
    def create_root(cls, row_sets: np.ndarray, forced_count: int, size: int) -> "SubsetTree":
        """Return the root for subsets of `size`, at least 2, and the first `forced_count` columns.

        `row_sets` has a matrix for each lane, with the response last.
        """
        magnitudes = np.abs(row_sets).max(axis=2, keepdims=True)
        row_sets = row_sets / np.maximum(magnitudes / _MAX_ROW_MAGNITUDE, 1.0)
        Q = np.linalg.qr(row_sets[:, :, :forced_count], mode="complete")[0]
        residuals = row_sets[:, :, forced_count:].swapaxes(1, 2) @ Q[:, :, forced_count:]
        _, column_count, width = residuals.shape
        columns = allocate_padded(size, column_count, width * LANE_COUNT)
        columns[0, :, : width * LANE_COUNT] = residuals.transpose(1, 2, 0).reshape(column_count, -1)
        return cls(
            columns,
            next_columns=np.zeros(size, dtype=np.int64),
            min_rss=np.full(LANE_COUNT, np.inf),
            scratch=np.empty((2, LANE_COUNT)),
            state=np.zeros(3, dtype=np.int64),
            width=width,
        )

    def resume_search(self, work_limit: int) -> None:
        """Continue the enumeration for `work_limit`."""
        _enumerate_subsets(self, work_limit)

    def compute_bound(self) -> float:
        """Return the lowest RSS so far, less its rounding error."""
        response = self.columns[0, -1, : self.width * LANE_COUNT].reshape(-1, LANE_COUNT)
        rss = self.min_rss - FACTOR_NOISE * (response**2).sum(axis=0)
        norm = math.sqrt(max(rss.min(), 0.0)) - FACTOR_NOISE * _MAX_ROW_MAGNITUDE
        return max(norm, 0.0) ** 2


@kernel
def _enumerate_subsets(tree: SubsetTree, work_limit: int) -> None:
    """Select columns in increasing order, depth first. The depth becomes -1 after the last one."""
    state, next_columns = tree.state, tree.next_columns
    size, candidate_count = len(next_columns), tree.columns.shape[1] - 1
    depth, work_limit = state[_DEPTH], work_limit + state[_WORK]
    while depth >= 0 and state[_WORK] < work_limit:
        column = next_columns[depth]
        if column + size - depth > candidate_count:
            depth -= 1
            continue
        next_columns[depth] += 1
        state[_NODE_COUNT] += 1
        state[_WORK] += 6 * tree.width + 3 * (tree.width - depth) * (candidate_count - column)
        _reflect_columns(tree, depth, column)
        if depth + 2 == size:
            _evaluate_last_columns(tree, depth + 1, column + 1)
        else:
            depth += 1
            next_columns[depth] = column + 1
    state[_DEPTH] = depth


@inlined
def _reflect_columns(tree: SubsetTree, depth: int, column: int) -> None:
    """Write the columns after `column` at `depth + 1`, reflected so that it has one non-zero row.

    For its residual x, the reflection is `I - v v' / (|x| |v[0]|)`, with `v = x ± |x| e_0`.
    """
    source, target = tree.columns[depth], tree.columns[depth + 1]
    head, scale = tree.scratch[0], tree.scratch[1]
    x, start, stop = source[column], depth * LANE_COUNT, tree.width * LANE_COUNT
    store_vector(scale, 0, _sum_products(x, x, start, stop))
    for lane in range(LANE_COUNT):
        norm = np.sqrt(scale[lane])
        head[lane] = x[start + lane] + np.copysign(norm, x[start + lane])
        scale[lane] = -1.0 / max(norm * abs(head[lane]), _MIN_DIVISOR)
    for j in range(column + 1, len(source)):
        z, reflected = source[j], target[j]
        tail_product = _sum_products(x, z, start + LANE_COUNT, stop)
        product = multiply_add(load_vector(head, 0), load_vector(z, start), tail_product)
        weight = multiply_vectors(product, load_vector(scale, 0))
        for offset in range(start + LANE_COUNT, stop, LANE_COUNT):
            value = multiply_add(weight, load_vector(x, offset), load_vector(z, offset))
            store_vector(reflected, offset, value)


@inlined
def _evaluate_last_columns(tree: SubsetTree, depth: int, first_column: int) -> None:
    """Lower `min_rss` to the least `y'y - (z'y)^2 / z'z` of the columns z from `first_column`."""
    columns, start, stop = tree.columns[depth], depth * LANE_COUNT, tree.width * LANE_COUNT
    y, max_gain, min_divisor = columns[-1], broadcast_scalar(0.0), broadcast_scalar(_MIN_DIVISOR)
    for j in range(first_column, len(columns) - 1):
        z, product, squares = columns[j], broadcast_scalar(0.0), min_divisor
        for offset in range(start, stop, LANE_COUNT):
            values = load_vector(z, offset)
            product = multiply_add(values, load_vector(y, offset), product)
            squares = multiply_add(values, values, squares)
        gain = divide_vectors(multiply_vectors(product, product), squares)
        max_gain = select_where_greater(gain, max_gain, gain, max_gain)
    rss = multiply_add(broadcast_scalar(-1.0), max_gain, _sum_products(y, y, start, stop))
    min_rss = load_vector(tree.min_rss, 0)
    store_vector(tree.min_rss, 0, select_where_greater(min_rss, rss, rss, min_rss))


@inlined
def _sum_products(x: np.ndarray, y: np.ndarray, start: int, stop: int) -> Any:
    """Return the SIMD vector of each lane's inner product of `x` and `y` from `start` to `stop`."""
    sums = broadcast_scalar(0.0)
    for offset in range(start, stop, LANE_COUNT):
        sums = multiply_add(load_vector(x, offset), load_vector(y, offset), sums)
    return sums
