"""The primal heuristic: the least-squares tabu search on the quadratic model of an incumbent."""

from dataclasses import replace

import numpy as np

from pyomo_subset.problem.design import LeastSquares, compress_design
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.search.common.protocols import Subproblem
from pyomo_subset.search.common.worker import TreeWorker
from pyomo_subset.search.glm.allocation import allocate_glm_tree
from pyomo_subset.search.glm.kernel_input import GLMInput, get_glm_design
from pyomo_subset.search.gram.kernel_input import build_kernel_input
from pyomo_subset.search.gram.primal_heuristic import TabuHeuristic
from pyomo_subset.search.solution_pool import PoolSolution, SolutionPool

_CANDIDATE_COUNT = 4
_BLOCK_ROWS = 2048
_MIN_EIGENVALUE = 1e-14
# Keeps the model's response finite.
_MIN_RELATIVE_VARIANCE = 1e-3


class QuadraticHeuristic:
    """Proposes subsets from the quadratic model, which the tree's leaf then fits or rejects."""

    def __init__(self, glm_input: GLMInput, pool: SolutionPool, deadline: Deadline) -> None:
        self._pool, self._deadline = pool, deadline
        self._worker = TreeWorker(
            allocate_glm_tree(glm_input, pool.problem), pool, pool.get_cutoffs
        )
        self._tested_masks: set[bytes] = set()
        self._center: PoolSolution | None = None
        self.restart_count, self.restart_seconds = 0, 0.0

    def run_restart(self) -> None:
        """Run one tabu search, on a new model if the incumbent has changed."""
        stopwatch, pool = Deadline(), self._pool
        incumbent = min(pool.get_solutions(), key=lambda item: item[:3], default=None)
        if self.restart_count == 0 or incumbent is not self._center:
            fit = incumbent.fit if incumbent else get_glm_design(pool.problem).null_fit
            model = _build_quadratic_model(pool.problem, fit)
            top = 1 if pool.per_size else max(pool.top, _CANDIDATE_COUNT)
            self._center, self._candidates = incumbent, SolutionPool(model, top, pool.per_size)
            self._tabu = TabuHeuristic(build_kernel_input(model), self._candidates)
        self._tabu.run_restart()
        for candidate in self._candidates.get_solutions():
            self._test_subset(candidate.selected)
        self.restart_count += 1
        self.restart_seconds = stopwatch.get_elapsed_seconds()

    def _test_subset(self, selected: np.ndarray) -> None:
        is_late = self._deadline.is_expired() and self._pool.get_solutions()
        if selected.tobytes() not in self._tested_masks and not is_late:
            self._tested_masks.add(selected.tobytes())
            bounds = np.zeros(len(self._pool.problem.objective.size_penalties))
            self._worker.load_subproblem(Subproblem(selected, bounds))
            self._worker.run_slice(np.inf, 0)


def _build_quadratic_model(problem: Problem, fit: LeastSquares) -> Problem:
    """Return the weighted least-squares Problem of one Newton step from `fit`."""
    design = get_glm_design(problem)
    family, y, weights, offset = design.observations
    predictor = design.compute_predictor(fit.coef, fit.intercept)
    residuals, variances = family.compute_derivatives(y, predictor + offset)
    mean_variance = max(float(weights @ variances) / design.total_weight, 1e-12)
    variances = np.maximum(variances, _MIN_RELATIVE_VARIANCE * (mean_variance + np.abs(residuals)))
    factor = _compute_gram_root(design, predictor + residuals / variances, weights * variances)
    ridge = min(design.ridge / mean_variance, 1e6)
    model = compress_design(factor[:, :-1], factor[:, -1], None, False, ridge)
    mean_price = (
        design.column_prices.sum() / max(problem.costs.sum(), 1) / (problem.variance or 1.0)
    )
    penalties = problem.criterion_penalties + mean_price * np.arange(
        len(problem.criterion_penalties)
    )
    return replace(problem, design=replace(model, n=design.n), criterion_penalties=penalties)


def _compute_gram_root(design: GLMDesign, response: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return rows with the Gram matrix of the weighted, centred columns and `response`.

    That is several times faster than a QR factorisation, and accurate enough for a heuristic.
    """
    X, gram = design.X, np.zeros((design.X.shape[1] + 2,) * 2)
    for start in range(0, len(X), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        roots = np.sqrt(weights[rows])
        block = np.vstack([roots, X[rows].T * roots, response[rows] * roots])
        gram += block @ block.T
    gram = gram[1:, 1:] - design.intercept * np.outer(gram[0, 1:], gram[0, 1:] / gram[0, 0])
    scales = np.sqrt(np.maximum(gram.diagonal(), 0.0))
    inverse_scales = 1 / np.where(scales > 0, scales, 1.0)
    eigenvalues, vectors = np.linalg.eigh(gram * np.outer(inverse_scales, inverse_scales))
    return np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))[:, None] * vectors.T * scales
