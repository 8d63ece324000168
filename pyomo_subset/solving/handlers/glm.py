"""How `solve` starts, refits and checks a logistic or Poisson Block."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from pyomo_subset.formulations.glm.deviance import validate_formulation
from pyomo_subset.formulations.glm.scaled import ScaledGLM, add_minorant, scale_glm
from pyomo_subset.formulations.least_squares import LOG, Formulation
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.glm.bounded import CoefficientLimits, fit_within_limits
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.glm.separation import find_separation
from pyomo_subset.problem.problem import Problem
from pyomo_subset.results.solution import RegressionSolution, create_solution
from pyomo_subset.runtime.cancellation import cancel_at, is_cancelled
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.canonical.parent_constraints import ConstraintMatrix, ParentConstraint
from pyomo_subset.solving.handlers.base import Coefficients
from pyomo_subset.solving.handlers.subset import SubsetHandler

_MAX_CACHED_FITS = 10_000
# Columns nearer to dependence than this leave Newton's constrained steps inaccurate.
_MAX_REFIT_INFLATION = 1e5


class GLMHandler(SubsetHandler):
    """A Block with a family. Every RSS is a deviance, and "least squares" is maximum likelihood.

    Attributes:
        fits: The unconstrained fits that have been computed, by their subsets' bytes.
        constrained_fits: Likewise, each subset's latest fit that differs from that one.
    """

    def __init__(self, usage: BlockUsage, formulation: Formulation | None) -> None:
        validate_formulation(formulation or usage.block.formulation_options.formulation)
        super().__init__(usage, formulation)
        assert isinstance(self.problem.design, GLMDesign)
        self.design = self.problem.design
        self.fits: dict[bytes, RegressionSolution] = {}
        self.constrained_fits: dict[bytes, RegressionSolution] = {}

    @property
    def is_baseline(self) -> bool:
        return False  # Tangents need their rounds under the user's `big_m` too.

    @property
    def block_formulation(self) -> Formulation:
        return LOG

    @property
    def _search_problem(self) -> Problem:
        return self.problem

    @property
    def has_exact_refit(self) -> bool:
        return self.usage.is_separable or bool(len(self.limits.rows))

    @cached_property
    def limits(self) -> CoefficientLimits:
        """The limits on single slopes, and all other constraints on coefficients or else none."""
        constraints, circuits = self.usage.coefficient_constraints, self.design.circuits
        if not constraints or circuits or "higher" in self.usage.lock_directions:
            return self._create_limits([])
        is_collinear = len(self._find_collinear_columns(_MAX_REFIT_INFLATION))
        return self._create_limits([] if is_collinear else constraints)

    def _create_limits(self, constraints: list[ParentConstraint]) -> CoefficientLimits:
        usage, entries = self.usage, ConstraintMatrix(constraints)
        rows = np.zeros((len(constraints), len(usage.coefficient_indices)))
        rows[entries.rows, entries.columns - usage.coefficient_indices.start] = entries.coefs
        return CoefficientLimits(usage.lower, usage.upper, rows, entries.lower, entries.upper)

    @cached_property
    def forward_selection(self) -> tuple[np.ndarray | None, float]:
        problem, best, best_value = self.problem, None, math.inf
        selected = self._add_closure(self.fixed_in, np.flatnonzero(self.fixed_in).tolist())
        while True:
            if problem.is_feasible_subset(selected):
                if (value := self._fit_subset(selected).value) >= best_value:
                    break
                best, best_value = selected, value
            terms = np.flatnonzero(~selected & ~self.fixed_out & (problem.costs > 0)).tolist()
            subsets = (self._add_closure(selected, [term]) for term in terms if not is_cancelled())
            max_size = problem.objective.sizes[-1]
            fits = [self._fit_subset(s) for s in subsets if problem.compute_size(s) <= max_size]
            if not fits:
                break
            selected = min(fits, key=lambda item: (item.value, item.fit.rss)).selected
        return best, self.design.tss

    def _add_closure(self, selected: np.ndarray, terms: list[int]) -> np.ndarray:
        return selected | make_mask(len(selected), self.problem.constraints.compute_closure(terms))

    def _fit_subset(self, selected: np.ndarray) -> RegressionSolution:
        if len(self.fits) > _MAX_CACHED_FITS:
            self.fits.clear()
            self.constrained_fits.clear()
        if (key := selected.tobytes()) not in self.fits:
            # The loops over subsets stop at a deadline; one fit must still give a solution.
            with cancel_at(Deadline()):
                self.fits[key] = create_solution(self.problem, selected.copy())
        return self.fits[key]

    def _generate_improving_subsets(
        self, selected: np.ndarray, cutoff: float
    ) -> Iterator[np.ndarray]:
        problem, candidates, moves = self.problem, [], np.eye(len(selected), dtype=bool)
        for superset in [selected, *(selected | moves[~selected & ~self.fixed_out])]:
            additions = [] if superset is selected else [superset]
            for neighbor in [*additions, *(superset & ~moves[selected])]:
                if problem.is_feasible_subset(neighbor) and not is_cancelled():
                    # No subset of `superset` has a lower deviance, which rules out most swaps.
                    min_rss, size = (
                        self._fit_subset(superset).fit.rss,
                        problem.compute_size(neighbor),
                    )
                    if problem.objective.compute_value(min_rss, size) < cutoff:
                        candidates.append(self._fit_subset(neighbor))
        candidates.sort(key=lambda candidate: candidate.value)
        return (candidate.selected for candidate in candidates if candidate.value < cutoff)

    def fit_assignment(
        self, assignment: np.ndarray, coefficients: Coefficients | None = None
    ) -> RegressionSolution:
        if not (solution := super().fit_assignment(assignment, coefficients)).is_least_squares:
            self.constrained_fits[assignment.tobytes()] = solution
        return solution

    def _apply_limits(self, fit: LeastSquares, columns: np.ndarray) -> LeastSquares:
        """Return `fit` too if no coefficients are feasible; the verifier then rejects it."""
        if self.limits.contains(fit, columns):
            return fit
        return fit_within_limits(self.design, columns, self.limits) or fit

    def _has_determined_coefficients(self, solution: RegressionSolution) -> bool:
        """Return False too if the limits let the coefficients diverge along a separation."""
        if self.usage.is_least_squares or not self.has_exact_refit:
            return not self.usage.is_least_squares
        columns = self.problem.get_columns(solution.selected)
        if (separation := find_separation(self.design, columns, solution.fit)) is None:
            return True
        direction = np.zeros(len(self.usage.coefficient_indices))
        direction[[-1, *columns]] = separation.direction
        return not self.limits.allows_ray(direction)

    def compute_rss_gradient(self, solution: RegressionSolution) -> np.ndarray:
        design, (coef, intercept, _) = self.design, solution.fit
        (family, y, weights, offset), slopes = design.observations, coef * design.x_scale
        eta = design.compute_predictor(coef, intercept) + offset
        residuals = weights * family.compute_derivatives(y, eta)[0]
        centered = design.x_scale * (residuals @ design.X - design.ridge_weight * slopes)
        return -2 * (np.append(centered, 0.0) + residuals.sum() * np.append(design.x_mean, 1.0))

    def scale_level_set(self, max_rss: float, fixed_out: np.ndarray | None = None) -> ScaledGLM:
        selected = np.ones(self.problem.term_count, dtype=bool) if fixed_out is None else ~fixed_out
        fit, limits = self._fit_subset(selected).fit, None
        scaled = scale_glm(self.problem, columns := self.problem.get_columns(selected), fit.rss)
        if self.usage.has_coefficient_bounds and not scaled.circuits:
            fit = fit_within_limits(self.design, columns, self._create_limits([])) or fit
            limits = np.array([self.usage.lower, self.usage.upper])
        return add_minorant(scaled, fit, max_rss, limits)

    def _find_collinear_columns(self, limit: float) -> np.ndarray:
        columns = self.problem.get_columns(~self.fixed_out)
        span = self.design.compute_column_span(columns)
        inflation = np.linalg.norm(np.linalg.inv(span.R[:, span.basis]), axis=1)
        return columns[span.basis[inflation > limit]]
