"""The linear bound under a criterion, within a node's ranges of the RSS and the size."""

import math
from typing import NamedTuple

import numpy as np

from pyomo_subset.search.embedded.model import EmbeddedRegression


class Chord(NamedTuple):
    """`criterion >= rss_constant + rss_slope * rss + size_constant + size_slope * size`."""

    rss_slope: float
    rss_constant: float
    size_slope: float
    size_constant: float

    def compute_gaps(
        self, regression: EmbeddedRegression, point: np.ndarray
    ) -> tuple[float, float]:
        """Return how far the loss and the penalty lie above their lines at `point`."""
        objective, rss, size = (
            regression.objective,
            point[regression.rss],
            point[regression.size],
        )
        penalty = np.interp(size, objective.sizes, objective.size_penalties[objective.sizes])
        return (
            0.0
            if objective.variance
            else objective.compute_loss(rss) - self.rss_constant - self.rss_slope * rss,
            penalty - self.size_constant - self.size_slope * size,
        )


def compute_chord(regression: EmbeddedRegression, bounds: np.ndarray, size: float) -> Chord:
    """Return the loss's chord, plus the line under the penalties that is highest at `size`."""
    objective = regression.objective
    min_rss, max_rss = bounds[:, regression.rss].tolist()
    rss_slope = objective.row_count / min_rss if max_rss < math.inf else 0.0
    if objective.variance:
        rss_slope = 1 / objective.variance
    elif min_rss < max_rss < math.inf:
        excess = (max_rss - min_rss) / min_rss
        rss_slope *= math.log1p(excess) / excess
    min_size, max_size = bounds[:, regression.size]
    sizes = objective.sizes[(objective.sizes >= min_size) & (objective.sizes <= max_size)]
    penalties, size_slope = objective.size_penalties[sizes], 0.0
    if len(sizes) > 1:
        split = min(max(int(np.searchsorted(sizes, size)), 1), len(sizes) - 1)
        rises = penalties[split:] - penalties[:split, None]
        size_slope = (rises / (sizes[split:] - sizes[:split, None])).min(axis=1).max()
    rss_constant = objective.compute_loss(min_rss) - rss_slope * min_rss
    size_constant = (penalties - size_slope * sizes).min(initial=math.inf)
    return Chord(rss_slope, rss_constant, size_slope, size_constant)
