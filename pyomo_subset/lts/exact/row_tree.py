"""Branch and bound over rows, to find `keep_count` rows whose RSS is below a cutoff.

Arrange the n rows in a cycle, and let t be the number to trim. Give a kept row the cost of its
squared residual, and a trimmed row the cost `penalty`, which may be any non-negative number. A
solution below the cutoff costs less than `cutoff + penalty * t`. By the cycle lemma, there is a
start from which its first m rows cost less than m / n of that, for every m. If j of them are
trimmed, the RSS of the others is therefore below

    (m * cutoff + penalty * (m * t - n * j)) / n.

From each start, the search keeps or trims each row in turn, and prunes a prefix that reaches this
limit. The limit grows linearly, so a poor support is rejected after a few rows from each start.

The lemma also holds for blocks of consecutive rows. Only the first row of a block is then a start,
and m is rounded up to the end of a block. That is faster if the cutoff is far below the RSS.
"""

from typing import NamedTuple

import numpy as np

from pyomo_subset.runtime.jit import inlined, kernel, subkernel
from pyomo_subset.runtime.simd import (
    LANE_COUNT,
    add_vectors,
    broadcast_scalar,
    load_vector,
    multiply_vectors,
    store_vector,
)

# An eliminated entry below this fraction of its row's magnitude is rounding error. The magnitude
# is capped, so that one extreme entry does not erase the others.
_ROUNDING_TOLERANCE, _MAX_ROW_MAGNITUDE = 1e-13, 1e3
# Added to each prefix limit, as a fraction of the cutoff, to absorb the rounding error of an RSS.
_LIMIT_MARGIN = 1e-6
# The tree is smallest with a penalty slightly above the squared residual at which rows are trimmed.
_PENALTY_FACTOR, _MAX_THRESHOLD_RATIO = 1.4, 3.0
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Most supports of a sweep fit worse than the cycle's. Too large a penalty is costly for the rest.
_SWEEP_RSS_RATIO, _SWEEP_PENALTY_RATIO = 3.5, 1.5
# A sweep's node limit for a support is about the cost of a separate search of it.
_SWEEP_NODES_PER_CUBED_WIDTH, _MAX_SWEEP_NODES, _MIN_SWEEP_NODES_PER_COLUMN = 300, 100_000, 4
# The limit is released in proportion to the starts searched, this many rows in advance.
_SWEEP_ADVANCE_ROWS = 8
_DEPTH, _NODE_COUNT, _WORK, _SUPPORT_INDEX, _START_INDEX, _SUPPORT_NODE_COUNT = range(6)


class RowCycle(NamedTuple):
    """The data in the order of the cycle. The order and the penalty affect only the speed.

    Attributes:
        data: The rows `row_indices` of the input, with the response last.
        row_tolerances: The rounding error of each row.
        rss: The trimmed RSS of the fit that set the order.
    """

    data: np.ndarray
    row_indices: np.ndarray
    row_tolerances: np.ndarray
    penalty: float
    rss: float

    @classmethod
    def from_fit(cls, W: np.ndarray, keep_count: int, columns: np.ndarray) -> "RowCycle":
        """Return the cycle for a fit of `columns` to the last `keep_count` rows of `W`.

        Every arc of it has residuals from all quantiles, so no arc is much easier to fit.
        """
        A, y = W[:, columns], W[:, -1]
        residuals = y - A @ np.linalg.lstsq(A[-keep_count:], y[-keep_count:], rcond=None)[0]
        ranks = (np.arange(len(y)) * _GOLDEN_RATIO % 1).argsort().argsort()
        row_indices = residuals.argsort(kind="stable")[ranks]
        distances = np.sort(np.fmin(np.abs(residuals), 1e100))
        kept, boundary = distances[:keep_count], distances[: keep_count + 1][-1]
        penalty = _PENALTY_FACTOR * kept[-1] * min(boundary, _MAX_THRESHOLD_RATIO * kept[-1])
        data = np.ascontiguousarray(W[row_indices])
        magnitudes = np.minimum(np.abs(data[:, :-1]).max(axis=1, initial=0.0), _MAX_ROW_MAGNITUDE)
        tolerances = _ROUNDING_TOLERANCE * magnitudes
        return cls(data, row_indices, tolerances, float(penalty), float(kept @ kept))

    def select_block_size(self, trim_count: int, cutoff: float) -> int:
        """Return the rows per block: more for a lower cutoff, but too few to trim in the first."""
        n = len(self.data)
        if trim_count == 0:
            return n
        max_block_size = 0.999 * n * self.penalty / (cutoff + self.penalty * trim_count)
        return max(int(min(self.rss / cutoff + 0.5, max_block_size)), 1)


class RowTree(NamedTuple):
    """The state of a resumable depth-first search. A node at depth d has d kept rows.

    Attributes:
        supports: The columns of `cycle.data` in each support, with the response last.
        is_open: Whether each support was abandoned, or has a solution below the cutoff.
        block_ends: The first block boundary at or after each position, over two turns of the cycle.
        rows: The columns of the current support, padded to whole SIMD vectors.
        factors, inverse_weights: U and 1 / D at each depth, where U'DU is the kept rows' Gram
            matrix and U is unit upper triangular. An inverse weight of 0 marks a missing pivot.
        prefix_lengths: The number of rows that precede the next one to try at each depth.
        eliminated, variances: The new row before each elimination, and 1 plus its leverage so far.
        state: The depth, the node count, the work, the support, the start, and the support's nodes.
        nodes_per_row: The node limit of a sweep, per row of the cycle; 0 for a complete search.
    """

    cycle: RowCycle
    supports: np.ndarray
    is_open: np.ndarray
    block_ends: np.ndarray
    rows: np.ndarray
    factors: np.ndarray
    inverse_weights: np.ndarray
    rss: np.ndarray
    prefix_lengths: np.ndarray
    eliminated: np.ndarray
    variances: np.ndarray
    state: np.ndarray
    keep_count: int
    cutoff: float
    block_size: int
    partition_index: int
    partition_count: int
    nodes_per_row: int

    @classmethod
    def create_root(
        cls,
        W: np.ndarray,
        keep_count: int,
        cutoff: float,
        partition_index: int,
        partition_count: int,
    ) -> "RowTree":
        """Return the root of partition `partition_index`; the response is last in `W`."""
        columns = np.arange(W.shape[1])
        cycle = RowCycle.from_fit(W, keep_count, columns[:-1])
        return cls._allocate(cycle, columns[None], keep_count, cutoff)._replace(
            partition_index=partition_index, partition_count=partition_count
        )

    @classmethod
    def create_sweep(
        cls, cycle: RowCycle, supports: np.ndarray, keep_count: int, cutoff: float
    ) -> "RowTree":
        """Return a brief search of each of `supports`, which returns no solution."""
        cycle = cycle._replace(
            penalty=_SWEEP_PENALTY_RATIO * cycle.penalty, rss=_SWEEP_RSS_RATIO * cycle.rss
        )
        width = supports.shape[1]
        node_limit = min(_SWEEP_NODES_PER_CUBED_WIDTH * width**3, _MAX_SWEEP_NODES)
        nodes_per_row = max(node_limit // len(cycle.data), _MIN_SWEEP_NODES_PER_COLUMN * width)
        return cls._allocate(cycle, supports, keep_count, cutoff)._replace(
            nodes_per_row=nodes_per_row
        )

    @classmethod
    def _allocate(
        cls, cycle: RowCycle, supports: np.ndarray, keep_count: int, cutoff: float
    ) -> "RowTree":
        n, width = len(cycle.data), supports.shape[1]
        padded_width = -(-width // LANE_COUNT) * LANE_COUNT
        block_size = cycle.select_block_size(n - keep_count, cutoff)
        block_ends = np.minimum(-(-np.arange(n + 1) // block_size) * block_size, n)
        return cls(
            cycle,
            supports,
            block_ends=np.concatenate([block_ends, n + block_ends[1:]]),
            is_open=np.zeros(len(supports), dtype=bool),
            rows=np.zeros((n, padded_width)),
            factors=np.zeros((keep_count + 1, width - 1, padded_width)),
            inverse_weights=np.zeros((keep_count + 1, width)),
            rss=np.zeros(keep_count + 1),
            prefix_lengths=np.zeros(keep_count + 1, dtype=np.int64),
            eliminated=np.zeros((width, padded_width)),
            variances=np.ones(width),
            state=np.zeros(6, dtype=np.int64),
            keep_count=keep_count,
            cutoff=cutoff,
            block_size=block_size,
            partition_index=0,
            partition_count=1,
            nodes_per_row=0,
        )

    @property
    def width(self) -> int:
        """The number of columns of a support, with the response."""
        return int(self.supports.shape[1])

    def resume_search(self, work_limit: int) -> tuple[float, np.ndarray] | None:
        """Return an RSS below the cutoff and its row indices, if found within `work_limit`."""
        if not _search_rows(self, work_limit):
            return None
        start = (self.state[_START_INDEX] + self.partition_index) * self.block_size
        rows = self.cycle.row_indices.take(start + self.prefix_lengths[:-1] - 1, mode="wrap")
        return float(np.nan_to_num(self.rss[-1])), rows


@kernel
def _search_rows(tree: RowTree, work_limit: int) -> bool:
    """Search from each start of each support; return True at a solution of a complete search.

    The depth becomes -1 after the last support.
    """
    state, supports = tree.state, tree.supports
    n, width = len(tree.rows), supports.shape[1]
    node_work = width * (6 + width // 4)
    node_limit = state[_NODE_COUNT] + (work_limit + node_work - 1) // node_work
    while state[_DEPTH] >= 0 and state[_NODE_COUNT] < node_limit:
        support_index = state[_SUPPORT_INDEX]
        start = (state[_START_INDEX] + tree.partition_index) * tree.block_size
        if state[_SUPPORT_NODE_COUNT] == 0:
            for i in range(n):
                for j in range(width):
                    tree.rows[i, j] = tree.cycle.data[i, supports[support_index, j]]
        max_node_count = node_limit - state[_NODE_COUNT]
        if tree.nodes_per_row:
            support_limit = tree.nodes_per_row * (start + _SWEEP_ADVANCE_ROWS)
            max_node_count = min(max_node_count, support_limit - state[_SUPPORT_NODE_COUNT])
        if start < n and max_node_count > 0 and state[_DEPTH] < tree.keep_count:
            node_count = _search_from_start(tree, start, max_node_count)
            state[_NODE_COUNT] += node_count
            state[_SUPPORT_NODE_COUNT] += node_count
            state[_WORK] += node_count * node_work
            if state[_DEPTH] < 0:
                state[_DEPTH] = tree.prefix_lengths[0] = 0
                state[_START_INDEX] += tree.partition_count
            elif state[_DEPTH] == tree.keep_count and not tree.nodes_per_row:
                return True
            continue
        tree.is_open[support_index] = start < n
        state[_SUPPORT_INDEX] += 1
        state[_START_INDEX] = state[_SUPPORT_NODE_COUNT] = tree.prefix_lengths[0] = 0
        state[_DEPTH] = 0 if state[_SUPPORT_INDEX] < len(supports) else -1
    return False


@subkernel
def _search_from_start(tree: RowTree, start: int, max_node_count: int) -> int:
    """Search until a leaf, `max_node_count` or exhaustion (depth -1); return the node count."""
    n, rss, prefix_lengths = len(tree.rows), tree.rss, tree.prefix_lengths
    trim_count, depth, node_count = n - tree.keep_count, tree.state[_DEPTH], 0
    while 0 <= depth < tree.keep_count and node_count < max_node_count:
        length = prefix_lengths[depth]
        trimmed = length - depth
        if trimmed > trim_count or rss[depth] >= _compute_limit(tree, start, length, trimmed):
            depth -= 1
            continue
        node_count += 1
        prefix_lengths[depth] += 1
        row = start + length if start + length < n else start + length - n
        pivot_count = _eliminate_row(tree, depth, row)
        # A NaN, from overflow, prunes nothing.
        if not rss[depth + 1] >= _compute_limit(tree, start, length + 1, trimmed):
            _update_factor(tree, depth, pivot_count)
            depth += 1
            prefix_lengths[depth] = length + 1
    tree.state[_DEPTH] = depth
    return node_count


@inlined
def _compute_limit(tree: RowTree, start: int, length: int, trimmed: int) -> float:
    """Return the RSS that prunes the `length` rows from `start`, if `trimmed` are trimmed."""
    n, m = len(tree.rows), tree.block_ends[start + length] - start
    limit = m * tree.cutoff + tree.cycle.penalty * (m * (n - tree.keep_count) - n * trimmed)
    return min(limit * (1.0 / n) + _LIMIT_MARGIN * tree.cutoff, tree.cutoff)


@inlined
def _eliminate_row(tree: RowTree, depth: int, row: int) -> int:
    """Set `rss[depth + 1]` to the RSS with `row`; return the number of columns eliminated.

    The increase is `residual^2 / (1 + leverage)`, or 0 if the row supplies a missing pivot.
    """
    eliminated, last = tree.eliminated, len(tree.eliminated) - 1
    for offset in range(0, last + 1, LANE_COUNT):
        store_vector(eliminated[0], offset, load_vector(tree.rows[row], offset))
    variance = 1.0
    for j in range(last):
        entry, inverse_weight = eliminated[j, j], tree.inverse_weights[depth, j]
        if inverse_weight == 0.0:
            if abs(entry) > max(
                tree.cycle.row_tolerances[row], _ROUNDING_TOLERANCE * abs(eliminated[0, j])
            ):
                tree.rss[depth + 1] = tree.rss[depth]
                return j
            entry = 0.0
        variance += entry * entry * inverse_weight
        tree.variances[j + 1] = variance
        _combine_rows(eliminated[j + 1], 1.0, eliminated[j], -entry, tree.factors[depth, j], j)
    tree.rss[depth + 1] = tree.rss[depth] + eliminated[last, last] ** 2 / variance
    return last


@inlined
def _update_factor(tree: RowTree, depth: int, pivot_count: int) -> None:
    """Add the eliminated row to the factor, by Gentleman's square-root-free Givens rotations."""
    eliminated, variances = tree.eliminated, tree.variances
    for j in range(len(eliminated) - 1):
        inverse_weight, cosine, sine = tree.inverse_weights[depth, j], 1.0, 0.0
        if j < pivot_count:
            reciprocal = 1.0 / variances[j + 1]
            cosine, sine = variances[j] * reciprocal, eliminated[j, j] * inverse_weight * reciprocal
            inverse_weight *= cosine
        elif j == pivot_count:
            cosine, sine = 0.0, 1.0 / eliminated[j, j]
            inverse_weight = variances[j] * sine * sine
        tree.inverse_weights[depth + 1, j] = inverse_weight
        source = eliminated[min(j, pivot_count)]
        _combine_rows(tree.factors[depth + 1, j], cosine, tree.factors[depth, j], sine, source, j)


@inlined
def _combine_rows(
    result: np.ndarray, a: float, x: np.ndarray, b: float, y: np.ndarray, column: int
) -> None:
    """Set `result` to `a * x + b * y` after `column`; earlier entries become undefined."""
    for offset in range((column + 1) & -LANE_COUNT, len(result), LANE_COUNT):
        first = multiply_vectors(broadcast_scalar(a), load_vector(x, offset))
        second = multiply_vectors(broadcast_scalar(b), load_vector(y, offset))
        store_vector(result, offset, add_vectors(first, second))
