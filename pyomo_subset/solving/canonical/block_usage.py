"""How a model uses one regression Block."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from pyomo_subset.blocks.base import RegressionBlockData
from pyomo_subset.formulations.glm.scaled import compute_standard_errors
from pyomo_subset.problem.constraints import LinearConstraint, make_mask
from pyomo_subset.problem.glm.design import GLMDesign
from pyomo_subset.problem.problem import Problem
from pyomo_subset.solving.canonical.parent_constraints import ParentConstraint, create_variable

MEASURES = ("loss", "rss", "criterion")


class BlockUsage:
    """One Block's variables in a CanonicalModel, and what the parent's constraints do with them.

    Attributes:
        variables: The Block's public Vars, and then a placeholder for each of MEASURES.
        start: The model's index of the first of them.
        roles: The name of each one's component, and its position in that component.
        measures: Those of MEASURES that the parent uses; `mention_count` counts the uses.
        objective: The measure that is the whole objective, if it ranks subsets as the loss does.
        lock_directions: Whether some constraint needs the RSS `"lower"`, `"higher"`, or both.
        selection_constraints: The linear constraints on nothing but `selected` and `size`.
        min_size, max_size: The limits that constraints put on `size` alone.
        lower, upper: The limits that constraints put on single coefficients.
        has_linked_coefficients: Whether any other constraint, or the objective, has a coefficient.
        coefficient_constraints: With a family, those constraints if all are linear in nothing but
            this Block's coefficients; otherwise None.
        has_linked_selection: Whether one has `selected`, `kept` or `size`.
        locked: A mask of the terms that one may need selected.
    """

    def __init__(self, block: RegressionBlockData, start: int) -> None:
        self.block, self.start = block, start
        self.variables = block.get_public_variables()
        self.binary_count = len(self.variables) - len(block.coef) - 2
        counts = {"selected": len(block.selected), "kept": self.binary_count - len(block.selected)}
        counts |= {"size": 1, "coef": len(block.coef), "intercept": 1, **dict.fromkeys(MEASURES, 1)}
        self.roles = [(name, position) for name, n in counts.items() for position in range(n)]
        self.variables += [create_variable((0.0 if m == "rss" else None, None)) for m in MEASURES]
        self.measures: set[str] = set()
        self.mention_count = 0
        self.objective: str | None = None
        self.lock_directions: set[str] = set()
        self.selection_constraints: list[LinearConstraint] = []
        self.min_size, self.max_size = block.problem.objective.sizes[[0, -1]].tolist()
        self.lower = np.full(len(block.coef), -np.inf)
        self.upper = np.full(len(block.coef), np.inf)
        self.has_linked_coefficients = self.has_linked_selection = False
        self.coefficient_constraints: list[ParentConstraint] | None = None
        self.locked = np.zeros(len(block.selected), dtype=bool)

    @property
    def binary_indices(self) -> range:
        """The model's indices of `selected`, and then of `kept`."""
        return range(self.start, self.start + self.binary_count)

    @property
    def size_index(self) -> int:
        """The model's index of `size`."""
        return self.start + self.binary_count

    @property
    def coefficient_indices(self) -> range:
        """The model's indices of `coef`, and then of `intercept`."""
        return range(self.size_index + 1, self.size_index + len(self.lower) + 2)

    def get_measure_index(self, measure: str) -> int:
        """Return the model's index of the placeholder for `measure`."""
        return self.coefficient_indices.stop + MEASURES.index(measure)

    @property
    def limits_size(self) -> bool:
        """Whether the parent's limits on `size` are tighter than the Block's own."""
        return [self.min_size, self.max_size] != self.block.problem.objective.sizes[
            [0, -1]
        ].tolist()

    @property
    def is_only_minimized(self) -> bool:
        """Whether the fit is the whole objective and is in no constraint."""
        return self.objective is not None and self.mention_count == 1

    @property
    def has_coefficient_bounds(self) -> bool:
        """Whether some coefficient has a limit of its own."""
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @property
    def is_separable(self) -> bool:
        """Whether the best coefficients of a subset follow from this Block alone."""
        return not self.has_linked_coefficients and "higher" not in self.lock_directions

    @property
    def is_least_squares(self) -> bool:
        """Whether least squares is best for every subset."""
        return self.is_separable and not self.has_coefficient_bounds

    @cached_property
    def problem(self) -> Problem:
        """The Block's problem with the parent's constraints on its selection."""
        problem = self.block.problem
        if not (self.selection_constraints or self.limits_size):
            return problem
        constraints = problem.constraints.add_linear_constraints(self.selection_constraints)
        if self.limits_size:
            constraints = replace(constraints, min_size=self.min_size, max_size=self.max_size)
        return replace(problem, constraints=constraints)

    @property
    def indivisible_terms(self) -> np.ndarray:
        """A mask of the terms that a best solution may select with a redundant column."""
        problem = self.problem
        if not self.is_least_squares:
            return ~make_mask(problem.term_count, problem.constraints.fixed_out)
        return problem.ranks.find_indivisible_terms(problem.constraints) | self.locked

    def restrict_size(self, name: str, coef: float, lower: float, upper: float) -> None:
        """Apply the constraint `lower <= coef * size <= upper`."""
        feasible = [
            size
            for size in self.block.problem.objective.sizes.tolist()
            if self.min_size <= size <= self.max_size
            and LinearConstraint((0,), (size * coef,), lower, upper).is_satisfied_by(np.ones(1))
        ]
        if feasible:
            self.min_size, self.max_size = feasible[0], feasible[-1]
        else:
            self.selection_constraints.append(LinearConstraint((), (), 1.0, 1.0, name))

    def compute_units(self, variance: float) -> np.ndarray:
        """Return the change that matters in each of `variables`, at the residual `variance`.

        It is 0 for integers, a standard error for coefficients, and a criterion point for measures.
        """
        design = self.block.problem.design
        errors = math.sqrt(variance) / np.append(design.x_scale, math.sqrt(design.total_weight))
        if isinstance(design, GLMDesign):
            variance = self.block.reference_variance
            errors = compute_standard_errors(design, variance)
        return np.concatenate([np.zeros(self.binary_count + 1), errors, [0.0, variance, 1.0]])
