"""The best subsets found, each refitted by QR, and the cutoffs that they imply for the search."""

import bisect
import threading
from collections.abc import Callable
from math import inf
from typing import NamedTuple

import numpy as np

from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.precision import OPTIMALITY_TOLERANCE
from pyomo_subset.search.common.trail import Cutoffs

# Exceeds the scaled RSS of every subset.
RSS_UPPER_BOUND = 2.0


class PoolSolution(NamedTuple):
    """A fitted subset, ordered by value, size, sum of term costs, then lowest term indices."""

    quantized_value: float
    size: int
    tie_break_key: tuple[int, bytes, int, bytes]
    selected: np.ndarray
    fit: LeastSquares


class SolutionPool:
    """The `top` best subsets, one per column span: over all sizes, or for each size.

    Values are quantized to a resolution between rounding error and the optimality tolerance. That
    makes the order total, so the result does not depend on the order of insertion.
    """

    def __init__(self, problem: Problem, top: int = 1, per_size: bool = False) -> None:
        self.problem, self.top, self.per_size = problem, top, per_size
        self._value_resolution = min(max(1e-10 * problem.design.n, 1e-6), 5e-5)
        self._solutions_by_size: dict[int, list[PoolSolution]] = {}
        self._stored_masks: set[bytes] = set()
        self._lock = threading.Lock()
        self._has_cost = problem.costs > 0
        self._max_rss = np.where(problem.objective.size_penalties < inf, RSS_UPPER_BOUND, -inf)
        # By size, a lower bound on the exact value of the subsets with a large rounding error.
        self.unresolved_bounds = np.full(len(self._max_rss), inf)
        # By size, a proved lower bound on the scaled RSS of every subset that could still enter.
        self.rss_lower_bounds = np.zeros(len(self._max_rss))
        self._tied_incumbents: dict[int, np.ndarray] = {}
        self._active_sizes = np.ones(len(self._max_rss), dtype=bool)
        self._cutoffs: Cutoffs | None = None
        # Called with each solution that becomes the best of the pool, or of its size.
        self.on_incumbent: Callable[[PoolSolution], None] | None = None

    def get_solutions(self) -> list[PoolSolution]:
        """Return the stored solutions: best first, or by size."""
        with self._lock:
            return [
                solution
                for key in sorted(self._solutions_by_size)
                for solution in self._solutions_by_size[key]
            ]

    def restrict_sizes(self, active_sizes: np.ndarray) -> None:
        """Exclude from the cutoffs every size outside the mask `active_sizes`."""
        with self._lock:
            self._active_sizes, self._cutoffs = active_sizes, None

    def is_within_cutoff(self, size: int, rss: float) -> bool:
        """Return whether the scaled `rss` is at most the cutoff of `size`."""
        return bool(rss <= self._max_rss[size])

    def get_cutoffs(self) -> Cutoffs:
        """Return a snapshot of the cutoffs, which later calls of `add_solution` do not modify."""
        with self._lock:
            if self._cutoffs is None:
                max_rss = np.where(self._active_sizes, self._max_rss, -inf)
                tie_indices = np.full(len(max_rss), -1)
                tied_incumbents = np.empty((len(self._tied_incumbents), len(self._has_cost)), bool)
                for index, (size, selected) in enumerate(self._tied_incumbents.items()):
                    tie_indices[size], tied_incumbents[index] = index, selected
                suffix_max_cutoffs = np.maximum.accumulate(max_rss[::-1])[::-1].copy()
                self._cutoffs = Cutoffs(max_rss, suffix_max_cutoffs, tie_indices, tied_incumbents)
            return self._cutoffs

    def add_solution(
        self, selected: np.ndarray, refit: Callable[[np.ndarray], LeastSquares] | None = None
    ) -> None:
        """Refit the mask `selected`, and store it if it is feasible and among the `top` best.

        `refit` replaces `Problem.fit_subset`, for a caller that has a warm start.
        """
        problem = self.problem
        is_stored = selected.tobytes() in self._stored_masks
        if is_stored or not problem.constraints.is_feasible_subset(selected):
            return
        size = problem.compute_size(selected)
        if problem.objective.size_penalties[size] == inf:
            return
        if (cost := int(problem.costs.dot(selected))) > size:
            selected = problem.ranks.drop_redundant_terms(selected, problem.constraints)
            cost = int(problem.costs.dot(selected))
        mask_bytes, fit = selected.tobytes(), (refit or problem.fit_subset)(selected)
        lexicographic_key = (self._has_cost > selected).tobytes()
        tie_break_key = (cost, lexicographic_key, mask_bytes.count(1), mask_bytes)
        solution = PoolSolution(
            self._quantize_value(fit.rss, size), size, tie_break_key, selected.copy(), fit
        )
        if (error := problem.estimate_rounding_error(fit)) > OPTIMALITY_TOLERANCE:
            with self._lock:
                lower_bound = problem.objective.compute_value(fit.rss, size) - error
                self.unresolved_bounds[size] = min(self.unresolved_bounds[size], lower_bound)
        with self._lock:
            solutions = self._solutions_by_size.setdefault(size if self.per_size else 0, [])
            if mask_bytes in self._stored_masks or (
                len(solutions) == self.top and solution[:3] > solutions[-1][:3]
            ):
                return
            duplicate_index = self._find_same_span_index(solution, solutions)
            if duplicate_index is not None and solutions[duplicate_index][:3] < solution[:3]:
                return
            if duplicate_index is not None or len(solutions) == self.top:
                evicted = solutions.pop(-1 if duplicate_index is None else duplicate_index)
                self._stored_masks.remove(evicted.tie_break_key[-1])
            bisect.insort(solutions, solution, key=lambda item: item[:3])
            self._stored_masks.add(mask_bytes)
            if len(solutions) == self.top:
                self._update_cutoffs(solutions[-1])
            if solutions[0] is solution and (on_incumbent := self.on_incumbent):
                on_incumbent(solution)

    def _quantize_value(self, rss: float, size: int) -> float:
        value = self.problem.objective.compute_value(rss, size)
        return value if value == -inf else round(value / self._value_resolution)

    def _find_same_span_index(
        self, solution: PoolSolution, solutions: list[PoolSolution]
    ) -> int | None:
        """Return the index in `solutions` of the one with the span of `solution`, or None."""
        problem = self.problem
        if self.top == 1 or (problem.ranks.is_additive and self._has_cost.all()):
            return None
        tolerance = inf if solution.quantized_value == -inf else 1e-6 * solution.fit.rss
        for index, other in enumerate(solutions):
            if abs(other.fit.rss - solution.fit.rss) <= tolerance:
                subsets = (solution.selected, other.selected, solution.selected | other.selected)
                if len(set(map(problem.compute_size, subsets))) == 1:
                    return index
        return None

    def _update_cutoffs(self, worst_solution: PoolSolution) -> None:
        """Tighten the cutoffs to admit only subsets that could replace `worst_solution`."""
        design, objective = self.problem.design, self.problem.objective
        size, quantized_value = worst_solution.size, worst_solution.quantized_value
        sizes = slice(size, size + 1) if self.per_size else slice(None)
        max_value = (quantized_value + 0.5) * self._value_resolution
        cutoffs = objective.compute_loss_cutoffs(max_value)[sizes]
        scaled_cutoffs = np.minimum(
            np.maximum(cutoffs / design.y_scale**2, design.exact_rss), RSS_UPPER_BOUND
        )
        self._max_rss[sizes] = np.where(cutoffs > -inf, scaled_cutoffs, -inf)
        if not self.per_size:
            self._tied_incumbents.clear()
            if quantized_value == -inf:
                self._max_rss[size + 1 :] = -inf
        is_independent = worst_solution.tie_break_key[0] == size
        min_rss = design.r0 * design.y_scale**2
        if is_independent and quantized_value <= self._quantize_value(min_rss, size):
            self._tied_incumbents[size] = worst_solution.selected
        self._cutoffs = None
