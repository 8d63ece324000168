"""What `solve` needs to know about one kind of Block."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from pyomo_subset.errors import UnsupportedModelError, format_names
from pyomo_subset.formulations.least_squares import Formulation
from pyomo_subset.formulations.losses import LossTransform
from pyomo_subset.formulations.options import FormulationOptions
from pyomo_subset.problem.ranks import RankCorrection
from pyomo_subset.results.fit import Fit
from pyomo_subset.results.solution import BackendResult, RegressionSolution, RunSummary, Solution
from pyomo_subset.runtime.deadline import Deadline
from pyomo_subset.runtime.options import SolveOptions
from pyomo_subset.solving.canonical.block_usage import BlockUsage
from pyomo_subset.solving.canonical.parent_constraints import get_bounds

# Slopes by encoded column and the intercept, in the user's units.
Coefficients = tuple[np.ndarray, float]


class BlockHandler(ABC):
    """One Block in one solve. An assignment is a boolean for each of the Block's binaries.

    It holds no solution: solutions are passed in and returned.

    Attributes:
        usage: How the parent model uses the Block.
        problem: The Block's problem with the parent's constraints on its selection.
        options: The formulation that the user asked for.
    """

    def __init__(self, usage: BlockUsage, options: FormulationOptions) -> None:
        self.usage, self.block, self.options = usage, usage.block, options
        self.problem = usage.problem

    @property
    def is_baseline(self) -> bool:
        """Whether the Block is solved once as written, with no cuts and no second attempt."""
        return self.options.uses_rows or self.options.big_m is not None

    @property
    @abstractmethod
    def block_formulation(self) -> Formulation:
        """The formulation that the Block itself holds."""

    @property
    @abstractmethod
    def loss_transform(self) -> LossTransform:
        """The map between a solution's `value` and the measure that is the objective."""

    @property
    @abstractmethod
    def has_exact_refit(self) -> bool:
        """Whether `fit_assignment` finds the best coefficients that this model allows."""

    @abstractmethod
    def propose_assignments(self, deadline: Deadline, threads: int | None) -> Iterable[np.ndarray]:
        """Return assignments from heuristics, the best first. They need not be feasible."""

    @abstractmethod
    def generate_neighbors(
        self, solution: RegressionSolution, cutoff: float
    ) -> Iterable[np.ndarray]:
        """Return assignments near `solution` whose value may be below `cutoff`, the best first."""

    @abstractmethod
    def fit_assignment(
        self, assignment: np.ndarray, coefficients: Coefficients | None = None
    ) -> RegressionSolution:
        """Return the solution at `coefficients`, projected onto their bounds, or else a refit."""

    @abstractmethod
    def create_fit(
        self, solution: RegressionSolution, summary: RunSummary, bound: float | None
    ) -> Fit:
        """Return the Fit of `solution`; `bound` is on its value."""

    @abstractmethod
    def find_bound_rejection_reason(
        self, solution: RegressionSolution, is_plain: bool
    ) -> str | None:
        """Return why no solver's bound proves `solution`; `is_plain` if `solve` did not run it."""

    @abstractmethod
    def find_unsupported_feature(self, options: SolveOptions) -> str | None:
        """Return why the built-in search cannot take this Block with `options`, if it cannot."""

    @abstractmethod
    def run_search(
        self, options: SolveOptions, deadline: Deadline, start: Solution | None
    ) -> BackendResult:
        """Return the built-in search's result on `problem`; `start` need not be feasible."""

    def compute_rss_gradient(self, solution: RegressionSolution) -> np.ndarray:
        """Return the derivative of the RSS with respect to each slope, and then the intercept."""
        design, (coef, intercept, _) = self.problem.design, solution.fit
        residuals = design.y_scale * design.r - design.R @ (coef * design.x_scale)
        total = design.total_weight * (design.y_mean - design.x_mean @ coef - intercept)
        slopes = design.x_scale * (residuals @ design.R) + total * design.x_mean
        return -2 * np.append(slopes, total)

    def compute_criterion(self, solution: RegressionSolution) -> float:
        """Return the Block's `criterion` at `solution`."""
        return solution.value

    def compute_min_rss(self) -> float:
        """Return a lower bound on the RSS that needs no solver."""
        return 0.0

    def compute_min_value(self) -> float:
        """Return a lower bound on a solution's value that needs no solver."""
        return -math.inf

    def is_feasible_assignment(self, assignment: np.ndarray) -> bool:
        """Return whether `assignment` satisfies the Block's constraints and coefficient bounds."""
        selected, lower, upper = (
            assignment[: self.problem.term_count],
            self.usage.lower,
            self.usage.upper,
        )
        is_free = selected[self.problem.schema.term_of_column]
        is_within_bounds = np.where(is_free, lower <= upper, (lower <= 0) & (upper >= 0)).all()
        return bool(is_within_bounds) and self.problem.is_feasible_subset(selected)

    def drop_redundant_terms(self, assignment: np.ndarray) -> np.ndarray:
        """Return `assignment` without the terms that add no rank and that nothing needs."""
        problem, count = self.problem, self.problem.term_count
        if not self.usage.is_least_squares:
            return assignment
        selected = problem.ranks.drop_redundant_terms(
            assignment[:count], problem.constraints, self.usage.locked
        )
        return np.append(selected, assignment[count:])

    def project_coefficients(
        self, selected: np.ndarray, coefficients: Coefficients
    ) -> Coefficients:
        """Return `coefficients` within their bounds and domains, and 0 outside `selected`."""
        intercept = self.block.intercept
        lower, upper = (intercept.value,) * 2 if intercept.fixed else get_bounds(intercept)
        values = np.append(*coefficients)
        is_integer = [variable.is_integer() for variable in (*self.block.coef.values(), intercept)]
        values = np.where(is_integer, values.round(), values)
        values = np.clip(
            values, np.append(self.usage.lower, lower), np.append(self.usage.upper, upper)
        )
        coef = np.where(selected[self.problem.schema.term_of_column], values[:-1], 0.0)
        return coef, float(values[-1]) * self.problem.design.intercept

    def find_size_rejection_reason(
        self, corrections: Sequence[RankCorrection] | None
    ) -> str | None:
        """Return why a `size` with these `corrections` may overcharge the best subset."""
        ranks, terms = self.problem.ranks, self.usage.indivisible_terms
        if corrections is not None and corrections == ranks.find_corrections(terms):
            return None
        names = format_names(compress(self.block.features, terms & ranks.dependent_terms))
        return (
            f"the terms {names} of {self.block.name} depend on each other in too many ways for a "
            "formulation to count their rank; exclude some, or use the built-in search"
        )

    def find_block_size_rejection_reason(self) -> str | None:
        """Return `find_size_rejection_reason` for the Block's own formulation."""
        if self.block.has_exact_size:
            return None
        return self.find_size_rejection_reason(self.block.corrections)

    def reject_inexact_size(self, reason: str | None) -> str | None:
        """Raise UnsupportedModelError for `reason`, or return it if the columns saturate the rows.

        No choice of terms avoids those dependencies, so such a model is solved without a proof.
        """
        design = self.problem.ranks.design
        if reason and design and design.rank < design.n - design.intercept:
            raise UnsupportedModelError(f"A solver cannot take this model: {reason}.")
        return reason
