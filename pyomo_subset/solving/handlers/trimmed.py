"""How `solve` starts, refits and checks a trimmed Block."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np

from pyomo_subset.blocks.trimmed import find_heuristic_solution
from pyomo_subset.errors import UnsupportedModelError
from pyomo_subset.formulations.least_squares import QUADRATIC, Formulation
from pyomo_subset.formulations.losses import LossTransform
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.problem.neighborhood import generate_improving_neighbors
from pyomo_subset.problem.trimmed import TrimmedProblem
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import (
    BackendResult,
    RegressionSolution,
    RunSummary,
    Solution,
    TrimmedSolution,
)
from pyomo_subset.results.trimmed import TrimmedFit, collect_trimmed_fields, create_trimmed_solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import TRIMMED_SEARCH_OPTIONS, SolveOptions
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.handlers.base import BlockHandler, Coefficients

# Solvers' tolerances are near 1e-7, so they cannot resolve a wider range of magnitudes.
_MAX_MAGNITUDE = 1e7
# How many adds, drops and swaps test a proof; each needs refits on all the rows.
_MAX_COLUMN_MOVES = 30


class TrimmedHandler(BlockHandler):
    """A trimmed Block. An assignment is a boolean per term and then per row.

    A solution's value is `keep * log(rss / keep)`: the size is limited, and has no penalty.
    """

    def __init__(self, usage: BlockUsage, formulation: Formulation | None) -> None:
        if formulation not in (None, QUADRATIC):
            raise UnsupportedModelError(
                f"{usage.block.name} is a trimmed Block, whose only formulation is 'quadratic'."
            )
        super().__init__(usage, FormulationOptions(formulation, usage.block.link))
        self.model_data = usage.block.model_data
        self.trimmed_problem, self.keep = self.model_data.trimmed_problem, self.model_data.keep

    @property
    def block_formulation(self) -> Formulation:
        return QUADRATIC

    @property
    def loss_transform(self) -> LossTransform:
        return LossTransform(self.keep, self.model_data.scaled_rows.sigma**2, 0.0)

    @property
    def has_exact_refit(self) -> bool:
        return self.usage.is_least_squares

    @cached_property
    def _fixed_problem(self) -> TrimmedProblem | None:
        """The problem under the parent's fixings of `selected`; None if they are infeasible."""
        own, parent = self.trimmed_problem.constraints, self.problem.constraints
        terms = range(self.problem.term_count)
        fixed_out = frozenset(t for t in terms if parent.fixed_out & {*own.compute_closure([t])})
        constraints = replace(own, fixed_in=parent.fixed_in, fixed_out=fixed_out)
        problem = replace(self.trimmed_problem, constraints=constraints)
        is_consistent = not (problem.forced_mask & ~problem.candidate_mask).any()
        return problem if is_consistent and problem.min_size <= self.usage.max_size else None

    def propose_assignments(self, deadline: Deadline, threads: int | None) -> Iterator[np.ndarray]:
        start, problem, usage = self.model_data.start, self._fixed_problem, self.usage
        if problem is None:
            return
        if (usage.selection_constraints or usage.limits_size) and not deadline.is_expired():
            size_limit = min(usage.max_size, problem.full_size)
            start = find_heuristic_solution(
                problem, self.keep, size_limit, threads, deadline.create_subdeadline(0.5)
            )
        yield self._run_concentration_step(start.assignment)
        yield self._run_concentration_step(np.append(problem.forced_mask, start.kept))

    def generate_neighbors(
        self, solution: RegressionSolution, cutoff: float
    ) -> Iterator[np.ndarray]:
        assignment, kept = solution.assignment, cast(TrimmedSolution, solution).kept
        moves = generate_improving_neighbors(self.problem, solution.selected, math.inf)
        starts = [assignment, self.model_data.start.assignment]
        starts += [np.append(selected, kept) for selected in islice(moves, _MAX_COLUMN_MOVES)]
        neighbors = (self._run_concentration_step(self._run_concentration_step(s)) for s in starts)
        return (neighbor for neighbor in neighbors if not np.array_equal(neighbor, assignment))

    def _run_concentration_step(self, assignment: np.ndarray) -> np.ndarray:
        """Return `assignment` with the best-fitted rows of its refit, subject to fixed rows."""
        solution, dataset = self.fit_assignment(assignment), self.trimmed_problem.dataset
        squares = (dataset.y - solution.fit.intercept - dataset.X @ solution.fit.coef) ** 2
        squares *= 1.0 if dataset.weights is None else dataset.weights
        for row, variable in enumerate(self.block.kept.values()):
            lower, upper = (variable.value,) * 2 if variable.fixed else variable.bounds
            squares[row] = -1.0 if lower > 0 else math.inf if upper < 1 else squares[row]
        kept = np.zeros(len(squares), dtype=bool)
        kept[squares.argsort(kind="stable")[: self.keep]] = True
        return np.append(solution.selected, kept)

    def fit_assignment(
        self, assignment: np.ndarray, coefficients: Coefficients | None = None
    ) -> RegressionSolution:
        selected, kept = np.split(assignment, [self.problem.term_count])
        if coefficients is not None:
            coefficients = self.project_coefficients(selected, coefficients)
        return create_trimmed_solution(self.trimmed_problem, selected, kept, coefficients)

    def is_feasible_assignment(self, assignment: np.ndarray) -> bool:
        kept_count = assignment[self.problem.term_count :].sum()
        return bool(kept_count == self.keep) and super().is_feasible_assignment(assignment)

    def compute_rss_gradient(self, solution: RegressionSolution) -> np.ndarray:
        dataset, (coef, intercept, _) = self.trimmed_problem.dataset, solution.fit
        residuals = dataset.y - intercept - dataset.X @ coef
        residuals *= 1.0 if dataset.weights is None else dataset.weights
        residuals[~cast(TrimmedSolution, solution).kept] = 0.0
        return -2 * np.append(residuals @ dataset.X, residuals.sum())

    def compute_criterion(self, solution: RegressionSolution) -> float:
        return solution.value + 2 * solution.size

    def create_fit(
        self, solution: RegressionSolution, summary: RunSummary, bound: float | None
    ) -> Fit:
        problem, is_constrained = self.trimmed_problem, not self.usage.is_least_squares
        trimmed = cast(TrimmedSolution, solution)
        return TrimmedFit(
            **collect_trimmed_fields(problem, trimmed, summary, bound, "aic", is_constrained)
        )

    def find_bound_rejection_reason(
        self, solution: RegressionSolution, is_plain: bool
    ) -> str | None:
        max_rss = self.model_data.start.fit.rss * (1 + 1e-6)
        is_covered = self.usage.objective and solution.fit.rss <= max_rss
        if is_plain and self.block.has_bounds and not (is_covered or self.block.assumptions):
            return (
                f"the big-M in {self.block.name} is proved only for fits as good as the "
                "unconstrained one; use pyomo_subset.solve, or the default Block"
            )
        if solution.value == -math.inf:
            return None
        size_reason = self.find_block_size_rejection_reason() if is_plain else None
        return size_reason or self.find_range_rejection_reason()

    def find_range_rejection_reason(self) -> str | None:
        """Return why the data span more magnitudes than a solver resolves, if they do."""
        scaled, design = self.model_data.scaled_rows, self.problem.design
        magnitudes = [np.abs(scaled.A).max(initial=0.0), np.abs(scaled.b).max()]
        if design.rank:
            magnitudes.append(1 / np.linalg.norm(design.R[:, design.basis], -2))
        if max(magnitudes) <= _MAX_MAGNITUDE:
            return None
        return (
            f"the data of {self.block.name} have values too far out, or columns too nearly "
            "dependent, for a solver's tolerances; sparse_lts(exact=True) takes them"
        )

    def find_unsupported_feature(self, options: SolveOptions) -> str | None:
        own, parent = self.trimmed_problem.constraints, self.problem.constraints
        has_alternatives = any(len(implication.parents) > 1 for implication in own.implications)
        has_additions = parent.linear_form != own.linear_form or self.usage.min_size > 0
        if has_alternatives or has_additions or self._fixed_problem is None:
            return f"of constraints on {self.block.name}.selected, it takes only fixings"
        name = options.find_unsupported_option(TRIMMED_SEARCH_OPTIONS)
        return name and f"it has no {name}"

    def run_search(
        self, options: SolveOptions, deadline: Deadline, start: Solution | None
    ) -> BackendResult:
        from pyomo_subset.lts.backend import search_trimmed

        problem = self._fixed_problem or self.trimmed_problem
        size_limit = min(self.usage.max_size, problem.full_size)
        options = replace(options, seed=options.seed or 0)
        result = search_trimmed(problem, self.keep, size_limit, options, deadline, exact=True)
        if start and result.status != "optimal":
            improved = self.fit_assignment(self._run_concentration_step(start.assignments[0]))
            is_better = improved.value < result.solutions[0].objective_value
            if is_better and self.is_feasible_assignment(improved.assignment):
                return replace(result, solutions=(Solution.from_regression(improved),))
        return result
