"""One thread's depth-first search: its node stack, and the loading and splitting of subproblems."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.search.common.protocols import Subproblem
from pyomo_subset.search.common.trail import CURSOR_DTYPE, FIXED_IN, FREE, Cutoffs, Trail
from pyomo_subset.search.common.tree import LEAF_FOUND, TREE_EXHAUSTED, NodeStack
from pyomo_subset.search.solution_pool import SolutionPool


class TreeKernel(NamedTuple):
    """What differs between losses: a kernel with its data bound, and one thread's arrays for it.

    Attributes:
        refit_leaf: Fits a subset from its node's vectors, where that is faster than from scratch.
    """

    search_tree: Callable[..., int]
    stack: NodeStack
    scratch: Any
    refit_leaf: Callable[[np.ndarray, np.ndarray], LeastSquares] | None = None


class TreeWorker:
    """Searches one Subproblem at a time, whose node is an array of term statuses."""

    def __init__(
        self, tree: TreeKernel, pool: SolutionPool, get_cutoffs: Callable[[], Cutoffs]
    ) -> None:
        self._tree, self._stack, self._pool, self._get_cutoffs = tree, tree.stack, pool, get_cutoffs
        self._pending_term = -1
        self._cursor = np.zeros(1, CURSOR_DTYPE)[0]
        term_count = len(tree.stack.states) - 1
        self._trail = Trail(
            np.zeros(term_count, np.int8), np.zeros(term_count + 1, np.int64), self._cursor
        )

    @property
    def work_nanoseconds(self) -> float:
        """A deterministic estimate of the time spent on this worker's own tree."""
        return float(self._cursor["work_nanoseconds"])

    @property
    def node_count(self) -> int:
        """The number of nodes that this worker has created."""
        return int(self._cursor["node_count"])

    @property
    def is_blocked(self) -> bool:
        """Whether the last slice ended at a branching that exceeded its node budget."""
        return self._pending_term >= 0

    def load_subproblem(self, subproblem: Subproblem) -> None:
        """Reset the stack and the trail to the root of `subproblem`."""
        cursor, stack, trail = self._cursor, self._stack, self._trail
        trail.status[:], stack.rss_lower_bounds[:] = subproblem
        self._pending_term = -1
        # The sentinel term is in every row, so that all constraints are propagated at the root.
        trail.fixed_terms[0] = len(trail.status)
        cursor["fixed_count"], cursor["propagated_count"], cursor["depth"], cursor["base_depth"] = (
            1,
            0,
            0,
            0,
        )
        sizes = np.flatnonzero(subproblem.rss_lower_bounds < np.inf)
        stack.slot_depths[0] = 0
        stack.states[:1] = 0
        state = stack.states[0]
        state["free_count"] = -1
        state["min_size"], state["max_size"] = (sizes[0], sizes[-1]) if len(sizes) else (0, -1)

    def run_slice(self, nanoseconds: float, node_budget: int) -> bool:
        """Search for about `nanoseconds`, or up to a leaf; return whether open nodes remain."""
        outcome = self._tree.search_tree(
            self._get_cutoffs(),
            self._trail,
            self._stack,
            self._tree.scratch,
            self.work_nanoseconds + nanoseconds,
            int(self._cursor["node_count"]) + node_budget,
            self._pending_term,
        )
        # An empty slice does not consume the pending term.
        if nanoseconds:
            self._pending_term = max(outcome, -1)
        if outcome == LEAF_FOUND:
            self._add_leaf(self._trail.status == FIXED_IN)
        return bool(outcome != TREE_EXHAUSTED)

    def cancel_search(self) -> None:
        """Interrupt the current slice, from any thread. The worker cannot be used afterwards."""
        self._cursor["is_cancelled"] = True

    def get_rss_lower_bounds(self) -> np.ndarray:
        """Return, by size, a lower bound on the scaled RSS of this worker's open nodes."""
        state = self._stack.states[self._cursor["base_depth"]]
        rss_lower_bounds = np.full(len(self._stack.rss_lower_bounds), np.inf)
        sizes = slice(state["min_size"], state["max_size"] + 1)
        rss_lower_bounds[sizes] = self._stack.rss_lower_bounds[sizes]
        return rss_lower_bounds

    def split_subproblem(self) -> Subproblem | None:
        """Remove and return the shallowest open node, or return None if no branch is pending."""
        cursor, trail = self._cursor, self._trail
        if cursor["base_depth"] == cursor["depth"]:
            return None
        branch, status = self._stack.branches[cursor["base_depth"]], trail.status.copy()
        status[trail.fixed_terms[branch["trail_length"] : cursor["fixed_count"]]] = FREE
        status[branch["term"]] = branch["sibling_status"]
        rss_lower_bounds = self.get_rss_lower_bounds()
        cursor["base_depth"] += 1
        return Subproblem(status, rss_lower_bounds)

    def export_subproblems(self) -> list[Subproblem]:
        """Return all open nodes as subproblems, shallowest first."""
        return [
            *iter(self.split_subproblem, None),
            Subproblem(self._trail.status.copy(), self.get_rss_lower_bounds()),
        ]

    def _add_leaf(self, selected: np.ndarray) -> None:
        vectors = self._stack.vectors[self._cursor["depth"] % len(self._stack.slot_depths)]
        refit_leaf = self._tree.refit_leaf
        self._pool.add_solution(selected, refit_leaf and partial(refit_leaf, vectors))
