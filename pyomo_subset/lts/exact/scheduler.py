"""Run the trees in slices, on all threads and within the node limit.

Slices are measured in work units, not time, and the partitioning is independent of the thread
count, so the result and the node count are deterministic. The generators yield after each round
of slices; the caller must not resume one after `is_stopped`.
"""

import itertools
import math
import threading
from collections.abc import Generator, Sequence

import numpy as np

from pyomo_subset.lts.exact.box_tree import DEPTH_STALLED, BoxTree
from pyomo_subset.lts.exact.row_groups import RowCovering, SubsetTree
from pyomo_subset.lts.exact.row_tree import RowCycle, RowTree
from pyomo_subset.runtime.cancellation import SetupCancelledError
from pyomo_subset.runtime.simd import LANE_COUNT
from pyomo_subset.runtime.thread_pool import ThreadPool

PROBE_BATCH_SIZE = 16
_PARTITION_COUNT, _SWEEP_SIZE = 8, 64
# Work limits per slice, in units of about a nanosecond. The preferred tree gets a multiple.
_INITIAL_WORK_LIMIT, _MAX_WORK_LIMIT, _PREFERRED_WORK_FACTOR = 100_000, 4_000_000, 10
_PROBE_WORK_LIMIT, _SWEEP_WORK_LIMIT = 5_000_000, 20_000_000
# The Python overhead of a slice, and the least work of a node in either tree, per column.
_SLICE_WORK, _MIN_NODE_WORK_PER_COLUMN = 100_000, 6
_MAX_BOX_WIDTH = 12
# A row tree stores one factor for each kept row.
_MAX_FACTOR_CELLS = 20_000_000

SearchTree = RowTree | BoxTree
TreeSolution = tuple[float, np.ndarray]


class TreeScheduler:
    """The trees' threads and counters.

    Attributes:
        is_root: Whether the root is being solved. Its nodes are not counted.
        min_work: The stop flag is ignored up to this work, so that an early stop has a bound too.
    """

    def __init__(
        self, thread_pool: ThreadPool, keep_count: int, node_limit: int | None, min_work: int
    ) -> None:
        self.thread_pool, self.keep_count, self.node_limit = thread_pool, keep_count, node_limit
        self.node_count, self.work, self.is_root = 0, 0, True
        self.min_work, self._lock = min_work, threading.Lock()

    def is_stopped(self) -> bool:
        """Return whether the search must stop."""
        return bool(self.thread_pool.deadline.stop_flag[0]) and self.work >= self.min_work

    def can_search(self, column_count: int) -> bool:
        """Return whether that many columns leave a residual, and their factors fit in memory."""
        return column_count < self.keep_count <= _MAX_FACTOR_CELLS / (column_count + 1) ** 2

    def sweep_supports(
        self, cycle: RowCycle, supports: np.ndarray, cutoff: float
    ) -> Generator[None, None, list[bool]]:
        """Return whether each row of `supports` is still open after a brief search over rows."""
        trees = [
            RowTree.create_sweep(
                cycle, supports[start : start + _SWEEP_SIZE], self.keep_count, cutoff
            )
            for start in range(0, len(supports), _SWEEP_SIZE)
        ]
        while active_trees := [tree for tree in trees if tree.state[0] >= 0]:
            self._run_slices([(tree, _SWEEP_WORK_LIMIT) for tree in active_trees])
            yield
        return [is_open for tree in trees for is_open in tree.is_open.tolist()]

    def bound_subsets(
        self, data: np.ndarray, covering: RowCovering, forced_count: int, size: int, cutoff: float
    ) -> Generator[None, None, float]:
        """Return the lowest RSS of any subset on a set of `covering`, or 0 if not above `cutoff`.

        A subset has the first `forced_count` columns of `data`, and `size` of the others.
        """
        tree_cells = LANE_COUNT * size * covering.set_size * data.shape[1]
        tree_count = min(_PARTITION_COUNT, _MAX_FACTOR_CELLS // tree_cells + 1)
        bound, batches = math.inf, covering.generate_batches()
        while trees := [
            SubsetTree.create_root(data[rows], forced_count, size)
            for rows in itertools.islice(batches, tree_count)
        ]:
            while active_trees := [tree for tree in trees if tree.state[0] >= 0]:
                self._run_slices([(tree, _MAX_WORK_LIMIT) for tree in active_trees])
                bound = min(bound, *(tree.compute_bound() for tree in active_trees))
                if bound <= cutoff:
                    return 0.0
                yield
        return bound

    def probe_supports(
        self, support_data: list[np.ndarray], cutoff: float
    ) -> list[tuple[TreeSolution | None, bool]]:
        """Run one slice on each matrix; return its solution, and whether it is closed."""
        trees = [
            self._create_root(self._select_tree_type(data), data, cutoff, 0, 1)
            for data in support_data
        ]
        solutions = self._run_slices([(tree, _PROBE_WORK_LIMIT) for tree in trees])
        return list(zip(solutions, (tree.state[0] == -1 for tree in trees), strict=True))

    def search_completely(
        self, data: np.ndarray, cutoff: float
    ) -> Generator[None, None, TreeSolution | None]:
        """Interleave both trees until one ends; return a solution below `cutoff`, if any."""
        width = data.shape[1]
        can_partition = _PARTITION_COUNT * self.keep_count * width**2 <= _MAX_FACTOR_CELLS
        partition_counts: dict[type[SearchTree], int] = {
            RowTree: _PARTITION_COUNT if can_partition else 1
        }
        if 1 < width <= _MAX_BOX_WIDTH:
            partition_counts[BoxTree] = _PARTITION_COUNT
        trees = [
            self._create_root(tree_type, data, cutoff, partition_index, count)
            for tree_type, count in partition_counts.items()
            for partition_index in range(count)
        ]
        work_limit, preferred_type = _INITIAL_WORK_LIMIT, self._select_tree_type(data)
        while True:
            if any(tree.state[0] == DEPTH_STALLED for tree in trees):
                partition_counts.pop(BoxTree, None)
            active_trees = [
                tree for tree in trees if tree.state[0] >= 0 and type(tree) in partition_counts
            ]
            if len({type(tree) for tree in active_trees}) < len(partition_counts):
                return None
            slices = [
                (tree, work_limit * (_PREFERRED_WORK_FACTOR if type(tree) is preferred_type else 1))
                for tree in active_trees
            ]
            if solutions := [solution for solution in self._run_slices(slices) if solution]:
                return min(solutions, key=lambda solution: solution[0])
            work_limit = min(2 * work_limit, _MAX_WORK_LIMIT)
            yield

    def _create_root(
        self, tree_type: type[SearchTree], data: np.ndarray, cutoff: float, *partition: int
    ) -> SearchTree:
        """Return a root, or raise SetupCancelledError if stopped: each one factorises `data`."""
        if self.is_stopped():
            raise SetupCancelledError
        return tree_type.create_root(data, self.keep_count, cutoff, *partition)

    def _select_tree_type(self, data: np.ndarray) -> type[SearchTree]:
        """Return the tree type of lower expected cost, from the trimmed row count and width."""
        n, width = data.shape
        is_box_faster = 1 < width <= _MAX_BOX_WIDTH and n - self.keep_count > 0.7 * width**2
        return BoxTree if is_box_faster else RowTree

    def _run_slices(
        self, slices: Sequence[tuple[SearchTree | SubsetTree, int]]
    ) -> list[TreeSolution | None]:
        """Run the slices on all threads; or in order if they could reach `node_limit`."""
        max_node_count = sum(
            work // (_MIN_NODE_WORK_PER_COLUMN * tree.width) + 1 for tree, work in slices
        )
        if self.node_limit is None or self.node_count + max_node_count <= self.node_limit:
            return self.thread_pool.map(self._resume_tree, slices)
        return [self._resume_tree(tree_slice) for tree_slice in slices]

    def _resume_tree(self, tree_slice: tuple[SearchTree | SubsetTree, int]) -> TreeSolution | None:
        """Run one slice, in steps that cannot exceed `node_limit`."""
        (tree, work_limit), solution = tree_slice, None
        initial_work = int(tree.state[2])
        while tree.state[0] >= 0 and not (solution or self.is_stopped()):
            work, initial_node_count = initial_work + work_limit - tree.state[2], tree.state[1]
            if work <= 0:
                break
            if self.node_limit is not None and not self.is_root:
                remaining_nodes = self.node_limit - self.node_count
                if remaining_nodes == 0:
                    self.thread_pool.deadline.request_stop("node_limit")
                    break
                work = min(work, remaining_nodes * _MIN_NODE_WORK_PER_COLUMN * tree.width)
            solution = tree.resume_search(int(work))
            with self._lock:
                self.node_count += 0 if self.is_root else int(tree.state[1] - initial_node_count)
        with self._lock:
            self.work += _SLICE_WORK + int(tree.state[2]) - initial_work
        return solution
