"""Collect a solver's bounds and incumbents from its callbacks."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pyomo_subset.runtime.deadline import read_clock

# Solvers write infinity as 1e20, 1e40 or 1e100.
INFINITY = 1e19
# After the root node, the bound is sampled at this share of the elapsed time, or at the minimum.
_INTERVAL_SHARE, _MIN_INTERVAL_SECONDS = 0.01, 0.002


class BoundSample(NamedTuple):
    """A dual bound on the solver's objective, at a `read_clock` time."""

    time: float
    nodes: int
    bound: float


class IncumbentSample(NamedTuple):
    """An unverified incumbent, with the value of each of the solver's columns."""

    time: float
    nodes: int
    objective: float
    values: Sequence[float]


class SolverMonitor:
    """The samples of one solver run. Callbacks run at every node, so most must return at once."""

    def __init__(self) -> None:
        self.bounds: list[BoundSample] = []
        self.incumbents: list[IncumbentSample] = []
        self._start_time = self._next_time = time.perf_counter()
        self._best_objective = INFINITY

    def is_due(self) -> bool:
        """Return whether to sample the bound now; always True until the root node has ended."""
        return time.perf_counter() >= self._next_time

    def record_bound(self, bound: float, node_count: float) -> None:
        """Record `bound` if it is new, and schedule the next sample."""
        bound = bound if abs(bound) < INFINITY else -math.inf
        if not self.bounds or bound != self.bounds[-1].bound:
            self.bounds.append(BoundSample(read_clock(), int(node_count), bound))
        if node_count > 1:
            now = time.perf_counter()
            interval = max(_INTERVAL_SHARE * (now - self._start_time), _MIN_INTERVAL_SECONDS)
            self._next_time = now + interval

    def record_incumbent(
        self, objective: float, node_count: float, read_values: Callable[[], Sequence[float]]
    ) -> None:
        """Record a solution if `objective` is the best so far; only then call `read_values`."""
        if objective < self._best_objective:
            sample = IncumbentSample(read_clock(), int(node_count), objective, read_values())
            self._best_objective = objective
            self.incumbents.append(sample)
