"""Sum logistic or Poisson models, first from the subtrees that may weigh most.

A node is a model, and the subsets of it that differ only from some index of the term order on.
None of them has a lower deviance, which with their number at each size bounds their weight.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np

from pyomo_subset.analysis.averaging.batch_fitter import BatchFitter, can_fit_batches
from pyomo_subset.analysis.averaging.sums import WeightSums, compute_min_penalties, sum_solutions
from pyomo_subset.analysis.context import AnalysisContext
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.glm.separation import find_separation
from pyomo_subset.results.solution import RegressionSolution
from pyomo_subset.runtime.thread_pool import ThreadPool

_MAX_BATCH_SIZE = 64
# On smaller data, a fit holds the GIL for most of its time.
_MIN_THREADED_CELLS = 20_000
_MAX_LOG_WEIGHT = 600.0


class _Node(NamedTuple):
    """A model that is not fitted yet, with its subsets from `first_index` on."""

    negative_weight_bound: float
    mask_bytes: bytes
    first_index: int
    value_bound: float
    parent_fit: LeastSquares | None


class GLMAverager:
    """Counts models, with weights relative to the solution `best`."""

    def __init__(self, context: AnalysisContext, best: RegressionSolution, top: int) -> None:
        problem, constraints = context.problem, context.problem.constraints
        assert isinstance(problem.design, GLMDesign)
        self._context, self._design, self._best, self._top = context, problem.design, best, top
        self._solutions = {best.selected.tobytes(): best}
        self._min_costs = problem.costs * ~problem.ranks.dependent_terms
        self._min_penalties = compute_min_penalties(problem)
        root = ~make_mask(problem.term_count, constraints.fixed_out)
        self._heap = [_Node(-math.inf, root.tobytes(), 0, -math.inf, None)]
        # The terms of the best model come first: most subsets without one of them are negligible.
        free_terms = np.flatnonzero(root & ~make_mask(problem.term_count, constraints.fixed_in))
        self._order = free_terms[np.argsort(~best.selected[free_terms], kind="stable")]
        self._log_weights = self._sum_penalty_weights()
        rows = constraints.linear_form
        self._matrix = np.zeros((len(rows), problem.term_count))
        for coefs, row in zip(self._matrix, rows, strict=True):
            np.add.at(coefs, list(row.terms), row.coefs)
        self._limits = np.array([(r.lower - r.tolerance, r.upper + r.tolerance) for r in rows])
        self._batch_fitter = BatchFitter(self._design) if can_fit_batches(self._design) else None
        # If the root is not separated, no model is.
        self._may_separate = True
        self._is_infinite = np.zeros(len(best.fit.coef) + 1, dtype=bool)
        self._mark_infinite_coefficients(best)

    def compute_sums(self, tolerance: float) -> tuple[WeightSums, bool]:
        """Return the sums so far, and whether they meet `tolerance`."""
        [is_complete] = self._context.run_tasks(self._count_models, [tolerance], 1)
        problem = self._context.problem
        solutions = sorted(self._solutions.values(), key=lambda s: (round(s.value, 6), s.size))
        sums = sum_solutions(problem, solutions, self._best.value, self._get_omitted_weight())
        sums = sums._replace(models=sums.models[: self._top], is_infinite=self._is_infinite)
        return sums, bool(is_complete)

    def _get_omitted_weight(self) -> float:
        return -sum(node.negative_weight_bound for node in self._heap)

    def _sum_penalty_weights(self) -> np.ndarray:
        """Return at [i, k] the log of the sum of `exp(-penalty/2)` over the subsets of the terms
        from index i on, each added to a size of k."""
        rows = [-0.5 * self._min_penalties]
        for cost in self._min_costs[self._order[::-1]]:
            rows.append(np.logaddexp(rows[-1], np.append(rows[-1][cost:], [-np.inf] * cost)))
        return np.array(rows[::-1])

    def _count_models(self, tolerance: float, _: object) -> bool:
        """Expand nodes until `tolerance` is met and the best models are known, or until stopped."""
        context, heap = self._context, self._heap
        is_threaded = self._design.X.size >= _MIN_THREADED_CELLS
        pool = ThreadPool(context.thread_count if is_threaded else 1, context.deadline)
        while heap and not context.deadline.stop_flag[0]:
            values = np.array([solution.value for solution in self._solutions.values()])
            weight, omitted = (
                np.exp(-0.5 * (values - self._best.value)).sum(),
                self._get_omitted_weight(),
            )
            if omitted * (1 - tolerance) > tolerance * weight:
                count = min(len(heap) // 3 + 1, _MAX_BATCH_SIZE)
                batch = [heapq.heappop(heap) for _ in range(count)]
            else:
                max_value = np.sort(values)[self._top - 1] if len(values) >= self._top else math.inf
                heap.sort(key=lambda node: node.value_bound)
                batch = [node for node in heap[:4] if node.value_bound < max_value]
                del heap[: len(batch)]
                heapq.heapify(heap)
                if not batch:
                    return True
            fits = pool.map(self._fit_node, list(zip(batch, self._fit_batch(batch), strict=True)))
            for node, fit in zip(batch, fits, strict=True):
                if fit is None:
                    heapq.heappush(heap, node)
                else:
                    self._expand_node(node, fit)
        return not heap

    def _fit_batch(self, batch: list[_Node]) -> list[LeastSquares | None]:
        """Return the fits that converge together, and None for the others."""
        if self._may_separate or self._batch_fitter is None:
            return [None] * len(batch)
        masks = np.array([np.frombuffer(node.mask_bytes, dtype=bool) for node in batch])
        starts = [node.parent_fit or self._design.null_fit for node in batch]
        return self._batch_fitter.fit_models(
            masks[:, self._context.problem.schema.term_of_column], starts
        )

    def _fit_node(self, item: tuple[_Node, LeastSquares | None]) -> LeastSquares | None:
        """Return the fit of a node, unless it has one already; None if the run is stopped."""
        node, fit = item
        if fit or self._context.deadline.stop_flag[0]:
            return fit
        columns = self._context.problem.get_columns(np.frombuffer(node.mask_bytes, dtype=bool))
        fit = self._design.refit_coefficients(columns, node.parent_fit)
        if node.parent_fit is None:
            self._may_separate = find_separation(self._design, columns, fit) is not None
        return fit

    def _expand_node(self, node: _Node, fit: LeastSquares) -> None:
        """Count the model of `node`, and open a child for each term that it may drop first."""
        problem, selected = self._context.problem, np.frombuffer(node.mask_bytes, dtype=bool)
        if problem.is_feasible_subset(selected):
            size = problem.compute_size(selected)
            value = problem.objective.compute_value(fit.rss, size)
            solution = self._solutions[node.mask_bytes] = RegressionSolution(
                selected, fit, size, value
            )
            self._mark_infinite_coefficients(solution)
        loss = problem.objective.compute_loss(fit.rss)
        required = selected.copy()
        required[self._order[node.first_index :]] = False
        min_size = int(self._min_costs @ required)
        for index, term in enumerate(
            self._order[node.first_index :].tolist(), node.first_index + 1
        ):
            if self._min_penalties[min_size] == math.inf:
                break
            child = selected.copy()
            child[term] = False
            if self._may_be_feasible(required, child):
                log_weight = self._log_weights[index, min_size] - 0.5 * (loss - self._best.value)
                weight = math.exp(log_weight) if log_weight < _MAX_LOG_WEIGHT else math.inf
                value = loss + self._min_penalties[min_size]
                heapq.heappush(self._heap, _Node(-weight, child.tobytes(), index, value, fit))
            required[term], min_size = True, min_size + self._min_costs[term]

    def _mark_infinite_coefficients(self, solution: RegressionSolution) -> None:
        columns = self._context.problem.get_columns(solution.selected)
        if self._may_separate and (found := find_separation(self._design, columns, solution.fit)):
            self._is_infinite[np.append(0, columns + 1)] |= found.is_infinite

    def _may_be_feasible(self, required: np.ndarray, allowed: np.ndarray) -> bool:
        """Return whether each constraint alone holds for some subset between the two masks."""
        if not len(self._matrix):
            return True
        activities, free = self._matrix @ required, self._matrix[:, allowed & ~required]
        lowest, highest = free.clip(max=0).sum(axis=1), free.clip(min=0).sum(axis=1)
        lower, upper = self._limits.T
        return bool(((activities + lowest <= upper) & (activities + highest >= lower)).all())
