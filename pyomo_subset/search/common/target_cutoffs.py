"""Artificial cutoffs that rise from the root's bound towards the solution pool's cutoffs.

A depth-first tree keeps a node near the root open, so its bound hardly moves. A pass over the tree
with lower cutoffs is exponentially smaller, and once exhausted it proves them as lower bounds.
"""

from math import log

import numpy as np

from pyomo_subset.search.common.trail import Cutoffs
from pyomo_subset.search.solution_pool import SolutionPool

# The intended ratio between the work of consecutive passes.
_WORK_GROWTH = 2.5
_INITIAL_STEP_POINTS, _MAX_STEP = 2.0, 0.1
# With more passes than this left, no proof is within reach, and the bound gets half of the time.
_MAX_REACHABLE_PASSES = 30
_WORK_RATIO, _UNREACHABLE_WORK_RATIO = 0.04, 1.0


class TargetCutoffs:
    """The cutoffs of the current pass, and by size the scaled RSS that earlier passes proved."""

    def __init__(self, pool: SolutionPool, root_bounds: np.ndarray) -> None:
        self._pool, self._root_bounds = pool, root_bounds
        self.proved_bounds = self._targets = np.zeros(len(root_bounds))
        # The fraction of the root's gap that the current pass closes, and its last increase.
        self._fraction = self._step = self._previous_work = 0.0

    @property
    def work_ratio(self) -> float:
        """The work that the passes may use, per unit of work on the proof."""
        is_reachable = 1 - self._fraction <= _MAX_REACHABLE_PASSES * self._step
        return _WORK_RATIO if is_reachable else _UNREACHABLE_WORK_RATIO

    def start_pass(self) -> None:
        """Raise the targets by one step, but by at most half of the remaining gap."""
        if not self._step:
            max_gap = self._compute_relative_gaps(self._pool.get_cutoffs().max_rss).max()
            gap_points = self._pool.problem.design.n * float(max_gap)
            self._step = min(_INITIAL_STEP_POINTS / max(gap_points, 1.0), _MAX_STEP)
        self._fraction = min(self._fraction + self._step, (1 + self._fraction) / 2)
        self._targets = np.full(len(self._targets), np.inf)

    def finish_pass(self, work: float) -> None:
        """Record the targets as proved, and adapt the step to the `work` that the pass took."""
        self.proved_bounds = np.maximum(self.proved_bounds, self._targets)
        growth = work / self._previous_work if self._previous_work else 1.0
        step_ratio = log(_WORK_GROWTH) / log(max(growth, _WORK_GROWTH**0.5))
        self._step, self._previous_work = min(self._step * max(step_ratio, 0.5), _MAX_STEP), work

    def update_cutoffs(self) -> Cutoffs:
        """Return the cutoffs of the next slice. Within a pass, they fall with the pool's."""
        cutoffs = self._pool.get_cutoffs()
        gaps = self._compute_relative_gaps(cutoffs.max_rss)
        # Unless each size is reported, only the weakest size's bound matters.
        factors = 1 - (1 - self._fraction) * (gaps if self._pool.per_size else gaps.max())
        self._targets = np.minimum(self._targets, cutoffs.max_rss * factors)
        suffix_max_cutoffs = np.maximum.accumulate(self._targets[::-1])[::-1].copy()
        return cutoffs._replace(max_rss=self._targets, suffix_max_cutoffs=suffix_max_cutoffs)

    def _compute_relative_gaps(self, max_rss: np.ndarray) -> np.ndarray:
        max_rss = np.maximum(max_rss, np.finfo(float).tiny)
        return 1 - np.minimum(self._root_bounds, max_rss) / max_rss
