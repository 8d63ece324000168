"""The subsets that could replace the selected one, as the response moves along a line.

On the line `r + t d`, with d in the selected span, the selected subset's RSS is constant. So is
the RSS at which a subset of each size ties with it: that size's cutoff. A competitor's RSS is
`r0 + |e + t v|^2`, for its residuals e of r and v of d, so it wins on one interval of t at most.
"""

import math

import numpy as np
from scipy.linalg import lapack

from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.inference.enumeration import SubsetEnumerator
from pyomo_subset.search.inference.pivot import Interval

# A competitor spans a direction if its residual is below this fraction of a standard error.
_SPAN_TOLERANCE = 1e-8
# The radius, in standard errors, adapts so that a search finds about this many subsets.
_TARGET_SUBSET_COUNT = 6
_MIN_RADIUS, _INITIAL_RADIUS, _MAX_RADIUS, _RADIUS_FACTOR = 0.25, 1.0, 4.0, 1.25


class CompetitorSearch:
    """Finds competitors at points of several lines, and removes where they win from each line.

    Attributes:
        regions: By line, the sorted intervals on which no competitor found so far wins.
        radius: The radius that the next search will try to prove.
    """

    def __init__(
        self,
        problem: Problem,
        cutoffs: np.ndarray,
        directions: np.ndarray,
        variance: float,
        deadline: Deadline,
    ) -> None:
        """`directions` has a column per line, of squared norm at most the scaled `variance`."""
        self._problem, self._cutoffs, self._variance = problem, cutoffs, variance
        self._responses = np.asfortranarray(np.column_stack([problem.design.r, directions]))
        self._enumerator = SubsetEnumerator(problem, cutoffs, deadline)
        self._visited_masks: set[bytes] = set()
        self.regions = [[(-math.inf, math.inf)] for _ in directions.T]
        self.radius = _INITIAL_RADIUS

    def search_point(self, line: int, position: float) -> float | None:
        """Find every subset within `radius^2 * variance` of its cutoff at `position` on `line`.

        Returns:
            That radius; or None, as soon as a competitor removes `position` from the region.
        """
        enumerator = self._enumerator
        enumerator.set_response(self._responses[:, 0] + position * self._responses[:, 1 + line])
        enumerator.set_gap(self.radius**2 * self._variance)
        count, max_count = 0, _TARGET_SUBSET_COUNT
        for selected in enumerator.generate_subsets():
            if self._add_competitor(selected) and not any(
                lower <= position <= upper for lower, upper in self.regions[line]
            ):
                return None
            if (count := count + 1) > max_count:
                self.radius = max(self.radius / _RADIUS_FACTOR, _MIN_RADIUS)
                max_count *= 2
                enumerator.set_gap(self.radius**2 * self._variance)
        radius = self.radius
        if count <= _TARGET_SUBSET_COUNT / 2:
            self.radius = min(radius * _RADIUS_FACTOR, _MAX_RADIUS)
        return radius

    def _add_competitor(self, selected: np.ndarray) -> bool:
        """Remove from each region the interval where `selected` wins; return False if it is old."""
        problem, design = self._problem, self._problem.design
        if (mask_bytes := selected.tobytes()) in self._visited_masks:
            return False
        self._visited_masks.add(mask_bytes)
        if not problem.is_feasible_subset(selected):
            return False
        size, columns = problem.compute_size(selected), problem.get_columns(selected)
        if size < len(columns):
            columns = design.find_independent_columns(columns)
        residuals = self._responses
        if len(columns):
            residuals = lapack.dgels(design.R[:, columns], residuals)[1][len(columns) :]
        squared_norm, *products = (residuals[:, 0] @ residuals).tolist()
        # The selected subset is optimal only up to a tolerance, within which this is a tie.
        slack = max(design.r0 + squared_norm - float(self._cutoffs[size]), 0.0)
        curvatures = np.square(residuals[:, 1:]).sum(axis=0).tolist()
        for line, (curvature, product) in enumerate(zip(curvatures, products, strict=True)):
            discriminant = product**2 - curvature * slack
            if discriminant > 0 and curvature > _SPAN_TOLERANCE**2 * self._variance:
                root = -product - math.copysign(math.sqrt(discriminant), product)
                ends = sorted((root / curvature, slack / root))
                self.regions[line] = _subtract_interval(self.regions[line], *ends)
        return True


def _subtract_interval(intervals: list[Interval], start: float, stop: float) -> list[Interval]:
    """Return the sorted, closed `intervals` without the open interval from `start` to `stop`."""
    return [(lower, min(upper, start)) for lower, upper in intervals if lower <= start] + [
        (max(lower, stop), upper) for lower, upper in intervals if upper >= stop
    ]
