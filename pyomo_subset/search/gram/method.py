"""The SearchMethod on the Gram matrix."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.tree import BRANCH_DTYPE, NodeStack
from pyomo_subset.search.common.tree_search import TreeSearch
from pyomo_subset.search.common.worker import TreeKernel
from pyomo_subset.search.gram.bounds.cuts import CUT_ROW_COUNT
from pyomo_subset.search.gram.bounds.relaxation import EXTRA_ROW_COUNT
from pyomo_subset.search.gram.kernel_input import KernelInput
from pyomo_subset.search.gram.primal_heuristic import TabuHeuristic
from pyomo_subset.search.gram.tree import search_tree
from pyomo_subset.search.gram.workspace import (
    BUFFER_COUNT,
    NODE_STATE_DTYPE,
    NULL_START,
    ScratchSpace,
)
from pyomo_subset.search.solution_pool import SolutionPool

_MAX_STACK_BYTES = 1 << 28
_MAX_SERIAL_COLUMNS = 200
# With fewer columns, cuts cost more than the tree; with more, a round delays the time limit.
_CUT_COLUMN_COUNTS = range(32, 401)


@dataclass(frozen=True, eq=False)
class GramSearch(TreeSearch):
    """The tree search on least-squares nodes."""

    kernel_input: KernelInput

    @property
    def root_status(self) -> np.ndarray:
        """Each term's status at the root."""
        return self.kernel_input.root_status

    @property
    def has_short_slices(self) -> bool:
        """Whether slices may run on the calling thread without delaying Ctrl-C."""
        return len(self.kernel_input.data.term_of_column) <= _MAX_SERIAL_COLUMNS

    def is_enumerated(self, root_state: Any) -> bool:
        """Return whether the root is in forward form."""
        return bool(root_state["is_forward"])

    def create_heuristic(self, pool: SolutionPool, deadline: Deadline) -> TabuHeuristic:
        """Return a heuristic for `pool`; its restarts are too short to need `deadline`."""
        return TabuHeuristic(self.kernel_input, pool)

    def allocate_tree(self, pool: SolutionPool) -> TreeKernel:
        """Return the kernel and new arrays for one thread."""
        kernel_input = self.kernel_input
        column_count, term_count = (
            len(kernel_input.data.term_of_column),
            len(kernel_input.root_status),
        )
        slot_count = 32
        while slot_count > 4 and slot_count * 16 * column_count**2 > _MAX_STACK_BYTES:
            slot_count //= 2
        # Groups need the columns' weights, and one set of cuts cannot suit every size of a path.
        has_groups = len(kernel_input.data.column_group) > 0
        has_cuts = column_count in _CUT_COLUMN_COUNTS and not (has_groups or pool.per_size)
        row_count = 2 * column_count + EXTRA_ROW_COUNT + CUT_ROW_COUNT * has_cuts
        stack = NodeStack(
            states=np.zeros(term_count + 1, NODE_STATE_DTYPE),
            branches=np.zeros(term_count + 1, BRANCH_DTYPE),
            slot_depths=np.zeros(slot_count, np.int64),
            matrices=allocate_padded(slot_count, row_count, column_count),
            vectors=allocate_padded(
                slot_count,
                NULL_START + min(column_count, kernel_input.data.degrees_of_freedom) + 1,
                column_count,
            ),
            columns=np.zeros((slot_count, column_count), np.int64),
            rss_lower_bounds=np.zeros(column_count + 1),
        )
        matrix_order = min(column_count, kernel_input.data.degrees_of_freedom) + 1
        scratch = ScratchSpace(
            matrices=allocate_padded(2, matrix_order, column_count + 1),
            buffers=allocate_padded(BUFFER_COUNT, column_count + 1),
            residuals=allocate_padded(column_count + 1, kernel_input.data.rank),
        )
        search = partial(search_tree, kernel_input.data, kernel_input.constraint_table)
        return TreeKernel(search, stack, scratch)
