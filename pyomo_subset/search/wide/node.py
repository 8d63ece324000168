"""An open node of the wide search, and the choice of its branching."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyomo_subset.search.common.trail import Cutoffs
from pyomo_subset.search.wide.working_set import Relaxation

# The size is branched on once the chord of the cutoffs causes this fraction of a node's gap.
_MAX_CHORD_ERROR_FRACTION = 0.25
# Slopes are diffuse if the largest is below this fraction of their sum.
_MAX_DIFFUSE_SHARE = 0.2


class LinearBound(NamedTuple):
    """The scaled loss of a subset of size k is at least `intercept - slope * k`."""

    intercept: float
    slope: float

    def evaluate_size(self, size: Any) -> Any:
        """Return the bound at `size`, a number or an array."""
        return self.intercept - self.slope * size


_ZERO_BOUND = LinearBound(0.0, 0.0)


@dataclass(eq=False)
class WideNode:
    """The subsets with `fixed_in`, without `fixed_out`, and of a size in the closed range.

    Attributes:
        fixed_size: The total cost of `fixed_in`.
        bound: A bound that holds over all columns.
        relaxation: This node's last relaxation, or else its parent's.
        restricted_bound: The bound of its own relaxation, over the working set only.
        needs_solve: Whether the relaxation must be solved before the node is branched on.
        priority: Nodes with the lowest one are processed first.
    """

    fixed_in: np.ndarray
    fixed_out: np.ndarray
    fixed_size: int
    min_size: int
    max_size: int
    bound: LinearBound
    relaxation: Relaxation | None = None
    restricted_bound: LinearBound = _ZERO_BOUND
    needs_solve: bool = True
    solve_count: int = 0
    priority: float = 0.0

    def __lt__(self, other: "WideNode") -> bool:
        return self.priority < other.priority


class CutoffCurve:
    """The largest scaled loss, by size, that can enter the pool.

    A slack is a bound less the cutoff; a positive one prunes its size.
    """

    def __init__(self, cutoffs: Cutoffs, min_rss: float) -> None:
        self.source = cutoffs
        # Where only ties remain, as for a constant response, no bound could prune any subset.
        is_open = (cutoffs.max_rss >= min_rss) & (cutoffs.tie_indices < 0)
        self.values = np.where(is_open, cutoffs.max_rss, -np.inf)
        # Where the cutoffs are convex, a linear bound's least slack is at an end of the range.
        finite = np.flatnonzero(self.values > -np.inf)
        span = self.values[finite[0] : finite[-1] + 1] if len(finite) else finite
        self._is_convex = len(span) == len(finite) and _is_convex(span)
        self._first, self._last = (int(finite[0]), int(finite[-1])) if len(finite) else (0, -1)

    def compute_slack(self, node: WideNode, bound: LinearBound) -> float:
        """Return the least slack of `bound` over the sizes of `node`."""
        if self._is_convex and self._first <= node.min_size <= node.max_size <= self._last:
            return min(self._compute_end_slacks(node, bound))
        return float(self._compute_slacks(node, bound).min(initial=np.inf))

    def restrict_sizes(self, node: WideNode) -> bool:
        """Remove the pruned sizes at both ends of the range; return False if none is left."""
        if node.min_size > node.max_size:
            return False
        if max(self._compute_end_slacks(node, node.bound)) > 0:
            sizes = node.min_size + (self._compute_slacks(node, node.bound) <= 0).nonzero()[0]
            if len(sizes) == 0:
                return False
            node.min_size, node.max_size = int(sizes[0]), int(sizes[-1])
        return True

    def compute_chord(self, node: WideNode) -> LinearBound:
        """Return the line through the cutoffs at the ends of the size range of `node`."""
        first, last = self.values.item(node.min_size), self.values.item(node.max_size)
        slope = (first - last) / max(node.max_size - node.min_size, 1)
        return LinearBound(first + slope * node.min_size, slope)

    def select_branching_size(self, node: WideNode) -> int | None:
        """Return the largest size of the lower child, or None if a term should be branched on.

        The relaxation replaces the cutoffs by their chord, and no branching on terms removes that
        error.
        """
        low, high, relaxation = node.min_size, node.max_size, node.relaxation
        if low == high or relaxation is None:
            return None
        # If the relaxation adds at most one term, the larger sizes usually have a better bound.
        if len(relaxation.terms) == 0 or (relaxation.cost < 1 + 1e-6 and is_diffuse(relaxation)):
            return low
        chord, slack = self.compute_chord(node), self.compute_slack(node, node.restricted_bound)
        max_error = _MAX_CHORD_ERROR_FRACTION * abs(slack) + 1e-12
        size = min(max(node.fixed_size + relaxation.cost, low), high)
        if chord.evaluate_size(round(size)) - self.values[round(size)] > max_error:
            return min(int(size), high - 1)
        if not self._is_convex:
            size = low + int(self._compute_slacks(node, node.restricted_bound).argmin())
            if self.values[size] - chord.evaluate_size(size) > max_error:
                return min(size, high - 1)
        return None

    def _compute_end_slacks(self, node: WideNode, bound: LinearBound) -> tuple[float, float]:
        return (
            bound.evaluate_size(node.min_size) - self.values.item(node.min_size),
            bound.evaluate_size(node.max_size) - self.values.item(node.max_size),
        )

    def _compute_slacks(self, node: WideNode, bound: LinearBound) -> np.ndarray:
        sizes = np.arange(node.min_size, node.max_size + 1)
        return bound.evaluate_size(sizes) - self.values[node.min_size : node.max_size + 1]


def _is_convex(values: np.ndarray) -> bool:
    """Return whether `values` are convex, up to 1e-12 of the least one."""
    second_differences = np.diff(values, 2)
    return bool(
        -np.minimum(second_differences, 0).sum() * len(values) <= 1e-12 * values.min(initial=1)
    )


def is_diffuse(relaxation: Relaxation) -> bool:
    """Return whether no free term dominates, so that branching excludes them one at a time."""
    return bool(
        relaxation.magnitudes.max(initial=0) < _MAX_DIFFUSE_SHARE * relaxation.magnitudes.sum()
    )


def select_branching_term(relaxation: Relaxation | None) -> int | None:
    """Return the free term with the largest magnitude, or None if all are zero."""
    if relaxation is None or len(relaxation.terms) == 0:
        return None
    return int(relaxation.terms[relaxation.magnitudes.argmax()])
