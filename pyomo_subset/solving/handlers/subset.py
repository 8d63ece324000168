"""How `solve` starts, refits and checks a criterion or fixed-size Block."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from pyomo_subset.errors import UnsupportedModelError, format_names
from pyomo_subset.formulations import scaling
from pyomo_subset.formulations.big_m import compute_coefficient_bounds
from pyomo_subset.formulations.least_squares import CONIC, Formulation
from pyomo_subset.formulations.losses import LossTransform
from pyomo_subset.formulations.scaled_problem import ScaledProblem, scale_problem
from pyomo_subset.problem.constraints import make_mask
from pyomo_subset.problem.design import LeastSquares
from pyomo_subset.problem.neighborhood import generate_improving_neighbors, run_forward_selection
from pyomo_subset.problem.objective import LossOptions
from pyomo_subset.problem.problem import Problem
from pyomo_subset.problem.wide.problem import convert_to_wide_problem
from pyomo_subset.results.factory import make_fit
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import (
    BackendResult,
    RegressionSolution,
    RunSummary,
    Solution,
    create_solution,
)
from pyomo_subset.runtime.cancellation import cancel_at
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SEARCH_OPTIONS, SolveOptions
from pyomo_subset.search.backend import (
    MAX_SEARCH_COLUMNS,
    run_exact_search,
    run_local_search,
    should_use_wide_search,
)
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.handlers.base import BlockHandler, Coefficients

# Below this many terms, or seconds, loading the compiled local search costs more than it saves.
_MIN_LOCAL_SEARCH_TERMS, _MIN_LOCAL_SEARCH_SECONDS = 28, 3.0
# Solvers drop matrix entries near 1e-9, so they cannot see finer differences between columns.
_MAX_INFLATION = 1e7


class SubsetHandler(BlockHandler):
    """A criterion or fixed-size Block. An assignment is a mask of the terms."""

    def __init__(self, usage: BlockUsage, formulation: Formulation | None) -> None:
        options = usage.block.formulation_options
        if formulation is not None and formulation != options.formulation and formulation.uses_rows:
            raise UnsupportedModelError(
                f"formulation={formulation.name!r} needs the data's rows, which {usage.block.name} "
                "does not keep. Give that formulation to the Block when you build it."
            )
        super().__init__(usage, replace(options, formulation=formulation or options.formulation))
        self.fixed_out = make_mask(self.problem.term_count, self.problem.constraints.fixed_out)
        self.fixed_in = make_mask(self.problem.term_count, self.problem.constraints.fixed_in)

    @property
    def block_formulation(self) -> Formulation:
        return self.block.formulation_options.formulation or CONIC

    @property
    def loss_transform(self) -> LossTransform:
        objective = self.problem.objective
        if self.usage.objective == "criterion":
            return LossTransform(objective.row_count, 1.0, 0.0, is_logarithmic=True)
        if self.usage.objective == "rss":
            penalty = float(objective.size_penalties.min())
            return LossTransform(
                objective.row_count, 1.0, penalty, known_variance=objective.variance
            )
        return self.block.loss_transform

    @property
    def has_exact_refit(self) -> bool:
        return self.usage.is_separable

    @cached_property
    def forward_selection(self) -> tuple[np.ndarray | None, float]:
        """Forward selection's subset, if it is feasible, and an RSS to scale by."""
        return run_forward_selection(self.problem)

    @cached_property
    def _search_problem(self) -> Problem:
        """`problem` in the form whose search is faster. Only its subsets and values are valid."""
        design = self.problem.design
        shape = design.n, len(design.x_scale)
        is_wide = design.ridge and should_use_wide_search(shape, LossOptions(design.ridge))
        return convert_to_wide_problem(self.problem) if is_wide else self.problem

    def propose_assignments(self, deadline: Deadline, threads: int | None) -> Iterator[np.ndarray]:
        problem, best = self.problem, self.forward_selection[0]
        descent_deadline = deadline.create_subdeadline(0.5)
        has_time = deadline.get_remaining_seconds() > _MIN_LOCAL_SEARCH_SECONDS
        is_hard = best is None or (problem.term_count >= _MIN_LOCAL_SEARCH_TERMS and has_time)
        if is_hard and len(problem.schema.columns) <= MAX_SEARCH_COLUMNS:
            with cancel_at(Deadline()):  # It keeps to its own deadline.
                found = run_local_search(self._search_problem, deadline.create_subdeadline(0.25))
            candidates = [subset for subset in (found, best) if subset is not None]
            best = min(candidates, key=lambda s: self._fit_subset(s).value, default=None)
        while best is not None and not descent_deadline.is_expired():
            cutoff = self._fit_subset(best).value - 1e-7
            if (better := next(self._generate_improving_subsets(best, cutoff), None)) is None:
                break
            best = better
        if best is not None:
            yield best
        yield ~self.fixed_out
        yield self.fixed_in

    def generate_neighbors(
        self, solution: RegressionSolution, cutoff: float
    ) -> Iterable[np.ndarray]:
        return self._generate_improving_subsets(solution.selected, cutoff)

    def _generate_improving_subsets(
        self, selected: np.ndarray, cutoff: float
    ) -> Iterator[np.ndarray]:
        return generate_improving_neighbors(self.problem, selected, cutoff)

    def _fit_subset(self, selected: np.ndarray) -> RegressionSolution:
        return create_solution(self.problem, selected)

    def _apply_limits(self, fit: LeastSquares, columns: np.ndarray) -> LeastSquares:
        """Return the unconstrained `fit` on `columns` if it is feasible, or else a refit."""
        lower, upper = self.usage.lower, self.usage.upper
        is_violated = ((fit.coef < lower) | (fit.coef > upper))[columns].any()
        return _fit_within_bounds(self.problem, columns, lower, upper) if is_violated else fit

    def fit_assignment(
        self, assignment: np.ndarray, coefficients: Coefficients | None = None
    ) -> RegressionSolution:
        problem, solution = self.problem, self._fit_subset(assignment)
        fit = solution.fit
        if coefficients is not None:
            coef, intercept = self.project_coefficients(assignment, coefficients)
            if not (np.array_equal(coef, fit.coef) and intercept == fit.intercept):
                fit = LeastSquares(coef, intercept, problem.design.compute_rss(coef, intercept))
        else:
            fit = self._apply_limits(fit, problem.get_columns(assignment))
        if fit is solution.fit:
            return solution
        value = problem.objective.compute_value(fit.rss, solution.size)
        is_least_squares = fit.rss <= solution.fit.rss * (1 + 1e-12)
        return replace(solution, fit=fit, value=value, is_least_squares=is_least_squares)

    def create_fit(
        self, solution: RegressionSolution, summary: RunSummary, bound: float | None
    ) -> Fit:
        solution = replace(solution, fit=self.problem.design.remove_ridge_term(solution.fit))
        is_constrained = self._has_determined_coefficients(solution)
        return make_fit(self.problem, solution, summary, bound, is_constrained)

    def _has_determined_coefficients(self, solution: RegressionSolution) -> bool:
        """Return whether constraints determine the coefficients that the data leave open."""
        return not self.usage.is_least_squares

    def compute_min_rss(self) -> float:
        return self._fit_subset(~self.fixed_out).fit.rss

    def compute_min_value(self) -> float:
        objective = self.problem.objective
        return objective.compute_value(
            self.compute_min_rss(), int(objective.size_penalties.argmin())
        )

    def find_bound_rejection_reason(
        self, solution: RegressionSolution, is_plain: bool
    ) -> str | None:
        name, big_m = self.block.name, self.options.big_m
        if is_plain and self.block.assumes_least_squares and not self.usage.is_least_squares:
            return (
                f"the bounds in {name} assume least-squares coefficients, and the "
                "model constrains them; use pyomo_subset.solve, or the default Block"
            )
        if solution.value == -math.inf:
            return None
        if is_plain and (reason := self.find_block_size_rejection_reason()):
            return reason
        max_rss = solution.fit.rss if self.usage.objective else self.problem.design.tss
        if is_plain and not scaling.is_within_reliable_range(self.block.scaled_problem, max_rss):
            return (
                f"the fits that matter are too unlike the one that {name} is scaled "
                "by; use pyomo_subset.solve, which scales it for this model"
            )
        if len(columns := self._find_collinear_columns(_MAX_INFLATION)):
            names = format_names(self.problem.schema.columns[column] for column in columns)
            return (
                f"the columns {names} are too nearly dependent for a solver's tolerances; drop "
                "one of them, or use the built-in search"
            )
        if big_m is not None and self._bound_coefficients(solution) > big_m:
            return (
                f"big_m={big_m:g} is not proved to hold for the best subset; leave "
                "it out to get proven bounds"
            )
        return None

    def _find_collinear_columns(self, limit: float) -> np.ndarray:
        """Return the columns whose distance from the others' span is below `1 / limit`, not 0."""
        scaled = self.scale_level_set(math.inf, self.fixed_out)
        return scaled.columns[scaled.inflation > limit]

    def scale_level_set(self, max_rss: float, fixed_out: np.ndarray | None = None) -> ScaledProblem:
        """Return a quadratic that is at most the RSS wherever that is at most `max_rss`."""
        rss = self.block.reference_variance * self.problem.design.n
        return scale_problem(self.problem, rss, fixed_out=fixed_out, shift=True)

    def _bound_coefficients(self, solution: RegressionSolution) -> float:
        """Return a bound on the coefficients of every solution that could beat `solution`."""
        usage = self.usage
        max_rss = self.problem.objective.compute_loss_cutoffs(
            solution.value if usage.objective else math.inf,
            self.problem.design.tss if usage.is_least_squares else math.inf,
        ).max()
        scaled = self.scale_level_set(max_rss, self.fixed_out)
        is_slope = scaled.columns >= 0
        bounds = np.maximum(-usage.lower, usage.upper)[scaled.columns[is_slope]]
        is_bounded = scaled.has_quadratic and max_rss < math.inf
        if is_bounded and (usage.is_least_squares or not scaled.circuits):
            max_norm = max(max_rss / scaled.variance - scaled.r0, 0.0)
            proven = np.abs(compute_coefficient_bounds(scaled, max_norm, usage.is_least_squares))
            bounds = np.minimum(bounds, (proven.max(axis=0) * scaled.coef_units)[is_slope])
        return float(bounds.max(initial=0.0))

    def find_unsupported_feature(self, options: SolveOptions) -> str | None:
        if len(self.problem.schema.columns) > MAX_SEARCH_COLUMNS:
            return f"it takes at most {MAX_SEARCH_COLUMNS:,} columns"
        name = options.find_unsupported_option(SEARCH_OPTIONS)
        return name and f"it has no {name}"

    def run_search(
        self, options: SolveOptions, deadline: Deadline, start: Solution | None
    ) -> BackendResult:
        starts = start.assignments if start else ()
        result = run_exact_search(self._search_problem, options, deadline, starts=starts)
        if self._search_problem is self.problem:
            return result
        regression = create_solution(self.problem, result.solutions[0].assignments[0])
        return replace(result, solutions=(Solution.from_regression(regression),))


def _fit_within_bounds(
    problem: Problem, columns: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> LeastSquares:
    """Return least squares on `columns` with each coefficient between its limits."""
    from scipy.optimize import lsq_linear

    design = problem.design
    scales = design.x_scale / design.y_scale
    coef = np.zeros(len(lower))
    coef[columns] = np.clip(0.0, lower, upper)[columns]
    free = columns[(lower < upper)[columns] & design.R[:, columns].any(axis=0)]
    if len(free):
        coef[free] = 0.0
        target = design.r - design.R @ (coef * scales)
        # In standard errors, so that the stopping rule is as strict for a close fit.
        precision = 1 / np.sqrt(max(design.fit_scaled(columns)[1], 1e-16) / design.n)
        limits = ((lower * scales * precision)[free], (upper * scales * precision)[free])
        found = lsq_linear(
            design.R[:, free], target * precision, limits, "bvls", 1e-14, max_iter=1000
        )
        coef[free] = np.clip(found.x / precision / scales[free], lower[free], upper[free])
    intercept = design.y_mean - float(design.x_mean @ coef)
    return LeastSquares(coef, intercept, design.compute_rss(coef, intercept))
