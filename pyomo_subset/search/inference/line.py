"""Prove the region of one line, wherever it has enough probability to matter.

A competitor's RSS is a quadratic in the position t, with curvature at most the variance v. Between
points a and b it is therefore at least its chord minus `v (t - a)(b - t)`. If it exceeds its cutoff
by `v r_a^2` at a and by `v r_b^2` at b, and `b - a <= r_a + r_b`, it cannot win between them. So
two searches, each for all subsets within such a radius, prove the whole segment.
"""

import math
from itertools import pairwise

from pyomo_subset.search.inference.competitors import CompetitorSearch
from pyomo_subset.search.inference.pivot import Interval, Pivot

# The largest fraction of the region's probability, on either side of the estimate, without a proof.
_MAX_UNPROVED_FRACTION = 1e-6
# A smaller p-value is only proved to be smaller. Its digits may need thousands of searches.
_NEGLIGIBLE_P_VALUE = 1e-9
# Keeps rounding error from leaving a gap between two radii.
_STEP_FRACTION = 0.999


class Line:
    """One estimate's line, with its exact `region`."""

    def __init__(self, region: list[Interval], pivot: Pivot) -> None:
        self.region, self._pivot = region, pivot

    def find_limit(self, log_odds: float) -> float:
        """Return the mean at which a smaller estimate has `log_odds`; infinite if there is none."""
        while True:
            region = self.region
            mean, is_found = self._pivot.find_mean(region, log_odds)
            self._prove_region(mean)
            if self.region == region:
                return mean if is_found else math.copysign(math.inf, -log_odds)

    def compute_p_value(self, mean: float) -> float:
        """Return the selective p-value of `mean`."""
        self._prove_region(mean, _NEGLIGIBLE_P_VALUE / 2)
        return self._pivot.compute_p_value(self.region, mean)

    def _prove_region(self, mean: float, min_odds: float = 0.0) -> None:
        """Make `region` exact wherever it matters at `mean`."""


class SearchedLine(Line):
    """A Line whose `region` is a superset of the true one, until searches at points prove it."""

    def __init__(self, search: CompetitorSearch, index: int, pivot: Pivot, radius: float) -> None:
        """`radius` is that of the search at the observed response, which all lines share."""
        super().__init__(search.regions[index], pivot)
        self._search, self._index, self._radii = search, index, {0.0: radius}

    def _prove_region(self, mean: float, min_odds: float = 0.0) -> None:
        while interval := self._find_unproved_interval(mean, min_odds):
            position = self._choose_position(*interval, mean)
            if (radius := self._search.search_point(self._index, position)) is not None:
                self._radii[position] = radius
            self.region = self._search.regions[self._index]

    def _find_unproved_interval(self, mean: float, min_odds: float) -> Interval | None:
        """Return the most probable interval that needs a proof at `mean`, if there is one.

        No interval does if the odds of one side of the estimate are proved to be below `min_odds`.
        """
        unproved = self._list_unproved_intervals()
        masses = self._pivot.compute_log_masses(self.region, mean, unproved)
        side_masses = self._pivot.compute_side_masses(self.region, mean)
        fractions = {
            interval: math.exp(min(mass - side_masses[interval[0] >= 0], 0.0))
            for interval, mass in zip(unproved, masses, strict=True)
            if mass > -math.inf
        }
        if sum(fractions.values()) <= _MAX_UNPROVED_FRACTION:
            return None
        is_above = side_masses[1] > side_masses[0]
        proved_fraction = 1 - sum(
            f for (lower, _), f in fractions.items() if (lower >= 0) == is_above
        )
        if math.exp(min(side_masses) - max(side_masses)) < min_odds * proved_fraction:
            return None
        return max(fractions, key=fractions.__getitem__)

    def _list_unproved_intervals(self) -> list[Interval]:
        """Return the region's parts without a proof, split at the searched points, such as 0."""
        radii = {-math.inf: 0.0, **self._radii, math.inf: 0.0}
        return [
            (max(lower, start), min(upper, stop))
            for start, stop in pairwise(sorted(radii))
            if stop - start > radii[start] + radii[stop]
            for lower, upper in self.region
            if max(lower, start) < min(upper, stop)
        ]

    def _choose_position(self, lower: float, upper: float, mean: float) -> float:
        """Return the point nearest `mean`, or one step from a searched end that is near to it."""
        target = min(max(mean, lower), upper)
        for start, stop in ((lower, upper), (upper, lower)):
            if start in self._radii:
                step = _STEP_FRACTION * (self._radii[start] + self._search.radius)
                if stop in self._radii:
                    step = min(step, (upper - lower) / 2)
                if abs(target - start) <= step:
                    return min(max(start + math.copysign(step, stop - start), lower), upper)
        return target
