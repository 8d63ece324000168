"""The state of one search of a PricedProblem, between slices of its kernel."""

import math

import numpy as np

from pyomo_subset.runtime.simd import allocate_padded
from pyomo_subset.search.common.trail import FIXED_IN, FIXED_OUT, FREE
from pyomo_subset.search.embedded.priced.problem import PricedProblem
from pyomo_subset.search.embedded.priced.tree import search_priced_tree
from pyomo_subset.search.embedded.priced.workspace import (
    COEF,
    COUNTER_DTYPE,
    MULTIPLIERS,
    SLOPES,
    STATE_DTYPE,
    TRIAL,
    OpenNodes,
)
from pyomo_subset.search.gram.workspace import (
    BUFFER_COUNT,
    NULL_START,
    PERSPECTIVE_MULTIPLIERS,
    ScratchSpace,
)

_INITIAL_BARRIER = 0.1


class PricedSearch:
    """Finds the assignments of `problem` whose cost is below a cutoff."""

    def __init__(self, problem: PricedProblem) -> None:
        self._constant, self._unit = problem.constant, float(problem.prices.mean())
        self._binaries = problem.binaries
        regression_count, count = problem.coef.shape
        self._nodes = nodes = OpenNodes(
            states=np.zeros(count + 1, STATE_DTYPE),
            statuses=np.full((count + 1, count), FREE, np.int8),
            binaries=np.tile(np.arange(count), (count + 1, 1)),
            covariances=allocate_padded(count + 1, regression_count, count, count),
            vectors=allocate_padded(count + 1, TRIAL + 1, regression_count, count),
        )
        nodes.states[0] = count, 0.0, 0.0, _INITIAL_BARRIER, 1.0
        nodes.covariances[0, :, :, :count] = problem.covariances
        nodes.vectors[0, COEF, :, :count] = problem.coef / math.sqrt(self._unit)
        nodes.vectors[0, MULTIPLIERS, :, :count] = problem.multipliers
        nodes.vectors[0, SLOPES, :, :count] = np.sqrt(problem.prices / self._unit)
        self._counters = np.zeros(1, COUNTER_DTYPE)[0]
        self._counters["open_count"] = 1
        vectors = allocate_padded(NULL_START, count + 1)
        vectors[PERSPECTIVE_MULTIPLIERS] = 1.0
        scratch = ScratchSpace(
            allocate_padded(3, count + 1, count + 1),
            allocate_padded(BUFFER_COUNT, count + 1),
            allocate_padded(1, count),
        )
        self._workspace = allocate_padded(count, count + 1), vectors, scratch

    @property
    def open_count(self) -> int:
        """The number of open nodes."""
        return int(self._counters["open_count"])

    @property
    def node_count(self) -> int:
        """The number of nodes that were bounded."""
        return int(self._counters["node_count"])

    @property
    def work_nanoseconds(self) -> float:
        """A deterministic estimate of the time spent."""
        return float(self._counters["work_nanoseconds"])

    def find_leaf(self, cutoff: float, work_limit: float, node_limit: float) -> bool:
        """Search within the limits; return whether the next open node is a leaf below `cutoff`."""
        limits = (cutoff - self._constant) / self._unit, float(work_limit), float(node_limit)
        return bool(search_priced_tree(self._nodes, self._counters, *self._workspace, *limits))

    def pop_node(self, bounds: np.ndarray) -> tuple[float, np.ndarray]:
        """Remove the next open node; return its bound, and `bounds` with its binaries fixed."""
        self._counters["open_count"] -= 1
        state, status = self._nodes.states[self.open_count], self._nodes.statuses[self.open_count]
        bound = self._constant + self._unit * float(max(state["bound"], state["value"]))
        tightened = bounds.copy()
        tightened[0, self._binaries[status == FIXED_IN]] = 1.0
        tightened[1, self._binaries[status == FIXED_OUT]] = 0.0
        return bound, tightened
